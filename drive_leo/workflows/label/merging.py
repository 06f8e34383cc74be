"""Joining the scenes, the earlier output and the reviews, by what has changed in each answer."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.short_answers import words
from drive_leo.progress import counted, notify
from drive_leo.scenes import Question, Scene
from drive_leo.tables import clean_text
from drive_leo.workflows.label.record import (
    GIVEN,
    OUT,
    Record,
    Said,
    Standing,
    pictures,
    said,
    short_digest,
    standing,
)

_CONFLICTS_IN_A_LINE = 3


@dataclass(frozen=True)
class Source:
    """A scene file that holds answers. `role` is its key in a record."""

    role: str
    path: Path
    scenes: Mapping[str, Scene]


@dataclass(frozen=True, eq=False)
class _Copy:
    """One file's version of a question. `before` is what that file held at the last run."""

    source: Source
    question: Question
    before: Said | None

    @property
    def changed(self) -> bool:
        return said(self.question) != self.before

    @property
    def by_a_person(self) -> bool:
        return standing(self.question) >= Standing.ACCEPTED and not self.question.context


@dataclass(frozen=True)
class Merged:
    """`labels` names, by scene, the teacher's answers that come from the earlier output, and may be stale."""

    scenes: list[Scene]
    labels: dict[str, set[str]]


def merge(sources: Sequence[Source], record: Record) -> Merged:
    """The given scenes come first among `sources`, then the output if there is one, and then the reviews."""
    merged, conflicts = Merged([], {}), list[str]()
    repainted = []
    for name in dict.fromkeys(name for source in sources for name in source.scenes):
        holders = [source for source in sources if name in source.scenes]
        scene = holders[0].scenes[name]
        questions: dict[str, Question] = {}
        copies = _copies(name, holders, record)
        kept_from: dict[str, Source] = {}
        for key, alike in copies.items():
            chosen = _chosen(name, alike, conflicts)
            if not _belongs(name, chosen, alike[0], scene, record):
                continue
            for parent in _missing_parents(alike[0].question, copies, questions):
                questions[parent.id] = replace(parent, context=True, learn=False)
            questions[key] = _with_answer(alike[0].question, chosen.question)
            if chosen.by_a_person and chosen.source is not holders[0]:
                kept_from[chosen.source.role] = chosen.source
            elif chosen.source.role == OUT and standing(chosen.question) == Standing.LABELLED:
                merged.labels.setdefault(name, set()).add(key)
        for source in kept_from.values():
            _check_same_frames(scene, source, record)
        if kept_from and record.pictures.get(name) and record.pictures[name] != pictures(scene):
            repainted.append(name)
        if questions or holders[0].role == GIVEN:
            merged.scenes.append(replace(scene, questions=tuple(questions.values())))
    _refuse(conflicts)
    if repainted:
        notify(
            f"note: people's answers were kept for {counted(len(repainted), 'scene')} whose pictures have "
            f"changed, such as {repainted[0]!r}; see that they still hold."
        )
    return merged


def _copies(scene_id: str, holders: Sequence[Source], record: Record) -> dict[str, list[_Copy]]:
    """By id. An answer to another wording is an answer to another question, which gets an id of its own."""
    copies: dict[str, list[_Copy]] = {}
    for source in holders:
        before, renamed = record.said.get(source.role, {}).get(scene_id, {}), dict[str | None, str]()
        for question in source.scenes[scene_id].questions:
            copy = _Copy(source, question, before.get(question.id))
            first = copies.get(question.id, [copy])[0]
            if clean_text(first.question.question) != clean_text(question.question):
                if first.question.answers and not copy.changed and copy.before == first.before:
                    continue  # Whoever reworded it has kept or replaced their own answer.
                renamed[question.id] = f"{question.id}-{short_digest(clean_text(question.question))[:6]}"
                if not _as_edited(copy).by_a_person:
                    question = replace(question, context=True)
            name, parent = (renamed.get(each, each) for each in (question.id, question.parent))
            copy = _as_edited(replace(copy, question=replace(question, id=str(name), parent=parent)))
            copies.setdefault(copy.question.id, []).append(copy)
    return copies


def _as_edited(copy: _Copy) -> _Copy:
    """What was typed over an answer in the output is a person's, whatever the keys beside it still say."""
    question, before = copy.question, copy.before
    if copy.source.role != OUT or not copy.changed or not question.answers:
        return copy
    if before is None and standing(question) != Standing.LABELLED:
        return copy
    # Reasoning that was left as it stood argues for the answer that was replaced.
    reasoning = None if before and said(question).reasoning == before.reasoning else question.reasoning
    own = replace(question, source="user", teacher=None, confidence=None, reviewer=None, reasoning=reasoning)
    return replace(copy, question=own)


def _with_answer(asked: Question, answered: Question) -> Question:
    """How a question is put is for the first file that holds it to say."""
    return replace(
        answered,
        question=asked.question,
        parent=asked.parent,
        category=asked.category or answered.category,
        tags=asked.tags,
    )


def _meaning(answers: Sequence[str]) -> set[str]:
    """Case and a last full stop make no other answer. Other marks may, as in -1.5."""
    return {clean_text(answer).casefold().rstrip(".") for answer in answers}


def _chosen(scene_id: str, copies: Sequence[_Copy], conflicts: list[str]) -> _Copy:
    given = copies[0] if copies[0].source.role == GIVEN else None
    people = [copy for copy in copies if copy.by_a_person and not _only_agrees(copy, given)]
    if not people:
        usable = [c for c in copies if c.source.role in (GIVEN, OUT) and not c.question.context]
        return next((copy for copy in usable if copy.question.answers), copies[0])
    # The output holds what was settled last time, so the others count only where they have changed since.
    settled = any(copy.source.role == OUT for copy in people)
    live = [copy for copy in people if copy.changed or copy.source.role == OUT or not settled]
    left = [old for old in live if not any(_supersedes(new, old, given) for new in live)] or live
    meanings = [_meaning(copy.question.answers) for copy in left]
    if any(meaning != meanings[0] for meaning in meanings):
        sides = " but ".join(f"{' / '.join(c.question.answers)!r:.80} in {c.source.path}" for c in left)
        conflicts.append(f"question {copies[0].question.id!r} of scene {scene_id!r} is {sides}")
    best = max(left, key=lambda copy: (standing(copy.question), copy.changed))
    return given if given in people and given and said(given.question) == said(best.question) else best


def _only_agrees(copy: _Copy, given: _Copy | None) -> bool:
    """To accept a model's answer beside a written one says that it is right too, and replaces nothing."""
    if given is None or standing(given.question) != Standing.WRITTEN:
        return False
    return standing(copy.question) == Standing.ACCEPTED and _reviewed(copy, given, given)


def _supersedes(new: _Copy, old: _Copy, given: _Copy | None) -> bool:
    """Whether whoever gave the new answer had the old one in front of them."""
    if new is old or _meaning(new.question.answers) == _meaning(old.question.answers):
        return False
    if new.changed and not old.changed and new.before == said(old.question):
        return True
    return new.source.role not in (GIVEN, OUT) and _reviewed(new, old, given)


def _reviewed(review: _Copy, old: _Copy, given: _Copy | None) -> bool:
    if review.question.replaces is not None:
        return _meaning(old.question.answers) <= _meaning(review.question.replaces)
    # A review that does not say what it replaces was made of the scenes, unless they have changed too.
    if given is None or (given.before is not None and given.changed):
        return False
    return old.question.answers == given.question.answers


def _belongs(scene_id: str, chosen: _Copy, first: _Copy, scene: Scene, record: Record) -> bool:
    """What has left the scenes leaves the output, unless a person answered it."""
    question = chosen.question
    if first.source.role == GIVEN or (chosen.by_a_person and question.source != "derived"):
        return True
    if first.source.role != OUT or question.context:
        return False
    if scene is first.source.scenes[scene_id]:
        if scene_id in record.scenes:
            return False
    elif question.parent is None and any(
        own.parent is None and words(own.question) == words(question.question) for own in scene.questions
    ):
        return False
    return first.before is None or question.id in record.added.get(scene_id, ())


def _missing_parents(
    question: Question, copies: Mapping[str, Sequence[_Copy]], present: Mapping[str, Question]
) -> Iterator[Question]:
    """The turns that a kept answer follows up, earliest first."""
    if question.parent is not None and question.parent not in present:
        parent = copies[question.parent][0].question
        yield from _missing_parents(parent, copies, present)
        yield parent


def _check_same_frames(scene: Scene, source: Source, record: Record) -> None:
    theirs = source.scenes[scene.id]
    if [os.path.realpath(f.path) for f in scene.frames] == [os.path.realpath(f.path) for f in theirs.frames]:
        return
    was = pictures(theirs) or record.pictures.get(scene.id)
    if was and was != (pictures(scene) or was):
        raise DriveLeoError(
            f"{source.path} has people's answers about other frames for the scene {scene.id!r}; "
            "give that scene another id there, or give another --out."
        )


def _refuse(conflicts: Sequence[str]) -> None:
    if not conflicts:
        return
    listed = "; ".join(conflicts)
    if len(conflicts) > _CONFLICTS_IN_A_LINE:
        notify("\n".join(conflicts))
        listed = "they are listed above"
    raise DriveLeoError(
        f"People's answers conflict for {counted(len(conflicts), 'question')}, so nothing was changed "
        f"({listed}); make those files agree, and run it again."
    )
