"""`ask` and `predict`: their answers, resuming, tables, bad scenes and several processes."""

import csv
import json
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import psutil
import pytest
from filelock import FileLock
from PIL import Image

from drive_leo.apps.commands.options import parse_pairs
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.checkpoints.saving import save_model
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Answer, Engine, Query
from drive_leo.inference.loading import load_engine
from drive_leo.media.video import save_clip
from drive_leo.predictions import read_predictions, read_record, record_path
from drive_leo.scenes import Frame, Question, Recording, read_scenes, write_scenes
from drive_leo.workflows.ask import ask
from drive_leo.workflows.clips import Model
from drive_leo.workflows.predict import predict, recording
from tests import places, tiny
from tests.model.helpers import save_adapter


@Engine.register
class Watched:
    """A real model that counts the scenes it encodes, one at a time, and can be interrupted."""

    concurrency = 1

    def __init__(self, engine, stop_after=None):
        self.engine, self.stop_after, self.encoded = engine, stop_after, 0

    def __getattr__(self, name):
        if name not in ("describe", "view", "count_tokens", "answer", "log_prob", "remote", "seed"):
            raise AttributeError(name)
        return getattr(self.engine, name)

    def encode(self, scene, *, last_only=False):
        if self.encoded == self.stop_after:
            raise KeyboardInterrupt
        self.encoded += 1
        return self.engine.encode(scene, last_only=last_only)


@pytest.fixture(scope="module")
def engine(tiny_model):
    return load_engine(tiny_model)


@pytest.fixture(scope="module")
def whole(engine, tiny_scenes, tmp_path_factory):
    """The file of an unbroken run."""
    out = tmp_path_factory.mktemp("whole") / "run.csv"
    predict(tiny_scenes, engine, out)
    return out


@pytest.fixture
def out(whole, tmp_path):
    """A copy of it."""
    return shutil.copytree(whole.parent, tmp_path / "copy") / whole.name


def rows_of(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def test_predict_writes_the_official_columns_and_what_each_question_gets_alone(engine, tiny_scenes, whole):
    expected = [
        [question.id, scene.id, engine.answer(engine.encode(scene.frames), [question.question])[0].text]
        for scene in read_scenes(tiny_scenes)
        for question in scene.questions
    ]
    assert rows_of(whole) == [["question_id", "segment_id", "answer"], *expected]
    record = read_record(whole)
    assert (record["complete"], record["model"], record["tiles"]) == (True, engine.describe(), {"6": 5})
    assert record["seconds"] > 0
    assert record["peak_memory"]["host"] > 50e6


def test_a_follow_up_sees_its_ancestors_with_the_models_own_answers(engine, tiny_scenes, tmp_path):
    tree = [("a", None), ("b", "a"), ("c", None), ("d", "b")]
    questions = tuple(
        Question(name, f"Is {name} there?", ("unseen",), parent=parent) for name, parent in tree
    )
    scene = replace(read_scenes(tiny_scenes)[0], questions=questions)
    write_scenes(tmp_path / "scenes.jsonl", [scene])
    watched = Watched(engine)
    a, b, _, d = (row.answer for row in predict(tmp_path / "scenes.jsonl", watched, tmp_path / "run.csv"))
    history = (("Is a there?", a), ("Is b there?", b))
    queries = [Query("Is b there?", history[:1]), Query("Is d there?", history), "Is d there?"]
    expected_b, expected_d, alone = (x.text for x in engine.answer(engine.encode(scene.frames), queries))
    assert (b, d, watched.encoded) == (expected_b, expected_d, 1)
    assert d != alone


def test_an_interrupted_run_goes_on_where_it_stopped(engine, tiny_scenes, whole, tmp_path, capsys):
    out = tmp_path / "run.csv"
    with pytest.raises(KeyboardInterrupt):
        predict(tiny_scenes, Watched(engine, stop_after=2), out)
    assert (len(rows_of(out)), read_record(out)["complete"]) == (1 + 8, False)
    assert "Estimate for the remaining 4: about" in capsys.readouterr().err
    for encoded in (3, 0):
        watched = Watched(engine)
        predict(tiny_scenes, watched, out)
        assert (watched.encoded, out.read_bytes()) == (encoded, whole.read_bytes())
        assert read_predictions(out) == read_predictions(whole)


def test_the_estimate_allows_for_scenes_that_end_together(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(recording, "time", SimpleNamespace(monotonic=lambda: now[0]))
    estimate = recording._Estimate(8, lambda: 100 * now[0])
    # Ten seconds a scene, in rounds of eight.
    for scene in range(1, 76):
        now[0] = 80 * -(-scene // 8)
        estimate.count_scene(left=75 - scene)
    (told,) = capsys.readouterr().err.splitlines()
    assert told == "Estimate for the remaining 60: about 0:10:00 (h:mm:ss) and 60.0kB of disk."


def test_a_run_killed_after_its_last_row_is_finished_off(engine, tiny_scenes, out):
    record_path(out).write_text(json.dumps(read_record(out) | {"complete": False}))
    predict(tiny_scenes, Watched(engine, stop_after=0), out)
    assert read_record(out)["complete"]


@pytest.mark.parametrize("torn", [b"q3,cli", b"q3,clip4,half an ans", b'q3,clip4,"two\r\n', b"q3,clip4,\xc3"])
def test_a_torn_last_row_is_answered_again(engine, tiny_scenes, whole, out, torn):
    out.write_bytes(out.read_bytes().partition(b"q3,clip4")[0] + torn)
    predict(tiny_scenes, engine, out)
    assert out.read_bytes() == whole.read_bytes()


def test_a_changed_run_is_refused_and_loses_nothing(engine, tiny_model, tiny_scenes, whole, out, tmp_path):
    write_scenes(tmp_path / "fewer.jsonl", read_scenes(tiny_scenes)[1:])
    for scenes, model, options, message in (
        (tmp_path / "fewer.jsonl", engine, {}, "other scenes"),
        (tiny_scenes, engine, {"control": "blind"}, "control was None"),
        (tiny_scenes, tiny_model, {"settings": {"max_new_tokens": 3}}, "max_new_tokens was 8, and is now 3"),
        (tiny_scenes, tiny_model, {"settings": {"seed": 1}}, "seed was 0"),
    ):
        with pytest.raises(DriveLeoError, match=message):
            predict(scenes, model, out, **options)
    predict(tiny_scenes, tiny_model, out, device="cpu", settings={"feature_cache": str(tmp_path / "cache")})

    record = read_record(out)
    record_path(out).write_text(json.dumps(record | {"model": record["model"] | {"weights": "retrained"}}))
    with pytest.raises(DriveLeoError, match="another model"):
        predict(tiny_scenes, engine, out)
    with FileLock(out.with_name(".run.csv.lock")), pytest.raises(DriveLeoError, match="Another run"):
        predict(tiny_scenes, engine, out)
    record_path(out).unlink()
    with pytest.raises(DriveLeoError, match="to say what made it"):
        predict(tiny_scenes, engine, out)
    assert out.read_bytes() == whole.read_bytes()


def test_bad_scenes_stop_the_run_by_name_or_are_listed(engine, tiny_scenes, tmp_path, capsys):
    first, second, third = read_scenes(tiny_scenes)[:3]
    shutil.copy(__file__, tmp_path / "broken.png")
    long = (Question("long", "z " * 9000), Question("after", "Why?", parent="long"))
    scenes, out = tmp_path / "scenes.jsonl", tmp_path / "run.csv"
    broken = replace(second, frames=(Frame(str(tmp_path / "broken.png")),))
    write_scenes(scenes, [first, broken, replace(third, questions=third.questions + long)])
    with pytest.raises(DriveLeoError, match=r"Scene 'clip1'.*broken\.png.*--skip-bad"):
        predict(scenes, engine, out)
    assert len(rows_of(out)) == 1 + 1

    assert [row.segment_id for row in predict(scenes, engine, out, skip_bad=True)] == ["clip0"] + [
        "clip2"
    ] * 3
    skipped = [(entry["segment_id"], entry["question_id"]) for entry in read_record(out)["skipped"]]
    assert skipped == [*(("clip1", f"q{n}") for n in range(7)), ("clip2", "long"), ("clip2", "after")]
    told = capsys.readouterr().err
    assert "Left out 7 questions of scene 'clip1'" in told
    assert "scene 'clip2': 4 questions failed together, so each is asked alone" in told


@pytest.mark.parametrize("fault", [DriveLeoError, RuntimeError])
def test_a_failed_scene_loses_no_answer_of_those_under_way(engine, tiny_scenes, tmp_path, fault):
    scenes, together = read_scenes(tiny_scenes), threading.Barrier(3, timeout=60)

    class Failing(Watched):
        concurrency = 3

        def encode(self, scene, **options):
            if scene in scenes[:3]:
                together.wait()
            if scene == scenes[0]:
                raise fault("It is broken.")
            return engine.encode(scene, **options)

    with pytest.raises(fault, match=r"Scene 'clip0': It is broken|It is broken.\n.* in scene 'clip0'"):
        predict(tiny_scenes, Failing(engine), tmp_path / "run.csv")
    answered = [row.segment_id for row in read_predictions(tmp_path / "run.csv")]
    assert [answered.count(scene.id) for scene in scenes[:3]] == [0, 7, 3]


@pytest.mark.parametrize("fault", ["damaged", "missing"])
def test_what_was_left_out_can_be_mended(engine, tiny_scenes, tmp_path, fault):
    first, second, third = read_scenes(tiny_scenes)[:3]
    shared = Frame(str(tmp_path / "shared.png"), 1.0)
    # The frame ends the second clip. The first has it too, in the middle, where the model passes it over.
    first = replace(first, frames=(first.frames[0], shared, first.frames[2]))
    second = replace(second, frames=(second.frames[0], shared))
    scenes, out = tmp_path / "scenes.jsonl", tmp_path / "run.csv"

    def write(last_question):
        questions = (*third.questions, Question("last", last_question))
        write_scenes(scenes, [first, second, replace(third, questions=questions)])

    write("z " * 9000)
    if fault == "damaged":
        shutil.copy(__file__, shared.path)
    assert len(predict(scenes, engine, out, skip_bad=True)) == 1 + 3
    write("Shorter?")
    shutil.copy(third.frames[0].path, shared.path)
    watched = Watched(engine)
    predict(scenes, watched, out)
    predict(scenes, engine, tmp_path / "fresh.csv")
    assert (watched.encoded, out.read_bytes()) == (2, (tmp_path / "fresh.csv").read_bytes())
    assert (read_record(out)["complete"], read_record(out)["skipped"]) == (True, [])


def test_what_was_answered_may_change_only_its_references(engine, tiny_scenes, whole, out, tmp_path):
    first, second, *rest = read_scenes(tiny_scenes)

    def resume(frames=second.frames, more=(), **changes):
        questions = (*second.questions[:-1], replace(second.questions[-1], **changes), *more)
        write_scenes(
            tmp_path / "edited.jsonl", [first, replace(second, frames=frames, questions=questions), *rest]
        )
        predict(tmp_path / "edited.jsonl", Watched(engine, stop_after=0), out)

    for changes, message in (
        ({"question": "Another?"}, "question 'q6' of scene 'clip1' was answered, and is edited"),
        ({"parent": "q0"}, "scene 'clip1' was answered, and its frames, state or conversation"),
        ({"frames": first.frames}, "scene 'clip1' was answered, and its frames, state or conversation"),
        ({"more": [Question("more", "Why?")]}, "question 'more' of scene 'clip1' is new"),
    ):
        with pytest.raises(DriveLeoError, match=message):
            resume(**changes)
    resume(answers=("Another reference.",))
    assert out.read_bytes() == whole.read_bytes()


def test_the_dtype_is_recorded_and_a_resume_keeps_to_it(cli, engine, tiny_model, tiny_scenes, out, tmp_path):
    write_scenes(one := tmp_path / "one.jsonl", read_scenes(tiny_scenes)[:1])
    ran = cli("predict", one, "--model", tiny_model, "--out", tmp_path / "half.csv", "--dtype", "bf16")
    assert ran.stdout.startswith("Wrote 1 answer to"), ran.exception
    assert read_record(tmp_path / "half.csv")["model"]["dtype"] == "bf16"
    with pytest.raises(DriveLeoError, match="dtype was 'bf16', and is now 'fp32'"):
        predict(one, tiny_model, tmp_path / "half.csv", dtype="fp32")
    with pytest.raises(DriveLeoError, match="A loaded model keeps"):
        predict(tiny_scenes, engine, out, dtype="bf16")


def test_a_run_whose_base_has_moved_answers_and_resumes_with_base(cli, tiny_scenes, tmp_path):
    base = tiny.make_internvl(tmp_path / "base")
    run = save_adapter(tiny.write_yaml(tmp_path / "m.yaml", base=base, max_new_tokens=4), tmp_path / "run")
    out = tmp_path / "run.csv"
    predict(tiny_scenes, run, out)
    before = out.read_bytes()
    out.write_bytes(before.partition(b"q0,clip4")[0])
    moved = Path(base).rename(tmp_path / "moved")
    words = ("predict", tiny_scenes, "--model", run, "--out", out)
    assert "--base FOLDER" in str(cli(*words).exception)
    assert (cli(*words, "--base", moved).exception, out.read_bytes()) == (None, before)


def test_a_record_from_before_dtypes_and_digests_resumes(
    engine, tiny_model, tiny_scenes, whole, out, tmp_path
):
    stored = read_record(places.FIXTURES / "evaluation/v1.csv")
    record = {key: read_record(out)[key] for key in stored} | {"complete": False, "version": 1}
    record["model"] = {key: record["model"][key] for key in stored["model"]}
    for part in ("prompt", "decoding", "design"):
        record["model"][part] = {key: record["model"][part][key] for key in stored["model"][part]}
    record_path(out).write_text(json.dumps(record))
    out.write_bytes(out.read_bytes().partition(b"q0,clip4")[0])
    write_scenes(tmp_path / "fewer.jsonl", read_scenes(tiny_scenes)[:4])
    with pytest.raises(DriveLeoError, match="other scenes"):
        predict(tmp_path / "fewer.jsonl", engine, out)
    with pytest.raises(DriveLeoError, match="dtype was 'fp32', and is now 'bf16'"):
        predict(tiny_scenes, tiny_model, out, dtype="bf16")
    predict(tiny_scenes, engine, out)
    assert (out.read_bytes(), read_record(out)["questions"]) == (
        whole.read_bytes(),
        read_record(whole)["questions"],
    )


def test_only_questions_without_a_reference_can_be_asked(engine, tiny_scenes, tmp_path):
    first, second = read_scenes(tiny_scenes)[:2]
    first = replace(first, questions=(*first.questions, Question("then", "Why?", parent="q0")))
    write_scenes(tmp_path / "scenes.jsonl", [first, second])
    (row,) = predict(tmp_path / "scenes.jsonl", engine, tmp_path / "run.csv", unanswered_only=True)
    query = Query("Why?", (("What colour is the light?", "red"),))
    (expected,) = engine.answer(engine.encode(first.frames), [query])
    assert (row.question_id, row.answer) == ("then", expected.text)
    assert row.confidence == pytest.approx(expected.confidence) and 0 < row.confidence < 1


def test_the_table_holds_no_formula_and_reads_back_as_it_was(engine, tiny_scenes, tmp_path):
    texts = ["=1+1", "+1", "-1", "@A1", "'=quoted", "'tis", "-2+SUM(A1)", "+cmd|a!b", "Yes, it is"]
    questions = tuple(Question(f"-{n}", text) for n, text in enumerate(texts))
    drive = Recording(str(tmp_path / "drive.mp4"), 79, 83)
    scene = replace(read_scenes(tiny_scenes)[0], id="=id", questions=questions, recording=drive)
    write_scenes(tmp_path / "scenes.jsonl", [scene])
    echo = Watched(engine)
    echo.answer = lambda _, queries, decoding: [
        Answer(q.question, 0.75 if "Yes" in q.question else None) for q in queries
    ]
    written = predict(tmp_path / "scenes.jsonl", echo, tmp_path / "run.csv")

    # A finished run can still be given a table.
    predict(tmp_path / "scenes.jsonl", engine, tmp_path / "run.csv", table=tmp_path / "table.csv")
    header, *rows = rows_of(tmp_path / "table.csv")
    assert header[:5] == ["recording", "time", "question", "answer", "yes_probability"]
    assert rows[-1][:5] == [drive.path, "83.0", "Yes, it is", "Yes, it is", "0.75"]
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)
    assert read_predictions(tmp_path / "table.csv") == written
    official = ["'=1+1", "+1", "-1", "'@A1", "''=quoted", "'tis", "'-2+SUM(A1)", "'+cmd|a!b", "Yes, it is"]
    assert rows_of(tmp_path / "run.csv")[1:] == [[f"-{n}", "'=id", text] for n, text in enumerate(official)]
    assert [row.answer for row in read_predictions(tmp_path / "run.csv")] == texts


def test_the_answer_column_has_boxes_in_pixels_and_the_details_the_models_own(engine, tiny_scenes, tmp_path):
    written, boxes = "<think>Left.</think><answer>[250, 500, 750, 1000]</answer>", Watched(engine)
    said = Answer("<answer>[16, 18, 48, 36]</answer>", reasoning="Left.", written=written)
    boxes.answer = lambda _, queries, decoding: [said] * len(queries)
    predict(tiny_scenes, boxes, tmp_path / "run.csv")
    kept = {(row.answer, row.written) for row in read_predictions(tmp_path / "run.csv")}
    assert kept == {("[16, 18, 48, 36]", written)}


def test_two_processes_finish_what_one_began(cli, engine, tiny_model, tiny_scenes, whole, tmp_path, capfd):
    out = tmp_path / "run.csv"
    with pytest.raises(KeyboardInterrupt):
        predict(tiny_scenes, Watched(engine, stop_after=1), out)
    ran = cli("predict", tiny_scenes, "--model", tiny_model, "--out", out, "--nproc", 2, "--device", "cpu")
    assert ran.exit_code == 0, ran.exception
    assert (out.read_bytes(), read_record(out)["nproc"]) == (whole.read_bytes(), 2)
    assert capfd.readouterr().err.count("freshly assembled") == 1
    assert not [
        child for child in psutil.Process().children() if "launch.worker" in " ".join(child.cmdline())
    ]


def test_two_machines_evaluate_as_one_does(tiny_model, tiny_scenes, whole, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "drive_leo.apps.cli", "evaluate", tiny_scenes, "--model", tiny_model]
    command += ["--metrics", "match", "--judge", "none", "--device", "cpu", "--json", "--nnodes", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(port), "--local-addr", "127.0.0.1"]
    machines = [
        subprocess.Popen([*command, "--node-rank", rank, "--out", tmp_path / rank], stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        first, second = (json.loads(machine.communicate(timeout=200)[0]) for machine in machines)
    finally:
        for machine in machines:
            machine.kill()
    assert [machine.returncode for machine in machines] == [0, 0]
    assert (first["questions"], first["run"]["nproc"], second) == (18, 2, {})
    assert (tmp_path / "0/predictions.csv").read_bytes() == whole.read_bytes()
    assert not (tmp_path / "1").exists()


def test_slurm_writes_the_command_that_was_typed(cli, tiny_model, tiny_scenes, tmp_path):
    typed = ["--model", tiny_model, "--device", "cpu", "--skip-bad", "--system-prompt", "-It's $(date)"]
    typed += ["--max-new-tokens", 1, "--seed", 0, "--control", "blind"]
    ran = cli("predict", tiny_scenes, *typed, "--out", tmp_path / "run.csv", "--slurm", "--sbatch", "time=60")
    assert not (tmp_path / "run.csv").exists()
    script = (tmp_path / "run.sbatch").read_text()
    assert "run.sbatch" in ran.stdout and "#SBATCH --time=60" in script and "gpus" not in script
    (line,) = (line for line in script.splitlines() if "drive_leo.apps.cli" in line)
    assert cli(*shlex.split(line)[3:-1]).exit_code == 0
    record = read_record(tmp_path / "run.csv")
    assert (record["model"]["prompt"]["system_prompt"], record["method"]["control"]) == (
        "-It's $(date)",
        "blind",
    )

    cli("evaluate", tiny_scenes, *typed, "--out", tmp_path / "eval", "--slurm", "--nnodes", 3, "--nproc", 2)
    script = (tmp_path / "eval/evaluate.sbatch").read_text()
    assert all(part in script for part in ("--nodes=3", "--nproc 2 --nnodes 3", "--rdzv-endpoint"))
    (tmp_path / "run.sbatch").write_text(script + "# edited")
    again = ("predict", tiny_scenes, *typed, "--out", tmp_path / "run.csv", "--slurm")
    assert "--overwrite" in str(cli(*again).exception) and not cli(*again, "--overwrite").exception
    refused = cli("predict", tiny_scenes, "--model", "no-such", "--out", tmp_path / "no.csv", "--slurm")
    assert isinstance(refused.exception, DriveLeoError) and not (tmp_path / "no.sbatch").exists()


def test_ask_takes_pictures_in_memory(engine, tiny_scenes):
    first, last = (frame.path for frame in read_scenes(tiny_scenes)[0].frames[:2])
    pixels = np.asarray(Image.open(last))
    assert ask([Image.open(first), pixels], "Why?", engine) == ask([first, last], "Why?", engine)
    assert (
        ask(pixels, "Why?", Model(engine)) == ask(last, "Why?", engine) != ask([first, last], "Why?", engine)
    )


def test_a_sampled_run_repeats_itself_and_resumes_with_its_seed(tiny_model, tiny_scenes, tmp_path):
    twice = tuple(Question(f"q{n}", "Why?") for n in range(2))
    write_scenes(
        scenes := tmp_path / "s.jsonl", [replace(s, questions=twice) for s in read_scenes(tiny_scenes)[:2]]
    )
    save_model(load_model(resolve_model(tiny_model)), model := tmp_path / "model")
    hot, out = load_engine(model, settings={"temperature": 2}), tmp_path / "run.csv"
    seeded = predict(scenes, model, out, settings={"temperature": 2, "seed": 5})
    assert len({row.answer for row in seeded}) == 4
    out.write_bytes(out.read_bytes().partition(b"q1,clip1")[0])
    assert (predict(scenes, hot, out), read_record(out)["model"]["decoding"]["seed"]) == (seeded, 5)
    assert predict(scenes, hot, tmp_path / "a.csv") == predict(scenes, hot, tmp_path / "b.csv") != seeded


def test_state_and_system_are_shown_and_each_control_takes_one_thing(
    cli, engine, tiny_model, tiny_scenes, tmp_path
):
    plain = replace(read_scenes(tiny_scenes)[0], system="Drive well.")
    scene = replace(plain, state={"speed_mps": 8.1, "command": "turn left"})
    write_scenes(scenes := tmp_path / "s.jsonl", [scene])
    question, said = scene.questions[0].question, {}
    for control, shown in ((None, scene), ("no-state", plain), ("blind", replace(scene, frames=()))):
        (row,) = predict(scenes, engine, tmp_path / f"{control}.csv", control=control)
        (said[control],) = engine.answer(engine.encode(shown), [question])
        assert row.confidence == pytest.approx(said[control].confidence)
    assert len({round(answer.confidence, 6) for answer in said.values()}) == 3
    with pytest.raises(DriveLeoError, match="no scene has one"):
        predict(tiny_scenes, engine, tmp_path / "none.csv", control="no-state")

    typed = ("--state", "speed_mps=8.1", "--state", '{"command": "turn left"}', "--system", "Drive well.")
    ran = cli("ask", *(f.path for f in scene.frames), "-q", question, "--model", tiny_model, *typed, "--json")
    assert json.loads(ran.stdout) == [{"question": question, "answer": said[None].text}]


@pytest.mark.parametrize("typed", ["8.1", "=1", '{"a": ', "a=1,b=2", "a=1 b=2", "[1]"])
def test_a_state_that_is_no_pair_is_refused(typed):
    assert parse_pairs("--state", ["a = turn left, then stop", "b=[1, 2]", 'c="x y=1"']) == {
        "a": "turn left, then stop",
        "b": [1, 2],
        "c": "x y=1",
    }
    with pytest.raises(DriveLeoError, match="KEY=VALUE"):
        parse_pairs("--state", [typed])


@pytest.mark.parametrize(
    "wrong",
    [{"scenes": 3}, {"model": None}, {"out": []}, {"settings": "frames=2"}, {"nproc": "2"}, {"tabel": "a"}],
)
def test_a_wrong_type_is_named(tiny_scenes, wrong):
    with pytest.raises(DriveLeoError, match=next(iter(wrong))):
        predict(**{"scenes": tiny_scenes, "model": "no-such"} | wrong)


def test_ask_prints_json_alone(cli, tiny_model, tiny_scenes):
    frames = read_scenes(tiny_scenes)[0].frames
    flags = ("--model", tiny_model, "--frames", "1,", "--max-new-tokens", 4, "--json")
    ran = cli("ask", *(frame.path for frame in frames), "-q", "Is it red?", "-q", "Why?", *flags)
    model = load_engine(tiny_model, settings={"max_new_tokens": 4})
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


def test_ask_takes_the_clip_that_ends_at_the_moment(engine, video, tmp_path):
    questions = ["What colour is it?", "Is there a car?"]
    early = ask(video, questions, engine, at=2)
    assert early == engine.answer(engine.encode(save_clip(video, 2, tmp_path)), questions)
    assert early != ask(video, questions, engine) == ask(video, questions, engine, at=5.5)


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
