"""`search` by the index, on a tiny SigLIP: what it embeds, keeps, replaces and learns."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from drive_leo.data_prep.video import Cutting
from drive_leo.errors import DriveLeoError
from drive_leo.media import video
from drive_leo.predictions import read_predictions
from drive_leo.scenes import read_scenes, write_scenes
from drive_leo.storage.outputs import locked
from drive_leo.workflows.search import open_search, search
from drive_leo.workflows.search.embedder import Embedder
from drive_leo.workflows.search.index import Index
from tests.data_prep.makers import number_of, numbered, write_image, write_video
from tests.workflows.search.makers import make_index_model, table

CAR, LIGHT = "Is there a car?", "a red light"


@pytest.fixture(scope="module")
def indexed(footage, index_model, tmp_path_factory):
    """Footage in `in`, and in `found` a search at whose threshold three moments are hits."""
    folder = tmp_path_factory.mktemp("indexed")
    source = shutil.copytree(footage, folder / "in")
    (first,) = search(source, CAR, out=folder / "found", index_model=index_model)
    search(source, CAR, out=folder / "found", threshold=float(np.sort(first.scores)[-3]), cut=True)
    return folder


@pytest.fixture
def copy(indexed, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(indexed, tmp_path / "moved"))
    return tmp_path / "moved/found"


@pytest.fixture
def embedded(interrupt):
    calls = interrupt(Embedder, "embed_views")
    return lambda: sum(len(views) for _, views in calls)


def mark(searched, query, moments, path):
    def marked(moment, answer):
        question = replace(searched.question(query), answers=(answer,))
        return replace(searched.library.scene(moment, searched.folder / "frames"), questions=(question,))

    write_scenes(path, [marked(*each) for each in moments.items()])
    return path


@pytest.mark.parametrize("kind", ["Siglip", "CLIP"])
def test_the_vectors_are_those_of_transformers_own_model(kind, tmp_path):
    folder = make_index_model(tmp_path, kind)
    embedder, model = Embedder(folder, None, dtype="fp32"), hf.AutoModel.from_pretrained(folder)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    inputs = hf.AutoProcessor.from_pretrained(folder)(
        text=[LIGHT], images=[picture], padding="max_length", max_length=64, return_tensors="pt"
    )
    with torch.no_grad():
        theirs = model(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"])
    vectors = embedder.embed_picture(picture)
    assert vectors[0] == pytest.approx(theirs.image_embeds[0].numpy(), abs=1e-5)
    assert len(vectors) == embedder.regions
    if kind == "Siglip":
        right = np.asarray(picture.crop((16, 0, 32, 32)).resize((32, 32), Image.Resampling.BILINEAR))
        with torch.no_grad():
            seen = model.vision_model(torch.tensor(right).permute(2, 0, 1)[None] / 127.5 - 1)
            corner = model.vision_model.head(
                seen.last_hidden_state.view(8, 8, -1)[5:, 4:].flatten(0, 1)[None]
            )
        assert vectors[-1] == pytest.approx((corner[0] / corner.norm()).numpy(), abs=1e-5)
    assert embedder.embed_phrases([LIGHT]) == pytest.approx(theirs.text_embeds.numpy(), abs=1e-5)


def test_the_stored_bytes_give_the_vectors_products(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(4401, 15, 64)).astype(np.float32) / 8
    index = Index(tmp_path, {"identity": "a", "regions": 15, "width": 64})
    for part in np.array_split(np.arange(len(vectors)), 3):
        index.add(-part, vectors[part])
    assert list(index.rows(np.array([-4400, 1, 0]))) == [4400, -1, 0]
    assert np.abs(index.stored().products(vectors[0, 0]) - vectors @ vectors[0, 0]).max() < 0.01


def test_a_score_does_not_depend_on_what_else_is_searched(indexed, footage, index_model, tmp_path):
    (alone,) = search(footage / "day two", CAR, out=tmp_path, index_model=index_model)
    among = open_search(indexed / "found").rank(CAR).scores
    assert len(set(among)) > 10
    assert alone.scores == pytest.approx(among[9:], rel=0.02)


def test_a_second_question_embeds_nothing_and_keeps_the_first(copy, embedded):
    before, clips = table(copy / "events.csv"), {path: path.read_bytes() for path in copy.glob("clips/*")}
    (second,) = search("in", LIGHT, out=copy)
    rows = table(copy / "events.csv")
    assert not embedded()
    assert [row for row in rows if row["question"] == CAR] == before
    assert len(rows) == len(before) + len(second.events)
    assert len(clips) == len(before)
    assert {path: path.read_bytes() for path in copy.glob("clips/*")} == clips
    assert len(table(copy / "scores.csv")) == 28
    assert not {"moments.jsonl", "features"} & set(os.listdir(copy))


def test_frames_are_kept_only_for_what_is_listed(index_model, tmp_path):
    write_video(tmp_path / "long.mp4", 60, rate=1)
    search(tmp_path / "long.mp4", CAR, out=tmp_path / "found", index_model=index_model, threshold=1)
    listed = {
        frame.path for scene in read_scenes(tmp_path / "found/shortlist.jsonl") for frame in scene.frames
    }
    assert set(map(str, tmp_path.glob("found/frames/*/*.jpg"))) == listed
    assert len(listed) == 10


def test_touched_footage_is_not_embedded_again_and_new_footage_is_added(copy, embedded, tmp_path):
    scenes = read_scenes(copy / "shortlist.jsonl")
    threshold = open_search(copy).rank(CAR).threshold
    os.utime("in/a.mp4", (0, 0))
    search("in", CAR, out=copy, threshold=threshold)
    assert (embedded(), read_scenes(copy / "shortlist.jsonl")) == (0, scenes)
    write_video(tmp_path / "later/a.mp4", 15, numbers=[341] * 5 + [682] * 10)
    (finding,) = search(tmp_path / "later", out=copy)
    assert (embedded(), len(finding.scores)) == (6, 16)
    assert [one.name for one in open_search(copy).library.recordings] == [
        "a.mp4",
        "day two/b@1.mp4",
        "later/a.mp4",
    ]


def test_a_view_that_has_not_changed_is_embedded_once(index_model, tmp_path, embedded):
    for place, number in enumerate([0, 0, 0, 512]):  # The last bit is in the right half.
        write_image(tmp_path / f"in/{place}.png", number)
    Image.fromarray(numbered(0) // 2 * 2).save(tmp_path / "in/1.png")
    (finding,) = search(tmp_path / "in", CAR, out=tmp_path / "found", index_model=index_model)
    assert embedded() == 3 + 2
    assert finding.scores[0] == finding.scores[1] == finding.scores[2]


def test_a_replaced_recording_gets_new_clips(copy):
    def shown():
        (row,) = (
            row for row in table(copy / "events.csv") if (row["question"], row["recording"]) == (CAR, "a.mp4")
        )
        return row["video"], number_of(next(video.iter_frames(copy / row["video"]))[1])

    search("in", CAR, out=copy, threshold=0, cut=True)
    name, first = shown()
    write_video(copy.parent / "in/a.mp4", 85, numbers=range(100, 185))
    search("in", LIGHT, out=copy)
    assert (first, shown()) == (0, (name, 100))


def test_a_stopped_run_goes_on_from_what_it_embedded(indexed, index_model, tmp_path, interrupt, monkeypatch):
    interrupt(Index, "add", after=3)
    with pytest.raises(KeyboardInterrupt):
        search(indexed / "in", CAR, out=tmp_path, index_model=index_model)
    with pytest.raises(DriveLeoError, match="stopped before its end"):
        open_search(tmp_path)
    with next(tmp_path.glob("index/*.vectors")).open("ab") as file:
        file.write(b"torn")
    monkeypatch.undo()
    added = interrupt(Index, "add")
    (finding,) = search(indexed / "in", CAR, out=tmp_path, index_model=index_model)
    assert sum(len(keys) for _, keys, _ in added) == 14 - 6
    assert finding.scores == pytest.approx(open_search(indexed / "found").rank(CAR).scores, rel=0.02)


def test_a_picture_finds_itself_and_results_name_files_as_text(index_model, run, tmp_path):
    for number in range(6):
        write_image(tmp_path / f"in/=day/{number}.png", 171 * number)
    example, out = shutil.copy(tmp_path / "in/=day/4.png", tmp_path / "example.png"), tmp_path / "found"
    said = run(
        "search", tmp_path / "in", "--like", example, "--index-model", index_model, "--out", out, "--json"
    )
    assert json.loads(said.stdout)["questions"][0]["events"][0]["file"] == str(tmp_path / "in/=day/4.png")
    example.unlink()
    assert "4.png" in run("search", tmp_path / "in", "--out", out).stdout
    assert [row["file"][-5:] for row in table(out / "scores.csv")] == [f"{n}.png" for n in range(6)]
    for name in ("events.csv", "scores.csv", "events.predictions.csv"):
        assert not [cell for row in table(out / name) for cell in row.values() if cell.startswith("=")]
    scenes, answers = read_scenes(out / "events.jsonl"), read_predictions(out / "events.predictions.csv")
    assert scenes[0].id == "=day@4s"
    assert [row.segment_id for row in answers] == [scene.id for scene in scenes]
    assert open_search(out).rank(2).events[0].peak_place == 2


def test_marks_teach_the_ranking_about_footage_that_was_not_marked(index_model, tmp_path):
    random, truth = np.random.default_rng(0), np.arange(40) % 4 == 0
    (source := tmp_path / "in").mkdir()
    for place, has_it in enumerate(truth):
        pixels = random.integers(60, 160, (4, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
        pixels[8:, :24] = (255, 0, 0) if has_it else pixels[8:, :24]
        Image.fromarray(pixels).save(source / f"{place:02}.png")
    out = tmp_path / "found"
    (untaught,) = search(source, LIGHT, out=out, index_model=index_model)
    answers = {moment: "Yes" if truth[moment] else "No" for moment in range(20)}
    marks = mark(open_search(out), LIGHT, answers, tmp_path / "marks.jsonl")
    (taught,) = search(source, "Is there a red light?", out=out, marks=marks)
    assert taught.marks == 20
    assert untaught.scores[truth].min() < untaught.scores[~truth].max()
    assert list(taught.scores >= 0.5) == list(truth)
    labels = [scene.questions[0] for scene in read_scenes(out / "labelled.jsonl")]
    assert sum(one.source != "model" for one in labels) == 20
    assert sorted(one.answers[0] for one in labels if one.source == "model") == ["No"] * 5 + ["Yes"] * 5
    with pytest.raises(DriveLeoError, match="no person's yes or no to these questions; it has them for"):
        search(source, CAR, out=out, marks=marks)


def test_a_mark_is_not_believed_of_other_footage_under_its_name(copy):
    marks = mark(open_search(copy), CAR, {3: "Yes", 11: "Yes"}, copy / "events.reviewed.jsonl")
    write_video(copy.parent / "in/a.mp4", 85, numbers=range(900, 985))
    search("in", out=copy, marks=marks)
    assert [one.moment for one in open_search(copy).marks(read_scenes(marks), CAR)] == [None, 11]


def test_a_model_checks_only_the_best_and_only_once(copy, engine, interrupt):
    searched, asked = open_search(copy), interrupt(engine, "yes_probabilities")
    best = np.argsort(-searched.rank(LIGHT).scores)[:4]
    for _ in range(2):
        (finding,) = search("in", LIGHT, engine, copy, check=4, threshold=0)
    assert [questions for _, questions in asked] == [["Is there a red light?"]] * 4
    assert finding.checks == pytest.approx(dict(open_search(copy).check(engine, LIGHT, best)), abs=1e-5)
    assert set(np.flatnonzero(finding.scores != finding.unchecked)) == set(best)


def test_standstills_are_dropped_before_the_limit(index_model, tmp_path):
    write_video(tmp_path / "a.mp4", 6, rate=1, numbers=[0, 341, 341, 341, 682, 1023])
    cutting = Cutting(skip_static=True, limit=3)
    search(tmp_path / "a.mp4", out=tmp_path / "found", index_model=index_model, cutting=cutting)
    assert list(open_search(tmp_path / "found").library.times) == [0, 1, 4]


def test_edited_results_and_a_folder_in_use_are_refused(copy):
    (copy / "events.csv").write_text("my notes")
    with pytest.raises(DriveLeoError, match=r"events\.csv \(edited.*--overwrite"):
        search("in", LIGHT, out=copy)
    assert (copy / "events.csv").read_text() == "my notes"
    with locked(copy / "search.json"), pytest.raises(DriveLeoError, match="Another run"):
        search("in", LIGHT, out=copy, overwrite=True)
    search("in", LIGHT, out=copy, overwrite=True)
    assert {row["question"] for row in table(copy / "events.csv")} == {CAR, LIGHT}


def test_slurm_gets_the_command_as_it_was_typed(footage, run, tmp_path):
    run("search", footage, "-q", LIGHT, "--out", tmp_path, "--nproc", 2, "--slurm")
    assert f"'--question={LIGHT}'" in (tmp_path / "search.sbatch").read_text()
