"""Lingo-Judge's protocol: a one-logit classifier says whether an answer agrees with a reference."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from math import exp
from typing import Any

from drive_leo.checkpoints.exclusive import _building_alone
from drive_leo.endpoint import PREFIX
from drive_leo.errors import DriveLeoError, first_line
from drive_leo.progress import notify, progress_bar
from drive_leo.storage.files import StrPath

LINGO_JUDGE = "wayveai/Lingo-Judge"
NO_JUDGE = "none"
MAX_TOKENS = 128
_BATCH = 32
# What the real judge gives for this text, which is how a copy under another name is recognised.
_CHECK_TEXT = ("Are there any pedestrians crossing the road? If yes, how many?", "1", "Yes, there is one")
_CHECK_PROBABILITY = 0.95467

Case = tuple[str, Sequence[str], str]
"""A question, its references and the answer to be judged."""


@dataclass(frozen=True)
class Verdict:
    """`logit` is the highest over the references. `truncated` says that the judge missed the answer's end.

    A language model's logit is infinite, and `unreadable` says that its reply was neither yes nor no.
    """

    logit: float
    truncated: bool = False
    unreadable: bool = False

    @property
    def correct(self) -> bool:
        return self.logit > 0

    @property
    def probability(self) -> float:
        return 1 / (1 + exp(min(-self.logit, 700)))


class Judge:
    """Made by `load_judge`. Threads may share it. Show `label` wherever its verdicts are shown."""

    gives_probabilities = True
    warning: str | None = None

    def __init__(self, name: str, tokenizer: Any, classifier: Any) -> None:
        self.name = name
        self._tokenizer = tokenizer
        self._classifier = classifier
        self._lock = threading.Lock()
        value = self.check_value()
        self.is_lingo_judge = abs(value - _CHECK_PROBABILITY) < 1e-4
        if not self.is_lingo_judge and "lingojudge" in re.sub(r"[\W_]", "", name.casefold()):
            self.warning = (
                f"The check value of {name} is off: {value:.5f} for Lingo-Judge's {_CHECK_PROBABILITY}. Its "
                "files or a library have changed; download it again, or install what constraints.txt pins."
            )
            notify(self.warning)
        self.label = "Lingo-Judge" if self.is_lingo_judge else f"{name} (not Lingo-Judge)"

    def check_value(self) -> float:
        """The probability for a fixed text. The real judge gives 0.95467."""
        return self._classify([self._text(*_CHECK_TEXT)])[0].probability

    def describe(self) -> dict[str, Any]:
        """What a result records of it."""
        return {"name": self.name, "is_lingo_judge": self.is_lingo_judge}

    def require_readable(self, readable: Sequence[bool]) -> None:
        """Refuse to make a score out of replies of which not one could be read."""
        if readable and not any(readable):
            raise DriveLeoError(
                f"None of the {len(readable):,} replies of {self.name} could be read; give another judge, "
                "or a --judge-prompt that asks for yes or no (for DriveLM, a number from 0 to 100)."
            )

    def verdicts(self, cases: Sequence[Case]) -> list[Verdict]:
        """One verdict a case; each needs at least one reference."""
        texts = [
            [
                self._text(question, reference.lower().strip(), answer.lower().strip())
                for reference in references
            ]
            for question, references, answer in cases
        ]
        distinct = sorted({text for group in texts for text in group}, key=lambda text: (len(text), text))
        judged: dict[str, Verdict] = {}
        with progress_bar("Judging", len(distinct), "pair", show=len(distinct) > _BATCH) as bar:
            for start in range(0, len(distinct), _BATCH):
                batch = distinct[start : start + _BATCH]
                judged.update(zip(batch, self._classify(batch), strict=True))
                bar.update(len(batch))
        return [max((judged[text] for text in group), key=lambda verdict: verdict.logit) for group in texts]

    def _text(self, question: str, reference: str, answer: str) -> str:
        return f"{self._tokenizer.cls_token}\nQuestion: {question}\nAnswer: {reference}\nStudent: {answer}"

    def _classify(self, texts: list[str]) -> list[Verdict]:
        import torch

        with self._lock, torch.inference_mode():
            lengths = map(len, self._tokenizer(texts, verbose=False)["input_ids"])
            inputs = self._tokenizer(
                texts, return_tensors="pt", padding=True, truncation=True, max_length=MAX_TOKENS
            )
            logits = self._classifier(**inputs.to(self._classifier.device)).logits[:, 0]
        if not logits.isfinite().all():
            raise DriveLeoError(f"The judge {self.name} gave a logit that is not finite; download it again.")
        return [Verdict(logit, n > MAX_TOKENS) for logit, n in zip(logits.tolist(), lengths, strict=True)]


def is_no_judge(judge: object) -> bool:
    return isinstance(judge, str) and judge.strip().casefold() == NO_JUDGE


def is_language_model(judge: object) -> bool:
    """For a judge or its name."""
    return (judge.name if isinstance(judge, Judge) else str(judge)).startswith(PREFIX)


def open_judge(
    judge: StrPath | Judge | None = None, device: str = "auto", prompt: StrPath | None = None
) -> Judge | None:
    """The judge that `--judge` and `--judge-prompt` ask for, or None for "none"."""
    if prompt is not None and (isinstance(judge, Judge) or not is_language_model(judge)):
        raise DriveLeoError(f"--judge-prompt is for a language model; give --judge {PREFIX}NAME with it.")
    if isinstance(judge, Judge):
        return judge
    if is_language_model(judge):
        return _chat_judge(judge, prompt)
    return None if is_no_judge(judge) else load_judge(judge, device)


def _chat_judge(name: object, prompt: StrPath | None = None) -> Judge:
    from drive_leo.evaluation.judges.chat_judge import ChatJudge

    return ChatJudge(str(name), prompt)


@_building_alone()
def load_judge(name: StrPath | None = None, device: str = "auto") -> Judge:
    """Load a judge from the hub, a folder or "openai:NAME"; by default Lingo-Judge. Raises DriveLeoError."""
    if is_language_model(name):
        return _chat_judge(name)

    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from drive_leo.checkpoints.devices import choose_device

    name = str(name or LINGO_JUDGE)
    place, _ = choose_device(device)
    advice = f"give --judge a folder that holds a copy of {LINGO_JUDGE}"
    try:
        # Verdicts turn on a logit's sign, so they are computed in full precision on every device.
        classifier, loading = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub, safetensors and the tokenizers each raise their own kinds.
        raise DriveLeoError(f"The judge {name} cannot be loaded ({first_line(error)}); {advice}.") from None
    if loading["missing_keys"] or classifier.config.num_labels != 1 or tokenizer.cls_token is None:
        raise DriveLeoError(f"The judge {name} is not a trained one-logit classifier; {advice}.")
    return Judge(name, tokenizer, classifier.to(place).eval())
