"""Cutting recordings into clips, with the questions of a user's table."""

import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath
from drive_leo.media import video
from drive_leo.progress import counted, notify, progress_bar, track
from drive_leo.scenes import Frame, Question, Recording, Scene

from . import decord_frames
from .archives import readable_size, require_space
from .footage import Footage, FootageNames, find_footage, is_static
from .paths import Root, existing
from .question_table import AskedRow, read_questions
from .questions import add_question
from .results import BadInput, Prepared, output_folder, write_splits

MAX_CLIP_FRAMES = 1000
MAX_RATE = 100


@dataclass(frozen=True)
class Cutting:
    """How clips are cut. `rate` and `image_rate` are in Hz; `every` defaults to clips that just touch."""

    frames: int = video.CLIP_FRAMES
    rate: float = video.CLIP_RATE
    every: float | None = None
    max_side: int | None = None
    limit: int | None = None
    skip_static: bool = False
    decoder: str = "pyav"
    drive: str = "file"
    image_rate: float = 1.0
    workers: int | None = None

    def __post_init__(self) -> None:
        ranges = {"frames": (1, MAX_CLIP_FRAMES), "rate": (0.001, MAX_RATE), "every": (1 / MAX_RATE, 10**6)}
        ranges |= {
            "max_side": (16, 10**5),
            "limit": (1, 10**9),
            "image_rate": (0.001, 1000),
            "workers": (1, 256),
        }
        for name, (low, high) in ranges.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise DriveLeoError(f"--{name.replace('_', '-')} is {value}; give {low:g} to {high:,}.")
        for name, choices in (("decoder", ("pyav", "decord")), ("drive", ("file", "folder"))):
            if getattr(self, name) not in choices:
                raise DriveLeoError(f"--{name} is {getattr(self, name)!r}; give {' or '.join(choices)}.")
        if self.skip_static and self.frames < 2:
            raise DriveLeoError("--skip-static compares a clip's frames; give --frames 2 or more.")

    def regular_ends(self, last: float) -> list[float]:
        """A recording shorter than a clip gives one that ends on its last frame."""
        first, step = (self.frames - 1) / self.rate, self.every or self.frames / self.rate
        count = math.floor((last + video.TIME_TOLERANCE - first) / step) + 1
        return [round(first + index * step, 3) for index in range(count)] or [round(last, 3)]

    def times(self, ends: Sequence[float]) -> list[float]:
        return sorted({moment for end in ends for moment in video.clip_times(end, self.frames, self.rate)})


@dataclass
class _Job:
    """One recording's clips, by the time at which each ends. Those in `timed` were asked for by a row."""

    footage: Footage
    rows: list[AskedRow] = field(default_factory=list)
    clips: dict[float, tuple[Question, ...]] = field(default_factory=dict)
    timed: set[float] = field(default_factory=set)
    new: list[float] = field(default_factory=list)
    scenes: list[Scene] = field(default_factory=list)
    errors: list[DriveLeoError] = field(default_factory=list)
    static: int = 0


def _deal_rows(footage: list[Footage], table: StrPath, names: FootageNames, bad: BadInput) -> list[_Job]:
    jobs = {one.name: _Job(one) for one in footage}
    rows = list(read_questions(table, bad))
    if not rows:
        raise DriveLeoError(f"{table} holds no usable questions; add a row below its header.")
    for row in rows:
        with bad.guard(row.where):
            if not row.file and row.time is not None and len(footage) > 1:
                raise DriveLeoError("a time needs a file, since there are several recordings; fill it in.")
            for one in [names.find(row.file)] if row.file else footage:
                jobs.setdefault(one.name, _Job(one)).rows.append(row)
    return [job for job in jobs.values() if job.rows]


def _plan(job: _Job, cutting: Cutting, bad: BadInput) -> None:
    general: dict[str, Question] = {}
    timed: dict[float, dict[str, Question]] = {}
    for row in sorted(job.rows, key=lambda row: row.time is not None):
        with bad.guard(row.where):
            if row.time is None:
                add_question(general, row.question)
            else:
                job.footage.check_time(row.time)
                add_question(timed.setdefault(row.time, dict(general)), row.question)
    ends = cutting.regular_ends(job.footage.last) if general or not job.rows else []
    clips = dict.fromkeys(ends, tuple(general.values())) | {
        end: tuple(q.values()) for end, q in timed.items()
    }
    job.clips, job.timed = dict(sorted(clips.items())), set(timed)


class _Cutter:
    """Makes the frames and scenes of jobs, on several threads: PyAV and Pillow work outside the GIL."""

    def __init__(self, cutting: Cutting, folder: Path) -> None:
        self.cutting, self.folder, self.stop = cutting, folder, threading.Event()
        self.workers = cutting.workers or min(8, os.cpu_count() or 1)
        self.decoder = decord_frames.decord_frames_at if cutting.decoder == "decord" else video.iter_frames_at

    def path(self, job: _Job, moment: float) -> Path:
        return job.footage.frame_path(moment, self.folder, self.cutting.max_side)

    def check(self, job: _Job) -> None:
        try:
            if not job.footage.images:
                (decord_frames.refuse_misread if self.cutting.decoder == "decord" else video.probe)(
                    job.footage.path
                )
        except DriveLeoError as error:
            job.errors.append(error)

    def estimate(self, jobs: list[_Job]) -> str:
        """Makes the first few frames, and scales their cost up to the rest."""
        busy, side = [job for job in jobs if job.new], self.cutting.max_side
        for job in busy:
            trial, started = job.new[: max(10, 2 * self.cutting.frames)], time.perf_counter()
            try:
                list(job.footage.save(trial, self.folder, side, self.decoder))
                size = sum(self.path(job, moment).stat().st_size for moment in trial)
                work = sum(len(other.new) * other.footage.pixels(side) for other in busy)
            except (DriveLeoError, FileNotFoundError):
                continue  # It is reported when its turn comes.
            scale = work / (len(trial) * job.footage.pixels(side))
            seconds = (time.perf_counter() - started) * scale / min(self.workers, len(busy))
            if not self.cutting.skip_static:
                require_space(self.folder, size * (scale - 1), "Cutting these clips")
            wait = f"{seconds / 60:.0f} min" if seconds > 120 else f"{max(seconds, 1):.0f} s"
            frames = counted(sum(len(other.new) for other in busy), "frame")
            return f"{frames} to make, in about {wait} and {readable_size(size * scale)} of disk"
        return "no new frames, and no more disk needed"

    def cut(self, job: _Job, advance: Callable[[], object]) -> _Job:
        cutting, times = self.cutting, self.cutting.times(list(job.clips))
        made: dict[float, Frame] = {}
        try:
            with closing(job.footage.save(times, self.folder, cutting.max_side, self.decoder)) as frames:
                for moment, frame in zip(times, frames, strict=True):
                    if isinstance(frame, DriveLeoError):
                        job.errors.append(frame)
                    else:
                        made[moment] = frame
                    if moment in job.clips:
                        self._add_scene(job, moment, made)
                        advance()
                    if self.stop.is_set() or len(job.scenes) == cutting.limit:
                        break
        except DriveLeoError as error:
            job.errors.append(error)
        if cutting.skip_static:
            used = {frame.path for scene in job.scenes for frame in scene.frames}
            for path in {str(self.path(job, moment)) for moment in job.new} - used:
                Path(path).unlink(missing_ok=True)
        return job

    def _add_scene(self, job: _Job, end: float, made: dict[float, Frame]) -> None:
        times, footage = self.cutting.times([end]), job.footage
        frames = tuple(made[moment] for moment in times if moment in made)
        if len(frames) < len(times):
            return
        if self.cutting.skip_static and end not in job.timed and is_static(frames):
            job.static += 1
            return
        name = f"{footage.name}@{f'{end:.3f}'.rstrip('0').rstrip('.')}s"
        drive = footage.name if self.cutting.drive == "file" else str(PurePosixPath(footage.name).parent)
        recording = None if footage.images else Recording(str(footage.path), times[0], end)
        job.scenes.append(Scene(name, frames, job.clips[end], drive, recording))


def _run(jobs: list[_Job], cutter: _Cutter, pool: ThreadPoolExecutor, bad: BadInput) -> list[Scene]:
    cutting, planned, room = cutter.cutting, [], cutter.cutting.limit
    checks = pool.map(cutter.check, jobs)
    for job, _ in track(zip(jobs, checks, strict=True), "Opening recordings", "file", len(jobs)):
        if job.errors:
            bad(job.errors[0])
            continue
        _plan(job, cutting, bad)
        if room is not None and not cutting.skip_static:
            job.clips = dict(list(job.clips.items())[:room])
            room -= len(job.clips)
        job.new = [
            moment for moment in cutting.times(list(job.clips)) if not cutter.path(job, moment).exists()
        ]
        planned.append(job)
        if room == 0:
            break
    total = sum(len(job.clips) for job in planned)
    found = f"{counted(total, 'clip')} from {counted(len(planned), 'recording')}"
    notify(f"{'Up to ' * cutting.skip_static}{found}: {cutter.estimate(planned)}.")
    scenes: list[Scene] = []
    with progress_bar("Cutting", total, "clip") as bar:
        for job in pool.map(lambda job: cutter.cut(job, bar.update), planned):
            for error in job.errors:
                bad(error)
            scenes += job.scenes
            if cutting.limit and len(scenes) >= cutting.limit:
                break
    if cutting.skip_static:
        notify(f"Dropped {counted(sum(job.static for job in planned), 'clip')} as standstills.")
        if total and not scenes and not bad.skipped:
            raise DriveLeoError("Every clip is a standstill; leave out --skip-static to keep them.")
    return scenes[: cutting.limit]


def prepare_video(
    source: StrPath,
    out: StrPath,
    cutting: Cutting | None = None,
    *,
    questions: StrPath | None = None,
    root: StrPath | None = None,
    skip_bad: bool = False,
) -> Prepared:
    """Write `scenes.jsonl`, and the frames under `frames/`, from a video or a folder of videos or images."""
    source, folder, bad = existing(source), output_folder(out), BadInput(skip_bad)
    cutter = _Cutter(cutting or Cutting(), folder / "frames")
    if cutter.cutting.decoder == "decord":
        decord_frames.require_decord()
    footage = find_footage(source, cutter.folder, cutter.cutting.image_rate)
    jobs = [_Job(one) for one in footage]
    if questions is not None:
        base = os.path.realpath(source if source.is_dir() else source.parent)
        names = FootageNames(footage, Root(root or base), [base, os.path.realpath(Path(questions).parent)])
        jobs = _deal_rows(footage, questions, names, bad)
    pool = ThreadPoolExecutor(cutter.workers)
    try:
        scenes = _run(jobs, cutter, pool, bad)
    finally:
        cutter.stop.set()
        pool.shutdown(cancel_futures=True)
    return write_splits(out, {"scenes": scenes}, [source, questions or source], bad.skipped)
