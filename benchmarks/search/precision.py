"""How often what `search` lists is right, beside chance.

    python -m benchmarks.search.precision DATA --model MODEL --out DIR

DATA holds `camvid-qa/`, in LingoQA's layout, and `dashcam/suburb-frames/`. A moment is one frame as one tile.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.measuring import show
from drive_leo.evaluation.answers.short_answers import words
from drive_leo.inference.loading import load_engine
from drive_leo.scenes import read_scenes

Truth = dict[str, dict[int, bool]]
"""For each question, the moments whose answer is known."""

# The frames that the notes on the drive name, counted from 1. All others are taken as no.
NOTES = {
    "Are there roadworks?": range(1, 8),
    "Is the car at a junction?": range(8, 23),
    "Is there a green traffic light?": range(31, 37),
    "Are there parked cars?": range(51, 59),
    "Is there snow on the road?": range(0),
    "Is there a horse?": range(0),
    "Is the car in a tunnel?": range(0),
}


def camvid(source: Path, out: Path) -> tuple[Path, Truth]:
    """The evaluation clips' last frames, which their questions are about, as one recording."""
    from drive_leo.data_prep.lingoqa import prepare_lingoqa

    folder = out / "camvid-frames"
    truth: Truth = {}
    folder.mkdir(parents=True, exist_ok=True)
    for place, scene in enumerate(read_scenes(prepare_lingoqa(source, out / "camvid-scenes")["val"])):
        shutil.copy(scene.frames[-1].path, folder / f"{place:04d}.jpg")
        for question in scene.questions:
            if (said := words(question.answers[0])[0]) in ("yes", "no"):
                truth.setdefault(question.question, {})[place] = said == "yes"
    return folder, dict(sorted(truth.items()))


def best_right(scores: Any, truth: Any) -> float:
    """How many of the best scores are a yes, of as many as there are. Ties share the places that are left."""
    last = np.sort(scores)[-truth.sum()]
    return float(
        truth[scores > last].sum() + (truth.sum() - (scores > last).sum()) * truth[scores == last].mean()
    )


def precision(finding: Any, known: dict[int, bool]) -> dict[str, Any]:
    """Among the moments with a known answer: the hits, and the best as many as are truly yes."""
    scores, truth = finding.scores[list(known)], np.array(list(known.values()))
    hits = truth[scores >= finding.threshold]
    return {
        "known": len(known),
        "yes": int(truth.sum()),
        "chance": float(truth.mean()),
        "threshold": finding.threshold,
        "hits": len(hits),
        "hits_right": int(hits.sum()),
        "best_right": best_right(scores, truth) if truth.any() else 0.0,
    }


def pooled(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Chance is what as many moments of each question, drawn at random, would get."""
    return {
        name: {
            "moments": sum(row[count] for row in rows),
            "precision": sum(row[right] for row in rows) / max(1, sum(row[count] for row in rows)),
            "chance": sum(row["chance"] * row[count] for row in rows)
            / max(1, sum(row[count] for row in rows)),
        }
        for name, count, right in (("hits", "hits", "hits_right"), ("best", "yes", "best_right"))
    }


def main() -> None:
    from drive_leo.workflows.search import search

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, required=True, help="for the searches, which resume")
    parser.add_argument("--feature-cache")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()

    suburb = given.data / "dashcam/suburb-frames"
    places = range(len(list(suburb.glob("*.jpg"))))
    notes = {text: {place: place + 1 in named for place in places} for text, named in NOTES.items()}
    sets = {"camvid": camvid(given.data / "camvid-qa", given.out), "suburb": (suburb, notes)}
    settings = {"frames": 1, "max_tiles": 1, "feature_cache": given.feature_cache}
    engine = load_engine(given.model, device=given.device, dtype=given.dtype, settings=settings)
    results = {}
    for name, (folder, truth) in sets.items():
        findings = search(folder, list(truth), engine, given.out / name)
        rows = {finding.question: precision(finding, truth[finding.question]) for finding in findings}
        results[name] = rows | {"all": pooled(list(rows.values()))}
    show(results, given.json)


if __name__ == "__main__":
    main()
