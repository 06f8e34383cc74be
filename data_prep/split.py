"""Dividing scenes into train, val and test, so that neighbouring clips stay on one side."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.progress import counted, notify
from drive_leo.scenes import Scene, iter_scenes, read_scenes
from drive_leo.storage.files import StrPath
from drive_leo.storage.outputs import claim

from .common.camera_names import place_files
from .common.overlap import frame_identities
from .common.results import Prepared, output_folder, stage_splits
from .telemetry.plans import PLAN
from .telemetry.track import PLAN_SECONDS

GAP_SECONDS = 2.0


def _pictures(scenes: Sequence[Scene]) -> list[set[str]]:
    """Each scene's frames. Where a drive is unknown, copies of a picture go by one name."""
    identities = frame_identities(scenes) if any(scene.drive is None for scene in scenes) else {}
    return [{identities.get(frame.path, frame.path) for frame in scene.frames} for scene in scenes]


def _source(scene: Scene) -> str:
    """The recording that it was cut from, if any. A folder of images ends in a slash."""
    folder = scene.id.rpartition("@")[0]
    return scene.recording.path if scene.recording else folder and f"{folder}/"


def _side_by_side(scenes: Sequence[Scene]) -> dict[str, tuple[str, float]]:
    """For each recording, what it shares with the other cameras' in its car, and how much later it began."""
    sources = sorted({_source(scene) for scene in scenes} - {""})
    placed = dict(zip(sources, place_files(sources), strict=True))
    starts: dict[str, float] = {}
    for one in placed.values():
        starts[one.stretch] = min(starts.get(one.stretch, math.inf), one.start or 0)
    return {source: (one.stretch, (one.start or 0) - starts[one.stretch]) for source, one in placed.items()}


def linked_groups(scenes: Sequence[Scene]) -> list[list[int]]:
    """The places of the scenes that are linked, directly or not, by a drive, a recording or a frame."""
    leaders = list(range(len(scenes)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    stretches = _side_by_side(scenes)
    first_with: dict[tuple[str, str], int] = {}
    for index, (scene, pictures) in enumerate(zip(scenes, _pictures(scenes), strict=True)):
        links = [("frame", picture) for picture in pictures]
        links += [("drive", scene.drive)] if scene.drive is not None else []
        links += [("recording", stretches[scene.recording.path][0])] if scene.recording else []
        for link in links:
            leaders[leader(index)] = leader(first_with.setdefault(link, index))
    groups: dict[int, list[int]] = {}
    for index in range(len(scenes)):
        groups.setdefault(leader(index), []).append(index)
    return list(groups.values())


def _take(groups: list[list[int]], target: float, spare: int) -> list[int]:
    """Remove groups that come to about `target` scenes: one at least, and leaving `spare` groups."""
    taken: list[int] = []
    left: list[list[int]] = []
    for index, group in enumerate(groups):
        if len(taken) + len(group) / 2 < target and len(left) + len(groups) - index > spare:
            taken += group
        else:
            left.append(group)
    if not taken:
        taken = min(left, key=len)
        left.remove(taken)
    groups[:] = left
    return taken


def _by_drive(
    scenes: Sequence[Scene], shares: dict[str, float], seed: int, where: StrPath
) -> dict[str, list[int]]:
    if unknown := sum(scene.drive is None for scene in scenes):
        notify(
            f"The drive of {unknown:,} of {len(scenes):,} scenes is unknown, so clips that share a frame are "
            "kept together. Neighbours that share none may still fall on both sides."
        )
    groups = linked_groups(scenes)
    if len(groups) <= len(shares):
        raise DriveLeoError(
            f"{where} has too few separate drives ({len(groups)}) for {len(shares) + 1} splits; "
            "add footage of other drives, or give --by time."
        )
    random.Random(seed).shuffle(groups)
    chosen = {
        name: _take(groups, share * len(scenes), len(shares) - index)
        for index, (name, share) in enumerate(shares.items())
    }
    return {"train": [index for group in groups for index in group], **chosen}


def _spans(scenes: Sequence[Scene]) -> dict[int, tuple[int, float, float]]:
    """The clock, start and end of each scene whose times run on from those of its neighbours."""
    clocks: dict[object, dict[int, tuple[float, float]]] = {}
    stretches = _side_by_side(scenes)
    for index, scene in enumerate(scenes):
        stretch, lag = stretches.get(_source(scene), ("", 0.0))
        if (times := [frame.time + lag for frame in scene.frames]) and (stretch or scene.drive is not None):
            # A plan's answer tells of the seconds after the last frame.
            ahead = PLAN_SECONDS * any(question.category == PLAN for question in scene.questions)
            clocks.setdefault((scene.drive, stretch), {})[index] = min(times), max(times) + ahead
    return {
        index: (clock, *span)
        for clock, spans in enumerate(clocks.values())
        # Some data sets time every clip from its own start, or to its own end.
        if len(spans) == len({_source(scenes[index]) for index in spans})
        or all(len(set(ends)) > 1 for ends in zip(*spans.values(), strict=True))
        for index, span in spans.items()
    }


def _by_time(
    scenes: Sequence[Scene], shares: dict[str, float], gap: float, where: StrPath
) -> dict[str, list[int]]:
    """Each split is taken from the end of what is left of every drive, and scenes that touch it go."""
    spans, pictures = _spans(scenes), _pictures(scenes)
    if untimed := len(scenes) - len(spans):
        notify(
            f"{untimed:,} of {len(scenes):,} scenes have no time in a recording, so the file's order is "
            "taken for it. They share no frame across splits, but --gap can't keep them apart."
        )
    drives: dict[str | None, list[int]] = {}
    for index in sorted(range(len(scenes)), key=lambda index: spans.get(index, (math.inf,))):
        drives.setdefault(scenes[index].drive, []).append(index)
    sizes, chosen = [len(drive) for drive in drives.values()], dict[str, list[int]]()
    left = list(drives.values())
    for name, share in reversed(shares.items()):
        taken, owed = list[int](), 0.0
        for drive, size in zip(left, sizes, strict=True):
            owed += max(share, 1 / len(scenes)) * size
            while drive and len(taken) < round(owed):
                taken.append(drive.pop())
        seen = {picture for index in taken for picture in pictures[index]}
        starts: dict[int, float] = {}
        for clock, start, _ in (spans[index] for index in taken if index in spans):
            starts[clock] = min(start, starts.get(clock, start))
        pauses = {index: starts.get(clock, math.inf) - end for index, (clock, _, end) in spans.items()}
        near = {index for index, pause in pauses.items() if pause <= 0 or round(pause, 3) < gap}
        left = [
            [index for index in drive if index not in near and seen.isdisjoint(pictures[index])]
            for drive in left
        ]
        chosen = {name: taken, **chosen}
    chosen = {"train": [index for drive in left for index in drive], **chosen}
    if empty := [name for name, indices in chosen.items() if not indices]:
        raise DriveLeoError(
            f"{where} is too short to leave any scene for {empty[0]}; lower the shares or --gap."
        )
    if between := len(scenes) - sum(map(len, chosen.values())):
        notify(f"Left out {counted(between, 'scene')} in the gaps between splits.")
    return chosen


def _overlaps(path: Path, scenes: Sequence[Scene]) -> bool:
    """Whether a file beside the new splits holds some of their scenes, as an earlier split's would."""
    held = {(scene.id, scene.frames) for scene in scenes}
    try:
        return any((scene.id, scene.frames) in held for scene in iter_scenes(path))
    except DriveLeoError:
        return False


@typed_call
def split_scenes(
    scenes: StrPath,
    out: StrPath,
    *,
    val: float = 0.1,
    test: float = 0.0,
    seed: int = 0,
    by: str | None = None,
    gap: float | None = None,
    overwrite: bool = False,
) -> Prepared:
    """Write `train.jsonl`, and `val.jsonl` and `test.jsonl` with about these shares of the scenes.

    `by` is `drive`, or `time`, which leaves `gap` seconds between splits. A `gap` alone means by time.
    """
    if not (val >= 0 and test >= 0 and 0 < val + test < 1):
        raise DriveLeoError(
            f"--val {val:g} and --test {test:g} must be shares that add up to between 0 and 1."
        )
    if by not in (None, "drive", "time"):
        raise DriveLeoError(f"--by is {by!r}; give drive or time.")
    if gap is not None and (by == "drive" or not gap >= 0):
        raise DriveLeoError(f"--gap is {gap:g}; give 0 or more seconds, and only with --by time.")
    output_folder(out)
    everything = read_scenes(scenes)
    shares = {name: share for name, share in (("val", val), ("test", test)) if share}
    if by == "time" or gap is not None:
        chosen = _by_time(everything, shares, GAP_SECONDS if gap is None else gap, scenes)
    else:
        chosen = _by_drive(everything, shares, seed, scenes)
    splits = {name: [everything[index] for index in sorted(indices)] for name, indices in chosen.items()}
    unwritten = (Path(out, f"{name}.jsonl") for name in ("val", "test") if name not in splits)
    stale = [path.name for path in unwritten if _overlaps(path, everything) and not path.samefile(scenes)]
    names = [*(f"{name}.jsonl" for name in splits), *stale, "*.jsonl"]
    with claim(out, "split", names=names, inputs=[scenes], overwrite=overwrite) as outputs:
        return Prepared(stage_splits(outputs, splits))
