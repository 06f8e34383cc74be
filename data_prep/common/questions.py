"""Gathering a scene's questions from rows, where a repeated question brings another reference."""

import re
from collections.abc import Iterable
from dataclasses import replace

from drive_leo.errors import DriveLeoError
from drive_leo.reasoning import split_reasoning
from drive_leo.scenes import Question, question_fault

_TAGGED = re.compile(r"<(answer|conclusion)>(.*)</\1>", re.IGNORECASE | re.DOTALL)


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
        # Reasoning leads to the first answer.
        reasoning = earlier.reasoning if earlier.answers else question.reasoning or earlier.reasoning
        questions[question.id] = replace(
            earlier, answers=earlier.answers + question.answers, reasoning=reasoning
        )
    else:
        raise DriveLeoError(
            f"the id {question.id!r} already belongs to another question of this clip "
            f"({earlier.question[:60]!r}); rename one."
        )


def given_answers(texts: Iterable[str]) -> tuple[str, ...]:
    """An empty answer means that there is none yet."""
    return tuple(filter(None, texts))


def taken_apart(written: str) -> tuple[str, str]:
    """The reasoning and the bare answer of a text such as `<think>...</think><answer>Yes.</answer>`."""
    reasoning, answer, ended = split_reasoning(written, whole=True) if "<" in written else ("", written, True)
    if not ended:
        raise DriveLeoError("the answer's reasoning never ends; close it with </think>, and then answer.")
    tagged = _TAGGED.fullmatch(answer)
    return reasoning, tagged[2].strip() if tagged and f"<{tagged[1]}>" not in tagged[2] else answer
