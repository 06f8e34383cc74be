"""The Search tab's actions, against the search's own ranking and the engine's own answers."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from drive_leo.apps.dashboard.review.actions import ListRows
from drive_leo.apps.dashboard.saving.actions import Save
from drive_leo.apps.dashboard.search.actions import Check, ListQueries, Pick, Rank, Watch
from drive_leo.apps.dashboard.search.timelines import timelines
from drive_leo.errors import DriveLeoError
from drive_leo.predictions import Prediction, write_predictions
from drive_leo.scenes import read_scenes
from drive_leo.workflows.search import open_search, search
from tests.apps.dashboard.footage import change, colours_at, nearest_colour

BUS = {"query": "a bus"}


@pytest.fixture
def workspace(open_workspace, predictor, searched):
    return open_workspace(predictor, scenes=searched)


def listed(workspace, sought=BUS, **more):
    return Rank(sought=sought, **more).run(workspace)["events"]


def mark(workspace, event, answer):
    wanted = change(None, event["question"], answer, subject=event["subject"], question_id=event["key"][1])
    return Save(changes=[wanted]).run(workspace)["results"][0]


def picked(workspace, recording, share):
    return Pick(sought=BUS, recording=recording, share=share).run(workspace)["event"]


@pytest.mark.parametrize(
    ("recording", "share", "first"), [("drive.avi", 9.5 / 24, 7), ("stills", 3.5 / 6, 1)]
)
def test_an_event_plays_with_a_little_before_and_after(workspace, recording, share, first):
    event = picked(workspace, recording, share)
    reply = Watch(subject=event["subject"]).run(workspace)
    video = workspace.media.fetch(re.search(r'video src="media/(.*?)"', reply["player"])[1])
    assert colours_at(video, [0.1, 1.1, 2.1, 3.1, 4.1]) == [(first + n) % 6 for n in range(5)]
    assert reply["moments"] == [(n, f"{recording}@{first + n}s") for n in (1, 2, 3)]


def test_a_mark_is_saved_on_the_picture_that_was_shown_and_is_learnt_from(workspace, searched):
    wrong, right = picked(workspace, "drive.avi", 9.5 / 24), picked(workspace, "stills", 1)
    assert [mark(workspace, *one)["label"]["answer"] for one in ((wrong, "No"), (right, "Yes"))] == [
        "No",
        "Yes",
    ]
    scenes = read_scenes(workspace.labels.path)
    workspace.close()
    assert [nearest_colour(Image.open(s.frames[-1].path).getpixel((9, 9))) for s in scenes] == [3, 5]
    assert [(q.question, q.source) for s in scenes for q in s.questions] == [("Is there a bus?", "user")] * 2

    apart = open_search(searched)
    finding = apart.rank("a bus", apart.marks(scenes, "a bus"), limit=26, at_least=26)
    assert finding.marks == 2 and not np.allclose(finding.unchecked, apart.rank("a bus").unchecked)
    ids = [apart.library.scene_id(event.peak_place) for event in finding.events]
    assert [event["key"][0] for event in listed(workspace)] == ids and ids[0] == "stills@5s"
    assert [event["key"][0] for event in listed(workspace, show="Marked")] == ["stills@5s", "drive.avi@9s"]
    assert not any(event["saved"] for event in listed(workspace, show="Not marked"))


def test_label_and_train_take_the_marks(open_workspace, predictor, tiny_model, searched, tmp_path):
    from drive_leo.training.launch import train
    from drive_leo.workflows.label import label

    folder = shutil.copytree(searched.parent, tmp_path / "copy") / "found"
    workspace = open_workspace(predictor, scenes=folder, save_to=None)
    event = listed(workspace, {"query": "a tram"})[0]
    mark(workspace, event, "Yes")
    assert ListQueries().run(workspace)["queries"] == ["a bus", "Is there a tram?"]
    workspace.close()
    label(folder, predictor, tmp_path / "labelled.jsonl")
    held = {(s.id, q.question): q for s in read_scenes(tmp_path / "labelled.jsonl") for q in s.questions}
    assert (own := held[event["key"][0], "Is there a tram?"]).answers == ("Yes",) and own.source == "user"
    data, output = str(folder / "events.reviewed.jsonl"), str(tmp_path / "run")
    train("lingoqa-small", {"model": tiny_model, "data": data, "output": output, "max_steps": 1})


def test_the_verdicts_are_the_models_own(workspace, predictor, tmp_path):
    assert list(Check(sought=BUS, count=3).news(workspace))[-1] == {"stage": "done"}
    reply, footage = Rank(sought=BUS, count=2).run(workspace), workspace.footage
    assert not reply["unchecked"]
    for event in reply["events"]:
        moment = footage.moment(event["key"][0])
        clip = footage.library.clip._replace(frames=predictor.describe()["prompt"]["frames"])
        (scene,) = footage.library.parts([moment], clip)[0].recording.scenes(clip, tmp_path)
        (yes,) = predictor.yes_probabilities(predictor.encode(scene), ["Is there a bus?"])
        assert f"Model: {'yes' if yes >= 0.5 else 'no'} {yes:.2f}<" in event["card"]


def test_a_short_event_shows_on_a_long_timeline(searched):
    apart = open_search(searched)
    library = type(apart.library)([replace(apart.library.recordings[0], times=tuple(range(36_001)))], None)
    scores = np.where(np.arange(36_001) == 27_000, 0.9, 0.2)
    (line,), cut_off, more = timelines(library, replace(apart.rank("a bus"), scores=scores))
    assert (line.over, line.under.count("v-20h"), cut_off, more) == ("M74.67 100v-90h0.33v90z", 299, 50, 0)


def test_a_moment_that_is_gone_or_another_is_refused(workspace):
    event = listed(workspace)[0]
    for changed, message in (({"stamp": "0"}, "other frames"), ({"scene": "drive.avi@99s"}, "no moment")):
        assert message in mark(workspace, event | {"subject": event["subject"] | changed}, "No")["error"]
    with pytest.raises(DriveLeoError, match="empty"):
        listed(workspace, {"query": " "})


def test_an_index_alone_opens_and_a_rows_answer_follows_its_probability(
    open_workspace, predictor, searched, tmp_path
):
    given = {"out": tmp_path / "found", "index_model": searched.with_name("siglip")}
    search(searched.with_name("footage") / "drive.avi", **given)
    assert listed(open_workspace(predictor, scenes=given["out"]))

    search(searched.with_name("footage") / "drive.avi", "a bus", **given)
    scene = read_scenes(given["out"] / "events.jsonl")[0]
    under_a_high_cut_off = Prediction(scene.id, scene.questions[0].id, "No", 0.98)
    write_predictions(given["out"] / "events.predictions.csv", [under_a_high_cut_off])
    (row,) = ListRows(after=9).run(open_workspace(predictor, scenes=given["out"]))["rows"]
    assert row["answers"] == ["Yes"] and "0.98" in row["cells"]


def test_a_search_of_the_first_version_opens(open_workspace, predictor, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "fixtures/search-v1", tmp_path / "old") / "found"
    workspace = open_workspace(predictor, scenes=folder)
    sought = {"query": ListQueries().run(workspace)["queries"][0]}
    event = listed(workspace, sought)[0]
    assert "<video" in Watch(subject=event["subject"]).run(workspace)["player"]
    mark(workspace, event, "No")
    assert event["key"] not in [other["key"] for other in listed(workspace, sought, count=1)]
    with pytest.raises(DriveLeoError, match="has no index"):
        listed(workspace)
