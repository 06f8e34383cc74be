"""Numbers with their units, as models and people write them."""

import math
import re
import unicodedata
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from drive_leo.evaluation.answers.options import numbered_options, options_in, stated
from drive_leo.reasoning import without_latex

LARGEST = 1e9
"""Anything beyond is a model's stammer, which would swamp a mean."""


class Unit(NamedTuple):
    """`size` is in the first unit of its dimension."""

    name: str
    dimension: str
    size: float


class Quantity(NamedTuple):
    value: float
    unit: Unit | None


_METRE, _KILOMETRE, _FOOT = r"(?:m|met(?:er|re)s?)", r"(?:kms?|kilomet(?:er|re)s?)", r"(?:ft|feet|foot)"
_PER = r"(?: ?/ ?|[ -](?:per|an?)[ -])"
_A_SECOND, _AN_HOUR = rf"(?:{_PER}(?:s|sec|second)|[ ·]?s\^?-1)", rf"{_PER}(?:h|hr|hour)"
# A longer spelling stands before any that it begins with.
_UNITS = {
    rf"{_METRE}{_A_SECOND}(?:\^?2| squared|{_A_SECOND})": Unit("m/s²", "acceleration", 1),
    rf"{_METRE}{_A_SECOND}|mps": Unit("m/s", "speed", 1),
    rf"{_KILOMETRE}{_AN_HOUR}|kph|kmp?h": Unit("km/h", "speed", 1 / 3.6),
    rf"(?:mi|miles?){_AN_HOUR}|mph": Unit("mph", "speed", 0.44704),
    rf"{_FOOT}{_A_SECOND}": Unit("ft/s", "speed", 0.3048),
    r"knots?": Unit("knots", "speed", 1852 / 3600),
    _METRE: Unit("m", "length", 1),
    _KILOMETRE: Unit("km", "length", 1000),
    r"cm|centimet(?:er|re)s?": Unit("cm", "length", 0.01),
    r"mm|millimet(?:er|re)s?": Unit("mm", "length", 0.001),
    _FOOT: Unit("ft", "length", 0.3048),
    r"inch(?:es)?": Unit("in", "length", 0.0254),
    r"yds?|yards?": Unit("yd", "length", 0.9144),
    r"mi|miles?": Unit("mi", "length", 1609.344),
    r"s|secs?|seconds?": Unit("s", "time", 1),
    r"ms|milliseconds?": Unit("ms", "time", 0.001),
    r"mins?|minutes?": Unit("min", "time", 60),
    r"°|deg|degrees?": Unit("°", "angle", 1),
    r"rad|radians?": Unit("rad", "angle", 180 / math.pi),
    r"%|per ?cent": Unit("%", "share", 1),
}
_UNIT = rf"(?:{'|'.join(_UNITS)})(?![a-z])"
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
NUMBER_WORDS |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
_IN_WORDS = rf"(?:{'|'.join(_TENS.split())})[ -](?:{'|'.join(_SMALL.split()[1:10])})|{'|'.join(NUMBER_WORDS)}"
_AMOUNT = (
    r"(?>[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+|,\d\d?(?![\d,.]))?|\.\d+)(?:e[-+]?\d+)?)"
    rf"|(?<!the )(?<!no )(?:(?:{_IN_WORDS}|a(?= hundred))(?: hundred(?: (?:and )?(?:{_IN_WORDS}))?)?)\b"
)
_QUANTITY = re.compile(
    rf"(between )?(?<![\w.])({_AMOUNT})(?:(?: ?{_UNIT})?(?: ?[-–] ?| to |(?(1) and |(?!)))({_AMOUNT}))?"
    rf"(?:[ -]?({_UNIT})|(?![a-z]))"
)
_UNIT_ASKED = re.compile(rf"(?:\b(?:in|many|units?:?) |[(\[])({_UNIT})")
_ASKS = re.compile(
    r"\bhow (?:many|much|far|fast|long|wide|high|tall|close|near|soon|big|large)\b"
    r"|\b(?:what|estimate|give|predict|calculate|compute)\b[^.?]{0,40}"
    r"\b(?:number|count|distance|gap|speed|velocity|acceleration|angle|width|height|length|depth|time to)\b"
)
_NONE = re.compile(r"\b(?:no|none)\b")
_STILL = re.compile(r"(?<!not )\b(?:stationary|stopped|standstill|standing still|not moving)\b")
_MAY_BE_A_NUMBER = re.compile(rf"\d|\b(?:{'|'.join(NUMBER_WORDS)}|hundred|no|stop|sta)")
_OBJECT_TAG = re.compile(r"<[^<>]{0,80}>")
# JSON has a number's unit in its key, or under a key of its own.
_KEYED_UNIT = re.compile(rf"_({_UNIT})\"?: ?([-+]?[\d.]+)|(?<![\d.])([\d.]+),\s+\"units?\": ?\"({_UNIT})")
_CONCLUDES = re.compile(
    r"[=≈]|(?<!safe )(?<!stopping )\b(?:distance|speed|velocity)(?: (?:to|of|from|between) [a-z ]{1,40}?)? "
    r"(?:is|would be)\b"
)
_LONGEST_REFERENCE = 200


@lru_cache(maxsize=256)
def _unit(text: str) -> Unit:
    return next(unit for pattern, unit in _UNITS.items() if re.fullmatch(pattern, text))


def _amount(text: str) -> float:
    if not text[0].isalpha():
        return float(re.sub(r",(?=\d{3})", "", text).replace(",", "."))
    total = 0
    for word in re.split("[ -]", text):
        total = 100 * (total or 1) if word == "hundred" else total + NUMBER_WORDS.get(word, 0)
    return total


@lru_cache(maxsize=1 << 12)
def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-").replace("*", "").replace("$", "")
    text = _KEYED_UNIT.sub(r": \2\3 \1\4", without_latex(text) if "\\" in text else text)
    return " ".join(_OBJECT_TAG.sub(" ", text).split())


@lru_cache(maxsize=1 << 14)
def _quantities(plain: str) -> tuple[Quantity, ...]:
    """A range stands for its middle."""
    return tuple(
        Quantity((_amount(low) + _amount(high or low)) / 2, _unit(unit) if unit else None)
        for _, low, high, unit in _QUANTITY.findall(plain)
    )


def _meant(question: str, text: str, like: Unit | None) -> Quantity | None:
    """The first quantity of the right dimension, or else with no unit, that is not the question's own."""
    found = _quantities(text)
    fresh = [each for each in found if each not in _quantities(question)]
    fitting = (
        each
        for part in (fresh, found)
        for dimension in (like and like.dimension, None)
        for each in part
        if (each.unit and each.unit.dimension) == dimension
    )
    if meant := next(fitting, None):
        return meant
    if ("how many" in question and _NONE.search(text)) or (
        like and like.dimension == "speed" and _STILL.search(text)
    ):
        return Quantity(0, like)
    return None if like else next(iter(fresh or found), None)


@lru_cache(maxsize=1 << 16)
def reference_quantity(question: str, reference: str) -> Quantity | None:
    """The number that a reference is, or gives to a question that asks for one."""
    if len(reference) > _LONGEST_REFERENCE or options_in(question) or numbered_options(question):
        return None
    if not _MAY_BE_A_NUMBER.search(reference.casefold()):
        return None
    question, text = _plain(question), _plain(reference)
    found, asked = _quantities(text), _UNIT_ASKED.search(question)
    unit = _unit(asked[1]) if asked else None
    meant: Quantity | None
    if _ASKS.search(question):
        units = (each.unit for each in found if each.unit and "how many" not in question)
        meant = _meant(question, text, unit or next(units, None))
    elif len(found) == 1 and not re.match(r"\W*(yes|no)\b", text):
        meant = found[0] if found[0].unit or not re.search(r"\w", _QUANTITY.sub("", text)) else None
    else:
        return None
    return Quantity(meant.value, meant.unit or unit) if meant and abs(meant.value) < LARGEST else None


def answered_value(question: str, reference: Quantity, answer: str) -> float | None:
    """The answer's number in the reference's unit, which it is taken to share if it names none."""
    question = _plain(question)
    *said, whole = map(_plain, stated(answer))
    # Working comes before its result, which is told from other numbers by its unit.
    results = (_quantities(part)[:1] for part in reversed(_CONCLUDES.split(whole)[1:]) if reference.unit)
    dimension = reference.unit and reference.unit.dimension
    readings = chain(
        (_meant(question, text, reference.unit) for text in said),
        (each for found in results for each in found if each.unit and each.unit.dimension == dimension),
        (_meant(question, text, reference.unit) for text in [whole]),
    )
    meant = next(filter(None, readings), None)
    if meant is None or not abs(meant.value) < LARGEST:
        return None
    return meant.value * (meant.unit.size / reference.unit.size if meant.unit and reference.unit else 1)
