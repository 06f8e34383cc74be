"""Scenes whose frames can be told apart by colour, and a real model that a test can hold still."""

import copy
import threading
import uuid
from contextlib import closing
from pathlib import Path

import av
import numpy as np
from PIL import Image

from drive_leo.apps.dashboard.replay.actions import TakeUpload
from drive_leo.apps.dashboard.replay.asking import Ask
from drive_leo.apps.dashboard.saving.actions import Save
from drive_leo.inference.interface import frames_in
from drive_leo.predictions import Prediction, write_predictions
from drive_leo.scenes import Frame, Question, Recording, Scene, read_scenes, write_scenes

WAIT = 60
MARKUP = (
    'Is <c1,CAM_FRONT,1321.7,495.0> **near** <img src=x onerror="window.broken=1"> ${1+1} {{value}} $x$ `y`?'
)
COLOURS = [(220, 30, 30), (30, 200, 30), (30, 30, 220), (220, 220, 30), (30, 210, 210), (210, 30, 210)]
CAMERAS = ["front_left", "front", "front_right", "back_left", "back", "back_right"]


def picture(path, colour, size=(128, 72)):
    Image.new("RGB", size, colour).save(path)
    return str(path)


def nearest_colour(pixel):
    return int(np.abs(np.array(COLOURS) - np.array(pixel[:3], int)).sum(1).argmin())


def make_video(path, seconds=6, rate=10, codec="mpeg4", size=(128, 72)):
    """A video whose second number n has colour number n, in a codec that browsers do not play."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate, width=size[0], height=size[1])
        for number in range(seconds * rate):
            pixels = np.full((*size[::-1], 3), COLOURS[number // rate % len(COLOURS)], np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        file.mux(stream.encode())
    return str(path)


def played(path):
    with av.open(str(path)) as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        return [(frame.time, frame.to_image()) for frame in file.decode(stream)]


def colours_at(path, times):
    frames = played(path)
    shown = ([image for start, image in frames if start <= time][-1] for time in times)
    return [nearest_colour(image.getpixel((image.width // 2, image.height // 2))) for image in shown]


def make_scenes(folder):
    stills = [picture(folder / f"{number}.png", colour) for number, colour in enumerate(COLOURS)]
    (folder / "private.png").write_text("not a picture")

    def clip(*numbers):
        return tuple(Frame(stills[number], float(number)) for number in numbers)

    junction = (
        Question("light", "Is the light red?", ("Yes, it is red.", "Yes.")),
        Question("why", "Why?", ("Because of the crossing.",), parent="light"),
        Question("markup", MARKUP, ("<b>No</b>, it is _far_.",)),
    )
    ahead = (Question("van", "Is there a van ahead?", ("No.",)),)
    scenes = [
        Scene("junction", clip(0, 1, 2, 3, 4), junction, drive="monday"),
        Scene("motorway", clip(2, 3, 4), ahead, recording=Recording(make_video(folder / "drive.avi"), 2, 4)),
        Scene("surround", tuple(Frame(stills[n], 0.0, CAMERAS[n]) for n in (4, 1, 5, 0, 3, 2)), ahead),
        Scene("unreadable", (Frame(str(folder / "private.png")),), ahead),
    ]
    write_scenes(folder / "scenes.jsonl", scenes)
    return folder / "scenes.jsonl"


def make_predictions(folder):
    """The first file gets the light right and the motorway wrong; the second, the other way round."""
    keys = [("junction", "light"), ("junction", "markup"), ("motorway", "van"), ("surround", "van")]
    answers = {
        "first": [("Yes.", 0.7), (MARKUP, None), ("Yes, a white one.", 0.9), ("No.", 0.1)],
        "second": [("No.", None), (MARKUP, None), ("No.", None), ("no", None)],
    }
    for name, given in answers.items():
        rows = [Prediction(*key, *answer) for key, answer in zip(keys, given, strict=True)]
        write_predictions(folder / f"{name}.csv", rows)
    return [folder / f"{name}.csv" for name in answers]


def watch(engine):
    """A copy of a real engine that records its calls, and stops at its first word unless `running`."""
    model = copy.copy(engine)
    model.encoded, model.queries, model.tokens, model.running = [], [], 0, threading.Event()
    model.running.set()

    def encode(scene, **options):
        model.encoded.append(frames_in(scene))
        return engine.encode(scene, **options)

    def generate(scene, query):
        model.queries.append(query)
        with closing(engine.generate(scene, query)) as answers:
            for answer in answers:
                model.tokens += 1
                yield answer
                assert not (answer.reasoning or answer.text).strip() or model.running.wait(WAIT)

    model.encode, model.generate = encode, generate
    return model


def asked(workspace, question, scene="junction", **more):
    """The turn that a page would hold once the reply has ended."""
    turn = {}
    for news in Ask(**{"subject": {"scene": scene}, "question": question} | more).news(workspace):
        turn |= news | {"reasoning": turn.get("reasoning", "") + news.get("more_reasoning", "")}
    return turn


def change(scene, question, answer, **more):
    return {
        "subject": {"scene": scene},
        "question": question,
        "answer": answer,
        "token": uuid.uuid4().hex,
    } | more


def save(workspace, scene, question, answer, source="user", by=None, **more):
    changes = [change(scene, question, answer, source=source, **more)]
    return Save(changes=changes).by(by).run(workspace)["results"][0]


def send_upload(workspace, *files, name=None):
    """As a page does it, in parts that end anywhere. Returns the upload's name."""
    name, content = name or uuid.uuid4().hex, b"".join(Path(file).read_bytes() for file in files)
    taking = TakeUpload(
        name=name, files=[{"name": Path(f).name, "size": Path(f).stat().st_size} for f in files]
    )
    while not (reply := taking.run(workspace))["ready"]:
        workspace.uploads.add(name, reply["received"], content[reply["received"] :][: len(content) // 3 + 1])
    return name


def saved(path):
    scenes = read_scenes(path) if path.exists() else []
    return {f"{s.id}/{q.id}": (*q.answers, q.source) for s in scenes for q in s.questions}
