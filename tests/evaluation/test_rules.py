"""The rules that give verdicts and kinds without a model."""

import pytest

from drive_leo.evaluation.kinds import kind_of
from drive_leo.evaluation.rules import chooses_right, matches


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        (" The Car. ", "car", True),
        ("Two", "2", True),
        ("not\u00a0standing", "Not standing", True),
        ("traffic-cone", "traffic cone", True),
        ("don't", "don’t", True),
        ("Yes, there is.", "Yes.", False),
        ("1.5", "15", False),
        ("-3", "3", False),
        ("A", "The", False),
        ("", "A", False),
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
    ],
)
def test_choice(question, references, right, wrong):
    assert chooses_right(question, references, right)
    assert not chooses_right(question, references, wrong)
    assert not chooses_right(question, references, "")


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
    ],
)
def test_kinds(question, kind):
    assert kind_of(question) == kind
