"""Which questions a file of reviewed answers holds, and how they follow each other."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Question, Scene


def is_reviewed(question: Question) -> bool:
    """The file also holds the questions that reviewed ones follow up, which nobody has passed."""
    by_review = question.source in ("model", "user") and question.teacher is None
    return by_review and bool(question.answers) and not question.context


def is_label(question: Question) -> bool:
    """Whether its answer is a teacher's, or one that `label` took in from a review."""
    return bool(question.teacher and question.answers) or is_reviewed(question)


def holds_only_review(scene: Scene) -> bool:
    parents = {question.parent for question in scene.questions}
    return bool(scene.questions) and all(is_reviewed(q) or q.id in parents for q in scene.questions)


def linked(scene: Scene, saved: Mapping[str, Question]) -> tuple[Question, ...]:
    """The saved questions, each after those that it follows up, as far as these have an answer to learn."""
    own = {question.id: question for question in scene.questions}
    # Whatever else the file holds stays, such as what was added in the chat or by hand.
    chosen = {
        name: q
        for name, q in saved.items()
        if name not in own or is_reviewed(q) or q.answers != own[name].answers
    }
    kept: dict[str, Question] = {}
    known = {**saved, **own}
    for name in chosen:
        parent = None
        for step in (*ancestors(known, known[name]), known[name]):
            step = chosen.get(step.id) or replace(step, context=step.context or is_reviewed(step))
            if any(map(str.strip, step.answers)):
                kept[step.id] = replace(step, parent=parent)
                parent = step.id
    return tuple(kept.values())


def ancestors(known: Mapping[str, Question], question: Question) -> list[Question]:
    """The questions that this one follows up, earliest first."""
    chain: list[Question] = []
    while question.parent is not None and question.parent in known:
        question = known[question.parent]
        chain.insert(0, question)
    return chain


def question_in_words(candidates: Iterable[Question], text: str) -> Question:
    """The question that has these words, whatever their case and punctuation, or else a new one."""
    text = text.strip()
    alike = [question for question in candidates if _words(question.question) == _words(text)]
    if len({question.parent for question in alike}) > 1:
        raise DriveLeoError(
            f"{len(alike)} of this scene’s questions have these words; click the right one and correct it."
        )
    return alike[0] if alike else Question("added-" + hashlib.sha256(text.encode()).hexdigest()[:10], text)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold()) or [text]
