import json
from contextlib import closing

import pytest

from drive_leo.apps.dashboard import index as index_module
from drive_leo.apps.dashboard.index import SceneIndex
from drive_leo.apps.dashboard.replay.actions import ListScenes, Open
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import read_scenes


def line(name, **more):
    return json.dumps({"id": name, "frames": [{"path": "a.jpg"}], **more}) + "\n"


def scanned(path):
    index = SceneIndex(path)
    try:
        index.scan()
    except DriveLeoError:
        index.close()
        raise
    return index


def test_scenes_equal_those_of_the_plain_reader(scene_file):
    with closing(scanned(scene_file)) as index:
        assert [index[position] for position in range(len(index))] == read_scenes(scene_file)


@pytest.mark.parametrize(
    ("words", "expected"),
    [("", [0, 1, 2, 3]), ("MONDAY crossing", [0]), ("van", [1, 2, 3]), ("drive.avi", [1]), ("van red", [])],
)
def test_search_needs_every_word(scene_file, words, expected):
    with closing(scanned(scene_file)) as index:
        assert list(index.search(words)) == expected


def test_byte_order_mark_blank_lines_and_accents(tmp_path):
    path = tmp_path / "scenes.jsonl"
    path.write_bytes(("\ufeff" + line("Straße") + "\n" + line(7)).replace("\n", "\r\n").encode())
    with closing(scanned(path)) as index:
        assert (index[1].id, index.position("7"), list(index.search("straße"))) == ("7", 1, [0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no scenes"),
        (line("a") + "{oops\n", "line 2 is not a scene"),
        (line("a") + "[1]\n", "line 2 is not a scene"),
        (line("a") + line("b", questions=[{"id": "q"}]), "line 2: questions.0.question"),
        (line("a") + "\n" + line("a"), "line 3: the id 'a' is also on line 1"),
    ],
)
def test_a_bad_file_is_refused_by_line(tmp_path, text, message):
    (tmp_path / "scenes.jsonl").write_text(text)
    with pytest.raises(DriveLeoError, match=message):
        scanned(tmp_path / "scenes.jsonl")


def test_a_long_file_parses_only_the_page_that_is_shown(tmp_path, open_workspace, predictor, monkeypatch):
    path = tmp_path / "long.jsonl"
    path.write_text("".join(line(f"clip-{number}") for number in range(5000)))
    parsed, parse = [], index_module.parse_scene
    monkeypatch.setattr(index_module, "parse_scene", lambda *given: parsed.append(1) or parse(*given))
    page = ListScenes(scene="clip-4990").run(open_workspace(predictor, scenes=path))
    assert "clip-4999" in page["list"] and (page["page"], page["total"]) == (166, 5000)
    assert len(parsed) == 20


def test_a_fault_found_on_opening_is_shown_in_place(tmp_path, open_workspace, predictor):
    (tmp_path / "odd.jsonl").write_text(line("a") + line("b", colour="red"))
    workspace = open_workspace(predictor, scenes=tmp_path / "odd.jsonl")
    assert "Cannot be read" in ListScenes().run(workspace)["list"]
    with pytest.raises(DriveLeoError, match="line 2: colour: no such key"):
        Open(subject={"scene": "b"}).run(workspace)
