"""Questions that list their options, with letters or without, and which of them an answer takes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise

# A.  A)  A:  A -  (A)  [A], in either case, also in bold or as a list's items or an object's keys.
_MARKER = re.compile(
    r"(?<![^\s,;:?.])(?:[\[{]?['\"]|\*\*)?(?:(?:option|choice) )?"
    r"(?:[(\[]([a-z])[)\]][.:]?|([a-z])(?:\*\*|['\"](?=:))?(?:[.):、]|\s[-–]\s))",
    re.IGNORECASE,
)
_SECOND_LETTER = re.compile(r"[bB]\b")
_ORDER = r"(?:answer|please|respond|reply|choose|select|pick|only|give(?! way)|output|provide)\b"
_INSTRUCTION = re.compile(rf"\n|(?<=[.?!;])\s+{_ORDER}", re.IGNORECASE)
_JOINER = re.compile(r"\s(?:or|and)\s*$")
_DECORATION = re.compile(r"[*_`\"“”{}$]")
_CHINESE = re.compile("[\u4e00-\u9fff。]+")
_RULED_OUT = re.compile(
    r"(?i:(?:\bnot|n['’]t)(?: be)?(?: option)?) [(\[]?[A-Z]\b(?! [a-z])[)\]]?"
    r"|(?i:\b(?:option|choice) )?[(\[]?\b[A-Z][)\]]? is (?:incorrect|wrong|false|not (?:correct|right))\b"
)
# "A" and "I" are also words, and so is any small letter, so those count only where no word follows.
_LETTER = (
    r"[(\[']?\b([B-HJ-Z](?![\w'’-])|[A-Za-z](?=[ \t]*(?:[.,;:!/()\]\n–]|'(?!\w)|-\s|$)"
    r"|\s+(?:because|is|or|and)\b))"
)
_STATED = re.compile(
    r"(?i:\b(?:answer|(?:correct|best|right|my) (?:option|choice))(?: is| would be)?'?[\s:]{0,9}(?:option )?)"
    + _LETTER
    + r"|\b([A-Z])[)\]]? is (?:the )?(?:correct|best|right (?:answer|option|choice))\b"
    + r"|\n ?\n[(\[]?([A-Z])[)\].]?\Z"
)
_OPENING = re.compile(_LETTER)
_MENTIONED = re.compile(
    r"(?i:\b(?:option|choice|choose|select|pick) [(\[]?([a-z])\b(?<!choose a)(?<!select a)(?<!pick a))"
    r"|[(\[]([A-Za-z])[)\]]|(?<![\w.])([A-Z])(?:[.)]|$)"
)
_HEDGE = re.compile(r"[)\].']?\s*(?:,|/|or|and)\s*[(\[]?[A-Z]\b(?! [a-z])")
_NEXT_LETTER = re.compile(
    r"(?:[\s,;/&+.\-\]')]|\band\b)*+(?:(?i:options?|choices?) )?[(\[']{0,2}"
    r"([A-Za-z])(?=[ \t]*(?:[.,;:!/&+()\]'\n–]|-\s|$|(?<= )(?:and|[A-Z]|are|because)\b))"
    r"[)\]']?[.:]?"
)
_SEVERAL = re.compile(
    r"\ball (?:that|which) appl|\b(?:select|choose|pick|list|tick|mark) (?:all|every)\b|\bone or more\b"
    r"|\b(?:more than one|multiple|several) (?:correct |right )?(?:answers?|options?)\b",
    re.IGNORECASE,
)
_ANSWER_IS = re.compile(
    r"\banswer(?:s|\(s\))?[*\"']{0,2}(?: (?:is|are|would be)\b|(?= ?:))[\s:*\"']*", re.IGNORECASE
)
_LIST = re.compile(
    r"\b(?:(?:choices?|options|possible answers|candidates)"
    r"(?: are| is| include)?(?: as follows| listed below)?"
    r"|(?:choose|select|pick)(?: one)? (?:from|of|between)(?: these| the following)?"
    r"|one of(?: these| the following)?) ?:\s*",
    re.IGNORECASE,
)
_AFTER_LIST = re.compile(rf"\n\n|(?<=[.?!;\n\]])\s*{_ORDER}", re.IGNORECASE)
_NUMBERED = re.compile(r"(?<!\S)\(?\d\d?[.):]\s")
# The first of these that divides a list is its separator.
_SEPARATORS = (r"\n", _NUMBERED, r"\s?[|;]\s?", r"(?<=[.!])\s+", r"(?<=['\"]),", r",(?: or)?|\sor\s|\s/\s")
NEGATIONS = frozenset({"not", "isnt", "arent", "never", "than", "nor", "neither"})
_DENIED = re.compile(
    rf"\b(?:{'|'.join(NEGATIONS)}|dont|doesnt|shouldnt|wont|cannot|no need)(?: (?:need|have|to|be))*$"
)
_GLUE = frozenset({"and", "while", "it", "its", "is"})

Options = dict[str, str]
"""Each option's text, under its capital letter."""

Words = Callable[[str], list[str]]


@lru_cache(maxsize=4096)
def options_in(text: str) -> Options:
    """The longest run of markers that goes A, B and so on. Fewer than two are no options."""
    text = unicodedata.normalize("NFKC", text)
    if not _SECOND_LETTER.search(text):
        return {}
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


@lru_cache(maxsize=4096)
def listed_options(question: str) -> Options:
    """Options that have no letters, after words such as "Your choices are:". Each is under its number."""
    if ":" not in question or not (start := _LIST.search(question)):
        return {}
    listed = _AFTER_LIST.split(question[start.end() :])[0].strip()
    for separator in _SEPARATORS:
        texts = [text for part in re.split(separator, listed) if (text := _NUMBERED.sub("", part).strip())]
        if len(texts) > 1:
            return {str(number): text for number, text in enumerate(texts, 1)}
    return {}


@lru_cache(maxsize=4096)
def numbered_options(question: str) -> Options:
    """Options marked 1, 2 and so on, after the question's end."""
    _, asked, listed = question.rpartition("?")
    marks = [mark.strip("(.): \n") for mark in _NUMBERED.findall(listed)]
    if not asked or len(marks) < 2 or marks != [str(n) for n in range(1, len(marks) + 1)]:
        return {}
    *texts, last = _NUMBERED.split(listed)[1:]
    return dict(zip(marks, map(str.strip, (*texts, _INSTRUCTION.split(last)[0])), strict=True))


def stated(answer: str) -> tuple[str, ...]:
    """Where to look for an answer's choice: after its last "the answer is", and then in all of it."""
    return (*_ANSWER_IS.split(answer)[1:][-1:], answer)


def _place(part: Sequence[str], said: Sequence[str]) -> int | None:
    """Where an option's words first come in an answer, other than straight after a negation."""
    starts = (
        at for at, word in enumerate(said) if part and word == part[0] and said[at : at + len(part)] == part
    )
    return next((at for at in starts if not _DENIED.search(" ".join(said[max(0, at - 4) : at]))), None)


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


def _undecorated(answer: str) -> str:
    text = _CHINESE.sub(r" \g<0> ", _DECORATION.sub("", unicodedata.normalize("NFKC", answer)))
    return _RULED_OUT.sub("", text).strip()


def _letters_listed(options: Options, text: str) -> set[str]:
    """The letters that a text opens with, each perhaps with its option's words: "A. A bus, C. A cyclist"."""
    run = text.strip(" .()[]")
    if run.isupper() and len(set(run)) == len(run) and set(run) <= options.keys():
        return set(run)
    letters, at = set(), 0
    while (found := _NEXT_LETTER.match(text, at)) and (letter := found[1].upper()) in options:
        letters.add(letter)
        at = len(text) - len(text[found.end() :].lstrip(" (-–"))
        if text[at : at + len(own := options[letter].rstrip(" .,;"))].casefold() == own.casefold():
            at += len(own)
    return letters


def takes_several(question: str, options: Options, references: Sequence[str]) -> bool:
    return bool(_SEVERAL.search(question)) or any(
        len(_letters_listed(options, stated(_undecorated(text))[0])) > 1 for text in references
    )


def picked_options(options: Options, answer: str, words: Words) -> str | None:
    """All of the options that an answer takes, as "A, C". It may give their letters or their words."""
    text = stated(_undecorated(answer))[0]
    if re.search(r"\b[A-Z][.)]? or \(?[A-Z]\b", text):
        return None
    said = words(text)
    named = {letter for letter, option in options.items() if _place(words(option), said) is not None}
    # Beside "a bus stop", "a bus" is not named too.
    named -= {a for a in named for b in named if set(words(options[a])) < set(words(options[b]))}
    marked = {"".join(groups).upper() for groups in _MENTIONED.findall(text)} & options.keys()
    listed = _letters_listed(options, text)
    in_prose = set(re.findall(r"\b(?:[B-HJ-Z]\b|A(?=,| and\b|[.)]|$))", text)) & options.keys()
    # A list that goes on to explain itself may name the others, unless each line is an option's.
    lines = set(re.findall(r"^\W{0,3}([A-Z])[.):]", text, re.MULTILINE)) & options.keys()
    letters = (listed if len(listed) > 1 else listed | lines) or marked | in_prose or named
    return ", ".join(sorted(letters)) or None


def picked_listed(options: Options, answer: str, words: Words) -> str | None:
    """The words of the option that an answer names: whole, by its number, or by what no other option has."""
    parts, said = {key: words(option) for key, option in options.items()}, words(stated(answer)[0])
    uses = Counter(word for part in parts.values() for word in set(part))
    own = {key: {word for word in part if uses[word] == 1} for key, part in parts.items()}
    named = [key for key, part in own.items() if part and part <= set(said) and NEGATIONS.isdisjoint(said)]
    if len(said) == 1 and said[0] in options and not any(map(str.isdecimal, uses)):
        named = said
    picked = _by_words(parts, said) or (named[0] if len(named) == 1 else None)
    return picked and " ".join(parts[picked])


def _letter(found: re.Match[str]) -> str:
    return found[found.lastindex or 0].upper()


def picked_option(options: Options, answer: str, words: Words) -> str | None:
    """The letter that an answer gives, or else that of the option whose words it uses. Hedging gives none."""
    text = _undecorated(answer)
    if len(_letters_listed(options, stated(text)[0])) > 1:
        return None
    said = [found for found in _STATED.finditer(text) if _letter(found) in options]
    if not said and len(options_in(text)) >= len(options):
        return None
    found = said[-1] if said else _OPENING.match(text)
    if found and _letter(found) in options:
        return None if _HEDGE.match(text, found.end()) else _letter(found)
    mentioned = {"".join(groups).upper() for groups in _MENTIONED.findall(text)} & options.keys()
    if len(mentioned) == 1:
        return mentioned.pop()
    return _by_words({letter: words(option) for letter, option in options.items()}, words(text))
