"""An answer's words, and what it says to a yes-or-no, either-or or counting question."""

import re
import unicodedata
from functools import lru_cache

from drive_leo.evaluation.answers.options import NEGATIONS, stated
from drive_leo.evaluation.answers.quantities import NUMBER_WORDS

_ARTICLES = frozenset({"a", "an", "the"})
_DIGITS = {word: str(number) for word, number in NUMBER_WORDS.items() if number <= 20}
# A number keeps its sign and decimal point, so that 1.5, -15 and 15 stay apart.
_WORD = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\w)|\w+")
# A table's library writes 2 as 2.0.
_UNSPOKEN = re.compile(r"['’]|(?<=\d)\.0+\b(?!\.\d)")
_PREPOSITIONS = frozenset({"on", "in", "at", "to", "by", "your", "my", "is", "it"})

YES_OR_NO = {"yes": "yes", "no": "no", "true": "yes", "false": "no"}
_ALONE = r"\b(?=[ \t]*(?:[^\w\s-]|-\s|\n|$)|\s+(?:there|it|i|we|they|the|because)\b)"
OPENS_WITH_YES_OR_NO = re.compile(rf"\W*(yes\b|(?:no|true|false){_ALONE})")
"""By itself, as "No idea" and "No parking" do not."""

_YES_OR_NO = re.compile(rf"\b(yes\b|no{_ALONE})")
_BOTH = re.compile(r"\b(?:yes ?(?:/|or|and) ?no|no ?(?:/|or|and) ?yes)" + _ALONE)
_NO_SUCH = re.compile(
    r"\bno (?!idea|clue|doubt|way (?:to|of) (?:tell|know)|information|image|picture)([^.,;]*)"
)
ASKS_IF_ANY = re.compile(r"\b(?:(?:is|are|was|were) there|any\w*|see|visible|present|contain)\b")
ASKS_FOR_COUNT = re.compile(
    r"\b(?:how many|(?:what(?: is the)?(?: total)?|count the) number of)\b"
    r"(?! (?:(?:kilo|centi)?met(?:er|re)s|m|km|feet|yards|miles|mph|seconds|degrees)\b)"
)
_PICTURES = frozenset({"frames", "images", "pictures", "views"})
_LIST_MARK = re.compile(r"^\W{0,3}\d\d?[.)] ", re.MULTILINE)


@lru_cache(maxsize=1 << 17)
def words(text: str) -> list[str]:
    """Lower-case words without punctuation or articles, and with small numbers as digits."""
    plain = _UNSPOKEN.sub("", unicodedata.normalize("NFKC", text).casefold())
    found = [_DIGITS.get(word, word) for word in _WORD.findall(plain)]
    kept = [word for word in found if word not in _ARTICLES]
    # Alone or among other letters, "A" is an option's, not an article.
    return found if all(len(word) == 1 and word.isalpha() for word in kept) else kept


def _stems(text: str) -> set[str]:
    return {word[:3] for word in words(text) if word not in _PREPOSITIONS}


def yes_or_no(question: str, answer: str) -> str | None:
    """The first that stands by itself. "There is no van" says no only where the question asks for one."""
    text = _BOTH.sub("", answer.casefold())
    for part in stated(text):
        if found := OPENS_WITH_YES_OR_NO.match(part) or _YES_OR_NO.search(part):
            return YES_OR_NO[found[1]]
    if denied := _NO_SUCH.search(text):
        opens = not re.search(r"\w", text[: denied.start()])
        if opens or ASKS_IF_ANY.search(question.casefold()) or _stems(question) & _stems(denied[1]):
            return "no"
    return None


def sides_of(question: str) -> frozenset[str]:
    """The words on each side of the question's last `or`: left and right in "to the left or right?"."""
    asked = [word for word in words(question) if word not in _PREPOSITIONS]
    places = [index for index in range(1, len(asked) - 1) if asked[index] == "or"]
    return frozenset({asked[places[-1] - 1], asked[places[-1] + 1]}) if places else frozenset()


def side_taken(sides: frozenset[str], answer: str) -> str | None:
    """The first that it names, other than to deny it or to repeat both."""
    for part in stated(answer):
        said = ["", "", *(word for word in words(part) if word not in _PREPOSITIONS), "", ""]
        for at, word in enumerate(said):
            hedges = (said[at + way] == "or" and said[at + 2 * way] in sides for way in (-1, 1))
            if word in sides and said[at - 1] not in NEGATIONS and not any(hedges):
                return word
    return None


def count_in(answer: str) -> str | None:
    """The total that it gives, or else its first number. "2 or 3" is none."""
    for part in stated(answer):
        text = _LIST_MARK.sub("", part) if len(_LIST_MARK.findall(part)) > 1 else part
        said = [*("0" if word in ("no", "none") else word for word in words(text)), "", "", ""]
        places = [at for at, word in enumerate(said) if word.isdecimal() and said[at + 1] not in _PICTURES]
        if not places:
            continue
        totals = [at for at in places if "total" in said[max(0, at - 2) : at] + said[at + 1 : at + 4]]
        at = totals[-1] if totals else places[0]
        return None if said[at + 1] in ("or", "to") and said[at + 2].isdecimal() else said[at]
    return None
