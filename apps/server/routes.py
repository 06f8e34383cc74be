"""The routes, and a request's way through them: let in, read, queued, answered."""

import hmac
import math
import time
import traceback
from contextlib import AsyncExitStack, closing, suppress
from typing import Any

import anyio
from anyio import from_thread, to_thread
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from drive_leo.endpoint import EndpointError
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Answer, Encoded, Engine
from drive_leo.progress import notify

from .chat import Chat, read_chat
from .limits import SECONDS_TO_TRANSFER, Limits, Refusal
from .replies import Reply
from .room import Bodies, Pixels, give_back_memory
from .schema import ChatRequest, parse_request

_LARGE_BYTES = 1e6


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, f"{error.detail}; send chats by POST to /v1/chat/completions.")
    if isinstance(error, Refusal):
        refusal = error
    elif isinstance(error, DriveLeoError):
        refusal = Refusal(502 if isinstance(error, EndpointError) else 400, str(error))
    else:
        traceback.print_exception(error)
        refusal = Refusal(500, "The model failed; the server's log says why.")
    # Some clients score an error as if it were an answer, so whoever runs the server is told too.
    notify(f"Refused a request ({refusal.status}): {refusal}")
    return refusal


def _response(refusal: Refusal) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "2"}}
    return JSONResponse(refusal.body(), refusal.status, headers.get(refusal.status))


class _Service:
    """As an ASGI app it is /v1/chat/completions, which holds its place until its last byte is sent."""

    def __init__(self, engine: Engine, name: str, limits: Limits, key: str | None) -> None:
        self._engine, self._name, self._limits, self._key = engine, name, limits, key
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "drive-leo"}
        self._bodies, self._pixels = Bodies(limits), Pixels(limits)
        self._running, self._threads = anyio.CapacityLimiter(limits.running), anyio.CapacityLimiter(math.inf)
        # Reading a body takes several times its size, so large ones are read in turn.
        self._reading_large = anyio.CapacityLimiter(1)
        # An engine that answers one scene at a time keeps the pixels, and is busy even to count their tokens.
        self._batches = engine.concurrency > 1
        self._admitted = 0

    async def health(self) -> dict[str, Any]:
        running = int(self._running.borrowed_tokens)
        return {"status": "ok", "running": running, "waiting": self._admitted - running}

    async def models(self, request: Request) -> dict[str, Any]:
        self._check_caller(request)
        return {"object": "list", "data": [self._card]}

    async def model(self, request: Request, name: str) -> dict[str, Any]:
        self._check_caller(request)
        self._check_name(name)
        return self._card

    def _check_caller(self, request: Request) -> None:
        if self._key is None:
            # Without this, any page that the user opens could send requests to loopback.
            if "origin" in request.headers:
                raise Refusal(403, "A web page may call this server only with a key; set DRIVE_LEO_API_KEY.")
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self._key.encode()):
            problem = "The key is wrong or missing; send DRIVE_LEO_API_KEY's value as a bearer token."
            raise Refusal(401, problem, code="invalid_api_key")

    def _check_name(self, name: str) -> None:
        if name != self._name:
            problem = f"There is no model {name!r:.100} here; ask for {self._name!r}."
            raise Refusal(404, problem, param="model", code="model_not_found")

    def _check_queue(self) -> None:
        if self._admitted >= self._limits.running + self._limits.queue:
            problem = f"The queue is full, at {self._limits.queue:,} waiting; try again shortly."
            raise Refusal(429, problem, code="rate_limit_exceeded")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        self._check_caller(request)
        self._check_queue()
        with suppress(ClientDisconnect):
            # An upload has no place in the queue until all of it has come.
            async with self._bodies.holding(request) as body:
                self._check_queue()
                self._admitted += 1
                try:
                    await self._serve(body, request, send)
                finally:
                    self._admitted -= 1

    async def _serve(self, body: bytearray, request: Request, send: Send) -> None:
        reading = self._reading_large if len(body) > _LARGE_BYTES else None
        asked, chat = await to_thread.run_sync(self._read, body, limiter=reading)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_on_leaving, request.receive, tasks.cancel_scope)
            await self._respond(Reply(asked, send), chat, request, send)
            tasks.cancel_scope.cancel()

    def _read(self, body: bytearray) -> tuple[ChatRequest, Chat]:
        try:
            asked = parse_request(body)
        finally:
            body.clear()
        self._check_name(asked.model)
        chat = read_chat(asked, self._limits)
        if self._batches:
            chat.check_fit(self._engine)
        return asked.model_copy(update={"messages": []}), chat

    def _encode(self, chat: Chat) -> Encoded:
        if not self._batches:
            chat.check_fit(self._engine)
        try:
            return chat.encode(self._engine)
        finally:
            if self._pixels.are_many(chat.pixels):
                give_back_memory()

    def _answer(self, chat: Chat, scene: Encoded, reply: Reply) -> list[Answer]:
        latest = {}
        with closing(chat.answers(self._engine, scene)) as answers:
            for index, answer in answers:
                latest[index] = answer
                from_thread.check_cancelled()
                if reply.streams:
                    from_thread.run(reply.extend, index, answer)
        return list(latest.values())

    async def _respond(self, reply: Reply, chat: Chat, request: Request, send: Send) -> None:
        try:
            async with AsyncExitStack() as decoded:
                await decoded.enter_async_context(self._pixels.holding(chat.pixels))
                async with self._running:
                    scene = await to_thread.run_sync(self._encode, chat, limiter=self._threads)
                    if self._batches:
                        await decoded.aclose()
                    said = await to_thread.run_sync(self._answer, chat, scene, reply, limiter=self._threads)
            await reply.finish(said)
        except TimeoutError:
            notify(f"Dropped a client that took nothing of its answer for {SECONDS_TO_TRANSFER} s.")
        except Exception as error:
            if reply.begun:
                await reply.break_off(_as_refusal(error))
            else:
                await _response(_as_refusal(error))(request.scope, request.receive, send)


async def _cancel_on_leaving(receive: Receive, work: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()


def create_app(engine: Engine, name: str, limits: Limits | None = None, key: str | None = None) -> FastAPI:
    """An ASGI app that offers the engine as the model `name`, to those who have `key` if there is one."""
    service = _Service(engine, name, limits or Limits(), key or None)
    app = FastAPI(openapi_url=None)
    app.add_api_route("/health", service.health)
    app.add_api_route("/v1/models", service.models)
    app.add_api_route("/v1/models/{name:path}", service.model)
    app.router.add_route("/v1/chat/completions", service, methods=["POST"])  # type: ignore[arg-type]

    async def refuse(_: Request, error: Exception) -> JSONResponse:
        return _response(_as_refusal(error))

    for kind in (Refusal, HTTPException, DriveLeoError):
        app.add_exception_handler(kind, refuse)
    return app
