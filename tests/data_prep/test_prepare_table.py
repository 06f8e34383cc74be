import json

import openpyxl
import pytest

from drive_leo.data_prep.table import prepare_table
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Question, read_scenes
from tests.data_prep.makers import numbers, run, write_image, write_video


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    for name, number in (("a.jpg", 1), ("images/b, wet.jpg", 2), ("clip/9.png", 9), ("clip/10.png", 10)):
        write_image(folder / name, number)
    write_video(folder / "v.mp4", 81)
    return folder


def prepared(folder, out, text, **options):
    (folder / "t.csv").write_text(text)
    done = prepare_table(folder / "t.csv", out, **options)
    return {name: read_scenes(file.path) for name, file in done.files.items()}


def test_a_cell_names_pictures_a_folder_or_a_video(folder, tmp_path):
    rows = ["A.JPG,", '"b, wet.jpg",', '"clip\\10.png; b, wet.jpg",', "\"['clip/9.png', 'a.jpg']\",", "clip,"]
    text = "".join(f"{row},Day?,Yes\n" for row in (*rows, "v.mp4,", "v.mp4,0:06"))
    scenes = prepared(folder, tmp_path, f"File name,Time,Q,A\n{text}", frames=3)["scenes"]
    assert list(map(numbers, scenes)) == [[1], [2], [10, 2], [9, 1], [9, 10], [0, 40, 80], [40, 50, 60]]
    assert [(scene.id, scene.drive) for scene in scenes[-2:]] == [("v.mp4", "v.mp4"), ("v.mp4@6s", "v.mp4")]


def test_ones_own_columns_and_rows_that_share_a_picture(folder, tmp_path):
    book = openpyxl.Workbook()
    rows = [["Foto", "Frage", "Answer", "Richtig", "Fahrt"], ["a.jpg", "Rot?", "x", "Ja", 7]]
    for row in [["Woche 2"], *rows, ["./a.jpg", "Wie viele?", "x", 2, 7], ["a.jpg", "Rot?", "x", "Doch", 7]]:
        book.active.append(row)
    book.save(folder / "t.xlsx")
    named = ("--media-column", "foto", "--question-column", "Frage", "--answer-column", "Richtig")
    result = run("prepare", "table", folder / "t.xlsx", "--out", tmp_path, *named, "--drive-column", "Fahrt")
    assert "ignoring 'Answer'" in result.stderr
    (scene,) = read_scenes(tmp_path / "scenes.jsonl")
    assert (scene.id, scene.drive) == ("a.jpg", "7")
    assert scene.questions == (Question("q1", "Rot?", ("Ja", "Doch")), Question("q2", "Wie viele?", ("2",)))


def test_a_split_column_gives_a_file_for_each(folder, tmp_path):
    found = prepared(folder, tmp_path, "image,video,question,split\na.jpg,,A?,Train\n,v.mp4,A?,validation\n")
    assert {name: scenes[0].id for name, scenes in found.items()} == {"train": "a.jpg", "val": "v.mp4"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Foto,question\na.jpg,A?", "name it with --media-column"),
        ("image,Frage\na.jpg,A?", "found 'image', 'Frage'.; name yours with --question-column"),
        ("image,question\n,A?", "line 2: no picture or video is named"),
        ("image,question\ngone.jpg,A?", "line 2: 'gone.jpg' is missing"),
        ("image,question\na.jpg;gone,A?", "line 2: 'a.jpg;gone' is missing"),
        ("image,question\n../a.jpg,A?", "leads outside"),
        ("image,question\na.jpg;v.mp4,A?", "a video beside other files"),
        ("image,question,time\nv.mp4,A?,99", "lasts 8.1 s"),
        ("image,question,split\na.jpg,A?,", "give train, val or test"),
        ("image,question,answer\na.jpg,Red, or green?", "has a comma"),
        ("image,above,question\na.jpg,clip/9.png,A?", "'above' also names pictures"),
        ("image,question,A,B,C,answer\na.jpg,A?,x,y,z,1", "nothing tells which option the answer 1 is"),
        ("image,question,state\na.jpg,A?,v=1\na.jpg,B?,fast", "line 3: the state 'fast' is no mapping"),
        ("image,question\n", "gave no scenes"),
    ],
)
def test_bad_tables_name_the_cause(folder, tmp_path, text, message):
    with pytest.raises(DriveLeoError, match=message):
        prepared(folder, tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "image,question,A,B,C,correct\na.jpg,Why?,Red,Wet,Shut,B",
        "image,question,Option A,Option B,Option C,Option D,answer\na.jpg,Why?,Red,Wet,Shut,,B",
        "image,question,choice_1,choice_2,choice_3,label\na.jpg,Why?,Red,Wet,Shut,2",
        "image,question,options,Correct answer\na.jpg,Why?,\"['Red', 'Wet', 'Shut']\",B",
        "image,question,choices,answer\na.jpg,Why?,A. Red; B. Wet; C. Shut,B",
        "image,question,choices,answer\na.jpg,Why?,Red|Wet|Shut,1\nv.mp4,How?,Fast|Slow,0",
        'image,question,A,B,C,answer\na.jpg,"Why?\nA. Red\nB. Wet\nC. Shut",Red,Wet,Shut,B',
    ],
)
def test_options_in_columns_join_the_question(folder, tmp_path, text):
    scene = prepared(folder, tmp_path, text)["scenes"][0]
    assert scene.questions == (Question("q1", "Why?\nA. Red\nB. Wet\nC. Shut", ("B",)),)


@pytest.mark.parametrize(
    ("header", "cells", "columns"),
    [
        ("state", '"{""speed_mps"": 8.1, ""command"": ""turn left""}"', {}),
        ("State", "speed_mps=8.1; command=turn left", {}),
        ("state.speed_mps,state.command", "8.1,turn left", {}),
        ("Speed (mps),Command,state", '"8,1",turn left,Ohio', {"state": ["speed (mps)", "command"]}),
        ("ego", "\"{'speed_mps': 8.1, 'command': 'turn left'}\"", {"state": "ego"}),
    ],
)
def test_a_rows_state_system_prompt_and_reasoning(folder, tmp_path, header, cells, columns):
    rows = [
        f"image,question,answer,reasoning,System prompt,{header}",
        f"a.jpg,Go?,No.,It is red.,Keep left.,{cells}",
        f"a.jpg,Wet?,<think>It shines.</think><answer>Yes.</answer>,,Keep left.,{cells}",
        "a.jpg,Go?,Yes.",
    ]
    first, second = prepared(folder, tmp_path, "\n".join(rows), columns=columns)["scenes"]
    assert (first.state, first.system) == ({"speed_mps": 8.1, "command": "turn left"}, "Keep left.")
    assert [(q.answers, q.reasoning) for q in first.questions] == [
        (("No.",), "It is red."),
        (("Yes.",), "It shines."),
    ]
    assert (second.id, second.state, second.system) == ("a.jpg#2", None, None)


@pytest.mark.parametrize(
    ("header", "columns", "expected"),
    [
        ("CAM_FRONT,CAM_BACK", {}, [(1, 0, "CAM_FRONT"), (9, 0, "CAM_BACK")]),
        ("image,rear", {}, [(1, 0, "main"), (9, 0, "rear")]),
        ("Frame 10,Frame 2", {}, [(9, 0, "front"), (1, 1, "front")]),
        ("image,above", {"media": ["image", "above"]}, [(1, 0, "image"), (9, 0, "above")]),
        ("image,above", {"media": "image"}, [(1, 0, "front")]),
    ],
)
def test_no_column_of_pictures_is_dropped_unasked(folder, tmp_path, header, columns, expected):
    (scene,) = prepared(folder, tmp_path, f"{header},question\na.jpg,clip/9.png,A?", columns=columns)[
        "scenes"
    ]
    assert [(n, f.time, f.camera) for n, f in zip(numbers(scene), scene.frames, strict=True)] == expected


def test_a_folders_list_of_times_times_its_pictures(tmp_path):
    for number in range(4):
        write_image(tmp_path / f"drive/data/{number:03}.png", number)
    (tmp_path / "drive/timestamps.txt").write_text("0\n0.1\n0.2\n0.35\n")
    text = "image,question\ndrive/data,A?\ndrive/data/001.png;drive/data/003.png,A?"
    scenes = prepared(tmp_path, tmp_path / "out", text)["scenes"]
    assert [[frame.time for frame in scene.frames] for scene in scenes] == [[0, 0.1, 0.2, 0.35], [0, 0.25]]


def test_cells_as_people_type_them(folder, tmp_path):
    rows = [
        "image,question,answer,split",
        "a.jpg,Is\u00a0it wet?,No, train ",
        '"b,\u00a0wet.jpg",Day?,At\u00a0noon,val',
    ]
    found = prepared(folder, tmp_path, "\n".join(rows))
    assert found["train"][0].questions == (Question("q1", "Is it wet?", ("No",)),)
    assert (numbers(found["val"][0]), found["val"][0].questions[0].answers) == ([2], ("At noon",))
    text = "image,question,answer,category\na.jpg,Wet?,No, weather\na.jpg,Dry?,Yes,weather"
    (scene,) = prepared(folder, tmp_path, text)["scenes"]
    assert [(q.answers, q.category) for q in scene.questions] == [(("No",), "weather"), (("Yes",), "weather")]


def test_lines_that_are_arrays_and_answers_that_are_shapes(folder, tmp_path):
    answers = [["No", "None"], [[0.5, 0], [1.0, 0.1]], [12, 20, 60, 48]]
    rows = [["image", "question", "answer"], *(["a.jpg", f"{n}?", one] for n, one in enumerate(answers))]
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (scene,) = read_scenes(prepare_table(folder / "t.jsonl", tmp_path)["scenes"])
    expected = [("No", "None"), ("[[0.5, 0], [1.0, 0.1]]",), ("[12, 20, 60, 48]",)]
    assert [q.answers for q in scene.questions] == expected


def test_only_its_own_unedited_files_are_replaced_and_its_stale_ones_go(folder, tmp_path):
    prepared(folder, tmp_path, "image,question,split\na.jpg,A?,train\nclip,A?,val")
    prepared(folder, tmp_path, "image,question,split\na.jpg,A?,train\nclip,A?,train")
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["train.jsonl"]
    (tmp_path / "train.jsonl").write_text("labelled")
    with pytest.raises(DriveLeoError, match=r"train\.jsonl \(edited since .* --overwrite"):
        prepared(folder, tmp_path, "image,question,split\nv.mp4,A?,train")
    assert [(path.name, path.read_text()) for path in tmp_path.glob("[!.]*")] == [("train.jsonl", "labelled")]
