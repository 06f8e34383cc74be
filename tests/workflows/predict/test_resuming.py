"""What `predict` keeps, replaces and reuses. A scripted endpoint shows each question that is asked."""

import json
import shutil
from dataclasses import replace

import pytest
from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.predictions import read_predictions, read_record
from drive_leo.scenes import read_scenes, write_scenes
from drive_leo.workflows.predict import predict
from tests import places
from tests.mock_endpoint import completion, mock_endpoint

SAID = {
    "Is it red?": "<think>It glows.</think>Final answer: Yes",
    "Why?": "The lamp is lit.",
    "How fast?": "=8",
    "Is it wet?": completion("<think>Puddles, or", "length"),
}


class Run:
    """A stored run, which had answered the first of its two scenes when it stopped."""

    def __init__(self, folder, requests):
        self.folder, self.requests = folder, requests
        self.scenes, self.out = folder / "scenes.jsonl", folder / "run.csv"

    def __call__(self, **options):
        self.requests.clear()
        settings = {"max_new_tokens": 20} | options.pop("settings", {})
        return predict(self.scenes, "openai:big", options.pop("out", self.out), settings=settings, **options)

    def edit_first(self, **changes):
        first, second = read_scenes(self.scenes)
        write_scenes(self.scenes, [replace(first, **changes), second])

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}


def question_of(request):
    content = request["messages"][-1]["content"]
    return (content if isinstance(content, str) else content[-1]["text"]).splitlines()[-1]


@pytest.fixture
def said():
    return dict(SAID)


@pytest.fixture
def run(request, said, tmp_path, monkeypatch):
    version = getattr(request, "param", 2)
    folder = shutil.copytree(places.FIXTURES / f"predictions-v{version}", tmp_path / "stored")
    with mock_endpoint(monkeypatch, lambda asked: said[question_of(asked)]) as requests:
        yield Run(folder, requests)


both_versions = pytest.mark.parametrize("run", [1, 2], indirect=True)


@both_versions
def test_a_stored_run_goes_on_with_final_answers_and_whole_texts(run, capsys):
    red, why, fast, wet = run()
    assert (
        "Resuming" in (told := capsys.readouterr().err)
        and "1 of 4 answers was cut short while reasoning" in told
    )
    assert (red.answer, red.reasoning, red.written) == ("Yes", "It glows.", SAID["Is it red?"])
    assert (why.answer, why.written, fast.answer) == ("The lamp is lit.", "", "=8")
    assert (wet.answer, wet.reasoning, wet.cut_short, wet.reasoning_cut_short) == (
        "",
        "Puddles, or",
        True,
        True,
    )
    assert run.out.read_text().split("\n")[1:5] == [
        "red,a,Yes",
        "why,a,The lamp is lit.",
        "fast,b,'=8",
        "wet,b,",
    ]
    assert (read_predictions(run.out), read_record(run.out)["version"]) == ([red, why, fast, wet], 2)
    follow_up = next(each for each in run.requests if question_of(each) == "Why?")
    assert follow_up["messages"][1]["content"] == "Yes"


@both_versions
@pytest.mark.parametrize("change", ["state", "system", "time", "picture"])
def test_answers_to_what_has_changed_are_never_reused(run, said, change):
    (frame,) = read_scenes(run.scenes)[0].frames
    if change == "picture":
        run()  # Version 1 knew a frame by its name and size alone.
        size = (run.folder / "a.bmp").stat().st_size
        Image.new("RGB", (4, 4), "blue").save(frame.path)
        assert (run.folder / "a.bmp").stat().st_size == size
    else:
        changes = {"state": {"speed_mps": 1}, "system": "Be brief.", "time": (replace(frame, time=3.0),)}
        run.edit_first(**{change.replace("time", "frames"): changes[change]})
    before = run.files()
    with pytest.raises(DriveLeoError, match=r"scene 'a' was answered, and its frames.*--overwrite"):
        run()
    assert (run.files(), run.requests) == (before, [])
    said["Why?"] = "It is another scene."
    assert run(overwrite=True)[1].answer == "It is another scene."
    assert run()[1].answer == "It is another scene."


def test_overwrite_keeps_the_answers_that_still_stand(run, capsys):
    run()
    run.edit_first(system="Be brief.")
    assert len(run(overwrite=True)) == 4 and "2 of 4 questions answered" in capsys.readouterr().err
    write_scenes(run.scenes, read_scenes(run.scenes)[1:])
    assert run(overwrite=True) == read_predictions(run.out) and len(read_predictions(run.out)) == 2


@both_versions
def test_other_weights_behind_the_same_name_are_found_out(run, said):
    said["Why?"], before = "No idea.", run.files()
    with pytest.raises(DriveLeoError, match="openai:big no longer gives the answers"):
        run()
    assert run.files() == before
    assert run(overwrite=True)[1].answer == "No idea."


def test_the_same_words_with_other_odds_are_another_model(run, said):
    def sure(log_prob):
        status, body = completion("Yes")
        top = [{"token": "Yes", "logprob": log_prob}, {"token": "No", "logprob": -2.0}]
        body["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
        return status, body

    said["Is it red?"], out = sure(-0.2), run.folder / "odds.csv"
    assert run(out=out) == run(out=out)
    said["Is it red?"] = sure(-1.0)
    with pytest.raises(DriveLeoError, match="no longer gives the answers"):
        run(out=out)


def test_an_edited_answer_is_kept_and_never_passes_for_the_models(run):
    whole, written = run(), run.out.read_bytes()
    for harmless in (b"\r", b"why,a,The lamp is lit.\r\n"):
        run.out.write_bytes(written.replace(harmless, b""))
        assert run() == whole
    run.out.write_bytes(edited := written.replace(b"Yes", b"No"))
    with pytest.raises(DriveLeoError, match=r"was edited.*--overwrite"):
        run()
    assert run.out.read_bytes() == edited
    assert run(overwrite=True) == whole


def test_a_server_that_samples_without_our_seed_is_not_taken_for_another(run, monkeypatch):
    monkeypatch.setenv("DRIVE_LEO_OPENAI_CONCURRENCY", "1")
    write_scenes(run.scenes, [replace(s, questions=s.questions[:1]) for s in read_scenes(run.scenes)[:1]])
    draws = iter(["Yes", "No", "No", "Yes"])
    with mock_endpoint(monkeypatch, lambda _: next(draws)):
        for _ in range(2):
            assert run(out=run.folder / "hot.csv", settings={"temperature": 1})[0].answer == "Yes"


@pytest.mark.parametrize("name", ["other.csv", "other.run.json", "other.details.jsonl", "table.csv"])
def test_someone_elses_file_is_replaced_only_when_asked(run, name):
    (run.folder / name).write_text("mine\n")
    before, options = run.files(), {"out": run.folder / "other.csv", "table": run.folder / "table.csv"}
    with pytest.raises(DriveLeoError, match=f"{name}.*--overwrite"):
        run(**options)
    assert (run.files(), run.requests) == (before, [])
    assert run(**options, overwrite=True) == read_predictions(run.folder / "other.csv")


def test_a_table_is_its_own_runs_until_it_is_edited(run):
    table = run.folder / "table.csv"
    for _ in range(2):
        assert len(run(table=table)) == len(read_predictions(table)) == 4
    for options in ({"table": table}, {"table": run.out}):
        with pytest.raises(DriveLeoError, match="--overwrite"):
            run(out=run.folder / "second.csv", **options)
    table.write_bytes(table.read_bytes().replace(b"Yes", b"No"))
    with pytest.raises(DriveLeoError, match="edited since"):
        run(table=table)


@pytest.mark.parametrize("run", [1], indirect=True)
def test_a_table_from_before_receipts_is_known_by_its_content(run):
    table = run.folder / "run.tsv"
    stored = table.read_bytes()
    table.write_bytes(stored.replace(b"lamp", b"light"))
    with pytest.raises(DriveLeoError, match="unknown origin"):
        run(table=table)
    table.write_bytes(stored)
    assert run(table=table) and len(read_predictions(table)) == 4


def test_a_name_that_differs_in_case_takes_no_other_runs_record(run):
    if (run.folder / "run.CSV").exists():
        pytest.skip("This file system has one file under both names.")
    with pytest.raises(DriveLeoError, match="share its record"):
        run(out=run.folder / "run.CSV")


def test_extra_fields_are_sent_and_decide_the_answers(cli, run):
    words = ("predict", run.scenes, "--model", "openai:big", "--out", run.folder / "new.csv", "--extra-body")
    assert not cli(*words, '{"reasoning_effort": "low"}').exception
    assert {request["reasoning_effort"] for request in run.requests} == {"low"}
    assert "reasoning_effort was 'low'" in str(cli(*words, '{"reasoning_effort": "high"}').exception)
    assert all("is not a JSON object" in str(cli(*words, bad).exception) for bad in ("low", "[]"))


def test_a_run_that_answered_nothing_may_start_with_other_settings(run):
    run.out.write_text("question_id,segment_id,answer\n")
    assert len(run(settings={"system_prompt": "Be brief."})) == 4


def test_ask_gives_the_reasoning_apart(cli, run):
    words = ("ask", run.folder / "a.bmp", "-q", "Is it red?", "-q", "Is it wet?", "--model", "openai:big")
    assert json.loads(cli(*words, "--max-new-tokens", 20, "--json").stdout) == [
        {"question": "Is it red?", "answer": "Final answer: Yes", "reasoning": "It glows."},
        {"question": "Is it wet?", "answer": "", "reasoning": "Puddles, or", "cut_short": True},
    ]
