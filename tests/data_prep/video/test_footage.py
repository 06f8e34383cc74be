"""Finding recordings and their cameras in folders as people really have them."""

import shutil
from pathlib import Path

import av
import pytest

from drive_leo.data_prep.common.paths import in_time_order
from drive_leo.data_prep.common.results import BadInput
from drive_leo.data_prep.video import Cutting, iter_clips, prepare_video
from drive_leo.data_prep.video.cameras import with_cameras
from drive_leo.data_prep.video.footage import Footage
from drive_leo.data_prep.video.image_names import check_spacing, series_in
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import read_scenes
from tests.data_prep.makers import FIXTURES, number_of, numbers, run, write_image, write_video


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Copies six seconds of video, whose frames count from 0 or from 500, to a path."""
    folder = tmp_path_factory.mktemp("videos")
    videos = {n: write_video(folder / f"{n}.mp4", 60, numbers=range(n, n + 60)) for n in (0, 500)}

    def place(path, first=0):
        path.parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(videos[first], path)

    return place


def prepared(tmp_path, *options, source="in"):
    result = run("prepare", "video", tmp_path / source, "--out", tmp_path / "out", *options)
    return read_scenes(tmp_path / "out/scenes.jsonl"), result.stderr


def last_moments(scenes):
    return [[(f.camera, number_of(f.path)) for f in scene.frames if f.time == 4] for scene in scenes]


def test_every_kind_of_video_is_a_recording_and_thumbnails_are_not(tmp_path):
    for name, codec in (("a.h264", "libx264"), ("b.wmv", "wmv2"), ("c.flv", "libx264")):
        write_image(write_video(tmp_path / "in" / name, 60, codec=codec).with_suffix(".jpg"))
    (tmp_path / "in/d.xyz").write_text("a format of the maker's own")
    scenes, said = prepared(tmp_path, "--with-images")
    assert [numbers(scene) for scene in scenes] == [[0, 10, 20, 30, 40]] * 3
    assert "1 file of a kind that is not read (.xyz): d.xyz." in said
    assert "3 images with the name of a video or another image: a.jpg, b.jpg, c.jpg." in said


def test_folders_of_images_beside_videos_are_named_or_taken(tmp_path, place):
    place(tmp_path / "in/preview.mp4")
    write_image(tmp_path / "in/drive/1.jpg", 1), write_image(tmp_path / "in/drive/1.png", 1)
    shutil.copy(FIXTURES / "turned-357.heic", tmp_path / "in/drive/2.HEIC")
    scenes, said = prepared(tmp_path)
    assert len(scenes) == 1 and "(--with-images takes them): drive." in said
    assert numbers(prepared(tmp_path, "--with-images", "--max-side", 160)[0][0]) == [1, 357]


def test_links_are_followed_once_and_clutter_is_named(tmp_path, place):
    for name in ("in/z/a.mp4", "in/@eaDir/a.mp4/film.mp4", "in/$RECYCLE.BIN/1.mp4", "in/old/clips/1.mp4"):
        place(tmp_path / name)
    place(tmp_path / "disk/b.mp4"), (tmp_path / "in/old/search.json").touch()
    for name, target in (("linked", "disk"), ("again", "in/z"), ("loop", "in"), ("up", ".")):
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    scenes, said = prepared(tmp_path)
    assert [scene.drive for scene in scenes] == ["linked/b.mp4", "z/a.mp4"]
    assert all(
        names in said for names in (": $RECYCLE.BIN, @eaDir.", ": again, loop, up.", "search.json: old.")
    )


@pytest.mark.parametrize(
    "names",
    [
        ["1620000001.0", "1620000001.25", "1620000001.5", "1620000001.75", "1620000002"],
        ["t_9.95", "t_10.125", "t_10.2"],
        ["1.1", "1.2", "1.10", "1.11", "2.1"],
        ["2024.1.5", "2024.1.25"],
        ["frame2", "Frame10"],
    ],
)
def test_images_are_in_the_order_that_their_names_mean(names):
    assert [path.stem for path in in_time_order(Path(f"{name}.png") for name in names[::-1])] == names


def test_names_that_are_times_tell_the_rate(tmp_path):
    for number in range(5):
        write_image(tmp_path / f"in/{1620000001 + number / 4}.png", number)
    scenes, said = prepared(tmp_path)
    assert numbers(scenes[0]) == [0, 1, 2, 3, 4] and "give --image-rate 4" in said
    assert "--image-rate" not in prepared(tmp_path, "--image-rate", 4)[1]


@pytest.mark.parametrize(
    ("front", "rear"),
    [
        ("Front/turn left.mp4", "Rear/turn left.mp4"),
        ("trip_front.mp4", "trip_rear.mp4"),
        ("day/2024-01-05_12-00-00-front.mp4", "day/2024-01-05_12-00-00-rear.mp4"),
        ("2024_0105_120000_007F.MP4", "2024_0105_120000_008R.MP4"),
        ("20240105_120000_NF.mp4", "20240105_120000_NR.mp4"),
        ("Front/NO20240105-120000-000001F.MP4", "Rear/NO20240105-120000-000001R.MP4"),
        ("Movie_F/20240105120000_F.mp4", "Movie_R/20240105120000_R.mp4"),
        ("240105_120000_001_FH.MP4", "240105_120000_001_RH.MP4"),
        ("Front/FILE0001F.MP4", "Rear/FILE0001R.MP4"),
        ("FILE0001_F.MP4", "FILE0001_R.MP4"),
        ("F/b.mp4", "R/b.mp4"),
        ("FrontCamera/f.mp4", "RearCamera/f.mp4"),
    ],
)
def test_cameras_are_named_and_joined_on_request(tmp_path, place, front, rear):
    place(tmp_path / "in" / front), place(tmp_path / "in" / rear, 500)
    scenes, said = prepared(tmp_path)
    assert last_moments(scenes) == [[("front", 40)], [("rear", 540)]] and "--cameras all" in said
    scenes, _ = prepared(tmp_path, "--cameras", "all")
    assert last_moments(scenes) == [[("front", 40), ("rear", 540)]]
    assert [frame.time for frame in scenes[0].frames] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_a_letter_that_ends_a_name_by_chance_is_no_camera(tmp_path):
    names = ("b.mp4", "f.mp4", "r.mp4", "take_b.mp4", "take_f.mp4", "x1r.mp4", "Front/b.mp4", "Front/f.mp4")
    found = with_cameras([Footage(name, tmp_path / name) for name in names], "in", None)
    assert {one.camera for one in found} == {"front"}


@pytest.mark.parametrize("pattern", ["{camera}_{n}", "{n}-{camera}"])
def test_two_cameras_images_in_one_folder_are_not_one_recording(tmp_path, pattern):
    for n in range(5):
        for camera, first in (("front", 0), ("rear", 500)):
            write_image(tmp_path / "in" / f"{pattern.format(camera=camera, n=n)}.png", first + n)
    scenes, said = prepared(tmp_path)
    assert last_moments(scenes) == [[("front", 4)], [("rear", 504)]] and "2 series of images" in said
    assert last_moments(prepared(tmp_path, "--cameras", "all")[0]) == [[("front", 4), ("rear", 504)]]


@pytest.mark.parametrize(
    ("names", "sizes"),
    [
        ("cover monday_1 monday_2 monday_3 tuesday_1 tuesday_2", [1, 3, 2]),
        ("1_left 2_right 3_left 4_right", [4]),
        ("a1f a2c b1e b7d", [4]),
        ("van bus tram cart", [4]),
    ],
)
def test_images_are_divided_only_by_a_word_that_several_begin_with(names, sizes):
    assert list(map(len, series_in(Path(), list(map(Path, names.split()))).values())) == sizes


@pytest.mark.parametrize(
    ("stems", "gap"),
    [
        (["f1", "f2", "f3", "f40", "f41"], "1 gap, first from f3.png to f40.png"),
        ([1620000000 + n for n in (0, 1, 2, 4, 5, 6, 900)], "2 gaps, first from 1620000002.png"),
        ([0, 30, 60, 90], None),
        ([20240105120058, 20240105120059, 20240105120100, 20240105120101], None),
    ],
)
def test_a_gap_in_the_images_numbers_is_named(stems, gap, capsys):
    check_spacing([Path(f"{stem}.png") for stem in stems], 1)
    said = capsys.readouterr().err
    assert (gap in said and "--image-rate" not in said) if gap else not said


def test_cameras_by_ones_own_words_and_recordings_that_lack_one(tmp_path, place):
    for name in ("cam0/a", "cam0/b", "cam1/a", "cam2/a"):
        place(tmp_path / f"in/{name}.mp4", 500 * (name == "cam1/a"))
    (tmp_path / "q.csv").write_text("file,question\ncam1/a.mp4,Behind?\nb,Ahead?\n")
    scenes, said = prepared(tmp_path, "--cameras", "Front=cam0, rear=CAM1", "--questions", tmp_path / "q.csv")
    assert last_moments(scenes) == [[("front", 40), ("rear", 540)], [("front", 40)]]
    assert [scene.questions[0].question for scene in scenes] == ["Behind?", "Ahead?"]
    assert "other cameras: cam2/a.mp4." in said and "as many images: cam0/b.mp4." in said
    with pytest.raises(DriveLeoError, match="names 'cam7'"):
        prepared(tmp_path, "--cameras", "cam0,cam7")


def test_a_word_alone_is_no_camera_and_unequal_folders_of_images_stay_apart(tmp_path, place):
    place(tmp_path / "in/left/a.mp4"), place(tmp_path / "in/back to work/a.mp4")
    place(tmp_path / "in/rear-end crash.mp4")
    assert last_moments(prepared(tmp_path)[0]) == [[("front", 40)]] * 3
    for number in range(11):
        write_image(tmp_path / f"images/{'front' if number < 5 else 'rear'}/{number}.png", number)
    scenes, said = prepared(tmp_path, "--cameras", "all", source="images")
    assert last_moments(scenes) == [[("front", 4)], [("rear", 9)]] and "2 recordings will lack" in said


def test_the_first_stream_is_taken_and_the_others_on_request(tmp_path, place):
    small = write_video(tmp_path / "small.mp4", 60, crf="40")
    large = place(tmp_path / "large.mp4", 500)
    with av.open(str(tmp_path / "two.mp4"), "w") as both, av.open(small) as first, av.open(large) as second:
        streams = [both.add_stream_from_template(one.streams.video[0]) for one in (first, second)]
        for one, stream in zip((first, second), streams, strict=True):
            for packet in filter(lambda packet: packet.size, one.demux()):
                packet.stream = stream
                both.mux(packet)
    scenes, said = prepared(tmp_path, source="two.mp4")
    assert last_moments(scenes) == [[("front", 40)]] and "--cameras stream2" in said
    (second,), _ = prepared(tmp_path, "--cameras", "rear=stream2", source="two.mp4")
    assert last_moments([second]) == [[("rear", 540)]] and second.recording is None
    scenes, _ = prepared(tmp_path, "--cameras", "all", source="two.mp4")
    assert last_moments(scenes) == [[("front", 40), ("stream2", 540)]]


def test_clips_in_a_damaged_stretch_are_left_out_and_it_is_named_once(tmp_path):
    path = write_video(tmp_path / "a.mkv", noisy=True)
    size = len(content := bytearray(path.read_bytes()))
    content[size * 4 // 10 : size * 6 // 10] = bytes(size * 6 // 10 - size * 4 // 10)
    path.write_bytes(content)
    with pytest.raises(DriveLeoError, match=r"a\.mkv is damaged from .*--skip-bad"):
        prepare_video(path, tmp_path)
    done = prepare_video(path, tmp_path, skip_bad=True)
    assert [numbers(scene)[0] for scene in read_scenes(done["scenes"])] == [0, 150] and len(done.skipped) == 1


def test_clips_come_a_recording_at_a_time_and_the_output_is_no_footage(tmp_path, place):
    for name in (*"abcdef", "out/clips/event"):
        place(tmp_path / f"{name}.mp4")
    cutting = Cutting(frames=2, every=4, from_start=True, workers=1)
    clips = iter_clips(tmp_path, tmp_path / "out", cutting, BadInput(False))
    assert [numbers(next(clips)) for _ in range(2)] == [[0], [30, 40]]
    assert len(list((tmp_path / "out/frames").iterdir())) <= 2
    assert len(list(clips)) == 10
