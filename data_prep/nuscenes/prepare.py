"""nuScenes, read through its devkit, as scenes: one for each key frame."""

import importlib.util
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError, first_line
from drive_leo.progress import counted, notify, track
from drive_leo.scenes import Frame, Scene
from drive_leo.storage.files import StrPath, read_json

from ..common.paths import Root, existing
from ..common.results import BadInput, Prepared, output_folder, write_splits
from ..telemetry.plans import Driving
from ..telemetry.track import Track
from .poses import drive_tracks, time_of
from .questions import derived_questions, read_nuscenes_qa

CAMERAS = ("CAM_FRONT", "CAM_FRONT_LEFT", "CAM_FRONT_RIGHT", "CAM_BACK", "CAM_BACK_LEFT", "CAM_BACK_RIGHT")
TABLES = (
    *("attribute", "calibrated_sensor", "category", "ego_pose", "instance", "log", "map"),
    *("sample", "sample_annotation", "sample_data", "scene", "sensor", "visibility"),
)


def _table_folder(source: Path, version: str | None) -> Path:
    folders = (
        [source] if (source / "scene.json").exists() else [p.parent for p in source.glob("*/scene.json")]
    )
    names = sorted(folder.name for folder in folders)
    official = [name for name in names if name.startswith("v1.0-")] or names
    if version is None and len(official) == 1:
        version = official[0]
    if not names:
        raise DriveLeoError(
            f"{source} holds no nuScenes tables; give the folder with v1.0-* and samples/ in it."
        )
    if version not in names:
        raise DriveLeoError(f"{source} holds the versions {', '.join(names)}; choose one with --version.")
    folder = next(folder for folder in folders if folder.name == version)
    if missing := [f"{name}.json" for name in TABLES if not (folder / f"{name}.json").is_file()]:
        raise DriveLeoError(f"{folder} lacks {', '.join(missing)}; unpack nuScenes' metadata again.")
    return folder


def _load(folder: Path) -> tuple[Any, dict[str, str], dict[str, Track]]:
    """The devkit's tables, the official split of each scene by name, and its track by token."""
    if importlib.util.find_spec("nuscenes") is None:
        raise DriveLeoError("nuscenes-devkit is not installed; run `pip install 'drive-leo[nuscenes]'`.")
    notify(f"Loading the tables in {folder}.")
    from nuscenes import NuScenes
    from nuscenes.utils.splits import create_splits_scenes

    # The devkit insists on map images and lidar labels, which we never read: show it the tables alone.
    with tempfile.TemporaryDirectory() as stand_in:
        for name in TABLES:
            if name != "map":
                Path(stand_in, f"{name}.json").symlink_to((folder / f"{name}.json").resolve())
        try:
            maps = [entry | {"filename": "map.json"} for entry in read_json(folder / "map.json")]
            Path(stand_in, "map.json").write_text(json.dumps(maps))
            tables = NuScenes(version=".", dataroot=stand_in, verbose=False)
            tracks = drive_tracks(tables)
        except (KeyError, ValueError, TypeError, IndexError) as error:
            reason = f"{type(error).__name__}: {first_line(error)}"
            raise DriveLeoError(
                f"The tables in {folder} are damaged ({reason}); unpack them again."
            ) from None
    # Some of the mini set's training scenes are in the full set's val.
    names = ("mini_train", "mini_val") if folder.name.endswith("mini") else ("train", "val", "test")
    official = create_splits_scenes()
    return tables, {scene: name.removeprefix("mini_") for name in names for scene in official[name]}, tracks


def _moments(samples: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Key frames about a second apart, ending on the last of `samples`."""
    chosen = [samples[-1]]
    for sample in reversed(samples):
        if len(chosen) < count and chosen[-1]["timestamp"] - sample["timestamp"] > 850_000:
            chosen.append(sample)
    return chosen[::-1]


def _frames(
    tables: Any, moments: list[dict[str, Any]], cameras: Sequence[str], root: Root, base: str
) -> tuple[Frame, ...]:
    frames = []
    for sample in moments:
        time = round((sample["timestamp"] - moments[0]["timestamp"]) / 1e6, 2)
        for camera in cameras:
            if camera not in sample["data"]:
                raise DriveLeoError(
                    f"sample_data.json has no {camera} image for it; unpack the tables again."
                )
            name = tables.get("sample_data", sample["data"][camera])["filename"]
            frames.append(Frame(root.require([base], name), time, camera))
    return tuple(frames)


@typed_call
def prepare_nuscenes(
    source: StrPath,
    out: StrPath,
    *,
    version: str | None = None,
    cameras: str | None = None,
    frames: int | None = None,
    questions: Sequence[StrPath] = (),
    plan: bool = False,
    command: bool = False,
    root: StrPath | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
) -> Prepared:
    """Write a file for each official split, and `scenes.jsonl` for scenes that are in none.

    `cameras` is `front` or `all`; NuScenes-QA's `questions` look all around, so they default to `all`.
    `frames` counts moments at 1 Hz: five for the front camera and one for all six, unless given.
    `plan` derives questions on the next 3 s, and `command` puts the way that the car goes in the state.
    """
    output_folder(out)
    cameras = cameras or ("all" if questions else "front")
    if cameras not in ("front", "all"):
        raise DriveLeoError(f"--cameras is {cameras!r}; give front or all.")
    if frames is not None and frames < 1:
        raise DriveLeoError(f"--frames is {frames}; give 1 or more.")
    wanted, count = (CAMERAS, frames or 1) if cameras == "all" else (CAMERAS[:1], frames or 5)
    folder, bad = _table_folder(existing(source), version), BadInput(skip_bad)
    base = os.path.realpath(os.path.dirname(os.path.abspath(folder)))
    fence, given = Root(root or base), read_nuscenes_qa(questions, bad)
    tables, split_of, tracks = _load(folder)
    driving = Driving(plan, command)
    splits: dict[str, list[Scene]] = {}
    so_far: dict[str, list[dict[str, Any]]] = {}
    for sample in track(
        sorted(tables.sample, key=lambda one: one["timestamp"]), "Reading nuScenes", "sample"
    ):
        earlier = so_far.setdefault(sample["scene_token"], [])
        earlier.append(sample)
        asked = given.pop(sample["token"], [])
        if questions and not asked:
            continue
        with bad.guard(f"{folder}, sample {sample['token']}"):
            try:
                images = _frames(tables, _moments(earlier, count), wanted, fence, base)
                # The test set has no annotations, where every derived answer would be a false "no".
                if not questions and tables.sample_annotation:
                    asked = derived_questions(tables, sample, wanted)
                drive = tables.get("scene", sample["scene_token"])["name"]
            except KeyError as error:
                raise DriveLeoError(f"the tables lack {error}; unpack them again.") from None
            scene = Scene(sample["token"], images, tuple(asked), drive)
            scene = driving.add(
                scene, tracks.get(sample["scene_token"]), time_of(tables, sample), f"{scene.id}_"
            )
            splits.setdefault(split_of.get(drive, "scenes"), []).append(scene)
    driving.report()
    if given:
        unplaced = counted(sum(map(len, given.values())), "question")
        notify(f"Left out {unplaced} about samples that {folder.name} does not hold.")
    if not questions:
        derived = "The questions are derived by rule from the annotations, and are marked as derived."
        notify(
            derived
            if tables.sample_annotation
            else f"{folder.name} has no annotations to derive questions from."
        )
    return write_splits("prepare nuscenes", out, dict(sorted(splits.items())), [source], bad, overwrite)
