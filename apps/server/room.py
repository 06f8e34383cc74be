"""The memory that requests share: their bodies, and their pictures once those are decoded."""

import ctypes
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio
from starlette.requests import Request

from .limits import BODIES_HELD, MAX_UPLOADS, SECONDS_TO_TRANSFER, Limits, Refusal


class Bodies:
    """Where room runs out, the upload that began first gives way, so stalled ones keep nobody out."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._free = max(BODIES_HELD, limits.running) * limits.megabytes * 1e6
        self._arriving: dict[anyio.CancelScope, bytearray] = {}
        self._freed_lately = 0

    @asynccontextmanager
    async def holding(self, request: Request) -> AsyncIterator[bytearray]:
        """The body, which counts until the block ends, even if it is emptied for what was read from it."""
        body = await self._received(request)
        size = len(body)
        try:
            yield body
        finally:
            self._release(size)

    async def _received(self, request: Request) -> bytearray:
        self._check_size(int(request.headers.get("content-length", 0)))
        with anyio.move_on_after(SECONDS_TO_TRANSFER) as upload:
            body = self._arriving[upload] = bytearray()
            try:
                self._make_room()
                async for piece in request.stream():
                    if upload not in self._arriving:
                        break
                    self._check_size(len(body) + len(piece))
                    body += piece
                    self._free -= len(piece)
                    self._make_room()
                if self._arriving.pop(upload, None) is not None:
                    return body
            finally:
                self._drop(upload)
        if anyio.current_time() >= upload.deadline:
            raise Refusal(408, f"The request took over {SECONDS_TO_TRANSFER} s to arrive; send it again.")
        raise Refusal(429, "Too much is being sent at once; try again shortly.", code="rate_limit_exceeded")

    def _check_size(self, size: int) -> None:
        if size > self._limits.megabytes * 1e6:
            problem = f"The request has over {self._limits.megabytes:g} MB; send fewer or smaller pictures."
            raise Refusal(413, problem, code="request_too_large")

    def _make_room(self) -> None:
        while self._free < 0 or len(self._arriving) > MAX_UPLOADS:
            self._drop(oldest := next(iter(self._arriving)))
            oldest.cancel()

    def _drop(self, upload: anyio.CancelScope) -> None:
        body = self._arriving.pop(upload, bytearray())
        size = len(body)
        body.clear()
        self._release(size)

    def _release(self, size: int) -> None:
        self._free += size
        self._freed_lately += size
        if self._freed_lately > self._limits.megabytes * 1e6 / 2:
            self._freed_lately = 0
            give_back_memory()


class Pixels:
    """A small file can be a huge picture, so large ones are decoded in turn, one request's limit at once."""

    def __init__(self, limits: Limits) -> None:
        self._free = limits.megapixels * 1e6
        # Those that are running hold no more than that again between them, so they wait for nobody.
        self._small = self._free / limits.running
        self._line, self._freed = anyio.Lock(), anyio.Event()

    def are_many(self, pixels: int) -> bool:
        return pixels > self._small

    @asynccontextmanager
    async def holding(self, pixels: int) -> AsyncIterator[None]:
        if not self.are_many(pixels):
            yield
            return
        async with self._line:
            while pixels > self._free:
                self._freed = anyio.Event()
                await self._freed.wait()
            self._free -= pixels
        try:
            yield
        finally:
            self._free += pixels
            self._freed.set()


def give_back_memory() -> None:
    """glibc keeps what each thread has freed, for that thread alone."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
