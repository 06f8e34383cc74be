"""StochasT's Balanced Latin Square: a conversation's questions, asked in every position and succession."""

from collections.abc import Sequence
from typing import TypeVar

FILLER_QUESTION = "What is the weather like?"
MAX_CONVERSATION = 8

Item = TypeVar("Item")


def orderings(count: int) -> list[list[int]]:
    """Williams's design. An odd count gains the index `count`, which is the unscored filler question.

    Each index comes once in each position, and once straight after each other index.
    """
    size = count + count % 2
    first = [(turn + 1) // 2 if turn % 2 else -(turn // 2) % size for turn in range(size)]
    return [[(index + shift) % size for index in first] for shift in range(size)]


def conversations(questions: Sequence[Item]) -> list[Sequence[Item]]:
    """Cut a scene's questions into runs of near-equal length, since n of them cost n² answers."""
    total = len(questions)
    parts = -(-total // MAX_CONVERSATION)
    return [questions[part * total // parts : (part + 1) * total // parts] for part in range(parts)]
