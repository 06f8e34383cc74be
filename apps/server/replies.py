"""Sending answers in OpenAI's shapes: whole, or as a stream of events."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

import anyio
from starlette.types import Send

from drive_leo.inference.interface import Answer

from .limits import SECONDS_TO_TRANSFER, Refusal
from .schema import ChatRequest

_NEVER = -9999.0
"""OpenAI's log-probability for what cannot happen, since JSON has no infinity."""
_PART_OF_A_CHARACTER = "\ufffd"


def _finish_reason(answer: Answer) -> str:
    return "content_filter" if answer.refused else "length" if answer.cut_short else "stop"


def _usage(answers: Sequence[Answer]) -> dict[str, int]:
    prompt, written = answers[0].prompt_tokens, sum(answer.tokens for answer in answers)
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


def _token(text: str, log_prob: float) -> dict[str, Any]:
    spelt = None if _PART_OF_A_CHARACTER in text else list(text.encode())
    return {"token": text, "logprob": max(log_prob, _NEVER), "bytes": spelt}


def _logprobs(answer: Answer, start: int = 0) -> dict[str, Any]:
    content = []
    for text, log_prob, top in answer.logprobs[start:]:
        # The token that ends an answer has its odds like any other, and adds nothing to the text.
        shown = text if text.strip() in answer.written or _PART_OF_A_CHARACTER in text else ""
        content.append(_token(shown, log_prob) | {"top_logprobs": [_token(*each) for each in top]})
    return {"content": content, "refusal": None}


class Reply:
    """Nothing is sent before the first token, so that a refusal until then has its own HTTP status."""

    def __init__(self, request: ChatRequest, send: Send) -> None:
        self._request, self._send = request, send
        self._heading = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model,
        }
        self._sent: dict[int, Answer] = {}
        self.streams, self.begun = request.stream, False

    async def extend(self, index: int, answer: Answer) -> None:
        """Stream what is new in one choice's answer so far."""
        if not self.begun:
            await self._begin("text/event-stream")
        if index not in self._sent:
            await self._chunk(index, {"role": "assistant", "content": ""})
        before, self._sent[index] = self._sent.get(index, Answer("")), answer
        new = {
            "reasoning_content": (answer.reasoning or "")[len(before.reasoning or "") :],
            "content": answer.text[len(before.text) :],
        }
        scored = self._request.logprobs and len(answer.logprobs) > len(before.logprobs)
        if scored or any(new.values()):
            logprobs = _logprobs(answer, len(before.logprobs)) if scored else None
            await self._chunk(index, {key: text for key, text in new.items() if text}, logprobs=logprobs)

    async def finish(self, answers: Sequence[Answer]) -> None:
        if self.streams:
            for index, answer in enumerate(answers):
                await self._chunk(index, {}, finish_reason=_finish_reason(answer))
            if self._request.stream_options.include_usage:
                await self._event(choices=[], usage=_usage(answers))
            await self._write("data: [DONE]\n\n", last=True)
            return
        choices = [self._choice(index, answer) for index, answer in enumerate(answers)]
        whole = {**self._heading, "object": "chat.completion", "choices": choices, "usage": _usage(answers)}
        await self._begin("application/json")
        await self._write(json.dumps(whole), last=True)

    def _choice(self, index: int, answer: Answer) -> dict[str, Any]:
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        message |= {"reasoning_content": answer.reasoning} if answer.reasoning else {}
        logprobs, ending = _logprobs(answer) if self._request.logprobs else None, _finish_reason(answer)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": ending}

    async def break_off(self, refusal: Refusal) -> None:
        """End a stream with an error, which OpenAI's clients raise."""
        await self._write(f"data: {json.dumps(refusal.body())}\n\n", last=True)

    async def _chunk(self, index: int, delta: dict[str, str], **more: Any) -> None:
        await self._event(choices=[{"index": index, "delta": delta, "finish_reason": None, **more}])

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
