"""The judge's protocol, on a small local classifier, and its check value where the real one can be had."""

import json
import shutil

import pytest
import torch
import transformers as hf

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.judges import classifier as judging
from drive_leo.evaluation.judges.loading import load_judge
from drive_leo.evaluation.report import report
from drive_leo.evaluation.scoring import score
from tests.places import SHARED
from tests.tiny import VIT, make_language_model

CASES = [
    ("Is there a car?", ("Yes.", "  A Red CAR "), " NO "),
    ("HOW Many?", ("1", "One", "1"), ""),
    ("Is there a car?", ("Yes.",), "Yes, a van"),
    ("Why?", ("To stop.", "zzz"), "because " * 30),
    ("Is it wet?", ("No",), "kkkk 777"),
    ("Q", ("~~~~~~~~",), "################"),
]


@pytest.fixture(scope="module")
def official_logits(judge_folder):
    """The protocol done the slow way: one unpadded text at a time."""
    tokenizer = hf.AutoTokenizer.from_pretrained(judge_folder)
    model = hf.AutoModelForSequenceClassification.from_pretrained(judge_folder).eval()

    def logit(question, reference, answer):
        reference, answer = reference.lower().strip(), answer.lower().strip()
        text = f"[CLS]\nQuestion: {question}\nAnswer: {reference}\nStudent: {answer}"
        with torch.no_grad():
            return model(
                **tokenizer(text, return_tensors="pt", truncation=True, max_length=128)
            ).logits.item()

    return [
        max(logit(question, text, answer) for text in references) for question, references, answer in CASES
    ]


@pytest.fixture
def files(write_references, write_run):
    return write_run([[case[2]] for case in CASES]), write_references([[case[:2]] for case in CASES])


def test_verdicts_follow_the_protocol(judge_folder, official_logits):
    verdicts = load_judge(judge_folder).verdicts(CASES)
    assert [verdict.logit for verdict in verdicts] == pytest.approx(official_logits, abs=1e-5)
    assert [verdict.truncated for verdict in verdicts] == [False, False, False, True, False, False]
    assert {verdict.correct for verdict in verdicts} == {True, False}


def test_another_judge_is_never_shown_as_lingo_judge(cli, files, judge_folder, official_logits, tmp_path):
    arguments = (
        "score",
        files[0],
        "--references",
        files[1],
        "--metrics",
        "lingo_judge",
        "--judge",
        judge_folder,
    )
    result = json.loads(cli(*arguments, "--json", "--out", tmp_path / "result.json").stdout)
    assert result["lingo_judge"] == pytest.approx(
        100 * sum(logit > 0 for logit in official_logits) / len(CASES)
    )
    assert result["judge"] == {"name": judge_folder, "is_lingo_judge": False}
    assert "Judge (not Lingo-Judge)" in cli(*arguments).stdout
    for path in report(tmp_path / "result.json", tmp_path):
        assert "not Lingo-Judge" in path.read_text()


def test_a_missing_answer_is_wrong_whatever_the_judge_makes_of_an_empty_one(
    judge_folder, write_references, write_run
):
    lenient = load_judge(judge_folder)
    lenient._classifier.classifier.bias.data += 100
    references = write_references([[("Is it?", ("yes",))] * 2])
    result = score(write_run([["", None]]), references, "lingo_judge", judge=lenient, allow_missing=True)
    assert [row["correct"] for row in result["rows"]] == [True, False]


def test_a_judge_that_cannot_be_loaded_fails_only_if_it_was_named(cli, files, tmp_path, monkeypatch):
    monkeypatch.setattr(judging, "LINGO_JUDGE", str(tmp_path / "absent"))
    monkeypatch.setenv("PATH", "")
    for flags, code in (
        ((), 0),
        (("--metrics", "lingo_judge,match"), 1),
        (("--judge", tmp_path / "absent"), 1),
    ):
        ran = cli("score", files[0], "--references", files[1], "--json", *flags)
        result = json.loads(ran.stdout)
        assert (ran.exit_code, "match" in result, "lingo_judge" in result) == (code, True, False)
        assert "cannot be loaded" in (str(ran.exception) if code else ran.stderr)


def test_a_model_with_no_trained_head_is_no_judge(tmp_path):
    with pytest.raises(DriveLeoError, match="not a trained one-logit classifier"):
        load_judge(make_language_model(tmp_path, "llama"))


def test_the_check_value_is_checked_under_the_judges_own_name(
    files, judge_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(judge_folder, judging.LINGO_JUDGE)
    result = score(*files, "lingo_judge")
    assert "check value of wayveai/Lingo-Judge is off" in capsys.readouterr().err
    assert not result["judge"]["is_lingo_judge"]
    assert any("is off" in note for note in result["notes"])

    monkeypatch.setattr(judging, "_CHECK_PROBABILITY", load_judge(judge_folder).check_value())
    assert (load_judge().label, load_judge(judge_folder).label) == ("Lingo-Judge", "Lingo-Judge")
    assert "is off" not in capsys.readouterr().err


@pytest.mark.skipif(not (SHARED / "hub").is_dir(), reason="../shared/hub is absent")
def test_the_judge_reads_the_ids_that_debertas_own_sentencepiece_model_gives(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    source = SHARED / "hub/deberta-v3-base"
    for name in ("spm.model", "tokenizer_config.json"):
        shutil.copyfile(source / name, tmp_path / name)
    config = hf.AutoConfig.from_pretrained(source, num_labels=1, pooler_hidden_size=16, **VIT)
    hf.DebertaV2ForSequenceClassification(config).save_pretrained(tmp_path)
    judge, read = load_judge(tmp_path), []
    judge._classifier.register_forward_pre_hook(
        lambda _, __, inputs: read.append(inputs["input_ids"][0].tolist()), with_kwargs=True
    )
    pieces = sentencepiece.SentencePieceProcessor(str(source / "spm.model"))
    start, end = pieces.piece_to_id("[CLS]"), pieces.piece_to_id("[SEP]")
    for question, reference, answer in (
        ("Are there any pedestrians crossing the road? If yes, how many?", "1", "Yes, there is one"),
        ("What is the “action, justification”?", " I’m\u00a0STOPPING. ", "Café  ahead,\n2.5 m"),
        ("Why?", "To stop.", "because " * 200),
        ("Is it?", "No", ""),
    ):
        (verdict,) = judge.verdicts([(question, [reference], answer)])
        text = (
            f"\nQuestion: {question}\nAnswer: {reference.lower().strip()}\nStudent: {answer.lower().strip()}"
        )
        ids = [start, start, *pieces.encode(text)]
        assert (read[-1], verdict.truncated) == ([*ids[:127], end], len(ids) > 127)


@pytest.mark.real_weights
def test_lingo_judge_gives_its_check_value():
    try:
        judge = load_judge()
    except DriveLeoError as error:
        pytest.skip(str(error))
    assert judge.check_value() == pytest.approx(0.95467, abs=1e-4)
