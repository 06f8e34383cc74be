"""A scene and its turns as a tree of tokens, and several trees as one row for the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from drive_leo.spec import NO_LABEL, NO_PARENT


@dataclass(frozen=True)
class Root:
    """The system prompt and the frames. `tiles` is [tiles, 3, size, size], and `tile_frames` their frames."""

    ids: Sequence[int]
    tiles: NDArray[np.uint8]
    tile_frames: Sequence[int]


@dataclass(frozen=True)
class Turn:
    """`parent` is an earlier turn's index, or NO_PARENT for the root. Unscored turns are only context."""

    question: Sequence[int]
    answer: Sequence[int]
    parent: int = NO_PARENT
    scored: bool = True

    def __len__(self) -> int:
        return len(self.question) + len(self.answer)


@dataclass(frozen=True)
class Tree:
    root: Root
    turns: Sequence[Turn] = ()


def pack(trees: Sequence[Tree]) -> dict[str, Any]:
    """The model's inputs. Every root and turn is a segment: a run of tokens that has a parent.

    input_ids, position_ids, labels: [tokens]; segment_lengths, segment_parents: lists;
    tiles: [tiles, 3, size, size] uint8; tile_frames: [tiles]; tile_counts: a list, one for each tree.
    """
    ids: list[int] = []
    positions: list[int] = []
    labels: list[int] = []
    lengths: list[int] = []
    parents: list[int] = []
    path_ends: list[int] = []

    def add(context: Sequence[int], target: Sequence[int], parent: int, scored: bool) -> None:
        start = 0 if parent == NO_PARENT else path_ends[parent]
        length = len(context) + len(target)
        ids.extend([*context, *target])
        positions.extend(range(start, start + length))
        labels.extend([NO_LABEL] * len(context) + (list(target) if scored else [NO_LABEL] * len(target)))
        lengths.append(length)
        parents.append(parent)
        path_ends.append(start + length)

    for tree in trees:
        root = len(lengths)
        add(tree.root.ids, (), NO_PARENT, False)
        for turn in tree.turns:
            add(turn.question, turn.answer, root + 1 + turn.parent, turn.scored)
    return {
        "input_ids": torch.tensor(ids),
        "position_ids": torch.tensor(positions),
        "labels": torch.tensor(labels),
        "segment_lengths": lengths,
        "segment_parents": parents,
        "tiles": torch.from_numpy(np.concatenate([tree.root.tiles for tree in trees])),
        "tile_frames": torch.tensor([frame for tree in trees for frame in tree.root.tile_frames]).long(),
        "tile_counts": [len(tree.root.tiles) for tree in trees],
    }


def to_device(inputs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {key: value.to(device) if torch.is_tensor(value) else value for key, value in inputs.items()}
