"""Questions that list lettered options, and which of them an answer takes."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise

# A.  A)  A:  A -  (A)  [A], in either case, also in bold or as a list's items or an object's keys.
_MARKER = re.compile(
    r"(?<![^\s,;:?.])(?:[\[{]?['\"]|\*\*)?(?:(?:option|choice) )?"
    r"(?:[(\[]([a-z])[)\]][.:]?|([a-z])(?:\*\*|['\"](?=:))?(?:[.):、]|\s[-–]\s))",
    re.IGNORECASE,
)
_INSTRUCTION = re.compile(
    r"\n|(?<=[.?!;])\s+(?:answer|please|respond|reply|choose|select|pick|only|give|output|provide)\b",
    re.IGNORECASE,
)
_JOINER = re.compile(r"\s(?:or|and)\s*$")
_DECORATION = re.compile(r"\A.*</think>|</?answer>|\\boxed|[*_`\"“”{}$]", re.IGNORECASE | re.DOTALL)
_RULED_OUT = re.compile(r"(?i:(?:\bnot|n['’]t)(?: be)?(?: option)?) [(\[]?[A-Z]\b(?! [a-z])[)\]]?")
# "A" and "I" are also words, and so is any small letter, so those count only where no word follows.
_LETTER = (
    r"[(\[']?\b([B-HJ-Z](?![\w'’-])|[A-Za-z](?=[ \t]*(?:[.,;:!/()\]\n–]|'(?!\w)|-\s|$)"
    r"|\s+(?:because|is|or|and)\b))"
)
_STATED = re.compile(
    r"(?i:\b(?:answer|(?:correct|best|right|my) (?:option|choice))(?: is| would be)?[\s:]{0,9}(?:option )?)"
    + _LETTER
)
_OPENING = re.compile(_LETTER)
_MENTIONED = re.compile(
    r"(?i:\b(?:option|choice|choose|select|pick) [(\[]?([a-z])\b(?<!choose a)(?<!select a)(?<!pick a))"
    r"|[(\[]([A-Za-z])[)\]]|(?<![\w.])([A-Z])(?:[.)]|$)"
)
_HEDGE = re.compile(r"[)\].']?\s*(?:,|/|or|and)\s*[(\[]?[A-Z]\b(?! [a-z])")
_NEGATIONS = frozenset({"not", "isnt", "arent", "never", "than", "nor", "neither"})
_GLUE = frozenset({"and", "while", "it", "its", "is"})

Options = dict[str, str]
"""Each option's text, under its capital letter."""


@lru_cache(maxsize=4096)
def options_in(text: str) -> Options:
    """The longest run of markers that goes A, B and so on. Fewer than two are no options."""
    text = unicodedata.normalize("NFKC", text)
    runs: list[list[re.Match[str]]] = [[]]
    for marker in _MARKER.finditer(text):
        letter = (marker[1] or marker[2]).upper()
        if letter == "A":
            runs.append([marker])
        elif runs[-1] and letter == chr(ord("A") + len(runs[-1])):
            runs[-1].append(marker)
    run = max(runs, key=len)
    if len(run) < 2:
        return {}
    texts = [_JOINER.sub("", text[a.end() : b.start()]) for a, b in pairwise(run)]
    texts.append(_INSTRUCTION.split(text[run[-1].end() :].strip())[0])
    return {chr(ord("A") + place): option.strip() for place, option in enumerate(texts)}


def _place(part: Sequence[str], said: Sequence[str]) -> int | None:
    """Where an option's words first come in an answer, other than straight after a negation."""
    for start in range(len(said) - len(part) + 1 if part else 0):
        if said[start : start + len(part)] == part and not (start and said[start - 1] in _NEGATIONS):
            return start
    return None


def _by_words(options: dict[str, list[str]], said: list[str]) -> str | None:
    places = {letter: _place(part, said) for letter, part in options.items()}
    # Of two that start together, such as "turn" and "turn left", the longer is meant.
    named = sorted((at, -len(options[letter]), letter) for letter, at in places.items() if at is not None)
    if not named:
        # Two sentences are often given back as one: "It turns left, and it is fast."
        alike = [
            letter for letter, part in options.items() if set(part) - _GLUE == set(said) - _GLUE != set()
        ]
        return alike[0] if len(alike) == 1 else None
    start, negative_length, letter = named[0]
    end = start - negative_length
    later = [at for at, _, _ in named if at >= end]
    hedged = later and (said[end] == "or" or len(later) + 1 == len(options) > 2)
    return None if hedged else letter


def picked_option(options: Options, answer: str, words: Callable[[str], list[str]]) -> str | None:
    """The letter that an answer gives, or else that of the option whose words it uses. Hedging gives none."""
    text = _RULED_OUT.sub("", _DECORATION.sub("", unicodedata.normalize("NFKC", answer))).strip()
    stated = [found for found in _STATED.finditer(text) if found[1].upper() in options]
    if not stated and len(options_in(text)) >= len(options):
        return None
    found = stated[-1] if stated else _OPENING.match(text)
    if found and found[1].upper() in options:
        return None if _HEDGE.match(text, found.end()) else found[1].upper()
    mentioned = {"".join(groups).upper() for groups in _MENTIONED.findall(text)} & options.keys()
    if len(mentioned) == 1:
        return mentioned.pop()
    return _by_words({letter: words(option) for letter, option in options.items()}, words(text))
