"""The part of OpenAI's chat request that can be honoured. Any other key is refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from .limits import MAX_CHARACTERS, MAX_CHOICES, MAX_VALUES, Refusal

_IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "annotations": ([],),
    "store": (False,),
    "detail": ("auto", "low", "high"),
    "service_tier": ("auto", "default"),
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
}
"""Clients send these unasked. With these values they ask for nothing."""
_LABELS = {"user", "name", "metadata", "safety_identifier", "prompt_cache_key", "include_obfuscation"}
_UNBINDING = _LABELS | {"tools", "parallel_tool_calls", "reasoning_content", "reasoning"}
"""A tool need not be called unless `tool_choice` says so, and no model rereads its earlier reasoning."""


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept, known = {}, cls.model_fields
        for key, value in given.items():
            # A request's own `reasoning` is an order, unlike a message's.
            unbinding = key in _UNBINDING and (key != "reasoning" or "role" in known)
            if unbinding or value in (None, *_IDLE_VALUES.get(key, ())):
                continue
            if key not in known:
                raise PydanticCustomError("unsupported", "{key}", {"key": key[:60]})
            kept[key] = value
        return kept


class ImageUrl(_Part):
    url: str


class Content(_Part):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _be_what_it_says(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of type {self.type} holds the key {self.type}, and no other")
        return self


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[Content], Field(max_length=1000, fail_fast=True), BeforeValidator(_as_parts)]


class StreamOptions(_Part):
    include_usage: bool = False


class TemplateOptions(_Part):
    """vLLM's way to switch reasoning on or off."""

    enable_thinking: bool | None = None


class ChatRequest(_Part):
    model: str
    messages: Annotated[list[Message], Field(min_length=1, max_length=1000, fail_fast=True)]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=200)]],
        Field(max_length=16, fail_fast=True),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = []
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


def parse_request(body: bytes | bytearray) -> ChatRequest:
    if sum(map(body.count, b",[{")) > MAX_VALUES + MAX_CHARACTERS:
        problem = f"The request has over {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters; send less."
        raise Refusal(400, problem, code="request_too_large")
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        found = error.errors(include_input=False)[0]
    unsupported = found["type"] == "unsupported"
    param = ".".join(map(str, [*found["loc"], *[found["msg"]] * unsupported])) or None
    if unsupported:
        problem = f"This server cannot honour {param!r}; leave it out."
        raise Refusal(400, problem, param=param, code="unsupported_parameter")
    problem = found["msg"].removeprefix("Value error, ")
    raise Refusal(400, f"{param or 'The request'}: {problem}.", param=param)
