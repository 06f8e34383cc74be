"""What every judge gives: whether an answer agrees with a reference."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, inf
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.metrics.rules import final_references
from drive_leo.reasoning import final_answer

Case = tuple[str, Sequence[str], str]
"""A question, its references and the answer to be judged."""


@dataclass(frozen=True)
class Verdict:
    """`logit` is the highest over the references. `truncated` says that the judge missed the answer's end.

    A language model's logit is infinite, and `unreadable` says that its reply was neither yes nor no.
    """

    logit: float
    truncated: bool = False
    unreadable: bool = False

    @property
    def correct(self) -> bool:
        return self.logit > 0

    @property
    def probability(self) -> float:
        return 1 / (1 + exp(min(-self.logit, 700)))


class Judge(ABC):
    """Made by `load_judge`. Threads may share it. Show `label` wherever its verdicts are shown."""

    name: str
    is_lingo_judge = gives_probabilities = False
    warning: str | None = None

    def verdicts(self, cases: Sequence[Case], *, in_passing: bool = False) -> list[Verdict]:
        """One for each case's final answer. Reasoning that never ended is wrong, and is not put to the judge.

        `in_passing` is for answers that will not come again, as in training: nothing is shown or stored.
        """
        finals = [
            None
            if (final := final_answer(answer)) is None
            else (question, final_references(texts) or texts, final)
            for question, texts, answer in cases
        ]
        given = iter(self._judge(list(filter(None, finals)), in_passing))
        return [next(given) if case else Verdict(-inf) for case in finals]

    @abstractmethod
    def _judge(self, cases: Sequence[Case], in_passing: bool) -> list[Verdict]: ...

    @property
    def label(self) -> str:
        return "Lingo-Judge" if self.is_lingo_judge else f"{self.name} (not Lingo-Judge)"

    def describe(self) -> dict[str, Any]:
        """What a result records of it."""
        return {"name": self.name, "is_lingo_judge": self.is_lingo_judge}

    def require_readable(self, readable: Sequence[bool]) -> None:
        """Refuse to make a score out of replies of which not one could be read."""
        if readable and not any(readable):
            raise DriveLeoError(
                f"None of the {len(readable):,} replies of {self.name} could be read; give another judge, "
                "or a --judge-prompt that asks for yes or no (for DriveLM, a number from 0 to 100)."
            )
