"""Have a teacher answer the questions that have no answer, into a scene file that `train` takes."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.short_answers import words
from drive_leo.progress import counted, notify
from drive_leo.scenes import Question, Scene, iter_scenes, read_scenes, write_partial
from drive_leo.storage.files import StrPath, replacing, write_text
from drive_leo.storage.outputs import locked
from drive_leo.tables import clean_text
from drive_leo.workflows.engines import AnyModel
from drive_leo.workflows.label.merging import Merged, Source, merge
from drive_leo.workflows.label.record import (
    GIVEN,
    OUT,
    Record,
    Standing,
    all_said,
    load_record,
    path_from,
    pictures,
    record_path,
    standing,
)
from drive_leo.workflows.label.teaching import Teacher
from drive_leo.workflows.wordings import gather_questions

_FEWEST_TO_LEAN = 20
_MARKS = "events.reviewed.jsonl"
"""Where the dashboard saves a search's marks, beside all of that search's scene files."""
_SHORTLIST = "shortlist.jsonl"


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


@typed_call
def label(
    scenes: StrPath,
    model: AnyModel,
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
    overwrite: bool = False,
) -> Labelled:
    """Ask the scenes' own questions and those given, but none that a person or a fresh label has answered.

    `reviewed` is the file that the dashboard saved to, by default `NAME.reviewed.jsonl` beside `out`.
    `overwrite` replaces an `out` that `label` did not write from these scenes.
    """
    path, out = Path(scenes), Path(out)
    if (path / _SHORTLIST).is_file():
        path /= _SHORTLIST
    if out.is_dir() or out.suffix.lower() != ".jsonl":
        raise DriveLeoError(f"--out {out} is not the name of a scene file; give one that ends in .jsonl.")
    named = None if reviewed is None else Path(reviewed)
    if out.resolve() in {each.resolve() for each in (path, *_reviews(path, out, named))}:
        raise DriveLeoError(f"{out} is both read and written; give another --out.")
    teacher = Teacher(model, out, device, dtype, settings, nproc, skip_bad)
    added, own = gather_questions(questions, question_file), read_scenes(path)
    given = Source(GIVEN, path, {scene.id: _with_questions(scene, added) for scene in own})

    def gathered() -> tuple[list[Source], Record, Merged]:
        earlier, record = _earlier(out, given, overwrite)
        saved = [each for each in _reviews(path, out, named) if each == named or each.exists()]
        sources = [given, *earlier, *(_source(path_from(out, each), each) for each in saved)]
        return sources, record, merge(sources, record)

    with locked(out):
        _, record, merged = gathered()
        if not any(scene.questions for scene in merged.scenes):
            raise DriveLeoError(f"{path} holds no questions; give some with -q or --questions.")
        known = teacher.without_stale(merged, record)
        todo = [scene for scene in known if not all(question.answers for question in scene.questions)]
        _check_teachers(known, teacher.name, out, asking=bool(todo))
        teacher.ask(todo)
        sources, record, merged = gathered()  # Someone may have answered in the meantime.
        labelled, new, count = teacher.filled_in(merged, record)
        _write(out, labelled, _completed(new, out, own, labelled, sources))
        teacher.tidy()
    _warn_of_leaning(labelled)
    kinds = Counter(standing(question) for scene in labelled for question in scene.questions)
    return Labelled(out, teacher.name, count, *(kinds[kind] for kind in Standing))


def _with_questions(scene: Scene, added: Iterable[Question]) -> Scene:
    own = {clean_text(question.question) for question in scene.questions if question.parent is None}
    ids = {question.id for question in scene.questions}
    new = (question for question in added if question.question not in own and question.id not in ids)
    return replace(scene, questions=(*scene.questions, *new))


def _reviews(scenes: Path, out: Path, named: Path | None) -> list[Path]:
    """Each file once. A review that is itself the scenes is read as those."""
    beside = [scenes.with_suffix(".reviewed.jsonl"), scenes.with_name(_MARKS)]
    paths = {each.resolve(): each for each in (*beside, named or out.with_suffix(".reviewed.jsonl"))}
    return [path for real, path in paths.items() if real != scenes.resolve()]


def _source(role: str, path: Path) -> Source:
    return Source(role, path, {scene.id: scene for scene in iter_scenes(path)})


def _earlier(out: Path, given: Source, overwrite: bool) -> tuple[list[Source], Record]:
    """The output as it stands, with its record, if it is label's own for these scenes."""
    try:
        if not out.exists() or not out.stat().st_size:
            load_record(out, [])  # Another file of the record's name is not ours to replace.
            return [], Record()
        earlier = _source(OUT, out)
        record = load_record(out, list(earlier.scenes.values()))
        if record is None:
            raise DriveLeoError(f"{out} was not written by label; give another --out")
        if record.source not in (None, path_from(out, given.path)) and record.scenes.isdisjoint(given.scenes):
            raise DriveLeoError(f"{out} holds the labels of {record.source}; give another --out")
    except DriveLeoError as error:
        if overwrite:
            return [], Record()
        raise DriveLeoError(f"{str(error).rstrip('.')}, or add --overwrite to start it again.") from None
    return [earlier], record


def _completed(
    record: Record, out: Path, own: Sequence[Scene], labelled: Sequence[Scene], sources: Sequence[Source]
) -> Record:
    asked = {(scene.id, question.id) for scene in own for question in scene.questions}
    added = {s.id: [q.id for q in s.questions if (s.id, q.id) not in asked] for s in labelled}
    by_people = (s for s in labelled if any(standing(q) >= Standing.ACCEPTED for q in s.questions))
    said = {source.role: all_said(source.scenes.values()) for source in sources if source.role != OUT}
    return record.model_copy(
        update={
            "source": path_from(out, sources[0].path),
            "scenes": {scene.id for scene in own},
            "added": {name: ids for name, ids in added.items() if ids},
            "pictures": {scene.id: pictures(scene) for scene in by_people},
            "said": said | {OUT: all_said(labelled)},
        }
    )


def _write(out: Path, scenes: Sequence[Scene], record: Record) -> None:
    """Neither file takes its place until both are whole."""
    with replacing(os.path.realpath(out)) as partial:
        write_partial(partial, out, scenes)
        write_text(record_path(out), record.model_dump_json() + "\n")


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
