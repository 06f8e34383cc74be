"""A sweep file: the settings to try, and the runs that they expand into."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.benchmarks.lingoqa import JUDGE
from drive_leo.presets import read_settings, with_overrides
from drive_leo.spec import Strict, validated
from drive_leo.storage.files import StrPath
from drive_leo.training.recipe import Overrides, Recipe, as_overrides, load_recipe

MAX_RUNS = 1000
_SET_BY_THE_SWEEP = {"data": "data", "output": "output", "seed": "seeds", "model.seed": "seeds"}


class Stage(Strict):
    """Training that comes before the sweep's own recipe, on data of its own."""

    recipe: str
    data: str
    settings: dict[str, Any] = Field(default_factory=dict)


class Sweep(Strict):
    """`held_out` is a share of `data`, or a scene file. Each variant is crossed with the whole grid."""

    version: Literal[1] = 1
    recipe: str = "lingoqa-small"
    settings: dict[str, Any] = Field(default_factory=dict)
    before: tuple[Stage, ...] = ()
    data: str
    held_out: Annotated[float | str, Field(union_mode="left_to_right")] = 0.1
    benchmark: str | None = None
    output: Annotated[str, Field(min_length=1)]
    variants: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    seeds: Annotated[tuple[int, ...], Field(min_length=1)] = (0,)
    metric: str = JUDGE
    judge: str | None = None
    judge_prompt: str | None = None

    @field_validator("seeds", mode="before")
    @classmethod
    def _as_list(cls, seeds: Any) -> Any:
        return str(seeds).split(",") if isinstance(seeds, int | str) else seeds

    @field_validator("seeds")
    @classmethod
    def _distinct(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a seed is listed twice; list each once")
        return seeds

    @field_validator("held_out")
    @classmethod
    def _some_but_not_all(cls, held_out: float | str) -> float | str:
        if isinstance(held_out, float) and not 0 < held_out < 1:
            raise ValueError("give a share between 0 and 1, or a scene file")
        return held_out

    @field_validator("data", "held_out", "benchmark", "output", "judge", "judge_prompt", mode="before")
    @classmethod
    def _as_path(cls, value: Any) -> Any:
        return str(Path(value).expanduser()) if isinstance(value, Path) or str(value)[:1] == "~" else value


@dataclass(frozen=True)
class Run:
    """One setting at one seed. `stages` are trained in turn, each from the one before."""

    folder: Path
    stages: tuple[Recipe, ...]


@dataclass(frozen=True)
class Setting:
    name: str
    overrides: dict[str, Any]
    runs: tuple[Run, ...]


def load_sweep(file: StrPath, overrides: Overrides = ()) -> Sweep:
    """A shipped name or a YAML file. `settings.KEY=VALUE` changes a recipe key in every run."""
    values = read_settings(str(file), "sweeps")
    for key, value in as_overrides(overrides).items():
        section, _, rest = key.partition(".")
        # Recipe keys hold dots of their own.
        if section in ("settings", "grid") and rest and isinstance(values.setdefault(section, {}), dict):
            values[section][rest] = value
        else:
            values = with_overrides(values, {key: value})
    return validated(Sweep, values, str(file))


def _combinations(sweep: Sweep) -> list[tuple[str, dict[str, Any]]]:
    if not (sweep.variants or sweep.grid):
        raise DriveLeoError("The sweep has nothing to compare; give it variants or a grid.")
    count = max(1, len(sweep.variants)) * len(sweep.seeds) * math.prod(map(len, sweep.grid.values()))
    if count > MAX_RUNS:
        raise DriveLeoError(f"The sweep has {count:,} runs, and the limit is {MAX_RUNS:,}; shrink its grid.")
    combinations = []
    for variant, changes in (sweep.variants or {"": None}).items():
        for values in product(*sweep.grid.values()):
            point = dict(zip(sweep.grid, values, strict=True))
            words = [variant, *(f"{key}={value}" for key, value in point.items())]
            combinations.append((", ".join(filter(None, words)), (changes or {}) | point))
    return combinations


def _stages(sweep: Sweep, overrides: Mapping[str, Any], data: Path, seed: int, folder: Path) -> Run:
    own = sweep.settings | dict(overrides)
    if taken := own.keys() & _SET_BY_THE_SWEEP:
        key = min(taken)
        raise DriveLeoError(
            f"A sweep sets each run's {key}; give it as the sweep's {_SET_BY_THE_SWEEP[key]}."
        )
    # The design must be the same in every stage, since it decides the weights' shapes.
    design = {key: value for key, value in own.items() if key.partition(".")[0] == "model"}
    steps = [(stage.recipe, stage.settings | design | {"data": stage.data}) for stage in sweep.before]
    steps.append((sweep.recipe, own | {"data": data}))
    stages: list[Recipe] = []
    for number, (name, settings) in enumerate(steps, 1):
        output = folder / ("model" if number == len(steps) else f"stage-{number}")
        recipe = load_recipe(name, settings | {"seed": seed, "output": output})
        stages.append(recipe.model_copy(update={"model": stages[-1].output}) if stages else recipe)
    return Run(folder, tuple(stages))


def expand(sweep: Sweep, data: Path) -> list[Setting]:
    """Every setting with its runs, which train on `data`."""
    settings: dict[str, Setting] = {}
    for name, overrides in _combinations(sweep):
        slug = re.sub(r"[^\w=.]+", "-", name.lower()).strip("-.")[:200]
        if not slug or slug in settings:
            raise DriveLeoError(f"The setting {name!r} has no name of its own; rename it, or list it once.")
        folder = Path(sweep.output, "runs", slug)
        try:
            runs = [_stages(sweep, overrides, data, seed, folder / f"seed-{seed}") for seed in sweep.seeds]
        except DriveLeoError as error:
            raise DriveLeoError(f"In the setting {name!r}: {error}") from None
        settings[slug] = Setting(name, overrides, tuple(runs))
    return list(settings.values())
