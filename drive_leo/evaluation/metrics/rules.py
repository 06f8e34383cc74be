"""Verdicts that need no judge: exact `match`, and `choice` for closed questions answered in sentences."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial

from drive_leo.evaluation.answers.kinds import kind_of
from drive_leo.evaluation.answers.options import (
    listed_options,
    numbered_options,
    options_in,
    picked_listed,
    picked_option,
    picked_options,
    takes_several,
)
from drive_leo.evaluation.answers.short_answers import (
    ASKS_FOR_COUNT,
    ASKS_IF_ANY,
    OPENS_WITH_YES_OR_NO,
    YES_OR_NO,
    count_in,
    side_taken,
    sides_of,
    words,
    yes_or_no,
)
from drive_leo.reasoning import final_answer

MATCH_RULE = "the answer equals a reference, apart from case, punctuation, articles and number words"
CHOICE_RULE = (
    "on a question with options, or a yes-or-no, either-or or counting one, the answer's choice is the "
    "references' own; on any other, the answer equals a reference"
)

LEAST_IN_CLASS = 3
_BARE_LETTERS = re.compile(r"\(?[A-H]\)?(?:, ?[A-H])*\.?")

Chooser = Callable[[str], str | None]


def final_references(references: Iterable[str]) -> tuple[str, ...]:
    """Each reference's final answer, where it has one."""
    return tuple(final for text in references if (final := final_answer(text)) and final.strip())


def matches(answer: str, references: Sequence[str]) -> bool:
    """Normalised exact match with any of the references."""
    final = final_answer(answer)
    return final is not None and words(final) in map(words, final_references(references))


def _agreed(picks: Iterable[str | None]) -> str | None:
    """What all of the references that take an option take. The others put it in other words."""
    taken = set(picks) - {None}
    return taken.pop() if len(taken) == 1 else None


def _yes_or_no(question: str, references: Sequence[str]) -> str | None:
    if references in (("0",), ("1",)):  # As a classifier's labels have it.
        return ("no", "yes")[int(references[0])] if kind_of(question) == "yes or no" else None
    openings = [next(iter(words(text)), "") for text in references]
    if len(set(openings)) > 1 and not ASKS_IF_ANY.search(question.casefold()):
        found = (OPENS_WITH_YES_OR_NO.match(text.casefold()) for text in references)
        openings = [each[1] for each in found if each]
    return _agreed(map(YES_OR_NO.get, openings))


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
    numbered = numbered_options(question)
    listed = numbered or listed_options(question)
    choose = partial(picked_listed, listed, words=words)
    # Where such a list divides is a guess, which a reference that is one of its parts bears out.
    if any(text in numbered or words(text) in map(words, listed.values()) for text in references):
        return (truth, choose) if (truth := _agreed(map(choose, references))) else None
    return None


@lru_cache(maxsize=1 << 17)
def _closed(question: str, written: tuple[str, ...]) -> tuple[str, Chooser] | None:
    """The right option, and how to read an answer's."""
    references = final_references(written)
    if among := _among_options(question, references):
        return among
    if ASKS_FOR_COUNT.search(question.casefold()) and (truth := _agreed(map(count_in, references))):
        return truth, count_in
    if truth := _yes_or_no(question, references):
        return truth, partial(yes_or_no, question)
    choose = partial(side_taken, sides_of(question))
    picks = list(map(choose, references))
    # In "any cars or vans?", that one reference says "cars" does not make it a choice.
    if (truth := _agreed(picks)) and (all(picks) or kind_of(question) == "either-or"):
        return truth, choose
    return None


@lru_cache(maxsize=1 << 17)
def _taken(question: str, references: tuple[str, ...], answer: str) -> tuple[str, str | None] | None:
    closed = _closed(question, references)
    return closed and (closed[0], closed[1](final_answer(answer) or "") if answer else None)


def choices(question: str, references: Sequence[str], answer: str) -> tuple[str, str | None] | None:
    """The right option and the one that the answer takes, or None where the question is not a closed one."""
    return _taken(question, tuple(references), answer)


def chooses_right(question: str, references: Sequence[str], answer: str) -> bool:
    """The `choice` rule."""
    picked = choices(question, references, answer)
    return (picked is not None and picked[0] == picked[1]) or matches(answer, references)


def rival_classes(asked: Sequence[tuple[str, Sequence[str]]]) -> list[tuple[str, str] | None]:
    """Each question's wording and right option, where that and another option of the wording both recur."""
    wordings = [" ".join(words(question)) for question, _ in asked]
    times = Counter(wordings)
    classes = [
        (wording, picked[0])
        if times[wording] >= 2 * LEAST_IN_CLASS and (picked := choices(question, references, ""))
        else None
        for wording, (question, references) in zip(wordings, asked, strict=True)
    ]
    common = {each for each, count in Counter(classes).items() if each and count >= LEAST_IN_CLASS}
    rivals = Counter(wording for wording, _ in common)
    return [each if each in common and rivals[each[0]] > 1 else None for each in classes]
