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

from .limits import Refusal

_IDLE_VALUES: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "annotations": ([],),
    "store": (False,),
    "detail": ("auto", "high"),
}
"""Clients send these unasked. With these values they ask for nothing."""


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value not in (None, *_IDLE_VALUES.get(key, ()))}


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
    content: Annotated[list[Content], Field(max_length=1000), BeforeValidator(_as_parts)]


class StreamOptions(_Part):
    include_usage: bool = False


class ChatRequest(_Part):
    model: str
    messages: Annotated[list[Message], Field(min_length=1, max_length=1000)]
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=200)]],
        Field(max_length=16),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""


def parse_request(body: bytes) -> ChatRequest:
    try:
        return ChatRequest.model_validate_json(body)
    except ValidationError as error:
        problem = min(error.errors(include_input=False), key=lambda found: found["type"] == "extra_forbidden")
    param = ".".join(f"{part!s:.60}" for part in problem["loc"]) or None
    if problem["type"] == "extra_forbidden":
        raise Refusal(
            400,
            f"This server cannot honour {param!r}; leave it out.",
            param=param,
            code="unsupported_parameter",
        )
    raise Refusal(
        400, f"{param or 'The request'}: {problem['msg'].removeprefix('Value error, ')}.", param=param
    )
