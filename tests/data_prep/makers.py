"""Small data sets for the tests, and videos whose frames carry their own number."""

import json
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

from drive_leo.data_prep.commands import app
from drive_leo.data_prep.nuscenes.prepare import CAMERAS
from drive_leo.media.video import frames_or_damage
from tests import places

FIXTURES = places.FIXTURES / "data"
SHARED = places.SHARED / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real data in ../shared is absent")
BITS = 10
AT_ORIGIN = {"translation": [0, 0, 0], "rotation": [1, 0, 0, 0]}
FORWARDS, BACKWARDS = [0.5, -0.5, 0.5, -0.5], [0.5, -0.5, -0.5, 0.5]
# What stands around the car: its category, metres ahead, visibility and attributes.
AROUND = [
    ("vehicle.car", 20, "4", ["vehicle.moving"]),
    ("vehicle.car", 12, "4", ["vehicle.parked"]),
    ("vehicle.car", -8, "4", ["vehicle.moving"]),
    ("human.pedestrian.adult", 15, "4", []),
    ("human.pedestrian.adult", 15, "1", []),
    ("vehicle.truck", 60, "4", []),
]


def run(*arguments):
    """A command, in this process. Its errors are raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def numbered(number):
    """The number in binary, as bars across the upper half; the lower half is grey."""
    pixels = np.full((64, 16 * BITS, 3), 128, np.uint8)
    pixels[:32] = np.repeat([255 * (number >> bit & 1) for bit in range(BITS)], 16)[None, :, None]
    return pixels


def number_of(image):
    image = image if isinstance(image, Image.Image) else Image.open(image)
    assert image.width > image.height
    pixels = np.asarray(image.convert("L").resize((BITS, 4), Image.Resampling.BOX))
    assert abs(int(pixels[3].mean()) - 128) < 20, "the picture is not upright"
    return sum(1 << bit for bit in range(BITS) if pixels[0, bit] > 128)


def write_video(
    path,
    count=200,
    *,
    codec="libx264",
    rate=10,
    ticks=None,
    rotation=0,
    numbers=None,
    noisy=False,
    muxing=None,
    **options,
):
    """`ticks` are the frames' timestamps, in frames. With `rotation`, they are stored turned."""
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0)
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, rate, options={"g": "25", **options})
        stream.height, stream.width = np.rot90(numbered(0), rotation // 90).shape[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for index, tick in enumerate(ticks or range(count)):
            pixels = np.rot90(numbered(numbers[index] if numbers else index), -rotation // 90)
            if noisy:
                pixels[32:48] = noise.integers(0, 256, (16, 16 * BITS, 1))
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def frames_at(path, times):
    """The frame on screen at each of the times, in the order given."""
    rising = sorted(set(times))
    images = dict(zip(rising, frames_or_damage(path, rising), strict=True))
    return [images[time] for time in times]


def trim_video(source, target, seconds):
    """As `ffmpeg -ss SECONDS -c copy` does: the frames before the cut stay in the file, hidden."""
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size:
                shift = round(seconds / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                new.mux(packet)
    return target


def write_image(path, number=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(numbered(number)).save(path)
    return path


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def lingoqa_row(segment, name="q", answer="Yes.", split="val", **changes):
    images = [f"images/{split}/{segment}/{index}.jpg" for index in range(5)]
    row = {"question_id": name, "segment_id": segment, "images": images, "question": f"Is it {name}?"}
    return row | {"answer": answer} | changes


def write_lingoqa(root):
    """Each frame carries ten times its segment's id, plus its place."""
    tables = {
        "action/train": [lingoqa_row(s, q, split="train") for q in "ab" for s in ("01", "02")],
        "scenery/train": [lingoqa_row("03", "c", split="train"), lingoqa_row("01", "d", split="train")],
        "evaluation/val": [lingoqa_row("04", q, answer) for answer in ("None", "1") for q in "ef"],
    }
    for name, rows in tables.items():
        table = write_rows(root / f"{name}.parquet", rows)
        for row in rows:
            for index, image in enumerate(row["images"]):
                write_image(table.parent / image, 10 * int(row["segment_id"]) + index)
    return root


def image_record(sample, sensor, name):
    links = {"sample_token": sample, "calibrated_sensor_token": sensor, "ego_pose_token": "pose"}
    links |= {"prev": "", "next": ""}
    return {"token": name, "filename": name, "is_key_frame": True, "width": 1600, "height": 900, **links}


def write_nuscenes(root):
    """Ten key frames at 2 Hz in each of two official scenes. An image carries its key frame's number."""
    names = {"scene-0061": 0, "scene-0103": 100}
    samples = [
        {"token": str(first + n), "scene_token": scene, "timestamp": (first + n) * 500_000 + n % 3 * 40_000}
        for scene, first in names.items()
        for n in reversed(range(10))
    ]
    lens = {"translation": [0, 0, 1.5], "camera_intrinsic": [[1200, 0, 800], [0, 1200, 450], [0, 0, 1]]}
    tables = {
        "attribute": [{"token": name, "name": name} for name in ("vehicle.moving", "vehicle.parked")],
        "category": [{"token": kind, "name": kind} for kind in {thing[0] for thing in AROUND}],
        "instance": [{"token": kind, "category_token": kind} for kind in {thing[0] for thing in AROUND}],
        "visibility": [{"token": "1", "level": "v0-40"}, {"token": "4", "level": "v80-100"}],
        "sensor": [{"token": camera, "channel": camera, "modality": "camera"} for camera in CAMERAS],
        "calibrated_sensor": [
            {
                "token": name,
                "sensor_token": name,
                "rotation": BACKWARDS if "BACK" in name else FORWARDS,
                **lens,
            }
            for name in CAMERAS
        ],
        "ego_pose": [{"token": "pose", **AT_ORIGIN}],
        "log": [{"token": "log"}],
        "map": [{"token": "map", "log_tokens": ["log"], "filename": "maps/absent.png"}],
        "scene": [{"token": name, "name": name} for name in names],
        "sample": [sample | {"prev": "", "next": ""} for sample in samples],
        "sample_data": [
            image_record(s["token"], c, f"samples/{c}/{s['token']}.jpg") for s in samples for c in CAMERAS
        ],
        "sample_annotation": [
            {"token": f"box{n}", "sample_token": "9", "instance_token": kind, "visibility_token": visibility}
            | {"attribute_tokens": states, "size": [1, 1, 1], **AT_ORIGIN, "translation": [ahead, 0, 1.0]}
            for n, (kind, ahead, visibility, states) in enumerate(AROUND)
        ],
    }
    for name, rows in tables.items():
        write_json(root / f"v1.0-mini/{name}.json", rows)
    for record in tables["sample_data"]:
        write_image(root / record["filename"], int(record["sample_token"]))
    return root


def numbers(scene):
    return [number_of(frame.path) for frame in scene.frames]
