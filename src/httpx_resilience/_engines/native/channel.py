"""One socket, with any TLS on it. What arrives goes to its present receiver."""

import asyncio
import socket
import ssl
from typing import Any, Protocol, cast

from httpcore._utils import is_socket_readable

from .raw import RawStream

# The attempt's own limits end a handshake. asyncio's would cut in at 60 s.
_NEVER = 365 * 86400.0


class Receiver(Protocol):
    def feed(self, data: memoryview) -> None:
        """Take bytes. The memory is used again as soon as this returns."""

    def writable(self) -> None:
        """The peer has caught up with what was written."""

    def lose(self, error: BaseException | None) -> None:
        """The channel has closed. `None` is the peer's orderly end."""


class Channel(asyncio.BufferedProtocol):
    def __init__(self, sock: socket.socket, buffer: memoryview) -> None:
        """All channels of a loop share `buffer`: each read is consumed at once."""
        self.sock = sock
        self.stream = RawStream(self)
        self.receiver: Receiver = self.stream
        self.closed = False
        self.congested = False
        self._buffer = buffer
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = self._base = cast(asyncio.Transport, transport)
        self.addresses = {
            "client_addr": transport.get_extra_info("sockname"),
            "server_addr": transport.get_extra_info("peername"),
        }

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        if not self.closed:
            self.receiver.feed(self._buffer[:nbytes])

    def eof_received(self) -> None:
        self._end(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(exc)

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        self.receiver.writable()

    def write(self, data: bytes | memoryview) -> None:
        # Whoever writes learns of a lost socket from `lose`, a moment later.
        if not self._base.is_closing():
            self.transport.write(data)

    def pause(self) -> None:
        # Below any TLS: uvloop's drops what it holds if the peer closes while paused.
        if not self._base.is_closing():
            self._paused = True
            self._base.pause_reading()

    def resume(self) -> None:
        if self._paused and not self._base.is_closing():
            self._paused = False
            self._base.resume_reading()

    def quiet(self) -> bool:
        """Whether nothing has come in, even what the loop has not yet noticed."""
        return not (self.closed or self.stream.chunks or is_socket_readable(self.sock))

    def protocol(self) -> str | None:
        """What ALPN settled on."""
        tls = self.stream.get_extra_info("ssl_object")
        return None if tls is None else cast(str | None, tls.selected_alpn_protocol())

    def hand_to(self, receiver: Receiver) -> None:
        """Change the receiver, and pass on what came before it."""
        self.receiver = receiver
        self.resume()
        chunks = self.stream.chunks
        while chunks and self.receiver is receiver:
            receiver.feed(memoryview(chunks.popleft()))
        if self.closed:
            self.receiver = self.stream
            receiver.lose(self.stream.error)

    async def start_tls(self, context: ssl.SSLContext, hostname: str | None) -> None:
        try:
            if self.closed:
                raise ConnectionResetError("The peer closed before the TLS handshake")
            if self.stream.chunks:
                # Anyone on the path could send them, and they would pass as secure.
                raise ConnectionError("The peer sent bytes before the TLS handshake")
            transport = await asyncio.get_running_loop().start_tls(
                self.transport,
                self,
                context,
                server_hostname=hostname,
                ssl_handshake_timeout=_NEVER,
            )
            if transport is None or self._base.is_closing():
                raise ConnectionResetError("The peer closed during the TLS handshake")
        except BaseException:
            self.abort()
            raise
        self.transport = transport

    def lose_nothing(self) -> None:
        """Make it safe to write while the peer answers, or just before closing.

        From now on the channel is congested until the kernel has every byte, and what
        the peer sent is read even if a write fails first.
        """
        base = self._base
        if not self.closed and not isinstance(base.get_protocol(), _Underlay):
            base.set_protocol(_Underlay(base, self))
            base.set_write_buffer_limits(0)

    def abort(self) -> None:
        self._end(ConnectionAbortedError("The connection was closed"))

    def _end(self, error: BaseException | None) -> None:
        if self.closed:
            return
        self.closed = True
        # Never a graceful close: with TLS that can wait 30 s for the peer.
        self._base.abort()
        self.transport = self._base  # TLS holds 256 KiB, and responses keep a channel.
        receiver, self.receiver = self.receiver, self.stream
        if error is not None:
            error = error.with_traceback(None)
        self.stream.lose(error)
        if receiver is not self.stream:
            receiver.lose(error)


class _Underlay(asyncio.BufferedProtocol):
    """Stands between the socket and any TLS, which hides how writing goes."""

    def __init__(self, base: asyncio.Transport, channel: Channel) -> None:
        self._base = base
        self._inner: Any = base.get_protocol()
        self._channel = channel
        for name in ("get_buffer", "buffer_updated", "eof_received"):
            setattr(self, name, getattr(self._inner, name))

    def pause_writing(self) -> None:
        self._inner.pause_writing()
        self._channel.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
        if not self._base.get_write_buffer_size():
            self._channel.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        # A server sends a refusal or a GOAWAY, and closes. Our next write then fails,
        # and asyncio would drop the socket with those last words unread in it.
        inner, channel = self._inner, self._channel
        try:
            while exc is not None and not channel.closed:
                size = channel.sock.recv_into(inner.get_buffer(65536))
                if not size:
                    break
                inner.buffer_updated(size)
        except OSError:
            pass  # There is no more to read.
        finally:
            inner.connection_lost(exc)
