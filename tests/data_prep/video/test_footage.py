"""Finding recordings and their cameras in folders as people really have them."""

import shutil
from pathlib import Path

import av
import pytest

from drive_leo.data_prep.common.paths import in_time_order
from drive_leo.data_prep.common.results import BadInput
from drive_leo.data_prep.split import split_scenes
from drive_leo.data_prep.video import Cutting, iter_clips, prepare_video
from drive_leo.data_prep.video.cameras import with_cameras
from drive_leo.data_prep.video.footage import Footage
from drive_leo.data_prep.video.image_names import series_in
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


@pytest.mark.parametrize(
    "name",
    [
        lambda n: f"{1620000001 + n / 4}",
        lambda n: f"log-2018-08-01-15-16-36__CAM__{1620000001_000000 + n * 250_000}",
        lambda n: f"{1620000001_000000000 + n * 250_000_000}",
        lambda n: f"IMG_20240105_1200{n // 4:02}_{n % 4 * 250:03}",
    ],
)
def test_names_that_are_times_time_the_images(tmp_path, name):
    for number in range(17):
        write_image(tmp_path / f"in/{name(number)}.png", number)
    assert list(map(numbers, prepared(tmp_path)[0])) == [[0, 4, 8, 12, 16]]
    assert numbers(prepared(tmp_path, "--image-rate", 2)[0][0]) == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(
    ("listing", "folder", "line"),
    [
        ("timestamps.txt", "data", lambda time: f"2011-09-26 13:08:{10 + time:012.9f}"),
        ("times.txt", "image_0", lambda time: f"{time:e}"),
        ("day/timestamps.txt", "day", lambda time: f"{round((1.6e9 + time) * 1e3)}"),
    ],
)
def test_a_list_of_times_beside_the_images_times_them(tmp_path, listing, folder, line):
    for number in {*range(15)} - {5}:
        write_image(tmp_path / f"in/{folder}/{number:06}.png", number)
    (path := tmp_path / "in" / listing).write_text("".join(f"{line(0.2 * n)}\n" for n in range(15)))
    scenes, said = prepared(tmp_path, "--frames", 3)
    assert list(map(numbers, scenes)) == [[0, 4, 10]] and "Passed over" not in said
    path.write_text(line(0))
    with pytest.raises(DriveLeoError, match="has 1 time for 14 images"):
        prepared(tmp_path)


def test_images_far_apart_keep_their_times_and_none_repeats(tmp_path):
    for number, second in enumerate((0, 9, 20, 31, 40, 50)):
        write_image(tmp_path / f"in/{1620000000 + second}.png", number)
    scenes, _ = prepared(tmp_path, "--frames", 3)
    assert list(map(numbers, scenes)) == [[0, 1, 2], [3, 4, 5]]
    assert [frame.time for frame in scenes[1].frames] == [31, 40, 50]


def test_cameras_whose_images_have_times_are_joined_by_them(tmp_path):
    for number in range(12):
        write_image(tmp_path / f"in/CAM_FRONT/{1620000000_000 + 500 * number}.png", number)
        if number > 1:
            write_image(tmp_path / f"in/CAM_BACK/{1620000000_030 + 500 * number}.png", 500 + number)
    (scene,), _ = prepared(tmp_path, "--cameras", "all", "--frames", 3, "--every", 9)
    front, back = numbers(scene)[::2], numbers(scene)[1::2]
    assert [500 + number for number in front] == back and front == [2, 4, 6]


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


@pytest.mark.parametrize("name", ["f{}".format, lambda n: 1620000000 + n])
def test_no_clip_reaches_across_a_gap_in_the_images(tmp_path, name):
    for number in (1, 2, 3, 4, 40, 41, 42):
        write_image(tmp_path / f"in/{name(number)}.png", number)
    scenes, said = prepared(tmp_path, "--frames", 3)
    assert list(map(numbers, scenes)) == [[1, 2, 3], [40, 41, 42]] and "no images from 3 to 39 s" in said
    assert [frame.time for frame in scenes[1].frames] == [39, 40, 41]


@pytest.mark.parametrize(
    "cameras",
    [
        {
            "20240105_120000_00007_N_A": "a",
            "20240105_120000_00007_N_B": "b",
            "20240105_120000_00007_N_C": "c",
        },
        {"2022_08_02_112327_E_A": "a", "2022_08_02_112327_E_B": "b"},
        {"r--0/fcamera": "front", "r--0/ecamera": "wide", "r--0/dcamera": "driver"},
        {
            "2024_0105_235959_041PF": "front",
            "2024_0106_000001_042PR": "rear",
            "2024_0105_235959_043PI": "interior",
        },
        {"2024_0105_120000_041F": "front", "2024_0105_120000_042T": "t"},
        {"NO20240105-120000-000001F": "front", "NO20240105-120000-000001B": "rear"},
        {f"20240105_120000_{name[0]}": name for name in ("front", "left", "right")}
        | {"20240105_120000_b": "rear"},
        {f"20240105_120000_{name}": name for name in ("fl", "fr", "rr")},
        {"2025_10_12_220337_00": "ch00", "2025_10_12_220337_01": "ch01"},
        {f"2024-08-19_19-06-18-{name}": name for name in ("front", "back", "left_repeater", "right_pillar")},
        {"MOVA0001": "a", "MOVB0001": "b"},
        {"DCIMA/MOVI0001": "a", "DCIMB/MOVI0001": "b"},
        {"VIDEO_F/MOV0001": "front", "VIDEO_B/MOV0001": "rear"},
        {"REC_F_20240105_120000": "front", "REC_R_20240105_120000": "rear"},
        {"VID_20240115_143025_00_001": "ch00", "VID_20240115_143025_10_001": "ch10"},
        {"FILE0001A": "a", "FILE0001B": "b"},
        {"trip": "main", "trip_rear": "rear"},
        {"trip_cam1": "cam1", "trip_cam2": "cam2"},
        {"image_02/a": "image_02", "image_03/a": "image_03"},
        {"left/a": "left", "right/a": "right"},
        {f"{name}/a": name for name in ("ring_front_center", "ring_side_left", "stereo_front_left")},
        {"a.camera_front_wide_120fov": "front_wide", "a.camera_rear_tele_30fov": "rear_tele"},
    ],
    ids=lambda cameras: next(iter(cameras)),
)
def test_cameras_of_one_car_are_one_drive_and_none_is_named_by_guess(tmp_path, cameras):
    footage = [Footage(f"{name}.mp4", tmp_path / name) for name in (*cameras, "20240105_120100")]
    *found, other = sorted(with_cameras(footage, "in", None), key=lambda one: one.name == footage[-1].name)
    assert {one.name[:-4]: one.camera for one in found} == cameras
    assert len({one.drive for one in found} - {other.drive}) == 1 and other.camera == "front"


def test_a_camera_that_starts_later_shows_the_same_second(tmp_path, place):
    place(tmp_path / "in/2024_0105_120000_041F.MP4"), place(tmp_path / "in/2024_0105_120001_042R.MP4", 500)
    (scene,), _ = prepared(tmp_path, "--cameras", "all")
    assert numbers(scene) == [10, 500, 20, 510, 30, 520, 40, 530, 50, 540]
    assert [frame.time for frame in scene.frames[::2]] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("drive", ["file", "folder"])
def test_cameras_that_are_cut_apart_stay_on_one_side_of_a_split(tmp_path, place, drive):
    for trip in range(3):
        place(tmp_path / f"in/Front/trip{trip}.mp4"), place(tmp_path / f"in/Rear/trip{trip}.mp4", 500)
    prepared(tmp_path, "--frames", 1, "--drive", drive)
    for by in ("drive", "time") if drive == "file" else ("time",):
        done = split_scenes(tmp_path / "out/scenes.jsonl", tmp_path / "out", val=0.25, by=by)
        train, val = ({s.id.partition("/")[2] for s in read_scenes(done[name])} for name in ("train", "val"))
        assert train and val and train.isdisjoint(val)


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
    scenes, said = prepared(tmp_path, "--cameras", "all", "--overwrite", source="images")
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
