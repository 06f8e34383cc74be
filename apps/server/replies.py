"""Sending an answer in OpenAI's shapes: whole, or as a stream of events."""

import json
import time
import uuid
from typing import Any

import anyio
from starlette.types import Send

from drive_leo.inference.interface import Answer

from .limits import SECONDS_TO_TRANSFER, Refusal
from .schema import ChatRequest


def _finish_reason(answer: Answer) -> str:
    return "content_filter" if answer.refused else "length" if answer.cut_short else "stop"


def _usage(answer: Answer) -> dict[str, int]:
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.tokens,
        "total_tokens": answer.prompt_tokens + answer.tokens,
    }


class Reply:
    """Nothing is sent before the first token, so that a refusal until then has its own HTTP status."""

    def __init__(self, request: ChatRequest, send: Send) -> None:
        self._request, self._send = request, send
        self._heading = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model,
        }
        self._sent = 0
        self.streams, self.begun = request.stream, False

    async def extend(self, answer: Answer) -> None:
        """Stream what is new in the answer so far."""
        if not self.begun:
            await self._begin("text/event-stream")
            await self._chunk({"role": "assistant", "content": ""})
        if new := answer.text[self._sent :]:
            self._sent = len(answer.text)
            await self._chunk({"content": new})

    async def finish(self, answer: Answer) -> None:
        if self.streams:
            await self._chunk({}, _finish_reason(answer))
            if self._request.stream_options.include_usage:
                await self._event(choices=[], usage=_usage(answer))
            await self._write("data: [DONE]\n\n", last=True)
            return
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(answer)}
        whole = {**self._heading, "object": "chat.completion", "choices": [choice], "usage": _usage(answer)}
        await self._begin("application/json")
        await self._write(json.dumps(whole), last=True)

    async def break_off(self, refusal: Refusal) -> None:
        """End a stream with an error, which OpenAI's clients raise."""
        await self._write(f"data: {json.dumps(refusal.body())}\n\n", last=True)

    async def _chunk(self, delta: dict[str, str], finish_reason: str | None = None) -> None:
        await self._event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    async def _event(self, **values: Any) -> None:
        event = {**self._heading, "object": "chat.completion.chunk", **values}
        await self._write(f"data: {json.dumps(event)}\n\n")

    async def _begin(self, media_type: str) -> None:
        self.begun = True
        headers = [(b"content-type", media_type.encode()), (b"cache-control", b"no-store")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, text: str, *, last: bool = False) -> None:
        with anyio.fail_after(SECONDS_TO_TRANSFER):
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not last})
