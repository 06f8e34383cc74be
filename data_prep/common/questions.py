"""Gathering a scene's questions from rows, where a repeated question brings another reference."""

from collections.abc import Iterable
from dataclasses import replace

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Question, question_fault


def check_question(question: Question) -> Question:
    """Refuse a question while its row can still be named."""
    if fault := question_fault(question):
        raise DriveLeoError(f"the question {fault}")
    return question


def add_question(questions: dict[str, Question], question: Question) -> None:
    """Add to a scene's questions, which are keyed by id."""
    check_question(question)
    earlier = questions.get(question.id)
    if earlier is None:
        if question.parent is not None and question.parent not in questions:
            raise DriveLeoError(f"the parent {question.parent!r} is not an earlier question; mend its id.")
        questions[question.id] = question
    elif earlier.question == question.question:
        questions[question.id] = replace(earlier, answers=earlier.answers + question.answers)
    else:
        raise DriveLeoError(
            f"the id {question.id!r} already belongs to another question of this clip "
            f"({earlier.question[:60]!r}); rename one."
        )


def given_answers(texts: Iterable[str]) -> tuple[str, ...]:
    """An empty answer means that there is none yet."""
    return tuple(filter(None, texts))
