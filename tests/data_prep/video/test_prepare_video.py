import json
import shutil
import unicodedata

import pytest
from PIL import Image

from drive_leo.data_prep.common.clocks import parse_time
from drive_leo.data_prep.video import Cutting, prepare_video
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Recording, read_scenes
from tests.data_prep.makers import SHARED, needs_shared, numbers, run, write_image, write_video

CAFE = unicodedata.normalize("NFD", "café run.mkv")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    write_video(folder / "day 10/a.MP4", 150)
    write_video(folder / "day 2" / CAFE, 100, numbers=range(500, 600))
    (folder / "day 2/._a.mp4").write_text("what macOS leaves on memory cards")
    write_image(folder / "day 2/thumbnail.jpg")
    return folder


def cut(source, tmp_path, table=None, *, skip_bad=False, **cutting):
    if table:
        (tmp_path / "q.csv").write_text(table)
    questions = tmp_path / "q.csv" if table else None
    prepared = prepare_video(
        source, tmp_path / "out", Cutting(**cutting), questions=questions, skip_bad=skip_bad
    )
    return {scene.id: scene for scene in read_scenes(prepared["scenes"])}


def test_the_command_cuts_five_frames_at_one_hertz(fleet, tmp_path):
    result = run("prepare", "video", fleet, "--out", tmp_path, "--json")
    assert json.loads(result.stdout)["files"]["scenes"]["scenes"] == 5
    assert "5 clips from 2 recordings: 25 frames to make, in about" in result.stderr
    scenes = read_scenes(tmp_path / "scenes.jsonl")
    assert [numbers(scene) for scene in scenes] == [
        list(range(n, n + 50, 10)) for n in (500, 550, 0, 50, 100)
    ]
    assert (scenes[-1].id, scenes[-1].drive) == ("day 10/a.MP4@14s", "day 10/a.MP4")
    assert scenes[-1].recording == Recording(str(fleet / "day 10/a.MP4"), 10, 14)


def test_options_for_long_footage(fleet, tmp_path):
    scenes = list(
        cut(fleet, tmp_path, frames=2, rate=2, every=8, max_side=80, limit=3, drive="folder").values()
    )
    assert [numbers(scene) for scene in scenes] == [[500, 505], [580, 585], [0, 5]]
    assert [scene.drive for scene in scenes] == ["day 2", "day 2", "day 10"]
    assert [Image.open(path).size for path in tmp_path.rglob("*.jpg")] == [(80, 32)] * 6


def test_standstills_are_dropped_with_their_frames(tmp_path):
    path = write_video(tmp_path / "a.mp4", 200, numbers=[7 if 50 <= n < 150 else n for n in range(200)])
    assert list(cut(path, tmp_path, skip_static=True, limit=2)) == ["a.mp4@4s", "a.mp4@19s"]
    assert len(list(tmp_path.rglob("*.jpg"))) == 10
    assert list(cut(path, tmp_path, "time,question\n12,Why wait?\n", skip_static=True)) == ["a.mp4@12s"]


def test_rows_are_for_a_moment_a_recording_or_every_clip(fleet, tmp_path):
    table = "Video;Time;Question;Answer\n;;Day?;\na.mp4;0:07.5;Why?;Red\nday 10\\a.MP4;7,5;Why?;A light\n"
    scenes = cut(fleet, tmp_path, table + "café run;;Rain?;No\n")
    asked = {name: [(q.id, q.question, q.answers) for q in scene.questions] for name, scene in scenes.items()}
    assert len(scenes) == 6
    assert numbers(scenes["day 10/a.MP4@7.5s"]) == [35, 45, 55, 65, 75]
    assert asked["day 10/a.MP4@7.5s"] == [("q1", "Day?", ()), ("q2", "Why?", ("Red", "A light"))]
    assert asked["day 10/a.MP4@9s"] == [("q1", "Day?", ())]
    assert asked["day 2/café run.mkv@4s"] == [("q1", "Day?", ()), ("q3", "Rain?", ("No",))]


def test_a_column_that_is_not_understood_is_named(fleet, tmp_path, capsys):
    cut(fleet, tmp_path, "file,moment,question\na,3,Why?\n")
    assert "ignoring 'moment'" in capsys.readouterr().err


def test_times():
    spellings = ["83", "83.0", "83 s", "8.3E+01", "1:23", "01:23", "0:01:23", "00:01:23,0"]
    assert set(map(parse_time, spellings)) == {83}
    assert (parse_time("90:00"), parse_time("1:30:00.25")) == (5400, 5400.25)
    for unclear in ("1,234", "1:75", "-3", "nan", "12:01:23 AM", "1:75:00"):
        with pytest.raises(DriveLeoError, match="is not clear"):
            parse_time(unclear)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a.mp4,16,Why?", "lasts 15 s"),
        ("a.mp4,soon,Why?", "'soon' is not clear"),
        (",3,Why?", "a time needs a file"),
        ("b.mp4,3,Why?", "'b.mp4' is missing: it is not in"),
        ("../b.mp4,3,Why?", "leads outside"),
        ("a.mp4,3,", "the question is empty"),
    ],
)
def test_a_bad_row_stops_or_is_listed(fleet, tmp_path, row, message):
    table = f"file,time,question\na.mp4,5,Why?\n{row}\n"
    with pytest.raises(DriveLeoError, match=f"line 3: .*{message}.*--skip-bad"):
        cut(fleet, tmp_path, table)
    assert not (tmp_path / "out").exists()
    assert list(cut(fleet, tmp_path, table, skip_bad=True)) == ["day 10/a.MP4@5s"]
    assert message in (tmp_path / "out/skipped.txt").read_text()


def test_a_bad_video_stops_or_is_listed(fleet, tmp_path):
    source = shutil.copytree(fleet, tmp_path / "fleet")
    (source / "broken.mp4").write_text("no")
    with pytest.raises(DriveLeoError, match=r"broken\.mp4 is not a readable video"):
        cut(source, tmp_path)
    assert len(cut(source, tmp_path, skip_bad=True)) == 5


def test_an_interruption_leaves_whole_frames_which_are_reused(fleet, tmp_path, monkeypatch):
    save, saved = Image.Image.save, []

    def interrupted(image, *arguments, **options):
        if len(saved) == 13:
            raise KeyboardInterrupt
        saved.append(save(image, *arguments, **options))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Image.Image, "save", interrupted)
        cut(fleet, tmp_path, workers=1)
    made = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}
    assert len(made) == 13
    assert [numbers(scene)[0] for scene in cut(fleet, tmp_path).values()] == [500, 550, 0, 50, 100]
    assert made == {path: path.stat().st_mtime_ns for path in made}


@pytest.mark.parametrize("max_side", [None, 80])
def test_a_folder_of_images_is_a_recording(tmp_path, max_side):
    for number in range(1, 16):
        write_image(tmp_path / f"frame{number}.png", number)
    (tmp_path / "frame13.png").write_text("damaged")
    with pytest.raises(DriveLeoError, match=r"frame13\.png is not a readable image"):
        cut(tmp_path, tmp_path, max_side=max_side)
    scenes = cut(tmp_path, tmp_path, skip_bad=True, max_side=max_side).values()
    assert [numbers(scene) for scene in scenes] == [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]]


def test_decord_gives_the_same_clips(fleet, tmp_path):
    pytest.importorskip("decord")
    assert [numbers(scene)[0] for scene in cut(fleet, tmp_path, decoder="decord").values()] == [
        500,
        550,
        0,
        50,
        100,
    ]
    with pytest.raises(DriveLeoError, match="MPEG-TS, which decord misreads"):
        cut(write_video(tmp_path / "a.ts", 20), tmp_path / "other", decoder="decord")


@pytest.mark.parametrize("setting", [{"every": 0}, {"rate": float("nan")}, {"limit": 0}, {"decoder": "cv"}])
def test_senseless_settings_are_refused(setting):
    with pytest.raises(DriveLeoError, match=f"--{next(iter(setting))} is"):
        Cutting(**setting)


@needs_shared
def test_an_empty_highway_is_not_a_standstill(tmp_path):
    assert len(cut(SHARED / "dashcam/highway.mp4", tmp_path, every=2, skip_static=True)) == 3
