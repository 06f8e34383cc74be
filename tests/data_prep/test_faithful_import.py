"""What other trainers' samples say of cameras, time, reasoning and boxes arrives whole."""

import base64

import pytest

from drive_leo.data_prep.llava import prepare_llava
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import read_scenes
from tests.data_prep.makers import numbers, write_image, write_json

FOUR = [f"{number}.png" for number in range(4)]
NUSCENES = [f"CAM_{c}/log__CAM_{c}__153729101{t}00000.jpg" for t in ("05", "10") for c in ("FRONT", "BACK")]
TWO_CAMERAS = [(0, 0, "front"), (1, 0, "back")]
TWO_MOMENTS = [(0, 0, "front"), (1, 1, "front")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each picture is 160 by 64."""
    folder = tmp_path_factory.mktemp("samples")
    for names in (FOUR, NUSCENES, ["a_front.png", "a_back.png"]):
        for number, name in enumerate(names):
            write_image(folder / name, number)
    return folder


@pytest.fixture
def imported(folder, tmp_path):
    def scenes(*samples, **options):
        return read_scenes(
            prepare_llava(write_json(folder / "t.json", samples), tmp_path, **options)["scenes"]
        )

    return scenes


def chat(*turns, **keys):
    """A turn is its text, or else its other keys too."""
    roles = ("user", "assistant") * len(turns)
    said = (turn if isinstance(turn, dict) else {"content": turn} for turn in turns)
    return {
        "images": FOUR[:1],
        "messages": [{"role": r} | s for r, s in zip(roles, said, strict=False)],
    } | keys


def frames(scene):
    return [(number, f.time, f.camera) for number, f in zip(numbers(scene), scene.frames, strict=True)]


@pytest.mark.parametrize(
    ("lead", "expected"),
    [
        ("<FRONT VIEW>: <image>\n<BACK VIEW>:\n<image>\n", TWO_CAMERAS),
        ("Front camera: <image>, back camera: <image> ", TWO_CAMERAS),
        ("Image 1 (front): <image>\nImage 2 (back): <image>\n", TWO_CAMERAS),
        ("<image> (front view)\n<image> (back view)\n", TWO_CAMERAS),
        ("CAM_FRONT_LEFT:<image>CAM_BACK:<image>", [(0, 0, "CAM_FRONT_LEFT"), (1, 0, "CAM_BACK")]),
        ("<image>\nBird's-eye view: <image>\n", [(0, 0, "main"), (1, 0, "birds_eye")]),
        ("Frame-1: <image>\nFrame-2: <image>\n", TWO_MOMENTS),
        ("t-1.5s: <image> t=0s: <image>\n", [(0, 0, "front"), (1, 1.5, "front")]),
        ("Now: <image>\n0.5 s ago: <image>\n", [(1, 0, "front"), (0, 0.5, "front")]),
        ("Frame 1 at 2.0s: <image>\nFrame 2 at 2.25s: <image>\n", [(0, 0, "front"), (1, 0.25, "front")]),
        (
            "<FRONT VIEW>frame: 0<image>frame: 1<image><BACK VIEW>frame: 0<image>frame: 1<image>",
            [(0, 0, "front"), (2, 0, "back"), (1, 1, "front"), (3, 1, "back")],
        ),
        (
            "Front: <image><image><image>\nLeft: <image>\n",
            [(0, 0, "front"), (1, 1, "front"), (2, 2, "front"), (3, 2, "left")],
        ),
    ],
)
def test_labels_become_cameras_and_times(imported, lead, expected):
    (scene,) = imported(chat(f"{lead}Is it clear?", "No.", images=FOUR[: len(expected)]))
    assert (frames(scene), scene.questions[0].question) == (expected, "Is it clear?")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("This is from the front camera <image> and this from the back camera <image>. Clear?", TWO_CAMERAS),
        ("<image> is the front view, and <image> is the back view. Clear?", TWO_CAMERAS),
        ("<image><image>The cameras are front and back. Clear?", TWO_CAMERAS),
        ("<image><image>You see two camera views. Clear?", [(0, 0, "camera1"), (1, 0, "camera2")]),
        ("<image><image>Is the van in front or on the left, in this view?", TWO_MOMENTS),
        ("Does it turn left <image> or right <image>?", TWO_MOMENTS),
        ("Rear view: <image>Clear?", [(0, 0, "rear")]),
    ],
)
def test_sentences_name_cameras_and_stay_in_the_question(imported, text, expected):
    (scene,) = imported(chat(text, "No.", images=FOUR[: len(expected)]))
    assert frames(scene) == expected
    assert scene.questions[0].question.split() == text.replace("<image>", "").split()


@pytest.mark.parametrize(
    ("keys", "options", "expected"),
    [
        ({"images": {"front": "0.png", "back": "1.png"}}, {}, TWO_CAMERAS),
        ({"images": None, "front": "0.png", "back": "1.png"}, {}, TWO_CAMERAS),
        ({"images": FOUR[:2], "cameras": ["front", "back"]}, {}, TWO_CAMERAS),
        (
            {"images": [{"path": "0.png", "camera": "front"}, {"path": "1.png", "camera": "back"}]},
            {},
            TWO_CAMERAS,
        ),
        ({"images": ["a_front.png", "a_back.png"]}, {}, TWO_CAMERAS),
        ({"images": FOUR[:2]}, {"cameras": "front,back"}, TWO_CAMERAS),
        ({"images": FOUR[:2], "timestamps": [7, 7.5]}, {}, [(0, 0, "front"), (1, 0.5, "front")]),
        ({"images": None, "video": FOUR[:2], "fps": 4}, {}, [(0, 0, "front"), (1, 0.25, "front")]),
        (
            {"images": NUSCENES},
            {},
            [(0, 0, "CAM_FRONT"), (1, 0, "CAM_BACK"), (2, 0.5, "CAM_FRONT"), (3, 0.5, "CAM_BACK")],
        ),
    ],
)
def test_keys_and_names_give_cameras_and_times(imported, capsys, keys, options, expected):
    (scene,) = imported(chat("Clear?", "No.", **keys), **options)
    assert (frames(scene), capsys.readouterr().err) == (expected, "")


def test_another_picture_is_not_dropped_and_other_keys_are_named_once(imported, capsys):
    sample = chat(
        "<image>Lanes?", {"content": "3", "score": 4}, birds_eye="1.png", file="a/0.png", city="Oslo"
    )
    with pytest.raises(DriveLeoError, match="its key 'birds_eye' names another picture"):
        imported(sample)
    assert frames(*imported(sample, sample, ignore_keys=["birds_eye"])) == [(0, 0, "front")]
    assert capsys.readouterr().err.partition(": ")[2] == "ignoring 'file', 'city', 'score'.\n"


def test_a_turn_never_sees_a_later_turns_picture(imported):
    early, late = imported(chat("<image>Red?", "Yes.", "<image>And now?", "No.", images=FOUR[:2]))
    assert (numbers(early), [(q.question, q.learn) for q in early.questions]) == ([0], [("Red?", True)])
    assert (numbers(late), [q.learn for q in late.questions]) == ([0, 1], [False, True])


@pytest.mark.parametrize("mark", [{"loss": False}, {"loss_scale": 0.0}, {"weight": 0}, {"train": "false"}])
def test_a_turn_that_must_not_be_learnt(imported, mark):
    wrong = chat("Wet?", "Yes.", label=False)
    (scene,) = imported(
        chat("Green?", {"content": "Yes."} | mark, "Sure?", {"content": "No.", "loss": True}), wrong
    )
    assert [(q.answers[0], q.learn) for q in scene.questions] == [
        ("Yes.", False),
        ("No.", True),
        ("Yes.", False),
    ]


@pytest.mark.parametrize(
    "sample",
    [
        chat("Stop?", {"content": "Yes.", "reasoning_content": "It is red."}),
        chat("Stop?", "<think>\nIt is red.\n</think>\n\nYes."),
        chat("Stop?", "<think>It is red.</think> <answer> Yes. </answer>"),
        chat(
            "Stop?",
            {"content": [{"type": "thinking", "thinking": "It is red."}, {"type": "text", "text": "Yes."}]},
        ),
        chat("Stop?", solution="<answer>Yes.</answer>", reasoning="It is red."),
        chat("Stop?", chosen={"from": "gpt", "value": "It is red.</think>Yes."}),
        {"image": "0.png", "problem": "Stop?", "solution": "<think>It is red.</think><answer>Yes.</answer>"},
    ],
)
def test_reasoning_is_apart_from_the_answer(imported, sample):
    (question,) = imported(sample)[0].questions
    assert (question.question, question.reasoning, question.answers) == ("Stop?", "It is red.", ("Yes.",))


@pytest.mark.parametrize(
    "sample",
    [
        {
            "messages": [
                {"role": "system", "content": "Keep left."},
                *chat("A?", "B.", "C?\nD?", "2")["messages"],
            ]
        },
        chat("A?", "B.", "C?\nD?", system="Keep left.", solution=2),
        {
            "system": "Keep left.",
            "conversation": [{"human": "A?", "assistant": "B."}, {"assistant": "2", "human": "C?\nD?"}],
        },
        {"system_prompt": "Keep left.", "query": "C?\nD?", "response": "2", "history": "[['A?', 'B.']]"},
        {
            "system": "Keep left.",
            "instruction": "C?",
            "input": "D?",
            "output": "2",
            "history": [["A?", "B."]],
        },
        {
            "system": "Keep left.",
            "prompt": chat("A?", "B.", "C?\nD?")["messages"],
            "completion": [{"role": "assistant", "content": "2"}],
        },
    ],
)
def test_every_layout_gives_one_conversation(imported, sample):
    scene, other = imported(sample | {"images": "0.png", "state": {"speed_mps": 8.1}}, chat("E?"))
    assert (scene.system, scene.state, other.system, other.state) == (
        "Keep left.",
        {"speed_mps": 8.1},
        None,
        None,
    )
    assert [(q.question, q.answers, bool(q.parent)) for q in scene.questions] == [
        ("A?", ("B.",), False),
        ("C?\nD?", ("2",), True),
    ]


@pytest.mark.parametrize(
    ("name", "answer", "objects", "unit"),
    [
        ("<ref-object>", "<bbox>", {"ref": ["the van"], "bbox": [[16, 16, 80, 48]]}, None),
        (
            "<ref-object>",
            "<bbox>",
            {"ref": ["the van"], "bbox": [[0.5, 0.25, 0.1, 0.75]], "bbox_type": "norm1"},
            None,
        ),
        (
            "<ref-object>",
            "<bbox>",
            '[{"caption": "the van", "bbox": [100, 250, 500, 750], "bbox_type": "norm_1000"}]',
            None,
        ),
        ("<ref>the van</ref>", "<box>(100,250),(500,750)</box>", None, None),
        ("<ref>the van</ref>", "<box>[[100, 250, 500, 750]]</box>", None, None),
        (
            "<|object_ref_start|>the van<|object_ref_end|>",
            "<|box_start|>(16,16),(80,48)<|box_end|>",
            None,
            "pixels",
        ),
        ("the van", "<box>[16, 16, 80, 48]</box>", None, None),
    ],
)
def test_boxes_are_in_the_frames_pixels(imported, name, answer, objects, unit):
    (question,) = imported(chat(f"<image>Where is {name}?", answer, objects=objects), boxes=unit)[0].questions
    assert (question.question, question.answers) == ("Where is the van?", ("<box>[16, 16, 80, 48]</box>",))


def test_a_box_follows_its_picture_and_an_unknown_unit_is_refused(imported):
    objects = {"bbox": [[1, 2, 3, 4]] * 2, "image_id": [0, 1]}
    (scene,) = imported(
        chat("Now: <image> 1 s ago: <image>Van?", "<bbox> <bbox>", images=FOUR[:2], objects=objects)
    )
    assert scene.questions[0].answers == ("<box>[1, 2, 3, 4]</box> <box frame=0>[1, 2, 3, 4]</box>",)
    sample = chat("Van?", '{"bbox_2d": [100, 250, 500, 750]}')
    with pytest.raises(DriveLeoError, match="give --boxes pixels or --boxes thousandths"):
        imported(sample)
    assert "<box>[16, 16, 80, 48]</box>" in imported(sample, boxes="thousandths")[0].questions[0].answers[0]


def test_pictures_in_bare_base64_and_in_anthropics_blocks(imported, folder):
    two, three = (base64.b64encode((folder / name).read_bytes()).decode() for name in FOUR[2:])
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": three}}
    scenes = imported(chat("A?", images=[two]), chat({"content": [block, "A?"]}, images=None))
    assert list(map(numbers, scenes)) == [[2], [3]]
