"""Models and clips to measure on. Nothing here is downloaded."""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from drive_leo.checkpoints.assembly import new_model
from drive_leo.checkpoints.blueprint import build_config, shipped_config
from drive_leo.checkpoints.loading import LoadedModel, resolve_model
from drive_leo.checkpoints.manifest import Origin
from drive_leo.families import processor_for
from drive_leo.prompts.chat import ChatFormat
from drive_leo.scenes import Frame, Question, Scene

WIDESCREEN = (1600, 900)
"""Three tiles a frame, as LingoQA's."""
FOUR_BY_THREE = (480, 360)
"""One tile a frame, where there are two frames or more."""
QWEN_FRAME = (1024, 768)
"""Three tiles' worth of a Qwen3's tokens, at a size that no side has to resize."""
SQUARE = (448, 448)
"""One tile, even for a lone frame."""

# Each is one token, after a space, in the real tokenizers and in the one made here.
_TEXT = "the a car bus road light red green left right lane ahead is there on in we stop turn slow why how"
WORDS = _TEXT.split()
SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<img>",
    "</img>",
    "<IMG_CONTEXT>",
    "<video>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_NARROW_VIT = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
NARROW_INTERNVL: dict[str, Any] = {
    "vision_config": _NARROW_VIT | {"intermediate_size": 256, "image_size": 448, "patch_size": 14},
    "text_config": {
        "model_type": "qwen2",
        "hidden_size": 256,
        "intermediate_size": 896,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "vocab_size": 4096,
    },
    "image_token_id": SPECIAL_TOKENS.index("<IMG_CONTEXT>"),
    "tie_word_embeddings": False,
}
NARROW_SAM = _NARROW_VIT | {"mlp_dim": 256, "global_attn_indexes": [1], "output_channels": 16}


def small_tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*WORDS, " " + " ".join(WORDS), "user", "assistant", "Frame"], trainer)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHATML
    )


def _narrow_config(source: str) -> Any:
    return hf.SamVisionConfig(**NARROW_SAM) if "sam" in source else hf.InternVLConfig(**NARROW_INTERNVL)


def random_model(preset: str, device: torch.device, dtype: torch.dtype, *, narrow: bool) -> LoadedModel:
    """A large preset's tiles and tokens on random weights: at its real widths, or `narrow` ones."""
    spec = resolve_model(preset).spec
    config = build_config(spec, _narrow_config if narrow else shipped_config)
    torch.manual_seed(0)
    with device:
        model = new_model(config, dtype)
    for encoder in model.encoders:
        # SAM's own initial weights are all but zero, which would make every tile alike.
        for parameter in encoder.parameters():
            if parameter.ndim > 1:
                torch.nn.init.normal_(parameter, std=0.02)
    processor = processor_for(spec, config, ChatFormat(small_tokenizer()))
    return LoadedModel(model.requires_grad_(False).eval(), processor, "random", Origin(weights="random"), ())


def make_clip(
    folder: Path, size: tuple[int, int], questions: int, answer_tokens: int, frames: int = 2
) -> Scene:
    """Smooth random frames, and questions of 8 to 16 words. An answer's tokens count its end token."""
    name = f"{size[0]}x{size[1]}-{questions}-{answer_tokens}-{frames}"
    random, noise = Random(name), np.random.default_rng(questions)
    paths = [folder / f"{name}-{second}.jpg" for second in range(frames)]
    for path in paths:
        coarse = Image.fromarray(noise.integers(0, 256, (18, 32, 3), dtype=np.uint8))
        coarse.resize(size, Image.Resampling.BICUBIC).save(path)

    def words(count: int) -> str:
        return " ".join(random.choices(WORDS, k=count))

    asked: Sequence[Question] = [
        Question(str(n), words(random.randint(8, 16)) + "?", (words(answer_tokens - 1),))
        for n in range(questions)
    ]
    return Scene(name, tuple(Frame(str(path), float(at)) for at, path in enumerate(paths)), tuple(asked))
