"""Score every moment of some footage by the probability of yes, and write the events that stand out."""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from itertools import compress
from pathlib import Path
from shutil import disk_usage
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drive_leo.data_prep.common.archives import readable_size
from drive_leo.data_prep.common.paths import existing
from drive_leo.data_prep.common.results import BadInput, list_skipped, output_folder
from drive_leo.data_prep.video import Cutting, iter_clips
from drive_leo.data_prep.video.prepare import MAX_CLIP_FRAMES
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Engine, overlapped
from drive_leo.media.video import CLIP_FRAMES
from drive_leo.predictions import versions
from drive_leo.progress import counted, notify, progress_bar, track
from drive_leo.scenes import Scene
from drive_leo.storage.files import StrPath
from drive_leo.workflows.engines import as_engine
from drive_leo.workflows.predict.resuming import sole_writer
from drive_leo.workflows.search import folder as layout
from drive_leo.workflows.search.events import Finding, Scores, find_events
from drive_leo.workflows.search.moments import Moments
from drive_leo.workflows.search.page import write_page
from drive_leo.workflows.search.results import write_results
from drive_leo.workflows.wordings import gather_questions

_TRIAL_MOMENTS = 10
_OPEN_QUESTION = re.compile(r"(what|which|who|where|when|why|how|describe)\b[^,]*$", re.IGNORECASE)


def search(
    source: StrPath,
    questions: str | Sequence[str],
    model: StrPath | Engine = "leo-small",
    out: StrPath = "search",
    *,
    question_file: StrPath | None = None,
    threshold: float | None = None,
    gap: float = 0.0,
    cut: bool = False,
    every: float = 1.0,
    clip_frames: int | None = None,
    cutting: Cutting | None = None,
    keep_features: bool = False,
    skip_bad: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    settings: Mapping[str, Any] | None = None,
) -> list[Finding]:
    """Write the events of each yes-or-no question to the folder `out`, and return them.

    `model` is what `load_engine` takes, or what it returns. `cutting` gives the footage's options, but
    for `every` and the frames of a clip, which are as many as the model sees unless `clip_frames` is given.
    """
    footage, folder = existing(source).resolve(), output_folder(out)
    asked = gather_questions(questions, question_file)
    texts = [question.question for question in asked]
    _check_arguments(footage, folder, texts, threshold, gap, clip_frames)
    cutting, bad = replace(cutting or Cutting(), every=every), BadInput(skip_bad)
    settings = dict(settings or {})
    if keep_features:
        settings.setdefault("feature_cache", str(folder / layout.FEATURES))
    with sole_writer(folder / layout.EVENTS):
        layout.claim(folder, footage)
        engine = as_engine(model, device, settings, dtype)
        description = engine.describe()
        cutting = _fitted(cutting, description["prompt"]["frames"], clip_frames)
        clips = (replace(clip, questions=tuple(asked)) for clip in iter_clips(footage, folder, cutting, bad))
        moments = Moments(folder / layout.MOMENTS, clips)
        list_skipped(folder, bad.skipped)
        if not len(moments):
            raise DriveLeoError(f"{footage} gave no moment to score; mend what is listed above.")
        with layout.opened_scores(folder, description) as store:
            kept = settings.get("feature_cache")
            scores = _Scoring(engine, store, moments, texts).run(Path(kept).expanduser() if kept else None)
        findings = [
            find_events(text, row, moments.times, moments.recordings, threshold, every + gap)
            for text, row in zip(texts, scores, strict=True)
        ]
        write_results(folder, moments, findings, cut=cut)
        record = {
            "source": str(footage),
            "model": description,
            "cutting": asdict(cutting),
            "recordings": len(moments.recordings),
            "moments": len(moments),
            "gap": gap,
            "questions": [finding.summary() for finding in findings],
            "skipped": bad.skipped,
            "versions": versions(),
            "complete": True,
        }
        write_page(folder, record, moments, findings, cut=cut)
        layout.write_record(folder, record)
    return findings


def _check_arguments(
    source: Path, folder: Path, texts: list[str], threshold: float | None, gap: float, clip_frames: int | None
) -> None:
    if not texts:
        raise DriveLeoError(
            'There is nothing to search for; give a yes-or-no question, as -q "Is it raining?".'
        )
    if threshold is not None and not 0 <= threshold <= 1:
        raise DriveLeoError(f"--threshold is {threshold:g}; give a probability, from 0 to 1.")
    if not 0 <= gap < math.inf:
        raise DriveLeoError(f"--gap is {gap:g}; give 0 or more seconds.")
    if clip_frames is not None and not 1 <= clip_frames <= MAX_CLIP_FRAMES:
        raise DriveLeoError(f"--clip-frames is {clip_frames}; give 1 to {MAX_CLIP_FRAMES:,}.")
    if source.is_relative_to(folder):
        raise DriveLeoError(f"--out {folder} holds the footage itself; give the search a folder of its own.")
    for text in filter(_OPEN_QUESTION.match, texts):
        notify(f"note: {text!r} does not read as a yes-or-no question, and only yes and no are scored.")


def _fitted(cutting: Cutting, chosen: int | Sequence[int], clip_frames: int | None) -> Cutting:
    """Clips no longer than the model needs, since an old frame would show an event again after its end."""
    if isinstance(chosen, int):
        return replace(cutting, frames=clip_frames or max(chosen, 1 + cutting.skip_static), from_start=True)
    frames = clip_frames or max(CLIP_FRAMES, max(chosen) + 1, -min(chosen))
    notify(
        f"note: the model picks frames by their place in a clip of {frames}, so no moment before "
        f"{(frames - 1) / cutting.rate:g} s is scored; a count, such as --frames 2, scores them all."
    )
    return replace(cutting, frames=frames, from_start=False)


def _folder_bytes(folder: Path | None) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*.*")) if folder else 0


class _Scoring:
    """Asks the engine what the store lacks. Each moment's scores are on disk before the next is counted."""

    def __init__(
        self, engine: Engine, store: layout.ScoreStore, moments: Moments, questions: list[str]
    ) -> None:
        self.engine, self.store, self.moments, self.questions = engine, store, moments, questions
        self.scores = np.full((len(questions), len(moments)), np.nan)

    def run(self, features: Path | None) -> Scores:
        """Every moment's probability of yes, with a row for each question."""
        total = len(self.moments)
        for place, scene in enumerate(track(self.moments.read(range(total)), "Checking", "moment", total)):
            self._fill(place, self.store.get(self.store.key(scene.frames)))
        todo = np.flatnonzero(np.isnan(self.scores).any(axis=0))
        if done := total - len(todo):
            notify(f"Resuming: {done:,} of {counted(total, 'moment')} {'is' if done == 1 else 'are'} scored.")
        trial, rest = todo[:_TRIAL_MOMENTS], todo[_TRIAL_MOMENTS:]
        with progress_bar("Scoring", total, "moment", done=done) as bar:
            kept, started = _folder_bytes(features) if len(rest) else 0, time.monotonic()
            self._score(trial, bar.update)
            if scale := len(rest) / _TRIAL_MOMENTS:
                seconds = (time.monotonic() - started) * scale
                _estimate(len(rest), seconds, features, (_folder_bytes(features) - kept) * scale)
            self._score(rest, bar.update)
        return self.scores

    def _fill(self, place: int, known: Mapping[str, float]) -> None:
        for row, question in enumerate(self.questions):
            if question in known:
                self.scores[row, place] = known[question]

    def _score(self, places: NDArray[np.intp], advance: Callable[[], object]) -> None:
        work = zip(places, self.moments.read(places), strict=True)
        for place, scene, scores in overlapped(self.engine, self._ask, work):
            self.store.add(self.store.key(scene.frames), scores)
            self._fill(place, scores)
            advance()

    def _ask(self, work: tuple[int, Scene]) -> tuple[int, Scene, dict[str, float]]:
        place, scene = work
        missing = list(compress(self.questions, np.isnan(self.scores[:, place])))
        try:
            scores = self.engine.yes_probabilities(self.engine.encode(scene.frames), missing)
            if not all(map(math.isfinite, scores)):
                raise DriveLeoError("the model's output is not a number; check its weights, or --dtype.")
        except DriveLeoError as error:
            raise DriveLeoError(f"{scene.id}: {error}") from None
        return place, scene, dict(zip(missing, scores, strict=True))


def _estimate(left: int, seconds: float, features: Path | None, size: float) -> None:
    wait = f"About {timedelta(seconds=round(seconds))} (h:mm:ss) for the other {counted(left, 'moment')}"
    if features is None or size <= 0:
        notify(f"{wait}.")
    elif size > (free := disk_usage(features).free):
        raise DriveLeoError(
            f"Keeping the encoders' outputs needs about {readable_size(size)} more, but {features} has "
            f"{readable_size(free)} free; leave out --keep-features, or give --feature-cache on another disk."
        )
    else:
        notify(f"{wait}, and {readable_size(size)} in {features}, which spares later questions the encoders.")
