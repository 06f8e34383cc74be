"""Files that hold their own references, as other tools and people's scripts write them, and their pairing."""

import csv
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.comparison import compare
from drive_leo.evaluation.report import report
from drive_leo.evaluation.scoring import score
from drive_leo.scenes import Frame, Question, Scene, write_scenes
from tests.places import SHARED

# A picture, a question, its reference and an answer. The same question comes twice.
ASKED = [
    ("a/0.jpg", "Is the light red?", "Yes", "<think>No green.</think>Yes"),
    ("a/0.jpg", "How many buses are there?", "2", "Two."),
    ("b/0.jpg", "Is the light red?", "No", "Yes"),
    ("b/0.jpg", "Which side is the cyclist on?", "Left", "left"),
]
VERDICTS = [True, True, False, True]


def chat(question, last):
    turns = {"system": "Drive.", "user": f"<image>{question}", "assistant": last}
    return [{"role": role, "content": text} for role, text in turns.items()]


def llama_factory(_, picture, q, r, a):
    pads = "<|vision_start|>" + "<|image_pad|>" * 9 + "<|vision_end|>"
    prompt = f"system\nDrive.\n<|im_start|>user\n{pads}{q}<|im_end|>\n<|im_start|>assistant\n"
    return {"prompt": prompt, "predict": f"{a}<|im_end|><|endoftext|>", "label": f"{r}<|im_end|>\n"}


def swift(_, picture, q, r, a):
    images = [{"bytes": None, "path": f"/data/{picture}"}]
    return {"response": a, "labels": r, "logprobs": None, "messages": chat(q, a), "images": images}


def lmms(n, picture, q, r, a):
    asked = f"{q}\nAnswer in one word."
    return {
        "doc_id": n,
        "target": r,
        "filtered_resps": a,
        "input": asked,
        "input_media": [picture],
        "acc": {"question": "?"},
    }


def script(_, picture, q, r, a):
    return {"Image": picture, "Question": q, "Ground Truth": r, "Model Output": a, "correct": True}


LAYOUTS = {
    "llama_factory": (llama_factory, 4),
    "swift": (swift, 2),
    "swift_grpo": (lambda *row: swift(*row) | {"labels": None, "solution": f"<answer>{row[3]}</answer>"}, 2),
    "lmms": (lmms, 2),
    "older_lmms": (
        lambda n, p, q, r, a: {
            "doc_id": n,
            "doc": {"question": q, "answer": r, "image_id": p},
            "target": str([r, "other"]),
            "resps": [[a]],
            "filtered_resps": [a],
        },
        2,
    ),
    "llava": (
        lambda _, p, q, r, a: {
            "id": p,
            "conversations": [{"from": "human", "value": f"<image>\n{q}"}, {"from": "gpt", "value": r}],
            "prediction": a,
        },
        2,
    ),
    "lmms_key_as_target": (
        lambda n, p, q, r, a: {
            "doc_id": n,
            "doc": {"question": q, "gt": r},
            "target": "gt",
            "filtered_resps": [a],
        },
        4,
    ),
    "swift_videos_too": (
        lambda n, p, *row: swift(n, p, *row) | ({"images": None, "videos": [p]} if n > 1 else {}),
        2,
    ),
    "whole_chat_decoded": (
        lambda _, p, q, r, a: {"vid": p, "Q": q, "gt": r, "pred": f"user\n{q} Yes or no?\nassistant\n{a}"},
        2,
    ),
    "other_references_too": (
        lambda _, p, q, r, a: {"token": p, "question": q, "gt": r, "pred": a, "rule_reference": ["R1"]},
        2,
    ),
    "in_metadata": (lambda _, p, q, r, a: {"prompt": q, "text": a, "metadata": {"gt": r, "image": p}}, 2),
    "numpy_lists": (
        lambda _, p, q, r, a: {"question": q, "references": f"['?'\n '{r}']", "pred": str([a])},
        4,
    ),
    "script": (script, 2),
    "two_references": (lambda _, p, q, r, a: {"clip": p, "Q": q, "ref_1": "?", "ref_2": r, "answer": a}, 2),
    "alpaca": (lambda _, p, q, r, a: {"instruction": "", "input": q, "output": r, "pred": a}, 4),
}


def write(path, layout, asked=ASKED):
    rows = [layout(n, *row) for n, row in enumerate(asked)]
    grid = [list(rows[0]), *(list(row.values()) for row in rows)]
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for line in grid:
            book.active.append(line)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter=";").writerows([["My results"], [], *grid])
    return path


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_file_needs_no_references_and_its_pictures_make_its_scenes(name, tmp_path):
    layout, scenes = LAYOUTS[name]
    result = score(write(tmp_path / "run.jsonl", layout), metrics="choice")
    assert [row["correct"] for row in result["rows"]] == VERDICTS
    assert [row["question"].splitlines()[0] for row in result["rows"]] == [row[1] for row in ASKED]
    assert result["scenes"] == scenes
    assert any("answers from" in note and "references from" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("layout", "suffix"), [(script, ".csv"), (script, ".xlsx"), (swift, ".parquet"), (swift, ".csv")]
)
def test_any_kind_of_table_serves(layout, suffix, tmp_path):
    result = score(write(tmp_path / f"run{suffix}", layout), metrics="choice")
    assert (result["choice"], result["scenes"], result["rows"][0]["question"]) == (75, 2, ASKED[0][1])


@pytest.mark.parametrize(
    "shape",
    [
        lambda rows: {"args": {"model": "m"}, "logs": rows},
        lambda rows: {"predictions": rows, "accuracy": 0.75},
        lambda rows: {"perception": rows[:2], "planning": rows[2:]},
        lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
        lambda rows: {name: {n: row[name] for n, row in enumerate(rows)} for name in rows[0]},
        lambda rows: {f"sample_{n}": row for n, row in enumerate(rows)},
        lambda rows: {"config": {"a": 1}, "samples": {f"s{n}": row for n, row in enumerate(rows)}},
        lambda rows: [{"scene": "a", "qa": rows[:2]}, {"scene": "b", "qa": rows[2:]}],
        lambda rows: {f"scene-{n}": {"QA": {"perception": rows[n : n + 2]}} for n in (0, 2)},
        lambda rows: [*rows, {"accuracy": 0.75}],
    ],
)
def test_json_in_any_of_its_shapes(shape, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(shape([script(0, *row) for row in ASKED]), indent=1))
    assert [row["correct"] for row in score(tmp_path / "run.json", metrics="choice")["rows"]] == VERDICTS


@pytest.mark.parametrize(
    "prompt",
    [
        "system\nBe brief.\nuser\nIs it wet?\nassistant\nNo\nuser\n{}\nassistant\n",
        "A chat. USER: <image>\n{} ASSISTANT:",
        "<s>[INST] {} [/INST]",
        "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|><|start_header_id|>assistant<|end_header_id|>",
        "user\n\n{}assistant\n\n",
        "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
        "<|im_start|>user\n<img><IMG_CONTEXT></img>{}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        "Human: {}\nAssistant:",
    ],
)
def test_the_question_is_the_last_turn_of_a_rendered_chat(prompt, tmp_path):
    run = write(
        tmp_path / "r.jsonl", lambda _, p, q, r, a: {"prompt": prompt.format(q), "predict": a, "label": r}
    )
    rows = score(run, metrics="choice")["rows"]
    assert [(row["question"], row["correct"]) for row in rows] == [
        (row[1], right) for row, right in zip(ASKED, VERDICTS, strict=True)
    ]


@pytest.mark.parametrize("prompt", ["user\nIs it?\nassistant\n<think>\n", "Is it?"])
def test_reasoning_that_the_prompt_opened_and_that_never_ended_is_wrong(prompt, tmp_path):
    said = ["Hm.</think>Yes", "Well.</think>Yes", "Yes, or so it seems, " * 20]
    run = write(
        tmp_path / "r.jsonl", lambda _, a: {"prompt": prompt, "predict": a, "label": "Yes"}, zip(said)
    )
    result = score(run, metrics="choice")
    assert ([row["correct"] for row in result["rows"]], result["cut_short"]) == ([True, True, False], 1)


@pytest.mark.parametrize(
    ("options", "truths"),
    [
        (lambda o: dict(zip("ABCD", (*o, None), strict=True)), "BAC"),
        (lambda o: {"options": str(list(o))}, "BAC"),
        (lambda o: {"choices": str(list(o))}, "102"),
        (lambda o: {f"a{n}": text for n, text in enumerate(o)}, "213"),
        (lambda o: {f"option_{n}": text for n, text in enumerate(o, 1)}, ["Wet", "Dry", "Icy"]),
    ],
)
def test_options_in_columns_join_their_question(options, truths, tmp_path):
    def layout(n, truth, said):
        return {
            "index": n,
            "question": "Surface?",
            **options(("Dry", "Wet", "Icy")),
            "answer": truth,
            "prediction": said,
        }

    run = write(tmp_path / "m.xlsx", layout, zip(truths, ["It is wet.", "A. Dry", "B"], strict=True))
    assert [row["correct"] for row in score(run, metrics="choice")["rows"]] == [True, True, False]


def test_numbers_in_json_are_paths_and_boxes_and_other_lists_are_several_references(tmp_path):
    path = [[n, 0] for n in range(1, 7)]
    asked = [
        (path, [[x, 2] for x, _ in path]),
        ([0, 0, 10, 10], {"bbox_2d": [0, 0, 10, 8]}),
        (["2"] * 4, ["2"]),
    ]
    result = score(
        write(tmp_path / "r.jsonl", lambda _, r, a: {"gt": r, "pred": a}, asked), metrics="l2,box,match"
    )
    assert (result["l2"], result["box_iou"], result["match"]) == (2, 80, 100)


def test_what_is_ambiguous_is_refused_with_the_option_that_settles_it(cli, tmp_path):
    run = write(tmp_path / "r.csv", lambda _, p, q, r, a: {"label": "car", "answer": r, "pred": a})
    assert "('label', 'answer'); name the one with --reference-column" in str(cli("score", run).exception)
    ran = cli("score", run, "--metrics", "choice", "--reference-column", "Answer", "--json")
    assert json.loads(ran.stdout)["choice"] == 75
    assert "no column named 'gold'" in str(cli("score", run, "--reference-column", "gold").exception)
    assert (
        score(write(run, lambda _, p, q, r, a: {"label": r, "answer": r, "pred": a}), metrics="choice")[
            "choice"
        ]
        == 75
    )
    with pytest.raises(DriveLeoError, match="give --references, or name the column with --reference-column"):
        score(write(run, lambda _, p, q, r, a: {"question": q, "pred": a}))
    with pytest.raises(DriveLeoError, match="holds 2 answers or likelihoods"):
        score(
            write(tmp_path / "r.jsonl", lambda *row: lmms(*row) | {"filtered_resps": [["-2", "False"]] * 2})
        )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"gt_objects": ["bus"], "answer": "Yes", "pred": "Yes"}], "--reference-column"),
        ([{"response": "Yes", "labels": None, "messages": chat("Wet?", "Yes")}], "no column seems to hold"),
        ([{"response": "(1,2),(3,4)", "labels": "<bbox>", "messages": chat("Van?", "")}], "hold <bbox>"),
        ([{"doc_id": n, "target": "answer", "filtered_resps": ["Yes"]} for n in (0, 1)], "a column's name"),
        ([{"question": "Surface? A. Dry B. Wet C. Icy", "gt": 1, "pred": "B"}], "from 0 or from 1"),
        ([{"id": "a", "question": "Wet?", "gt": gt, "pred": "Yes"} for gt in ("Yes", "No")], "duplicate id"),
        ([{"gt": box, "pred": box} for box in ([1, 2, 30, 40], [100, 200, 30, 40])], "widths and heights"),
    ],
)
def test_what_would_give_a_wrong_score_is_refused(rows, message, tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(rows))
    with pytest.raises(DriveLeoError, match=message):
        score(tmp_path / "r.json", metrics="box" if "widths" in message else "choice")


def test_a_row_that_lacks_its_answer_is_not_lost_among_groups(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps({"s1": {"gt": "No", "pred": "No"}, "s2": {"gt": "No"}}))
    with pytest.raises(DriveLeoError, match="item 2 has no column named 'pred'"):
        score(tmp_path / "r.json", metrics="choice")


def test_boxes_on_another_scale_are_pointed_out(tmp_path):
    boxes = [[160 * n, 90, 160 * n + 160, 180] for n in range(1, 5)]

    def notes(across, down):
        def layout(_, box):
            return {"gt": box, "pred": [box[0] / across, box[1] / down, box[2] / across, box[3] / down]}

        return " ".join(score(write(tmp_path / "r.jsonl", layout, zip(boxes)), metrics="box")["notes"])

    assert "times 1.6 across and 0.9 down, 100% would be found" in notes(1.6, 0.9)
    assert "another scale" not in notes(1.01, 1)


def test_rows_that_differ_only_in_their_reference_are_one_question(tmp_path):
    asked = [("q", "It is red", "Red"), ("q", "Red", "Red"), ("r", "", "Blue")]
    run = write(tmp_path / "r.csv", lambda _, i, r, a: {"id": i, "answer": r, "prediction": a}, asked)
    result = score(run, metrics="match")
    assert (result["questions"], result["match"]) == (1, 100)
    assert "Questions with no reference, which are not scored: 1." in result["notes"]


BETTER = [(*row[:3], row[2]) for row in ASKED]


@pytest.mark.parametrize("other", [llama_factory, swift, lmms, script])
@pytest.mark.parametrize("one", [llama_factory, swift, lmms])
def test_two_tools_files_are_paired_by_question_in_any_order(one, other, tmp_path):
    a, b = write(tmp_path / "a.jsonl", one), write(tmp_path / "b.jsonl", other, BETTER[::-1])
    result = compare(a, b, metrics="choice", resamples=100)
    assert [(flip["a"], flip["b"]) for flip in result["flipped"]["gained"]] == [("Yes", "No")]
    assert (result["choice"]["difference"], result["scenes"]) == (
        25,
        4 if one is other is llama_factory else 2,
    )


@pytest.mark.parametrize(
    ("layout", "asked", "message"),
    [
        (swift, BETTER[:3], "1 question with no row"),
        (
            swift,
            [*BETTER[:3], ("b/0.jpg", "Is it wet?", "No", "No")],
            "line 4 .'Is it wet.'. cannot be paired",
        ),
        (swift, [*BETTER[:3], ("c/0.jpg", *BETTER[3][1:])], "no such question on that scene"),
        (swift, [*BETTER[:3], (*BETTER[3][:2], "Right", "Right")], "its reference is 'Right', and 'Left' in"),
    ],
)
def test_rows_that_cannot_be_paired_are_refused(layout, asked, message, tmp_path):
    with pytest.raises(DriveLeoError, match=message):
        compare(
            write(tmp_path / "a.jsonl", swift), write(tmp_path / "b.jsonl", layout, asked), metrics="choice"
        )


def test_pictures_tell_apart_the_rows_of_one_scene(tmp_path):
    def layout(_, picture, q, r, a):
        return {
            "scene_token": "s",
            "image_path": {"CAM_FRONT": picture},
            "question": "Red?",
            "answer": "No",
            "pred": a,
        }

    a, b = (
        write(tmp_path / "a.jsonl", layout, ASKED[1:3]),
        write(tmp_path / "b.jsonl", layout, BETTER[2:0:-1]),
    )
    assert [(f["a"], f["b"]) for f in compare(a, b, metrics="choice")["flipped"]["gained"]] == [("Yes", "No")]


def test_rows_that_nothing_tells_apart_are_paired_only_in_the_same_order(tmp_path):
    asked = [*ASKED, ASKED[0]]
    a = write(tmp_path / "a.jsonl", llama_factory, asked)
    assert (
        compare(a, write(tmp_path / "b.jsonl", llama_factory, asked), metrics="choice")["choice"]["b"] == 80
    )
    with pytest.raises(DriveLeoError, match="nothing tells them apart"):
        compare(a, write(tmp_path / "b.jsonl", llama_factory, asked[::-1]), metrics="choice")


def test_another_tools_file_stands_beside_our_own_run_and_beside_its_own_result(write_predicted, tmp_path):
    scenes = [
        Scene(
            f"s{n}",
            (Frame(str(tmp_path / rows[0][0])),),
            tuple(Question(f"q{k}", row[1], (row[2],)) for k, row in enumerate(rows)),
        )
        for n, rows in enumerate((ASKED[:2], ASKED[2:]))
    ]
    write_scenes(tmp_path / "val.jsonl", scenes)
    ours = write_predicted(tmp_path / "val.jsonl", [["No", "1"], ["No", "Left"]], "ours.csv")
    theirs = write(tmp_path / "theirs.jsonl", swift, ASKED[::-1])
    assert compare(theirs, ours, metrics="choice")["choice"]["difference"] == -25
    score(ours, metrics="choice", out=tmp_path / "ours.json")
    assert (
        "| theirs − ours | "
        in report([tmp_path / "ours.json", theirs], tmp_path, metrics="choice")[1].read_text()
    )

    score(theirs, metrics="choice", out=tmp_path / "theirs.json")
    better = write(theirs, llama_factory, BETTER)
    assert compare(tmp_path / "theirs.json", better, metrics="choice")["choice"]["difference"] == 25


@pytest.mark.skipif(not (SHARED / "cases").is_dir(), reason="../shared/cases is absent")
@pytest.mark.parametrize(
    "case",
    [
        "llama-factory-predictions",
        "swift-infer-result",
        "lmms-eval-samples",
        "options-in-columns",
        "one-file-with-both",
    ],
)
def test_files_that_the_tools_wrote(case):
    (run,) = (SHARED / "cases" / case).iterdir()
    assert score(run, metrics="choice")["choice"] == 75
