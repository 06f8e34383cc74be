"""inspect, split and export."""

import errno
import json
import math
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from drive_leo.data_prep.export import export_scenes
from drive_leo.data_prep.inspection import inspect_scenes
from drive_leo.data_prep.lingoqa import prepare_lingoqa
from drive_leo.data_prep.llava import prepare_llava
from drive_leo.data_prep.split import split_scenes
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import (
    Frame,
    KeyObject,
    Question,
    Reading,
    Recording,
    Scene,
    frames_from_images,
    read_scenes,
    write_scenes,
)
from tests.data_prep.makers import FIXTURES, number_of, run, write_image, write_lingoqa, write_video


def clip(folder, name, shown, **fields):
    frames = frames_from_images(
        write_image(folder / name / f"{n}.png", number) for n, number in enumerate(shown)
    )
    return Scene(name, frames, **{"questions": (Question("q", "Day?", ("Yes.",)),)} | fields)


def saved(path, scenes):
    write_scenes(path, scenes)
    return path


def by_content(scenes):
    return [
        replace(
            scene,
            frames=[replace(frame, path=Path(frame.path).read_bytes()) for frame in scene.frames],
            recording=scene.recording
            and replace(scene.recording, path=Path(scene.recording.path).read_bytes()),
        )
        for scene in scenes
    ]


@pytest.fixture
def awkward(tmp_path):
    tree = (
        Question("a", "What is <image> or <c1,CAM_FRONT,1.0,2.0>?", ("None", "None", "1"), "tags"),
        Question("007", "Frame1: is it\u2028“café”?\nOr not?", (), source="user"),
        Question("c", "Why?", ("=1+1",), parent="a", tags=(0, 3), context=True),
        Question(
            "d", "Why?", ("Because.",), parent="a", reasoning="It is wet.\nSo.", reviewer="b", replaces=()
        ),
        Question("f", "Is <bbox> <ref-object>?", ("<think>So.</think> <answer>No</answer>",), learn=False),
        Question(
            "g", "Where?", ("<box frame=0>[1.5, 2, 33, 40]</box>",), reasoning="<box>[0, 0, 9, 9]</box>"
        ),
        Question("e", "And then?", ("Stop.",), parent="c", source="model", teacher="big", confidence=0.0),
    )
    surround = clip(tmp_path, "surround", [1, 2], questions=tree, drive="07")
    frames = tuple(Frame(frame.path, 2.5, name) for frame, name in zip(surround.frames, "LR", strict=True))
    state = {"speed_mps": 8.0, "gear": 3, "command": "007", "past": [[1, None]]}
    recording = Recording(str(write_video(tmp_path / "v.mp4", 20)), 0, 1)
    return [
        replace(
            surround, id="../Up/é", frames=frames, objects=(KeyObject("<c1>", "L", (1, 2, 3.5, 4), "Van."),)
        ),
        clip(
            tmp_path,
            "filmed",
            [3],
            recording=recording,
            state=state,
            system="Be brief.",
            telemetry=(Reading(0, state),),
        ),
        replace(clip(tmp_path, "filmed", [3]), id="FILMED"),
        clip(tmp_path, "unasked", [4, 5], questions=()),
        clip(tmp_path, "blind", []),
    ]


@pytest.mark.parametrize("format", ["internvl", "llava", "lingoqa"])
def test_what_is_exported_and_prepared_again_is_unchanged(awkward, tmp_path, format):
    source = saved(tmp_path / "train.jsonl", awkward)
    result = run("export", source, "--format", format, "--out", tmp_path / "out", "--with-recordings")
    assert "Entries with no question or no answer (2 in all)" in result.stderr
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    if format == "lingoqa":
        again = prepare_lingoqa(moved, tmp_path / "again")["train"]
    else:
        again = prepare_llava(moved / Path(result.stdout.strip()).name, tmp_path / "again")["scenes"]
    assert by_content(read_scenes(again)) == by_content(awkward)


def test_exports_are_what_other_trainers_expect(awkward, tmp_path):
    path = export_scenes(saved(tmp_path / "s.jsonl", awkward[:2]), tmp_path / "out", "internvl")
    samples = [json.loads(line) for line in path.read_text().splitlines()]
    assert [len(sample["conversations"]) for sample in samples] == [2, 4, 2, 2, 6, 3]
    assert [json.dumps(sample["conversations"]).count("<image>") for sample in samples] == [2, 2, 2, 2, 2, 1]
    assert (samples[0]["width_list"], samples[-1]["height"]) == ([160, 160], 64)
    assert json.loads(path.with_name("meta.json").read_text())["s_internvl"]["length"] == 6
    assert not list(path.parent.rglob("*.mp4"))
    original = write_lingoqa(tmp_path / "LingoQA")
    path = export_scenes(prepare_lingoqa(original, tmp_path / "a")["val"], tmp_path / "b", "lingoqa")
    rows = pq.read_table(original / "evaluation/val.parquet").sort_by("question_id")
    assert (path, pq.read_table(path).to_pylist()) == (
        tmp_path / "b/evaluation/val.parquet",
        rows.to_pylist(),
    )


@pytest.mark.parametrize(
    ("format", "box"),
    [("internvl", "<box>[[100, 250, 500, 750]]</box>"), ("llava", "[0.100, 0.250, 0.500, 0.750]")],
)
def test_another_trainers_model_sees_all_that_ours_would(tmp_path, format, box):
    questions = (
        Question("a", "Green?", ("Yes.",), learn=False),
        Question("b", "Where?", ("<box>[16, 16, 80, 48]</box>",), parent="a", reasoning="It is near."),
    )
    scene = clip(tmp_path, "s", [1, 2], questions=questions, state={"speed_mps": 8.1}, system="Keep left.")
    scene = replace(
        scene, frames=tuple(map(Frame, (f.path for f in scene.frames), (0, 0), ("rear", "front")))
    )
    path = export_scenes(saved(tmp_path / "s.jsonl", [scene]), tmp_path / "out", format)
    sample = json.loads(path.read_text().strip("[]\n"))
    texts = [*filter(None, [sample.get("system")]), *(turn["value"] for turn in sample["conversations"])]
    assert texts == [
        "Keep left.",
        'rear: <image>\nfront: <image>\nThe car\'s state: {"speed_mps": 8.1}\nGreen?',
        "Yes.",
        "Where?",
        f"<think>\nIt is near.\n</think>\n\n{box}",
    ]
    assert sample["conversations"][-3]["loss"] is False
    path.write_text(path.read_text().replace(box, "Gone.").replace('\\"speed_mps\\": 8.1', '\\"gear\\": 2'))
    (edited,) = read_scenes(prepare_llava(path, tmp_path / "again")["scenes"])
    assert edited.questions == (questions[0], replace(questions[1], answers=("Gone.",)))
    assert edited.state == {"gear": 2}


def test_exports_share_a_folder_and_replace_only_their_own(tmp_path):
    train, val = (saved(tmp_path / f"{n}.jsonl", [clip(tmp_path, n, [1])]) for n in ("train", "val"))
    out = tmp_path / "out"
    export_scenes(train, out, "internvl"), export_scenes(val, out, "internvl")
    (out / "meta.json").write_text((out / "meta.json").read_text().replace('time": 1', 'time": 3'))
    export_scenes(saved(train, [clip(tmp_path, "other", [2])]), out, "internvl")
    assert [path.parent.name for path in sorted(out.glob("images/*/*/*"))] == ["other", "val"]
    assert [one["repeat_time"] for one in json.loads((out / "meta.json").read_text()).values()] == [3, 3]
    stranger = saved(tmp_path / "elsewhere/val.jsonl", [clip(tmp_path, "val2", [3])])
    with pytest.raises(DriveLeoError, match=r"val_internvl\.jsonl.* from other inputs"):
        export_scenes(stranger, out, "internvl")
    assert number_of(out / "images/val/val/0.png") == 1


def test_a_version_1_export_is_read(tmp_path):
    images = [str(write_image(tmp_path / f"{n}.jpg")) for n in (0, 1)]
    (scene,) = read_scenes(
        prepare_llava(shutil.copy(FIXTURES / "export-v1.jsonl", tmp_path), tmp_path)["scenes"]
    )
    first = Question("a", "Is it raining?", ("No.", "It is dry."), "weather", source="user")
    frames = Frame(images[0], 2.5, "left"), Frame(images[1], 2.5, "right")
    assert scene == Scene("s", frames, (first, Question("b", "What is <image>?", parent="a")), "monday")


def test_a_version_2_export_is_read(tmp_path):
    write_image(tmp_path / "0.jpg")
    (scene,) = read_scenes(
        prepare_llava(shutil.copy(FIXTURES / "export-v2.jsonl", tmp_path), tmp_path)["scenes"]
    )
    assert scene.questions == (Question("a", "Wet?", ("No.",), None, None, "model", (0,), "big", 0.25),)
    assert scene.objects == (KeyObject("<c1>", "front", (1, 2, 3, 4), "Van."),)


def test_only_images_and_videos_are_copied(tmp_path):
    (private := tmp_path / "private.jpg").write_text("not for export")
    scenes = [
        Scene("frame", (Frame(str(private)),)),
        Scene("video", (), recording=Recording(str(private), 0, 1)),
    ]
    source = saved(tmp_path / "s.jsonl", [*scenes, clip(tmp_path, "good", [1])])
    with pytest.raises(DriveLeoError, match=r"scene 'frame': .* not a readable image"):
        export_scenes(source, tmp_path / "out", "llava")
    export_scenes(source, tmp_path / "out", "llava", with_recordings=True, skip_bad=True)
    copied = sorted(path.name for path in (tmp_path / "out").rglob("[!.]*") if path.is_file())
    assert copied == ["0.png", "s_llava.json", "s_skipped.txt"]


def test_split_keeps_a_drive_on_one_side(tmp_path):
    scenes = [Scene(str(n), (), drive=str(n % 20)) for n in range(100)]
    source = saved(tmp_path / "s.jsonl", scenes)

    def drives(seed):
        prepared = split_scenes(source, tmp_path, val=0.2, test=0.1, seed=seed)
        assert [file.scenes for file in prepared.files.values()] == [70, 20, 10]
        return [{scene.drive for scene in read_scenes(file.path)} for file in prepared.files.values()]

    assert list(map(len, drives(0))) == [14, 4, 2]
    assert drives(0) == drives(0) != drives(1)


@pytest.mark.parametrize("seed", range(4))
def test_split_without_drives_keeps_copies_of_a_frame_together(tmp_path, seed):
    scenes = [clip(tmp_path, f"c{n}", [n, n + 1]) for n in (0, 10, 2, 11, 1, 12)]
    result = run("split", saved(tmp_path / "s.jsonl", scenes), "--out", tmp_path, "--seed", seed)
    assert "clips that share a frame are kept together" in result.stderr
    sides = [[scene.id for scene in read_scenes(tmp_path / f"{name}.jsonl")] for name in ("train", "val")]
    assert sorted(sides) == [["c0", "c2", "c1"], ["c10", "c11", "c12"]]


def test_split_refuses_one_drive_and_its_own_source(tmp_path):
    with pytest.raises(DriveLeoError, match="too few separate drives"):
        split_scenes(saved(tmp_path / "s.jsonl", [Scene(n, (), drive="one") for n in "ab"]), tmp_path)
    with pytest.raises(DriveLeoError, match="both read and written"):
        split_scenes(saved(tmp_path / "train.jsonl", [Scene(n, (), drive=n) for n in "ab"]), tmp_path)
    assert not (tmp_path / "val.jsonl").exists()


@pytest.mark.parametrize("gap", [0, 2, 7.5])
def test_split_by_time_leaves_a_gap_in_each_drive(tmp_path, gap):
    scenes = [
        Scene(
            f"{drive}{end}",
            tuple(Frame(f"/{drive}/{t}.jpg", t) for t in range(end - 4, end + 1)),
            drive=drive,
        )
        for drive in "ab"
        for end in reversed(range(4, 104))
    ]
    source = saved(tmp_path / "s.jsonl", scenes)
    run("split", source, "--out", tmp_path, "--by", "time", "--gap", gap, "--val", 0.2, "--test", 0.1)
    sides = [read_scenes(tmp_path / f"{name}.jsonl") for name in ("train", "val", "test")]
    assert [len(side) for side in sides[1:]] == [40, 20]
    for drive in "ab":
        times = [[f.time for scene in side if scene.drive == drive for f in scene.frames] for side in sides]
        pauses = [min(later) - max(earlier) for earlier, later in pairwise(times)]
        assert pauses == [max(1, math.ceil(gap))] * 2
    with pytest.raises(DriveLeoError, match="too short to leave any scene for train"):
        split_scenes(source, tmp_path, gap=100)


def test_split_by_time_without_a_clock_goes_by_the_files_order(tmp_path):
    scenes = [clip(tmp_path, f"c{n}", [n, n + 1, n + 2]) for n in range(10)]
    prepared = split_scenes(saved(tmp_path / "s.jsonl", scenes), tmp_path, val=0.2, by="time")
    assert [read_scenes(prepared[name]) for name in ("train", "val")] == [scenes[:6], scenes[8:]]


def test_a_second_split_leaves_no_stale_file_and_loses_no_other(tmp_path):
    scenes, out = [Scene(str(n), (), drive=str(n)) for n in range(10)], tmp_path / "out"
    source = saved(tmp_path / "s.jsonl", scenes)
    split_scenes(source, out, test=0.2)
    split_scenes(source, out)
    assert sorted(path.name for path in out.glob("*.jsonl")) == ["train.jsonl", "val.jsonl"]
    saved(out / "test.jsonl", [Scene("own", ())])
    split_scenes(source, out, overwrite=True)
    assert read_scenes(out / "test.jsonl") == [Scene("own", ())]
    saved(out / "test.jsonl", scenes[:2])
    with pytest.raises(DriveLeoError, match=r"test\.jsonl .* --overwrite"):
        split_scenes(source, out)
    split_scenes(source, out, overwrite=True)
    assert not (out / "test.jsonl").exists()


def test_inspect_on_a_read_only_folder_draws_in_the_cache(tmp_path, monkeypatch):
    """Permissions would not stop a test that runs as root."""
    source, write = saved(tmp_path / "data/s.jsonl", [clip(tmp_path, "a", [1])]), Path.write_bytes

    def write_elsewhere(path, content):
        if path.parent == source.parent:
            raise OSError(errno.EROFS, "Read-only file system")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_elsewhere)
    monkeypatch.setenv("DRIVE_LEO_CACHE", str(tmp_path / "cache"))
    sheet = Path(inspect_scenes(source, model="none").contact_sheet)
    assert sheet.is_file() and sheet.is_relative_to(tmp_path / "cache")
    with pytest.raises(DriveLeoError, match=r"could not be written \(Read-only"):
        inspect_scenes(source, model="none", sheet=source.with_suffix(".png"))


def test_heic_is_exported_as_jpeg(tmp_path):
    source = saved(tmp_path / "s.jsonl", [Scene("a", frames_from_images([FIXTURES / "turned-357.heic"]))])
    export_scenes(source, tmp_path / "out", "llava")
    assert number_of(tmp_path / "out/images/s/a/0.jpg") == 357


def test_inspect_finds_bad_frames_and_leaks(tmp_path):
    scenes = [clip(tmp_path, name, [n, n + 1], drive=name) for name, n in (("a", 0), ("b", 10), ("c", 20))]
    Path(scenes[1].frames[0].path).unlink()
    Path(scenes[2].frames[1].path).write_text("damaged")
    saved(tmp_path / "val.jsonl", [clip(tmp_path, "copy", [1, 2], drive="c")])
    source = saved(tmp_path / "train.jsonl", scenes)
    found = inspect_scenes(source, model="none")
    assert (found.scenes, found.frames, found.commonest_answers) == (3, 6, {"Yes.": 3})
    assert found.missing_frames == [scenes[1].frames[0].path]
    assert [scenes[2].frames[1].path in fault for fault in found.unreadable_frames] == [True]
    assert [(other.scenes, other.drives) for other in found.shared] == [(["a"], ["c"])]
    assert f"Missing frames: 1\n  {scenes[1].frames[0].path}" in found.text()
    with pytest.raises(DriveLeoError, match="2 bad frames"):
        run("inspect", source, "--model", "none")
    assert (
        json.loads(run("inspect", tmp_path / "val.jsonl", "--model", "none", "--json").stdout)["scenes"] == 1
    )


def test_inspect_counts_the_tokens_of_training_and_draws_the_tiles(tmp_path, tiny_model):
    from drive_leo.checkpoints.loading import load_processor

    questions = (Question("a", "Day?", ("Yes.",)), Question("b", "Why? " * 3900, ("Sun.",), parent="a"))
    scene = clip(tmp_path, "s", [1], questions=questions)
    found = inspect_scenes(
        saved(tmp_path / "s.jsonl", [scene]), model=tiny_model, sheet=tmp_path / "sheet.png"
    )
    processor = load_processor(tiny_model)
    view = processor.view(scene.frames)
    prompt = processor.prompt(processor.plan(scene).anchor, questions[1].question, [("Day?", "Yes.")])
    assert found.tokens.median == view.tokens + processor.count_tokens("Day?", "Yes.")
    assert (
        found.tokens.longest == view.tokens + len(prompt) + len(processor.chat.answer("Sun.")) > view.context
    )
    assert found.tokens.over_context == [f"scene s, question b: {found.tokens.longest:,} tokens"]
    yellow = (np.asarray(Image.open(found.contact_sheet)) == (255, 210, 63)).all(axis=2)
    upright_lines = np.diff((yellow.sum(axis=0) > 60).astype(int)).clip(0).sum()
    assert upright_lines == len({box[0] for box in view.frames[0].boxes}) + 1 > 2


def test_inspect_shows_frames_that_keep_their_shape(tmp_path):
    from drive_leo.checkpoints.loading import load_processor
    from drive_leo.spec import VISUAL_TOKEN
    from tests.tiny import make_qwen

    model, scene = str(tmp_path / "qwen.yaml"), clip(tmp_path, "s", [1])
    Path(model).write_text(json.dumps({"base": str(make_qwen(tmp_path / "base", "qwen3_vl"))}))
    found = inspect_scenes(saved(tmp_path / "s.jsonl", [scene]), model=model)
    processor = load_processor(model)
    root = processor.root(processor.plan(scene.frames))
    _, height, width = root.tiles[0].shape
    assert width > 2 * height
    assert f"1 frame at {width}x{height} px, {root.ids.count(VISUAL_TOKEN)} tokens" in found.text()
