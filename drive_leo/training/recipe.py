"""A recipe: everything that decides a training run."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from drive_leo.errors import DriveLeoError
from drive_leo.presets import parse_overrides, read_settings, with_overrides
from drive_leo.spec import AnyCase, ModelSpec, Strict, validated
from drive_leo.storage.files import StrPath

Overrides = Mapping[str, Any] | Iterable[str]
"""A dict, or `key=value` words."""

Fraction = Annotated[float, Field(ge=0, lt=1)]


LOSS = "loss"
"""What `keep_best` takes besides a metric's name."""
_GRPO_KEYS = ("rewards", "group_size", "temperature", "kl", "signal_patience")
_GRPO_DEFAULTS = {"learning_rate": 1e-6, "schedule": "linear", "warmup_ratio": 0.0, "weight_decay": 0.0}
"""TRL's, where they are not fine-tuning's."""


def _is_off(value: Any) -> bool:
    return str(value).strip().lower() in ("", "none", "false")


def _metric_name(text: str) -> str:
    """A file's and a function's names keep their letters."""
    name, colon, rest = text.strip().partition(":")
    return text.strip() if ".py:" in text else name.lower().replace("-", "_") + colon + rest


class DataSource(Strict):
    """`weight` is how often each scene comes up in an epoch: 0.5 is a random half, 2 is twice."""

    path: str
    weight: PositiveFloat = 1.0

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike):
            return value
        text = os.path.expanduser(value)
        weighted = re.fullmatch(r"(.+):(\d*\.?\d+)", text)
        return {"path": weighted[1], "weight": weighted[2]} if weighted else {"path": text}


class Recipe(Strict):
    """`model_settings` holds the `model.KEY` settings, without that prefix."""

    version: Literal[1] = 1
    model: str = "leo-small"
    model_settings: dict[str, Any] = Field(default_factory=dict)
    data: Annotated[tuple[DataSource, ...], Field(min_length=1)]
    validation: str | None = None
    output: Annotated[str, Field(min_length=1)]

    method: Annotated[Literal["sft", "grpo"], AnyCase] = "sft"
    reasoning: bool = True
    rewards: dict[str, NonNegativeFloat] = Field(default_factory=dict)
    group_size: Annotated[int, Field(ge=2)] = 8
    temperature: PositiveFloat = 1.0
    kl: NonNegativeFloat = 0.0
    signal_patience: PositiveInt = 50

    train: Annotated[tuple[str, ...], Field(min_length=1)] = ("bridge", "language")
    lora_rank: NonNegativeInt = 0
    lora_alpha: PositiveFloat | None = None
    lora_dropout: Fraction = 0.0

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    epochs: PositiveInt = 1
    max_steps: PositiveInt | None = None
    batch_size: PositiveInt = 128
    even_answers: bool = False
    questions_per_sequence: PositiveInt | None = None
    turns: Annotated[Literal["independent", "chain", "stochastic"], AnyCase] = "independent"
    turns_beta: tuple[PositiveFloat, PositiveFloat] = (2.0, 2.0)

    learning_rate: PositiveFloat = 4e-5
    projector_learning_rate: PositiveFloat | None = None
    schedule: Annotated[Literal["cosine", "linear", "constant"], AnyCase] = "cosine"
    warmup_ratio: Fraction = 0.03
    weight_decay: NonNegativeFloat = 0.01
    adam_betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    max_grad_norm: NonNegativeFloat = 1.0

    keep_best: str | None = None
    patience: PositiveInt | None = None
    judge: str | None = None

    device: Annotated[Literal["auto", "cpu", "cuda", "mps"], AnyCase] = "auto"
    dtype: Annotated[Literal["auto", "fp32", "bf16"], AnyCase] = "auto"
    deepspeed: str | None = None
    gradient_checkpointing: bool = False
    micro_batch_tokens: PositiveInt = 8192
    logging_steps: PositiveInt = 10
    eval_steps: PositiveInt | None = None
    save_steps: PositiveInt = 200
    keep_checkpoints: PositiveInt = 2
    report_to: tuple[str, ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _by_method(cls, values: Any) -> Any:
        return _GRPO_DEFAULTS | values if str(values.get("method")).lower() == "grpo" else values

    @field_validator("rewards", mode="before")
    @classmethod
    def _as_weights(cls, value: Any) -> Any:
        """From `choice,format=0.2`, from a list of such, or from a mapping."""
        if isinstance(value, Mapping):
            pairs = list(value.items())
        else:
            named = value if isinstance(value, list | tuple) else str(value).split(",")
            if not all(isinstance(each, str) for each in named) or callable(value):
                raise ValueError("name each as text, such as choice, format=0.2 or mine.py:function")
            parts = (each.partition("=") for each in named if not _is_off(each))
            pairs = [(name, weight.strip() if equals else 1.0) for name, equals, weight in parts]
        weights = {_metric_name(str(name)): weight for name, weight in pairs}
        if len(weights) < len(pairs):
            raise ValueError("a reward is named twice; name it once, with a weight")
        return weights

    @field_validator("data", "train", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.exists(value)):
            return [value]
        return (
            [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value
        )

    @field_validator("report_to", mode="before")
    @classmethod
    def _as_names(cls, value: Any) -> Any:
        names = value if isinstance(value, list | tuple) else str(value).split(",")
        return [str(name).strip().lower() for name in names if not _is_off(name)]

    @field_validator("model_settings")
    @classmethod
    def _paths_as_text(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {
            key: os.fspath(each) if isinstance(each, os.PathLike) else each for key, each in settings.items()
        }

    @field_validator("keep_best")
    @classmethod
    def _as_metric(cls, name: str | None) -> str | None:
        return name and (_metric_name(name) if ".py:" in name else _metric_name(name).removeprefix("eval_"))

    @field_validator("model", "validation", "output", "deepspeed", "judge", mode="before")
    @classmethod
    def _as_path(cls, value: Any) -> Any:
        return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value

    @field_validator(
        "validation",
        "deepspeed",
        "max_steps",
        "questions_per_sequence",
        "keep_best",
        "patience",
        mode="before",
    )
    @classmethod
    def _switched_off(cls, value: Any) -> Any:
        return None if _is_off(value) else value

    @model_validator(mode="after")
    def _make_sense(self) -> Self:
        if self.lora_rank and "language" not in self.train:
            raise ValueError("LoRA trains the language model; add language to train, or set lora_rank=0")
        if self.turns != "independent" and self.questions_per_sequence == 1:
            raise ValueError(
                f"turns={self.turns} needs several questions a sequence; raise questions_per_sequence"
            )
        if self.keep_best and not self.validation:
            raise ValueError("keep_best chooses on a validation file; give one as validation=FILE")
        if self.patience and not self.keep_best:
            raise ValueError("patience counts validations that bring no new best; add keep_best=loss")
        if self.judge and not (self.metric or self.rewards):
            raise ValueError("judge scores answers for keep_best; set keep_best=lingo_judge, or remove judge")
        return self

    @model_validator(mode="after")
    def _suit_the_method(self) -> Self:
        if self.method == "sft":
            for key in _GRPO_KEYS:
                if getattr(self, key) != Recipe.model_fields[key].get_default(call_default_factory=True):
                    other = ", or set model.temperature for the answers" * (key == "temperature")
                    raise ValueError(f"{key} is for reinforcement learning; add method=grpo{other}")
        elif not any(self.rewards.values()):
            raise ValueError("method=grpo needs a reward; give one, such as rewards=choice")
        elif self.lora_dropout:
            raise ValueError(
                "with lora_dropout, GRPO would train another model than it draws from; set lora_dropout=0"
            )
        elif self.turns != "independent":
            raise ValueError(
                f"turns={self.turns} makes conversations up from references, which GRPO does not learn; "
                "set turns=independent"
            )
        return self

    @property
    def metric(self) -> str | None:
        """The metric that each validation must answer questions for, if any."""
        return None if self.keep_best == LOSS else self.keep_best

    def validates_at(self, step: int, steps: int) -> bool:
        every = self.eval_steps or self.save_steps
        return self.validation is not None and (step == steps or step % every == 0)

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False)


def as_overrides(overrides: Overrides) -> dict[str, Any]:
    return dict(overrides) if isinstance(overrides, Mapping) else parse_overrides(overrides)


def load_recipe(recipe: StrPath, overrides: Overrides = ()) -> Recipe:
    """A shipped name or a YAML file, with overrides laid on it."""
    name = str(recipe)
    values: dict[str, Any] = {"model_settings": {}}
    for layer in (read_settings(name, "recipes"), as_overrides(overrides)):
        for key, value in layer.items():
            if key == "model" and isinstance(value, Mapping):
                values["model"] = value.get("extends", values.get("model", "leo-small"))
                values["model_settings"] |= {k: v for k, v in value.items() if k != "extends"}
            elif key.startswith("model."):
                values["model_settings"][key.removeprefix("model.")] = value
            elif key in ModelSpec.model_fields and key not in Recipe.model_fields:
                raise DriveLeoError(f"{name}: unknown key {key!r}; the nearest known one is 'model.{key}'.")
            else:
                values = with_overrides(values, {key: value})
    return validated(Recipe, values, name)
