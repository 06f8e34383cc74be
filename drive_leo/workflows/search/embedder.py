"""The index's image-text model: vectors for the views and regions of a picture, and for a phrase."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image
from torch.nn.functional import normalize

from drive_leo.checkpoints import sources
from drive_leo.checkpoints.assembly import weights_fingerprint
from drive_leo.checkpoints.devices import choose_device, has_bf16, warn_if_emulated
from drive_leo.errors import DriveLeoError
from drive_leo.media.images import fitted_size
from drive_leo.progress import notify
from drive_leo.storage.digests import digest_of

_VIEWS_VERSION = 2
_ROWS, _COLUMNS = 3, 2
_KINDS = ("siglip", "clip")


class Embedder:
    """`batch` is how many pictures it takes at once, and `picture_side` the most pixels that it can use."""

    def __init__(self, name: str, revision: str | None, device: str = "auto", dtype: str = "auto") -> None:
        self.device, self._dtype = choose_device(device, dtype)
        if dtype == "auto" and has_bf16(self.device):
            self._dtype = torch.bfloat16
        warn_if_emulated(self.device, self._dtype)
        source = f"{name}@{revision}" if revision else name
        name, revision = sources.located(source)
        with _quietly(), sources.reading(source):
            config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        if config.model_type not in _KINDS:
            raise DriveLeoError(
                f"--index-model {name} is of the kind {config.model_type}; give a CLIP, or a SigLIP of one "
                "resolution. A model that answers goes in --model."
            )
        # The hub's cache keeps each file in a folder that is named for its commit.
        file = sources.source_file(source, "config.json")
        commit = file.parent.name if file and re.fullmatch("[0-9a-f]{40}", file.parent.name) else None
        with _quietly():
            self._processor = sources.read_processor(source, config)
        self._model = sources.read_model(transformers.AutoModel, source, torch.float32).eval()
        self._origin = {"model": name, "revision": commit}
        self._weights = weights_fingerprint(self._model.state_dict())
        self._model.to(self.device).vision_model.to(self._dtype)
        self._hidden, self.regions = None, 3
        if config.model_type == "siglip":
            self._model.vision_model.use_head = False
            patches = config.vision_config.image_size // config.vision_config.patch_size
            self._hidden, self.regions = _outside_regions(patches).to(self.device), 3 + 2 * _ROWS * _COLUMNS
        self._side, self._tokens = config.vision_config.image_size, config.text_config.max_position_embeddings
        self.picture_side, self.batch = 4 * self._side, 2 if self.device.type == "cpu" else 32

    def describe(self) -> dict[str, Any]:
        config, identity = self._model.config, digest_of([self._weights, _VIEWS_VERSION])[:16]
        width = getattr(config, "projection_dim", config.vision_config.hidden_size)
        return self._origin | {"identity": identity, "regions": self.regions, "width": width}

    def views(self, picture: Image.Image) -> list[Image.Image]:
        """The whole picture and its halves, in which a small thing is twice as large."""
        width, height = picture.size
        across, down = (max(1, width // 2), height) if width >= height else (width, max(1, height // 2))
        boxes = [(0, 0, width, height), (0, 0, across, down), (across % width, down % height, width, height)]
        return [picture.crop(box).resize((self._side,) * 2, Image.Resampling.BILINEAR) for box in boxes]

    @torch.inference_mode()
    def embed_views(self, views: Sequence[NDArray[np.uint8]]) -> NDArray[np.float32]:
        """[views, vectors, width]: each view's own, and then those of its regions."""
        images = self._processor.image_processor
        mean, deviation = torch.tensor([images.image_mean, images.image_std], device=self.device)
        pixels = (torch.from_numpy(np.stack(views)).to(self.device) / 255 - mean) / deviation
        seen = self._model.vision_model(pixels.permute(0, 3, 1, 2).to(self._dtype))
        if self._hidden is None:
            return _unit(self._model.visual_projection(seen.pooler_output.float())[:, None])
        # SigLIP pools its patches by attention. Shown only a region's, it describes that region, at no cost.
        head, patches = self._model.vision_model.head, seen.last_hidden_state
        probes = head.probe.expand(len(views), len(self._hidden), -1)
        pooled = head.attention(probes, patches, patches, attn_mask=self._hidden)[0]
        return _unit(pooled + head.mlp(head.layernorm(pooled)))

    @staticmethod
    def joined(views: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        """A picture's [regions, width]: its views, and then the regions of its halves."""
        return np.concatenate([*(view[:1] for view in views), *(view[1:] for view in views[1:])])

    def embed_picture(self, picture: Image.Image) -> NDArray[np.float32]:
        picture = picture.resize(fitted_size(picture.size, self.picture_side), Image.Resampling.BOX)
        return self.joined(list(self.embed_views(list(map(np.asarray, self.views(picture))))))

    @torch.inference_mode()
    def embed_phrases(self, phrases: Sequence[str]) -> NDArray[np.float32]:
        """Padded to the full length, as SigLIP learnt them."""
        tokenizer, options = self._processor.tokenizer, {"max_length": self._tokens, "truncation": True}
        ids = tokenizer(list(phrases), padding="max_length", split_special_tokens=True, **options)[
            "input_ids"
        ]
        if any(row[-1] != tokenizer.pad_token_id for row in ids):
            notify(f"note: the index reads only a phrase's first {self._tokens} tokens.")
        made = self._model.get_text_features(torch.tensor(ids, device=self.device)).pooler_output
        return _unit(made)


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers warns of its own default SigLIP, whose special tokens are outside its vocabulary."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _outside_regions(side: int) -> torch.Tensor:
    """[1 + regions, patches]: which patches of a square lie outside the whole, and outside each region."""
    rows, columns = (
        list(pairwise(np.linspace(0, side, n + 1).round().astype(int))) for n in (_ROWS, _COLUMNS)
    )
    outside = torch.ones(1 + _ROWS * _COLUMNS, side, side, dtype=torch.bool)
    outside[0] = False
    for region, (row, column) in enumerate(product(rows, columns), 1):
        outside[region, slice(*row), slice(*column)] = False
    return outside.flatten(1)


def _unit(vectors: torch.Tensor) -> NDArray[np.float32]:
    if not vectors.isfinite().all():
        raise DriveLeoError("The index model's output is not a number; check its weights, or --dtype.")
    return normalize(vectors.float(), dim=-1).cpu().numpy()
