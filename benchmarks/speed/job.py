"""One row's requests, and the answers that they must get."""

import time

import httpx

_PIECE = 64 * 1024


class WrongAnswer(Exception):
    pass


class Job:
    def __init__(self, row, site):
        self.row = row
        self.site = site
        self.proxy = site.proxy(row.route)
        self.path = f"/{row.location}/{row.size}"
        self.urls = [site.origin(row.route, n) + self.path for n in range(row.hosts)]
        self.uploads = row.location == "upload"
        self.method = "POST" if self.uploads else "GET"
        self.streams_answer = row.streamed and not self.uploads
        self.checking = 0.0  # CPU seconds spent on comparing large bodies.

        content = site.content(row.size)
        self.answer = b"%d" % row.size if self.uploads else content
        self._content = content if self.uploads else None
        if self.uploads and row.streamed:
            starts = range(0, row.size, _PIECE)
            self._pieces = [content[start : start + _PIECE] for start in starts]
        self.head = self._fetch_head()

    def content(self):
        return self._stream() if self.uploads and self.row.streamed else self._content

    def check(self, status, body, wanted=200):
        self.check_end(status, self.check_piece(body, 0), wanted)

    def check_piece(self, piece, offset):
        """Returns where the next piece starts."""
        if len(piece) < 16 * 1024:
            same = self.answer.startswith(piece, offset)
        else:
            began = time.process_time()
            same = self.answer.startswith(piece, offset)
            self.checking += time.process_time() - began
        if not same:
            raise WrongAnswer(f"{self.row.name}: wrong bytes, {piece[:80]!r}")
        return offset + len(piece)

    def check_end(self, status, length, wanted=200):
        if status != wanted or length != len(self.answer):
            raise WrongAnswer(f"{self.row.name}: status {status}, {length} bytes")

    async def _stream(self):
        for piece in self._pieces:
            yield piece

    def _fetch_head(self):
        """nginx's own headers, for the peers that answer without it."""
        url = self.site.origin("plain") + self.path
        with httpx.stream(
            self.method, url, content=self._content, verify=False, trust_env=False
        ) as response:
            if (self.row.location == "chunked") == (
                "content-length" in response.headers
            ):
                raise WrongAnswer(f"{self.row.name}: the body is framed another way")
            response.raise_for_status()
            return response.headers.raw
