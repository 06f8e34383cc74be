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
        ("image,question\n", "gave no scenes"),
    ],
)
def test_bad_tables_name_the_cause(folder, tmp_path, text, message):
    with pytest.raises(DriveLeoError, match=message):
        prepared(folder, tmp_path, text)
