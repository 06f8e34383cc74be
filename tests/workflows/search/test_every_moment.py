"""`search --every-moment` on numbered frames, against the same model asked frame by frame."""

import inspect
import json
import math
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from drive_leo.apps.commands import footage as commands
from drive_leo.data_prep import commands as data_commands
from drive_leo.data_prep.common import archives
from drive_leo.data_prep.video import Cutting
from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.model.encoders import VisionEncoder
from drive_leo.predictions import read_predictions
from drive_leo.scenes import read_scenes
from drive_leo.workflows import search as workflow
from drive_leo.workflows.search.checks import Store
from tests import places
from tests.data_prep.makers import number_of, numbers, write_image, write_video
from tests.mock_endpoint import completion, mock_endpoint
from tests.workflows.search.makers import table

search = partial(workflow.search, every_moment=True)
CAR, ODD = "Is there a car?", "=Is the <b>light</b> red?"
FIXTURE = places.FIXTURES / "search-v1"


@pytest.fixture(scope="module")
def searched(footage, tiny_model, run, tmp_path_factory):
    """A search whose threshold lets about half of the first question's moments through."""
    out = tmp_path_factory.mktemp("found")
    words = ["search", footage, "-q", CAR, "-q", ODD, "--model", tiny_model, "--out", out, "--keep-features"]
    words += ["--every-moment", "--gap", 0]
    first = run(*words)
    scores = {
        (r["question"], r["recording"], float(r["time"])): float(r["score"])
        for r in table(out / "scores.csv")
    }
    threshold = sorted(score for key, score in scores.items() if key[0] == CAR)[7]
    second = run(*words, "--threshold", threshold, "--cut", "--json")
    return SimpleNamespace(out=out, scores=scores, threshold=threshold, first=first, second=second)


def test_each_second_has_the_score_of_its_clip_asked_alone(searched, footage, engine, tmp_path):
    expected = {}
    for name, seconds in (("a.mp4", 9), ("day two/b@1.mp4", 5)):
        for second in range(seconds):
            clip = engine.encode(video.save_clip(footage / name, second, tmp_path, frames=2))
            expected[CAR, name, second] = engine.yes_probabilities(clip, [CAR])[0]
            expected[f"'{ODD}", name, second] = engine.yes_probabilities(clip, [ODD])[0]
    assert searched.scores == pytest.approx(expected, abs=1e-5)
    assert len({round(score, 4) for score in expected.values()}) > 20
    assert searched.first.stdout.count("the cut-off of 0.5") == 2


def test_events_are_the_runs_of_hits_best_first(searched):
    rows = table(searched.out / "events.csv")
    assert list(rows[0])[:6] == ["question", "recording", "start", "end", "peak", "score"]
    assert [row["score"] for row in rows] == sorted((row["score"] for row in rows), key=float, reverse=True)
    hits, covered = {key for key, score in searched.scores.items() if score >= searched.threshold}, set()
    for row in (row for row in rows if row["above_threshold"] == "True"):
        start, end = int(float(row["start"])), int(float(row["end"]))
        before, *inside, after = ((row["question"], row["recording"], t) for t in range(start - 1, end + 2))
        peak = max(inside, key=searched.scores.get)
        assert (float(row["peak"]), float(row["score"])) == (peak[2], searched.scores[peak])
        assert not {before, after} & hits
        covered.update(inside)
    assert covered == hits
    printed = json.loads(searched.second.stdout)["questions"][0]
    assert (printed["threshold"], printed["hits"]) == (searched.threshold, 7)


def test_each_event_is_a_video_with_a_second_on_each_side(searched):
    rows = table(searched.out / "events.csv")
    assert len(rows) == len(list((searched.out / "clips").iterdir()))
    for row in rows:
        first, last = (0, 84) if row["recording"] == "a.mp4" else (500, 544)
        shown = [number_of(image) for _, image in video.iter_frames(searched.out / row["video"])]
        start, end = (first + round(10 * float(row[name])) for name in ("start", "end"))
        assert sorted(set(shown)) == list(range(max(first, start - 10), min(last, end + 10) + 1))


def test_the_scene_files_hold_the_peaks_and_both_kinds_of_moment(searched):
    scenes = {scene.id: scene for scene in read_scenes(searched.out / "events.jsonl")}
    rows, answers = (
        table(searched.out / "events.csv"),
        read_predictions(searched.out / "events.predictions.csv"),
    )
    assert sorted(row.yes_probability for row in answers) == sorted(float(row["score"]) for row in rows)
    for row in rows:
        scene = scenes[f"{row['recording']}@{float(row['peak']):g}s"]
        assert numbers(scene)[-1] % 500 == 10 * float(row["peak"])
        assert scene.recording.start <= float(row["start"]) <= float(row["end"]) <= scene.recording.end
    assert {row.key for row in answers} == {(s.id, q.id) for s in scenes.values() for q in s.questions}
    assert len(read_scenes(searched.out / "moments.jsonl")) == 14


@pytest.mark.browser
def test_the_page_shows_timelines_and_frames_on_a_phone(searched, chromium):
    page = chromium.new_page(viewport={"width": 360, "height": 700})
    page.goto((searched.out / "events.html").as_uri())
    assert page.locator("h2").all_inner_texts() == [CAR, ODD]
    assert page.locator("svg").count() == 4
    assert page.locator(".event").count() == len(table(searched.out / "events.csv"))
    assert page.evaluate("[...document.images].every(image => image.naturalWidth == 160)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator("svg rect").first.click()
    link = page.locator(".event:target a").get_attribute("href")
    assert (searched.out / link).is_file()


def test_a_later_question_runs_no_encoder_and_only_its_own_old_videos_go(
    searched, footage, tiny_model, tmp_path, interrupt
):
    out = shutil.copytree(searched.out, tmp_path / "found")
    mine = shutil.copy(footage / "a.mp4", out / "clips/mine.mp4")
    encoded = interrupt(VisionEncoder, "forward")
    search(footage, "Is there one on the left?", tiny_model, out, keep_features=True)
    assert not encoded
    assert len(list((out / "clips").iterdir())) == len(list((searched.out / "clips").iterdir())) + 1
    search(footage, [CAR, ODD], tiny_model, out, threshold=0)
    assert list((out / "clips").iterdir()) == [mine]
    search(footage / "a.mp4", CAR, tiny_model, tmp_path / "other", every=5)
    assert encoded
    assert not (tmp_path / "other/features").exists()


def test_it_resumes_and_scores_only_what_is_new(searched, footage, engine, tmp_path, interrupt, monkeypatch):
    source = shutil.copytree(footage, tmp_path / "in")
    out = source / "found"
    interrupt(Store, "add", after=5)
    with pytest.raises(KeyboardInterrupt):
        search(source, CAR, engine, out)
    monkeypatch.undo()
    asked = interrupt(engine, "yes_probabilities")
    (finding,) = search(source, CAR, engine, out, cut=True)
    assert len(asked) == 9
    assert list(finding.scores) == pytest.approx(
        [v for k, v in searched.scores.items() if k[0] == CAR], abs=1e-5
    )
    asked.clear()
    write_video(source / "a.mp4", 85, numbers=range(100, 185))
    search(source, [CAR, ODD], engine, out)
    assert sorted(questions for _, questions in asked) == [[ODD]] * 5 + [[CAR, ODD]] * 9


def test_another_prompt_is_scored_afresh(searched, footage, tiny_model, tmp_path, engine, capsys):
    out = shutil.copytree(searched.out, tmp_path / "found")
    settings = {"frames": [0, 4], "system_prompt": "There is one."}
    finding, _ = search(footage, [CAR, ODD], tiny_model, out, settings=settings)
    assert "no moment before 4 s" in capsys.readouterr().err
    assert [numbers(scene)[0] for scene in read_scenes(out / "moments.jsonl")] == [0, 10, 20, 30, 40, 500]
    (other,) = search(footage / "a.mp4", CAR, engine, out, clip_frames=5)
    assert not set(finding.scores) & set(other.scores)


def test_images_are_searched_and_a_bad_one_is_named(engine, tmp_path):
    for number in range(16):
        write_image(tmp_path / f"in/{number}.png", 37 * number)
    (tmp_path / "in/8.png").write_text("no picture")
    arguments = (tmp_path / "in", CAR, engine, tmp_path / "out")
    with pytest.raises(DriveLeoError, match=r"8\.png.*--skip-bad"):
        search(*arguments, cutting=Cutting(image_rate=2))
    (finding,) = search(*arguments, cutting=Cutting(image_rate=2), skip_bad=True, threshold=0, cut=True)
    assert [row["time"] for row in table(tmp_path / "out/scores.csv")] == [
        f"{t}.0" for t in (0, 1, 2, 3, 5, 6, 7)
    ]
    assert sorted((event.start, event.end) for event in finding.events) == [(0, 7)]
    assert "8.png" in (tmp_path / "out/skipped.txt").read_text()
    (row,) = table(tmp_path / "out/events.csv")
    shown = {number_of(image) for _, image in video.iter_frames(tmp_path / "out" / row["video"])}
    assert shown == {74 * second for second in range(8)} - {296}


def test_the_shortlist_has_as_many_other_moments_as_hits(searched, footage, engine, tmp_path):
    out = tmp_path
    ranked = sorted((v, f"{k[1]}@{k[2]:g}s") for k, v in searched.scores.items() if k[0] == CAR)
    search(footage, CAR, engine, out, threshold=ranked[-3][0])
    listed = {scene.id for scene in read_scenes(out / "shortlist.jsonl")}
    assert len(listed) == 6
    assert listed > {name for _, name in ranked[-3:]}


def test_features_that_would_fill_the_disk_are_refused_early(
    footage, tiny_model, tmp_path, monkeypatch, interrupt
):
    monkeypatch.setattr(archives.shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(DriveLeoError, match="Keeping every moment"):
        search(footage, CAR, tiny_model, tmp_path, keep_features=True)
    added = interrupt(Store, "add")
    search(footage, CAR, tiny_model, tmp_path)
    assert len(added) == 4


def test_an_endpoint_is_trusted_only_while_it_repeats_its_answers(footage, tmp_path, monkeypatch):
    def reply(yes, request):
        odds = [
            {"token": word, "logprob": math.log(p)} for word, p in (("The", 0.6), ("Yes", yes), ("no", 0.1))
        ]
        status, body = completion("The")
        body["choices"][0]["logprobs"] = {"content": [odds[0] | {"top_logprobs": odds}]}
        return status, body

    weights = [0.3]
    with mock_endpoint(monkeypatch, lambda request: reply(weights[-1], request)) as requests:
        for count in (14, 14 + 6):
            (finding,) = search(footage, CAR, "openai:tuned", tmp_path)
            assert (len(requests), list(finding.scores)) == (count, pytest.approx([0.75] * 14))
        weights.append(0.025)
        (finding,) = search(footage, CAR, "openai:tuned", tmp_path)
        assert list(finding.scores) == pytest.approx([0.2] * 14)
    with mock_endpoint(monkeypatch, partial(reply, 0.1)):
        (finding,) = search(footage, CAR, "openai:tuned", tmp_path)
    assert list(finding.scores) == pytest.approx([0.5] * 14)


def test_it_has_every_option_that_prepare_video_has_for_footage():
    theirs, ours = (set(inspect.signature(f).parameters) for f in (data_commands.video, commands.search))
    for_scenes = "questions root overwrite telemetry telemetry_start state_columns plan command"
    assert theirs - ours <= set(for_scenes.split())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"questions": []}, "nothing to search for"),
        ({"questions": [" "]}, "question is empty"),
        ({"threshold": 50}, "--threshold is 50"),
        ({"threshold": float("nan")}, "--threshold is nan"),
        ({"gap": "2"}, "gap is '2'; give a number"),
        ({"like": "in/0.png"}, "--like asks the index"),
        ({"gap": -1}, "--gap is -1"),
        ({"every": 0}, "--every is 0"),
        ({"clip_frames": 0}, "--clip-frames is 0"),
        ({"source": "absent"}, "does not exist"),
        ({"out": "."}, "holds the footage itself"),
        ({"out": "taken"}, r"events.csv \(of unknown origin"),
        ({"out": "later"}, "upgrade drive-leo"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_loaded(changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(tmp_path / "in/0.png")
    for name, text in (("taken/events.csv", "mine"), ("later/search.json", '{"version": 3}')):
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    with pytest.raises(DriveLeoError, match=message):
        search(**{"source": "in", "questions": CAR, "model": "no-such-model", "out": "out"} | changes)


def test_a_damaged_store_is_named(searched, footage, engine, tmp_path):
    out = shutil.copytree(searched.out, tmp_path / "found")
    (out / "scores.sqlite").write_text("not a database, " * 20)
    with pytest.raises(DriveLeoError, match="delete it"):
        search(footage, CAR, engine, out)


def test_a_search_of_version_1_opens_and_keeps_its_scores_as_it_gains_an_index(index_model, tmp_path):
    out = shutil.copytree(FIXTURE, tmp_path / "copy") / "found"
    scores = [float(row["score"]) for row in table(out / "scores.csv")]
    assert len(scores) == 3
    assert list(workflow.open_search(out).rank(CAR).scores) == scores
    with pytest.raises(DriveLeoError, match="has no index"):
        workflow.open_search(out).rank("a tram")
    workflow.search(out.parent / "in", "a tram", out=out, index_model=index_model)
    assert [float(row["score"]) for row in table(out / "scores.csv") if row["question"] == CAR] == scores
    assert workflow.open_search(out).questions == [CAR, "a tram"]


def test_the_answers_of_version_1_are_not_asked_again(engine, tmp_path, interrupt):
    out, asked = shutil.copytree(FIXTURE, tmp_path / "copy") / "found", interrupt(engine, "yes_probabilities")
    scores = [float(row["score"]) for row in table(out / "scores.csv")]
    (finding,) = search(out.parent / "in", CAR, engine, out)
    assert (list(finding.scores), asked) == (scores, [])


def test_a_stored_search_of_version_2_opens_with_its_answers_and_its_index():
    searched = workflow.open_search(places.FIXTURES / "search-v2/found")
    scores = [float(row["score"]) for row in table(FIXTURE / "found/scores.csv")]
    assert list(searched.rank(CAR).scores) == scores
    assert [searched.rank(moment).scores.argmax() for moment in range(3)] == [0, 1, 2]
    assert searched.library.file(2) == str(FIXTURE / "in/2.png")
