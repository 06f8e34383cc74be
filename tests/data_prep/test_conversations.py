"""DriveLM and LLaVA."""

import base64
import json

import pytest

from drive_leo.data_prep.drivelm import prepare_drivelm
from drive_leo.data_prep.llava import prepare_llava
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import KeyObject, Question, read_scenes
from tests.data_prep.makers import SHARED, needs_shared, numbers, run, write_image, write_json, write_video


def talk(*texts, **fields):
    turns = [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)]
    return {**fields, "conversations": turns}


@pytest.mark.parametrize("lines", [False, True])
def test_llava_samples_that_share_images_are_one_scene(tmp_path, lines):
    write_image(tmp_path / "set/a.jpg", 1), write_image(tmp_path / "set/images/b.jpg", 2)
    write_video(tmp_path / "set/v.mp4", 81)
    samples = [
        talk("<image>\nDay?", "Yes.", "Sure?", "Quite.", id="007", image="a.jpg"),
        talk("Frame1: <image>\nFrame2: <image>\nMoving?", "No.", id="007", image=["b.jpg", "a.jpg"]),
        talk("Rain?\n<image>", id="007", image="a.jpg"),
        {"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello?"}]},
        talk("<video>\nWhere?", "Here.", id=5, video="v.mp4"),
    ]
    path = tmp_path / "set/talk.json"
    path.write_text("\n".join(map(json.dumps, samples)) if lines else json.dumps(samples))
    result = run("prepare", "llava", path, "--out", tmp_path / "out")
    assert "Nothing tells when the pictures of 1 scene were taken" in result.stderr
    scenes = read_scenes(tmp_path / "out/scenes.jsonl")
    assert [numbers(scene) for scene in scenes] == [[1], [2, 1], [], [0, 20, 40, 60, 80]]
    assert [(q.question, q.answers, q.parent) for q in scenes[0].questions] == [
        ("Day?", ("Yes.",), None),
        ("Sure?", ("Quite.",), "007"),
        ("Rain?", (), None),
    ]
    assert [scene.questions[0].question for scene in scenes[1:]] == ["Moving?", "Hello?", "Where?"]
    assert [scene.system for scene in scenes] == [None, None, "Be brief.", None]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        (talk("A?", "B.", image="gone.jpg"), "'gone.jpg' is missing: it is not in"),
        (talk("A?", "B.", image="../private.jpg"), "leads outside"),
        (talk(" ", "B."), "the question is empty"),
        (
            talk("<image>A?", "B.", image_path="a.jpg"),
            "no image or video is named; rename its key 'image_path'",
        ),
        (talk("<video>A?", "B.", videos=[]), "the text has <video>, but no video is named"),
        (talk([{"type": "image"}, "A?"], "B."), "the text has <image>"),
        (talk("A?", "B.", img="a.jpg"), "no image or video is named"),
        (talk("A?", "B.", media=["a.MP4"]), "rename its key 'media'"),
        (talk("<|image_1|>A?", "B."), "the text has <image>"),
        (talk("<|vision_start|><|video_pad|><|vision_end|>A?", "B."), "the text has <video>"),
        (talk("<image><image>A?", "B.", image="a.jpg"), "a turn has 2 image tags, but the sample names 1"),
        (talk("A?", "B.", video="a.mp4", start=3, end=1), "its video ends at 1 s, before it starts"),
        (talk("A?", "B.", image="a.jpg", video="a.mp4"), "a video beside other files"),
        (talk("A?", "B.", videos=[["a.jpg"], ["b.jpg"]]), "a video beside other files"),
        (talk([{"type": "audio", "audio": "a.wav"}], "B."), "the type 'audio'"),
        (talk("A?", "B.", image="https:///a.jpg"), "none is fetched"),
        (talk("A?", "<think>So"), "reasoning never ends"),
        (talk("A?", "<bbox>"), "a <bbox> that its objects do not fill"),
        (talk("A?", "<bbox>", objects={"bbox": [[1, 2, 3, 4]]}), "it has a box, but no picture"),
        (talk("A?", "<bbox>", objects=[1]), "not in ms-swift's layout"),
        (talk("A?", "B.", audios=["a.wav"]), "it has sound"),
        (talk("A?", [{"type": "image", "image": "a.jpg"}]), "answers are text"),
        ({"messages": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "calls a tool"),
        ({"messages": [{"role": "user", "text": "A?"}]}, "a turn has the keys role, text"),
        (talk(), "the conversation is empty"),
        ({"conversations": [{"from": "gpt", "value": "B."}]}, "turn 1 is from 'gpt'"),
        ({"id": 1}, "it has no conversations, messages or query"),
        ("text", "expected an object"),
    ],
)
def test_a_bad_llava_sample_stops_or_is_listed(tmp_path, sample, message):
    write_image(tmp_path / "private.jpg")
    path = write_json(tmp_path / "set/talk.json", [talk("A?", "B."), sample])
    with pytest.raises(DriveLeoError, match=f"item 2: {message}|item 2: .* {message}"):
        prepare_llava(path, tmp_path / "out")
    prepared = prepare_llava(path, tmp_path / "out", skip_bad=True)
    assert (prepared.files["scenes"].scenes, len(prepared.skipped)) == (1, 1)


def test_other_trainers_ways_to_name_pictures_and_videos(tmp_path):
    paths = [write_image(tmp_path / f"pictures/clip/{n}.png", n) for n in (1, 2, 10)]
    write_video(tmp_path / "pictures/v.mp4", 81)
    asks = {"type": "text", "text": "Open?"}
    inline = f"data:image/png;base64,{base64.b64encode(paths[2].read_bytes()).decode()}"
    samples = [
        talk("<video>Open?", "No.", videos=["v.mp4"]),
        talk("<video>Open?", "No.", videos=[["clip/2.png", "clip/1.png"]]),
        talk("<video>Open?", "No.", video="clip"),
        talk([{"type": "image", "image": "clip/1.png"}, asks], [{"type": "text", "text": "No."}]),
        talk([asks, {"type": "image_url", "image_url": {"url": inline}}], "No."),
        talk([{"type": "image"}, asks], "No.", images=[{"bytes": None, "path": "clip/2.png"}]),
        talk([{"type": "video", "video": [f"file://{path}" for path in paths[:2]]}, asks], "No."),
    ]
    source = write_json(tmp_path / "labels/talk.json", {"version": 3, "data": samples})
    scenes = read_scenes(prepare_llava(source, tmp_path / "out", root=tmp_path / "pictures")["scenes"])
    assert list(map(numbers, scenes)) == [[0, 20, 40, 60, 80], [2, 1], [1, 2, 10], [1], [10], [2], [1, 2]]
    assert {(q.question, q.answers) for scene in scenes for q in scene.questions} == {("Open?", ("No.",))}


def test_other_models_tags_and_a_stretch_of_a_video(tmp_path):
    for number in (1, 2, 3):
        write_image(tmp_path / f"{number}.png", number)
    write_video(tmp_path / "v.mp4", 81)
    part = {"type": "video", "video": "v.mp4", "video_start": 4, "video_end": 99}
    samples = [
        talk("Picture 1: <img>1.png</img>\nOpen?", "No."),
        talk("<image_00>\n<image_01>\nOpen?", "No.", image={"<image_00>": "2.png", "<image_01>": "1.png"}),
        talk("<|vision_start|><|image_pad|><|vision_end|>Open?", "No.", image="3.png"),
        talk("<video>Open?", "No.", video="v.mp4", start=1, end="0:03"),
        talk([part, "Open?"], "No."),
    ]
    scenes = read_scenes(prepare_llava(write_json(tmp_path / "t.json", samples), tmp_path / "out")["scenes"])
    assert list(map(numbers, scenes)) == [[1], [2, 1], [3], [10, 15, 20, 25, 30], [40, 50, 60, 70, 80]]
    assert {q.question for scene in scenes for q in scene.questions} == {"Open?"}


def test_the_source_is_never_overwritten(tmp_path):
    path = write_json(tmp_path / "scenes.jsonl", talk("A?", "B."))
    with pytest.raises(DriveLeoError, match="both read and written"):
        prepare_llava(path, tmp_path)
    assert json.loads(path.read_text()) == talk("A?", "B.")


def test_drivelm_ids_order_and_root(tmp_path):
    def key_frame(stamp, image=None):
        name = write_image(tmp_path / f"set/nuscenes/log__CAM_BACK__{stamp}.jpg").name
        pairs = {"behavior": [{"Q": "Go?", "A": ""}], "perception": [{"Q": ""}, {"Q": "Go?", "A": 1}]}
        return {"QA": pairs, "image_paths": {"CAM_BACK": image or f"../nuscenes/{name}"}}

    write_image(tmp_path / "private.jpg")
    frames = {"late": key_frame(10), "early": key_frame(9), "stray": key_frame(8, "../../private.jpg")}
    path = write_json(tmp_path / "set/qa/train.json", {"s": {"key_frames": frames}})
    with pytest.raises(DriveLeoError, match="key frame late, question 0: the question is empty"):
        prepare_drivelm(path, tmp_path / "out")
    prepared = prepare_drivelm(path, tmp_path / "out", skip_bad=True)
    early, late = read_scenes(prepared["scenes"])
    assert (early.id, late.id, late.drive, late.frames[0].camera) == ("s_early", "s_late", "s", "CAM_BACK")
    assert late.questions == (
        Question("s_late_1", "Go?", ("1",), "perception"),
        Question("s_late_2", "Go?", (), "behavior"),
    )
    assert "leads outside" in prepared.skipped[-1]


@pytest.mark.parametrize("table", ["val.json", "QA/val.json"])
@pytest.mark.parametrize("images", ["val_data", "nuscenes/samples"])
def test_drivelm_without_answers_and_with_tags_and_boxes(tmp_path, table, images):
    tag = "<c1,CAM_BACK,8.0,9.0>"
    frame = {
        "QA": {
            "planning": [{"Q": "Go?", "tag": [1, 3]}],
            "perception": [{"Q": "What?", "A": "", "tag": None}],
        },
        "image_paths": {"CAM_BACK": "../nuscenes/samples/CAM_BACK/a.jpg"},
        "key_object_infos": {tag: {"2d_bbox": [1, 2, 3, 4.5], "Visual_description": "Van.", "Status": None}},
    }
    source = write_json(tmp_path / "set" / table, {"s": {"key_frames": {"k": frame}}})
    with pytest.raises(DriveLeoError, match=r"a\.jpg' is missing: it is not in .*nuscenes/samples/CAM_BACK"):
        prepare_drivelm(source, tmp_path / "out")
    write_image(tmp_path / "set" / images / "CAM_BACK/a.jpg", 7)
    (scene,) = read_scenes(prepare_drivelm(source, tmp_path / "out")["scenes"])
    assert [(q.id, q.answers, q.tags) for q in scene.questions] == [("s_k_0", (), ()), ("s_k_1", (), (1, 3))]
    assert (numbers(scene), scene.objects) == ([7], (KeyObject(tag, "CAM_BACK", (1, 2, 3, 4.5), "Van."),))


def test_drivelms_cameras_keep_their_order_when_its_keys_are_sorted(tmp_path):
    cameras = ["CAM_FRONT", "CAM_FRONT_LEFT", "CAM_BACK"]
    paths = {one: write_image(tmp_path / f"{one}.jpg", cameras.index(one)).name for one in sorted(cameras)}
    source = write_json(tmp_path / "t.json", {"s": {"key_frames": {"k": {"QA": {}, "image_paths": paths}}}})
    (scene,) = read_scenes(prepare_drivelm(source, tmp_path / "out")["scenes"])
    assert ([frame.camera for frame in scene.frames], numbers(scene)) == (cameras, [0, 1, 2])


@needs_shared
def test_real_drivelm(tmp_path):
    def prepared(source, name):
        run("prepare", source, SHARED / "drivelm" / name, "--out", tmp_path, "--overwrite")
        scenes = read_scenes(tmp_path / "scenes.jsonl")
        assert [len({(frame.camera, frame.time) for frame in scene.frames}) for scene in scenes] == [6] * 9
        return {
            q.id: (scene.id, scene.frames, q.question, q.answers) for scene in scenes for q in scene.questions
        }

    assert len(prepared("drivelm", "QA_dataset_nus/train_sample.json")) == 790
    challenge = prepared("drivelm", "challenge/test_llama.json")
    assert list(challenge) == [
        row["id"] for row in json.loads((SHARED / "drivelm/challenge/output.json").read_text())
    ]
    assert prepared("drivelm", "challenge/test_eval.json") == challenge
    drives = json.loads((SHARED / "drivelm/challenge/test_eval.json").read_text())
    for scene in read_scenes(tmp_path / "scenes.jsonl"):
        stages = drives[scene.drive]["key_frames"][scene.id.partition("_")[2]]["QA"].values()
        assert [list(q.tags) for q in scene.questions] == [pair["tag"] for stage in stages for pair in stage]
    assert prepared("llava", "challenge/test_llama.json") == challenge
