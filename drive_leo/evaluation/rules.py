"""Verdicts that need no judge: exact `match`, and `choice` for closed questions answered in sentences."""

import re
import unicodedata
from collections.abc import Sequence

MATCH_RULE = "the answer equals a reference, apart from case, punctuation, articles and number words"
CHOICE_RULE = (
    "on a yes-or-no, either-or or counting question, the first option that the answer names is the "
    "references' own; on any other, the answer equals a reference"
)

_ARTICLES = frozenset({"a", "an", "the"})
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
# A number keeps its sign and decimal point, so that 1.5, -15 and 15 stay apart.
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|\w+")
_PREPOSITIONS = frozenset({"on", "in", "at", "to", "by", "your", "my", "is", "it"})
_YES_NO = frozenset({"yes", "no"})


def words(text: str) -> list[str]:
    """Lower-case words without punctuation or articles, and with small numbers as digits."""
    plain = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
    found = [_DIGITS.get(word, word) for word in _WORD.findall(plain)]
    # A lone "A" is an option's letter, not an article.
    return [word for word in found if word not in _ARTICLES] or found


def matches(answer: str, references: Sequence[str]) -> bool:
    """Normalised exact match with any of the references."""
    said = words(answer)
    return any(said == words(reference) for reference in references)


def _either_or(question: str) -> frozenset[str]:
    """The words on each side of the question's last `or`: left and right in "to the left or right?"."""
    asked = [word for word in words(question) if word not in _PREPOSITIONS]
    places = [index for index in range(1, len(asked) - 1) if asked[index] == "or"]
    return frozenset({asked[places[-1] - 1], asked[places[-1] + 1]}) if places else frozenset()


def _first_of(options: frozenset[str], text: str) -> str | None:
    return next((word for word in words(text) if word in options), None)


def _count(text: str) -> str | None:
    said = ("0" if word in ("no", "none") else word for word in words(text))
    return next((word for word in said if word.isdecimal()), None)


def _agreed(picks: Sequence[str | None]) -> str | None:
    return picks[0] if len(set(picks)) == 1 else None


def choices(question: str, references: Sequence[str], answer: str) -> tuple[str, str | None] | None:
    """The right option and the one that the answer takes, or None where the question is not a closed one."""
    if "how many" in question.casefold() and (truth := _agreed([_count(text) for text in references])):
        return truth, _count(answer)
    if (truth := _agreed([next(iter(words(text)), None) for text in references])) in _YES_NO:
        assert truth is not None
        return truth, _first_of(_YES_NO, answer)
    options = _either_or(question)
    if truth := _agreed([_first_of(options, text) for text in references]):
        return truth, _first_of(options, answer)
    return None


def chooses_right(question: str, references: Sequence[str], answer: str) -> bool:
    """The `choice` rule, which gives the verdicts wherever there is no judge."""
    picked = choices(question, references, answer)
    return matches(answer, references) or (picked is not None and picked[0] == picked[1])
