"""Never the wrong thing: which column is scored, which question an answer is to, and what can be given."""

import json
import shutil

import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.comparison import compare
from drive_leo.evaluation.report import report
from drive_leo.evaluation.results import format_result
from drive_leo.evaluation.scoring import score
from drive_leo.predictions import Prediction, write_predictions
from tests.places import FIXTURES, SHARED

SCENE = [("Is the gate open?", ("No.",)), ("How many vans?", ("Two.",))]
RIGHT, WRONG = ("No.", "Two."), ("Yes.", "Five.")


@pytest.fixture
def references(write_references):
    return write_references([SCENE])


@pytest.fixture
def table(tmp_path):
    def write(columns):
        rows = [{"id": f"q{n}"} | {name: texts[n] for name, texts in columns.items()} for n in range(2)]
        (tmp_path / "said.json").write_text(json.dumps(rows))
        return tmp_path / "said.json"

    return write


@pytest.mark.parametrize(
    "name",
    [
        *("prediction", "Pred", "predicted_answer", "modelOutput", "Model Answer", "response", "llava_pred"),
        "pred_label",
    ],
)
def test_a_column_that_is_plainly_the_models_is_taken_over_answer(name, table, references, capsys):
    facts = {"model": ("m", "m"), "correct": (0, 0), "pred_score": (1, 1), "response_time": (2, 2)}
    run = table({"answer": RIGHT, name: WRONG} | facts)
    result = score(run, references, "match")
    assert result["match"] == 0
    assert f"read from {name!r}, not 'answer'" in capsys.readouterr().err
    assert f"read from {name!r}" in format_result(result)
    assert score(run, references, "match", answer_column="Answer")["match"] == 100


@pytest.mark.parametrize(
    "others", [["output"], ["llava_answer"], ["pred", "response"], ["gpt4v"], ["model"], ["pred_count"]]
)
def test_an_ambiguous_column_is_refused_until_it_is_named(others, cli, table, references, tmp_path):
    run = table({"answer": RIGHT} | dict.fromkeys(others, WRONG))
    flags = ("--references", references, "--metrics", "match")
    for command in (("score", run), ("compare", run, run), ("report", run, "--out", tmp_path)):
        message = str(cli(*command, *flags).exception)
        assert "--answer-column" in message and others[0] in message
        assert cli(*command, *flags, "--answer-column", others[0]).exit_code == 0
    assert score(run, references, "match", answer_column=others[0])["match"] == 0
    with pytest.raises(DriveLeoError, match="no column named 'mine'"):
        score(run, references, "match", answer_column="mine")


def test_references_are_never_taken_for_answers_in_silence(table, references):
    with pytest.raises(DriveLeoError, match="no column that seems"):
        score(table({"gt_answer": RIGHT}), references, "match")
    assert score(table({"gt_answer": RIGHT, "answer": WRONG}), references, "match")["match"] == 0
    copied = score(table({"question": [q for q, _ in SCENE], "answer": RIGHT}), references, "match")
    assert any("copy of its reference" in note for note in copied["notes"])


def test_a_copy_is_seen_through_its_spelling_and_a_first_row_that_failed(table, references):
    with pytest.raises(DriveLeoError, match="may be in 'llava'"):
        score(table({"answer": ("no", "2"), "llava": WRONG}), references, "match")
    named = table({"answer": RIGHT, "model": ("llava", "llava")})
    assert score(named, references, "match")["match"] == 100
    named.write_text(json.dumps([{"id": "q0", "answer": "No."}, {"id": "q1", "answer": "Two.", "pred": "5"}]))
    with pytest.raises(DriveLeoError, match="item 1 has no column named 'pred'"):
        score(named, references, "match")
    with pytest.raises(DriveLeoError, match="item 1: answer holds an object"):
        score(table({"answer": [{"text": text} for text in RIGHT]}), references, "match")


@pytest.mark.parametrize("name", ["Q", "question_text", "prompt", "query", "instruction"])
def test_the_question_is_checked_under_its_other_names(name, table, references):
    asked = [f"<image>\n{question}\nBe brief." for question, _ in SCENE]
    assert score(table({name: asked, "answer": ("No.", "Five.")}), references, "match")["match"] == 50
    with pytest.raises(DriveLeoError, match=r"'q0' answers .*How many vans.* asks 'Is the gate open"):
        score(table({name: asked[::-1], "answer": ("No.", "Five.")}), references, "match")


@pytest.mark.parametrize(
    "prompts",
    [
        ["You are a driver."] * 2,
        [f"<|im_start|>user\nReady? {question}<|im_end|>" for question, _ in SCENE],
        [[{"role": "user", "content": question}] for question, _ in SCENE],
    ],
)
def test_a_prompt_may_hold_more_than_the_question_or_be_the_systems(prompts, table, references):
    assert score(table({"prompt": prompts, "answer": ("No.", "Five.")}), references, "match")["match"] == 50


ROWS = [{"qid": "q0", "answer": "No."}, {"qid": "q1", "answer": "Five."}]


@pytest.mark.parametrize(
    "whole",
    [
        {"q0": "No.", "q1": "Five."},
        {"q0": {"answer": "Yes.", "pred": "No."}, "q1": {"answer": "Two.", "pred": "Five."}},
        {"id": "run", "models": [{"name": "m"}], "results": ROWS},
        {"meta": {}, "data": {"results": ROWS}},
    ],
)
def test_json_holds_its_answers_by_id_or_in_an_inner_list(whole, references, tmp_path):
    (tmp_path / "said.json").write_text(json.dumps(whole))
    rows = score(tmp_path / "said.json", references, "match")["rows"]
    assert [row["answer"] for row in rows] == ["No.", "Five."]


def test_our_own_run_compares_with_a_file_whose_column_is_named(table, references, write_predicted):
    theirs, ours = table({"answer": RIGHT, "vlm": WRONG}), write_predicted(references, [RIGHT])
    assert compare(ours, theirs, metrics="match", answer_column="vlm")["match"]["difference"] == -100


@pytest.mark.parametrize(
    ("question", "same"),
    [
        ("<image>\nIs the gate open?", True),
        ("is the  gate open", True),
        ("Question: Is the gate open?\nAnswer in one word.", True),
        ("", True),
        ("How many vans?", False),
        ("Is the gate open on the left?", False),
        ("Is the gate open? If so, why?", False),
        ("Is the gate open? Options: A. Yes. B. No.", False),
    ],
)
def test_a_files_own_question_must_be_the_references(question, same, table, write_references):
    # The third question has no row, and the remedy for that must not hide the real fault.
    references = write_references([[*SCENE, SCENE[0]]])
    run = table({"question": (question, SCENE[1][0]), "answer": ("No.", "Five.")})
    with pytest.raises(DriveLeoError, match="no row" if same else "'q0' answers .* asks 'Is the gate open"):
        score(run, references, "match")


def test_a_question_edited_after_predict_is_named_and_a_changed_reference_is_fine(
    write_references, write_predicted
):
    run = write_predicted(write_references([SCENE] * 2), [RIGHT] * 2)
    write_references([[(question, ("Other.",)) for question, _ in SCENE]] * 2)
    result = score(run, metrics="match")
    assert result["match"] == 0
    assert "questions" not in result["run"] and not any("differs" in note for note in result["notes"])
    write_references([SCENE, [("Is the gate shut?", ("No.",)), ("How many buses?", ("Two.",))]])
    with pytest.raises(DriveLeoError, match="'q0' in scene 's1' is now 'Is the gate shut"):
        score(run, metrics="match")


def test_a_stored_record_identifies_its_questions_as_it_did(write_references):
    run = FIXTURES / "evaluation/v1-questions.csv"
    assert score(run, write_references([SCENE]), "match")["match"] == 50
    with pytest.raises(DriveLeoError, match="not what predict asked"):
        score(run, write_references([SCENE[::-1]]), "match")


def test_an_older_record_that_differs_is_scored_with_a_notice(write_references, write_predicted, capsys):
    run = write_predicted(write_references([SCENE]), [RIGHT], older=True)
    score(run, metrics="match")
    assert not capsys.readouterr().err
    write_references([[("Is the gate shut?", ("No.",)), SCENE[1]]])
    assert score(run, metrics="match")["match"] == 100
    assert "differs from the scenes" in capsys.readouterr().err


def test_a_json_object_is_read_from_its_results_and_long_ids_are_shown_whole(tmp_path):
    scene = f"{'a' * 32}_{'b' * 32}"
    lines = [f"{scene}_{n},{scene},{question},{answer}" for n, (question, (answer,)) in enumerate(SCENE)]
    (tmp_path / "truth.csv").write_text("\n".join(["question_id,segment_id,question,answer", *lines]))
    run, results = tmp_path / "said.json", [{"id": f"{scene}_{n}", "answer": RIGHT[n]} for n in range(2)]
    run.write_text(json.dumps({"version": 3, "authors": ["me"], "results": results}, indent=1))
    assert score(run, tmp_path / "truth.csv", "match")["match"] == 100
    assert "100.0" in report(run, tmp_path, references=tmp_path / "truth.csv", metrics="match")[1].read_text()
    run.write_text(json.dumps({"results": results[:1]}))
    with pytest.raises(DriveLeoError, match=f"'{scene}_1' in scene '{scene}'"):
        score(run, tmp_path / "truth.csv", "match")


def test_every_command_takes_a_folder_a_result_or_predictions(cli, references, write_predicted, tmp_path):
    folder = tmp_path / "tuned"
    run = write_predicted(references, [("No.", None)], "tuned/predictions.csv", cut_short=1)
    score(run, metrics="match", allow_missing=True, out=folder / "result.json")
    flags = ("--metrics", "choice", "--judge", "none")

    def check(source):
        result = json.loads(cli("score", source, *flags, "--json").stdout)
        assert (result["name"], result["choice"], result["cut_short"]) == ("tuned", 50, 1)
        assert json.loads(cli("compare", source, source, *flags, "--json").stdout)["choice"]["b"] == 50
        assert cli("report", source, *flags, "--out", tmp_path / "out", "--overwrite").exit_code == 0

    check(folder)
    check(folder / "result.json")
    # A result is whole by itself, on a machine that has neither its predictions nor its scenes.
    shutil.move(folder / "result.json", tmp_path / "moved.json")
    references.unlink()
    assert "which is gone; give --references" in str(cli("score", folder).exception)
    shutil.rmtree(folder)
    check(tmp_path / "moved.json")
    assert "holds no predictions.csv" in str(cli("score", tmp_path).exception)


def test_answers_that_are_not_whole_are_counted_beside_the_scores(write_references, write_run, tmp_path):
    references = write_references([SCENE * 2])
    kinds = [{"cut_short": True}, {"cut_short": True}, {"refused": True}, {}]
    rows = [Prediction("s0", f"q{n}", "No" if n < 2 else "", **kind) for n, kind in enumerate(kinds)]
    write_predictions(tmp_path / "ours.csv", rows)
    result = score(tmp_path / "ours.csv", references, "match")
    assert [result[name] for name in ("cut_short", "refused", "empty")] == [2, 1, 1]
    assert "2 answers cut short" in format_result(result).splitlines()[0]
    assert score(write_run([RIGHT * 2]), references, "match")["cut_short"] is None


@pytest.mark.skipif(not (SHARED / "cases").is_dir(), reason="../shared/cases is absent")
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("answer-beside-prediction", {"match": 0}),
        ("lettered-options", {"choice": 75}),
        ("yes-no-one-reference-in-words", {"choice": 100}),
        ("json-object-called-invalid", {"match": 100}),
        ("same-id-other-question", "'k_0' answers 'How many"),
        ("long-ids-cut-in-error", "b_1' in scene"),
    ],
)
def test_files_of_the_kinds_that_people_have(case, expected, cli):
    (said,), truth = (SHARED / "cases" / case).glob("said.*"), SHARED / "cases" / case / "truth.csv"
    ran = cli("score", said, "--references", truth, "--metrics", "match,choice", "--json")
    if isinstance(expected, str):
        assert expected in str(ran.exception)
    else:
        assert json.loads(ran.stdout).items() >= expected.items()
