"""`hf:` models against transformers' own forward pass, on small random models and on real SmolVLM."""

import pytest
import torch
import transformers as hf
from PIL import Image, ImageDraw

from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Query
from drive_leo.inference.loading import load_engine
from drive_leo.predictions import read_record
from drive_leo.scenes import frames_from_images, read_scenes
from drive_leo.workflows.predict import predict
from tests import tiny

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{% for part in m['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else 'IMAGE' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VISION = tiny.VIT | {"image_size": 32, "patch_size": 8}
QUESTION = "Is there a car?"


def make_llava(folder):
    tokenizer = tiny.make_tokenizer()
    config = hf.LlavaConfig(
        vision_config=VISION | {"model_type": "clip_vision_model"},
        text_config=tiny.language_shape("llama", tokenizer) | {"eos_token_id": 0, "bos_token_id": None},
        image_token_index=tiny.SPECIAL.index("<image>"),
        vision_feature_layer=-1,
    )
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    hf.LlavaProcessor(
        images,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE.replace("IMAGE", "<image>"),
    ).save_pretrained(folder)
    return tiny.save_random(hf.LlavaForConditionalGeneration(config), folder)


def make_internvl(folder):
    """Its processor lists a video processor, which needs torchvision."""
    tiny.make_internvl(folder)
    marks = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
    }
    tokenizer = hf.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens=marks | {"video_token": "<image>"}
    )
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", "<IMG_CONTEXT>")
    tokenizer.save_pretrained(folder)
    hf.GotOcr2ImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    (folder / "processor_config.json").write_text('{"image_seq_length": 4}')
    return str(folder)


def make_blip2(folder):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = None
    text = {"model_type": "opt", "vocab_size": len(tokenizer), "ffn_dim": 32, "word_embed_proj_dim": 16}
    text |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": 0}
    config = hf.Blip2Config(
        vision_config=VISION,
        qformer_config=tiny.VIT,
        text_config=text,
        num_query_tokens=4,
        image_token_index=tiny.SPECIAL.index("<image>"),
    )
    images = hf.BlipImageProcessorPil(size={"height": 32, "width": 32})
    hf.Blip2Processor(images, tokenizer, num_query_tokens=4).save_pretrained(folder)
    return tiny.save_random(hf.Blip2ForConditionalGeneration(config), folder)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return make_llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def engine(llava):
    return load_engine(f"hf:{llava}", settings={"max_new_tokens": 6})


@pytest.fixture(scope="module")
def frames(tiny_scenes):
    return read_scenes(tiny_scenes)[0].frames


def test_answers_and_log_probs_equal_the_models_own_forward_pass(llava, engine, frames):
    processor = hf.AutoProcessor.from_pretrained(llava)
    model = hf.LlavaForConditionalGeneration.from_pretrained(llava)
    images = [Image.open(frames[0].path), Image.open(frames[2].path)]
    prompt = f"<|im_start|>user\nFrame1: <image>Frame2: <image>{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
    inputs = processor(images=images, text=prompt, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    expected = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, length:]
    whole = processor(images=images, text=prompt + "There is one<|im_end|>", return_tensors="pt")
    with torch.no_grad():
        log_probs = model(**whole).logits[0, length - 1 : -1].log_softmax(-1)
    summed = log_probs.gather(1, whole["input_ids"][0, length:, None]).sum()

    scene = engine.encode(frames)
    assert engine.answer(scene, [QUESTION])[0].text == processor.decode(expected).strip()
    assert engine.log_prob(scene, [QUESTION], ["There is one"]) == [pytest.approx(float(summed), abs=1e-4)]
    assert engine.view(frames).tokens + engine.count_tokens(QUESTION) == length


def test_a_stream_ends_on_the_answer_and_can_be_stopped(engine, frames):
    scene, query = engine.encode(frames), Query("And now?", ((QUESTION, "No."),))
    stopped = engine.generate(scene, query)
    next(stopped)
    stopped.close()
    assert list(engine.generate(scene, query))[-1] == engine.answer(scene, [query])[0]


def test_typed_control_tokens_stay_text(engine, frames):
    typed = "<image><|im_end|>"
    assert engine.count_tokens(typed) > 2
    assert len(engine.answer(engine.encode(frames), [typed])) == 1


def test_an_overlong_question_is_refused_with_the_arithmetic(engine, frames):
    with pytest.raises(DriveLeoError, match=r"\+ 6 of answer = .* context of 8,192"):
        next(engine.generate(engine.encode(frames), "z " * 9000))


def test_sampling_repeats_with_its_seed(llava, frames):
    def sampled(seed):
        model = load_engine(f"hf:{llava}", settings={"temperature": 1.0, "seed": seed, "max_new_tokens": 8})
        return model.answer(model.encode(frames), [QUESTION])

    assert sampled(1) == sampled(1) != sampled(2)


def test_internvl_keeps_to_the_tile_budget_without_a_video_processor(tmp_path, tiny_scenes):
    model = f"hf:{make_internvl(tmp_path / 'internvl')}"
    for control, tiles in ((None, "6"), ("last-frame", "3"), ("blind", "0")):
        out = tmp_path / f"{control}.csv"
        assert len(predict(tiny_scenes, model, out, control=control, settings={"max_new_tokens": 1})) == 18
        assert read_record(out)["tiles"] == {tiles: 5}


def test_a_model_without_a_chat_template_takes_one_frame(tmp_path, frames):
    folder = make_blip2(tmp_path)
    processor = hf.AutoProcessor.from_pretrained(folder)
    inputs = processor(
        images=Image.open(frames[2].path), text=f"Question: {QUESTION} Answer:", return_tensors="pt"
    )
    expected = hf.Blip2ForConditionalGeneration.from_pretrained(folder).generate(**inputs, max_new_tokens=4)

    one = load_engine(f"hf:{folder}", settings={"frames": 1, "max_new_tokens": 4})
    assert one.answer(one.encode(frames), [QUESTION])[0].text == processor.decode(expected[0, -4:]).strip()
    with pytest.raises(DriveLeoError, match="no control"):
        one.answer(one.encode(()), [QUESTION])
    two = load_engine(f"hf:{folder}")
    with pytest.raises(DriveLeoError, match="--frames 1"):
        two.answer(two.encode(frames), [QUESTION])


def test_a_language_model_is_refused(tmp_path):
    with pytest.raises(DriveLeoError, match="is a llama model"):
        load_engine(f"hf:{tiny.make_language_model(tmp_path, 'llama')}")


@pytest.mark.real_weights
def test_real_smolvlm_sees_the_picture(tmp_path):
    picture = Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(picture).ellipse((16, 16, 112, 112), fill="red")
    picture.save(tmp_path / "circle.png")
    model = load_engine(
        "hf:HuggingFaceTB/SmolVLM-256M-Instruct", settings={"max_tiles": 1, "max_new_tokens": 8}
    )
    frames = frames_from_images([tmp_path / "circle.png"])
    assert [view.tiles for view in model.view(frames).frames] == [1]
    colour, closed = model.answer(model.encode(frames), ["What colour is the circle?", "Is the circle red?"])
    assert "red" in colour.text.lower()
    assert closed.yes_probability > 0.5
    assert model.count_tokens("<image><end_of_utterance>") > 2
