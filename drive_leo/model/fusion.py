"""From the encoders' features to the language model's tokens: projectors, and the ways to merge."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _mlp(width: int, language_width: int) -> nn.Module:
    layers = OrderedDict(
        layer_norm=nn.LayerNorm(width),
        linear_1=nn.Linear(width, language_width),
        act=nn.GELU(),
        linear_2=nn.Linear(language_width, language_width),
    )
    return nn.Sequential(layers)


PROJECTORS: dict[str, Callable[[int, int], nn.Module]] = {
    "mlp": _mlp,
    "linear": lambda width, language_width: nn.Linear(width, language_width, bias=False),
}


def _projector(kind: str | nn.Module, width: int, language_width: int) -> nn.Module:
    return PROJECTORS[kind](width, language_width) if isinstance(kind, str) else kind


class Merge(nn.Module):
    """Turns streams of [tiles, tokens, widths[i]] into one of [tiles, ·, width]."""

    def __init__(self, widths: Sequence[int], width: int | None) -> None:
        super().__init__()
        self.width = width or max(widths)

    def padded(self, streams: Sequence[Tensor]) -> list[Tensor]:
        # The streams can differ in width, and zeros add nothing.
        width = max(self.width, *(stream.shape[-1] for stream in streams))
        return [F.pad(stream, (0, width - stream.shape[-1])) for stream in streams]


class Interleave(Merge):
    def forward(self, streams: Sequence[Tensor]) -> Tensor:
        return torch.stack(self.padded(streams), dim=2).flatten(1, 2)


class Append(Merge):
    def forward(self, streams: Sequence[Tensor]) -> Tensor:
        return torch.cat(self.padded(streams), dim=1)


class Channel(Merge):
    """Joins the streams' channels. Where a width is required, a linear layer brings them back to it."""

    def __init__(self, widths: Sequence[int], width: int | None) -> None:
        super().__init__(widths, width or sum(widths))
        self.narrow = nn.Linear(sum(widths), width, bias=False) if width else nn.Identity()

    def reset_parameters(self) -> None:
        # It starts as the streams' sum, which keeps what the base model's projector knows.
        if isinstance(self.narrow, nn.Linear):
            streams = self.narrow.in_features // self.width
            self.narrow.weight.data.copy_(torch.eye(self.width).repeat(1, streams))

    def forward(self, streams: Sequence[Tensor]) -> Tensor:
        return self.narrow(torch.cat(list(streams), dim=-1))


class CrossAttention(Merge):
    """The first encoder's tokens ask the others' in the same tile, and add what they find."""

    HEADS = 8
    HEAD_WIDTH = 64

    def __init__(self, widths: Sequence[int], width: int | None) -> None:
        super().__init__(widths, widths[0])
        inner = self.HEADS * self.HEAD_WIDTH
        others = sum(widths[1:])
        self.query = nn.Sequential(nn.LayerNorm(widths[0]), nn.Linear(widths[0], inner))
        self.key_value = nn.Sequential(nn.LayerNorm(others), nn.Linear(others, 2 * inner))
        self.output = nn.Linear(inner, widths[0])

    def forward(self, streams: Sequence[Tensor]) -> Tensor:
        parts = (self.query(streams[0]), *self.key_value(torch.cat(list(streams[1:]), -1)).chunk(2, -1))
        query, key, value = (part.unflatten(-1, (self.HEADS, -1)).transpose(1, 2) for part in parts)
        found = F.scaled_dot_product_attention(query, key, value)
        return streams[0] + self.output(found.transpose(1, 2).flatten(2))


MERGES: dict[str, type[Merge]] = {
    "interleave": Interleave,
    "append": Append,
    "channel": Channel,
    "cross_attention": CrossAttention,
}


class PostFusion(nn.Module):
    """Leo's: a projector for each encoder, and then the merge."""

    def __init__(
        self, widths: Sequence[int], kinds: Sequence[str | nn.Module], merge: str, language_width: int
    ) -> None:
        super().__init__()
        self.projectors = nn.ModuleList(
            _projector(kind, width, language_width) for width, kind in zip(widths, kinds, strict=True)
        )
        self.merge = MERGES[merge]([language_width] * len(widths), language_width)

    def projector_for(self, encoder: int) -> nn.Module | None:
        return self.projectors[encoder]

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.merge([project(each) for project, each in zip(self.projectors, features, strict=True)])


class PreFusion(nn.Module):
    """The merge, and then one projector: the first encoder's, if the merge keeps its width."""

    def __init__(
        self, widths: Sequence[int], kinds: Sequence[str | nn.Module], merge: str, language_width: int
    ) -> None:
        super().__init__()
        self.merge = MERGES[merge](widths, None)
        self.keeps_first = self.merge.width == widths[0]
        kind = kinds[0] if self.keeps_first else "mlp"
        self.projectors = nn.ModuleList([_projector(kind, self.merge.width, language_width)])

    def projector_for(self, encoder: int) -> nn.Module | None:
        return self.projectors[0] if encoder == 0 and self.keeps_first else None

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.projectors[0](self.merge(features))


FUSIONS: dict[str, type[PostFusion | PreFusion]] = {"post": PostFusion, "pre": PreFusion}
