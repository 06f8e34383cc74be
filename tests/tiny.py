"""Tiny random checkpoints of the real classes, saved to disk so that the real loaders read them."""

from pathlib import Path

import numpy as np
import torch
import transformers as hf
import yaml
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from drive_leo.scenes import Frame, Question, Scene, write_scenes

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>", "<image>"]
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 60), "blue": (30, 60, 220)}
CORPUS = [
    "system", "user", "assistant", "Frame1: ", "Yes", "No", "yes", "no", *COLOURS,
    "What colour is the light? Is there a car or a pedestrian on the road ahead? How many are there?",
    "The light is red, green or blue. There is one on the left, and we should stop.",
]  # fmt: skip
VIT = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", chat_template=TEMPLATE
    )


def language_shape(model_type, tokenizer):
    return {
        "model_type": model_type,
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 8192,
    }


def save_random(model, folder, tokenizer=None):
    """Weights large enough that every input moves the output; the defaults leave some at zero."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_scale = parameter.ndim == 1 and "bias" not in name
        parameter.data = 1 + 0.1 * noise if is_scale else noise * parameter.shape[1:].numel() ** -0.5
        if "bias" in name:
            parameter.data *= 0.1
    model.save_pretrained(folder)
    if tokenizer:
        tokenizer.save_pretrained(folder)
    return str(folder)


def make_internvl(folder, language="llama", tied=False):
    tokenizer = make_tokenizer()
    config = hf.InternVLConfig(
        vision_config=VIT | {"image_size": 32, "patch_size": 8},
        text_config=language_shape(language, tokenizer),
        image_token_id=SPECIAL.index("<IMG_CONTEXT>"),
        image_seq_length=4,
        tie_word_embeddings=tied,
    )
    return save_random(hf.InternVLForConditionalGeneration(config), folder, tokenizer)


def make_language_model(folder, model_type):
    tokenizer = make_tokenizer()
    config = hf.AutoConfig.for_model(**language_shape(model_type, tokenizer))
    return save_random(hf.AutoModelForCausalLM.from_config(config), folder, tokenizer)


def make_encoder(folder, kind):
    vit = VIT | {"image_size": 32, "patch_size": 8}
    text = VIT | {"vocab_size": 10, "bos_token_id": 0, "eos_token_id": 1}
    sam = {"hidden_size": 16, "mlp_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sam |= {
        "image_size": 64,
        "patch_size": 8,
        "window_size": 3,
        "global_attn_indexes": [1],
        "output_channels": 4,
    }
    build = {
        "sam": lambda: hf.SamVisionModel(hf.SamVisionConfig(**sam)),
        "dinov2": lambda: hf.Dinov2Model(hf.Dinov2Config(**vit)),
        "convnext": lambda: hf.ConvNextModel(
            hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 8], depths=[1, 1])
        ),
        "clip": lambda: hf.CLIPModel(hf.CLIPConfig(vision_config=vit | {"image_size": 24}, text_config=text)),
        "siglip": lambda: hf.SiglipModel(hf.SiglipConfig(vision_config=vit, text_config=text)),
    }
    return save_random(build[kind](), folder)


def write_yaml(path, **values):
    Path(path).write_text(yaml.safe_dump(values))
    return str(path)


def make_leo(folder):
    """A Leo with 32 px tiles of eight tokens. Returns the path of its YAML file."""
    folder = Path(folder)
    base, sam = make_internvl(folder / "internvl"), make_encoder(folder / "sam", "sam")
    return write_yaml(folder / "tiny.yaml", base=base, encoders=["base", sam], max_new_tokens=8)


def make_scenes(folder, question_counts=(1, 7, 3, 2, 5), size=(64, 36), seed=0):
    """Clips of one noisy colour each, whose first question only the frames can answer."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    scenes = []
    for number, count in enumerate(question_counts):
        colour = list(COLOURS)[number % 3]
        frames = []
        for second in range(3):
            pixels = np.clip(COLOURS[colour] + random.normal(0, 25, (size[1], size[0], 3)), 0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}-{second}.png")
            frames.append(Frame(str(folder / f"{number}-{second}.png"), float(second)))
        questions = [Question("q0", "What colour is the light?", (colour,))] + [
            Question(f"q{n}", f"Is there a car {n} ahead?", ("Yes, " + "there is one " * (n % 4),))
            for n in range(1, count)
        ]
        scenes.append(Scene(f"clip{number}", tuple(frames), tuple(questions)))
    write_scenes(folder / "scenes.jsonl", scenes)
    return str(folder / "scenes.jsonl")


def make_qwen(folder, kind):
    """A base's folder, of the kind qwen2_5_vl, qwen3_vl or qwen3_5."""
    from tests import bases

    return bases.make_qwen(folder, kind)
