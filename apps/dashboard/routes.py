"""The actions and the previews over HTTP, behind Gradio's login."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Generator
from contextlib import closing, suppress
from typing import Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse, StreamingResponse
from starlette.routing import BaseRoute

from drive_leo.errors import DriveLeoError

from .actions import ACTIONS, Action, Ask
from .replay.assistant import News, explain
from .workspace import Workspace


async def _logged_in(request: Request) -> None:
    if request.app.auth is not None and await request.app.get_current_user(request) is None:
        raise HTTPException(401, "Log in first.")


async def _lines(news: Generator[News, None, None]) -> AsyncIterator[str]:
    """Runs on a thread of its own, so that no number of waiting questions holds up a save."""
    loop, gone = asyncio.get_running_loop(), threading.Event()
    ready: asyncio.Queue[News | None] = asyncio.Queue()

    def send(item: News | None) -> None:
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


def make_routes(workspace: Workspace) -> list[BaseRoute]:
    router = APIRouter(dependencies=[Depends(_logged_in)], include_in_schema=False)

    def add(name: str, kind: Any) -> None:
        @router.post(f"/leo/{name}")
        def act(action: kind) -> Response:
            assert isinstance(action, Action)
            try:
                return Response(json.dumps(action.run(workspace)), media_type="application/json")
            except Exception as error:
                # A request that outlives the workspace is no refusal: the page must send it again.
                if workspace.closed:
                    return PlainTextResponse("The dashboard has stopped.", 503)
                return PlainTextResponse(explain(error), 400)

    for name, kind in ACTIONS.items():
        add(name, kind)

    @router.post("/leo/ask")
    def ask(asked: Ask) -> Response:
        lines = _lines(asked.news(workspace))
        return StreamingResponse(
            lines, media_type="application/x-ndjson", headers={"X-Accel-Buffering": "no"}
        )

    @router.get("/media/{name}")
    def media(name: str) -> Response:
        try:
            found = workspace.media.fetch(name)
        except DriveLeoError as error:
            return PlainTextResponse(str(error), 422)
        headers = {"Cache-Control": "private, max-age=3600"}
        if isinstance(found, bytes):
            return Response(found, media_type="image/jpeg", headers=headers)
        if found and found.is_file():
            return FileResponse(found, media_type="video/mp4", headers=headers)
        return PlainTextResponse("This link has lapsed; open the scene again.", 404)

    return router.routes
