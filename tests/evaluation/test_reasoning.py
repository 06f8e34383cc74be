"""Reasoning is told from the answer, whole or streamed, and the final answer from what surrounds it."""

import pytest

from drive_leo.reasoning import final_answer, split_reasoning


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Yes, it is.", "Yes, it is."),
        ("<", "<"),
        ("<c1,CAM_FRONT,1.0,2.0> stops.", "<c1,CAM_FRONT,1.0,2.0> stops."),
        ("<think>No van.</think>\nYes", "Yes"),
        ("The lamp is dark.\n</think>\n\nAmber", "Amber"),
        ("<THINKING>1</THINKING>2<think>3</think>4", "4"),
        ("<think>Say <answer>A</answer>? Final answer: C</think>B", "B"),
        ("<answer>B</answer><reasoning>A is parked.</reasoning>", "B"),
        ("<think>Hm.</think>", ""),
        ("<think>No drops, so \\boxed{No}, though", None),
        ("<think>a</think>Yes<think>but", None),
        ("Yes, one might think. <answer> No </answer> Done.", "No"),
        ("<answer>A</answer> or rather <answer>B", "B"),
        ("B</answer>", "B"),
        ("So <|begin_of_box|>B<|end_of_box|>.", "B"),
        ("2 near, 1 far: $\\boxed{3}$.", "3"),
        ("<answer>\\boxed{12.5\\,\\text{m}}</answer>", "12.5 m"),
        ('\\boxed{{"x": 1}} it is', '{"x": 1}'),
        ("A needs a bay.\nFinal answer: C", "C"),
        ("A? **Final Answer:** C\n\n**Explanation:** not A", "C"),
        ("A?\n### Final answer\n(1, 2),\n(3, 4)", "(1, 2),\n(3, 4)"),
        ("So the final answer is 3.", "3."),
        ("The answer is Motorway.", "Motorway."),
        ("Reasoning: A is shut.\nAnswer(s): B, C.", "B, C."),
        ("No. The answer is based on the lights.", "No. The answer is based on the lights."),
        ("Yes\nQuestion: Is it wet?\nAnswer: No", "Yes\nQuestion: Is it wet?\nAnswer: No"),
        ("◁think▷No?◁/think▷Yes", "Yes"),
        ("[THINK]No?[/THINK]Yes", "Yes"),
        ("[THINK]No?", None),
        ("<|begin_of_thought|>No?<|end_of_thought|><|begin_of_solution|>Yes<|end_of_solution|>", "Yes"),
        ("<SUMMARY>A</SUMMARY><REASONING>C</REASONING><CONCLUSION>B</CONCLUSION>", "B"),
        ('```json\n{"reasoning": "A is shut", "answer": "B"}\n```', "B"),
        ('{"answer": "Go", "path": [1, 2]}', '{"answer": "Go", "path": [1, 2]}'),
        ("Reasoning: no cars. Answer: Yes", "Yes"),
        ("A不对。最终答案：B", "B"),
        ("\\boxed{10\\%}", "10%"),
        ("B is my final answer:", "B is my final answer:"),
    ],
)
def test_the_final_answer(text, expected):
    assert final_answer(text) == expected
    assert expected is None or final_answer(expected) == expected


@pytest.mark.parametrize("opened", [False, True])
def test_a_stream_shows_no_part_of_a_tag_and_takes_nothing_back(opened):
    text = "<think>" * (not opened) + "\n1 < 2, so go.\n</think>\n\nGo <now>."
    steps = [split_reasoning(text[:end], opened) for end in range(1, len(text) + 1)]
    assert steps[-1] == ("1 < 2, so go.", "Go <now>.", True)
    assert all(steps[-1].reasoning.startswith(step.reasoning) for step in steps)
    assert all(steps[-1].answer.startswith(step.answer) for step in steps)
    assert [step.ended for step in steps].index(True) == text.index("\n\nGo") - 1
