"""A scene and its turns as a tree of tokens, and several trees as one row for the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from drive_leo.inputs import Row, as_tiles
from drive_leo.spec import NO_LABEL, NO_PARENT, VISUAL_TOKEN


@dataclass(frozen=True)
class Root:
    """A scene as the network takes it: the system prompt, the frames and the car's state.

    `tiles` is [tiles, 3, height, width], or a list of [3, height, width] if their sizes differ, and
    `tile_frames` their frames. `positions` is [axes, tokens].
    """

    ids: Sequence[int]
    tiles: NDArray[np.uint8] | Sequence[NDArray[np.uint8]]
    tile_frames: Sequence[int]
    positions: NDArray[np.int64]

    @property
    def next_position(self) -> int:
        """Where text goes on. It falls behind the count of tokens where a frame's share positions."""
        return int(self.positions.max()) + 1


@dataclass(frozen=True)
class Turn:
    """`parent` is an earlier turn's index, or NO_PARENT for the root. Unscored turns are only context.

    `recalled` is the whole turn as later ones see it, where that differs: they never see its reasoning.
    """

    question: Sequence[int]
    answer: Sequence[int]
    parent: int = NO_PARENT
    scored: bool = True
    recalled: Sequence[int] | None = None

    def __len__(self) -> int:
        return len(self.question) + len(self.answer)


@dataclass(frozen=True)
class Tree:
    root: Root
    turns: Sequence[Turn] = ()


def _segments(turns: Sequence[Turn]) -> list[Turn]:
    """The turns, with a twin for each that is recalled otherwise, under which its children then stand."""
    followed = {turn.parent for turn in turns}
    places = {NO_PARENT: NO_PARENT}
    segments: list[Turn] = []
    for index, turn in enumerate(turns):
        parent = places[turn.parent]
        if turn.scored or turn.recalled is None:
            segments.append(Turn(turn.question, turn.answer, parent, turn.scored))
        if turn.recalled is not None and index in followed:
            segments.append(Turn(turn.recalled, (), parent))
        places[index] = len(segments) - 1
    return segments


def row_of(trees: Sequence[Tree]) -> Row:
    ids: list[int] = []
    positions: list[NDArray[np.int64]] = []
    labels: list[int] = []
    lengths: list[int] = []
    parents: list[int] = []
    next_positions: list[int] = []
    last_tokens: list[int] = []
    before: list[int] = []
    for tree in trees:
        root, first = tree.root, len(lengths)
        ids += root.ids
        positions.append(root.positions)
        labels += [NO_LABEL] * len(root.ids)
        lengths.append(len(root.ids))
        parents.append(NO_PARENT)
        next_positions.append(root.next_position)
        before += [0] * len(root.ids)
        last_tokens.append(len(ids) - 1)
        for turn in _segments(tree.turns):
            parents.append(first + 1 + turn.parent)
            *earlier, last = last_tokens[parents[-1]], *range(len(ids), len(ids) + len(turn))
            before += earlier
            last_tokens.append(last)
            start = next_positions[parents[-1]]
            ids += [*turn.question, *turn.answer]
            positions.append(np.tile(np.arange(start, start + len(turn)), (len(positions[0]), 1)))
            labels += [NO_LABEL] * len(turn.question)
            labels += turn.answer if turn.scored else [NO_LABEL] * len(turn.answer)
            lengths.append(len(turn))
            next_positions.append(start + len(turn))
    tiles = [torch.from_numpy(tile) for tree in trees for tile in tree.root.tiles]
    labelled = torch.from_numpy(np.flatnonzero(np.not_equal(labels, NO_LABEL)))
    return Row(
        ids=torch.tensor(ids),
        positions=torch.from_numpy(np.concatenate(positions, axis=1)),
        labels=torch.tensor(labels),
        lengths=lengths,
        parents=parents,
        tiles=as_tiles(tiles) if tiles else torch.from_numpy(np.asarray(trees[0].root.tiles, np.uint8)),
        tile_frames=torch.tensor([frame for tree in trees for frame in tree.root.tile_frames]).long(),
        tile_counts=[len(tree.root.tiles) for tree in trees],
        slots=torch.from_numpy(np.flatnonzero(np.equal(ids, VISUAL_TOKEN))),
        labelled=labelled,
        predictors=torch.tensor(before)[labelled],
    )
