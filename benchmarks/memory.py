"""How far a process grows while a very large body passes through it. Linux only.

    python -m benchmarks.memory

nginx serves a sparse file, and passes uploads on to a sink. Whoever receives stalls at
first and then dawdles. Each transfer has a process of its own, and growth is that
process's peak resident size less its size after one small call.
"""

import asyncio
import contextlib
import re
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx

from httpx_resilience import ResilientTransport
from tests.engines.certificates import Certificates
from tests.engines.nginx import nginx
from tests.support.servers import answer, free_port

MIB = 2**20
ROOT = Path(__file__).parent.parent
PROTOCOLS = ("HTTP/1.1", "HTTP/1.1, TLS", "HTTP/2, TLS")
STALL_FOR_EACH_MIB = 0.001  # Once before the first byte, and again as it comes.

SITE = """
listen 127.0.0.1:{plain}; client_max_body_size 0; client_body_buffer_size 1m;
location /sink {{ proxy_pass http://127.0.0.1:{sink}; proxy_request_buffering off; }}
"""


class Sink(socketserver.StreamRequestHandler):
    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n"))
        mib = int(re.search(rb"(?i)content-length: (\d+)", head)[1]) // MIB
        time.sleep(mib * STALL_FOR_EACH_MIB)
        size = 0
        for _ in range(mib):
            size += len(self.rfile.read(MIB))
            time.sleep(STALL_FOR_EACH_MIB)
        self.wfile.write(answer(b"%d" % size))


@contextlib.contextmanager
def upstream(mib):
    """Yields the URL for each of `PROTOCOLS`."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with open(folder / "large", "wb") as file:
            file.truncate(mib * MIB)
        sink = stack.enter_context(socketserver.TCPServer(("127.0.0.1", 0), Sink))
        threading.Thread(target=sink.serve_forever, args=(0.02,)).start()
        stack.callback(sink.shutdown)
        plain = free_port()
        site = SITE.format(plain=plain, sink=sink.server_address[1])
        secure = stack.enter_context(nginx(folder, Certificates(folder), site))
        urls = f"http://127.0.0.1:{plain}", secure, secure
        yield dict(zip(PROTOCOLS, urls, strict=True))


async def download(client, mib):
    async with client.stream("GET", "/large") as response:
        await asyncio.sleep(mib * STALL_FOR_EACH_MIB)
        size = 0
        async for chunk in response.aiter_raw():
            if size // MIB != (size := size + len(chunk)) // MIB:
                await asyncio.sleep(STALL_FOR_EACH_MIB)
    return size


async def upload(client, mib):
    async def body():
        for _ in range(mib):
            yield b"x" * MIB

    headers = {"Content-Length": str(mib * MIB)}
    return int((await client.put("/sink", content=body(), headers=headers)).text)


def status(field):
    text = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", text)[1]) / 1024


async def transfer(url, protocol, direction, mib):
    transport = ResilientTransport(verify=False, http2="HTTP/2" in protocol)
    async with httpx.AsyncClient(transport=transport, base_url=url, timeout=30) as c:
        assert (await c.head("/large")).http_version == protocol.partition(",")[0]
        before = status("VmRSS")
        size = await {"download": download, "upload": upload}[direction](c, int(mib))
    assert size == int(mib) * MIB
    print(status("VmHWM") - before)


def growth(urls, protocol, direction, mib):
    """In MiB."""
    command = [sys.executable, "-m", "benchmarks.memory"]
    command += [urls[protocol], protocol, direction, str(mib)]
    return float(subprocess.check_output(command, cwd=ROOT))


def main(mib=2048):
    print("| Protocol | 2 GiB download | 2 GiB upload |\n| --- | --- | --- |")
    with upstream(mib) as urls:
        for protocol in PROTOCOLS:
            down, up = (growth(urls, protocol, d, mib) for d in ("download", "upload"))
            print(f"| {protocol} | {down:.1f} MiB | {up:.1f} MiB |", flush=True)


if __name__ == "__main__":
    asyncio.run(transfer(*sys.argv[1:])) if sys.argv[1:] else main()
