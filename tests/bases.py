"""Tiny bases of every family, complete with a processor, and each with the traps of its publisher's files."""

import importlib.util
import json
import sys
from pathlib import Path

import pytest
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

from tests import places, tiny

HUB = places.SHARED / "hub"
MINIATURES = [
    "InternVL2_5-8B-MPO-hf",
    "InternVL3_5-8B-HF",
    "Qwen2.5-VL-7B-Instruct",
    "Qwen3-VL-4B-Instruct",
    "Qwen3.5-0.8B",
]
DRIVE = "Qwen-Drive-1.0-4B"
QWENS = ["qwen2_5_vl", "qwen3_vl", "qwen3_5"]
OWN = ["internvl", "smolvlm", *QWENS]
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"


def template(image, default_system="", thought=""):
    opening = f"<|im_start|>system\n{default_system}<|im_end|>\n" if default_system else ""
    return (
        f"{{% if messages[0]['role'] != 'system' %}}{{{{ '{opening}' }}}}{{% endif %}}"
        "{% for m in messages %}<|im_start|>{{ m['role'] }}\n"
        "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
        f"{{{{ part['text'] if part['type'] == 'text' else '{image}' }}}}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{thought}{{% endif %}}"
    )


def rewrite(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def make_internvl(folder):
    """As InternVL2.5: a start token, spaces as `▁`, and an output layer of which its config says nothing."""
    folder = Path(folder)
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained.train_from_iterator(tiny.CORPUS, trainers.BpeTrainer(special_tokens=special, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    marks = {
        "start_image": "<img>",
        "end_image": "</img>",
        "context_image": "<IMG_CONTEXT>",
        "video": "<video>",
    }
    tokenizer = hf.LlamaTokenizer(
        vocab=model["vocab"],
        merges=list(map(tuple, model["merges"])),
        add_bos_token=True,
        legacy=False,
        chat_template=template("<IMG_CONTEXT>\n"),
        extra_special_tokens={f"{name}_token": mark for name, mark in marks.items()},
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens([AddedToken("……", normalized=False)])
    config = hf.InternVLConfig(
        vision_config=tiny.VIT | {"image_size": 32, "patch_size": 8},
        text_config=tiny.language_shape("llama", tokenizer)
        | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
        tie_word_embeddings=False,
    )
    tiny.save_random(hf.InternVLForConditionalGeneration(config), folder, tokenizer)
    rewrite(folder / "config.json", lambda values: values.pop("tie_word_embeddings"))
    colours = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    hf.GotOcr2ImageProcessorPil(size={"height": 32, "width": 32}, **colours).save_pretrained(folder)
    (folder / "processor_config.json").write_text('{"image_seq_length": 4}')
    return str(folder)


def make_smolvlm(folder):
    tokenizer = tiny.make_tokenizer()
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer.add_tokens(["<fake_token_around_image>", "<global-img>", *cells], special_tokens=True)
    tokenizer.chat_template = template("<image>")
    config = hf.SmolVLMConfig(
        vision_config=tiny.VIT | {"image_size": 32, "patch_size": 8},
        text_config=tiny.language_shape("llama", tokenizer),
        image_token_id=tiny.SPECIAL.index("<image>"),
        pad_token_id=0,
        scale_factor=2,
        tie_word_embeddings=False,
    )
    hf.SmolVLMImageProcessorPil(
        size={"longest_edge": 128}, max_image_size={"longest_edge": 32}
    ).save_pretrained(folder)
    Path(folder, "processor_config.json").write_text('{"image_seq_len": 4}')
    return tiny.save_random(hf.SmolVLMForConditionalGeneration(config), folder, tokenizer)


def make_qwen(folder, kind, thought=EMPTY_THOUGHT):
    """A token covers 8 px, so a tile is worth 128 × 128."""
    tokenizer = tiny.make_tokenizer()
    marks = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer.add_tokens([*marks, "<|box_start|>", "<|box_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template(
        "<|vision_start|><|image_pad|><|vision_end|>",
        default_system="Help." * (kind == "qwen2_5_vl"),
        thought=thought * (kind == "qwen3_5"),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = tiny.language_shape(f"{kind}_text", tokenizer) | {"bos_token_id": None, "eos_token_id": 0}
    vision = {"hidden_size": 16, "intermediate_size": 32, "depth": 2, "num_heads": 2, "patch_size": 4}
    vision |= {
        "qwen2_5_vl": {"window_size": 16, "fullatt_block_indexes": [1]},
        "qwen3_vl": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        "qwen3_5": {"num_position_embeddings": 16},
    }[kind]
    if kind == "qwen3_5":
        rope |= {"partial_rotary_factor": 0.5}
        text |= {"head_dim": 16, "num_hidden_layers": 3, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        text |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = hf.AutoConfig.for_model(
        kind,
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"out_hidden_size": 32},
        tie_word_embeddings=kind == "qwen3_vl",
        **dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True)),
    )
    model = hf.AutoModelForImageTextToText.from_config(config)
    model.generation_config = hf.GenerationConfig(do_sample=True, temperature=5.0, repetition_penalty=3.0)
    tiny.save_random(model, folder, tokenizer)
    weights = load_file(path := Path(folder, "model.safetensors"))
    # A long memory, so that the frames reach the answer, and so that a leak would too.
    save_file({name: value - 5 * name.endswith("A_log") for name, value in weights.items()}, path)
    size = {"shortest_edge": 256, "longest_edge": 2**20}
    hf.Qwen2VLImageProcessorPil(patch_size=4, size=size, image_mean=[0.4, 0.5, 0.6]).save_pretrained(folder)
    return str(folder)


def make_miniature(folder, name):
    if not HUB.is_dir():
        pytest.skip("the publishers' own config and tokenizer files are not beside this checkout")
    specification = importlib.util.spec_from_file_location("miniature", HUB / "miniature.py")
    miniature = importlib.util.module_from_spec(specification)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        specification.loader.exec_module(miniature)
        # Its copies would keep the read-only modes of their sources.
        patch.setattr(miniature.shutil, "copystat", lambda *_, **__: None)
        return str(miniature.make(name, Path(folder)))


def make_base(folder, name):
    if name in (*MINIATURES, DRIVE):
        return make_miniature(folder, name)
    return (
        make_qwen(folder, name)
        if name in QWENS
        else {"internvl": make_internvl, "smolvlm": make_smolvlm}[name](folder)
    )
