import threading
from contextlib import closing

import pytest

from drive_leo.apps.dashboard import workspace as workspace_module
from drive_leo.apps.dashboard.page.status import Status
from drive_leo.apps.dashboard.review import reading
from drive_leo.apps.dashboard.review.actions import ListRows
from drive_leo.apps.dashboard.workspace import Workspace
from drive_leo.errors import DriveLeoError
from drive_leo.predictions import Prediction, write_table
from drive_leo.scenes import Question, Recording, Scene, read_scenes, write_scenes
from tests.apps.dashboard.footage import WAIT, save


def rows(workspace, **filters):
    return ListRows(**{"after": 99} | filters).run(workspace)


def listed(workspace, **filters):
    return ["/".join(row["key"]) for row in rows(workspace, **filters)["rows"]]


def test_filters_on_one_file(open_workspace, predictor, prediction_files):
    workspace = open_workspace(predictor, prediction_files[:1])
    assert workspace.review.table.filters == ["All", "Wrong", "Right", "Unanswered", "Not reviewed"]
    assert listed(workspace, show="Wrong") == ["junction/markup", "motorway/van"]
    assert listed(workspace, show="Wrong", filter="WHITE van") == ["motorway/van"]
    assert listed(workspace, show="Right") == ["junction/light", "surround/van"]


def test_with_no_judge_an_open_answer_only_differs(open_workspace, predictor, tmp_path):
    (tmp_path / "a.csv").write_text("question_id,answer\nlight,No\nwhy,People are crossing\n")
    light, why = rows(open_workspace(predictor, [tmp_path / "a.csv"]), show="Wrong")["rows"]
    assert ">Wrong<" in light["cells"] and ">Differs<" in why["cells"]


def test_no_judge_is_not_waited_for_while_the_model_loads(
    scene_file, prediction_files, predictor, tmp_path, monkeypatch
):
    from drive_leo.inference import loading

    loaded = threading.Event()
    monkeypatch.setattr(loading, "load_engine", lambda *_, **__: loaded.wait(WAIT) and predictor)
    workspace = Workspace(
        scene_file, "slow", prediction_files, judge="none", save_to=tmp_path / "saved.jsonl"
    )
    line = rows(workspace)["verdicts"]
    loaded.set()
    workspace.close()
    assert "as there is no judge" in line


def test_two_files_disagree_beyond_case_and_punctuation(workspace):
    assert workspace.review.table.names == ["first", "second"]
    assert listed(workspace, show="Disagree") == ["junction/light", "motorway/van"]
    assert listed(workspace, show="Only one right") == ["junction/light", "motorway/van"]


def test_a_row_that_one_file_lacks_is_unanswered_and_nothing_else(
    open_workspace, predictor, prediction_files, tmp_path
):
    (tmp_path / "few.csv").write_text("question_id,segment_id,answer\nvan,surround,No\n")
    workspace = open_workspace(predictor, [prediction_files[0], tmp_path / "few.csv"])
    shown = {show: listed(workspace, show=show) for show in ("Wrong", "Right", "Disagree", "Only one right")}
    assert shown == {"Wrong": [], "Right": ["surround/van"], "Disagree": [], "Only one right": []}
    assert listed(workspace, show="Unanswered") == [
        *("junction/light", "junction/why", "junction/markup", "motorway/van", "unreadable/van")
    ]
    assert "Unanswered" in rows(workspace)["rows"][0]["cells"]


def test_questions_that_no_file_answers_are_unanswered(workspace):
    assert listed(workspace, show="Unanswered") == ["junction/why", "unreadable/van"]
    assert "No answer to 2 questions" in rows(workspace)["notes"]


def test_the_text_filter_finds_corrections_and_reviewers(workspace):
    assert listed(workspace, filter="van lorry") == []
    save(workspace, "motorway", "Is there a van ahead?", "No, a Lorry.", by="second")
    assert listed(workspace, filter="van lorry") == listed(workspace, filter="second") == ["motorway/van"]
    save(workspace, "motorway", "Is there a van ahead?", "No.", seen="No, a Lorry.")
    assert listed(workspace, filter="van lorry") == []


def test_long_files_fill_the_table_behind_the_page(
    workspace, scene_file, prediction_files, predictor, tmp_path, monkeypatch
):
    whole, read, begun, going = (
        workspace.review.table,
        reading.Review.read,
        threading.Event(),
        threading.Event(),
    )
    monkeypatch.setattr(workspace_module, "LONG_BYTES", 0)
    monkeypatch.setattr(reading, "FIRST_ROWS", 2)
    monkeypatch.setattr(reading, "ROWS_AT_A_TIME", 4)
    monkeypatch.setattr(reading.Review, "read", lambda self: begun.set() or (going.wait(WAIT) and read(self)))
    with closing(
        Workspace(scene_file, predictor, prediction_files, judge="none", save_to=tmp_path / "b")
    ) as slow:
        assert begun.wait(WAIT) and rows(slow)["reading"]
        assert listed(slow) == ["junction/light", "junction/markup"]
        assert save(slow, "junction", "Is the light red?", "No.")["label"]
        going.set()
        assert slow.reading.settled.wait(WAIT) and not rows(slow)["reading"]
        assert slow.review.table.rows == whole.rows and len(listed(slow, show="Not reviewed")) == 3


def test_a_fault_late_in_a_long_file_is_said_on_the_page(open_workspace, predictor, tmp_path, monkeypatch):
    monkeypatch.setattr(workspace_module, "LONG_BYTES", 0)
    (tmp_path / "a.csv").write_text("question_id,question,answer\nlight,Is it raining?,No\n")
    (fault,) = Status().run(open_workspace(predictor, [tmp_path / "a.csv"]))["faults"]
    assert "answers 'Is it raining" in fault


def test_a_place_holds_while_saves_shorten_the_list(workspace):
    save(workspace, "junction", "Is the light red?", "No.")
    save(workspace, "motorway", "Is there a van ahead?", "No.")
    save(workspace, "motorway", "A question of my own?", "No.")
    assert listed(workspace, show="Not reviewed") == ["junction/markup", "surround/van"]
    reply = rows(workspace, show="Not reviewed", scene="motorway", question="van")
    assert ([row["key"][0] for row in reply["rows"]], reply["before"]) == (["motorway", "surround"], 1)
    assert "2 of 4 reviewed</b> · 3 answers saved" in Status().run(workspace)["progress"]


def test_a_table_opens_on_its_likeliest_yes(open_workspace, predictor, tmp_path):
    asked = (Question("q", "Is there a cyclist?"),)
    scenes = [Scene(f"{n}", (), asked, recording=Recording("/fleet/a.mp4", 80 * n, 83 * n)) for n in range(4)]
    said = [Prediction(s.id, "q", "Maybe", yes) for s, yes in zip(scenes, (0.2, 0.9, None, 0.0), strict=True)]
    write_scenes(tmp_path / "fleet.jsonl", scenes)
    write_table(tmp_path / "table.csv", scenes, said)
    workspace = open_workspace(predictor, [tmp_path / "table.csv"], tmp_path / "fleet.jsonl")
    assert listed(workspace) == ["1/q", "0/q", "3/q", "2/q"]
    assert listed(workspace, order="Least likely yes first") == ["3/q", "0/q", "1/q", "2/q"]
    assert "a.mp4 at 1:23" in rows(workspace)["rows"][0]["cells"]


def test_a_teachers_labels_are_reviewed_least_certain_first(open_workspace, predictor, tmp_path):
    def label(name, confidence):
        return Question(name, f"{name}?", ("Yes.",), source="model", teacher="big", confidence=confidence)

    own = (label("a", 0.9), label("b", None), Question("mine", "Mine?", ("No.",)), label("c", 0.2))
    write_scenes(tmp_path / "labelled.jsonl", [Scene("s", (), own)])
    workspace = open_workspace(predictor, scenes=tmp_path / "labelled.jsonl")
    assert listed(workspace) == ["s/c", "s/a", "s/b"]
    assert rows(workspace)["rows"][0]["answers"] == ["Yes."] and not workspace.review.table.has_references
    save(workspace, "s", "c?", "No.", question_id="c")
    assert read_scenes(workspace.labels.path)[0].questions == (
        Question("c", "c?", ("No.",), source="user", replaces=("Yes.",)),
    )

    (tmp_path / "a.csv").write_text("question_id,answer\na,Yes\n")
    scored = open_workspace(predictor, [tmp_path / "a.csv"], tmp_path / "labelled.jsonl")
    assert "against model-labelled answers" in rows(scored)["verdicts"]


def test_a_verdict_can_be_changed_after_label_has_taken_it_in(
    open_workspace, predictor, scene_file, tmp_path
):
    from drive_leo.workflows.label import label

    scenes, out = tmp_path / "bare.jsonl", tmp_path / "labelled.jsonl"
    write_scenes(scenes, [Scene("s", read_scenes(scene_file)[0].frames, (Question("q", "Is it red?"),))])
    label(scenes, predictor, out)
    seen = None
    for verdict in ("Yes.", "No.", "Yes."):
        workspace = open_workspace(predictor, scenes=out, save_to=None)
        (row,) = rows(workspace)["rows"]
        assert (row["taken_in"] or {}).get("answer") == seen
        save(workspace, "s", "Is it red?", verdict, question_id="q", seen=seen, by="first")
        label(scenes, predictor, out)
        (held,), seen = read_scenes(out)[0].questions, verdict
        assert (held.answers, held.reviewer) == ((verdict,), "first")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question_id,segment_id,answer\nq,elsewhere,No\n", "has 1 answer, but none to a question"),
        ("question_id,answer\nvan,No\n", "3 scenes have a question 'van'; say which in a segment_id"),
        ("question_id,question,answer\nlight,Is it raining?,No\n", "answers 'Is it raining"),
    ],
)
def test_predictions_that_cannot_be_placed_are_refused(open_workspace, predictor, tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DriveLeoError, match=message):
        open_workspace(predictor, [tmp_path / "a.csv"])


def test_the_models_column_is_taken_as_score_takes_it(open_workspace, predictor, tmp_path):
    (tmp_path / "a.csv").write_text("question_id,answer,prediction\nlight,Yes.,No.\n")
    workspace = open_workspace(predictor, [tmp_path / "a.csv"])
    assert rows(workspace)["rows"][0]["answers"] == ["No."] and "prediction" in workspace.review.notes[0]
    assert rows(open_workspace(predictor, [tmp_path / "a.csv"], answer_column="answer"))["rows"][0][
        "answers"
    ] == ["Yes."]


def test_rows_that_are_left_out_are_counted(open_workspace, predictor, tmp_path):
    (tmp_path / "a.csv").write_text("Question_ID;Answer\nlight;Yes\nlight;No\nghost;No\n")
    review = open_workspace(predictor, [tmp_path / "a.csv"]).review
    assert [row.answers[0].answer for row in review.table.rows if any(row.answers)] == ["Yes"]
    assert "1 question twice" in review.notes[0] and "1 answer" in review.notes[1]
