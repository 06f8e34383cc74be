"""Verdicts that need no judge: exact `match`, and `choice` for closed questions answered in sentences."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from drive_leo.evaluation.answers.kinds import kind_of
from drive_leo.evaluation.answers.options import options_in, picked_option

MATCH_RULE = "the answer equals a reference, apart from case, punctuation, articles and number words"
CHOICE_RULE = (
    "on a lettered, yes-or-no, either-or or counting question, the first option that the answer names is "
    "the references' own; on any other, the answer equals a reference"
)

_ARTICLES = frozenset({"a", "an", "the"})
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
# A number keeps its sign and decimal point, so that 1.5, -15 and 15 stay apart.
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|\w+")
_PREPOSITIONS = frozenset({"on", "in", "at", "to", "by", "your", "my", "is", "it"})
_YES_NO = frozenset({"yes", "no"})
# "No idea" and "No parking" don't say no, unless the question is whether there is any.
_OPENS_WITH_YES_OR_NO = re.compile(r"\W*(yes\b|no\b(?=\s*(?:[^\w\s]|$)|\s+(?:there|it|i|we|they|the)\b))")
_ASKS_IF_ANY = re.compile(r"\b(?:(?:is|are|was|were) there|any)\b")


def words(text: str) -> list[str]:
    """Lower-case words without punctuation or articles, and with small numbers as digits."""
    plain = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
    found = [_DIGITS.get(word, word) for word in _WORD.findall(plain)]
    kept = [word for word in found if word not in _ARTICLES]
    # Alone or among other letters, "A" is an option's, not an article.
    return found if all(len(word) == 1 and word.isalpha() for word in kept) else kept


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


def _agreed(picks: Iterable[str | None]) -> str | None:
    """What all of the references that take an option take. The others put it in other words."""
    taken = set(picks) - {None}
    return taken.pop() if len(taken) == 1 else None


def _yes_or_no(question: str, references: Sequence[str]) -> str | None:
    openings = [next(iter(words(text)), None) for text in references]
    if len(set(openings)) > 1 and not _ASKS_IF_ANY.search(question.casefold()):
        openings = [
            found and found[1] for found in (_OPENS_WITH_YES_OR_NO.match(t.casefold()) for t in references)
        ]
    return _agreed(word for word in openings if word in _YES_NO)


def choices(question: str, references: Sequence[str], answer: str) -> tuple[str, str | None] | None:
    """The right option and the one that the answer takes, or None where the question is not a closed one."""
    lettered = options_in(question)
    if lettered and (truth := _agreed(picked_option(lettered, text, words) for text in references)):
        return truth, picked_option(lettered, answer, words)
    if "how many" in question.casefold() and (truth := _agreed(map(_count, references))):
        return truth, _count(answer)
    if truth := _yes_or_no(question, references):
        return truth, _first_of(_YES_NO, answer)
    options = _either_or(question)
    picks = [_first_of(options, text) for text in references]
    # In "any cars or vans?", that one reference says "cars" does not make it a choice.
    if (truth := _agreed(picks)) and (all(picks) or kind_of(question) == "either-or"):
        return truth, _first_of(options, answer)
    return None


def chooses_right(question: str, references: Sequence[str], answer: str) -> bool:
    """The `choice` rule, which gives the verdicts wherever there is no judge."""
    picked = choices(question, references, answer)
    return matches(answer, references) or (picked is not None and picked[0] == picked[1])
