import shutil
import zipfile

import pytest

from drive_leo.data_prep.lingoqa import prepare_lingoqa
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import read_scenes
from tests.data_prep import makers
from tests.data_prep.makers import SHARED, lingoqa_row, needs_shared, numbers, write_image, write_rows

EXPECTED = {
    "train": {"01": ["a", "b", "d"], "02": ["a", "b"], "03": ["c"]},
    "val": {"04": ["e", "f"]},
}


@pytest.fixture
def source(tmp_path):
    return makers.write_lingoqa(tmp_path / "LingoQA")


def check(prepared, splits=("train", "val")):
    assert tuple(prepared.files) == splits
    for split in splits:
        scenes = read_scenes(prepared[split])
        assert {scene.id: [q.id for q in scene.questions] for scene in scenes} == EXPECTED[split]
        for scene in scenes:
            assert numbers(scene) == [10 * int(scene.id) + index for index in range(5)]
            assert [frame.time for frame in scene.frames] == [0, 1, 2, 3, 4]
            assert {q.answers for q in scene.questions} == {("None", "1") if split == "val" else ("Yes.",)}


def doubled(part):
    (part / "images").rename(part / "inner")
    (part / "images").mkdir()
    (part / "inner").rename(part / "images/images")


def capitalised(part):
    (part / "images").rename(part / "Images")
    part.rename(part.with_name(part.name.title()))


def zipped(part):
    shutil.make_archive(part / "images", "zip", part, "images")
    shutil.rmtree(part / "images")


def zipped_from_inside(part):
    shutil.make_archive(part / "images", "zip", part / "images")
    shutil.rmtree(part / "images")


def half_unpacked(part):
    shutil.make_archive(part / "images", "zip", part, "images")
    for path in part.rglob("3.jpg"):
        path.unlink()


@pytest.mark.parametrize(
    "changes",
    [
        [],
        [doubled],
        [capitalised],
        [zipped],
        [doubled, zipped],
        [doubled, capitalised],
        [zipped_from_inside],
        [half_unpacked],
    ],
)
def test_every_layout_gives_the_same_scenes(source, tmp_path, changes):
    for part in list(source.iterdir()):
        for change in changes:
            change(part)
    before = sorted(source.rglob("*"))
    check(prepare_lingoqa(source, tmp_path / "out"))
    made = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*.jpg")}
    check(prepare_lingoqa(source, tmp_path / "out"))
    assert made == {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*.jpg")}
    assert sorted(source.rglob("*")) == before


def test_a_part_a_table_or_a_zip_of_it_all(source, tmp_path):
    zipped(source / "action")
    check(prepare_lingoqa(shutil.make_archive(tmp_path / "all", "zip", tmp_path, "LingoQA"), tmp_path / "a"))
    check(prepare_lingoqa(source / "evaluation", tmp_path / "b"), ("val",))
    check(prepare_lingoqa(source / "evaluation/val.parquet", tmp_path / "c"), ("val",))


def test_csv_with_a_list_or_no_images_column(source, tmp_path):
    listed = "\"['" + "'\n '".join(lingoqa_row("04")["images"]) + "']\""
    for column, cell in ((",images", f",{listed}"), ("", "")):
        rows = [f"{name},04,Is it?,{answer}{cell}\n" for answer in ("None", "1") for name in "ef"]
        table = source / "evaluation/val.csv"
        table.write_text(f"question_id,segment_id,question,answer{column}\n" + "".join(rows))
        check(prepare_lingoqa(table, tmp_path / "out"), ("val",))


@pytest.mark.parametrize("changes", [{}, {"images": ["videos/s.mp4"]}, {"images": None}])
def test_segments_that_are_videos(tmp_path, changes):
    video = makers.write_video(tmp_path / "set/videos/s.mp4", 40)
    write_rows(tmp_path / "set/val.parquet", [lingoqa_row("s", **changes)])
    (scene,) = read_scenes(prepare_lingoqa(tmp_path / "set", tmp_path / "out")["val"])
    assert (numbers(scene), scene.recording.path) == ([0, 9, 19, 29, 39], str(video))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (lingoqa_row("09"), "images/val/09/0.jpg is not in"),
        (lingoqa_row("09", images=["../../private.jpg"]), "leads outside"),
        (lingoqa_row("09", images=["/private.jpg"]), "leads outside"),
        (lingoqa_row("09", images=["link.jpg"]), "leads outside"),
        (lingoqa_row("04", question="Another?"), "already belongs to another question"),
        (lingoqa_row("04", "r", images=["other.jpg"]), "has other images"),
        (lingoqa_row("04", "r", question=None), "the question is empty"),
        (lingoqa_row("04", "r", answer="x" * 20_001), "over 20,000"),
        (lingoqa_row("", "r"), "segment_id is empty"),
    ],
)
def test_a_bad_row_stops_or_is_listed(source, tmp_path, row, message):
    (source / "evaluation/link.jpg").symlink_to(write_image(tmp_path / "private.jpg"))
    write_rows(source / "evaluation/val.parquet", [lingoqa_row("04"), row])
    with pytest.raises(DriveLeoError, match=f"val.parquet, row 2: .*{message}"):
        prepare_lingoqa(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    prepared = prepare_lingoqa(source, tmp_path / "out", skip_bad=True)
    assert (prepared.files["val"].scenes, prepared.files["val"].questions) == (1, 1)
    assert [message in reason for reason in prepared.skipped] == [True]


def test_a_bad_row_in_the_last_split_leaves_every_file_as_it_was(source, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "train.jsonl").write_text("earlier")
    write_rows(source / "evaluation/val.parquet", [lingoqa_row("04"), lingoqa_row("09")])
    with pytest.raises(DriveLeoError, match="row 2"):
        prepare_lingoqa(source, out, overwrite=True)
    assert {path.name: path.read_text() for path in out.iterdir()} == {"train.jsonl": "earlier"}


@pytest.mark.parametrize("linked", ["images", "images/val", "images/val/04"])
def test_a_wider_root_admits_linked_images_and_frames_are_not_decoded(source, tmp_path, linked):
    (source / "evaluation" / linked).rename(tmp_path / "other disk")
    (source / "evaluation" / linked).symlink_to(tmp_path / "other disk")
    (source / "evaluation/images/val/04/0.jpg").write_text("not a picture")
    with pytest.raises(DriveLeoError, match="--root"):
        prepare_lingoqa(source, tmp_path / "out")
    assert prepare_lingoqa(source, tmp_path / "out", root=tmp_path).files["val"].scenes == 1


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("../escaped.jpg", 1, "leads outside"),
        ("C:\\escaped.jpg", 1, "leads outside"),
        ("a", 101_000_000, "unpacks to"),
    ],
)
def test_a_harmful_zip_is_refused_whole(source, tmp_path, name, size, message):
    zipped(source / "evaluation")
    with zipfile.ZipFile(source / "evaluation/images.zip", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(DriveLeoError, match=message):
        prepare_lingoqa(source, tmp_path / "out", skip_bad=True)
    assert not (tmp_path / "out").exists()


@needs_shared
def test_real_footage(tmp_path):
    result = makers.run("prepare", "lingoqa", SHARED / "camvid-qa", "--out", tmp_path)
    assert "train.jsonl: 117 scenes, 664 questions" in result.stdout
    assert "val.jsonl: 56 scenes, 319 questions" in result.stdout
    assert {len(q.answers) for scene in read_scenes(tmp_path / "val.jsonl") for q in scene.questions} == {2}
