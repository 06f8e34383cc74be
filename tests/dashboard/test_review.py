import shutil

import pytest

from drive_leo.apps.dashboard import views
from drive_leo.apps.dashboard.labels import Labels
from drive_leo.apps.dashboard.uploads import Upload
from drive_leo.apps.dashboard.visit import ReviewVisit, Visit
from drive_leo.errors import DriveLeoError
from drive_leo.predictions import Prediction, write_table
from drive_leo.scenes import Frame, Question, Recording, Scene, read_scenes, write_scenes
from tests.dashboard.footage import finished, make_video


def listed(review, *filters):
    return [f"{review.rows[n].scene_id}/{review.rows[n].question.id}" for n in review.select(*filters)]


def saved(workspace):
    return [
        (s.id, q.id, q.answers, q.source) for s in read_scenes(workspace.labels.path) for q in s.questions
    ]


def test_filters_on_one_file(open_workspace, predictor, prediction_files):
    review = open_workspace(predictor, prediction_files[:1]).review
    assert review.filters == ["All", "Wrong", "Right"]
    assert listed(review, "Wrong") == ["junction/markup", "motorway/van"]
    assert listed(review, "Wrong", "WHITE van") == ["motorway/van"]
    assert listed(review, "Right") == ["junction/light", "surround/van"]


def test_with_no_judge_an_open_answer_only_differs(open_workspace, predictor, tmp_path):
    (tmp_path / "a.csv").write_text("question_id,answer\nlight,No\nwhy,People are crossing\n")
    workspace, visit = open_workspace(predictor, [tmp_path / "a.csv"]), ReviewVisit()
    visit.select(workspace.review, "Wrong", "", "Scene order")
    table = views.review_table(workspace, workspace.review, visit)
    assert table.index(">Wrong<") < table.index(">Differs<") and "as there is no judge" in table


def test_two_files_disagree_beyond_case_and_punctuation(workspace):
    assert workspace.review.names == ["first", "second"]
    assert listed(workspace.review, "Disagree") == ["junction/light", "motorway/van"]
    assert listed(workspace.review, "Only one right") == ["junction/light", "motorway/van"]


def test_a_table_opens_on_its_likeliest_yes(open_workspace, predictor, tmp_path):
    asked = (Question("q", "Is there a cyclist?"),)
    scenes = [
        Scene(f"clip-{n}", (), asked, recording=Recording("/fleet/a.mp4", 80 * n, 83 * n)) for n in range(4)
    ]
    rows = [Prediction(s.id, "q", "Maybe", yes) for s, yes in zip(scenes, (0.2, 0.9, None, 0.0), strict=True)]
    write_scenes(tmp_path / "fleet.jsonl", scenes)
    write_table(tmp_path / "table.csv", scenes, rows)
    workspace = open_workspace(predictor, [tmp_path / "table.csv"], tmp_path / "fleet.jsonl")
    review, visit = workspace.review, ReviewVisit()
    visit.select(review, "All", "", review.first_order)
    assert visit.listed == [1, 0, 3, 2]
    assert review.select(order="Least likely yes first") == [3, 0, 1, 2]
    assert "a.mp4 at 1:23" in views.review_table(workspace, review, visit)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question_id,segment_id,answer\nq,elsewhere,No\n", "has 1 answer, but none to a question"),
        ("question_id,answer\nvan,No\n", "3 scenes have a question 'van'; add a segment_id"),
    ],
)
def test_predictions_that_cannot_be_placed_are_refused(open_workspace, predictor, tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DriveLeoError, match=message):
        open_workspace(predictor, [tmp_path / "a.csv"])


def test_rows_that_are_left_out_are_counted(open_workspace, predictor, tmp_path):
    (tmp_path / "a.csv").write_text("Question_ID;Answer\nlight;Yes\nlight;No\nghost;No\n")
    review = open_workspace(predictor, [tmp_path / "a.csv"]).review
    assert [row.answers[0].answer for row in review.rows] == ["Yes"]
    assert "1 question twice" in review.notes[0] and "1 answer" in review.notes[1]


def test_accepting_and_correcting_leave_the_source_alone(workspace, scene_file):
    before, visit = scene_file.read_bytes(), ReviewVisit()
    visit.select(workspace.review, "Disagree", "", "Scene order")
    for _ in range(2):  # The second is a key pressed again before the page moved on.
        visit.accept(workspace, 0, column=1)
    assert saved(workspace) == [("junction", "light", ("No.",), "model")]
    visit.save(workspace, "No, a lorry.")
    visit.go_to(0)
    visit.save(workspace, "It is amber.")
    assert saved(workspace) == [
        ("junction", "light", ("It is amber.",), "user"),
        ("motorway", "van", ("No, a lorry.",), "user"),
    ]
    assert read_scenes(workspace.labels.path)[0].frames == workspace.index[0].frames
    assert scene_file.read_bytes() == before


def test_a_saved_follow_up_brings_its_parent(workspace):
    visit = Visit()
    turn = finished(visit.ask_own(workspace, 1))
    visit.save(workspace, turn.question, "People are crossing.", turn)
    light, why = read_scenes(workspace.labels.path)[0].questions
    assert light == workspace.index[0].questions[0]
    assert (why.parent, why.answers, why.source) == ("light", ("People are crossing.",), "user")


def test_a_label_for_an_upload_outlives_it(workspace, predictor, tmp_path):
    visit = Visit()
    visit.take(Upload([make_video(tmp_path / "a.avi")], workspace.media.folder))
    turn = finished(visit.ask(workspace, "What is ahead?"))
    visit.save(workspace, "Is it raining?", "No.", None)
    visit.save(workspace, turn.question, turn.answer, turn)
    visit.close()
    (scene,) = read_scenes(workspace.labels.path)
    assert [question.source for question in scene.questions] == ["user", "model"]
    assert predictor.answer(predictor.encode(scene.frames), [turn.question])[0].text == turn.answer


def test_two_dashboards_share_a_file(workspace):
    other = Labels(workspace.labels.path, ())
    workspace.labels.save(workspace.index[0], "One?", "1", "user")
    other.save(workspace.index[1], "Two?", "2", "user")
    assert [answers for _, _, answers, _ in saved(workspace)] == [("1",), ("2",)]


def test_saving_refuses_what_would_spoil_a_file(workspace, scene_file, tmp_path):
    source = shutil.copy(scene_file, tmp_path / "source.jsonl")
    (tmp_path / "link.jsonl").symlink_to(source)
    with pytest.raises(DriveLeoError, match="never changed"):
        Labels(tmp_path / "link.jsonl", [source])
    workspace.labels.save(workspace.index[0], "One?", "1", "user")
    with pytest.raises(DriveLeoError, match="another scene with the id 'junction'"):
        workspace.labels.save(Scene("junction", (Frame("/other.jpg"),)), "Two?", "2", "user")
    with pytest.raises(DriveLeoError, match="answer is empty"):
        workspace.labels.save(workspace.index[0], "Two?", " ", "user")
    with pytest.raises(DriveLeoError, match="cannot be written"):
        Labels(source / "below-a-file.jsonl", ()).save(workspace.index[0], "Two?", "2", "user")
    assert len(saved(workspace)) == 1
