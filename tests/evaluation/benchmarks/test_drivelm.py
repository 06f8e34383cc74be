"""DriveLM's scores against figures worked by hand, pycocoevalcap and its authors' own; and its submission."""

import json
from statistics import fmean

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.benchmarks.drivelm import matched
from drive_leo.evaluation.report import report
from drive_leo.evaluation.scoring import IncompleteScores, score
from drive_leo.scenes import Question, Scene, write_scenes
from tests.evaluation.judges.test_chat import judged
from tests.evaluation.metrics.test_captions import coco_tokens, needs_java
from tests.mock_endpoint import mock_endpoint
from tests.places import SHARED

pytestmark = pytest.mark.usefixtures("verdict_cache")

CAR, VAN = "<c1,CAM_FRONT,100.0,200.0>", "<c2,CAM_BACK,500.5,300.5>"
# 15.9 from the car, and 16 from the van.
NEAR, FAR = "<c1,CAM_FRONT,107.9,192.0>", "<c2,CAM_BACK,508.5,308.5>"
# A question's stage, tag, text and reference, the model's answer, and the judge's grade of that.
FRAMES = {
    "one": [
        ("perception", 2, "What matters?", f"A red car {CAR}, a van {VAN}.", f"A red car {NEAR}.", None),
        ("perception", 0, f"What does {CAR} do? A. Go. B. Stop.", "B", "B", None),
        ("perception", 0, f"What does {VAN} do? A. Go. B. Stop.", "A", "A", None),
        ("prediction", 3, "What is first?", f"{CAR}, then {VAN}.", f"{VAN}, 1.0 2.0, 3.0 4.0 or 5.0", 30),
        ("planning", 1, f"What about {CAR}?", "Brake.", "Slow down.", 70),
        ("planning", 1, f"What about {CAR} and {VAN}?", "Go.", "Go on.", None),
        ("behavior", 0, "Is it fast?", "No.", "no", None),
    ],
    "two": [
        ("perception", 2, "What matters?", f"It is a white van {VAN}.", f"It is a white van {FAR}.", None),
        ("prediction", 3, "What comes first?", f"First {VAN}.", VAN, 90),
        ("planning", 1, f"What about {VAN}?", "Wait.", "Wait!", None),
        ("planning", 1, "What is safe?", "Stop.", "Drive.", 10),
        ("behavior", 0, "Is it fast?", "Yes.", "Yes.", None),
    ],
}
GRADES = {answer: str(grade) for rows in FRAMES.values() for *_, answer, grade in rows if grade}
ACCURACY, F1, GPT = 200 / 3, (40 + 100) / 2, (70 + 10) / 2
MATCH = (F1 + (30 + 90) / 2) / 2


@pytest.fixture
def files(tmp_path):
    frames, output = {}, []
    for name, rows in FRAMES.items():
        stages = frames.setdefault(name, {"QA": {"behavior": []}})["QA"]
        for number, (stage, tag, question, reference, answer, _) in enumerate(rows):
            stages.setdefault(stage, []).append({"Q": question, "A": reference, "tag": [tag]})
            output.append(
                {"id": f"drive_{name}_{number}", "question": f"<image>\n{question}", "answer": answer}
            )
    (tmp_path / "test_eval.json").write_text(json.dumps({"drive": {"key_frames": frames}}))
    (tmp_path / "output.json").write_text(json.dumps(output))
    return tmp_path / "output.json", tmp_path / "test_eval.json"


def test_each_point_takes_the_nearest_that_is_left():
    assert matched("10.0 10.0, 10.0 10.0, 10.0 10.0", "20.0 10.0, 12.0 10.0") == [(12, 10), (20, 10)]
    assert matched("10 10", "10.0 10.0") == []


@needs_java
def test_every_part_and_the_final_score(files, monkeypatch, tmp_path):
    firsts = [rows[0] for rows in FRAMES.values()]
    texts = coco_tokens([[row[3]] for row in firsts]), coco_tokens([[row[4]] for row in firsts])
    bleu = fmean(Bleu(4).compute_score(*texts, verbose=0)[0])
    language = 100 * (bleu + Rouge().compute_score(*texts)[0] + Cider().compute_score(*texts)[0] / 10) / 3
    expected = {
        "drivelm_accuracy": ACCURACY,
        "drivelm_f1": F1,
        "drivelm_gpt": GPT,
        "drivelm_match": MATCH,
        "drivelm_language": language,
        "drivelm_final": 0.4 * GPT + 0.2 * (ACCURACY + MATCH + language),
    }
    with mock_endpoint(monkeypatch, lambda request: GRADES[judged(request)]) as requests:
        result = score(*files, expected, judge="openai:m", out=tmp_path / "result.json")
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    assert sorted(map(judged, requests)) == sorted(GRADES)
    assert all(bounds["low"] < result[name] < bounds["high"] for name, bounds in result["intervals"].items())
    assert (result["drivelm"]["skipped"], result["judge"]["name"]) == (3, "openai:m")
    markdown = report([tmp_path / "result.json"] * 2, tmp_path, columns="drivelm_final")[1].read_text()
    assert "| +0.0 [+0.0, +0.0] |" in markdown and "not Lingo-Judge" in markdown


def test_without_a_judge_there_is_the_f1_and_a_word_on_the_rest(files, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    result = score(*files, judge="none")
    assert (result["drivelm_accuracy"], result["drivelm_f1"]) == pytest.approx((ACCURACY, F1))
    assert "drivelm_final, drivelm_gpt, drivelm_match. These can't be had" in capsys.readouterr().err
    with pytest.raises(IncompleteScores, match="--judge openai:NAME") as failure:
        score(*files, "drivelm_match")
    assert failure.value.result["drivelm_f1"] == F1


def test_references_without_tags_give_no_drivelm_score(write_references, write_run):
    with pytest.raises(DriveLeoError, match="no DriveLM tags"):
        score(write_run([["A"]]), write_references([[("Which?", ("A",))]]), "drivelm_accuracy")


@needs_java
@pytest.mark.skipif(not (SHARED / "data/drivelm").is_dir(), reason="../shared/data/drivelm is absent")
def test_drivelms_sample_gives_its_authors_figures(tmp_path):
    data = SHARED / "data/drivelm"
    output = data / "challenge/output.json"
    result = score(output, data / "challenge/test_eval.json", "drivelm_accuracy,drivelm_language,drivelm_f1")
    parts = result["drivelm"]
    assert parts["questions"] == {"accuracy": 9, "gpt": 9, "language": 9, "match": 4}
    assert (result["drivelm_accuracy"], result["drivelm_f1"]) == (0, 0)
    assert (parts["bleu_1"], parts["rouge_l"]) == pytest.approx((19.878, 18.422), abs=5e-4)
    assert parts["cider"] == pytest.approx(0.1723, abs=5e-5)
    with pytest.raises(DriveLeoError, match="but in the references it asks"):
        score(output, data / "QA_dataset_nus/train_sample.json", "match", allow_missing=True)


def test_a_submission_answers_every_question_of_scenes_that_have_no_references(cli, tmp_path):
    scenes = [
        Scene(name, (), (Question(f"{name}_0", "What?"), Question(f"{name}_1", "Why?"))) for name in "ab"
    ]
    write_scenes(tmp_path / "val.jsonl", scenes)
    run, out = tmp_path / "run.csv", tmp_path / "submission.json"
    run.write_text("id,answer\nb_0,Café\na_1,=1\na_0,A\n", encoding="utf-8")
    command = ("submission", run, "--references", tmp_path / "val.jsonl", "--out", out, "--method", "Leo")
    assert "1 question with no row" in str(cli(*command).exception)
    ran = cli(*command, "--allow-missing", "--author", "A", "--author", "B", "--team", "T", "--country", "C")
    assert "Left blank: --email, --institution" in ran.stderr
    answers = {"a_0": "A", "a_1": "=1", "b_0": "Café", "b_1": ""}
    assert json.loads(out.read_bytes()) == {
        "method": "Leo",
        "team": "T",
        "authors": ["A", "B"],
        "email": "",
        "institution": "",
        "country": "C",
        "results": [
            {"id": name, "question": "Why?" if "1" in name else "What?", "answer": answer}
            for name, answer in answers.items()
        ],
    }
    out.write_text('[{"mine": 1}]')
    assert "edited since" in str(cli(*command, "--allow-missing").exception)
