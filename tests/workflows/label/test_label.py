"""`label`, against the same teacher asked directly."""

import json
import os
from dataclasses import replace

import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Query
from drive_leo.predictions import Prediction
from drive_leo.scenes import Question, read_scenes, write_scenes
from drive_leo.workflows.label import label, teaching
from drive_leo.workflows.predict.recording import Recorder
from drive_leo.workflows.wordings import gather_questions
from tests.mock_endpoint import completion, mock_endpoint

CAR, MANY = "Is there a car?", "How many are there?"


@pytest.fixture
def scenes(tiny_scenes, tmp_path):
    """Three scenes: a person's answer with an open follow-up, an open question, and no question."""
    first, second, third = read_scenes(tiny_scenes)[:3]
    answered = Question("p", CAR, ("Yes, a red one.",), source="user")
    questions = [(answered, Question("f", "Should we stop?", parent="p")), (Question("o", CAR),), ()]
    path = tmp_path / "in/scenes.jsonl"
    write_scenes(
        path, [replace(s, questions=q) for s, q in zip((first, second, third), questions, strict=True)]
    )
    return path


def answers(path):
    return {(scene.id, q.question): q for scene in read_scenes(path) for q in scene.questions}


def test_open_questions_get_the_teachers_own_answers(scenes, engine, tiny_model, tmp_path, run):
    out, listing = tmp_path / "labelled.jsonl", tmp_path / "questions.txt"
    listing.write_text(f"\ufeff{MANY}\r\n\r\n {CAR} \r\n")
    done = run(
        "label", scenes, "--model", tiny_model, "--out", out, "-q", CAR, "--questions", listing, "--json"
    )
    assert (
        json.loads(done.stdout).items() >= {"new": 6, "unreviewed": 6, "written": 1, "unanswered": 0}.items()
    )
    assert answers(out)["clip0", CAR] == answers(scenes)["clip0", CAR]
    for scene in read_scenes(out):
        for question in (question for question in scene.questions if question.id != "p"):
            history = ((CAR, "Yes, a red one."),) if question.parent else ()
            (alone,) = engine.answer(engine.encode(scene.frames), [Query(question.question, history)])
            assert question.answers == (alone.text.strip(),)
            assert (question.source, question.teacher) == ("model", tiny_model)
            assert question.confidence == pytest.approx(alone.confidence, abs=1e-4)


def test_a_yes_or_no_is_as_certain_as_its_side():
    said = [("Yes, one.", 0.9), ("No.", 0.2), ("no", 0.7), ("Two.", None)]
    rows = [Prediction("s", "q", text, yes, confidence=0.4) for text, yes in said]
    assert list(map(teaching._confidence, rows)) == pytest.approx([0.9, 0.8, 0.3, 0.4])


@pytest.mark.parametrize(
    ("said", "warned"),
    [
        (["Yes.", "yes, one"] * 10, True),
        (["No"] * 20, True),
        (["Yes."] * 19, False),
        (["Yes."] * 20 + ["No."], False),
        (["There is one.", "There is none."] * 10, False),
    ],
)
def test_a_question_that_always_gets_the_same_side_is_named(said, warned, scenes, tmp_path, capsys):
    scene = read_scenes(scenes)[0]
    asked = [Question("q", CAR, (text,), source="model", teacher="teacher") for text in said]
    write_scenes(scenes, [replace(scene, id=str(n), questions=(each,)) for n, each in enumerate(asked)])
    label(scenes, "teacher", tmp_path / "labelled.jsonl")
    assert (f"all {len(said)} answers to {CAR!r}" in capsys.readouterr().err) is warned


def test_it_resumes_and_later_asks_only_new_questions(scenes, engine, tmp_path, interrupt, monkeypatch):
    out = tmp_path / "labelled.jsonl"
    interrupt(Recorder, "_add", after=2)
    with pytest.raises(KeyboardInterrupt):
        label(scenes, engine, out, questions=CAR)
    monkeypatch.undo()
    asked = interrupt(engine, "answer")
    assert label(scenes, engine, out, questions=CAR).new == 3
    assert len(asked) == 1
    before = answers(out)
    asked.clear()
    assert label(scenes, engine, out, questions=[MANY]).new == 3
    assert [query.question for call in asked for query in call[1]] == [MANY] * 3
    assert answers(out).items() > before.items()


def test_no_answer_of_a_person_is_overwritten(scenes, engine, tiny_model, tmp_path, monkeypatch):
    out = tmp_path / "labelled.jsonl"
    label(scenes, engine, out, questions=[CAR, MANY])
    first, second, third = read_scenes(out)
    typed = replace(third.questions[0], answers=("Typed into the file.",))
    write_scenes(out, [first, second, replace(third, questions=(typed, third.questions[1]))])
    accepted = [
        replace(first.questions[0], answers=("A model's, accepted.",), source="model"),
        replace(first.questions[1], teacher=None, confidence=None),
    ]
    write_scenes(
        tmp_path / "labelled.reviewed.jsonl",
        [
            replace(first, questions=tuple(accepted)),
            replace(second, questions=(Question("o", CAR, ("Corrected.",), source="user"),)),
        ],
    )
    given = read_scenes(scenes)
    later = Question("mine", MANY, ("Answered in the scenes.",))
    write_scenes(scenes, [replace(given[0], questions=(*given[0].questions, later)), given[1]])
    monkeypatch.setattr(teaching, "predict", None)
    done = label(scenes, tiny_model, out, questions=[CAR, MANY])
    assert (done.new, done.accepted, done.written) == (0, 1, 4)
    assert [len(scene.questions) for scene in read_scenes(out)] == [3, 2, 1]
    kept = {key: question.answers[0] for key, question in answers(out).items()}
    assert kept["clip0", CAR] == "Yes, a red one."
    assert kept["clip0", MANY] == "Answered in the scenes."
    assert kept["clip1", CAR] == "Corrected."
    assert kept["clip2", CAR] == "Typed into the file."
    out.write_text(out.read_text().replace("Corrected.", "Corrected again."))
    os.utime(tmp_path / "labelled.reviewed.jsonl", (0, 0))
    label(scenes, tiny_model, out)
    assert answers(out)["clip1", CAR].answers == ("Corrected again.",)


def test_an_endpoints_refusal_is_no_label_and_is_asked_again(scenes, tmp_path, monkeypatch):
    out, replies = (
        tmp_path / "labelled.jsonl",
        {CAR: "No.", "Should we stop?": completion(None, refusal="I cannot.")},
    )

    def reply(request):
        return next(given for text, given in replies.items() if text in str(request["messages"][-1]))

    with mock_endpoint(monkeypatch, reply) as requests:
        runs = [label(scenes, "openai:large", out) for _ in range(2)]
        assert [(done.new, done.unanswered) for done in runs] == [(1, 1), (0, 1)]
        replies["Should we stop?"] = "At once."
        assert label(scenes, "openai:large", out).new == 1
    assert sum("Should we stop?" in str(request["messages"][-1]) for request in requests) == 3
    follow_up = answers(out)["clip0", "Should we stop?"]
    assert (follow_up.answers, follow_up.teacher) == (("At once.",), "openai:large")


def test_what_cannot_be_joined_is_refused_and_the_file_kept(scenes, engine, tmp_path):
    out = tmp_path / "labelled.jsonl"
    label(scenes, engine, out)
    before = out.read_bytes()
    with pytest.raises(DriveLeoError, match=r"already has an answer.*to hear other"):
        label(scenes, "other", out)
    with pytest.raises(DriveLeoError, match="both read and written"):
        label(out, engine, out)
    with pytest.raises(DriveLeoError, match=r"absent\.jsonl does not exist"):
        label(scenes, engine, out, reviewed=tmp_path / "absent.jsonl")
    assert out.read_bytes() == before
    write_scenes(scenes, read_scenes(scenes)[2:])
    with pytest.raises(DriveLeoError, match="holds no questions"):
        label(scenes, engine, tmp_path / "new.jsonl")


def test_a_table_of_questions_keeps_categories_and_refuses_times(tmp_path):
    path = tmp_path / "questions.csv"
    path.write_text(f"Question;Category\n{CAR};cars\n{MANY};\n")
    assert [(q.question, q.category) for q in gather_questions((), path)] == [(CAR, "cars"), (MANY, None)]
    assert gather_questions((), path)[1].id == gather_questions(MANY)[0].id
    path.write_text(f"question,time\n{CAR},12\n")
    with pytest.raises(DriveLeoError, match="prepare video --questions"):
        gather_questions((), path)
