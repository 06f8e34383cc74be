"""Right or wrong: the metrics that the rules give, and each question's verdict, with a judge or without."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.references import Reference
from drive_leo.evaluation.bootstrap import Array, Measure, mean_of
from drive_leo.evaluation.judges.classifier import MAX_TOKENS
from drive_leo.evaluation.metrics import geometry, number, rules
from drive_leo.evaluation.metrics.metric import NO_ROW, Marker, Metric, Unsuited, has_answer
from drive_leo.predictions import Prediction
from drive_leo.reasoning import final_answer, split_reasoning

NEAR_PATH = 1
MEASURED_RULE = f"a number is right within {number.TOLERANCE:.0%}"
GEOMETRY_RULE = (
    f"a path is right within {NEAR_PATH} m on average, and boxes at an IoU of {geometry.IOU_NEEDED}"
)
ONLY_GEOMETRY = "Every reference is a path or a box; score them with l2 or box."


def _is_measured(question: str, references: tuple[str, ...]) -> bool:
    """A count, or any other closed question, must be met exactly."""
    return not rules.choices(question, references, "") and bool(number.readings(question, references, ""))


def is_right(question: str, references: Sequence[str], answer: str, frames: int = 0) -> bool:
    """The verdict where there is no judge. `frames` is how many the scene has, for boxes that name one."""
    finals, said = rules.final_references(references), final_answer(answer)
    if said is None:
        return False
    if geometry.is_geometric(question, finals):
        if plan := geometry.plan(question, finals, said):
            return plan.readable and fmean(plan.errors) <= NEAR_PATH
        return geometry.found_share(geometry.overlaps(question, finals, said, frames)) == 1
    if rules.chooses_right(question, finals, said):
        return True
    return _is_measured(question, finals) and any(
        each.within(number.TOLERANCE) for each in number.readings(question, finals, said)
    )


def correct(marker: Marker, index: int) -> list[bool]:
    """Each question's verdict in a run: the judge's where it gave one, and else the rules'."""
    judged = marker.marks[index].verdicts or [None] * len(marker.items)
    return [
        bool(row and has_answer(row) and is_right(item.question, item.answers, row.answer, len(item.frames)))
        if verdict is None
        else verdict
        for item, row, verdict in zip(marker.items, marker.runs[index], judged, strict=True)
    ]


def deciding(marker: Marker) -> str:
    """What gave the verdicts, in words."""
    said = [marker.judge.label if marker.judge else f"the choice rule ({rules.CHOICE_RULE})"]
    if not marker.judge and any(_is_measured(item.question, item.answers) for item in marker.items):
        said.append(MEASURED_RULE)
    if any(geometry.is_geometric(item.question, item.answers) for item in marker.items):
        said.append(GEOMETRY_RULE)
    return "; ".join(said)


def in_words(marker: Marker) -> list[int]:
    """The questions whose references are no paths or boxes."""
    items = enumerate(marker.items)
    if rows := [row for row, item in items if not geometry.is_geometric(item.question, item.answers)]:
        return rows
    raise Unsuited(ONLY_GEOMETRY)


def by_judge(marker: Marker) -> list[Measure]:
    """The share of answers that the judge finds right. A missing one is wrong, and is not put to it."""
    rows = marker.shared(in_words)
    if (judge := marker.loaded_judge) is None:
        raise DriveLeoError("It needs a judge; leave out --judge none.")
    given = []
    for run in marker.runs:
        items = {n: (marker.items[n], row) for n in rows if (row := run[n]) and has_answer(row)}
        verdicts = judge.verdicts([(item.question, item.answers, row.answer) for item, row in items.values()])
        judge.require_readable([not verdict.unreadable for verdict in verdicts])
        given.append(dict(zip(items, verdicts, strict=True)))
    marker.judge, judged = judge, set(rows)
    for marks, own in zip(marker.marks, given, strict=True):
        each = list(map(own.get, range(len(marker.items))))
        marks.verdicts = [bool(v and v.correct) if n in judged else None for n, v in enumerate(each)]
        if judge.gives_probabilities:
            marks.columns["judge_probability"] = [verdict and verdict.probability for verdict in each]
        else:
            marks.columns["unreadable"] = [bool(verdict and verdict.unreadable) for verdict in each]
            marks.count_unreadable_replies(sum(marks.columns["unreadable"]))
        if cut := sum(verdict.truncated for verdict in own.values()):
            marks.notes.append(
                f"Answers that ran past the {MAX_TOKENS} tokens that the judge reads: {cut:,}."
            )
    return [mean_of(marks.verdicts) for marks in marker.marks]


def _match(item: Reference, row: Prediction) -> bool | None:
    if geometry.is_geometric(item.question, item.answers):
        return None
    return has_answer(row) and rules.matches(row.answer, item.answers)


def _choice(item: Reference, row: Prediction) -> bool | None:
    if geometry.is_geometric(item.question, item.answers):
        return None
    return has_answer(row) and rules.chooses_right(item.question, item.answers, row.answer)


def _format(_: Reference, row: Prediction) -> bool:
    reasoning, after, _ended = split_reasoning(row.written)
    return bool(reasoning and after and row.answer)


def _balanced(weights: Array, statistics: Array) -> Array:
    """From each question's hit, class and wording: the mean over wordings of their classes' mean recall."""
    rows = np.flatnonzero(statistics[:, 1] >= 0)
    if not len(rows):
        return np.full(len(weights), np.nan)
    rows = rows[np.lexsort((statistics[rows, 1], statistics[rows, 2]))]
    hits, classes, wordings = statistics[rows].T
    class_starts = np.flatnonzero(np.diff(classes, prepend=-1))
    wording_starts = np.flatnonzero(np.diff(wordings[class_starts], prepend=-1))
    counts = np.take(weights, rows, axis=1)
    asked = np.add.reduceat(counts, class_starts, axis=1)
    recalls = np.nan_to_num(np.add.reduceat(counts * hits, class_starts, axis=1) / asked)
    present = np.add.reduceat((asked > 0).astype(float), wording_starts, axis=1)
    means = np.where(present > 1, np.add.reduceat(recalls, wording_starts, axis=1) / present, 0)
    scores: Array = 100 * means.sum(axis=1) / (present > 1).sum(axis=1)
    return scores


def _balanced_choice(marker: Marker) -> list[Measure]:
    classes = rules.rival_classes([(item.question, item.answers) for item in marker.items])
    common = list(dict.fromkeys(filter(None, classes)))
    if not common:
        raise Unsuited(
            f"No closed question recurs with two right answers, {rules.LEAST_IN_CLASS} times each."
        )
    wordings = {wording: place for place, (wording, _) in enumerate(common)}
    numbers = {each: (place, wordings[each[0]]) for place, each in enumerate(common)}
    places = [numbers[each] if each else (-1, -1) for each in classes]
    hits = (
        [bool(_choice(item, row or NO_ROW)) for item, row in zip(marker.items, run, strict=True)]
        for run in marker.runs
    )
    return [Measure(np.column_stack([own, places]).astype(float), _balanced) for own in hits]


METRICS = (
    Metric("match", "Match", _match, unsuited=ONLY_GEOMETRY),
    Metric("choice", "Choice", _choice, unsuited=ONLY_GEOMETRY),
    Metric("balanced_choice", "Balanced choice", measure=_balanced_choice, combine=_balanced),
    Metric("format", "Format", _format, by_default=False),
)
