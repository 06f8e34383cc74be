import html

import pytest

from drive_leo.apps.dashboard import views
from drive_leo.apps.dashboard.uploads import Upload
from drive_leo.apps.dashboard.visit import Visit
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Query
from drive_leo.scenes import MAX_TEXT_LENGTH
from tests.dashboard.footage import MARKUP, WAIT, finished, make_video


def test_follow_ups_see_earlier_turns_behind_one_encoding(workspace, watched, predictor):
    visit = Visit()
    first, second = visit.ask(workspace, "What is ahead?"), finished(visit.ask(workspace, "And why?"))
    queries = [Query("What is ahead?"), Query("And why?", (("What is ahead?", first.answer),))]
    expected = predictor.answer(predictor.encode(workspace.index[0].frames), queries)
    assert watched.queries == queries
    assert [(t.answer, t.cut_short) for t in (first, second)] == [(a.text, a.cut_short) for a in expected]
    assert len(watched.encoded) == 1 and first.encode_time and second.encode_time is None
    visit.new_chat()
    finished(visit.ask(workspace, "And why?"))
    assert watched.queries[-1] == Query("And why?")


def test_a_scenes_own_questions_get_the_answers_of_predict(workspace, predictor, scene_file, tmp_path):
    from drive_leo.workflows.predict import predict

    visit = Visit()
    visit.ask(workspace, "This must not reach them.")
    visit.ask_own(workspace, 2)
    finished(visit.ask_own(workspace, 1))
    rows = predict(scene_file, predictor, tmp_path / "answers.csv", skip_bad=True)
    assert {turn.own.id: turn.answer for turn in visit.chat.turns[1:]} == {
        row.question_id: row.answer for row in rows if row.segment_id == "junction"
    }


@pytest.mark.parametrize(("megabytes", "encodings"), [(100, 2), (0, 3)])
def test_the_cache_is_shared_and_bounded(open_workspace, watched, megabytes, encodings):
    workspace = open_workspace(watched, cache_megabytes=megabytes)
    for position in (0, 0, 1, 0):
        finished(Visit(position=position).ask(workspace, "What is ahead?"))
    assert len(watched.encoded) == encodings


def test_stopping_ends_the_work_and_drops_what_waits(workspace, watched):
    visit = Visit()
    watched.running.clear()
    running, waiting = visit.ask(workspace, "One?"), visit.ask(workspace, "Two?")
    assert watched.streaming.wait(WAIT)
    so_far = running.answer
    visit.chat.stop()
    watched.running.set()
    assert finished(Visit().ask(workspace, "Three?")).stage == "done"
    assert (running.stage, running.answer, waiting.stage) == ("stopped", so_far, "stopped")
    assert [query.question for query in watched.queries] == ["One?", "Three?"]
    assert watched.tokens <= 2 + watched.describe()["decoding"]["max_new_tokens"]


def test_an_overlong_question_is_refused_before_encoding(workspace, watched):
    visit = Visit()
    for question, message in ((" ", "is empty"), ("x" * (MAX_TEXT_LENGTH + 1), "the limit is 20,000")):
        with pytest.raises(DriveLeoError, match=message):
            visit.ask(workspace, question)
    assert "over the context of 8,192" in finished(visit.ask(workspace, "§" * 9000)).error
    assert watched.encoded == []
    assert finished(visit.ask(workspace, "Short?")).stage == "done"
    assert watched.queries == [Query("Short?")]


def test_an_upload_is_asked_about_at_the_playhead(workspace, watched, tmp_path):
    visit = Visit()
    visit.take(Upload([make_video(tmp_path / "a.avi")], workspace.media.folder))
    for playhead in (2.0, 5.0, 2.0):
        visit.move_to(playhead)
        finished(visit.ask(workspace, f"At {playhead}?"))
    assert [frames[-1].time for frames in watched.encoded] == [2, 5]
    assert [[asked for asked, _ in query.history] for query in watched.queries] == [[], [], ["At 2.0?"]]
    visit.close()
    assert list(workspace.media.folder.iterdir()) == []


def test_scenes_can_be_browsed_when_the_model_fails(open_workspace):
    workspace, visit = open_workspace("no-such-model.yaml"), Visit()
    reason = workspace.assistant.model.error
    assert "no-such-model.yaml" in reason and reason in html.unescape(views.chat(workspace, visit))
    assert "<video" in views.player(workspace, 0) and "motorway" in views.scene_list(workspace, visit)
    assert reason in finished(visit.ask(workspace, "Anyone?")).error


def test_an_unreadable_frame_fails_only_its_own_question(workspace):
    visit = Visit(position=3)
    assert "private.png is not a readable image" in finished(visit.ask(workspace, "What?")).error
    assert "private.png is not a readable image" in views.sees(workspace, visit)
    visit.open(0)
    assert finished(visit.ask(workspace, "What?")).stage == "done"


def test_what_the_model_sees_is_its_own_view(workspace, predictor):
    view, panel = predictor.view(workspace.index[0].frames), views.sees(workspace, Visit())
    assert f"<b>{view.tokens}</b> of 8,192 tokens" in panel
    assert panel.count('class="leo-tile"') == sum(len(chosen.boxes) for chosen in view.frames) > 2


def test_text_is_escaped(workspace):
    visit = Visit()
    finished(visit.ask_own(workspace, 2))
    for panel in (views.chat(workspace, visit), views.questions(workspace, visit)):
        assert "<img" not in panel and "<b>No" not in panel and MARKUP in html.unescape(panel)
