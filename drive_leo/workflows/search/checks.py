"""An answering model's probabilities of yes: asking for them, and the database that keeps them."""

import hashlib
import json
import math
import sqlite3
import tempfile
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drive_leo.data_prep.video.footage import is_static
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Engine, overlapped
from drive_leo.media.video import CLIP_FRAMES
from drive_leo.scenes import Scene
from drive_leo.storage.digests import content_digest, digest_of
from drive_leo.workflows.search.index import Fault
from drive_leo.workflows.search.library import Part
from drive_leo.workflows.search.recordings import Clip, Keys

Scores = NDArray[np.float64]

# Neither a model's name, nor where it runs, nor how it decodes changes the probability of yes.
_INCIDENTAL = ("model", "device", "decoding", "untrained")
_STILL_SIDE = 320
_TABLES = """
CREATE TABLE IF NOT EXISTS answers
    (model TEXT, question TEXT, clip INTEGER, yes REAL, PRIMARY KEY (model, question, clip)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS videos
    (name TEXT, content TEXT, question TEXT, recording TEXT, shows TEXT, PRIMARY KEY (name, content));
CREATE TABLE IF NOT EXISTS upgraded (model TEXT PRIMARY KEY);
"""


class Checker(NamedTuple):
    """An answering model, by its `describe()`, and the clips that it is shown."""

    description: Mapping[str, Any]
    clip: Clip

    @classmethod
    def of(cls, engine: Engine, clip: Clip, frames: int | None = None) -> "Checker":
        """Clips no longer than the model needs, since an old frame would show an event after its end."""
        chosen = (description := engine.describe())["prompt"]["frames"]
        needed = chosen if isinstance(chosen, int) else max(CLIP_FRAMES, max(chosen) + 1, -min(chosen))
        return cls(description, clip._replace(frames=frames or needed))

    @property
    def key(self) -> str:
        return digest_of(
            {name: value for name, value in self.description.items() if name not in _INCIDENTAL}
        )[:20]

    @property
    def earliest(self) -> float:
        """A model that picks frames by their places needs a whole clip."""
        whole = not isinstance(self.description["prompt"]["frames"], int)
        return whole * round((self.clip.frames - 1) / self.clip.rate, 3)


class Asking(NamedTuple):
    """`questions` holds those for each of the part's moments."""

    part: Part
    questions: Sequence[Sequence[str]]


class Answered(NamedTuple):
    moment: int
    yes: dict[str, float]


def ask(
    engine: Engine, askings: Iterable[Asking], clip: Clip, frames: Path | None = None
) -> Generator[Answered | Fault, None, None]:
    """Each moment's answers as they come. Its frames are kept only if a folder for them is given."""

    def scenes(folder: Path) -> Iterator[tuple[int, Scene | DriveLeoError, Sequence[str]]]:
        for part, questions in askings:
            with closing(part.recording.scenes(clip, folder)) as cut:
                yield from zip(part.moments, cut, questions, strict=True)

    def answered(work: tuple[int, Scene | DriveLeoError, Sequence[str]]) -> Answered | Fault:
        moment, scene, questions = work
        if isinstance(scene, DriveLeoError):
            return Fault(moment, str(scene))
        try:
            scores = engine.yes_probabilities(engine.encode(scene), questions)
            if not all(map(math.isfinite, scores)):
                raise DriveLeoError("the model's output is not a number; check its weights, or --dtype.")
        except DriveLeoError as error:
            raise DriveLeoError(f"{scene.id}: {error}") from None
        return Answered(moment, dict(zip(questions, scores, strict=True)))

    with ExitStack() as stack:
        folder = frames or Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        yield from stack.enter_context(closing(overlapped(engine, answered, scenes(folder), ordered=False)))


def find_standstills(askings: Iterable[Asking], clip: Clip) -> Iterator[Answered]:
    """Answers "does nothing move in this clip?" with 1 or 0, by the pictures alone."""
    for (moments, recording), questions in askings:
        camera, seen = recording.cameras[0], dict[float, Any]()
        ends = dict(zip(recording.times, zip(moments, questions, strict=True), strict=True))
        times = sorted({at for end in ends for at in recording.clip_times(end, clip)})
        with closing(recording.pictures(camera, times, _STILL_SIDE)) as pictures:
            for time, picture in zip(times, pictures, strict=True):
                if not isinstance(picture, DriveLeoError):  # Whoever needs the picture reports it.
                    seen[time] = picture
                if time in ends:
                    moment, (question,) = ends[time]
                    own = recording.clip_times(time, clip)
                    seen = {at: seen[at] for at in seen if at >= own[0]}
                    shown = [seen[at] for at in own if at in seen]
                    yield Answered(moment, {question: float(time in seen and is_static(shown))})


class Store:
    """Answers are found by what a clip shows, so that footage may move or grow."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    def get(self, model: str, question: str, clips: Keys) -> Scores:
        """NaN where there is none."""
        query = "SELECT clip, yes FROM answers WHERE model = ? AND question = ? ORDER BY clip"
        rows = np.fromiter(self.database.execute(query, (model, question)), [("clip", "i8"), ("yes", "f8")])
        if not len(rows):
            return np.full(len(clips), np.nan)
        found = rows[np.searchsorted(rows["clip"], clips).clip(max=len(rows) - 1)]
        return np.where(found["clip"] == clips, found["yes"], np.nan)

    def add(self, model: str, clip: int, yes: Mapping[str, float]) -> None:
        with self.database:
            rows = [(model, question, int(clip), value) for question, value in yes.items()]
            self.database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?, ?, ?)", rows)

    def forget(self, model: str, question: str) -> None:
        with self.database:
            self.database.execute("DELETE FROM answers WHERE model = ? AND question = ?", (model, question))

    def upgrade(self, checker: Checker, clips: Iterable[tuple[int, Scene | DriveLeoError]]) -> None:
        """Take over, once, what version 1 stored for a model. It knew a clip by its saved frames."""
        run = self.database.execute
        old = run("SELECT 1 FROM sqlite_master WHERE name = 'scores'").fetchone()
        if not old or run("SELECT 1 FROM upgraded WHERE model = ?", (checker.key,)).fetchone():
            return
        model = {name: checker.description.get(name) for name in ("weights", "design", "prompt", "dtype")}
        for clip, scene in clips:
            if isinstance(scene, Scene):
                last = scene.frames[-1].time
                shown = [(content_digest(f.path), f.camera, round(last - f.time, 3)) for f in scene.frames]
                key = hashlib.sha256(json.dumps([model, shown], sort_keys=True).encode()).hexdigest()[:32]
                self.add(
                    checker.key, clip, dict(run("SELECT question, yes FROM scores WHERE clip = ?", (key,)))
                )
        with self.database:
            run("INSERT INTO upgraded VALUES (?)", (checker.key,))


@contextmanager
def opened_store(path: Path, *, writing: bool = False) -> Iterator[Store]:
    try:
        with closing(
            sqlite3.connect(f"{path.as_uri()}?mode={'rwc' if writing else 'ro'}", uri=True)
        ) as database:
            if writing:
                database.executescript(_TABLES)
            yield Store(database)
    except sqlite3.DatabaseError as error:
        remedy = "check its permissions and free space"
        if not isinstance(error, sqlite3.OperationalError):
            remedy = "delete it to have the model answer again"
        raise DriveLeoError(f"{path} cannot be used ({error}); {remedy}.") from None
