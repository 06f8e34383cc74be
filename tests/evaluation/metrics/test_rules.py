"""The rules that give verdicts and kinds without a model."""

import pytest

from drive_leo.evaluation.answers.kinds import kind_of
from drive_leo.evaluation.metrics.rules import choices, chooses_right, matches


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        (" The Car. ", "car", True),
        ("Two", "2", True),
        ("2.0", "2", True),
        ("2.05", "2", False),
        ("not\u00a0standing", "Not standing", True),
        ("traffic-cone", "traffic cone", True),
        ("don't", "don’t", True),
        ("Yes, there is.", "Yes.", False),
        ("1.5", "15", False),
        ("-3", "3", False),
        ("A", "The", False),
        ("", "A", False),
        ("A, B", "B", False),
        ("None", "NA", False),
    ],
)
def test_match(answer, reference, expected):
    assert matches(answer, ["something else", reference]) is expected


@pytest.mark.parametrize(
    ("question", "references", "right", "wrong"),
    [
        (
            "Is there a fence or a wall?",
            ("No, there is none.", "No."),
            "There is no fence.",
            "Yes, no doubt.",
        ),
        ("Which side, left or right?", ("On the left.",), "I see them to the left.", "Right, not left."),
        ("Is it on the left or on the right?", ("Right.",), "It is on the right.", "It is ahead."),
        ("How many cars are there?", ("2", "There are two."), "I see two cars.", "There are 12."),
        ("How many bikes?", ("None.", "0"), "There are no bikes.", "One."),
        ("What is ahead?", ("A bus.", "No idea"), "bus", "A bus is ahead."),
        ("Is it safe?", ("Yes.", "No, wait."), "No, wait", "No, never."),
        ("Is a van in the way?", ("No.", "The road is clear."), "No, nothing blocks it.", "Yes, a van."),
        ("Can we go?", ("We can go.", "Yes the light is green"), "Yes, we can.", "No."),
        ("Are there any cyclists?", ("No cyclists.", "There are none."), "No, I see none.", "Yes."),
        ("Can we go?", ("No cars are coming, so go.", "We can."), "We can", "No, wait."),
        ("What is ahead?", ("A bus.", "No idea"), "bus", "No clue."),
        ("How many cars?", ("Two.", "A couple."), "I see 2.", "Three."),
        ("Is it red or green?", ("Green.", "It lets us go."), "It is green.", "Red."),
        ("Do you see any cars or vans?", ("The cars are gone.", "Nothing."), "Nothing", "Two cars."),
        ("Is it safe?", ("Yes",), "There are no cars ahead, so yes.", "Yes and no"),
        ("Is it safe to go?", ("No",), "No way through.", "There are no cars ahead, so it is safe."),
        ("Is a van in the way?", ("No",), "There is no van.", "I have no idea"),
        ("Is it wet?", ("True",), "Yes, it is.", "yes/no"),
        ("Is it wet?", ("0",), "False.", "Yes"),
        ("How many cars?", ("3",), "1. A red car\n2. Two vans\nSo 3 in total.", "3 or 4"),
        ("What number of cars are there?", ("13",), "In the 5 frames there are thirteen.", "Five"),
        ("Is it on the left or right?", ("Left",), "Not on the right; on the left", "left or right"),
        ("What now?\n1) Stop\n2) Turn left\n3) Go", ("2",), "We turn left.", "Stop"),
        ("What now? 1. Stop 2. Turn left", ("Turn left",), "2", "1"),
    ],
)
def test_choice(question, references, right, wrong):
    assert chooses_right(question, references, right)
    assert not chooses_right(question, references, wrong)
    assert not chooses_right(question, references, "")


@pytest.mark.parametrize(
    "options",
    [
        "Options: A. Reversing. B. Waiting. C. Turning left. D. A turn.",
        "Please select from the following options: A.Reversing. B.Waiting. C.Turning left. D.A turn.",
        "\n(A) Reversing\n(B) Waiting\n(C) Turning left\n(D) A turn\nAnswer with the letter.",
        "a) reversing, b) waiting, c) turning left or d) a turn",
        "A: Reversing; B: Waiting; C: Turning left; D: A turn. Reply with one letter.",
        "[A] Reversing [B] Waiting [C] Turning left [D] A turn",
        "A - Reversing\nB - Waiting\nC - Turning left\nD - A turn",
        "Options: ['A. Reversing', 'B. Waiting', 'C. Turning left', 'D. A turn']",
        '{"A": "Reversing", "B": "Waiting", "C": "Turning left", "D": "A turn"}',
        "\n**A.** Reversing\n**B.** Waiting\n**C**. Turning left\n**D**. A turn",
        "Option A: Reversing Option B: Waiting Option C: Turning left Option D: A turn",
        "（A）Reversing （B）Waiting （C）Turning left （D）A turn",
    ],
)
def test_lettered_options_take_the_letter_the_words_or_both(options):
    said = {
        "A": ["A", "a.", "A. Reversing.\n\nIts lamps are lit.", "The answer is A because of the lamps"],
        "B": [
            "(b)",
            "**B**",
            "B) Waiting",
            "b waiting",
            "Answer: B",
            "<answer>B</answer>",
            "I choose option B here.",
            "A tractor is waiting.",
            "It is not reversing, it is waiting.",
            "The correct option is (B).",
            "It is B.",
            "A. Reversing would need lamps. So the answer is B.",
            "B, it waits",
            "The answer is a waiting tractor",
            "<think>A. or C.\nThe answer is A. Or not.</think>B",
            "Ｂ",
            "It is not A. It is B.",
            "A is incorrect. B is correct.",
            "Option A is wrong. Option C needs a signal. So option B is correct.",
            "A. Reversing: no.\nB. Waiting: yes.\nC. Turning left: no.\nD. A turn: no.\n\nB",
            "It does not need to be reversing. It is waiting.",
            "答案是B",
            "{'answer': 'B'}",
        ],
        "C": ["The answer is C.", "turning left", 'It is "Turning left."', "C\nIt turns."],
        "D": ["A turn.", "D"],
        None: [
            "",
            "E",
            "I cannot tell.",
            "A or B",
            "A, B",
            "B/C",
            "Not B",
            "Reversing or waiting.",
            "A tractor.",
            "A. Reversing. B. Waiting. C. Turning left. D. A turn.",
        ],
    }
    question = f"What is tractor A. doing at 6 a.m.? How many turns? {options}"
    for reference in ("B", "B. Waiting.", "Waiting."):
        picks = {text: choices(question, [reference], text) for texts in said.values() for text in texts}
        assert picks == {text: ("B", letter) for letter, texts in said.items() for text in texts}


@pytest.mark.parametrize("hint", ["", "Choose all that apply."])
@pytest.mark.parametrize(
    "reference", ["A, C", "AC", "(A) and (C)", "A. A bus, C. A cyclist", "Answer(s): A, C."]
)
def test_several_right_options_must_all_be_taken_and_no_more(hint, reference):
    question = f"Which are in view? {hint} A. A bus B. A tram C. A cyclist D. A bus stop"
    right = [
        *("C and A", "CA", "a, c", "A C", "A & C", "['A', 'C']", "**A**, **C**", "A. A bus\nC. A cyclist"),
        *(
            "Options A and C are in view.",
            "A and C, not B.",
            "A, C, because B is absent.",
            "A bus and a cyclist.",
        ),
        *("B is far off, so the answers are A and C.", "I see A and C."),
    ]
    wrong = [
        "A",
        "C. A cyclist",
        "A, B, C",
        "ABCD",
        "A or C",
        "A bus stop and a cyclist",
        "A, C, D. A bus stop",
        "",
    ]
    assert [text for text in right + wrong if chooses_right(question, [reference], text)] == right


def test_one_right_option_is_not_met_by_several_and_a_letter_needs_no_options():
    question = "Which is in view? A. A bus B. A tram C. A cyclist"
    assert not chooses_right(question, ["B"], "B. A tram, C. A cyclist")
    assert chooses_right(question, ["B"], "B. A tram. A is absent.")
    assert chooses_right("", ["B"], "B. A tram") and not chooses_right("", ["B"], "C. Not a B road")


@pytest.mark.parametrize(
    "listed",
    [
        "Your choices are: No. Yes, there is a crossing. Yes, there is a junction.",
        "Options:\n- No\n- Yes, there is a crossing\n- Yes, there is a junction\nAnswer with one.",
        "Choose from: ['No', 'Yes, there is a crossing', 'Yes, there is a junction']",
        "Options: 1. No 2. Yes, there is a crossing 3. Yes, there is a junction",
        "Your potential choice is: Give way. No. Yes, there is a crossing. Yes, there is a junction.",
        "Pick one of: no | yes, there is a crossing | yes, there is a junction",
    ],
)
def test_options_without_letters_are_told_apart(listed):
    question, reference = (
        f"Is there a crossing or a junction? {listed}",
        "The answer is Yes, there is a junction.",
    )
    right = ["Yes, there is a junction.", "I think yes, there is a junction ahead", "A junction."]
    wrong = ["Yes, there is a crossing.", "Yes.", "No.", "There is no junction.", "A crossing or a junction."]
    assert [text for text in right + wrong if chooses_right(question, [reference], text)] == right


def test_a_stated_answer_outweighs_what_comes_before_it():
    assert chooses_right("Is it free?", ["No."], "Yes, it seems; but I think the answer is no.")
    assert chooses_right("How many?", ["3"], '{"reason": "2 near, 1 far", "answer": 3}')
    assert chooses_right("Is it free?", ["No."], "No. The answer is plain from the van.")


def test_options_that_share_words_are_told_apart():
    question = (
        "Predict the behavior. A. It goes straight. It is fast. B. It goes straight. It is slow. "
        "C. It goes straight. D. Not stopped."
    )
    answers = (
        "It goes straight. It is slow.",
        "I think it goes straight.",
        "It is not stopped",
        "It is slow.",
    )
    assert [choices(question, ["A"], answer)[1] for answer in answers] == ["B", "C", "D", None]
    question = "Predict. A. The car is turning. The car is fast. B. The car is turning. The car is slow."
    answers = ("The car is turning, and it is slow.", "The car is turning and very fast.")
    assert [choices(question, ["A"], answer)[1] for answer in answers] == ["B", None]


@pytest.mark.parametrize(
    ("question", "kind"),
    [
        (
            "What is the current action and its justification? Answer in the form “action, justification”.",
            "action",
        ),
        ("Are there any pedestrians? If yes, how many?", "counting"),
        ("Why did you stop?", "reason"),
        ("Which fills more of the view, trees or buildings?", "either-or"),
        ("Is the light red or green?", "either-or"),
        ("Is there a fence or a railing?", "yes or no"),
        ("What COLOR is the light?", "colour"),
        ("What should you do next?", "plan"),
        ("Where is the van?", "place"),
        ("Describe the road.", "description"),
        ("Name the street.", "other"),
        ("What is it doing? A. Waiting. B. Turning.", "lettered options"),
    ],
)
def test_kinds(question, kind):
    assert kind_of(question) == kind
