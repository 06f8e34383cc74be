"""The metrics by name, and the marking of one or more runs on the same questions."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from drive_leo.endpoint import PREFIX, EndpointError
from drive_leo.errors import DriveLeoError, did_you_mean
from drive_leo.evaluation.answers.answer_files import AnswerFile
from drive_leo.evaluation.answers.references import Reference
from drive_leo.evaluation.benchmarks import drivelm
from drive_leo.evaluation.bootstrap import Array, Measure, mean_of
from drive_leo.evaluation.judges.chat import ChatJudge
from drive_leo.evaluation.judges.classifier import MAX_TOKENS
from drive_leo.evaluation.judges.interface import Case, Judge
from drive_leo.evaluation.judges.loading import is_language_model, load_judge
from drive_leo.evaluation.metrics import rules
from drive_leo.evaluation.metrics.captions import Captions, bleu_score, meteor_score
from drive_leo.predictions import Prediction
from drive_leo.storage.files import StrPath

JUDGE = "lingo_judge"
DRIVELM = {
    "drivelm_final": "DriveLM final",
    "drivelm_accuracy": "DriveLM accuracy",
    "drivelm_gpt": "DriveLM GPT score",
    "drivelm_language": "DriveLM language",
    "drivelm_match": "DriveLM match",
    "drivelm_f1": "DriveLM coordinates F1",
}
GRADED = ("drivelm_final", "drivelm_gpt", "drivelm_match")
"""These need a language model's grades."""

JUDGED = (JUDGE, *GRADED)
METRICS = {
    JUDGE: "Lingo-Judge",
    "match": "Match",
    "choice": "Choice",
    "balanced_choice": "Balanced choice",
    "bleu": "BLEU-4",
    "meteor": "METEOR (COCO)",
    "meteor_nltk": "METEOR (NLTK)",
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr",
} | DRIVELM
PROBES = {"cra": "CRA", "cra_plus": "CRA+", "visual_contribution": "Visual Contribution (nats)"}
"""Given wherever `predict` has measured what they need."""

_LEAST_IN_CLASS = 3

Answers = Sequence[Prediction | None]


def chosen_metrics(metrics: str | Iterable[str] | None) -> list[str]:
    """Names from a list or from text with commas; all of them for None."""
    if metrics is None:
        return list(METRICS)
    typed = metrics.split(",") if isinstance(metrics, str) else metrics
    names = [name.strip().lower().replace("-", "_") for name in typed if name.strip()]
    for name in names or [""]:
        if name not in METRICS | PROBES:
            raise DriveLeoError(
                f"There is no metric named {name!r}{did_you_mean(name, METRICS | PROBES)} "
                f"The metrics are {', '.join(METRICS)}."
            )
    return [name for name in METRICS | PROBES if name in names]


@dataclass
class Marks:
    """One run's metrics, its verdict on each question, and further values by question for the report."""

    measures: dict[str, Measure] = field(default_factory=dict)
    correct: list[bool] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)


def _shortfalls(run: Answers) -> dict[str, int]:
    rows = [row for row in run if row]
    return {
        "missing": len(run) - len(rows),
        "cut_short": sum(row.cut_short for row in rows),
        "refused": sum(row.refused for row in rows),
        "empty": sum(not (row.answer.strip() or row.refused) for row in rows),
    }


def notes_on(run: Answers) -> list[str]:
    """How many of a run's answers are not whole."""
    wordings = {
        "missing": "Questions with no row, which count as wrong: {:,}.",
        "cut_short": "Answers that were cut short: {:,}; predict with a higher --max-new-tokens.",
        "refused": "Answers that the model refused to give: {:,}.",
        "empty": "Answers that are empty: {:,}.",
    }
    return [wordings[name].format(count) for name, count in _shortfalls(run).items() if count]


def _count_unreadable(marks: Marks, count: int) -> None:
    marks.details["unreadable"] = marks.details.get("unreadable", 0) + count


def _balanced(weights: Array, statistics: Array) -> Array:
    """From each question's hit, class and wording: the mean over wordings of their classes' mean recall."""
    rows = np.flatnonzero(statistics[:, 1] >= 0)
    if not len(rows):
        return np.full(len(weights), np.nan)
    rows = rows[np.lexsort((statistics[rows, 1], statistics[rows, 2]))]
    hits, classes, wordings = statistics[rows].T
    class_starts = np.flatnonzero(np.diff(classes, prepend=-1))
    wording_starts = np.flatnonzero(np.diff(wordings[class_starts], prepend=-1))
    asked = np.add.reduceat(weights[:, rows], class_starts, axis=1)
    recalls = np.nan_to_num(np.add.reduceat(weights[:, rows] * hits, class_starts, axis=1) / asked)
    present = np.add.reduceat((asked > 0).astype(float), wording_starts, axis=1)
    means = np.where(present > 1, np.add.reduceat(recalls, wording_starts, axis=1) / present, 0)
    scores: Array = 100 * means.sum(axis=1) / (present > 1).sum(axis=1)
    return scores


COMBINED = {
    "balanced_choice": _balanced,
    "bleu": bleu_score,
    "meteor": meteor_score,
    "drivelm_language": drivelm.language_score,
    "drivelm_final": drivelm.final_score,
}
"""How each metric that is not a mean over questions is made from their statistics."""


class Marker:
    """Marks runs on the same questions. `unavailable` says why for each metric that could not be had.

    `judge` is the judge that gave the verdicts, and `grader` the one that gave DriveLM's grades.
    """

    def __init__(self, items: Sequence[Reference], runs: Sequence[Answers]) -> None:
        self.items, self.runs = items, runs
        self.marks = [Marks() for _ in runs]
        self.files: Sequence[AnswerFile] = ()
        self.judge: Judge | None = None
        self.grader: ChatJudge | None = None
        self.unavailable: dict[str, str] = {}

    def mark(self, names: Sequence[str], judge: StrPath | Judge | None, device: str) -> None:
        texts = [[row.answer if row else "" for row in run] for run in self.runs]
        captions = Captions([item.answers for item in self.items], texts)
        challenges = [drivelm.Challenge(self.items, run) for run in self.runs if DRIVELM.keys() & names]
        graded = partial(self._graded, challenges, judge)
        makers: dict[str, Callable[[], list[Measure]]] = {
            JUDGE: partial(self._judged, judge, device),
            "match": lambda: [
                mean_of(self._hits(run, lambda _, r, a: rules.matches(a, r))) for run in self.runs
            ],
            "choice": lambda: [mean_of(self._hits(run, rules.chooses_right)) for run in self.runs],
            "balanced_choice": self._balanced_choice,
            "bleu": captions.bleu,
            "meteor": captions.meteor,
            "meteor_nltk": captions.meteor_nltk,
            "rouge_l": captions.rouge_l,
            "cider": captions.cider,
            "drivelm_final": partial(graded, drivelm.Challenge.final),
            "drivelm_accuracy": lambda: [each.accuracy() for each in challenges],
            "drivelm_gpt": partial(graded, drivelm.Challenge.gpt),
            "drivelm_language": lambda: [each.language for each in challenges],
            "drivelm_match": partial(graded, drivelm.Challenge.match),
            "drivelm_f1": lambda: [each.f1() for each in challenges],
        }
        for place, name in enumerate(names):
            if name not in makers or name in self.unavailable:
                continue
            try:
                for marks, measure in zip(self.marks, makers[name](), strict=True):
                    marks.measures[name] = measure
            except EndpointError as error:
                self.unavailable |= {later: str(error) for later in names[place:] if later in JUDGED}
            except DriveLeoError as error:
                self.unavailable[name] = str(error)
        for marks, challenge in zip(self.marks, challenges, strict=False):
            if DRIVELM.keys() & marks.measures.keys():
                marks.details["drivelm"] = challenge.details()
                marks.notes.append(challenge.note())
                _count_unreadable(marks, challenge.unreadable)
        for marks, run in zip(self.marks, self.runs, strict=True):
            marks.correct = marks.correct or self._hits(run, rules.chooses_right)
            marks.details |= _shortfalls(run)
            marks.notes += notes_on(run)
            self._probe(marks, run)
            if unreadable := marks.details.get("unreadable"):
                marks.notes.append(
                    f"Replies of the judge that could not be read, which count as wrong: {unreadable:,}. "
                    "Scoring again asks for those alone."
                )
        for name in PROBES.keys() & names:
            if not all(name in marks.measures for marks in self.marks):
                flag = "--latin-square" if name.startswith("cra") else "--visual-contribution"
                self.unavailable[name] = f"It was not measured; run predict with {flag}."

    def _hits(self, run: Answers, rule: Callable[[str, Sequence[str], str], bool]) -> list[bool]:
        pairs = zip(self.items, run, strict=True)
        return [row is not None and rule(item.question, item.answers, row.answer) for item, row in pairs]

    def _judged(self, named: StrPath | Judge | None, device: str) -> list[Measure]:
        judge = load_judge(named, device)
        if judge is None:
            raise DriveLeoError("It needs a judge; leave out --judge none.")
        given = []
        for run in self.runs:
            pairs = zip(self.items, run, strict=True)
            given.append(judge.verdicts([(item.question, item.answers, r.answer) for item, r in pairs if r]))
            judge.require_readable([not verdict.unreadable for verdict in given[-1]])
        self.judge = judge
        for marks, run, own in zip(self.marks, self.runs, given, strict=True):
            each = iter(own)
            verdicts = [next(each) if row else None for row in run]
            marks.correct = [bool(verdict and verdict.correct) for verdict in verdicts]
            if judge.gives_probabilities:
                marks.columns["judge_probability"] = [verdict and verdict.probability for verdict in verdicts]
            else:
                marks.columns["unreadable"] = [bool(verdict and verdict.unreadable) for verdict in verdicts]
                _count_unreadable(marks, sum(marks.columns["unreadable"]))
            if cut := sum(verdict.truncated for verdict in own):
                marks.notes.append(
                    f"Answers that ran past the {MAX_TOKENS} tokens that the judge reads: {cut:,}."
                )
        return [mean_of(marks.correct) for marks in self.marks]

    def _graded(
        self,
        challenges: Sequence[drivelm.Challenge],
        named: StrPath | Judge | None,
        part: Callable[[drivelm.Challenge, ChatJudge], Measure],
    ) -> list[Measure]:
        judge = self.grader or (load_judge(named) if is_language_model(named) else None)
        if not isinstance(judge, ChatJudge):
            raise DriveLeoError(f"These can't be had without a language model; give --judge {PREFIX}NAME.")
        measures = [part(challenge, judge) for challenge in challenges]
        self.grader = judge
        return measures

    def _balanced_choice(self) -> list[Measure]:
        classes = []
        for item in self.items:
            picked = rules.choices(item.question, item.answers, "")
            classes.append((" ".join(rules.words(item.question)), picked[0] if picked else None))
        common = [c for c, count in Counter(classes).items() if c[1] and count >= _LEAST_IN_CLASS]
        rivals = Counter(wording for wording, _ in common)
        wordings = {wording: number for number, wording in enumerate(rivals)}
        numbers = {c: (number, wordings[c[0]]) for number, c in enumerate(common) if rivals[c[0]] > 1}
        if not numbers:
            raise DriveLeoError(
                f"No closed question recurs with two right answers, {_LEAST_IN_CLASS} times each."
            )
        places = [numbers.get(c, (-1, -1)) for c in classes]
        return [
            Measure(np.column_stack([self._hits(run, rules.chooses_right), places]).astype(float), _balanced)
            for run in self.runs
        ]

    def _verdicts(self, marks: Marks, cases: Sequence[Case]) -> list[bool]:
        if self.judge:
            verdicts = self.judge.verdicts(cases)
            _count_unreadable(marks, sum(verdict.unreadable for verdict in verdicts))
            return [verdict.correct for verdict in verdicts]
        return [rules.chooses_right(*case) for case in cases]

    def _probe(self, marks: Marks, run: Answers) -> None:
        """CRA, CRA+ and Visual Contribution, from what `predict` kept beside the answers."""
        pairs = [(item, row) for item, row in zip(self.items, run, strict=True) if row]
        if cases := [(item.question, item.answers, text) for item, row in pairs for text in row.reordered]:
            verdicts = iter(self._verdicts(marks, cases))
            held = [[next(verdicts) for _ in row.reordered] if row else [False] for row in run]
            marks.measures["cra"] = mean_of([sum(hits) / len(hits) if hits else np.nan for hits in held])
            marks.measures["cra_plus"] = mean_of([all(hits) if hits else np.nan for hits in held])
        if any(row.visual_contribution is not None for _, row in pairs):
            values: list[Any] = [row and row.visual_contribution for row in run]
            marks.measures["visual_contribution"] = mean_of(values, scale=1)
        for name in ("cra", "visual_contribution"):
            if name in marks.measures and (absent := np.isnan(marks.measures[name].statistics).sum()):
                marks.notes.append(f"Questions on which {PROBES[name]} was not measured: {absent:,}.")
