"""What a run may replace, reuse and resume."""

import json
import os
import shutil
import stat

import pytest
from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Frame, Question, Scene, write_scenes
from drive_leo.training.launch import train
from drive_leo.training.run_folder import RunFolder
from tests.storage.limits import write_limit
from tests.training.helpers import logged, rewind


def test_a_picture_of_the_same_name_and_size_is_other_data(settings, tmp_path):
    Image.new("RGB", (32, 32), "red").save(frame := tmp_path / "a.bmp")
    scene = Scene("a", (Frame(str(frame)),), (Question("q", "Red?", ("Yes",)),))
    write_scenes(tmp_path / "s.jsonl", [scene])
    same = settings | {"data": tmp_path / "s.jsonl", "validation": None, "output": tmp_path / "run"}
    same |= {"max_steps": 2, "save_steps": 1}
    losses = logged(run := train("lingoqa-small", same))
    rewind(run, 1)
    Image.new("RGB", (32, 32), "blue").save(frame)
    with pytest.raises(DriveLeoError, match=r"because the data changed \([^;]*Undo"):
        train("lingoqa-small", same)
    Image.new("RGB", (32, 32), "red").save(frame)
    assert logged(train("lingoqa-small", same)) == losses


def test_nothing_of_unknown_origin_is_lost_and_weights_are_as_open_as_other_files(
    settings, reference_run, tmp_path
):
    (tmp_path / "run.json").write_text(theirs := json.dumps({"version": 1, "notes": "mine"}))
    with pytest.raises(DriveLeoError, match="not the record of a training run"):
        train("lingoqa-small", settings | {"output": tmp_path})
    assert (tmp_path / "run.json").read_text() == theirs

    rewind(run := shutil.copytree(reference_run, tmp_path / "run"), 3)
    (run / "checkpoint-6").mkdir()
    for name in ("README.md", "checkpoint-6/notes.txt"):
        (run / name).write_text("mine")
    with RunFolder(run).held(), pytest.raises(DriveLeoError, match="Another run"):
        train("lingoqa-small", settings | {"output": run})
    before = os.umask(0o027)
    try:
        train("lingoqa-small", settings | {"output": run})
    finally:
        os.umask(before)
    assert [(run / name).read_text() for name in ("README.md.kept", "checkpoint-6.kept/notes.txt")] == [
        "mine"
    ] * 2
    assert stat.S_IMODE((run / "adapter.safetensors").stat().st_mode) == 0o640


@pytest.mark.parametrize("limit", [100, 20_000])
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_failed_write_is_one_line_and_the_same_command_mends_it(settings, tmp_path, capsys, limit):
    same = settings | {"output": tmp_path / "run", "max_steps": 1, "validation": None}
    with write_limit(limit), pytest.raises(DriveLeoError, match="lift the limit"):
        train("lingoqa-small", same)
    assert not list(tmp_path.rglob("*.safetensors"))
    assert RunFolder(train("lingoqa-small", same)).finished


@pytest.mark.parametrize(
    "wrong",
    [{"overrides": "data=a"}, {"overrides": {1: 2}}, {"nproc": "2"}, {"nproc": 0}, {"torchrun": ["x"]}],
)
def test_a_wrong_argument_is_named(settings, tmp_path, wrong):
    with pytest.raises(DriveLeoError, match=next(iter(wrong))):
        train("lingoqa-small", **{"overrides": settings | {"output": tmp_path}} | wrong)
