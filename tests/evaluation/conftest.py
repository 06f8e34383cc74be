from dataclasses import replace

import pytest

from drive_leo.predictions import (
    Prediction,
    question_digests,
    read_predictions,
    read_record,
    write_predictions,
    write_record,
)
from drive_leo.scenes import Question, Scene, fingerprint, read_scenes, write_scenes
from tests.places import FIXTURES


@pytest.fixture
def write_run(tmp_path):
    """Write answers, a list a scene, under the ids that `write_references` gives."""

    def write(answers, name="run.csv"):
        rows = [
            Prediction(f"s{s}", f"q{q}", text)
            for s, scene in enumerate(answers)
            for q, text in enumerate(scene)
            if text is not None
        ]
        write_predictions(tmp_path / name, rows)
        return tmp_path / name

    return write


@pytest.fixture
def write_references(tmp_path):
    """Write scenes, each given as a list of (question, references)."""

    def write(scenes, frames=()):
        made = [
            Scene(f"s{s}", frames, tuple(Question(f"q{q}", *asked) for q, asked in enumerate(scene)))
            for s, scene in enumerate(scenes)
        ]
        write_scenes(tmp_path / "references.jsonl", made)
        return tmp_path / "references.jsonl"

    return write


@pytest.fixture
def verdict_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DRIVE_LEO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def write_predicted(write_run):
    """Write answers to a scene file's questions, with the record that `predict` keeps beside them."""

    def write(references, answers, name="run.csv", *, older=False, control=None, weights="w", cut_short=0):
        scenes, path = read_scenes(references), write_run(answers, name)
        rows = read_predictions(path)
        write_predictions(path, [replace(row, cut_short=n < cut_short) for n, row in enumerate(rows)])
        record = read_record(FIXTURES / "evaluation/v1.csv") | {"digest": None}
        record["scenes"] |= {"path": str(references), "fingerprint": fingerprint(scenes)}
        record["method"]["control"], record["model"]["weights"] = control, weights
        write_record(path, record | ({} if older else {"questions": question_digests(scenes)}))
        return path

    return write
