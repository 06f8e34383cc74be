"""What a model is and how it is asked, as validated settings. No torch here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from drive_leo.errors import DriveLeoError, alike

VISUAL_TOKEN = -1
"""Stands in `input_ids` where a tile's embedding goes, so that no text can be mistaken for one."""
NO_LABEL = -100
NO_PARENT = -1
BASE_ENCODER = "base"
DEFAULT_MODEL = "leo-small"
TILE_SIDE = 16
"""The side of a tile's square of tokens, where the base sets none of its own."""


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Settings(Strict):
    """What may be changed without changing the weights.

    Without `think`, a model keeps its own way. One that reasons has `reasoning_tokens` beyond an answer's.
    """

    frames: int | tuple[int, ...] = 2
    max_tiles: PositiveInt = 6
    system_prompt: str = ""
    frame_times: bool = False
    think: bool | None = None
    reasoning_tokens: NonNegativeInt = 4096
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    max_new_tokens: PositiveInt = 64
    temperature: NonNegativeFloat = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    feature_cache: str | None = None

    @field_validator("frames", mode="before")
    @classmethod
    def _split_indices(cls, frames: Any) -> Any:
        if isinstance(frames, str) and "," in frames:
            return [index for index in frames.split(",") if index.strip()]
        return frames

    @field_validator("frames")
    @classmethod
    def _choose_some(cls, frames: int | tuple[int, ...]) -> int | tuple[int, ...]:
        if (frames if isinstance(frames, int) else len(frames)) < 1:
            raise ValueError("give a count of 1 or more, or indices such as [0, 4]")
        return frames


class EncoderSpec(Strict):
    """`source` is `base` for the base model's own encoder, or a hub name or folder."""

    source: str
    image_size: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


class RoseSpec(Strict):
    every: PositiveInt = 4
    blocks: PositiveInt = 64
    width: PositiveInt = 512
    heads: PositiveInt = 8
    max_frames: PositiveInt = 64


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(_lower)


class ModelSpec(Settings):
    """`revisions` has the commit of each source on the hub. Loading fills in those that are not given."""

    version: Literal[1] = 1
    architecture: Annotated[Literal["leo", "rose"], AnyCase] = "leo"
    base: str
    encoders: Annotated[tuple[EncoderSpec, ...], Field(min_length=1)] = (EncoderSpec(source=BASE_ENCODER),)
    tiling: Annotated[Literal["dynamic", "none", "grid", "overlap"], AnyCase] = "dynamic"
    grid: tuple[PositiveInt, PositiveInt] = (2, 2)
    overlap: Annotated[float, Field(gt=0, lt=1)] = 0.25
    merge: Annotated[Literal["interleave", "append", "channel", "cross_attention"], AnyCase] = "interleave"
    fusion: Annotated[Literal["post", "pre"], AnyCase] = "post"
    motion: bool = False
    frame_labels: bool = True
    video: bool = False
    context: PositiveInt = 8192
    token_grid: PositiveInt | None = None
    rose: RoseSpec = RoseSpec()
    revisions: dict[str, str] = {}

    def pinned(self, source: str) -> str:
        """The base or an encoder as `NAME@COMMIT`, where its commit is known."""
        return f"{source.partition('@')[0]}@{self.revisions[source]}" if source in self.revisions else source

    @model_validator(mode="after")
    def _make_sense(self) -> Self:
        if self.architecture == "rose" and len(self.encoders) > 1:
            raise ValueError("ROSE has one encoder, whose features go to its generator; list only one")
        if self.architecture == "rose" and self.motion:
            raise ValueError("motion is added to the frames' tokens, and ROSE has none; set motion to false")
        if self.architecture == "rose" and self.frame_times:
            raise ValueError("frame_times labels the frames' tokens, and ROSE has none; set it to false")
        if self.architecture != "rose" and self.rose != RoseSpec():
            raise ValueError("the rose settings do nothing in Leo; start from a ROSE preset")
        if len(self.encoders) == 1 and (self.merge, self.fusion) != ("interleave", "post"):
            raise ValueError("merge and fusion combine encoders, and this model has one; add another")
        if self.tiling in ("grid", "overlap") and self.grid == (1, 1):
            raise ValueError("a grid of one tile is no tiling; set tiling to none, or enlarge grid")
        if self.rose.width % self.rose.heads:
            raise ValueError("rose.width must be a multiple of rose.heads")
        return self


@dataclass(frozen=True)
class Layout:
    """What prompts need to know of a model; it follows from the configs alone.

    With a `pixel_range`, a frame is not cut: it keeps its shape, with that many pixels. With
    `positions_a_second`, a video's positions follow its clock.
    """

    tile_size: int
    tokens_per_tile: int
    pixel_range: tuple[int, int] | None = None
    positions_a_second: float | None = None


Schema = TypeVar("Schema", bound=BaseModel)


def validated(schema: type[Schema], values: Mapping[str, Any], where: str) -> Schema:
    """Build settings, or refuse in one line that names the key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A mistyped key is the likelier cause of anything else that is wrong.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    path = [str(part) for part in problem["loc"] if part != "int"]
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        known = _schema_at(schema, path[:-1]).model_fields
        like = alike(path[-1], known)
        advice = f"the nearest known one is {like!r}" if like else f"the keys are {', '.join(known)}"
        raise DriveLeoError(f"{where}: unknown key {key!r}; {advice}.")
    if problem["type"] == "missing":
        raise DriveLeoError(f"{where}: {key} is not set; give it a value.")
    reason = problem["msg"].removeprefix("Value error, ")
    raise DriveLeoError(f"{where}: {key}={problem['input']!r}: {reason}." if key else f"{where}: {reason}.")


def _schema_at(schema: type[BaseModel], path: list[str]) -> type[BaseModel]:
    for part in path:
        if field := schema.model_fields.get(part):
            inner = (field.annotation, *get_args(field.annotation))
            schema = next(kind for kind in inner if isinstance(kind, type) and issubclass(kind, BaseModel))
    return schema
