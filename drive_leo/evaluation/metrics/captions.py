"""BLEU-4, METEOR, CIDEr and ROUGE-L as COCO computes them, kept by question so that they can be resampled."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.bootstrap import Array, Measure, mean_of, spread, weighted_mean
from drive_leo.evaluation.metrics import java
from drive_leo.evaluation.metrics.metric import NO_ROW, Marker, Metric
from drive_leo.evaluation.metrics.verdicts import in_words

# METEOR 1.5's parameters for English, and its weights for exact, stem, synonym and paraphrase matches.
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])

Pair = tuple[str, tuple[str, ...]]


def bleu_orders(weights: Array, statistics: Array) -> Array:
    """BLEU-1 to 4 for each draw, from the two lengths and then the n-grams offered and matched for each n."""
    totals = weights @ statistics
    ratio = (totals[:, :1] + 1e-15) / (totals[:, 1:2] + 1e-9)
    precisions = (totals[:, 6:] + 1e-15) / (totals[:, 2:6] + 1e-9)
    means = precisions.cumprod(axis=1) ** (1 / np.arange(1, 5))
    scores: Array = 100 * means * np.exp(np.minimum(0, 1 - 1 / ratio))
    return scores


def bleu_score(weights: Array, statistics: Array) -> Array:
    return np.where(weights @ statistics[:, 1], bleu_orders(weights, statistics)[:, 3], np.nan)


def meteor_score(weights: Array, statistics: Array) -> Array:
    """From pairs of counts (answer, reference): words, function words, then content and function matches
    at each stage; and last the chunks and the pair of all matches."""
    totals = weights @ statistics
    words, function_words = totals[:, 0:2], totals[:, 2:4]
    stages = totals[:, 4:20].reshape(-1, 4, 2, 2)
    matched = np.einsum("dskp,s,k->dp", stages, _STAGE_WEIGHTS, [_DELTA, 1 - _DELTA])
    precision, recall = (matched / (_DELTA * (words - function_words) + (1 - _DELTA) * function_words)).T
    mean = 1 / ((1 - _ALPHA) / precision + _ALPHA / recall)
    fragmentation = totals[:, 20] / totals[:, 21:23].mean(axis=1)
    return np.where(words[:, 1], np.nan_to_num(100 * mean * (1 - _GAMMA * fragmentation**_BETA)), np.nan)


class Captions:
    """Scores several runs' answers to the same questions, so that METEOR starts once for them all."""

    def __init__(self, references: Sequence[Sequence[str]], runs: Sequence[Sequence[str]]) -> None:
        self._references, self._runs = references, runs

    @cached_property
    def _tokenized(self) -> list[list[Pair]]:
        # The tokenizer looks across lines ("No." keeps its stop before a number), so it is given the
        # texts just as pycocoevalcap gives them: the references in order, and then each run apart.
        tokens = iter(java.tokenize([text for group in self._references for text in group]))
        references = [tuple(next(tokens) for _ in group) for group in self._references]
        return [list(zip(java.tokenize(run), references, strict=True)) for run in self._runs]

    def bleu(self) -> list[Measure]:
        def counts(answer: str, references: Sequence[str]) -> list[int]:
            cooked = cook_test(answer, cook_refs(references), eff="closest")
            return [cooked["testlen"], cooked["reflen"], *cooked["guess"], *cooked["correct"]]

        return [
            Measure(np.array([counts(*pair) for pair in run], float), bleu_score) for run in self._tokenized
        ]

    def meteor(self) -> list[Measure]:
        pairs = list(dict.fromkeys(pair for run in self._tokenized for pair in run))
        counts = np.array(java.meteor_statistics(pairs))
        # An answer that matches whole, in one chunk, adds nothing to the penalty for fragments.
        counts[(counts[:, 0:2] == counts[:, 21:23]).all(axis=1) & (counts[:, 20] == 1), 20] = 0
        row_of = {pair: row for row, pair in enumerate(pairs)}
        return [Measure(counts[[row_of[pair] for pair in run]], meteor_score) for run in self._tokenized]

    def cider(self) -> list[Measure]:
        if not any(text for _, references in self._tokenized[0] for text in references):
            raise DriveLeoError("No reference has a word in it; leave cider out of --metrics.")
        measures = []
        for run in self._tokenized:
            references = {index: list(texts) for index, (_, texts) in enumerate(run)}
            answers = {index: [answer] for index, (answer, _) in enumerate(run)}
            measures.append(mean_of(Cider().compute_score(references, answers)[1]))
        return measures

    def rouge_l(self) -> list[Measure]:
        return [
            mean_of([Rouge().calc_score([answer], references) for answer, references in run])
            for run in self._tokenized
        ]

    def meteor_nltk(self) -> list[Measure]:
        """NLTK's METEOR, a mean over questions, which runs far higher than COCO's."""
        from nltk.corpus import wordnet
        from nltk.tokenize import wordpunct_tokenize as split
        from nltk.translate.meteor_score import meteor_score as nltk_meteor

        try:
            wordnet.ensure_loaded()
        except LookupError:
            raise DriveLeoError(
                "WordNet is not installed; install it with `python -m nltk.downloader wordnet`."
            ) from None
        references = [list(map(split, group)) for group in self._references]
        return [mean_of(list(map(nltk_meteor, references, map(split, run)))) for run in self._runs]


def _captions(marker: Marker) -> Captions:
    rows = marker.shared(in_words)
    runs = [[(run[row] or NO_ROW).answer for row in rows] for run in marker.runs]
    return Captions([marker.items[row].answers for row in rows], runs)


def _measure(part: Callable[[Captions], list[Measure]], marker: Marker) -> list[Measure]:
    """A question that is left out has no value in a mean, and adds nothing to counts."""
    rows, count = marker.shared(in_words), len(marker.items)
    return [
        Measure(
            spread(each.statistics, rows, count, np.nan if each.combine is weighted_mean else 0.0),
            each.combine,
        )
        for each in part(marker.shared(_captions))
    ]


METRICS = (
    Metric("bleu", "BLEU-4", measure=partial(_measure, Captions.bleu), combine=bleu_score),
    Metric("meteor", "METEOR (COCO)", measure=partial(_measure, Captions.meteor), combine=meteor_score),
    Metric("meteor_nltk", "METEOR (NLTK)", measure=partial(_measure, Captions.meteor_nltk)),
    Metric("rouge_l", "ROUGE-L", measure=partial(_measure, Captions.rouge_l)),
    Metric("cider", "CIDEr", measure=partial(_measure, Captions.cider)),
)
