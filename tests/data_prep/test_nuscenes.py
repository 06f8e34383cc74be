import json
import shutil
from math import cos, sin

import pytest

from drive_leo.data_prep.nuscenes import prepare_nuscenes
from drive_leo.data_prep.nuscenes.prepare import CAMERAS
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import read_scenes
from tests.data_prep.makers import (
    SHARED,
    image_record,
    needs_shared,
    numbers,
    run,
    write_image,
    write_json,
    write_nuscenes,
)

pytest.importorskip("nuscenes", reason="the nuscenes extra is not installed")


@pytest.fixture
def root(tmp_path):
    return write_nuscenes(tmp_path / "nuscenes")


def derived(scene):
    assert {question.source for question in scene.questions} == {"derived"}
    return {q.id.partition("_")[2]: q.answers[0] for q in scene.questions if q.answers[0] not in ("no", "0")}


def test_the_front_camera_in_the_official_splits(root, tmp_path):
    assert "derived by rule" in run("prepare", "nuscenes", root, "--out", tmp_path).stderr
    train, val = read_scenes(tmp_path / "train.jsonl"), read_scenes(tmp_path / "val.jsonl")
    assert [scene.drive for scene in train + val] == ["scene-0061"] * 10 + ["scene-0103"] * 10
    assert [numbers(scene) for scene in (val[0], val[3], val[9])] == [
        [100],
        [101, 103],
        [101, 103, 105, 107, 109],
    ]
    assert derived(train[0]) == {}
    assert derived(train[9]) == {
        "any-pedestrian": "yes",
        "count-pedestrian": "1",
        "any-car": "yes",
        "count-car": "2",
    }


def test_all_cameras_see_behind_and_count_each_thing_once(root, tmp_path):
    scene = read_scenes(prepare_nuscenes(root, tmp_path, cameras="all", frames=2)["train"])[9]
    assert [(round(frame.time), frame.camera) for frame in scene.frames] == [
        (t, c) for t in (0, 1) for c in CAMERAS
    ]
    assert len({frame.time for frame in scene.frames}) == 2
    assert (derived(scene)["count-car"], derived(scene)["nearest-car-moving"]) == ("3", "yes")


def test_the_poses_give_the_state_and_the_plan(root, tmp_path):
    """The car faces north-west, and slides along at 5 m/s forward and 1 m/s to its left."""
    records, poses, yaw = json.loads((root / "v1.0-mini/sample_data.json").read_text()), [], 2.3
    for record in records:
        time = int(record["sample_token"]) / 2 + 1.5e9
        record |= {"ego_pose_token": record["token"], "timestamp": round(time * 1e6)}
        forward, left = 5 * (time % 50), time % 50
        place = [forward * cos(yaw) - left * sin(yaw), forward * sin(yaw) + left * cos(yaw), 0]
        poses.append(
            {"token": record["token"], "translation": place, "rotation": [cos(yaw / 2), 0, 0, sin(yaw / 2)]}
        )
    (
        write_json(root / "v1.0-mini/sample_data.json", records),
        write_json(root / "v1.0-mini/ego_pose.json", poses),
    )
    said = run("prepare", "nuscenes", root, "--out", tmp_path, "--plan", "--command").stderr
    assert "No plan or command for 12 scenes" in said
    scenes = read_scenes(tmp_path / "val.jsonl")
    assert scenes[3].state == {
        "speed_mps": 5.1,
        "acceleration_mps2": 0,
        "yaw_rate_dps": 0,
        "command": "turn left",
    }
    assert "command" not in scenes[4].state and "plan" not in derived(scenes[4])
    assert json.loads(derived(scenes[3])["plan"].replace("(", "[").replace(")", "]")) == [
        [2.5 * n, 0.5 * n] for n in range(1, 7)
    ]
    assert "command" not in read_scenes(prepare_nuscenes(root, tmp_path)["val"])[3].state


def test_nuscenes_qa(root, tmp_path):
    entry = {
        "split": "val",
        "question": "How many cars?",
        "answer": 2,
        "num_hop": 0,
        "template_type": "count",
    }
    file = write_json(
        tmp_path / "qa.json", {"questions": [entry | {"sample_token": t} for t in ("104", "104", "x")]}
    )
    result = run("prepare", "nuscenes", root, "--out", tmp_path / "out", "--questions", file)
    assert "Left out 1 question about samples that v1.0-mini does not hold" in result.stderr
    (scene,) = read_scenes(tmp_path / "out/val.jsonl")
    assert numbers(scene) == [104] * 6
    assert [(q.id, q.answers, q.category, q.source) for q in scene.questions] == [
        (f"104_{n}", ("2",), "count", None) for n in (0, 1)
    ]


def test_missing_images_tables_and_versions_are_named(root, tmp_path):
    (root / "samples/CAM_FRONT/109.jpg").unlink()
    with pytest.raises(DriveLeoError, match="sample 109: 'samples/CAM_FRONT/109"):
        prepare_nuscenes(root, tmp_path)
    assert prepare_nuscenes(root, tmp_path, skip_bad=True).files["val"].scenes == 9
    shutil.copytree(root / "v1.0-mini", root / "v1.0-trainval")
    with pytest.raises(DriveLeoError, match="choose one with --version"):
        prepare_nuscenes(root, tmp_path)
    write_json(root / "v1.0-mini/instance.json", [])
    with pytest.raises(DriveLeoError, match="are damaged"):
        prepare_nuscenes(root, tmp_path, version="v1.0-mini")


@needs_shared
def test_the_real_mini_tables_once_their_images_are_listed(tmp_path):
    with pytest.raises(
        DriveLeoError, match=r"lacks ego_pose\.json, sample_annotation\.json, sample_data\.json"
    ):
        prepare_nuscenes(SHARED / "nuscenes", tmp_path)
    root = shutil.copytree(SHARED / "nuscenes", tmp_path / "root", copy_function=shutil.copyfile)
    (root / "v1.0-mini").chmod(0o700)
    names = ("sample", "sensor", "calibrated_sensor")
    samples, sensors, calibrated = (
        json.loads((root / f"v1.0-mini/{name}.json").read_text()) for name in names
    )
    channel = {sensor["token"]: sensor["channel"] for sensor in sensors}
    lens = {channel[sensor["sensor_token"]]: sensor["token"] for sensor in calibrated}
    records = []
    for image in root.glob("samples/*/*.jpg"):
        taken = int(image.stem.rpartition("__")[2])
        sample = min(samples, key=lambda sample: abs(sample["timestamp"] - taken))
        records.append(image_record(sample["token"], lens[image.parent.name], str(image.relative_to(root))))
    for name, rows in {"sample_data": records, "ego_pose": [], "sample_annotation": []}.items():
        write_json(root / f"v1.0-mini/{name}.json", rows)
    prepared = prepare_nuscenes(root, tmp_path / "out", cameras="all", skip_bad=True)
    scenes = read_scenes(prepared["train"]) + read_scenes(prepared["val"])
    assert [(scene.drive, len(scene.frames), scene.questions) for scene in scenes] == [
        (name, 6, ()) for name in ("scene-0061", "scene-0103", "scene-0103")
    ]
    assert len(prepared.skipped) == 401


@needs_shared
def test_lyfts_tables_give_derived_questions(tmp_path):
    tables = shutil.copytree(SHARED / "nuscenes/lyft-tables", tmp_path / "root/lyft")
    for record in json.loads((tables / "sample_data.json").read_text()):
        if record["fileformat"] == "jpeg":
            write_image(tmp_path / "root" / record["filename"])
    (scene,) = read_scenes(prepare_nuscenes(tables, tmp_path / "out", cameras="all")["scenes"])
    pose = json.loads((tables / "ego_pose.json").read_text())[0]["translation"]
    boxes = [box["translation"] for box in json.loads((tables / "sample_annotation.json").read_text())]
    near = sum((x - pose[0]) ** 2 + (y - pose[1]) ** 2 < 40**2 for x, y, _ in boxes)
    assert (len(scene.frames), derived(scene)["count-car"]) == (6, str(near))
