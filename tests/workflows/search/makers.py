"""A tiny index model, and reading a search's tables."""

import csv

import transformers as hf

from tests.tiny import VIT, make_tokenizer, save_random


def make_index_model(folder, kind="Siglip"):
    """A random SigLIP or CLIP, with its processor."""
    tokenizer = make_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, None
    text = VIT | {"vocab_size": len(tokenizer), "max_position_embeddings": 64}
    text |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    parts = {"vision_config": VIT | {"image_size": 32, "patch_size": 4}, "text_config": text}
    config = hf.SiglipConfig(**parts) if kind == "Siglip" else hf.CLIPConfig(**parts, projection_dim=32)
    images = getattr(hf, f"{kind}ImageProcessorPil")(size={"height": 32, "width": 32}, do_center_crop=False)
    getattr(hf, f"{kind}Processor")(images, tokenizer).save_pretrained(folder)
    return save_random(getattr(hf, f"{kind}Model")(config), folder)


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
