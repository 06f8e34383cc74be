"""Dividing scenes into train, val and test, so that neighbouring clips stay on one side."""

import random
from collections.abc import Sequence

from drive_leo.errors import DriveLeoError
from drive_leo.files import StrPath
from drive_leo.progress import notify
from drive_leo.scenes import Scene, read_scenes

from .overlap import frame_identities
from .results import Prepared, output_folder, write_splits


def _groups(scenes: Sequence[Scene]) -> list[list[int]]:
    """The scenes that are linked, directly or not, by a drive, a recording or a frame."""
    unknown = sum(scene.drive is None for scene in scenes)
    if unknown:
        notify(
            f"The drive of {unknown:,} of {len(scenes):,} scenes is unknown, so clips that share a frame are "
            "kept together. Neighbours that share none may still fall on both sides."
        )
    identities = frame_identities(scenes) if unknown else {}
    leaders = list(range(len(scenes)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    first_with: dict[tuple[str, str], int] = {}
    for index, scene in enumerate(scenes):
        links = [("frame", identities.get(frame.path, frame.path)) for frame in scene.frames]
        links += [("drive", scene.drive)] if scene.drive is not None else []
        links += [("recording", scene.recording.path)] if scene.recording else []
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


def split_scenes(
    scenes: StrPath, out: StrPath, *, val: float = 0.1, test: float = 0.0, seed: int = 0
) -> Prepared:
    """Write `train.jsonl`, and `val.jsonl` and `test.jsonl` with about these shares of the scenes."""
    if not (val >= 0 and test >= 0 and 0 < val + test < 1):
        raise DriveLeoError(
            f"--val {val:g} and --test {test:g} must be shares that add up to between 0 and 1."
        )
    output_folder(out)
    everything = read_scenes(scenes)
    shares = {name: share for name, share in (("val", val), ("test", test)) if share}
    groups = _groups(everything)
    if len(groups) <= len(shares):
        raise DriveLeoError(
            f"{scenes} has too few separate drives ({len(groups)}) for {len(shares) + 1} splits; "
            "add footage of other drives."
        )
    random.Random(seed).shuffle(groups)
    chosen = {
        name: _take(groups, share * len(everything), len(shares) - index)
        for index, (name, share) in enumerate(shares.items())
    }
    chosen = {"train": [index for group in groups for index in group], **chosen}
    splits = {name: [everything[index] for index in sorted(indices)] for name, indices in chosen.items()}
    return write_splits(out, splits, [scenes], skipped=None)
