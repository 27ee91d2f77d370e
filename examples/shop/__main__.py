"""Start the shop and its four upstreams: python -m examples.shop"""

import argparse
import asyncio
import contextlib
import logging
import tempfile
from pathlib import Path

from .run import running_shop

GUIDE = """\
The shop is at {url}. Try:

  curl {url}/products/1
  curl -X POST {url}/checkout/1
  curl -X PUT {url}/upstreams/reviews/hung    # or failing, or healthy
  curl {url}/health
  curl {url}/metrics

Its upstreams:
"""


async def serve(port: int, outbox: Path) -> None:
    async with running_shop(outbox, port) as shop:
        upstreams = (f"  {name:<16} {url}" for name, url in shop.urls.items())
        print(GUIDE.format(url=shop.url), *upstreams, sep="\n", flush=True)
        await asyncio.Event().wait()


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.shop")
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("httpx_resilience").setLevel(logging.INFO)
    # The stand-ins get new ports on each run, so the outbox lasts no longer than they.
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(
        KeyboardInterrupt
    ):
        asyncio.run(serve(port, Path(folder, "outbox.db")))


if __name__ == "__main__":
    main()
