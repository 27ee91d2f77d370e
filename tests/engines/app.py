"""The application that uvicorn and hypercorn serve in the tests."""

import hashlib
import json
from urllib.parse import parse_qs

from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route


async def digest(request):
    body = await request.body()
    version = request.scope["http_version"]
    return JSONResponse({"sha1": hashlib.sha1(body).hexdigest(), "version": version})


async def count(request):
    return StreamingResponse(iter([b"%d\n" % number for number in range(20)]))


async def complete(request):
    def completion(text):
        return {"completion": text, "stop_reason": "stop_sequence", "model": "m"}

    if not (await request.json()).get("stream"):
        return JSONResponse(completion("Hello there"))
    events = [
        f"event: completion\ndata: {json.dumps(completion(word))}\n\n"
        for word in ("Hello", " there")
    ]
    return StreamingResponse(iter(events), media_type="text/event-stream")


async def token(request):
    (grant,) = parse_qs((await request.body()).decode())["grant_type"]
    return JSONResponse({"access_token": f"for-{grant}", "token_type": "Bearer"})


async def me(request):
    return JSONResponse(request.headers["authorization"])


app = Starlette(
    routes=[
        Route("/digest", digest, methods=["POST"]),
        Route("/count", count),
        Route("/v1/complete", complete, methods=["POST"]),
        Route("/token", token, methods=["POST"]),
        Route("/me", me),
    ]
)
