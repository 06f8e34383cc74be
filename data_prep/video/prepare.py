"""Cutting recordings into clips, with the questions of a user's table."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.media.images import read_image
from drive_leo.progress import counted, notify, progress_bar, track
from drive_leo.scenes import Frame, Question, Recording, Scene
from drive_leo.storage.files import StrPath

from ..common.archives import readable_size, require_space
from ..common.paths import Root, existing, some_of
from ..common.question_table import AskedRow, read_questions
from ..common.questions import add_question
from ..common.results import BadInput, Prepared, output_folder, write_splits
from ..telemetry.plans import Driving
from ..telemetry.track import PLAN_SECONDS
from . import decord_frames
from .cutting import Cutting
from .finding import FootageNames, find_footage
from .footage import Footage, is_static
from .syncing import Synced, Telemetry, sync

_Done = TypeVar("_Done")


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
    synced: Synced | None = None
    plan: bool = False

    def ends(self, cutting: Cutting) -> list[float]:
        """Where questions are given or derived, only the clips that get one."""
        regular = cutting.ends(self.footage) if self.general or self.plan or not self.rows else []
        if self.plan and not self.general:
            regular = [end for end in regular if self.synced and self.synced.has_plan(end)]
        return sorted({*regular, *self.timed})[: self.limit]

    def clips(self, cutting: Cutting) -> dict[float, list[tuple[float, list[float]]]]:
        """By its last frame's time, each clip's end and the times of its frames."""
        clips: dict[float, list[tuple[float, list[float]]]] = {}
        for end in self.ends(cutting):
            times = cutting.clip(self.footage, end)
            clips.setdefault(times[-1], []).append((end, times))
        return clips

    def times(self, cutting: Cutting) -> list[float]:
        return sorted({time for end in self.ends(cutting) for time in cutting.clip(self.footage, end)})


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
    return list(cutlists.values())


def _gather_questions(cutlist: _Cutlist, bad: BadInput) -> None:
    general: dict[str, Question] = {}
    timed: dict[float, dict[str, Question]] = {}
    for row in sorted(cutlist.rows, key=lambda row: row.time is not None):
        with bad.guard(row.where):
            if row.time is None:
                add_question(general, row.question)
            else:
                cutlist.footage.check_time(row.time)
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
        times = cutlist.times(self.cutting)
        return [moment for moment in times if not self.path(footage, moment).exists()]

    def fault(self, cutlist: _Cutlist) -> DriveLeoError | None:
        try:
            for one in cutlist.footage.cameras:
                if not one.images and one.info and self.cutting.decoder == "decord":
                    decord_frames.refuse_misread(one.path)
                if not one.images:
                    one.frame_folder(self.folder, self.cutting.max_side)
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
        clips, times, made = cutlist.clips(cutting), cutlist.times(cutting), dict[float, list[Frame]]()
        spare = self._spare_frames(cutlist, times) if cutting.skip_static else set()
        with ExitStack() as stack:
            saving = (one.save(times, self.folder, cutting.max_side, self.decoder) for one in cameras)
            try:
                for moment, *seen in zip(
                    times, *(stack.enter_context(closing(s)) for s in saving), strict=True
                ):
                    made[moment] = [frame for frame in seen if isinstance(frame, Frame)]
                    cut.errors |= {str(error): error for error in seen if isinstance(error, DriveLeoError)}
                    for end, shown in clips.get(moment, ()):
                        self._add_scene(cutlist, end, [made[time] for time in shown], cut)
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

    def _add_scene(self, cutlist: _Cutlist, end: float, moments: list[list[Frame]], cut: _Cut) -> None:
        footage = cutlist.footage
        if any(len(moment) < len(footage.cameras) for moment in moments):
            return
        may_drop = self.cutting.skip_static and end not in cutlist.timed
        if may_drop and is_static([read_image(moment[0].path) for moment in moments]):
            cut.static += 1
            return
        name = f"{footage.name}@{f'{end:.3f}'.rstrip('0').rstrip('.')}s"
        frames = tuple(frame for moment in moments for frame in moment)
        # Whoever plays a recording sees its first stream.
        filmed = not (footage.images or footage.stream)
        recording = Recording(str(footage.path), frames[0].time, end) if filmed else None
        questions = cutlist.timed.get(end, cutlist.general)
        cut.scenes.append(Scene(name, frames, questions, self.cutting.drive_of(footage), recording))


def _say_what_is_unused(footage: Sequence[Footage], cutting: Cutting) -> None:
    if several := [
        one.name for one in footage if not (cutting.cameras or one.images) and one.info.streams > 1
    ]:
        notify(
            f"Only the first video stream is cut from {some_of(several)}; "
            "`--cameras stream2` takes the second, and `--cameras all` every one."
        )
    lengths = {one.name: [each.last + each.offset for each in one.cameras] for one in footage}
    if uneven := [name for name, lasts in lengths.items() if max(lasts) - min(lasts) > 1]:
        notify(f"One camera stops before another, and so do the clips, in {some_of(uneven)}.")
    for one in footage:
        if gaps := [f"{a[1]:g} to {b[0]:g} s" for a, b in pairwise(one.stretches)]:
            notify(f"{one.name} has no images from {some_of(gaps)}; no clip reaches across a gap.")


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


def _say_unplanned(cutlists: Sequence[_Cutlist], cutting: Cutting) -> None:
    ends = [(set(cutting.ends(one.footage)), set(one.ends(cutting))) for one in cutlists]
    why = f"the positions end or have a gap within {PLAN_SECONDS:g} s of the last frame"
    if ends and not any(kept for _, kept in ends):
        raise DriveLeoError(f"No clip has a plan, since {why}; give a longer log, or fewer --frames.")
    if count := sum(len(regular - kept) for regular, kept in ends):
        notify(f"Left out {counted(count, 'clip')} with no plan, since {why}.")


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
) -> Iterator[tuple[_Cutlist, Scene]]:
    cutting = cutter.cutting
    total, given, static = sum(len(cutlist.ends(cutting)) for cutlist in cutlists), 0, 0
    found = f"{counted(total, 'clip')} from {counted(len(cutlists), 'recording')}"
    notify(f"{'Up to ' * cutting.skip_static}{found}: {cutter.estimate(cutlists)}.")
    with progress_bar("Cutting", total, "clip") as bar:
        cuts = _ahead(pool, lambda cutlist: cutter.cut(cutlist, bar.update), cutlists, cutter.workers)
        for cutlist, cut in zip(cutlists, cuts, strict=True):
            for error in cut.errors.values():
                bad(error)
            yield from ((cutlist, scene) for scene in cut.scenes[: cutting.limit and cutting.limit - given])
            given, static = given + len(cut.scenes), static + cut.static
            if cutting.limit and given >= cutting.limit:
                break
    if cutting.skip_static:
        notify(f"Dropped {counted(static, 'clip')} as standstills.")
        if total and not given and not bad.skipped:
            raise DriveLeoError("Every clip is a standstill; leave out --skip-static to keep them.")


@typed_call
def iter_clips(
    source: StrPath,
    out: StrPath,
    cutting: Cutting,
    bad: BadInput,
    *,
    questions: StrPath | None = None,
    root: StrPath | None = None,
    telemetry: Telemetry | None = None,
) -> Generator[Scene, None, None]:
    """The clips, by recording and then by time, with their frames under `out/frames`.

    Only the clips of the few recordings being cut are held in memory. Nothing under `out` is footage.
    """
    source, folder = existing(source), output_folder(out)
    cutter = _Cutter(cutting, folder / "frames")
    if cutting.decoder == "decord":
        decord_frames.require_decord()
    tables = [Path(path) for path in (questions, telemetry and telemetry.path) if path]
    footage = find_footage(
        source,
        folder,
        cutting.image_rate,
        cameras=cutting.cameras,
        with_images=cutting.with_images,
        tables=tables,
    )
    base = os.path.realpath(source if source.is_dir() else source.parent)
    bases = [base, *(os.path.realpath(table.parent) for table in tables)]
    names = FootageNames(footage, Root(root or base), bases)
    driving = Driving(telemetry.plan, telemetry.command) if telemetry else Driving()
    cutlists = [_Cutlist(one) for one in footage]
    if questions is not None:
        cutlists = [one for one in _deal_rows(footage, questions, names, bad) if one.rows or driving.plan]
    if telemetry:
        synced = sync(telemetry, [one.footage for one in cutlists], names, bad)
        for cutlist in cutlists:
            cutlist.synced, cutlist.plan = synced.get(cutlist.footage.name), driving.plan
    pool = ThreadPoolExecutor(cutter.workers)
    try:
        planned = _planned(cutlists, cutter, pool, bad)
        if driving.plan and not cutting.limit:
            _say_unplanned(planned, cutting)
        for cutlist, scene in _scenes(planned, cutter, pool, bad):
            log, shift = cutlist.synced or (None, 0.0)
            yield driving.add(scene, log, scene.frames[-1].time + shift) if telemetry else scene
        driving.report()
    finally:
        cutter.stop.set()
        pool.shutdown(cancel_futures=True)


@typed_call
def prepare_video(
    source: StrPath,
    out: StrPath,
    cutting: Cutting | None = None,
    *,
    questions: StrPath | None = None,
    telemetry: Telemetry | StrPath | None = None,
    root: StrPath | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """Write `scenes.jsonl`, and the frames under `frames/`, from a video or a folder of videos or images."""
    bad, log = (
        BadInput(skip_bad),
        Telemetry(telemetry) if isinstance(telemetry, str | os.PathLike) else telemetry,
    )
    clips = iter_clips(source, out, cutting or Cutting(), bad, questions=questions, root=root, telemetry=log)
    with closing(clips):
        return write_splits("prepare video", out, {"scenes": clips}, [source], bad, overwrite)
