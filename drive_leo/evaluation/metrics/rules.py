"""Verdicts that need no judge: exact `match`, and `choice` for closed questions answered in sentences."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial

from drive_leo.evaluation.answers.kinds import kind_of
from drive_leo.evaluation.answers.options import (
    listed_options,
    options_in,
    picked_listed,
    picked_option,
    picked_options,
    stated,
    takes_several,
)
from drive_leo.reasoning import final_answer

MATCH_RULE = "the answer equals a reference, apart from case, punctuation, articles and number words"
CHOICE_RULE = (
    "on a question with options, or a yes-or-no, either-or or counting one, the answer's choice is the "
    "references' own; on any other, the answer equals a reference"
)

_ARTICLES = frozenset({"a", "an", "the"})
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}
# A number keeps its sign and decimal point, so that 1.5, -15 and 15 stay apart.
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|\w+")
# A table's library writes 2 as 2.0.
_UNSPOKEN = re.compile(r"['’]|(?<=\d)\.0+\b(?!\.\d)")
_PREPOSITIONS = frozenset({"on", "in", "at", "to", "by", "your", "my", "is", "it"})
_YES_NO = frozenset({"yes", "no"})
# "No idea" and "No parking" don't say no, unless the question is whether there is any.
_OPENS_WITH_YES_OR_NO = re.compile(r"\W*(yes\b|no\b(?=\s*(?:[^\w\s]|$)|\s+(?:there|it|i|we|they|the)\b))")
_ASKS_IF_ANY = re.compile(r"\b(?:(?:is|are|was|were) there|any)\b")
_BARE_LETTERS = re.compile(r"\(?[A-H]\)?(?:, ?[A-H])*\.?")

Chooser = Callable[[str], str | None]


@lru_cache(maxsize=1 << 16)
def words(text: str) -> list[str]:
    """Lower-case words without punctuation or articles, and with small numbers as digits."""
    plain = _UNSPOKEN.sub("", unicodedata.normalize("NFKC", text).casefold())
    found = [_DIGITS.get(word, word) for word in _WORD.findall(plain)]
    kept = [word for word in found if word not in _ARTICLES]
    # Alone or among other letters, "A" is an option's, not an article.
    return found if all(len(word) == 1 and word.isalpha() for word in kept) else kept


def final_references(references: Iterable[str]) -> tuple[str, ...]:
    """Each reference's final answer, where it has one."""
    return tuple(final for text in references if (final := final_answer(text)) and final.strip())


def matches(answer: str, references: Sequence[str]) -> bool:
    """Normalised exact match with any of the references."""
    final = final_answer(answer)
    return final is not None and words(final) in map(words, final_references(references))


def _either_or(question: str) -> frozenset[str]:
    """The words on each side of the question's last `or`: left and right in "to the left or right?"."""
    asked = [word for word in words(question) if word not in _PREPOSITIONS]
    places = [index for index in range(1, len(asked) - 1) if asked[index] == "or"]
    return frozenset({asked[places[-1] - 1], asked[places[-1] + 1]}) if places else frozenset()


def _first_of(options: frozenset[str], text: str) -> str | None:
    return next((word for part in stated(text) for word in words(part) if word in options), None)


def _count(text: str) -> str | None:
    said = ("0" if word in ("no", "none") else word for part in stated(text) for word in words(part))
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


def _among_options(question: str, references: Sequence[str]) -> tuple[str, Chooser] | None:
    choose: Chooser
    lettered = options_in(question)
    if not lettered and all(map(_BARE_LETTERS.fullmatch, references)):
        # Many files keep the letter, and not the options that it is one of.
        lettered = dict.fromkeys("ABCDEFGH", "")
    if lettered:
        several = takes_several(question, lettered, references)
        choose = partial(picked_options if several else picked_option, lettered, words=words)
        return (truth, choose) if (truth := _agreed(map(choose, references))) else None
    listed = listed_options(question)
    choose = partial(picked_listed, listed, words=words)
    # Where such a list divides is a guess, which a reference that is one of its parts bears out.
    if any(words(text) in map(words, listed.values()) for text in references):
        return (truth, choose) if (truth := _agreed(map(choose, references))) else None
    return None


@lru_cache(maxsize=1 << 16)
def _closed(question: str, written: tuple[str, ...]) -> tuple[str, Chooser] | None:
    """The right option, and how to read an answer's."""
    references = final_references(written)
    if among := _among_options(question, references):
        return among
    if "how many" in question.casefold() and (truth := _agreed(map(_count, references))):
        return truth, _count
    if truth := _yes_or_no(question, references):
        return truth, partial(_first_of, _YES_NO)
    options = _either_or(question)
    picks = [_first_of(options, text) for text in references]
    # In "any cars or vans?", that one reference says "cars" does not make it a choice.
    if (truth := _agreed(picks)) and (all(picks) or kind_of(question) == "either-or"):
        return truth, partial(_first_of, options)
    return None


def choices(question: str, references: Sequence[str], answer: str) -> tuple[str, str | None] | None:
    """The right option and the one that the answer takes, or None where the question is not a closed one."""
    closed = _closed(question, tuple(references))
    return closed and (closed[0], closed[1](final_answer(answer) or ""))


def chooses_right(question: str, references: Sequence[str], answer: str) -> bool:
    """The `choice` rule."""
    if matches(answer, references):
        return True
    picked = choices(question, references, answer)
    return picked is not None and picked[0] == picked[1]
