"""Cutting recordings into clips, with the questions of a user's table."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.progress import counted, notify, progress_bar, track
from drive_leo.scenes import Frame, Question, Recording, Scene
from drive_leo.storage.files import StrPath

from ..common.archives import readable_size, require_space
from ..common.paths import Root, existing, some_of
from ..common.question_table import AskedRow, read_questions
from ..common.questions import add_question
from ..common.results import BadInput, Prepared, output_folder, write_splits
from . import decord_frames
from .cameras import chosen_cameras
from .finding import FootageNames, find_footage
from .footage import Footage, is_static

MAX_CLIP_FRAMES = 1000
MAX_RATE = 100

_Done = TypeVar("_Done")


@dataclass(frozen=True)
class Cutting:
    """How clips are cut. `rate` and `image_rate` are in Hz; `every` defaults to clips that just touch.

    `cameras` is `all`, or names with commas between. With `from_start`, clips end from 0 s on, so the
    first ones have fewer frames.
    """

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
    cameras: str | None = None
    with_images: bool = False
    from_start: bool = False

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
        if self.cameras is not None:
            chosen_cameras(self.cameras)

    def regular_ends(self, last: float) -> list[float]:
        """A recording shorter than a clip gives one that ends on its last frame."""
        first = 0 if self.from_start else (self.frames - 1) / self.rate
        step = self.every or self.frames / self.rate
        count = math.floor((last + video.TIME_TOLERANCE - first) / step) + 1
        return [round(first + index * step, 3) for index in range(count)] or [round(last, 3)]

    def times(self, ends: Sequence[float]) -> list[float]:
        return sorted({moment for end in ends for moment in video.clip_times(end, self.frames, self.rate)})


@dataclass
class _Cutlist:
    """One recording and its questions: `general` for each regular clip, and `timed` by when a clip ends.

    Its clips are worked out again when they are needed, so that long footage waits in little memory.
    """

    footage: Footage
    rows: list[AskedRow] = field(default_factory=list)
    general: tuple[Question, ...] = ()
    timed: dict[float, tuple[Question, ...]] = field(default_factory=dict)
    limit: int | None = None

    def ends(self, cutting: Cutting) -> list[float]:
        last = min(one.last for one in self.footage.cameras)
        regular = cutting.regular_ends(last) if self.general or not self.rows else []
        return sorted({*regular, *self.timed})[: self.limit]


@dataclass
class _Cut:
    """A recording's scenes, each fault once, and how many clips were standstills."""

    scenes: list[Scene] = field(default_factory=list)
    errors: dict[str, DriveLeoError] = field(default_factory=dict)
    static: int = 0


def _deal_rows(footage: list[Footage], table: StrPath, names: FootageNames, bad: BadInput) -> list[_Cutlist]:
    cutlists = {one.name: _Cutlist(one) for one in footage}
    rows = list(read_questions(table, bad))
    if not rows:
        raise DriveLeoError(f"{table} holds no usable questions; add a row below its header.")
    for row in rows:
        with bad.guard(row.where):
            if not row.file and row.time is not None and len(footage) > 1:
                raise DriveLeoError("a time needs a file, since there are several recordings; fill it in.")
            for one in [names.find(row.file)] if row.file else footage:
                cutlists.setdefault(one.name, _Cutlist(one)).rows.append(row)
    return [cutlist for cutlist in cutlists.values() if cutlist.rows]


def _gather_questions(cutlist: _Cutlist, bad: BadInput) -> None:
    general: dict[str, Question] = {}
    timed: dict[float, dict[str, Question]] = {}
    for row in sorted(cutlist.rows, key=lambda row: row.time is not None):
        with bad.guard(row.where):
            if row.time is None:
                add_question(general, row.question)
            else:
                for one in cutlist.footage.cameras:
                    one.check_time(row.time)
                add_question(timed.setdefault(row.time, dict(general)), row.question)
    cutlist.general, cutlist.timed = (
        tuple(general.values()),
        {end: tuple(q.values()) for end, q in timed.items()},
    )


class _Cutter:
    """Makes the frames and scenes of cutlists, on several threads: PyAV and Pillow work outside the GIL."""

    def __init__(self, cutting: Cutting, folder: Path) -> None:
        self.cutting, self.folder, self.stop = cutting, folder, threading.Event()
        self.workers = cutting.workers or min(8, os.cpu_count() or 1)
        self.decoder = (
            decord_frames.decord_frames_at if cutting.decoder == "decord" else video.frames_or_damage
        )
        self.tried: set[str] = set()

    def path(self, footage: Footage, moment: float) -> Path:
        return footage.frame_path(moment, self.folder, self.cutting.max_side)

    def new(self, cutlist: _Cutlist, footage: Footage) -> list[float]:
        """The times of one camera's frames that are not made yet."""
        times = self.cutting.times(cutlist.ends(self.cutting))
        return [moment for moment in times if not self.path(footage, moment).exists()]

    def fault(self, cutlist: _Cutlist) -> DriveLeoError | None:
        try:
            for one in cutlist.footage.cameras:
                if not one.images and one.info and self.cutting.decoder == "decord":
                    decord_frames.refuse_misread(one.path)
        except DriveLeoError as error:
            return error
        return None

    def estimate(self, cutlists: list[_Cutlist]) -> str:
        """Makes the first few frames, and scales their cost up to the rest."""
        side, cameras = (
            self.cutting.max_side,
            [(cutlist, one) for cutlist in cutlists for one in cutlist.footage.cameras],
        )
        busy = [(cutlist, one, count) for cutlist, one in cameras if (count := len(self.new(cutlist, one)))]
        for cutlist, footage, _ in busy:
            trial, started = (
                self.new(cutlist, footage)[: max(10, 2 * self.cutting.frames)],
                time.perf_counter(),
            )
            self.tried |= {str(self.path(footage, moment)) for moment in trial}
            try:
                list(footage.save(trial, self.folder, side, self.decoder))
                size = sum(self.path(footage, moment).stat().st_size for moment in trial)
                work = sum(count * other.pixels(side) for _, other, count in busy)
            except (DriveLeoError, FileNotFoundError):
                continue  # It is reported when its turn comes.
            scale = work / (len(trial) * footage.pixels(side))
            seconds = (time.perf_counter() - started) * scale / min(self.workers, len(cutlists))
            if not self.cutting.skip_static:
                require_space(self.folder, size * (scale - 1), "Cutting these clips")
            wait = f"{seconds / 60:.0f} min" if seconds > 120 else f"{max(seconds, 1):.0f} s"
            frames = counted(sum(count for *_, count in busy), "frame")
            return f"{frames} to make, in about {wait} and {readable_size(size * scale)} of disk"
        return "frames still to make" if busy else "no new frames, and no more disk needed"

    def cut(self, cutlist: _Cutlist, advance: Callable[[], object]) -> _Cut:
        cutting, cameras, cut = self.cutting, cutlist.footage.cameras, _Cut()
        ends = set(cutlist.ends(cutting))
        times, made = cutting.times(list(ends)), dict[float, list[Frame]]()
        spare = self._spare_frames(cutlist, times) if cutting.skip_static else set()
        with ExitStack() as stack:
            saving = (one.save(times, self.folder, cutting.max_side, self.decoder) for one in cameras)
            try:
                for moment, *seen in zip(
                    times, *(stack.enter_context(closing(s)) for s in saving), strict=True
                ):
                    made[moment] = [frame for frame in seen if isinstance(frame, Frame)]
                    cut.errors |= {str(error): error for error in seen if isinstance(error, DriveLeoError)}
                    if moment in ends:
                        self._add_scene(cutlist, moment, made, cut)
                        advance()
                    if self.stop.is_set() or len(cut.scenes) == cutting.limit:
                        break
            except DriveLeoError as error:
                cut.errors[str(error)] = error
        for path in spare - {frame.path for scene in cut.scenes for frame in scene.frames}:
            Path(path).unlink(missing_ok=True)
        return cut

    def _spare_frames(self, cutlist: _Cutlist, times: Sequence[float]) -> set[str]:
        """The frames that this run makes, which it may delete again."""
        paths = (str(self.path(one, moment)) for one in cutlist.footage.cameras for moment in times)
        return {path for path in paths if path in self.tried or not os.path.exists(path)}

    def _add_scene(self, cutlist: _Cutlist, end: float, made: dict[float, list[Frame]], cut: _Cut) -> None:
        times, footage = self.cutting.times([end]), cutlist.footage
        frames, cameras = tuple(frame for moment in times for frame in made[moment]), len(footage.cameras)
        if len(frames) < len(times) * cameras:
            return
        if self.cutting.skip_static and end not in cutlist.timed and is_static(frames[::cameras]):
            cut.static += 1
            return
        name = f"{footage.name}@{f'{end:.3f}'.rstrip('0').rstrip('.')}s"
        drive = footage.name if self.cutting.drive == "file" else str(PurePosixPath(footage.name).parent)
        # Whoever plays a recording sees its first stream.
        recording = None if footage.images or footage.stream else Recording(str(footage.path), times[0], end)
        cut.scenes.append(Scene(name, frames, cutlist.timed.get(end, cutlist.general), drive, recording))


def _say_what_is_unused(footage: Sequence[Footage], cutting: Cutting) -> None:
    if several := [
        one.name for one in footage if not (cutting.cameras or one.images) and one.info.streams > 1
    ]:
        notify(
            f"Only the first video stream is cut from {some_of(several)}; "
            "`--cameras stream2` takes the second, and `--cameras all` every one."
        )
    lengths = {one.name: [each.last for each in one.cameras] for one in footage}
    if uneven := [name for name, lasts in lengths.items() if max(lasts) - min(lasts) > 1]:
        notify(f"One camera stops before another, and so do the clips, in {some_of(uneven)}.")


def _planned(
    cutlists: list[_Cutlist], cutter: _Cutter, pool: ThreadPoolExecutor, bad: BadInput
) -> list[_Cutlist]:
    cutting, planned = cutter.cutting, []
    room = None if cutting.skip_static else cutting.limit
    faults = _ahead(pool, cutter.fault, cutlists, cutter.workers)
    for cutlist, fault in track(
        zip(cutlists, faults, strict=True), "Opening recordings", "file", len(cutlists)
    ):
        if fault:
            bad(fault)
            continue
        _gather_questions(cutlist, bad)
        planned.append(cutlist)
        if room is not None:
            cutlist.limit = room
            if not (room := room - len(cutlist.ends(cutting))):
                break
    _say_what_is_unused([cutlist.footage for cutlist in planned], cutting)
    return planned


def _ahead(
    pool: ThreadPoolExecutor, work: Callable[[_Cutlist], _Done], cutlists: list[_Cutlist], most: int
) -> Iterator[_Done]:
    """`pool.map`, but never more than `most` results ahead of their reader."""
    running: deque[Future[_Done]] = deque()
    for cutlist in cutlists:
        running.append(pool.submit(work, cutlist))
        if len(running) > most:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()


def _scenes(
    cutlists: list[_Cutlist], cutter: _Cutter, pool: ThreadPoolExecutor, bad: BadInput
) -> Iterator[Scene]:
    cutting = cutter.cutting
    total, given, static = sum(len(cutlist.ends(cutting)) for cutlist in cutlists), 0, 0
    found = f"{counted(total, 'clip')} from {counted(len(cutlists), 'recording')}"
    notify(f"{'Up to ' * cutting.skip_static}{found}: {cutter.estimate(cutlists)}.")
    with progress_bar("Cutting", total, "clip") as bar:
        for cut in _ahead(pool, lambda cutlist: cutter.cut(cutlist, bar.update), cutlists, cutter.workers):
            for error in cut.errors.values():
                bad(error)
            yield from cut.scenes[: cutting.limit and cutting.limit - given]
            given, static = given + len(cut.scenes), static + cut.static
            if cutting.limit and given >= cutting.limit:
                break
    if cutting.skip_static:
        notify(f"Dropped {counted(static, 'clip')} as standstills.")
        if total and not given and not bad.skipped:
            raise DriveLeoError("Every clip is a standstill; leave out --skip-static to keep them.")


def iter_clips(
    source: StrPath,
    out: StrPath,
    cutting: Cutting,
    bad: BadInput,
    *,
    questions: StrPath | None = None,
    root: StrPath | None = None,
) -> Generator[Scene, None, None]:
    """The clips, by recording and then by time, with their frames under `out/frames`.

    Only the clips of the few recordings being cut are held in memory. Nothing under `out` is footage.
    """
    source, folder = existing(source), output_folder(out)
    cutter = _Cutter(cutting, folder / "frames")
    if cutting.decoder == "decord":
        decord_frames.require_decord()
    footage = find_footage(
        source, folder, cutting.image_rate, cameras=cutting.cameras, with_images=cutting.with_images
    )
    cutlists = [_Cutlist(one) for one in footage]
    if questions is not None:
        base = os.path.realpath(source if source.is_dir() else source.parent)
        names = FootageNames(footage, Root(root or base), [base, os.path.realpath(Path(questions).parent)])
        cutlists = _deal_rows(footage, questions, names, bad)
    pool = ThreadPoolExecutor(cutter.workers)
    try:
        yield from _scenes(_planned(cutlists, cutter, pool, bad), cutter, pool, bad)
    finally:
        cutter.stop.set()
        pool.shutdown(cancel_futures=True)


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
    bad = BadInput(skip_bad)
    scenes = list(iter_clips(source, out, cutting or Cutting(), bad, questions=questions, root=root))
    return write_splits(out, {"scenes": scenes}, [source, questions or source], bad.skipped)
