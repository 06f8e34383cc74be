"""The rule that sorts questions into kinds where the data gives no category."""

import re
from functools import lru_cache

from drive_leo.evaluation.answers.options import options_in

_AUXILIARY = r"^(is|are|am|was|were|do|does|did|can|could|should|would|will|has|have|must|may)\b"
# The first that fits wins.
KINDS = {
    "action": r"\b(current action|justification)\b",
    "counting": r"\bhow many\b",
    "reason": r"\bwhy\b",
    "either-or": rf"(,|{_AUXILIARY}(?!.*\b(any|there)\b)).*\bor\b[^,]*$",
    "yes or no": _AUXILIARY,
    "colour": r"\bcolou?rs?\b",
    "plan": r"\b(should|would|will|next)\b",
    "place": r"\b(where|which (lane|side))\b",
    "description": r"\b(what|which|who|how|describe)\b",
}
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in KINDS.items()}
# Enough of a question to tell its kind, and little enough that no pattern is slow.
_LENGTH = 300


@lru_cache(maxsize=1 << 14)
def kind_of(question: str) -> str:
    if options_in(question):
        return "lettered options"
    text = " ".join(question.casefold().split())[:_LENGTH]
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.search(text)), "other")
