"""`ask` and `predict`: their answers, resuming, tables, bad scenes and several processes."""

import csv
import json
import shutil
from dataclasses import replace

import av
import numpy as np
import psutil
import pytest
from filelock import FileLock

from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Answer, Query
from drive_leo.inference.loading import load_predictor
from drive_leo.media.video import save_clip
from drive_leo.predictions import read_predictions, read_record, record_path
from drive_leo.scenes import Frame, Question, Recording, read_scenes, write_scenes
from drive_leo.workflows.ask import ask
from drive_leo.workflows.predict import predict


class Watched:
    """A real predictor that counts the scenes it encodes, and can be interrupted after some."""

    def __init__(self, predictor, stop_after=None):
        self.predictor, self.stop_after, self.encoded = predictor, stop_after, 0

    def __getattr__(self, name):
        return getattr(self.predictor, name)

    def encode(self, *arguments, **options):
        if self.encoded == self.stop_after:
            raise KeyboardInterrupt
        self.encoded += 1
        return self.predictor.encode(*arguments, **options)


@pytest.fixture(scope="module")
def predictor(tiny_model):
    return load_predictor(tiny_model)


@pytest.fixture(scope="module")
def whole(predictor, tiny_scenes, tmp_path_factory):
    """The file of an unbroken run."""
    out = tmp_path_factory.mktemp("whole") / "run.csv"
    predict(tiny_scenes, predictor, out)
    return out


@pytest.fixture
def out(whole, tmp_path):
    """A copy of it."""
    return shutil.copytree(whole.parent, tmp_path / "copy") / whole.name


def rows_of(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def test_predict_writes_the_official_columns_and_what_each_question_gets_alone(predictor, tiny_scenes, whole):
    expected = [
        [question.id, scene.id, predictor.answer(predictor.encode(scene.frames), [question.question])[0].text]
        for scene in read_scenes(tiny_scenes)
        for question in scene.questions
    ]
    assert rows_of(whole) == [["question_id", "segment_id", "answer"], *expected]
    record = read_record(whole)
    assert (record["complete"], record["model"], record["tiles"]) == (True, predictor.describe(), {"6": 5})
    assert record["seconds"] > 0
    assert record["peak_memory"]["host"] > 50e6


def test_a_follow_up_sees_its_ancestors_with_the_models_own_answers(predictor, tiny_scenes, tmp_path):
    tree = [("a", None), ("b", "a"), ("c", None), ("d", "b")]
    questions = tuple(
        Question(name, f"Is {name} there?", ("unseen",), parent=parent) for name, parent in tree
    )
    scene = replace(read_scenes(tiny_scenes)[0], questions=questions)
    write_scenes(tmp_path / "scenes.jsonl", [scene])
    watched = Watched(predictor)
    a, b, _, d = (row.answer for row in predict(tmp_path / "scenes.jsonl", watched, tmp_path / "run.csv"))
    history = (("Is a there?", a), ("Is b there?", b))
    queries = [Query("Is b there?", history[:1]), Query("Is d there?", history), "Is d there?"]
    expected_b, expected_d, alone = (
        x.text for x in predictor.answer(predictor.encode(scene.frames), queries)
    )
    assert (b, d, watched.encoded) == (expected_b, expected_d, 1)
    assert d != alone


def test_an_interrupted_run_goes_on_where_it_stopped(predictor, tiny_scenes, whole, tmp_path, capsys):
    out = tmp_path / "run.csv"
    with pytest.raises(KeyboardInterrupt):
        predict(tiny_scenes, Watched(predictor, stop_after=2), out)
    assert (len(rows_of(out)), read_record(out)["complete"]) == (1 + 8, False)
    assert "Estimate for the remaining 4: about" in capsys.readouterr().err
    for encoded in (3, 0):
        watched = Watched(predictor)
        predict(tiny_scenes, watched, out)
        assert (watched.encoded, out.read_bytes()) == (encoded, whole.read_bytes())
        assert read_predictions(out) == read_predictions(whole)


def test_a_run_killed_after_its_last_row_is_finished_off(predictor, tiny_scenes, out):
    record_path(out).write_text(json.dumps(read_record(out) | {"complete": False}))
    predict(tiny_scenes, Watched(predictor, stop_after=0), out)
    assert read_record(out)["complete"]


@pytest.mark.parametrize("torn", [b"q3,cli", b"q3,clip4,half an ans", b'q3,clip4,"two\r\n', b"q3,clip4,\xc3"])
def test_a_torn_last_row_is_answered_again(predictor, tiny_scenes, whole, out, torn):
    out.write_bytes(out.read_bytes().partition(b"q3,clip4")[0] + torn)
    predict(tiny_scenes, predictor, out)
    assert out.read_bytes() == whole.read_bytes()


def test_a_changed_run_is_refused_and_loses_nothing(predictor, tiny_model, tiny_scenes, whole, out, tmp_path):
    write_scenes(tmp_path / "fewer.jsonl", read_scenes(tiny_scenes)[1:])
    for scenes, model, options, message in (
        (tmp_path / "fewer.jsonl", predictor, {}, "other scenes"),
        (tiny_scenes, predictor, {"control": "blind"}, "control was None"),
        (tiny_scenes, tiny_model, {"settings": {"max_new_tokens": 3}}, "max_new_tokens was 8, and is now 3"),
        (tiny_scenes, tiny_model, {"settings": {"seed": 1}}, "seed was 0"),
    ):
        with pytest.raises(DriveLeoError, match=message):
            predict(scenes, model, out, **options)
    predict(tiny_scenes, tiny_model, out, device="cpu", settings={"feature_cache": str(tmp_path / "cache")})

    record = read_record(out)
    record_path(out).write_text(json.dumps(record | {"model": record["model"] | {"weights": "retrained"}}))
    with pytest.raises(DriveLeoError, match="another model"):
        predict(tiny_scenes, predictor, out)
    with FileLock(out.with_name(".run.csv.lock")), pytest.raises(DriveLeoError, match="Another run"):
        predict(tiny_scenes, predictor, out)
    record_path(out).unlink()
    with pytest.raises(DriveLeoError, match="to say what made it"):
        predict(tiny_scenes, predictor, out)
    assert out.read_bytes() == whole.read_bytes()


def test_bad_scenes_stop_the_run_by_name_or_are_listed(predictor, tiny_scenes, tmp_path, capsys):
    first, second, third = read_scenes(tiny_scenes)[:3]
    shutil.copy(__file__, tmp_path / "broken.png")
    long = (Question("long", "z " * 9000), Question("after", "Why?", parent="long"))
    scenes, out = tmp_path / "scenes.jsonl", tmp_path / "run.csv"
    broken = replace(second, frames=(Frame(str(tmp_path / "broken.png")),))
    write_scenes(scenes, [first, broken, replace(third, questions=third.questions + long)])
    with pytest.raises(DriveLeoError, match=r"Scene 'clip1'.*broken\.png.*--skip-bad"):
        predict(scenes, predictor, out)
    assert len(rows_of(out)) == 1 + 1

    assert [row.segment_id for row in predict(scenes, predictor, out, skip_bad=True)] == ["clip0"] + [
        "clip2"
    ] * 3
    skipped = [(entry["segment_id"], entry["question_id"]) for entry in read_record(out)["skipped"]]
    assert skipped == [*(("clip1", f"q{n}") for n in range(7)), ("clip2", "long"), ("clip2", "after")]
    assert "Left out 7 questions of scene 'clip1'" in capsys.readouterr().err


def test_the_table_holds_no_formula_and_reads_back_as_it_was(predictor, tiny_scenes, tmp_path):
    texts = ["=1+1", "+1", "-1", "@A1", "'=quoted", "'tis", "Yes, it is"]
    questions = tuple(Question(f"-{n}", text) for n, text in enumerate(texts))
    recording = Recording(str(tmp_path / "drive.mp4"), 79, 83)
    scene = replace(read_scenes(tiny_scenes)[0], id="=id", questions=questions, recording=recording)
    write_scenes(tmp_path / "scenes.jsonl", [scene])
    echo = Watched(predictor)
    echo.answer = lambda _, queries: [
        Answer(q.question, 0.75 if "Yes" in q.question else None) for q in queries
    ]
    written = predict(tmp_path / "scenes.jsonl", echo, tmp_path / "run.csv")

    # A finished run can still be given a table.
    predict(tmp_path / "scenes.jsonl", predictor, tmp_path / "run.csv", table=tmp_path / "table.csv")
    header, *rows = rows_of(tmp_path / "table.csv")
    assert header[:5] == ["recording", "time", "question", "answer", "yes_probability"]
    assert rows[-1][:5] == [recording.path, "83.0", "Yes, it is", "Yes, it is", "0.75"]
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)
    assert read_predictions(tmp_path / "table.csv") == written
    assert [row[2] for row in rows_of(tmp_path / "run.csv")[1:]] == texts


def test_two_processes_finish_what_one_began(cli, predictor, tiny_model, tiny_scenes, whole, tmp_path, capfd):
    out = tmp_path / "run.csv"
    with pytest.raises(KeyboardInterrupt):
        predict(tiny_scenes, Watched(predictor, stop_after=1), out)
    ran = cli("predict", tiny_scenes, "--model", tiny_model, "--out", out, "--nproc", 2, "--device", "cpu")
    assert ran.exit_code == 0, ran.exception
    assert (out.read_bytes(), read_record(out)["nproc"]) == (whole.read_bytes(), 2)
    assert capfd.readouterr().err.count("freshly assembled") == 1
    assert not [child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())]


def test_ask_prints_json_alone(cli, tiny_model, tiny_scenes):
    frames = read_scenes(tiny_scenes)[0].frames
    flags = ("--model", tiny_model, "--frames", "1,", "--max-new-tokens", 4, "--json")
    ran = cli("ask", *(frame.path for frame in frames), "-q", "Is it red?", "-q", "Why?", *flags)
    model = load_predictor(tiny_model, settings={"max_new_tokens": 4})
    first, second = model.answer(model.encode(frames[1:2]), ["Is it red?", "Why?"])
    assert json.loads(ran.stdout) == [
        {"question": "Is it red?", "answer": first.text},
        {"question": "Why?", "answer": second.text},
    ]


@pytest.fixture
def video(tmp_path):
    """Six seconds that turn from black to red."""
    with av.open(tmp_path / "drive.mp4", "w") as container:
        stream = container.add_stream("h264", rate=2, width=64, height=36)
        for index in range(12):
            pixels = np.full((36, 64, 3), (20 * index, 0, 0), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return tmp_path / "drive.mp4"


def test_ask_takes_the_clip_that_ends_at_the_moment(predictor, video, tmp_path):
    questions = ["What colour is it?", "Is there a car?"]
    early = ask(video, questions, predictor, at=2)
    assert early == predictor.answer(predictor.encode(save_clip(video, 2, tmp_path)), questions)
    assert early != ask(video, questions, predictor) == ask(video, questions, predictor, at=5.5)


def test_ask_refuses_bad_input_before_loading_a_model(video, tiny_scenes, tmp_path):
    image = read_scenes(tiny_scenes)[0].frames[0].path
    for media, question, at, message in (
        (video, "Why?", 60, "lasts 6 s"),
        ([video, image], "Why?", None, "one video"),
        (image, "Why?", 1, "leave it out for images"),
        (image, " ", None, "empty"),
        (tmp_path, "Why?", None, "is a folder"),
        (tmp_path / "absent.jpg", "Why?", None, "does not exist"),
    ):
        with pytest.raises(DriveLeoError, match=message):
            ask(media, question, "no-such-model", at=at)
