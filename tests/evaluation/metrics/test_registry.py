"""A user's own metric, rewards, and reasoning under every way of marking."""

import json

import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.references import scene_references
from drive_leo.evaluation.comparison import compare
from drive_leo.evaluation.judges.loading import load_judge
from drive_leo.evaluation.marking import mark_answers, score_answers
from drive_leo.evaluation.metrics.registry import find_metric
from drive_leo.evaluation.report import report
from drive_leo.evaluation.scoring import score
from drive_leo.scenes import read_scenes
from tests.places import SHARED

MINE = """
from pathlib import Path
Path(__file__).with_name("imported").touch()

def length(question, references, answer):
    print("chatter")
    return len(answer) if "red" in question else None

length.lower_is_better = True

def rows(question, references, answer, written):
    return "<think>" in written and references == ["Yes"]

def broken(question, references, answer):
    return {"Is it red?": 1}[question]
"""


@pytest.fixture
def files(write_references, write_run, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    references = write_references([[("Is it red?", ("<answer>Yes</answer>",)), ("Why?", ("To stop.",))]] * 3)
    long = write_run(
        [["<think>No.</think>Yes, it is", "-"], ["Yes, sure", "-"], ["No, never", "-"]], "long.csv"
    )
    return references, long, write_run([["Yes", "-"]] * 3, "short.csv")


def test_a_function_in_a_file_gets_intervals_kinds_and_its_direction(cli, files, tmp_path):
    references, long, short = files
    flags = (
        "--references",
        references,
        "--metrics",
        f"{tmp_path}/mine.py:length,match,{tmp_path}/mine.py:rows",
    )
    result = json.loads(cli("score", long, *flags, "--json", "--out", tmp_path / "long.json").stdout)
    assert (result["length"], result["own_rows"]) == pytest.approx((28 / 3, 1 / 6))
    assert result["intervals"]["length"]["low"] == 9
    assert ["length" in scores for scores in result["by_kind"].values()] == [False, True]
    assert "B is lower, which is better" in cli("compare", long, short, *flags).stdout

    # What a result names is never imported.
    cli("score", short, *flags, "--out", tmp_path / "short.json")
    (tmp_path / "imported").unlink()
    results = [tmp_path / "long.json", tmp_path / "short.json"]
    markdown = report(results, tmp_path / "out", columns="length")[1].read_text()
    assert "| short | **3.000** " in markdown and "| short − long | -6.333 [" in markdown
    assert "length" not in score(results[0], metrics="match")
    assert not (tmp_path / "imported").exists()

    (tmp_path / "mine.py").write_text(MINE.replace("len(answer)", "7"))
    assert "| 7.000 " in report(results[0], tmp_path, metrics=f"{tmp_path}/mine.py:length")[1].read_text()


def test_functions_in_python(files):
    references, long, short = files
    metrics = [lambda q, r, a: a == r[0], "choice", lambda q, r, a: 2]
    result = compare(long, short, references, metrics)
    assert [result[name]["b"] for name in result["metrics"]] == [50, 0.5, 2]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("mine.py:broken", r"broken failed on question 'q1' in scene 's0', 'Why\?' \(KeyError"),
        (lambda q, r, a: float("nan"), "gave nan for question 'q0'"),
        (lambda q, r, a: "1", "gave '1' for question 'q0'"),
        (lambda answer: 1, "must take three arguments"),
        ("mine.py:lenght", "did you mean 'length'"),
        ("mine.py", "Write mine.py:FUNCTION"),
        ("absent.py:f", "cannot be read"),
        ("l2", "No reference is a path"),
        ("number:5", "write it as number:5%"),
        ([3], "a name or a function|metrics is"),
    ],
)
def test_a_metric_that_cannot_work_says_why(metric, message, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DriveLeoError, match=message):
        score(files[1], files[0], metric)


def test_rewards_mark_each_written_answer_and_keep_best_gets_what_score_gives(files):
    red, why = (items := scene_references(read_scenes(files[0])))[:2]
    said = [
        "<think>Hm.</think>Yes",
        "Hm.</think>No",
        "<think>Yes",
        "Yes",
        "<think></think>Yes",
        "Yes<think>Hm.</think>",
    ]
    marks = {
        name: mark_answers(find_metric(name), [(red, text) for text in said])
        for name in ("choice", "format", "l2")
    }
    assert marks == {"choice": [1, 0, 0, 1, 1, 1], "format": [1, 1, 0, 0, 0, 0], "l2": [None] * 6}
    assert score_answers(
        find_metric("choice"), items, {red.key: said[0], why.key: "to stop"}
    ) == pytest.approx(100 / 3)
    with pytest.raises(DriveLeoError, match="cannot mark one"):
        mark_answers(find_metric("cider"), [])


def test_a_judge_reads_final_answers_and_no_reasoning_that_never_ended(files, judge_folder, write_run):
    judge = load_judge(judge_folder)
    judge._classifier.classifier.bias.data += 100
    plain, wrapped = judge.verdicts([("Q", ["R"], "A"), ("Q", ["So \\boxed{R}"], "<think>B</think>A")])
    assert plain == wrapped
    red = scene_references(read_scenes(files[0]))[0]
    assert mark_answers(find_metric("lingo_judge"), [(red, "Yes"), (red, "<think>Yes")], judge) == [1, 0]
    result = score(write_run([["Yes", "<think>To stop."]] * 3), files[0], "lingo_judge", judge=judge)
    assert (result["lingo_judge"], result["cut_short"], result["empty"]) == (50, 3, 0)
    assert (result["rows"][1]["answer"], result["rows"][1]["written"]) == ("", "<think>To stop.")


@pytest.mark.skipif(not (SHARED / "cases").is_dir(), reason="../shared/cases is absent")
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("think-read-as-answer", {"choice": 100, "match": 100}),
        ("think-makes-wrong-right", {"choice": 0, "cut_short": 1}),
        ("answer-tag-after-prose", {"choice": 100}),
        ("several-right-options", {"choice": 50}),
        ("reference-says-the-answer-is", {"choice": 75}),
        ("options-as-sentences", {"choice": 75}),
    ],
)
def test_answers_as_models_write_them(case, expected):
    folder = SHARED / "cases" / case
    assert score(folder / "said.csv", folder / "truth.csv", "choice,match").items() >= expected.items()
