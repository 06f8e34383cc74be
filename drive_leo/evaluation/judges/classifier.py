"""Lingo-Judge's protocol: a one-logit classifier says whether an answer agrees with a reference."""

import re
import threading
from collections.abc import Sequence
from typing import Any

from drive_leo.checkpoints.exclusive import _building_alone
from drive_leo.errors import DriveLeoError, first_line
from drive_leo.evaluation.judges.interface import Case, Judge, Verdict
from drive_leo.progress import notify, progress_bar
from drive_leo.storage.files import StrPath

LINGO_JUDGE = "wayveai/Lingo-Judge"
MAX_TOKENS = 128
_BATCH = 32
# What the real judge gives for this text, which is how a copy under another name is recognised.
_CHECK_TEXT = ("Are there any pedestrians crossing the road? If yes, how many?", "1", "Yes, there is one")
_CHECK_PROBABILITY = 0.95467


@_building_alone()
def _load(name: str, device: str) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from drive_leo.checkpoints.devices import choose_device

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
    return tokenizer, classifier.to(place).eval()


class ClassifierJudge(Judge):
    gives_probabilities = True

    def __init__(self, source: StrPath | None = None, device: str = "auto") -> None:
        self.name = name = str(source or LINGO_JUDGE)
        self._tokenizer, self._classifier = _load(name, device)
        self._lock = threading.Lock()
        value = self.check_value()
        self.is_lingo_judge = abs(value - _CHECK_PROBABILITY) < 1e-4
        if not self.is_lingo_judge and "lingojudge" in re.sub(r"[\W_]", "", name.casefold()):
            self.warning = (
                f"The check value of {name} is off: {value:.5f} for Lingo-Judge's {_CHECK_PROBABILITY}. Its "
                "files or a library have changed; download it again, or install what constraints.txt pins."
            )
            notify(self.warning)

    def check_value(self) -> float:
        """The probability for a fixed text. The real judge gives 0.95467."""
        return self._classify([self._text(*_CHECK_TEXT)])[0].probability

    def _judge(self, cases: Sequence[Case], in_passing: bool) -> list[Verdict]:
        texts = [
            [
                self._text(question, reference.lower().strip(), answer.lower().strip())
                for reference in references
            ]
            for question, references, answer in cases
        ]
        distinct = sorted({text for group in texts for text in group}, key=lambda text: (len(text), text))
        judged: dict[str, Verdict] = {}
        with progress_bar(
            "Judging", len(distinct), "pair", show=len(distinct) > _BATCH and not in_passing
        ) as bar:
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
