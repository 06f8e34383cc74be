"""`--model openai:NAME`: against our own server, and against scripted ones that misbehave."""

import base64
import io
import json
import math
import signal
import subprocess
import sys
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from typer.testing import CliRunner

from drive_leo.apps.cli import app
from drive_leo.endpoint import EndpointError
from drive_leo.errors import DriveLeoError
from drive_leo.inference.loading import load_engine
from drive_leo.predictions import read_predictions, read_record
from drive_leo.scenes import Question, read_scenes, write_scenes
from drive_leo.workflows.ask import ask
from drive_leo.workflows.predict import predict
from tests.mock_endpoint import KEY, completion, failure, mock_endpoint


def question_of(request):
    content = request["messages"][-1]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


@pytest.fixture
def numbered(tiny_scenes, tmp_path):
    """Two scenes whose questions are the numbers from 0 to 11. Each scene's last follows the one before."""
    scenes = []
    for first, scene in zip((0, 6), read_scenes(tiny_scenes), strict=False):
        asked = [
            Question(str(n), str(n), parent=str(n - 1) if n % 6 == 5 else None)
            for n in range(first, first + 6)
        ]
        scenes.append(replace(scene, questions=tuple(asked)))
    write_scenes(tmp_path / "numbered.jsonl", scenes)
    return tmp_path / "numbered.jsonl"


def test_evaluate_through_our_server_equals_the_model_itself(start, engine, tiny_scenes, tmp_path):
    client = start(key=KEY)
    first, second, *_ = read_scenes(tiny_scenes)
    cameras = [replace(frame, camera=name) for name in ("LEFT", "RIGHT") for frame in first.frames]
    follow_up = Question("then", "Why?", ("It is red.",), parent="q0")
    scenes = [
        replace(first, frames=tuple(cameras)),
        replace(second, questions=(*second.questions, follow_up)),
    ]
    write_scenes(tmp_path / "scenes.jsonl", scenes)
    flags = f"--model openai:tiny --max-new-tokens 8 --metrics match --judge none --json --out {tmp_path}/run"
    ran = CliRunner().invoke(app, ["evaluate", str(tmp_path / "scenes.jsonl"), *flags.split()])
    assert json.loads(ran.stdout)["questions"] == 9, ran.exception
    assert f"Sending frames and questions to 127.0.0.1:{client.base_url.port}" in ran.stderr
    assert not any(KEY.encode() in path.read_bytes() for path in (tmp_path / "run").iterdir())
    predict(tmp_path / "scenes.jsonl", engine, tmp_path / "own.csv")
    assert (tmp_path / "run/predictions.csv").read_bytes() == (tmp_path / "own.csv").read_bytes()

    remote = load_engine("openai:tiny", settings={"max_new_tokens": 8})
    *earlier, last = (answer.text for answer in remote.generate(remote.encode(second.frames), "Why?"))
    assert last == engine.answer(engine.encode(second.frames), ["Why?"])[0].text
    assert earlier and all(map(last.startswith, earlier))


def test_it_sends_our_frames_upright_and_without_their_metadata(monkeypatch, tiny_scenes, tmp_path):
    plain, passed_over, _ = (frame.path for frame in read_scenes(tiny_scenes)[0].frames)
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "private"})
    Image.open(plain).save(tmp_path / "turned.jpg", exif=exif)
    with mock_endpoint(monkeypatch, lambda _: " Red\n") as requests:
        (said,) = ask(
            [plain, passed_over, tmp_path / "turned.jpg"],
            "Why?",
            "openai:big",
            settings={"system_prompt": "Drive."},
        )
    ((system, asked),) = (request.pop("messages") for request in requests)
    odds = {"logprobs": True, "top_logprobs": 20}
    assert (said.text, requests) == ("Red", [{"model": "big", "max_tokens": 64, "temperature": 0} | odds])
    assert system == {"role": "system", "content": "Drive."}
    assert [part["text"] for part in asked["content"][::2]] == ["Frame1: ", "Frame2: ", "Why?"]
    first, last = (base64.b64decode(p["image_url"]["url"].partition(",")[2]) for p in asked["content"][1::2])
    assert first == Path(plain).read_bytes()
    assert Image.open(io.BytesIO(last)).size == (36, 64) and b"private" not in last


def test_requests_run_together_and_few_are_paid_for_twice(monkeypatch, numbered, tmp_path):
    monkeypatch.setenv("DRIVE_LEO_OPENAI_CONCURRENCY", "4")
    together, paid, down, out = threading.Barrier(4, timeout=60), Counter(), {"5"}, tmp_path / "run.csv"

    def reply(request):
        question = question_of(request)
        if int(question) < 4:
            together.wait()
        if question in down:
            return failure(503)
        paid[question] += 1
        return f"said {question}"

    # An outage is no fault of the scene's, so --skip-bad does not pass it over.
    with mock_endpoint(monkeypatch, reply), pytest.raises(EndpointError, match="503"):
        predict(numbered, "openai:big", out, skip_bad=True)
    assert {row.question_id for row in read_predictions(out)} == set(paid) >= set("01234")
    down.clear()
    with mock_endpoint(monkeypatch, reply) as requests:
        rows = predict(numbered, "openai:big", out)
        with pytest.raises(DriveLeoError, match="another model"):
            predict(numbered, "openai:bigger", out)
    assert [row.answer for row in rows] == [f"said {n}" for n in range(12)]
    # A few are asked again, to see that it is the same model.
    assert Counter(paid.values()) == {1: 6, 2: 6}
    assert next(r for r in requests if question_of(r) == "5")["messages"][1]["content"] == "said 4"


def test_replies_that_are_no_answers_are_counted(monkeypatch, numbered, tmp_path, capsys):
    script = {
        "0": completion(None),
        "1": completion(None, refusal="I can't"),
        "2": completion("", "content_filter"),
        "3": completion("Half", "length"),
        "6": failure(400, "too long"),
    }
    with mock_endpoint(monkeypatch, lambda request: script.get(question_of(request), "Fine")):
        predict(numbered, "openai:big", tmp_path / "run.csv", skip_bad=True)
    rows = read_predictions(tmp_path / "run.csv")
    assert [(row.answer, row.refused, row.cut_short) for row in rows[:4]] == [
        ("", False, False),
        ("", True, False),
        ("", True, False),
        ("Half", False, True),
    ]
    assert [entry["question_id"] for entry in read_record(tmp_path / "run.csv")["skipped"]] == ["6"]
    told = capsys.readouterr().err
    for notice in (
        "1 of 11 answers was cut short",
        "2 of 11 answers were refused",
        "1 of 11 answers was empty",
    ):
        assert notice in told


def test_p_yes_comes_from_the_likeliest_first_tokens(monkeypatch):
    status, body = completion("Yes")
    odds = {"Yes": 0.5, " yes": 0.1, "No": 0.2, "Maybe": 0.2}
    likeliest = [{"token": token, "logprob": math.log(chance)} for token, chance in odds.items()]
    body["choices"][0]["logprobs"] = {"content": [{"top_logprobs": likeliest}]}
    with mock_endpoint(
        monkeypatch, lambda request: (status, body) if question_of(request) == "Is it?" else "No"
    ):
        model = load_engine("openai:big")
        assert model.yes_probabilities(model.encode(()), ["Is it?"]) == pytest.approx([0.75])
        with pytest.raises(EndpointError, match="gives no logprobs"):
            model.yes_probabilities(model.encode(()), ["Without?"])


def test_what_an_endpoint_cannot_do_is_refused_before_any_request(monkeypatch, numbered, tmp_path):
    with mock_endpoint(monkeypatch, lambda _: "Yes") as requests:
        for options, message in (
            ({"visual_contribution": True}, "--visual-contribution"),
            ({"nproc": 2}, "DRIVE_LEO_OPENAI_CONCURRENCY"),
            ({"settings": {"max_tiles": 2}}, "leave out max_tiles"),
        ):
            with pytest.raises(DriveLeoError, match=message):
                predict(numbered, "openai:big", tmp_path / "run.csv", **options)
    assert requests == []


def test_ctrl_c_ends_a_run_that_waits_and_neither_torch_nor_resource_is_needed(
    monkeypatch, numbered, tmp_path
):
    stuck, out = threading.Event(), tmp_path / "run.csv"
    program = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "sys.modules.update(torch=None, resource=None)\n"
        "from drive_leo.apps.cli import main; main()"
    )
    words = ["predict", numbered, "--model", "openai:big", "--out", out]
    with (
        mock_endpoint(
            monkeypatch, lambda request: "Yes" if question_of(request) != "0" or stuck.wait() else ""
        ),
        subprocess.Popen([sys.executable, "-c", program, *words]) as run,
    ):
        try:
            while run.poll() is None and (not out.exists() or out.read_text().count("Yes") < 11):
                stuck.wait(0.02)
            run.send_signal(signal.SIGINT)
            assert run.wait(60) == 130
        finally:
            run.kill()
            stuck.set()
    assert (len(read_predictions(out)), read_record(out)["complete"]) == (11, False)
