"""`dashboard` and `demo` as they are typed, up to the point where they would wait for Ctrl-C."""

import shutil
import socket
from urllib.request import ProxyHandler, build_opener

import pytest
from typer.testing import CliRunner

from drive_leo.apps.cli import app
from drive_leo.checkpoints.manifest import read_manifest
from drive_leo.errors import DriveLeoError
from drive_leo.predictions import read_predictions, read_record
from drive_leo.scenes import read_scenes
from drive_leo.workflows.search import folder as search_folder
from tests.apps.dashboard.footage import WAIT, make_video


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def run(tiny_model, cache, tmp_path, monkeypatch):
    """Returns what the command printed, and the dashboard that it served, if any."""
    from drive_leo.apps.dashboard.server import Dashboard
    from drive_leo.evaluation.judges import classifier

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DRIVE_LEO_CACHE", str(cache))
    # Neither Java nor the judge is to be had.
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setattr(classifier, "LINGO_JUDGE", str(tmp_path))

    def invoke(command, *arguments):
        served = []

        def visit_once(dashboard):
            served.append(dashboard)
            try:
                assert dashboard.workspace.judging.settled.wait(WAIT)
                assert build_opener(ProxyHandler({})).open(dashboard.url).status == 200
            finally:
                dashboard.close()

        monkeypatch.setattr(Dashboard, "wait", visit_once)
        words = [command, "--model", tiny_model, *map(str, arguments)]
        return CliRunner().invoke(app, words, catch_exceptions=False), served[0] if served else None

    return invoke


def test_with_no_scenes_it_serves_the_sample_privately(run, tmp_path, monkeypatch):
    from gradio import analytics

    sent = []
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "True")
    for name in ("_do_analytics_request", "version_check"):
        monkeypatch.setattr(analytics, name, lambda *given, **__: sent.append(given))
    _, dashboard = run("dashboard", "--max-new-tokens", 3)
    workspace = dashboard.workspace
    assert dashboard.url.startswith("http://127.0.0.1:") and sent == []
    assert len(workspace.index) > 1 and workspace.labels.path.parent == tmp_path
    assert workspace.assistant.model.value.describe()["decoding"]["max_new_tokens"] == 3
    assert "cannot be loaded" in workspace.assistant.judge.error
    assert not workspace.media.folder.exists()


def test_one_flag_takes_several_predictions(run, scene_file, prediction_files):
    _, dashboard = run("dashboard", scene_file, "--predictions", *prediction_files)
    assert dashboard.workspace.review.table.names == ["first", "second"]
    assert dashboard.workspace.labels.path == scene_file.with_name("scenes.reviewed.jsonl")


def test_bad_arguments_are_refused(run, scene_file, prediction_files):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in (
            (["missing.jsonl"], "missing.jsonl does not exist"),
            ([scene_file, scene_file], "a second scene file"),
            ([scene_file, "--login", "visitor"], "USER:PASSWORD"),
            ([scene_file, "--login", "a:1", "--login", "a:2"], "two passwords"),
            ([scene_file, "--login", "a:1", "--no-auth"], "give one"),
            ([scene_file, "--save-to", scene_file], "never changed"),
            (["--predictions", "missing.csv"], "missing.csv is not a file"),
            (["--predictions", prediction_files[0]], "are not known; name them"),
            ([scene_file, "--port", taken.getsockname()[1]], "give another --port"),
        ):
            with pytest.raises(DriveLeoError, match=message):
                run("dashboard", *arguments)


def test_the_demo_runs_twice_and_ends_in_the_dashboard(run, cache, monkeypatch):
    from drive_leo.inference import loading

    first, served = run("demo", "--no-serve")
    scenes, (answers,) = cache / "sample/val.jsonl", (cache / "sample").glob("answers-*.csv")
    questions = [question for scene in read_scenes(scenes) for question in scene.questions]
    assert first.exit_code == 0 and served is None
    assert len(read_predictions(answers)) == len(questions) == first.stdout.count("    answer  ")
    assert questions[-1].question in first.stdout and "match" in first.stdout.lower()
    assert "Java" in first.stderr and "judge" in first.stderr

    loads, load = [], loading.load_engine
    monkeypatch.setattr(loading, "load_engine", lambda *a, **k: loads.append(load(*a, **k)) or loads[-1])
    second, served = run("demo")
    assert second.stdout == first.stdout
    assert loads == [served.workspace.assistant.model.value]
    assert len(served.workspace.review.table.rows) == len(questions)

    assert run("demo", "--no-serve", "--max-new-tokens", 2)[0].exit_code == 0
    assert run("dashboard", "--predictions", answers)[1].workspace.index.path == scenes


def test_the_demo_fine_tunes_and_shows_before_and_after(run, cache, monkeypatch):
    from drive_leo.workflows import demo

    monkeypatch.setattr(demo, "_EPOCHS", 1)
    printed, served = run("demo", "--train", "--max-new-tokens", 3)
    review, (tuned,) = served.workspace.review, (cache / "sample").glob("tuned-*")
    assert review.table.names == ["before", "after"] and all(all(row.answers) for row in review.table.rows)
    assert served.url.endswith("/?tab=review")
    assert (
        printed.stdout.count("    before  ") == printed.stdout.count("    after  ") == len(review.table.rows)
    )
    before, after = (
        read_record(next(cache.glob(f"sample/*/{name}.csv")))["model"] for name in review.table.names
    )
    assert before["weights"] != after["weights"] and before["prompt"] == after["prompt"]
    assert served.workspace.assistant.model.value.describe()["model"] == after["model"] == str(tuned)

    moved = shutil.copytree(read_manifest(tuned).spec.base, cache / "moved")
    flags = ("dashboard", "--model", tuned, "--dtype", "bf16", "--base")
    model = run(*flags, moved)[1].workspace.assistant.model.value
    assert (model.describe()["dtype"], model.spec.base) == ("bf16", str(moved))
    with pytest.raises(DriveLeoError, match="can be trained"):
        demo.demo("hf:someone/else", train=True)


def test_the_folder_of_a_search_opens_on_its_events(run, tmp_path):
    (footage := tmp_path / "footage").mkdir()
    make_video(footage / "drive.avi")
    run("search", footage, "-q", "Is the light red?", "--every-moment", "--out", "found")
    review = run("dashboard", "found")[1].workspace.review
    assert review.table.orders[0] == "Most likely yes first"
    assert {row.question.question for row in review.table.rows} == {"Is the light red?"}

    search_folder.write_record(tmp_path / "found", {"complete": False})
    with pytest.raises(DriveLeoError, match="stopped before its end"):
        run("dashboard", "found")
