"""A query's two wordings: a bare phrase for the index, and a question for a model or a person."""

import re

from drive_leo.tables import clean_text

_LIKE = "Does it look like "
_VERBS = r"is|are|was|were|do|does|did|can|could|has|have|will|should"
_QUESTION = re.compile(rf"(?:{_VERBS})\s.*|.*[?？]", re.IGNORECASE | re.DOTALL)
_PICTURE = r"(?:the|this) (?:image|picture|photo|frame|scene|video|clip|footage)"
_OPENING = re.compile(
    r"(?:(?:is|are|was|were) (?:there|it|this|we)|(?:can|do) (?:you|we) see"
    rf"|does {_PICTURE} (?:show|contain|have)|{_VERBS}) (?:any )?"
)
_CLOSING = re.compile(rf"(?: (?:visible|present|anywhere|here|in view|in sight|in {_PICTURE}))+$")
_AFTER_THE_NOUN = re.compile(r" (?:at|by|in|near|of|on|over|under|with|that|\w+ing)\b")
_PLURAL = re.compile(r"(?!an? ).*(?:[^su]s|people|children|men|cattle)")
_OPEN_QUESTION = re.compile(r"(what|which|who|where|when|why|how|describe)\b[^,]*$", re.IGNORECASE)
_NEGATION = re.compile(r"\b(?:no|not|without|nobody)\b|n['’]t\b", re.IGNORECASE)


def as_phrase(query: str) -> str:
    """`Is there a tram?` is `a tram`. An image-text model learnt from captions, in lower case."""
    text = " ".join(clean_text(query).lower().split()).rstrip("?？.! ")
    opening = _OPENING.match(text)
    return _CLOSING.sub("", text[opening.end() if opening else 0 :]) or text


def as_question(query: str) -> str:
    """`parked cars` is `Are there parked cars?`, and a question stays as it is."""
    if _QUESTION.fullmatch(text := clean_text(query)):
        return text
    text = text.rstrip(".! ")
    if re.match(r"(?:An?|The|Some) ", text):
        text = text[0].lower() + text[1:]
    plural = _PLURAL.fullmatch(_AFTER_THE_NOUN.split(text.lower())[0])
    return f"{'Are' if plural else 'Is'} there {text}?"


def like_question(name: str) -> str:
    """What a search by the picture of that name is listed and marked under."""
    return f"{_LIKE}{clean_text(name)}?"


def is_like_question(question: str) -> bool:
    return question.startswith(_LIKE)


def doubt_about(query: str, *, by_index: bool) -> str | None:
    if _OPEN_QUESTION.match(query):
        return f"{query!r} does not read as a yes-or-no question; name the thing to find."
    if by_index and _NEGATION.search(query):
        return f"the index overlooks a 'no' or 'without', as in {query!r}; ask for what is to be seen."
    return None
