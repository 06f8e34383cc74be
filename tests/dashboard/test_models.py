"""The dashboard with the other kinds of model, and with a judge."""

import pytest

from drive_leo.apps.dashboard import views
from drive_leo.apps.dashboard.visit import ReviewVisit, Visit
from drive_leo.evaluation.judge import load_judge
from tests.dashboard.footage import finished
from tests.evaluation.conftest import judge_folder  # noqa: F401 (a fixture)


def make_rose(folder):
    from tests import tiny

    base, rose = tiny.make_internvl(folder / "base"), {"every": 1, "blocks": 4, "width": 16}
    return tiny.write_yaml(folder / "rose.yaml", architecture="rose", base=base, encoders=["base"], rose=rose)


def make_hf(folder):
    from tests.evaluation.test_hf import make_llava

    return f"hf:{make_llava(folder)}"


@pytest.mark.parametrize("make", [make_rose, make_hf])
def test_any_predictor_answers_and_shows_its_frames(open_workspace, tmp_path, make):
    workspace, visit = open_workspace(make(tmp_path), settings={"max_new_tokens": 4}), Visit()
    visit.ask_own(workspace, 0)
    turn = finished(visit.ask(workspace, "And why?"))
    assert (turn.error, turn.stage) == ("", "done")
    model = workspace.assistant.model.value
    assert turn.answer == model.answer(model.encode(turn.scene.frames), [turn.query()])[0].text
    panel = views.sees(workspace, visit)
    assert panel.count("<figure>") == 2 and f"<b>{model.view(turn.scene.frames).tokens}</b>" in panel


def test_verdicts_are_the_judges_and_say_whose(open_workspace, predictor, prediction_files, judge_folder):  # noqa: F811
    workspace, judge = (
        open_workspace(predictor, prediction_files, judge=judge_folder),
        load_judge(judge_folder),
    )
    for row in workspace.review.rows:
        cases = [(row.question.question, row.question.answers, given.answer) for given in row.answers]
        assert row.verdicts == tuple(judge.verdicts([case])[0].correct for case in cases)
    assert "(not Lingo-Judge)" in views.review_table(workspace, workspace.review, ReviewVisit())

    visit = Visit()
    turn = finished(visit.ask_own(workspace, 0))
    assert [turn.verdict] == judge.verdicts([(turn.question, turn.own.answers, turn.answer)])
    assert f"{turn.verdict.probability:.2f}</span>" in views.chat(workspace, visit)
    assert finished(visit.ask(workspace, "With no reference?")).verdict is None
