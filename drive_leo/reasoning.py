"""What a model wrote, taken apart: its reasoning, and its final answer."""

import json
import re
from typing import NamedTuple

OPENING, CLOSING = "<think>", "</think>"
_THINK = r"(?:seed:)?(?:think|thinking|thought|reasoning) ?"
# Kimi, Magistral, OpenThoughts and Gemma spell the tags in their own ways. The group is a closing tag.
_TAG = re.compile(
    rf"(</{_THINK}>|◁/think▷|\[/THINK\]|<\|end_of_thought\|>|<channel\|>)"
    rf"|<{_THINK}>|◁think▷|\[THINK\]|<\|begin_of_thought\|>|<\|channel>thought",
    re.IGNORECASE,
)
_MAY_BE_MARKED = re.compile(r"<|think|answer|\\boxed|答案")
_ANSWER_TAGS = re.compile(
    r"<(/?)(?:(?:final[_ ])?answer|conclusion)>|<\|(?:begin|(end))_of_(?:box|solution)\|>", re.IGNORECASE
)
_BOXED = re.compile(r"\\boxed\s*\{")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}|\\(%)|\\(?:left|right)\b")
_FINAL = re.compile(
    r"\bfinal answers?[*_]{0,2}(?: ?[:：]|[ \t]*\n| is\b:?| [-–—] )|最终答案[是为]?[:：]", re.IGNORECASE
)
# Elsewhere in a text, these words are often no label: "No. The answer is based on the lights."
_LABEL = re.compile(
    r"(?:^|(?<=[.!?] ))[#*_ ]{0,6}(?:answer(?:s|\(s\))?|答案)[*_]{0,2} ?[:：]"
    r"|\A[*_]{0,2}the (?:correct |best )?answers? (?:is|are)\b:?",
    re.IGNORECASE | re.MULTILINE,
)
_NEXT_QUESTION = re.compile(r"\squestion:", re.IGNORECASE)
_EXPLANATION = re.compile(r"\n[#*_ ]{0,6}(?:explanation|reasoning|rationale)[*_]{0,2}:", re.IGNORECASE)
_REASONS = re.compile(r"reason(?:ing|s)?|think(?:ing)?|thoughts?|explanation|rationale|analysis")
_DEEPEST = 8


class Split(NamedTuple):
    """`ended` is false while the reasoning is still open, and then there is no answer."""

    reasoning: str
    answer: str
    ended: bool


def _without_part_of(tag: str, text: str) -> str:
    start = text.rfind("<")
    return text[:start] if start >= 0 and tag.startswith(text[start:]) else text


def split_reasoning(text: str, opened: bool = False, *, whole: bool = False) -> Split:
    """The answer follows the last closing tag. `opened` says that the prompt holds the opening one.

    Unless the text is `whole`, more may follow, so what could be the start of a tag is held back.
    """
    tags = list(_TAG.finditer(text))
    if not tags and not opened:
        begun = not whole and text.strip() and OPENING.startswith(text.lstrip())
        return Split("", "", False) if begun else Split("", text, True)
    if not tags or not tags[-1][1]:
        reasoning = _TAG.sub("", text)
        return Split((reasoning if whole else _without_part_of(CLOSING, reasoning)).strip(), "", False)
    before, answer = text[: tags[-1].start()], text[tags[-1].end() :].strip()
    if whole and not (answer or opened or tags[0][1]):
        # Some models answer first.
        answer, before = before[: tags[0].start()].strip(), before[tags[0].start() :]
    return Split(_TAG.sub("", before).strip(), answer, True)


def _tagged(text: str) -> str | None:
    """Within the last pair of answer tags. Either may be missing, as a prompt or a stop word takes it."""
    start, found = 0, None
    for tag in _ANSWER_TAGS.finditer(text):
        if not (tag[1] or tag[2]):
            start = tag.end()
        elif start or found is None:
            start, found = 0, text[start : tag.start()]
    return text[start:] if start and (found is None or text[start:].strip()) else found


def without_latex(text: str) -> str:
    return re.sub(r"\\[ ,;]", " ", _LATEX_TEXT.sub(r"\1\2", text))


def _boxed(text: str) -> str | None:
    if not (starts := [found.end() for found in _BOXED.finditer(text)]):
        return None
    depth, inside = 1, text[starts[-1] :]
    for brace in re.finditer("[{}]", inside):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            inside = inside[: brace.start()]
            break
    return without_latex(inside).strip() or None


def _keyed(text: str) -> str | None:
    """From a JSON object that holds an answer, and nothing else but its reasons."""
    bare = text.strip("` \n").removeprefix("json").lstrip()
    try:
        held = json.loads(bare) if bare.startswith("{") else {}
    except (ValueError, RecursionError):
        return None
    kept = {key.casefold(): value for key, value in held.items() if not _REASONS.fullmatch(key.casefold())}
    if list(kept) not in (["answer"], ["final_answer"]):
        return None
    (value,) = kept.values()
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _labelled(text: str) -> str | None:
    labels = list(_FINAL.finditer(text))
    label = labels[-1] if labels else _LABEL.search(text)
    # A base model may answer, and then go on to set itself another question.
    if not label or (not labels and _NEXT_QUESTION.search(text, 0, label.start())):
        return None
    answer = _EXPLANATION.split(text[label.end() :])[0].replace("**", "").strip()
    return answer if re.search(r"\w", answer) else None


def final_answer(text: str) -> str | None:
    """After any reasoning: what is inside <answer> or \\boxed{}, or after "Final answer:", or else all.

    Reasoning that never ended has none.
    """
    if not _MAY_BE_MARKED.search(text.lower()):
        return text
    _, answer, ended = split_reasoning(text, whole=True)
    if not ended:
        return None
    for _ in range(_DEEPEST):
        readings = (read(answer) for read in (_tagged, _keyed, _boxed, _labelled))
        if (inner := next((each for each in readings if each is not None), None)) is None:
            break
        answer = inner.strip()
    return answer
