"""A search's folder: the names of its files, its record, and the scores that later runs take up."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Frame
from drive_leo.storage.files import check_version, file_digest, read_json, write_json

SEARCH_FORMAT_VERSION = 1

RECORD = "search.json"
EVENTS = "events.csv"
PAGE = "events.html"
EVENT_SCENES = "events.jsonl"
EVENT_PREDICTIONS = "events.predictions.csv"
MOMENTS = "moments.jsonl"
SHORTLIST = "shortlist.jsonl"
SCORES = "scores.csv"
STORE = "scores.sqlite"
CLIPS = "clips"
FEATURES = "features"
_REPLACED = (EVENTS, PAGE, EVENT_SCENES, EVENT_PREDICTIONS, MOMENTS, SHORTLIST, SCORES, STORE, CLIPS)

# Neither a model's name nor how it decodes changes the probability of yes.
_DECIDING = ("weights", "design", "prompt", "dtype")


def read_record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD)
    if not isinstance(record, dict) or "version" not in record:
        raise DriveLeoError(f"{folder / RECORD} is not the record of a search; give another folder.")
    check_version(record["version"], SEARCH_FORMAT_VERSION, folder / RECORD)
    return record


def write_record(folder: Path, record: Mapping[str, Any]) -> None:
    write_json(folder / RECORD, {"version": SEARCH_FORMAT_VERSION, **record})


def claim(folder: Path, source: Path) -> None:
    """Mark the folder as a search's, unless that would put files of another origin at risk."""
    if (folder / RECORD).exists():
        read_record(folder)
    elif taken := [name for name in _REPLACED if (folder / name).exists()]:
        raise DriveLeoError(f"{folder} holds {taken[0]}, which no search wrote; give another --out.")
    else:
        write_record(folder, {"source": str(source), "complete": False})


class ScoreStore:
    """One model's probabilities of yes, found by what a clip shows, so that footage may move or grow."""

    def __init__(self, database: sqlite3.Connection, description: Mapping[str, Any]) -> None:
        self._database = database
        self._model = {name: description.get(name) for name in _DECIDING}
        self._digest = lru_cache(maxsize=256)(file_digest)  # Neighbouring clips share frames.

    def key(self, frames: Sequence[Frame]) -> str:
        shown = [(self._digest(f.path), f.camera, round(frames[-1].time - f.time, 3)) for f in frames]
        return hashlib.sha256(json.dumps([self._model, shown], sort_keys=True).encode()).hexdigest()[:32]

    def get(self, key: str) -> dict[str, float]:
        """By question."""
        return dict(self._database.execute("SELECT question, yes FROM scores WHERE clip = ?", (key,)))

    def add(self, key: str, scores: Mapping[str, float]) -> None:
        with self._database:
            rows = [(key, *score) for score in scores.items()]
            self._database.executemany("INSERT OR REPLACE INTO scores VALUES (?, ?, ?)", rows)


@contextmanager
def opened_scores(folder: Path, description: Mapping[str, Any]) -> Iterator[ScoreStore]:
    try:
        with closing(sqlite3.connect(folder / STORE)) as database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS scores "
                "(clip TEXT, question TEXT, yes REAL, PRIMARY KEY (clip, question)) WITHOUT ROWID"
            )
            yield ScoreStore(database, description)
    except sqlite3.DatabaseError as error:
        remedy = "check its permissions and free space"
        if not isinstance(error, sqlite3.OperationalError):
            remedy = "delete it to score the footage again"
        raise DriveLeoError(f"{folder / STORE} cannot be used ({error}); {remedy}.") from None
