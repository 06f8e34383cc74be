"""A recipe with its data read and its model resolved: all that can be checked before weights load."""

import gc
import heapq
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from drive_leo.checkpoints.devices import DTYPES
from drive_leo.checkpoints.faults import FAULTS
from drive_leo.checkpoints.loading import ModelSource, resolve_model
from drive_leo.checkpoints.manifest import read_manifest
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.metrics.registry import find_metric
from drive_leo.progress import track
from drive_leo.prompts.processor import Processor
from drive_leo.reasoning import split_reasoning
from drive_leo.scenes import Question, Scene, fingerprint, read_scenes, shown_digest
from drive_leo.spec import Settings
from drive_leo.storage.digests import digest_of
from drive_leo.training.planning.plan import StepPlan, learnt
from drive_leo.training.recipe import Recipe
from drive_leo.training.run_folder import RECORD_NAME, RunFolder
from drive_leo.training.zero import deepspeed_config

_FREE_TO_CHANGE = {"output", "logging_steps", "eval_steps", "save_steps", "keep_checkpoints", "report_to"}
_FREE_TO_CHANGE |= {"signal_patience"}
_KNOWN_BY_CONTENT = {"model", "model_settings", "data", "validation", "deepspeed", "dtype"}
_EACH_ONCE = {
    "epochs": 1,
    "max_steps": None,
    "turns": "independent",
    "questions_per_sequence": None,
    "even_answers": False,
}
_READERS = 8
_LEAST_TO_THINK = 256
_LONGEST = 50
"""The text with the most tokens is taken to be among this many with the most letters."""


@dataclass(frozen=True)
class TrainingJob:
    """`identity` is everything that decides the losses, as flat JSON: a run resumes only if it is equal."""

    recipe: Recipe
    ranks: int
    source: ModelSource
    scenes: list[Scene]
    plan: StepPlan
    validation_scenes: list[Scene]
    validation_plan: StepPlan | None
    deepspeed: dict[str, Any] | None
    identity: dict[str, Any]
    rank: int = 0

    @property
    def shards_weights(self) -> bool:
        return self.deepspeed is not None and self.deepspeed["zero_optimization"]["stage"] == 3

    @property
    def offloads_optimizer(self) -> bool:
        zero = self.deepspeed["zero_optimization"] if self.deepspeed else {}
        return bool(zero.get("offload_optimizer", {}).get("device", "none") != "none")

    @property
    def lowest_is_best(self) -> bool:
        return self.recipe.metric is None or find_metric(self.recipe.metric).lower_is_better

    def fitted(self, processor: Processor) -> Processor:
        """With room to write what the data teaches, where nobody has chosen a limit."""
        answers = (answer for scene in self.scenes for each in scene.questions for answer in each.answers)
        thoughts = _thoughts(self.scenes if self.recipe.method == "sft" else ())

        def longest(texts: Iterable[str]) -> int:
            finalists = heapq.nlargest(_LONGEST, texts, key=len)
            return max(
                (len(processor.chat.encode([each.encode(errors="replace").decode()])) for each in finalists),
                default=0,
            )

        spec, limits = processor.spec, {}
        final = (split_reasoning(each, whole=True).answer if "<" in each else each for each in answers)
        if (answer := longest(final)) >= spec.max_new_tokens:
            limits["max_new_tokens"] = min(answer + answer // 4, max(spec.context // 8, spec.max_new_tokens))
        if thought := longest(thoughts):
            limits["reasoning_tokens"] = max(2 * thought, _LEAST_TO_THINK)
        unchosen = {
            key: value
            for key, value in limits.items()
            if key not in self.recipe.model_settings
            and getattr(spec, key) == Settings.model_fields[key].default
        }
        return processor.with_spec(spec.model_copy(update=unchosen)) if unchosen else processor

    def checked_folder(self) -> RunFolder:
        """The output, unless it holds what this job may not go on from."""
        folder = RunFolder(self.recipe.output)
        folder.check(self.identity)
        for checkpoint in () if folder.finished else folder.checkpoints()[-1:]:
            # A starting model's own faults stay with it, so they are the same before and after.
            inherited = self.source.manifest.faults if self.source.manifest else ()
            if faults := [FAULTS[key] for key in read_manifest(checkpoint).faults if key not in inherited]:
                raise DriveLeoError(
                    f"{folder.path} cannot be resumed, because it was begun with a fault of an earlier "
                    f"release: {', and '.join(faults)}. Train it again, in another output."
                )
        return folder


@contextmanager
def uncollected() -> Iterator[None]:
    """Scenes and steps are millions of objects with no cycles, which the collector would walk many times."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _without_reasoning(scene: Scene) -> Scene:
    def plain(question: Question) -> Question:
        answers = tuple(split_reasoning(answer, whole=True).answer for answer in question.answers)
        return replace(question, answers=answers, reasoning=None)

    return replace(scene, questions=tuple(map(plain, scene.questions)))


def _thoughts(scenes: Iterable[Scene]) -> Iterator[str]:
    """The reasoning that is learnt, whether it stands beside an answer or opens it."""
    for question in (scene.questions[index] for scene in scenes for index in learnt(scene)):
        inline = (split_reasoning(each, whole=True).reasoning for each in question.answers if "<" in each)
        yield from filter(None, (question.reasoning, *inline))


def _source(recipe: Recipe, scenes: Sequence[Scene]) -> ModelSource:
    settings: dict[str, Any] = {"seed": recipe.seed}
    if recipe.method == "sft" and any(_thoughts(scenes)):
        settings["think"] = True
    source = resolve_model(recipe.model, settings | recipe.model_settings)
    if begun := RunFolder(recipe.output).checkpoints():
        # The hub's base may have moved on since.
        revisions = read_manifest(begun[-1]).spec.revisions | source.spec.revisions
        source = replace(source, spec=source.spec.model_copy(update={"revisions": revisions}))
    return source


def _questioned(path: str, recipe: Recipe) -> list[Scene]:
    scenes = [scene for scene in read_scenes(path) if learnt(scene)]
    if not recipe.reasoning:
        scenes = list(map(_without_reasoning, scenes))
    if not scenes:
        raise DriveLeoError(
            f"{path} holds no questions to learn from; give a scene file with questions and answers."
        )
    return scenes


def _functions(recipe: Recipe) -> list[str]:
    """The digests of the user's files that reward or choose."""
    sources = (find_metric(name).source for name in (*recipe.rewards, recipe.metric or "") if ".py:" in name)
    return [source["digest"] for source in sources if source]


def _shown(scenes: Iterable[Scene]) -> str:
    """A picture may be replaced by another of its name and size."""
    listed = list(scenes)
    pool = ThreadPoolExecutor(_READERS)
    try:
        return digest_of(list(track(pool.map(shown_digest, listed), "Reading frames", "scene", len(listed))))
    finally:
        pool.shutdown(cancel_futures=True)


@uncollected()
def prepare_job(recipe: Recipe, ranks: int = 1, *, to_plan: bool = False) -> TrainingJob:
    """A job that is only `to_plan` reads its frames just if there is a run to compare them with."""
    deepspeed = deepspeed_config(recipe.deepspeed, recipe.max_grad_norm)
    sources = [(_questioned(data.path, recipe), data.weight) for data in recipe.data]
    held_out = _questioned(recipe.validation, recipe) if recipe.validation else []
    source = _source(recipe, [scene for scenes, _ in sources for scene in scenes])
    plan = StepPlan(sources, recipe)
    model = source.spec.model_dump(mode="json", exclude={"feature_cache", "revisions"})
    identity = {
        **recipe.model_dump(mode="json", exclude=_FREE_TO_CHANGE | _KNOWN_BY_CONTENT),
        **{f"model.{key}": value for key, value in model.items()},
        "model": source.manifest and source.manifest.weights,
        "data": [{"fingerprint": fingerprint(scenes), "weight": weight} for scenes, weight in sources],
        "even_answers": plan.resting > 0,
        "deepspeed": deepspeed,
        "ranks": ranks,
    }
    if functions := _functions(recipe):
        identity["functions"] = functions
    if recipe.dtype != "auto":  # Or else the machine that trains will say.
        identity["precision"] = str(DTYPES[recipe.dtype])
    if recipe.keep_best:
        identity["validation"] = fingerprint(held_out)
    if not to_plan or RunFolder(recipe.output).path.joinpath(RECORD_NAME).exists():
        identity["data_frames"] = _shown(scene for scenes, _ in sources for scene in scenes)
        if recipe.keep_best:
            identity["validation_frames"] = _shown(held_out)
    job = TrainingJob(
        recipe,
        ranks,
        source,
        [scene for scenes, _ in sources for scene in scenes],
        plan,
        held_out,
        StepPlan([(held_out, 1.0)], recipe.model_copy(update=_EACH_ONCE)) if held_out else None,
        deepspeed,
        identity,
    )
    if source.spec.feature_cache and job.shards_weights:
        raise DriveLeoError(
            "Under ZeRO-3 every rank must run the encoders, so none may skip them; "
            "clear model.feature_cache, or use deepspeed=zero2."
        )
    if recipe.method == "grpo" and job.shards_weights:
        raise DriveLeoError(
            "GRPO draws from whole weights on each rank, and ZeRO-3 shards them; use deepspeed=zero2."
        )
    return job
