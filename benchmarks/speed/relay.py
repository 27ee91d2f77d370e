"""A SOCKS5 and CONNECT proxy to ports of 127.0.0.1. It answers no other request."""

import asyncio
import contextlib
import sys


async def _negotiate(reader, writer):
    """The port that the client asks for."""
    if await reader.readexactly(1) == b"\5":
        await reader.readexactly((await reader.readexactly(1))[0])
        writer.write(b"\5\0")
        request = await reader.readexactly(10)  # With an IPv4 address.
        writer.write(b"\5\0\0" + request[3:])
        return int.from_bytes(request[-2:])
    head = await reader.readuntil(b"\r\n\r\n")
    if not head.startswith(b"ONNECT "):
        await reader.read()
        raise EOFError
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    return int(head.split()[1].rpartition(b":")[2])


async def _pump(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def _serve(reader, writer):
    with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
        port = await _negotiate(reader, writer)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(_pump(reader, far_writer), _pump(far_reader, writer))


async def main(port):
    server = await asyncio.start_server(_serve, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
