"""The actions, the streams, the uploads and the previews over HTTP."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import closing, suppress
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, PlainTextResponse, StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute

from .action import Action, Reply, Stream
from .background import explain
from .page.status import Status
from .replay.actions import DiscardUpload, ListScenes, Open, See, TakeUpload
from .replay.asking import Ask
from .replay.uploads import LARGEST_PART
from .review.actions import ListRows
from .saving.actions import Save
from .search.actions import Check, ListQueries, Pick, Rank, Watch
from .workspace import Workspace

_ACTIONS: dict[str, type[Action]] = {
    "status": Status,
    "scenes": ListScenes,
    "open": Open,
    "sees": See,
    "upload": TakeUpload,
    "discard": DiscardUpload,
    "rows": ListRows,
    "save": Save,
    "queries": ListQueries,
    "rank": Rank,
    "pick": Pick,
    "watch": Watch,
}
_STREAMS: dict[str, type[Stream]] = {"ask": Ask, "check": Check}


async def _lines(news: Generator[Reply, None, None]) -> AsyncIterator[str]:
    """Runs on a thread of its own, so that no number of waiting questions holds up a save."""
    loop, gone = asyncio.get_running_loop(), threading.Event()
    ready: asyncio.Queue[Reply | None] = asyncio.Queue()

    def send(item: Reply | None) -> None:
        with suppress(RuntimeError):  # The server has stopped.
            loop.call_soon_threadsafe(ready.put_nowait, item)

    def run() -> None:
        try:
            with closing(news):
                for item in news:
                    if gone.is_set():
                        break
                    send(item)
        except Exception as error:
            send({"stage": "failed", "error": explain(error)})
        send(None)

    threading.Thread(target=run, daemon=True).start()
    try:
        while (item := await ready.get()) is not None:
            yield json.dumps(item) + "\n"
    finally:
        gone.set()


def make_routes(workspace: Workspace, named: bool) -> list[BaseRoute]:
    """With `named`, visitors log in as themselves, and what they save carries their name."""
    router = APIRouter()

    def reply(work: Callable[[], Reply]) -> Response:
        try:
            return Response(json.dumps(work()), media_type="application/json")
        except Exception as error:
            # A request that outlives the workspace is no refusal: the page must send it again.
            if workspace.closed:
                return PlainTextResponse("The dashboard has stopped.", 503)
            return PlainTextResponse(explain(error), 400)

    def add_action(name: str, kind: Any) -> None:
        @router.post(f"/leo/{name}")
        def act(action: kind, request: Request) -> Response:
            assert isinstance(action, Action)
            return reply(lambda: action.by(request.user if named else None).run(workspace))

    def add_stream(name: str, kind: Any) -> None:
        @router.post(f"/leo/{name}")
        def follow(stream: kind) -> Response:
            assert isinstance(stream, Stream)
            lines, unbuffered = _lines(stream.news(workspace)), {"X-Accel-Buffering": "no"}
            return StreamingResponse(lines, media_type="application/x-ndjson", headers=unbuffered)

    for name, action in _ACTIONS.items():
        add_action(name, action)
    for name, stream in _STREAMS.items():
        add_stream(name, stream)

    @router.post("/leo/part")
    async def part(name: str, offset: int, request: Request) -> Response:
        content = bytearray()
        # What came before the link dropped is kept, and the page goes on from there.
        with suppress(ClientDisconnect):
            async for chunk in request.stream():
                content += chunk
                if len(content) > LARGEST_PART:
                    return PlainTextResponse("This part of the upload is too large.", 413)
        return await run_in_threadpool(
            reply, lambda: {"received": workspace.uploads.add(name, offset, content)}
        )

    @router.get("/media/{name}")
    def media(name: str) -> Response:
        try:
            found = workspace.media.fetch(name)
        except Exception as error:
            return PlainTextResponse(explain(error), 422)
        headers = {"Cache-Control": "private, max-age=3600"}
        if isinstance(found, bytes):
            return Response(found, media_type="image/jpeg", headers=headers)
        if found and found.is_file():
            return FileResponse(found, media_type="video/mp4", headers=headers)
        return PlainTextResponse("This link has lapsed; open the scene again.", 404)

    # Gradio's own routes take and give files, and fetch addresses on a visitor's behalf.
    @router.api_route("/gradio_api/{rest:path}", methods=["GET", "HEAD", "POST"])
    def closed() -> Response:
        return PlainTextResponse("The dashboard has no use for this route.", 403)

    return router.routes
