"""Narrow bases with random weights, as checkpoints on disk that any trainer can load."""

from pathlib import Path

import torch
import transformers as hf

from benchmarks.harness.workloads import NARROW_INTERNVL, SPECIAL_TOKENS, small_tokenizer
from drive_leo.storage.files import read_json, write_json

TILES_A_FRAME = 5
"""With their thumbnails, two such frames give an InternVL the paper's 3,072 visual tokens."""
QWENS = {"qwen3-vl": "qwen3_vl", "qwen3.5": "qwen3_5"}
QWEN_TOKEN_IDS = {
    f"{name}_token_id": SPECIAL_TOKENS.index(f"<|{mark}|>")
    for name, mark in {
        "vision_start": "vision_start",
        "vision_end": "vision_end",
        "image": "image_pad",
        "video": "video_pad",
    }.items()
}


def save_internvl(folder: Path) -> None:
    torch.manual_seed(0)
    shapes = NARROW_INTERNVL | {"text_config": NARROW_INTERNVL["text_config"] | {"initializer_range": 0.1}}
    hf.InternVLForConditionalGeneration(hf.InternVLConfig(**shapes)).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    marks = {
        "start_image": "<img>",
        "end_image": "</img>",
        "context_image": "<IMG_CONTEXT>",
        "video": "<video>",
    }
    named = {"extra_special_tokens": {f"{name}_token": mark for name, mark in marks.items()}}
    write_json(folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | named)
    pixels = {
        "size": {"height": 448, "width": 448},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    write_json(
        folder / "processor_config.json",
        {
            "processor_class": "InternVLProcessor",
            "image_processor": {"image_processor_type": "GotOcr2ImageProcessor", "max_patches": TILES_A_FRAME}
            | pixels,
            "video_processor": {"video_processor_type": "InternVLVideoProcessor"} | pixels,
        },
    )


def save_qwen(folder: Path, kind: str) -> None:
    """As wide and deep as the narrow InternVL. Three of Qwen3.5's four layers carry state, as in its own."""
    text = {key: value for key, value in NARROW_INTERNVL["text_config"].items() if key != "model_type"}
    text |= {"head_dim": 64, "initializer_range": 0.1}
    rope = {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_interleaved": True,
        "mrope_section": [12, 10, 10],
    }
    vision = {"hidden_size": 64, "intermediate_size": 256, "depth": 2, "num_heads": 1, "patch_size": 16}
    vision |= {"out_hidden_size": text["hidden_size"]}
    if kind == "qwen3_5":
        rope |= {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
        text |= {f"linear_{part}_head_dim": 64 for part in ("key", "value")}
        text |= {f"linear_num_{part}_heads": 4 for part in ("key", "value")}
    else:
        vision |= {"deepstack_visual_indexes": [0]}
    config = hf.AutoConfig.for_model(
        kind,
        text_config=text | {"rope_parameters": rope},
        vision_config=vision,
        tie_word_embeddings=False,
        **QWEN_TOKEN_IDS,
    )
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    pixels = {
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "processor_class": "Qwen3VLProcessor",
    }
    pixels |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    pixels |= {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}}
    write_json(
        folder / "preprocessor_config.json", pixels | {"image_processor_type": "Qwen2VLImageProcessor"}
    )
    write_json(
        folder / "video_preprocessor_config.json", pixels | {"video_processor_type": "Qwen3VLVideoProcessor"}
    )
