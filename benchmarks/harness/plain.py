"""The baseline: the same weights in plain transformers with SDPA, and a question a sample.

It is given every saving that needs no sharing: frozen encoders without gradients, logits only near the
labels, and batches. It does not pay for reading or tiling a clip more than once.
"""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
import transformers as hf
from torch import Tensor

from drive_leo.checkpoints.sources import read_processor
from drive_leo.families import BY_NAME
from drive_leo.model.leo import Leo
from drive_leo.prompts.trees import Root, Turn
from drive_leo.spec import NO_LABEL, VISUAL_TOKEN


def stock_sam(backbone: Any, attention: str) -> Any:
    """transformers' own SAM, on the weights of one of ours."""
    with torch.device("meta"):
        stock = hf.SamVisionModel._from_config(copy.deepcopy(backbone.config), attn_implementation=attention)
    stock.load_state_dict(backbone.state_dict(), assign=True)
    return stock.requires_grad_(False).eval()


def _summed_loss(model: Any, turns: Sequence[Turn], **inputs: Any) -> Tensor:
    """`inputs` has a row for each turn, padded on the right."""
    longest = max(map(len, turns))
    labels = [[NO_LABEL] * len(t.question) + [*t.answer] + [NO_LABEL] * (longest - len(t)) for t in turns]
    logits = model(**inputs, logits_to_keep=longest, use_cache=False).logits
    targets = torch.tensor(labels, device=logits.device)[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), targets, reduction="sum")


class PlainQwen:
    """transformers' own class and image processor, given the very parameters of our model. It only trains."""

    def __init__(self, model: Leo, base: str) -> None:
        self.model: Any = hf.AutoModelForImageTextToText.from_pretrained(base, dtype=model.dtype).to(
            model.device
        )
        for name, parameter in model.named_parameters(remove_duplicate=False):
            owner, _, last = BY_NAME[model.config.family].their_name(name).rpartition(".")
            setattr(self.model.get_submodule(owner), last, parameter)
        self._images = read_processor(base, self.model.config).image_processor
        self._root: Root | None = None

    def summed_loss(self, root: Root, turns: Sequence[Turn]) -> Tensor:
        device, longest = self.model.device, max(map(len, turns))
        if root is not self._root:
            self._root, self._pixels = (
                root,
                self._images(list(root.tiles), do_resize=False, return_tensors="pt"),
            )
        rows = [[*root.ids, *turn.question, *turn.answer] + [0] * (longest - len(turn)) for turn in turns]
        ids = torch.tensor(rows, device=device)
        visual = ids == VISUAL_TOKEN
        return _summed_loss(
            self.model,
            turns,
            input_ids=ids.masked_fill(visual, self.model.config.image_token_id),
            mm_token_type_ids=visual.int(),
            **{key: value.to(device).repeat(len(turns), 1) for key, value in self._pixels.items()},
        )


class PlainLeo:
    def __init__(self, model: Leo) -> None:
        shared = {id(tensor): tensor for tensor in chain(model.parameters(), model.buffers())}
        self.model: Any = copy.deepcopy(model, shared)
        self.language = self.model.language_model
        self.language.config._attn_implementation = "sdpa"
        for encoder in self.model.encoders:
            if isinstance(encoder.backbone, hf.SamVisionModel):
                encoder.backbone = stock_sam(encoder.backbone, "sdpa")
        # The model's own `features` would lend this side our linear layers.
        self.model.features = lambda tiles: [encoder(tiles) for encoder in self.model.encoders]

    def _inputs(self, root: Root, texts: Sequence[Sequence[int]], left: bool) -> dict[str, Tensor]:
        device, longest = self.model.device, max(map(len, texts))
        rows, masks = [], []
        for text in texts:
            tokens, gap = [*root.ids, *text], [0] * (longest - len(text))
            rows.append(gap + tokens if left else tokens + gap)
            masks.append(gap + [1] * len(tokens) if left else [1] * len(tokens) + gap)
        ids, tiles = torch.tensor(rows, device=device), torch.from_numpy(root.tiles).to(device)
        visual = torch.cat([self.model.bridge(self.model.features(tiles)) for _ in texts])
        embeddings = self.language.get_input_embeddings()(ids.clamp(min=0))
        embeddings = embeddings.masked_scatter((ids == VISUAL_TOKEN)[..., None], visual.to(embeddings.dtype))
        return {"inputs_embeds": embeddings, "attention_mask": torch.tensor(masks, device=device)}

    def summed_loss(self, root: Root, turns: Sequence[Turn]) -> Tensor:
        inputs = self._inputs(root, [[*turn.question, *turn.answer] for turn in turns], left=False)
        # Padding on the right is never seen, and with no mask SDPA takes its causal kernel.
        return _summed_loss(self.language, turns, inputs_embeds=inputs["inputs_embeds"])

    @torch.no_grad()
    def generate(self, root: Root, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[list[int]]:
        settings = hf.GenerationConfig(
            max_new_tokens=new_tokens, do_sample=False, eos_token_id=[], pad_token_id=0, use_cache=True
        )
        tokens: list[list[int]] = self.language.generate(
            **self._inputs(root, prompts, left=True), generation_config=settings
        ).tolist()
        return tokens
