"""Which column of somebody's file holds the model's answers, the references, the questions and the rest."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from drive_leo.errors import DriveLeoError

LAST_TURN = "the conversation's last turn"


class Layout(NamedTuple):
    """A tool's own names for the two columns. `also` is another that its files have.

    The references of one that `trains` are the texts that it trains on.
    """

    tool: str
    answer: str
    reference: str
    also: str
    trains: bool = False


LAYOUTS = (
    Layout("LLaMA-Factory", "predict", "label", "predict", trains=True),
    Layout("ms-swift", "response", "labels", "messages", trains=True),
    Layout("lmms-eval", "filtered_resps", "target", "doc_id"),
    Layout("VLMEvalKit", "prediction", "answer", "index"),
)
LIKELY = (
    *("question_id", "segment_id", "answer", "id", "qid", "scene_id", "question", "prediction", "pred"),
    *("response", "text", "predict", "label", "reference", "gt", "ground_truth", "output", "model_answer"),
)
"""Names by which a header is told from a title above it."""

# What a word in a column's name says that the column holds.
_MODELS = re.compile(
    r"\b(pred|preds|predict(ed|ions?)?|responses?|resps|generated"
    r"|(model|llm|vlm|ai) (ans|answer|output|reply|text))\b"
)
_PERHAPS_MODELS = re.compile(
    r"\b(ans|answers?|outputs?|completion|gen|generation|hyp|hypothesis|reply|text)\b|^a$"
)
_REFERENCES = re.compile(
    r"\b(gts?|ground|groundtruth|truths?|refs?|references?|gold|golden|expected)\b"
    r"|\b(correct|true|right|human|real|actual|standard|original) (ans|answers?|option|choice|label|letter)\b"
    r"|^answer key$"
)
_PERHAPS_REFERENCES = re.compile(
    r"\b(targets?|solution|(?<!pred )(?<!predicted )labels?)\b|^(true|y true|actual)$"
)
_LAST_RESORT = re.compile(r"result|caption|assistant|actual")
_BARE = re.compile(r"(ans|answers?|output|a)( ?\d+| (idx|index|letter|choice|option))?")
# Words that say no more than whose a column is. Any other names a part of the row: the "traj" of gt_traj.
_ROLE_WORDS = re.compile(
    rf"{_MODELS.pattern}|{_REFERENCES.pattern}|{_PERHAPS_REFERENCES.pattern}|{_PERHAPS_MODELS.pattern}"
    r"|\b(model|final|raw|full|option|choice|letter|idx|index|value|y)\b|\d+"
)
_NEVER_ANSWERS = re.compile(
    r"\b(true|correct|human|q?ids?|idx|index|unnamed|question|prompt|query|instruction|input)\b"
    r"|^(q|questions|questionid|segmentid|sceneid)$"
)
_SOMETHING_ELSE = re.compile(
    r"\b(images?|video|recording|path|file|name|category|kind|type|tags?|split|at|time|seconds|ms|latency"
    r"|score|probs?|probability|logprobs?|logits?|confidence|tokens?|len|length|counts?|version|hash|ids?"
    r"|reasoning|thinking|explanation|rationale|match|is|has|img|frame|mask|error)\b|^(model|source)$"
)
# For each of the other roles, its names, the likeliest first.
_PICTURES = (
    r"input media|((front|input|rgb|key) )?(image|img|frame|picture|video|vid|clip|rgb)s?"
    r"( (paths?|files?|names?|filenames?|urls?))?"
)
_ROLES = {
    "id": ("question ?id", "id", "qid", "q id", "(qa|sample|doc|item|example) id", "uu?id"),
    "place": ("index", "idx"),
    "segment": ("segment ?id", "scene ?id"),
    "scene": (
        "(scene|clip|video|segment|sequence|episode) (id|token|name|idx)",
        "(sample|frame) token",
        "token",
    ),
    "moment": ("(sample|frame) (token|id|idx|index)", "time(stamp)?"),
    "pictures": (
        _PICTURES,
        "(image|img|frame) (id|idx)",
        "file ?(name|path)?",
        "scene|segment|sequence",
    ),
    "question": ("question", "questions", "question text", "q( body)?", "messages|conversations?"),
    "prompt": (
        "prompt",
        "query",
        "instruction",
        "input",
        "problem",
        "(user|input|origin) (prompt|text)",
        "user",
        "arguments",
    ),
    "options": ("options", "choices", "candidates"),
    "kind": (
        "category",
        "kind",
        "(question|q|qa|template|task) category",
        "(question|q|qa|template|task) type",
        "type",
        "task",
    ),
}
_OPTION = re.compile(r"([a-j])|(?:option|choice|opt) ?([a-j]|\d)|a(\d)")


@lru_cache(maxsize=1024)
def spaced(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12])


def is_known(name: str) -> bool:
    """Whether a name says that its object is a row, and no collection of them."""
    patterns = (_MODELS, _PERHAPS_MODELS, _REFERENCES, _PERHAPS_REFERENCES)
    return len(name) > 1 and not re.search(r"\d", name) and any(p.search(spaced(name)) for p in patterns)


def is_role(name: str, *roles: str) -> bool:
    return any(re.fullmatch(pattern, spaced(name)) for role in roles for pattern in _ROLES[role])


def _subject(name: str) -> list[str]:
    return _ROLE_WORDS.sub("", spaced(name)).split()


def _likeliest_references(names: dict[str, str], answer: str) -> list[str]:
    """`names` has each column's words. Beside `pred_traj`, `gt_traj` is likelier than `gt`."""
    others = {
        name: words
        for name, words in names.items()
        if not (
            _SOMETHING_ELSE.search(words) or re.search(r"\b(pred|predict(ed|ion)|model|question)\b", words)
        )
    }
    plain = [name for name, words in others.items() if _REFERENCES.search(words)]
    perhaps = [
        name
        for name, words in others.items()
        if name not in plain and (_PERHAPS_REFERENCES.search(words) or _BARE.fullmatch(words))
    ]

    def about(subject: list[str], some: list[str]) -> list[str]:
        return [name for name in some if _subject(others[name]) == subject]

    alike = (subject := _subject(answer)) and (about(subject, plain) or about(subject, perhaps))
    return alike or about([], plain) or plain + about([], perhaps) or perhaps


class Columns:
    """The roles of a header's columns. A name with a dot is a key of an object, and is only a last resort."""

    def __init__(self, path: str, header: Sequence[str]) -> None:
        self._path, self._header = path, [name for name in header if spaced(name)]
        self._top = [name for name in self._header if name.partition(".")[0] not in set(header) - {name}]
        self.layout = next((each for each in LAYOUTS if set(each[1:4]) <= set(header)), None)
        found = {name: _OPTION.fullmatch(spaced(name)) for name in self._top}
        keys = {each[each.lastindex or 0]: name for name, each in found.items() if each}
        if "answer" not in header:  # Then a1 and a2 are answers.
            keys = {key: name for key, name in keys.items() if spaced(name) != f"a{key}"}
        self.options = [keys[key] for key in sorted(keys)] if len(keys) > 1 else []
        self._free = [name for name in self._top if name not in self.options]

    def find(self, named: str) -> str | None:
        """A column that the user named, in whichever case and punctuation."""
        alike = (
            name for name in self._header if spaced(name).replace(" ", "") == spaced(named).replace(" ", "")
        )
        return named if named in self._header else next(alike, None)

    def missing(self, named: str, option: str) -> DriveLeoError:
        return DriveLeoError(
            f"{self._path} has no column named {named!r} (found {_listed(self._header)}); check {option}."
        )

    def role(self, role: str, taken: Sequence[str] = ()) -> str | None:
        """An object's keys are not taken for ids, nor for the question where the prompt has a column."""
        names = {name: spaced(name) for name in self._top}
        inner = {name: spaced(name.partition(".")[2]) for name in self._header if name not in names}
        if role in ("id", "place", "segment", "moment") or (
            role == "question" and self.role("prompt") in names
        ):
            inner = {}
        fitting = (
            name
            for some in (names, inner)
            for pattern in _ROLES[role]
            for name, words in some.items()
            if name not in taken and re.fullmatch(pattern, words)
        )
        return next(fitting, None)

    def picture_columns(self, taken: Sequence[str]) -> list[str]:
        """Some rows may have `images`, and others `videos`."""
        named = [name for name in self._top if name not in taken and re.fullmatch(_PICTURES, spaced(name))]
        return named or list(filter(None, [self.role("pictures", taken)]))

    def _not_references(self) -> list[str]:
        never = (_REFERENCES, _PERHAPS_REFERENCES, _NEVER_ANSWERS)
        return [name for name in self._free if not any(pattern.search(spaced(name)) for pattern in never)]

    def answer(self, taken: Sequence[str] = ()) -> tuple[str, list[str]]:
        """The column that is plainly the model's, or the only one that could be; and those passed over.

        Many files keep the reference in `answer`, beside the model's.
        """
        others = [
            n for n in self._not_references() if n not in taken and not _SOMETHING_ELSE.search(spaced(n))
        ]
        plain = [name for name in others if _MODELS.search(spaced(name))]
        perhaps = [name for name in others if _PERHAPS_MODELS.search(spaced(name))]
        last = [n for n in self._free if n not in taken and _LAST_RESORT.fullmatch(spaced(n))]
        found = plain or perhaps or [name for name in others if name == LAST_TURN] or last
        found = [self.layout.answer] if self.layout else found
        if len(found) != 1:
            problem = "several columns that could" if found else "no column that seems to"
            raise DriveLeoError(
                f"{self._path} has {problem} hold the model's answers ({_listed(found or self._top)}); "
                "name the one with --answer-column."
            )
        return found[0], [name for name in perhaps if name != found[0]]

    def unknown(self, answer: str) -> list[str]:
        """Columns that may hold a model's answers under a name of their own."""
        known = {answer, LAST_TURN, *(self.role(role) for role in _ROLES)}
        return [
            name
            for name in self._not_references()
            if name not in known
            and (not _SOMETHING_ELSE.search(spaced(name)) or re.search(r"\b(model|pred)", spaced(name)))
        ]

    def references(self, answer: str) -> list[str]:
        """The likeliest columns for the references. Several of them may or may not be rivals."""
        if self.layout and self.layout.answer == answer:
            return [self.layout.reference]
        top = {name: spaced(name) for name in self._free if name != answer.partition(".")[0]}
        inner = {
            name: spaced(name.partition(".")[2])
            for name in self._header
            if name not in self._top and not name.startswith(f"{answer.partition('.')[0]}.")
        }
        top.pop(answer, None)
        return (
            _likeliest_references(top, answer)
            or [name for name in top if name == LAST_TURN]
            or _likeliest_references(inner, answer)
        )

    def ambiguous_references(self, found: Sequence[str]) -> DriveLeoError:
        return DriveLeoError(
            f"{self._path} has several columns that could hold the references ({_listed(found)}); "
            "name the one with --reference-column, or give --references."
        )
