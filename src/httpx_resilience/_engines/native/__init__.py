"""HTTP on asyncio's own sockets."""
