"""`score` and `compare`: lining files up with their references, the breakdown, and paired differences."""

import json
import random
import runpy
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.reference_files import read_references
from drive_leo.evaluation.comparison import compare
from drive_leo.evaluation.scoring import score
from drive_leo.predictions import Prediction, read_record, write_predictions, write_record
from drive_leo.scenes import Frame, Question, Scene, write_scenes
from tests.places import SHARED

CAMVID = SHARED / "data/camvid-qa"
SCENE = [("Is it red?", ("Yes, it is.", "Yes.")), ("How many cars?", ("1", "One"))]


@pytest.fixture
def references(write_references):
    return write_references([SCENE] * 2)


def test_json_has_scores_on_top_with_intervals_and_kinds(cli, references, write_run):
    run = write_run([["yes", "There is one."], ["", "1"]])
    result = json.loads(
        cli("score", run, "--references", references, "--metrics", "Match, choice", "--json").stdout
    )
    assert (result["match"], result["choice"]) == (50, 75)
    assert result["intervals"] == {"match": {"low": 50, "high": 50}, "choice": {"low": 50, "high": 100}}
    assert {kind: s["choice"] for kind, s in result["by_kind"].items()} == {"counting": 100, "yes or no": 50}


def test_the_datas_own_category_wins_and_questions_without_references_are_noted(write_references, write_run):
    references = write_references([[("Is it red?", ("yes",), "lights"), ("Why?", ())]])
    result = score(write_run([["yes", "because"]]), references, "match")
    assert (list(result["by_kind"]), result["questions"], result["match"]) == (["lights"], 1, 100)
    assert "Questions with no reference, which are not scored: 1." in result["notes"]


def test_missing_unknown_and_duplicate_ids_are_refused_with_their_counts(references, tmp_path):
    run = tmp_path / "run.csv"
    run.write_text("question_id,segment_id,answer\nq0,s0,yes\nq0,s0,no\nq7,s0,1\nq0,s9,1\n")
    with pytest.raises(DriveLeoError, match=r"3 questions with no row.*2 unknown ids.*1 duplicate id"):
        score(run, references, "match")
    run.write_text("question_id,segment_id,answer\nq0,s0,yes\nq0,s0,no\n")
    result = score(run, references, "match", allow_missing=True, allow_duplicates=True)
    assert (result["match"], result["missing"]) == (25, 3)


def test_drivelms_output_names_its_questions_by_id_alone(write_references, tmp_path):
    run = tmp_path / "output.json"
    rows = [{"id": "q1", "gt_answer": "1", "answer": "2"}, {"id": "q0", "gt_answer": "Yes.", "answer": "yes"}]
    run.write_text(json.dumps(rows))
    assert [row["correct"] for row in score(run, write_references([SCENE]), "match")["rows"]] == [True, False]


@pytest.mark.parametrize(
    "text",
    [
        'id,question_id,segment_id,answer\n0,007,s,None\n1,1e3,s,"Yes, one"\n2,NA,s,\n',
        ',Unnamed: 0,question_id,segment_id,answer\n0,0,007,s,None\n1,1,1e3,s,"Yes, one"\n2,2,NA,s,\n',
        "question_id,segment_id,answer\n007,s,None\n1e3,s,Yes, one\nNA,s,\n",
        "\ufeffRun\r\n\r\nAnswer;QuestionID;SCENE_ID\r\nNone;007;s\r\n;;\r\nYes, one;1e3;s\r\n;NA;s\r\n",
        "question_id\tanswer\n007\tNone\n1e3\tYes, one\nNA\t\n",
    ],
)
def test_predictions_as_people_save_them_against_lingoqas_table(text, tmp_path):
    rows = [("007", "None"), ("007", "Nobody"), ("1e3", "Yes, one."), ("NA", "1")]
    table = [{"question_id": i, "segment_id": "s", "question": "Who?", "answer": a} for i, a in rows]
    pq.write_table(pa.Table.from_pylist(table), tmp_path / "val.parquet")
    (tmp_path / "run.csv").write_text(text, encoding="utf-8")
    result = score(tmp_path / "run.csv", tmp_path / "val.parquet", "match")
    assert [(row["answer"], row["match"]) for row in result["rows"]] == [
        ("None", 100),
        ("Yes, one", 100),
        ("", 0),
    ]


def test_an_id_that_two_scenes_share_needs_its_scene(references, tmp_path):
    (tmp_path / "run.csv").write_text("question_id,answer\nq0,yes\n")
    with pytest.raises(DriveLeoError, match="segment_id column"):
        score(tmp_path / "run.csv", references, "match")


def test_bad_arguments_are_refused_and_overwrite_nothing(references, write_run, tmp_path):
    run, other = write_run([["yes", "1"]] * 2), tmp_path / "other.json"
    other.write_text('{"mine": 1}')
    for arguments, message in (
        ({"references": references, "metrics": "blue"}, "did you mean 'bleu'"),
        ({"metrics": "match"}, "give --references"),
        ({"references": references, "metrics": "match", "out": other}, "unknown origin.*--overwrite"),
        ({"references": references, "resamples": "many"}, "resamples is 'many'"),
        ({"references": 3}, "references is 3"),
        ({"references": references, "metrics": "cra"}, "--latin-square"),
    ):
        with pytest.raises(DriveLeoError, match=message):
            score(run, **arguments)
    assert other.read_text() == '{"mine": 1}'


def test_balanced_choice_gives_a_constant_answer_fifty(write_references, write_run):
    truths = ["Yes."] * 9 + ["No."] * 3
    references = write_references([[("Is it?", (truth,)), ("Is it rare?", ("No.",))] for truth in truths])
    result = score(write_run([["Yes, it is.", "No"]] * 12), references, "choice,balanced_choice")
    assert (result["choice"], result["balanced_choice"]) == (87.5, 50)
    assert result["intervals"]["balanced_choice"] == {"low": 50, "high": 50}


@pytest.mark.skipif(not CAMVID.is_dir(), reason="../shared/data/camvid-qa is absent")
def test_balanced_choice_equals_the_data_sets_own_script(tmp_path):
    table, chance = CAMVID / "evaluation/val.parquet", random.Random(0)
    said = ["Yes, on the left, by the trees.", "There are no buildings to the right.", "I cannot tell."]
    rows = [Prediction(*item.key, chance.choice(said)) for item in read_references(table).items]
    write_predictions(tmp_path / "run.csv", rows)
    expected = runpy.run_path(str(CAMVID / "accuracy.py"))["balanced_accuracy"](tmp_path / "run.csv", table)
    assert score(tmp_path / "run.csv", table, "balanced_choice")["balanced_choice"] == pytest.approx(expected)


def test_compare_is_paired_and_lists_the_flips(cli, write_references, write_run):
    # The scenes differ widely, and B gains one question in each but the first, where it loses one.
    references = write_references([[("Is it?", ("yes",))] * 10] * 10)
    counts = [9, *range(9)]
    a = write_run([["yes"] * n + ["no"] * (10 - n) for n in counts], "a.csv")
    b = write_run([["yes"] * n + ["no"] * (10 - n) for n in (8, *range(1, 10))], "b.csv")
    result = json.loads(
        cli("compare", a, b, "--references", references, "--metrics", "match", "--json").stdout
    )
    scores = result["match"]
    assert (scores["a"], scores["b"], scores["difference"]) == pytest.approx((45, 53, 8))
    assert 0 < scores["low"] < 8 < scores["high"] <= 10
    assert len(result["flipped"]["gained"]) == 9
    assert [(f["segment_id"], f["question_id"], f["a"], f["b"]) for f in result["flipped"]["lost"]] == [
        ("s0", "q8", "yes", "no")
    ]
    printed = cli("compare", a, b, "--references", references, "--metrics", "match").stdout
    assert "B is higher" in printed
    assert "q8 in s0" in printed
    assert compare(a, a, references, "match")["match"] == {
        "a": 45,
        "b": 45,
        "difference": 0,
        "low": 0,
        "high": 0,
    }


def test_a_result_replaces_only_its_own_unedited_self(references, write_run, tmp_path):
    run, other, out = (
        write_run([["yes", "1"]] * 2),
        write_run([["no", "1"]] * 2, "b.csv"),
        tmp_path / "r.json",
    )
    score(run, references, "match", out=out)
    score(run, references, "choice", out=out)
    with pytest.raises(DriveLeoError, match="from other inputs"):
        score(other, references, "match", out=out)
    assert json.loads(out.read_text())["choice"] == 100
    score(other, references, "match", out=out, overwrite=True)
    assert json.loads(out.read_text())["match"] == 50


def test_one_answer_to_everything_is_pointed_out(cli, write_references, write_run):
    truths = ["Yes.", "Yes.", "No."] * 8
    references = write_references(
        [[("Is it?", (truth,)), ("How many?", (str(n),))] for n, truth in enumerate(truths)]
    )

    def run(name, first, second):
        return write_run([[first(n), second(n)] for n in range(24)], name)

    varied = run("varied.csv", lambda n: "Yes" if n % 3 else "No", lambda n: "many" * n)
    for said, note in (
        (run("a.csv", lambda n: "Yes", lambda n: "Yes"), "one answer, 'Yes', to all 48 questions"),
        (run("b.csv", lambda n: "Yes", lambda n: "2"), "one answer to each of 2 recurring questions"),
        (
            run("c.csv", lambda n: f"Yes, {n}" if n else "No", str),
            "23 of the 24 questions of the kind 'yes or no'",
        ),
    ):
        assert note in cli("score", said, "--references", references, "--metrics", "choice").stdout
    printed = cli("compare", varied, said, "--references", references, "--metrics", "choice").stdout
    assert "B is higher, but see the note" in printed and "B: It gives one" in printed
    assert "A: It gives one" not in printed


def test_compare_says_when_its_sides_were_shown_different_frames(references, write_predicted):
    a, b = (write_predicted(references, [["yes", "1"]] * 2, name) for name in ("a.csv", "b.csv"))
    assert not any("frames" in note for note in compare(a, b, metrics="match")["notes"])
    record = read_record(b)
    record["model"]["prompt"]["frames"] = [0, 4]
    write_record(b, record)
    notes = " ".join(compare(a, b, metrics="match")["notes"])
    assert "different frames (A 2 frames of each scene; B frames 0, 4 of each scene)" in notes


def test_two_runs_that_both_saw_a_scenes_only_frame_saw_the_same(write_references, write_predicted, tmp_path):
    references = write_references([[("Red?", ("yes",))]], (Frame(str(tmp_path / "0.jpg")),))
    a, b = (write_predicted(references, [["yes"]], name) for name in ("a.csv", "b.csv"))
    record = read_record(b)
    record["model"]["prompt"]["frames"] = 5
    write_record(b, record)
    assert not any("frames" in note for note in compare(a, b, metrics="match")["notes"])
    write_record(b, record | {"scenes": {"path": "rear.jsonl", "fingerprint": "other"}})
    assert "answered different scene files" in " ".join(compare(a, b, metrics="match")["notes"])


def test_an_answer_that_is_only_history_is_no_reference(write_run, tmp_path):
    turns = Question("q0", "Red?", ("Yes",), learn=False), Question("q1", "Sure?", ("No",), parent="q0")
    write_scenes(tmp_path / "chat.jsonl", [Scene("s0", (), turns)])
    result = score(write_run([["No", "No"]]), tmp_path / "chat.jsonl", "match")
    assert (result["questions"], result["match"]) == (1, 100)


def test_scoring_by_rule_never_imports_torch(references, write_run):
    code = (
        "import sys; from drive_leo.evaluation import report, scoring; scoring.score(*sys.argv[1:], 'match')"
    )
    check = "; sys.exit('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code + check, write_run([["", ""]] * 2), references]).returncode
        == 0
    )


def test_results_are_dicts_that_a_notebook_shows_as_tables(write_references, write_run):
    formatter = pytest.importorskip("IPython.core.formatters").DisplayFormatter()
    references = write_references([[("Is it <b>red</b>?", ("yes",), "<i>kind</i>"), SCENE[1]]] * 2)
    a, b = write_run([["no", "1"]] * 2, "a.csv"), write_run([["yes", "1"]] * 2, "b.csv")
    for result, cell in (
        (score(a, references, "match"), "50.00"),
        (compare(a, b, references, "match"), "+50.00"),
    ):
        assert json.loads(json.dumps(result)) == result
        shown, _ = formatter.format(result)
        assert f">{cell}</td>" in shown["text/html"]
        assert "&lt;i&gt;kind" in shown["text/html"] and "<b>" not in shown["text/html"]
        assert cell in shown["text/plain"] and "fingerprint" not in shown["text/plain"]
