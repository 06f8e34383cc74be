import csv
import datetime
import json

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drive_leo.errors import DriveLeoError
from drive_leo.tables import clean_text, iter_table, table_header
from tests.data_prep.makers import write_rows

COLUMNS = ("question_id", "answer")
EXPECTED = [("007", "None"), ("1e3", "Yes, one; two"), ("3", "NA"), ("4", "")]
CLEAN = 'question_id,answer\n007,None\n1e3,"Yes, one; two"\n3,NA\n4,\n'


def read(path, content=None, columns=COLUMNS):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [tuple(row[name] for name in columns) for row in iter_table(path, columns)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        f"```csv\n{CLEAN}```\n",
        "Results, week 2\n\n" + CLEAN.replace("question_id,answer", "Question ID ,ANSWER"),
        CLEAN.replace("3,NA\n", "\n,\n   \nquestion_id,answer\n3,NA\n"),
        'sep=;\nanswer;question_id\nNone;007\n"Yes, one; two";1e3\nNA;3\n;4',
        "question_id\tanswer\tnote\n007\tNone\tx\n1e3\tYes, one; two\n3\tNA\t\n4\n",
        'question_id, answer\n007, None\n1e3, "Yes, one; two"\n3, NA\n4, \n',
        "Unnamed: 0,question_id,answer\n0,007,None\n1,1e3,Yes, one; two\n2,3,NA\n3,4,\n",
        "question_id,answer,\n007,None,\n1e3,Yes, one; two,\n3,NA,\n4,,\n",
    ],
)
def test_text_tables_read_alike(tmp_path, text):
    assert read(tmp_path / "t.csv", text) == EXPECTED


def test_other_formats_read_alike(tmp_path):
    records = [{"question_id": name, "answer": answer or None} for name, answer in EXPECTED]
    assert read(write_rows(tmp_path / "t.parquet", records)) == EXPECTED
    records[2]["question_id"] = 3
    assert read(tmp_path / "t.json", json.dumps(records, indent=1)) == EXPECTED
    assert read(tmp_path / "t.JSONL", "\n\n".join(map(json.dumps, records))) == EXPECTED
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    for row in [["A title"], [], [None, "Question_ID", "Answer"], *([None, *r.values()] for r in records)]:
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx") == EXPECTED


def test_time_cells_are_read_as_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = "time"
    cells = [(datetime.time(1, 23), "h:mm"), (datetime.time(0, 1, 23, 500_000), "mm:ss.0")]
    cells += [(datetime.timedelta(minutes=61), "[h]:mm:ss"), (83.0, "General")]
    for row, (value, shown) in enumerate(cells, 2):
        book.active.cell(row, 1, value).number_format = shown
    book.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx", columns=["time"]) == [("1:23",), ("0:01:23.500",), ("1:01:00",), ("83",)]


def test_rows_know_their_line_and_lists(tmp_path):
    (tmp_path / "t.csv").write_text('title\nquestion_id,answer\n1,"two\nlines"\n\n2,x\n')
    assert [row.line for row in iter_table(tmp_path / "t.csv", COLUMNS)] == [3, 6]
    (row,) = iter_table(write_rows(tmp_path / "t.parquet", [{"images": ["a", "b"]}]), ["images"], ["absent"])
    assert (row.texts("images"), row.texts("absent"), row["absent"]) == (("a", "b"), (), "")
    with pytest.raises(DriveLeoError, match="row 1: images holds a list"):
        row["images"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "no column named question_id or answer"),
        ("t.csv", "question_id,reply\n1,x\n", "no column named answer .*'reply'"),
        ("t.csv", "question_id,answer,Answer\n1,x,y\n", "two columns for answer"),
        ("t.csv", "answer,question_id\nYes, one,1\n", "line 2 has 3 cells"),
        ("t.csv", 'question_id,answer\n1,"open\n2,x\n', "line 2 has an unmatched quote"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv", "question_id,answer\n1,café\n".encode("cp1252"), "not UTF-8"),
        ("t.jsonl", '{"question_id": 1, "answer": 2}\n{oops\n', "line 2 is not valid JSON"),
        ("t.parquet", CLEAN, "not a readable table"),
        ("t.xlsx", CLEAN, "not a readable table"),
        ("t.xls", CLEAN, "save it as xlsx"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(DriveLeoError, match=message):
        read(tmp_path / name, content)


def test_a_stray_comma_is_not_guessed_between_two_texts(tmp_path):
    (tmp_path / "t.csv").write_text("question,answer\nLeft, or right?,Left\nDay?,Yes,\nA car, or a bus?,\n")
    errors = []
    rows = list(iter_table(tmp_path / "t.csv", ["question", "answer"], on_bad=errors.append))
    assert [row["question"] for row in rows] == ["Day?"]
    assert [str(error).split(", ")[1] for error in errors] == ["line 2 has 3 cells", "line 4 has 3 cells"]


@pytest.mark.parametrize(
    ("text", "divided"),
    [
        ("time,question,answer\n12,Is it red, or green?", True),
        ("time, question, answer\n12, Is it red, or green?", True),
        ("time,question,answer\n12, Is it red, or green?", True),
        ("question,answer\nDescribe the road, briefly", True),
        ("question,answer,category\nDay?,Yes, it is", True),
        ('time,question,answer\n12,"Is it red, or green?"', False),
        ("time,question,answer\n12,Is it red?, no", False),
        ("time,question,answer\n12, Describe it, a road", False),
        ("time,question,answer\n12,Describe it,a road", False),
    ],
)
def test_a_typed_comma_that_fills_a_cell_left_out_is_named(tmp_path, text, divided):
    (path := tmp_path / "t.csv").write_text(text)
    errors = []
    rows = list(iter_table(path, ["question"], ["answer"], on_bad=errors.append, typed={}))
    assert len(rows) == (not divided)
    assert ["line 2 has a comma that divides" in str(error) for error in errors] == [True] * divided


@pytest.mark.parametrize("indent", [None, 1])
def test_an_object_stands_for_its_one_list_of_rows(tmp_path, indent):
    rows = [{"question_id": name, "answer": answer} for name, answer in EXPECTED]
    path = tmp_path / "t.json"
    assert read(path, json.dumps({"authors": ["A"], "results": rows}, indent=indent)) == EXPECTED
    assert table_header(path, ["answer"]) == list(COLUMNS)
    assert read(path, json.dumps(rows[0] | {"steps": rows}, indent=indent)) == EXPECTED[:1]


def test_a_chosen_column_is_read_under_another_name(tmp_path):
    (path := tmp_path / "t.csv").write_text("Week 2, as run, in full\nid,Answer,Model said\n1,Yes,No\n")
    assert table_header(path, ["id", "answer"]) == ["id", "Answer", "Model said"]
    assert [row["answer"] for row in iter_table(path, ["answer"], chosen={"answer": "model_said"})] == ["No"]
    with pytest.raises(DriveLeoError, match=r"no column named 'reply'"):
        list(iter_table(path, ["id"], ["answer"], chosen={"answer": "reply"}))
    path.write_text("id,said\n1,No, never\n")
    assert [row["answer"] for row in iter_table(path, ["id"], chosen={"answer": "said"})] == ["No, never"]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text(' ,;\t|"\n\ra\u2028é', max_size=8), max_size=4), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, answers, separator):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([COLUMNS, *enumerate(answers)])
    assert read(path) == [(str(number), clean_text(answer)) for number, answer in enumerate(answers)]
