"""How a tile's patches have moved since the frame before, as a vector that is added to its tokens.

A few hundred clips are too few for a small language model to learn to compare frames, so this does it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MATCHED_ENCODER = "dinov2"
"""Its patches can be found again in the next frame. Those of SmolVLM's encoder cannot."""
_CELLS = 4
_TEMPERATURE = 0.01
# Usual sizes, which bring what the linear layer reads to about 1. A shift is in shares of the tile's side.
_USUAL_SHIFT, _USUAL_CHANGE = 0.025, 0.2
_LONGEST_SHIFT = 3 * _USUAL_SHIFT


def patch_motion(before: Tensor, now: Tensor) -> Tensor:
    """Two of [tiles, side, side, channels] → [tiles, 3, side, side]: shifts down and right, and change."""
    side = now.shape[1]
    before, now = (F.normalize(each.flatten(1, 2).float(), dim=-1) for each in (before, now))
    likeness = now @ before.mT
    steps = torch.linspace(0, 1, side, device=now.device)
    places = torch.cartesian_prod(steps, steps)
    came_from, went_to = ((each / _TEMPERATURE).softmax(-1) @ places for each in (likeness, likeness.mT))
    # Doubtful matches drift to the middle either way, which cancels in the difference.
    shift = (went_to - came_from) / 2
    change = 1 - likeness.diagonal(dim1=1, dim2=2)
    return torch.cat([shift.mT, change[:, None]], dim=1).unflatten(2, (side, side))


def _earlier_tiles(tile_frames: Tensor, tile_counts: Sequence[int]) -> Tensor:
    """Where each tile's place is in the frame before. A scene's frames are all cut alike."""
    scenes = tile_frames.split(list(tile_counts))
    back = torch.cat([(frames > 0) * (frames == 0).sum() for frames in scenes])
    return torch.arange(len(back), device=back.device) - back


class Motion(nn.Module):
    """Reads the features of the encoder at index `encoder`, whose tokens are `unshuffle` patches a side."""

    def __init__(self, encoder: int, grid: int, unshuffle: int, width: int) -> None:
        super().__init__()
        self.encoder, self.grid, self.unshuffle = encoder, grid, unshuffle
        self.projector = nn.Linear(3 * _CELLS**2, width)

    def _patches(self, tokens: Tensor) -> Tensor:
        nested = tokens.unflatten(2, (self.unshuffle, self.unshuffle, -1)).unflatten(1, (self.grid, -1))
        return nested.transpose(2, 3).flatten(3, 4).flatten(1, 2)

    def forward(self, features: Sequence[Tensor], tile_frames: Tensor, tile_counts: Sequence[int]) -> Tensor:
        """[tiles, 1, width], which is zero in a scene's first frame."""
        tokens = features[self.encoder]
        # bf16 is too coarse to tell the best match from the next.
        with torch.no_grad(), torch.autocast(tokens.device.type, enabled=False):
            patches = self._patches(tokens)
            field = patch_motion(patches[_earlier_tiles(tile_frames, tile_counts)], patches)
            shift = field[:, :2].clamp(-_LONGEST_SHIFT, _LONGEST_SHIFT) / _USUAL_SHIFT
            cells = F.adaptive_avg_pool2d(torch.cat([shift, field[:, 2:] / _USUAL_CHANGE], dim=1), _CELLS)
        vectors: Tensor = self.projector(cells.flatten(1).to(tokens.dtype))
        return (vectors * (tile_frames > 0)[:, None])[:, None]
