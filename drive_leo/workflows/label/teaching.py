"""The teacher's part in `label`: which of its earlier answers still stand, and its new ones."""

import gc
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from drive_leo.endpoint import spot_check
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.short_answers import words
from drive_leo.inference.interface import Engine, Query
from drive_leo.predictions import Key, Prediction, key_of, read_record
from drive_leo.progress import counted, notify, track
from drive_leo.reasoning import final_answer
from drive_leo.scenes import Question, Scene, fingerprint, shown_digest, write_scenes
from drive_leo.workflows.engines import AnyModel, as_engine
from drive_leo.workflows.label.merging import Merged
from drive_leo.workflows.label.record import (
    Label,
    Record,
    asked_digest,
    history,
    short_digest,
    teacher_folder,
)
from drive_leo.workflows.predict import predict
from drive_leo.workflows.predict.resuming import check_same_model

_UNVOUCHED = "their frames or conversations have changed, or cannot be vouched for"


@dataclass
class Teacher:
    """It is loaded only if there is something to ask, or an earlier answer of its own to vouch for."""

    model: AnyModel
    out: Path
    device: str
    dtype: str
    settings: Mapping[str, Any] | None
    nproc: int
    skip_bad: bool
    _outdated: set[str | None] = field(default_factory=set)
    """The record's models that bear this teacher's name, and no longer answer as it does."""
    _answers: dict[Key, tuple[Prediction, str]] = field(default_factory=dict)
    """Each with a digest of what was asked."""
    _description: dict[str, Any] = field(default_factory=dict)
    _run: Path | None = None

    @cached_property
    def name(self) -> str:
        if isinstance(self.model, str | os.PathLike):
            return os.fspath(self.model)
        return str(self._engine.describe()["model"])

    @cached_property
    def _engine(self) -> Engine:
        return as_engine(self.model, self.device, self.settings, self.dtype)

    def without_stale(self, merged: Merged, record: Record) -> list[Scene]:
        """The scenes, less each earlier label that the teacher might not give today."""
        own: dict[str | None, dict[tuple[str, str], tuple[Scene, Question]]] = {}
        for scene, labels in self._standing(merged, record):
            for question in scene.questions:
                if question.id in labels and question.teacher == self.name:
                    own.setdefault(labels[question.id].model, {})[scene.id, question.id] = scene, question
        if unknown := own.pop(None, None):
            notify(f"note: no record says how {counted(len(unknown), 'label')} came about; they are kept.")
        reasons = Counter[str]()
        for model, asked in own.items():
            if reason := self._change(record.models[str(model)], asked):
                self._outdated.add(model)
                reasons[reason] += len(asked)
        standing = list(self._standing(merged, record))
        dropped = sum(map(len, merged.labels.values())) - sum(len(labels) for _, labels in standing)
        reasons[_UNVOUCHED] = dropped - reasons.total()
        for reason, count in (+reasons).items():
            notify(f"Asking again for {counted(count, 'unreviewed label')}, since {reason}.")
        return [scene for scene, _ in standing]

    def _standing(self, merged: Merged, record: Record) -> Iterator[tuple[Scene, dict[str, Label]]]:
        """Each scene with its labels that stand and this run's new ones, and what vouches for those."""
        for scene in track(merged.scenes, "Checking labels", "scene"):
            earlier, known = merged.labels.get(scene.id, set()), record.labels.get(scene.id, {})
            fresh = {q.id: new for q in scene.questions if (new := self._answers.get(key_of(scene.id, q.id)))}
            shown = shown_digest(scene) if earlier or fresh else ""
            questions: dict[str, Question] = {}
            labels: dict[str, Label] = {}
            for question in scene.questions:
                asked = asked_digest(shown, question, questions) if shown else ""
                if question.id in earlier:
                    label = known.get(question.id)
                    if label and label.asked == asked and label.model not in self._outdated:
                        labels[question.id] = label
                    else:
                        question = _unanswered(question)
                if not question.answers and question.id in fresh and fresh[question.id][1] == asked:
                    question = _answered(question, fresh[question.id][0], self.name)
                    labels[question.id] = Label(asked, short_digest(self._description))
                questions[question.id] = question
            yield replace(scene, questions=tuple(questions.values())), labels

    def _change(
        self, before: Mapping[str, Any], asked: Mapping[tuple[str, str], tuple[Scene, Question]]
    ) -> str | None:
        """Why the teacher is no longer the one that gave these labels."""
        try:
            check_same_model(self.out, before, json.loads(json.dumps(self._engine.describe())))
        except DriveLeoError:
            return f"the weights or settings of {self.name} have changed"

        def ask_again(keys: list[tuple[str, str]]) -> list[str]:
            answers = []
            for scene, question in (asked[key] for key in keys):
                query = Query(question.question, history(question, {q.id: q for q in scene.questions}))
                (answer,) = self._engine.answer(self._engine.encode(scene), [query])
                answers.append(final_answer(answer.text) or "")
            return answers

        stored = {key: question.answers[0] for key, (_, question) in asked.items()}
        if self._engine.remote and not spot_check(stored, ask_again):
            return f"{self.name} now answers otherwise"
        return None

    def ask(self, scenes: Sequence[Scene]) -> None:
        """Answer their open questions. A stopped run is taken up, and other questions start afresh."""
        if not scenes:
            return
        folder = teacher_folder(self.out)
        self._run = folder / f"{fingerprint(scenes)}.csv"
        if (read_record(self._run) or {}).get("complete"):
            self.tidy()  # Its answers were taken in long ago, and are being asked again.
        write_scenes(self._run.with_suffix(".jsonl"), scenes)
        rows = predict(
            self._run.with_suffix(".jsonl"),
            out=self._run,
            unanswered_only=True,
            overwrite=True,
            skip_bad=self.skip_bad,
            **self._how_to_load(),
        )
        self._description = (read_record(self._run) or {})["model"]
        said = {row.key: row for row in rows if row.answer.strip() and not row.refused}
        for scene in scenes:
            shown, questions = shown_digest(scene), dict[str, Question]()
            for question in scene.questions:
                if row := said.get(key := key_of(scene.id, question.id)):
                    self._answers[key] = row, asked_digest(shown, question, questions)
                questions[question.id] = _answered(question, row, self.name) if row else question

    def _how_to_load(self) -> dict[str, Any]:
        if self.nproc == 1 and "_engine" in vars(self):
            return {"model": self._engine}
        if vars(self).pop("_engine", None):
            import torch

            # The ranks need its memory.
            gc.collect()
            torch.cuda.empty_cache()
        return {name: getattr(self, name) for name in ("model", "nproc", "device", "dtype", "settings")}

    def filled_in(self, merged: Merged, record: Record) -> tuple[list[Scene], Record, int]:
        """The scenes with the new answers, a record that vouches for their labels, and how many are new."""
        scenes, labels = zip(*self._standing(merged, record), strict=True)
        by_scene = {scene.id: own for scene, own in zip(scenes, labels, strict=True) if own}
        models = record.models | {short_digest(self._description): self._description}
        used = {label.model for own in labels for label in own.values()}
        new = sum(
            key_of(name, question) in self._answers for name, own in by_scene.items() for question in own
        )
        return list(scenes), Record(labels=by_scene, models={k: models[k] for k in models if k in used}), new

    def tidy(self) -> None:
        """The output now holds what the predictions did, and what got no answer must be asked again."""
        if self._run is None:
            return
        for path in self._run.parent.glob(f"*{self._run.stem}.*"):
            path.unlink()
        with suppress(OSError):
            self._run.parent.rmdir()


def _unanswered(question: Question) -> Question:
    return replace(question, answers=(), reasoning=None, source=None, teacher=None, confidence=None)


def _answered(question: Question, row: Prediction, teacher: str) -> Question:
    return replace(
        question,
        answers=(row.answer.strip(),),
        reasoning=row.reasoning or None,
        source="model",
        teacher=teacher,
        confidence=_confidence(row),
    )


def _confidence(row: Prediction) -> float | None:
    """Of a yes or a no, how sure the teacher was of the side, whatever words came after it."""
    if row.yes_probability is None:
        return row.confidence
    return row.yes_probability if words(row.answer)[:1] == ["yes"] else 1 - row.yes_probability
