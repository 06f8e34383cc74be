"""The one owner of outputs: what it replaces, keeps and refuses."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from drive_leo.errors import DriveLeoError
from drive_leo.storage.digests import content_digest
from drive_leo.storage.files import replacing, write_text
from drive_leo.storage.outputs import claim, claim_file, locked
from tests.places import FIXTURES
from tests.storage.limits import write_limit


def shown(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if not path.name.startswith(".")}


def write(folder, kind="prepare", inputs=(), overwrite=False, **files):
    with claim(
        folder, kind, names=["*.jsonl", "skipped.jsonl"], inputs=inputs, overwrite=overwrite
    ) as outputs:
        for name, text in files.items():
            outputs.path(f"{name}.jsonl").write_text(text)


def test_own_work_is_replaced_and_its_stale_files_go_but_no_one_elses(tmp_path):
    write(tmp_path, train="a", val="b")
    write(tmp_path, inputs=["other"], test="c")
    (tmp_path / "held.jsonl").write_text("mine")
    write(tmp_path, train="ab")
    assert shown(tmp_path) == {"train.jsonl": "ab", "test.jsonl": "c", "held.jsonl": "mine"}
    assert not list(tmp_path.glob(".val*"))


@pytest.mark.parametrize(
    ("arrange", "reason"),
    [
        (lambda out: write_text(out / "train.jsonl", "x"), "of unknown origin"),
        (lambda out: write_text(out / "skipped.jsonl", "x"), "of unknown origin"),
        (lambda out: write(out, "split", train="x"), "written by `split`"),
        (lambda out: write(out, inputs=["other"], train="x"), "from other inputs"),
        (lambda out: (write(out, train="a"), write_text(out / "train.jsonl", "x")), "edited since"),
        (lambda out: (write(out, val="a"), write_text(out / "val.jsonl", "x")), "edited since"),
    ],
)
def test_anything_else_is_refused_until_overwrite(arrange, reason, tmp_path):
    arrange(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(DriveLeoError, match=f"{reason}.*--overwrite"):
        write(tmp_path, train="new")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    write(tmp_path, overwrite=True, train="new")
    assert shown(tmp_path) == {"train.jsonl": "new"}


def test_an_input_or_a_device_is_never_replaced(tmp_path):
    write_text(source := tmp_path / "run/config.json", "{}")
    (link := tmp_path / "link.json").symlink_to(source)
    os.mkfifo(pipe := tmp_path / "pipe")
    for path, reason in {
        source: "both read",
        link: "both read",
        source.parent: "both",
        pipe: "ordinary",
    }.items():
        with (
            pytest.raises(DriveLeoError, match=reason),
            claim_file(path, "a", inputs=[source], overwrite=True),
        ):
            pass


def test_an_output_is_still_known_after_it_has_moved(tmp_path):
    write_text(table := tmp_path / "project/table.csv", "rows")
    write(tmp_path / "project/out", inputs=[table], train="a")
    shutil.copytree(tmp_path / "project/out", tmp_path / "far/away/out")
    write(tmp_path / "far/away/out", inputs=[table], train="b")
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    write(moved / "out", inputs=[moved / "table.csv"], train="c")
    assert (shown(tmp_path / "far/away/out"), shown(moved / "out")) == (
        {"train.jsonl": "b"},
        {"train.jsonl": "c"},
    )


def test_a_receipt_of_version_1_vouches_for_its_file(tmp_path):
    shutil.copytree(FIXTURES / "receipt-v1", tmp_path / "out")
    write(tmp_path / "out", inputs=["source"], train="new")
    assert shown(tmp_path / "out") == {"train.jsonl": "new"}


def test_a_second_writer_is_refused_by_any_name(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    with claim_file(tmp_path / "out", "merge") as staged:
        for second in (claim_file(tmp_path / "link", "other", overwrite=True), locked(tmp_path / "out")):
            with pytest.raises(DriveLeoError, match="Another run is writing"), second:
                pass
        staged.write_text("first")
    assert (tmp_path / "link").read_text() == "first"


def test_an_edit_during_the_run_is_kept(tmp_path):
    write(tmp_path, train="a")
    with (
        pytest.raises(DriveLeoError, match="changed while"),
        claim_file(tmp_path / "train.jsonl", "prepare") as staged,
    ):
        staged.write_text("b")
        (tmp_path / "train.jsonl").write_text("c")
    assert shown(tmp_path) == {"train.jsonl": "c"}


def test_a_folder_is_replaced_whole_and_its_files_follow_the_umask(tmp_path):
    out, before = tmp_path / "model", os.umask(0o027)
    try:
        for name in ("first", "second"):
            with claim_file(out, "merge") as staged:
                staged.mkdir()
                save_file({"weight": np.zeros(2)}, staged / name)
    finally:
        os.umask(before)
    assert {path.name: path.stat().st_mode & 0o777 for path in out.iterdir()} == {"second": 0o640}
    assert sorted(path.name for path in tmp_path.iterdir()) == [".model.made-by.json", "model"]
    (out / "notes.txt").write_text("mine")
    with pytest.raises(DriveLeoError, match="edited since"), claim_file(out, "merge"):
        pass


def test_a_private_file_stays_private(tmp_path):
    write_text(path := tmp_path / "labels.jsonl", "a")
    path.chmod(0o600)
    write_text(path, "b")
    assert path.stat().st_mode & 0o777 == 0o600


NOISE = np.random.default_rng(0).integers(256, size=(100, 100, 3), dtype=np.uint8)


@pytest.mark.parametrize("opened", [replacing, lambda path: claim_file(path, "prepare")])
@pytest.mark.parametrize(
    "save",
    [
        lambda path: Image.fromarray(NOISE).save(path),
        lambda path: save_file({"noise": NOISE}, path),
        lambda path: path.write_bytes(NOISE.tobytes()),
    ],
)
def test_a_write_that_stops_short_is_one_line_and_leaves_nothing(opened, save, tmp_path):
    path = tmp_path / "frame.jpg"
    with (
        pytest.raises(DriveLeoError, match=r"frame\.jpg could not be written"),
        write_limit(2000),
        opened(path) as staged,
    ):
        save(staged)
    assert not list(tmp_path.iterdir())


def test_a_digest_follows_the_bytes_and_not_the_times(tmp_path):
    (path := tmp_path / "frame.bmp").write_bytes(b"one")
    status, first = path.stat(), content_digest(path)
    path.write_bytes(b"two")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert content_digest(path) != first
    path.write_bytes(b"one")
    assert content_digest(path) == first
