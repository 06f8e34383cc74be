"""A car that drives a circle, for which the state and the waypoints have closed forms."""

import ast
import csv
import json
import math
import shutil
from datetime import UTC, datetime, timedelta

import av
import numpy as np
import pytest

from drive_leo.data_prep.split import split_scenes
from drive_leo.data_prep.telemetry.plans import command, manoeuvre
from drive_leo.data_prep.telemetry.track import Series, Track
from drive_leo.data_prep.video import Cutting, Telemetry, prepare_video
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import read_scenes
from tests.data_prep.makers import SHARED, needs_shared, run, write_video

SPEED, RADIUS, FACING = 8.0, 40.0, 2.9
TURNING = SPEED / RADIUS
START = datetime(2024, 1, 5, 11, tzinfo=UTC)
AHEAD = [(RADIUS * math.sin(TURNING * n / 2), RADIUS * (1 - math.cos(TURNING * n / 2))) for n in range(1, 7)]
TENTHS = [n / 10 for n in range(121)]


def pose(time):
    heading = FACING + TURNING * time
    return RADIUS * math.sin(heading), -RADIUS * math.cos(heading), heading


def on_globe(time):
    """At 45 degrees north, a degree is 111,132 m along a meridian and 78,847 m along the parallel."""
    x, y, _ = pose(time)
    return f"{45 + y / 111_132:.9f}", f"{7 + x / 78_847:.9f}"


def plain(time):
    x, y, heading = pose(time)
    return f"{time:.3f},{SPEED},{x:.3f},{y:.3f},{math.degrees(heading):.3f}"


def table(header="time,speed_mps,x_m,y_m,heading_deg", row=plain, times=TENTHS):
    return "\n".join([header, *map(row, times)]) + "\n"


def gpx(times):
    points = "".join(
        '<trkpt lat="{}" lon="{}"><time>{}</time></trkpt>'.format(
            *on_globe(time), (START + timedelta(seconds=time)).isoformat().replace("+00:00", "Z")
        )
        for time in times
    )
    return f'<gpx xmlns="http://www.topografix.com/GPX/1/1"><trk><trkseg>{points}</trkseg></trk></gpx>'


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("drive") / "a.mp4", 25, rate=2)


@pytest.fixture
def prepared(video, tmp_path):
    def prepared(text, name="log.csv", source=video, **options):
        (tmp_path / name).write_text(text)
        log, cutting = Telemetry(tmp_path / name, **options), Cutting(frames=2, every=1)
        done = prepare_video(source, tmp_path / "out", cutting, telemetry=log, overwrite=True)
        return read_scenes(done["scenes"])

    return prepared


def waypoints(scene):
    return np.array(ast.literal_eval(scene.questions[0].answers[0]))


def compass(time):
    return (90 - math.degrees(pose(time)[2])) % 360


def dated(time):
    return (START + timedelta(seconds=time)).strftime("%d.%m.%Y %H:%M:%S.%f")


LOGS = {
    "plain": table(),
    "semicolons": "Drive 1\n\n" + table().replace(",", ";").replace(".", ","),
    "newest first": table(times=TENTHS[::-1]),
    "positions alone": table("T (ms),East,North", lambda t: "{:.0f},{},{}".format(t * 1000, *pose(t))),
    "radians": table("t,x,y,yaw", lambda t: "{},{},{},{}".format(t, *pose(t)[:2], pose(t)[2] % math.tau)),
    "gps": table(
        "Date/Time,Latitude,Longitude,Speed,Heading",
        lambda t: "{},{},{},{},{}".format(dated(t), *on_globe(t), SPEED * 3.6, compass(t)),
    ),
    "can": table("timestamp,Speed [mph],yaw_rate_rps", lambda t: f"{1.7e15 + t * 1e6:.0f},17.8955,{TURNING}"),
    "two sensors": table(
        "time,speed_mps,x,y", lambda t: f"{t},8,,\n{t},,{pose(t)[0]},{pose(t)[1]}\n{t + 0.05},NaN,,"
    ),
    "gopro": table(
        "cts,date,GPS (Lat.) [deg],GPS (Long.) [deg],GPS (2D speed) [m/s]",
        lambda t: "{},{},{},{},8".format(t * 1000, dated(t + 99), *on_globe(t)),
    ),
    "rows of units": table(
        "Format,3\ntimestamp,latitude,longitude,speed,speed\nunix time,deg,deg,m/s,m/s\n,100: gps,,,calc",
        lambda t: "{},{},{},8,0".format(1.7e9 + t, *on_globe(t)),
    ),
    "ros": table(
        "%time,field.pose.position.x,field.pose.position.y", lambda t: "{},{},{}".format(t, *pose(t))
    ),
    "a phone": table(
        "time,x,y,lat,lon,speed",
        lambda t: "{},0.1,9.8,{} N,{} E,{}".format(t, *on_globe(t), -1 if t == 5 else 8),
    ),
    "a clock of twelve hours": table(
        "Date,Time,x,y", lambda t: "1/15/2024,1:00:{:06.3f} PM,{},{}".format(t, *pose(t))
    ),
    "months by name": table(
        "Device Time,x,y", lambda t: "05-Jan-2024 13:00:{:06.3f},{},{}".format(t, *pose(t))
    ),
    "json": json.dumps(
        {
            "gyro": [{"timestamp": 0, "x": 0, "y": 0}],
            "locations": [
                dict(zip(("timestamp", "lat", "lon"), (t, *on_globe(t)), strict=True)) for t in TENTHS
            ],
        }
    ),
    "gpx": gpx(TENTHS),
}


@pytest.mark.parametrize("name", LOGS)
def test_every_kind_of_log_gives_the_circles_state_and_waypoints(prepared, name):
    scenes = prepared(LOGS[name], f"log.{name if name in ('gpx', 'json') else 'csv'}", plan=True)
    assert [scene.frames[-1].time for scene in scenes] == list(range(1, 10))
    for scene in scenes[1:]:
        expected = {"speed_mps": SPEED, "acceleration_mps2": 0, "yaw_rate_dps": math.degrees(TURNING)}
        assert scene.state == pytest.approx(expected, abs=0.06)
        assert waypoints(scene) == pytest.approx(np.array(AHEAD), abs=0.04)
        assert scene.questions[1].answers == ("Turn left, at a steady speed.",)
    assert [reading.time for reading in scenes[4].telemetry] == [4, 4.25, 4.5, 4.75, 5]
    assert scenes[4].telemetry[-1].state == scenes[4].state


@pytest.mark.parametrize("header", ["time,speed_mps,x_m,y_m,heading_deg", "time,a,x_m,y_m,b"])
def test_nothing_after_the_last_frame_reaches_the_state(prepared, header):
    times = [0.3 + 0.4 * n for n in range(30)]

    def swerving(time):
        x, y, heading = pose(time)
        late = max(0, time - 5)
        return f"{time},{SPEED + late / 2},{x + late},{y - late},{math.degrees(heading) + 2 * late}"

    straight, swerved = (prepared(table(header, row, times), plan=True)[4] for row in (plain, swerving))
    assert straight.frames[-1].time == 5 and len(straight.state) == 3
    assert (straight.state, straight.telemetry) == (swerved.state, swerved.telemetry)
    assert abs(waypoints(straight) - waypoints(swerved)).max() > 1


def test_only_controls_and_what_is_asked_for_join_the_state(prepared, capsys):
    text = table("time,speed_mps,x,y,yaw,Gear,Brake,next turn", lambda t: f"{plain(t)},D,{t > 2},left")
    first, _, third, *_ = prepared(text)
    assert list(first.state)[3:] == ["gear", "brake"] and "ignoring 'next turn'" in capsys.readouterr().err
    assert (first.state["brake"], third.state["brake"], first.questions) == (False, True, ())
    state = prepared(text, state_columns=["Next turn"], command=True)[0].state
    assert (state["next_turn"], state["command"]) == ("left", "turn left")


def test_a_gap_is_named_and_never_bridged(prepared, capsys):
    text = table(times=[time for time in TENTHS if not 5.2 < time < 7.5])
    assert [scene.frames[-1].time for scene in prepared(text) if not scene.state] == [6, 7]
    said = capsys.readouterr().err
    assert "1 gap in a.mp4, left open: 5.2 to 7.5 s" in said and "No state for 2 scenes" in said
    assert [scene.frames[-1].time for scene in prepared(text, plan=True)] == [1, 2, 8, 9]
    assert "Left out 8 clips with no plan" in capsys.readouterr().err


def test_dashcam_files_find_their_place_in_a_track_in_utc(prepared, video, tmp_path):
    (source := tmp_path / "in").mkdir()
    for name in ("2024_0105_120005_001F.MP4", "2024_0105_120006_002R.MP4", "2024_0105_120030_003F.MP4"):
        shutil.copy(video, source / name)
    text = table("time,speed_mps", lambda t: f"{START.timestamp() + t},{t}", range(60))
    speeds = [scene.state["speed_mps"] for scene in prepared(text, source=source)[::12]]
    assert speeds == [6, 7, 31]
    hours = table("time,speed_mps", lambda t: f"{START.timestamp() + t},{t / 100}", range(0, 4000, 2))
    with pytest.raises(DriveLeoError, match="several time zones; give --telemetry-start"):
        prepared(hours, source=source)
    assert prepared(hours, source=source, start="2024-01-05T12:00:05+00:00")[0].state["speed_mps"] == 36.06


def test_a_video_with_no_date_in_its_name(prepared, video, tmp_path):
    text = table("time,speed_mps", lambda t: f"{START.timestamp() + t},{t}", range(60))
    with pytest.raises(DriveLeoError, match=r"nothing tells when a\.mp4 starts.* 2024-01-05T11:00:00Z"):
        prepared(text)
    assert prepared(text, start="2024-01-05T11:00:10Z")[0].state["speed_mps"] == 11
    with av.open(video) as old, av.open(tmp_path / "b.mp4", "w") as new:
        new.metadata["creation_time"] = "2024-01-05T11:00:20Z"
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in filter(lambda packet: packet.size, old.demux()):
            packet.stream = stream
            new.mux(packet)
    assert prepared(text, source=tmp_path / "b.mp4")[0].state["speed_mps"] == 21


def test_several_recordings_by_a_file_column_or_a_log_each(prepared, video, tmp_path):
    (source := tmp_path / "in").mkdir()
    for name, speed in (("a", 1), ("b", 2)):
        shutil.copy(video, source / f"{name}.mp4")
        (source / f"{name}.csv").write_text(table("time,speed_mps", f"{{}},{speed}".format))
    with pytest.raises(DriveLeoError, match="several recordings"):
        prepared(table(), source=source)
    by_column = prepared(table("file,time,speed_mps", "a,{0},1\nb.mp4,{0},2".format), source=source)
    assert [scene.state["speed_mps"] for scene in by_column] == [1] * 12 + [2] * 12
    run(
        "prepare",
        "video",
        source,
        "--out",
        tmp_path / "out",
        "--telemetry",
        source,
        "--frames",
        2,
        "--every",
        1,
    )
    assert read_scenes(tmp_path / "out/scenes.jsonl") == by_column


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("when,speed_mps,x,y,yaw"), "no column of times"),
        (table("time,a,b,c,d"), "no speed and no position"),
        (table("time,speed_mps,b,c,d"), "no positions, which --plan"),
        (table("time,speed_kmh,x,y,yaw"), "3.6 times as fast"),
        (table("time,speed_mps", lambda t: f"{t * 1000},8"), "a sample every 100 s"),
        (table(times=TENTHS * 2), "line 123: the time goes back by 12 s"),
        (table(times=[time + 500 for time in TENTHS]), "runs from 500 to 512, but a.mp4 starts at 0"),
        (table(times=TENTHS[:25]), "No clip has a plan"),
        (table().replace("0.300,8.0", "0.300,fast"), "line 5: 'fast' is not a number"),
        ('time,speed_mps\n0,"1,234"\n1,2\n', "could hold thousands or a fraction"),
        ("time,speed_mps\n01/02/2024 12:00:00,1\n", "either way round"),
        ("time,speed_mps\n", "fewer than two samples"),
        (gpx([0, 1])[:-9], "not a readable GPX file"),
        ('<gpx><trk><trkseg><trkpt lat="1" lon="2"/></trkseg></trk></gpx>', "point 1 has no time"),
    ],
    ids=lambda value: value[:25],
)
def test_a_log_that_cannot_be_trusted_is_refused(prepared, text, message):
    with pytest.raises(DriveLeoError, match=message):
        prepared(text, "log.gpx" if text.startswith("<") else "log.csv", plan=True)


@pytest.mark.parametrize(
    ("first", "last", "degrees", "words", "order"),
    [
        (0, 0, 0, "Stay stopped.", "go straight"),
        (0, 4, 0, "Go straight, moving off.", "go straight"),
        (1, 0, 0, "Go straight, coming to a stop.", "go straight"),
        (12, 8, -15, "Bear right, slowing down.", "turn right"),
        (4, 7, 60, "Turn left, speeding up.", "turn left"),
        (-2, -2, 0, "Reverse.", "go straight"),
    ],
)
def test_the_manoeuvre_in_words(first, last, degrees, words, order):
    times, heading = np.linspace(0, 3, 31), np.radians(np.linspace(0, degrees, 31))
    position = np.cumsum(np.linspace(first, last, 31) * np.exp(1j * heading)) / 10
    ahead = Track(Series(times, position), Series(times, heading)).ahead(0)
    assert (manoeuvre(ahead), command(ahead)) == (words, order)


def test_a_course_that_spins_at_a_standstill_does_not_turn_the_path():
    times = np.arange(100) / 10
    speed = np.where((times > 2) & (times < 6), 0.0, 5.0)
    course = np.where(speed == 0, np.random.default_rng(0).uniform(-3, 3, 100), 0)
    track = Track(Series(times, np.cumsum(speed) / 10 + 0j), Series(times, course), Series(times, speed))
    assert track.ahead(5).waypoints[-1] == (10.5, 0) and track.state_at(5)["yaw_rate_dps"] == 0


def test_a_split_by_time_keeps_a_plans_seconds_from_the_later_side(prepared, tmp_path):
    prepared(table(), plan=True)
    done = split_scenes(tmp_path / "out/scenes.jsonl", tmp_path / "out", val=0.2, gap=0)
    train, val = read_scenes(done["train"]), read_scenes(done["val"])
    assert train[-1].frames[-1].time + 3 < val[0].frames[0].time


@needs_shared
def test_the_real_drive(tmp_path):
    log = SHARED / "kitti/telemetry.csv"
    run(
        "prepare",
        "video",
        SHARED / "kitti/drive",
        "--out",
        tmp_path,
        "--telemetry",
        log,
        "--plan",
        "--every",
        1,
    )
    scenes = {scene.frames[-1].time: scene for scene in read_scenes(tmp_path / "scenes.jsonl")}
    assert list(scenes) == list(range(4, 44))
    times, speeds, xs, ys, headings = np.array(list(csv.reader(log.read_text().splitlines()))[1:], float).T
    for now, scene in scenes.items():
        shown = int(scene.frames[-1].path[-14:-4])
        assert times[shown] <= now + 0.001 < times[shown + 1]
        assert scene.state["speed_mps"] == pytest.approx(speeds[shown], abs=0.0051)
        angle, later = math.radians(np.interp(now, times, headings)), now + np.arange(7) / 2
        path = np.stack([np.interp(later, times, xs), np.interp(later, times, ys)], axis=1)
        turned = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        assert waypoints(scene) == pytest.approx((path[1:] - path[0]) @ turned, abs=0.0051)
    assert scenes[21].questions[1].answers[0].startswith("Turn left")
    assert scenes[42].questions[1].answers == ("Stay stopped.",)
