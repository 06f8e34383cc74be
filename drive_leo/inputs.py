"""What the networks take: one frozen value for a row of trees."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

Tiles = Tensor | tuple[Tensor, ...]
"""uint8 RGB pictures: [tiles, 3, height, width], or a tuple of [3, height, width] if their sizes differ.

A step of a video is one picture of six channels: two frames' three each.
"""


@dataclass(frozen=True, eq=False)
class Row:
    """Trees laid end to end. Every root and turn is a segment: a run of tokens that has a parent."""

    ids: Tensor
    """[tokens], with VISUAL_TOKEN where a tile's embeddings go."""
    positions: Tensor
    """[axes, tokens]. A segment's go on from its parent's."""
    labels: Tensor
    """[tokens], with NO_LABEL outside the scored answers."""
    lengths: Sequence[int]
    parents: Sequence[int]
    tiles: Tiles
    tile_frames: Tensor
    """[tiles]: which of its scene's frames each came from."""
    tile_counts: Sequence[int]
    """One for each tree."""
    slots: Tensor
    """Where the visual tokens are. Like `labelled`, it is found once, so that no GPU stops to search."""
    labelled: Tensor
    predictors: Tensor
    """The token before each label on its own path: for a segment's first, its parent's last."""

    def to(self, device: torch.device) -> Self:
        return replace(self, **{each.name: moved(getattr(self, each.name), device) for each in fields(self)})


def as_tiles(pictures: Sequence[Tensor]) -> Tiles:
    return torch.stack(list(pictures)) if len({each.shape for each in pictures}) == 1 else tuple(pictures)


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, tuple):
        return tuple(moved(each, device) for each in value)
    return value.to(device, non_blocking=device.type == "cuda") if isinstance(value, Tensor) else value
