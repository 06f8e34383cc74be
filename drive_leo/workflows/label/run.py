"""Have a teacher answer the questions that have no answer, into a scene file that `train` takes."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.metrics.rules import words
from drive_leo.inference.interface import Engine
from drive_leo.predictions import Key, Prediction, key_of
from drive_leo.progress import counted, notify
from drive_leo.scenes import Question, Scene, fingerprint, iter_scenes, read_scenes, write_scenes
from drive_leo.storage.files import StrPath
from drive_leo.tables import clean_text
from drive_leo.workflows.predict import predict
from drive_leo.workflows.predict.resuming import sole_writer
from drive_leo.workflows.wordings import gather_questions

_FEWEST_TO_LEAN = 20


class _Standing(IntEnum):
    """An answer gives way only to one that stands as high. People and data sets write; reviewers accept."""

    UNANSWERED = 0
    LABELLED = 1
    ACCEPTED = 2
    WRITTEN = 3


@dataclass(frozen=True)
class Labelled:
    """How many of the file's questions have each standing. `new` counts those that this run answered."""

    path: Path
    teacher: str
    new: int
    unanswered: int
    unreviewed: int
    accepted: int
    written: int


def label(
    scenes: StrPath,
    model: StrPath | Engine,
    out: StrPath,
    *,
    questions: str | Sequence[str] = (),
    question_file: StrPath | None = None,
    reviewed: StrPath | None = None,
    skip_bad: bool = False,
    nproc: int = 1,
    device: str = "auto",
    dtype: str = "auto",
    settings: Mapping[str, Any] | None = None,
) -> Labelled:
    """Ask the scenes' own questions and those given, but none that has an answer here, in `out` or in review.

    `reviewed` is the file that the dashboard saved to, by default `NAME.reviewed.jsonl` beside `out`.
    """
    out = Path(out)
    if out.is_dir() or out.suffix.lower() != ".jsonl":
        raise DriveLeoError(f"--out {out} is not the name of a scene file; give one that ends in .jsonl.")
    if out.resolve() == Path(scenes).resolve():
        raise DriveLeoError(f"{out} is both read and written; give another --out.")
    teacher = os.fspath(model) if isinstance(model, str | os.PathLike) else model.describe()["model"]
    added = gather_questions(questions, question_file)
    given = [_with_questions(scene, added) for scene in read_scenes(scenes)]

    def gathered() -> list[Scene]:
        return _gathered(given, out, Path(reviewed or out.with_suffix(".reviewed.jsonl")), bool(reviewed))

    with sole_writer(out):
        known = gathered()
        if not any(scene.questions for scene in known):
            raise DriveLeoError(f"{scenes} holds no questions; give some with -q or --questions.")
        answers: dict[Key, Prediction] = {}
        if todo := [scene for scene in known if not all(question.answers for question in scene.questions)]:
            # Named by what is asked, so that a stopped run is taken up, and new questions start afresh.
            asked = out.with_suffix(".teacher") / f"{fingerprint(todo)}.jsonl"
            write_scenes(asked, todo)
            rows = predict(
                asked,
                model,
                asked.with_suffix(".csv"),
                unanswered_only=True,
                skip_bad=skip_bad,
                nproc=nproc,
                device=device,
                dtype=dtype,
                settings=settings,
            )
            answers = {row.key: row for row in rows if row.answer.strip() and not row.refused}
            if not answers:
                asked.with_suffix(".csv").unlink()  # Or the next run would take these up, and not ask again.
            known = gathered()  # Someone may have answered in the meantime.
        _check_teachers(known, teacher, out, asking=bool(todo))
        labelled = [_answered(scene, answers, teacher) for scene in known]
        write_scenes(out, labelled)
    _warn_of_leaning(labelled)
    kinds = Counter(_standing(question) for scene in labelled for question in scene.questions)
    before = sum(not question.answers for scene in known for question in scene.questions)
    return Labelled(out, teacher, before - kinds[_Standing.UNANSWERED], *(kinds[kind] for kind in _Standing))


def _with_questions(scene: Scene, added: Iterable[Question]) -> Scene:
    own = {clean_text(question.question) for question in scene.questions if question.parent is None}
    return replace(scene, questions=(*scene.questions, *(q for q in added if q.question not in own)))


def _standing(question: Question) -> _Standing:
    if not question.answers:
        return _Standing.UNANSWERED
    if question.source != "model":
        return _Standing.WRITTEN
    return _Standing.LABELLED if question.teacher else _Standing.ACCEPTED


def _gathered(given: Sequence[Scene], out: Path, reviewed: Path, named: bool) -> list[Scene]:
    """Lay the earlier output and the review over the scenes. No scene is dropped."""
    scenes = {scene.id: scene for scene in given}
    paths = [out] * out.exists() + [reviewed] * (named or reviewed.exists())
    # As they were saved, so that an answer typed into `out` outlasts the review that it corrects.
    for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns if path.exists() else 0):
        for later in iter_scenes(path):
            scenes[later.id] = _overlaid(scenes.get(later.id, later), later, path)
    return list(scenes.values())


def _overlaid(scene: Scene, later: Scene, path: Path) -> Scene:
    def shown(one: Scene) -> list[str]:
        return [os.path.realpath(frame.path) for frame in one.frames]

    if shown(scene) != shown(later):
        raise DriveLeoError(f"{path} has other frames for the scene {scene.id!r}; give another --out.")
    questions = {question.id: question for question in scene.questions}
    for question in later.questions:
        if _superseded(question, later, scene):
            continue
        earlier = questions.get(question.id, question)
        if clean_text(earlier.question) != clean_text(question.question) and question.source != "user":
            raise DriveLeoError(
                f"{path} has another wording for question {question.id!r} of the scene {scene.id!r}; "
                "give another --out."
            )
        if question.id not in questions or (
            _standing(question) >= _standing(earlier) and not question.context
        ):
            questions[question.id] = replace(question, parent=earlier.parent)
    return replace(scene, questions=tuple(questions.values()))


def _superseded(question: Question, own: Scene, scene: Scene) -> bool:
    """An unreviewed label gives way where the scene now asks the same under another id."""
    alike = {q.id for q in scene.questions if not q.parent and clean_text(q.question) == question.question}
    alone = not question.parent and all(q.parent != question.id for q in own.questions)
    return alone and bool(alike) and question.id not in alike and _standing(question) <= _Standing.LABELLED


def _check_teachers(scenes: Sequence[Scene], teacher: str, out: Path, asking: bool) -> None:
    teachers = Counter(q.teacher for scene in scenes for q in scene.questions if q.teacher and q.answers)
    if teachers and not asking and teacher not in teachers:
        raise DriveLeoError(
            f"Every question already has an answer, from {' and '.join(teachers)}; to hear {teacher}, "
            f"give scenes without answers, and another --out than {out}."
        )
    for other, count in teachers.items():
        if other != teacher:
            notify(f"Kept {counted(count, 'answer')} from {other}.")


def _warn_of_leaning(scenes: Iterable[Scene]) -> None:
    """Small teachers say yes to everything, and a student would learn just that."""
    openings: dict[str, Counter[str]] = defaultdict(Counter)
    for question in (question for scene in scenes for question in scene.questions if question.answers):
        openings[question.question]["".join(words(question.answers[0])[:1])] += 1
    for text, counts in openings.items():
        if counts.keys() in ({"yes"}, {"no"}) and counts.total() >= _FEWEST_TO_LEAN:
            notify(
                f"note: all {counts.total()} answers to {text!r} are {min(counts)}, so a model would learn "
                "nothing else; correct some in review, or give a better teacher."
            )


def _answered(scene: Scene, answers: Mapping[Key, Prediction], teacher: str) -> Scene:
    def filled(question: Question) -> Question:
        row = answers.get(key_of(scene.id, question.id))
        if question.answers or row is None:
            return question
        return replace(
            question,
            answers=(row.answer.strip(),),
            source="model",
            teacher=teacher,
            confidence=_confidence(row),
        )

    return replace(scene, questions=tuple(map(filled, scene.questions)))


def _confidence(row: Prediction) -> float | None:
    """Of a yes or a no, how sure the teacher was of the side, whatever words came after it."""
    if row.yes_probability is None:
        return row.confidence
    return row.yes_probability if words(row.answer)[:1] == ["yes"] else 1 - row.yes_probability
