"""Ranking and cut-off, on the two drives that they were set on, on two others, and on a suburb."""

import argparse
import csv
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from drive_leo.inference.loading import load_engine

if TYPE_CHECKING:
    from drive_leo.workflows.search.searched import Searched

ByQuestion = Mapping[str, Any]
"""An array over the moments. A truth holds 1, 0, or -1 where the answer is not known."""

DRIVES = {"tuning": ("0001TP", "0016E5"), "held_out": ("0006R0", "Seq05VD")}
MARKS = 10
# The frames that model-labelled notes on the drive name, counted from 1. All others are taken as no.
SUBURB = {
    "Are there roadworks?": [*range(1, 8), 9, 14, 18],
    "Is there a junction?": range(8, 23),
    "Is there a green traffic light?": [*range(31, 37), 44, 51],
    "Are there parked cars?": range(51, 59),
    "Is there snow on the road?": [],
    "Is there a horse?": [],
    "Is there a tunnel?": [],
}


def camvid(data: Path, drives: tuple[str, ...], folder: Path) -> tuple[Path, ByQuestion]:
    with (data / "camvid-search.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["drive"] in drives]
    rows.sort(key=lambda row: row["drive"])
    for place, row in enumerate(rows):
        if not (target := folder / row["drive"] / f"{place:04d}.jpg").exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(data / "camvid-qa" / row["image"], target)
    questions = [name for name in rows[0] if name.endswith("?")]
    return folder, {q: np.array([{"yes": 1, "no": 0, "": -1}[row[q]] for row in rows]) for q in questions}


def average_precision(scores: Any, truth: Any) -> float:
    """Ties share the precision at their last place."""
    known, yeses = scores[truth >= 0], scores[truth == 1]
    return float(np.mean([(yeses >= score).sum() / (known >= score).sum() for score in yeses]))


def f1(hits: Any, truth: Any) -> float:
    return float(2 * (hits & (truth == 1)).sum() / ((hits & (truth >= 0)).sum() + (truth == 1).sum()))


def scored(scores: ByQuestion, truth: ByQuestion, cut_off: float) -> dict[str, Any]:
    present = [question for question in truth if (truth[question] == 1).any()]
    precisions = [100 * average_precision(scores[q], truth[q]) for q in present]
    found = [100 * f1(scores[q] >= cut_off, truth[q]) for q in present]
    wrong = np.concatenate([scores[q] >= cut_off for q in truth if q not in present])
    return {
        "mean_average_precision": float(np.mean(precisions)),
        "mean_f1": float(np.mean(found)),
        "wrongly_found": f"{wrong.sum()} of {len(wrong)}",
        "each": {q: f"{one:.0f}, {two:.0f}" for q, one, two in zip(present, precisions, found, strict=True)},
    }


def baseline(searched: "Searched", truth: ByQuestion) -> ByQuestion:
    """The cosine of the bare phrase with the best of the frame and its halves."""
    from drive_leo.workflows.search.folder import INDEX, read_record
    from drive_leo.workflows.search.index import Index
    from drive_leo.workflows.search.phrases import as_phrase

    index = Index(searched.folder / INDEX, read_record(searched.folder)["index"])
    views = index.stored().vectors(index.rows(searched.library.picture_keys[:, 0]))[:, :3]
    phrases = searched.embedder().embed_phrases(list(map(as_phrase, truth)))
    return dict(zip(truth, (views @ phrases.T).max(axis=1).T, strict=True))


def after_marks(searched: "Searched", question: str, truth: Any) -> Any:
    """The first events that are listed, each marked by its best moment. The marks are counted."""
    from drive_leo.workflows.search.marks import Mark

    peaks = [event.peak_place for event in searched.rank(question, at_least=10 * MARKS).events]
    worded, known = searched.question(question), [moment for moment in peaks if truth[moment] >= 0]
    return searched.rank(question, [Mark(m, bool(truth[m]), "", worded) for m in known[:MARKS]]).scores


def checked(searched: "Searched", truth: ByQuestion, model: str, given: argparse.Namespace) -> ByQuestion:
    settings = {"frames": 1, "max_tiles": 1, "feature_cache": given.feature_cache}
    engine, scores = load_engine(model, settings=settings), {}
    for question, known in truth.items():
        rare = 0 < known[known >= 0].mean() < 0.5  # The best moments of a common thing are all right anyway.
        best = searched.rank(question).candidates(given.check if rare else 0)
        checks = searched.check(engine, question, best)
        scores[question] = searched.rank(question, checks=dict(checks)).scores
    return scores


def measure(given: argparse.Namespace) -> dict[str, Any]:
    """The baseline has two cut-offs from the tuning drives: the best for F1, and the least that is strict."""
    from drive_leo.workflows.search import open_search, search

    sets = {name: camvid(given.data, drives, given.out / name) for name, drives in DRIVES.items()}
    suburb = given.data / "dashcam/suburb-frames"
    numbers = np.arange(len(list(suburb.glob("*.jpg")))) + 1
    sets["suburb"] = suburb, {q: np.isin(numbers, named).astype(int) for q, named in SUBURB.items()}
    results: dict[str, Any] = {}
    for name, (footage, truth) in sets.items():
        search(footage, out=given.out / f"{name}-found")
        searched = open_search(given.out / f"{name}-found")
        cosines = baseline(searched, truth)
        if name == "tuning":
            tried = {cut: scored(cosines, truth, cut)["mean_f1"] for cut in np.arange(0, 140, 2) / 1000}
            absent = [cosines[question] for question in truth if not (truth[question] == 1).any()]
            best, strict = float(max(tried, key=tried.__getitem__)), float(np.quantile(absent, 1 - 1 / 500))
        results[name] = {
            "chance": 100 * float(np.mean([t[t >= 0].mean() for t in truth.values() if (t == 1).any()])),
            f"baseline at {best:.3f}": scored(cosines, truth, best),
            f"baseline at {strict:.3f}": scored(cosines, truth, strict),
            "search": scored({q: searched.rank(q).scores for q in truth}, truth, 0.5),
            "after_marks": scored({q: after_marks(searched, q, truth[q]) for q in truth}, truth, 0.5),
        }
        for model in given.model if name == "held_out" else ():
            results[name][f"checked by {model}"] = scored(checked(searched, truth, model, given), truth, 0.5)
    return results
