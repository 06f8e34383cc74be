"""The names that `drive_leo` itself exports, and the example notebook."""

import ast
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import nbformat
import numpy as np
import pytest
from IPython.lib.pretty import pretty
from nbclient import NotebookClient
from PIL import Image

import drive_leo
from drive_leo.errors import did_you_mean
from tests.places import ROOT

QUESTIONS = ["Is the light red?", "Why are we <b>slowing</b>?"]


@pytest.fixture(scope="module")
def model(tiny_model):
    return drive_leo.load(tiny_model)


@pytest.fixture(scope="module")
def scene(tiny_scenes):
    return drive_leo.read_scenes(tiny_scenes)[0]


def test_importing_loads_no_other_package():
    code = "import sys; had = set(sys.modules); import drive_leo; print(*set(sys.modules) - had)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name.partition(".")[0] for name in loaded.split()} - sys.stdlib_module_names == {"drive_leo"}


def test_an_editor_sees_each_name_where_it_really_is():
    nodes = ast.walk(ast.parse((ROOT / "drive_leo/__init__.py").read_text()))
    typed = {
        alias.name: node.module
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.startswith("drive_leo.")
        for alias in node.names
    }
    assert {name: getattr(import_module(module), name) for name, module in typed.items()} == {
        name: getattr(drive_leo, name) for name in drive_leo.__all__ if name[0] != "_"
    }
    assert {"load", "ask", "train", "predict", "score", "compare", "evaluate", "Scene"} < typed.keys()
    assert typed.keys() < set(dir(drive_leo))
    assert not hasattr(drive_leo, "laod")


def test_paths_pictures_arrays_and_scenes_give_the_same_answers(model, scene, tiny_model):
    paths = [frame.path for frame in scene.frames]
    pictures = [Image.open(path) for path in paths]
    expected = drive_leo.ask(paths, QUESTIONS, tiny_model)
    mixed = [Path(paths[0]), pictures[1], np.asarray(pictures[2].convert("RGBA"))]
    for media in (scene, paths, pictures, np.stack(pictures), mixed):
        assert model.encode(media).ask(QUESTIONS) == expected
    assert drive_leo.ask(pictures, QUESTIONS, model) == expected
    assert (
        model.encode(np.asarray(pictures[0])).ask(QUESTIONS)
        == model.encode(paths[0]).ask(QUESTIONS)
        != expected
    )


def test_settings_go_with_each_call(model, scene, tiny_model):
    clip = model.encode(scene)
    assert [clip.ask("Why?", max_new_tokens=count)[0].tokens for count in (2, None)] == [2, 8]
    assert clip.ask("Why?", temperature=2, seed=1) != clip.ask("Why?", temperature=2, seed=2)
    (whole,) = clip.ask("Why?")
    assert clip.ask("Why?", stop=whole.text[-2:])[0].text == whole.text.partition(whole.text[-2:])[0].strip()
    assert list(clip.stream("Why?"))[-1] == whole != clip.ask(drive_leo.Query("Why?", (("Red?", "No."),)))[0]
    assert model.encode(scene, frames=3).ask("Why?") == drive_leo.load(tiny_model, frames=3).encode(
        scene
    ).ask("Why?")
    assert "Clip of 3 frames" in repr(model.encode(scene, frames=3))


def test_answers_show_beside_their_questions_as_text(model, scene):
    answers = model.encode(scene).ask(QUESTIONS)
    assert "Why are we &lt;b&gt;slowing" in answers._repr_html_()
    answers.reverse()
    assert pretty(answers).startswith(QUESTIONS[1])


@pytest.mark.parametrize(
    ("media", "question", "reason"),
    [
        ([], "Why?", "nothing to look at"),
        (np.zeros((8, 8, 3)), "Why?", r"float64 shaped \[8, 8, 3\]; give uint8"),
        (np.zeros((3, 8, 8), np.uint8), "Why?", r"shaped \[height, width, 3\]"),
        ([np.zeros((8, 8), np.uint8), 7], "Why?", "Picture 2 is a int"),
        ("absent.jpg", "Why?", "absent.jpg"),
        (Image.new("L", (8, 8)), " ", "question is empty"),
        (Image.new("L", (8, 8)), [None], "give text"),
    ],
)
def test_bad_input_is_named(model, media, question, reason):
    with pytest.raises(drive_leo.DriveLeoError, match=reason):
        model.encode(media).ask(question)


def test_only_a_name_like_the_typed_one_is_offered():
    known = ["leo-small", "single-8b"]
    assert (did_you_mean("Leo_smal", known), did_you_mean("gpt", known)) == (
        "; did you mean 'leo-small'?",
        ".",
    )


def test_the_example_notebook_runs(tiny_model, tmp_path):
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    (settings,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    settings.source += f"\nMODEL, STEPS = {tiny_model!r}, 2"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    pages = [
        out.data.get("text/html", "")
        for cell in notebook.cells
        for out in cell.get("outputs", ())
        if "data" in out
    ]
    assert sum("<table" in page for page in pages) == 4
    assert (tmp_path / "eval/after/report.html").is_file()
