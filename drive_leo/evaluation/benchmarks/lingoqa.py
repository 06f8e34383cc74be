"""LingoQA: its metric, others' scores on its evaluation set, and how that set is recognised."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from drive_leo.evaluation.metrics.metric import Metric
from drive_leo.evaluation.metrics.verdicts import by_judge

JUDGE = "lingo_judge"
METRICS = (Metric(JUDGE, "Lingo-Judge", measure=by_judge, judged=True),)

PUBLISHED_TITLE = "Published, on LingoQA's evaluation set"
# Table 8 of the Leo paper: frames, Lingo-Judge, BLEU, METEOR and CIDEr.
# It does not say which METEOR each row used. NLTK's runs about twice COCO's, so the size suggests which.
PUBLISHED = (
    ("BLIP-2", 1, 52.20, 13.00, 17.40, 60.10, "meteor"),
    ("LLaVA-1.5", 5, 51.00, 10.62, 29.44, 48.18, "meteor_nltk"),
    ("InternVL", 5, 58.00, 13.53, 34.27, 67.17, "meteor_nltk"),
    ("LingoQA", 3, 59.80, 14.61, 18.44, 62.61, "meteor"),
    ("LingoQA", 5, 60.80, 15.00, 18.56, 65.62, "meteor"),
    ("Leo", 2, 61.00, 14.91, 35.44, 69.72, "meteor_nltk"),
)
_LINGOQA_PAPER = "the LingoQA paper (arXiv:2312.14115)"
_COMMON_QUESTION = "what is the current action and its justification"


class Published(NamedTuple):
    """`scores` are as their source prints them."""

    model: str
    frames: int | None
    scores: dict[str, str]
    source: str


ROWS = (
    Published("No frames", 0, {JUDGE: "38.8"}, _LINGOQA_PAPER),
    *(
        Published(
            model,
            frames,
            {name: f"{x:.2f}" for name, x in zip((JUDGE, "bleu", variant, "cider"), scores, strict=True)},
            "Table 8 of the Leo paper",
        )
        for model, frames, *scores, variant in PUBLISHED
    ),
    Published("Alpamayo 2 Super (34B)", None, {JUDGE: "79.2"}, "its model card (nvidia/Alpamayo2-Super)"),
    Published("Qwen-Drive-1.0 (4B)", None, {JUDGE: "79.4"}, "its README (QwenLM/Qwen-Drive-1.0)"),
    Published("People", None, {JUDGE: "96.6"}, _LINGOQA_PAPER),
)


def is_lingoqa(result: Mapping[str, Any]) -> bool:
    """By its shape: 500 questions on 100 clips, and one wording that makes up 100 of them."""
    common = sum(
        " ".join(row["question"].casefold().split()).startswith(_COMMON_QUESTION) for row in result["rows"]
    )
    return (result["questions"], result["scenes"], common) == (500, 100, 100) and not result["model_labelled"]
