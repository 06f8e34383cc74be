"""Decoding many questions as one tree behind a scene that is already encoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from drive_leo.errors import DriveLeoError
from drive_leo.model.attention import QUERY_BLOCK, BranchAttention, KeysAndValues
from drive_leo.model.base import Conditioning, SceneModel
from drive_leo.model.cpu_linear import quick_linears
from drive_leo.spec import Settings


@dataclass(frozen=True, eq=False)
class EncodedScene:
    """A root as the language model has read it. `key` seeds sampling."""

    layers: KeysAndValues
    conditioning: Conditioning
    tokens: int
    lead: str
    key: int

    @property
    def nbytes(self) -> int:
        tensors = [tensor for layer in self.layers for tensor in layer] + list(self.conditioning.values())
        return sum(tensor.nbytes for tensor in tensors)


class Branches:
    """Continuations of one scene that cannot see each other."""

    def __init__(self, model: SceneModel, scene: EncodedScene, count: int, room: int) -> None:
        self.model = model
        self.scene = scene
        self.attention = BranchAttention(scene.layers, room)
        self.lengths = [scene.tokens] * count

    def grow(self, tokens: dict[int, Sequence[int]]) -> list[Tensor]:
        """Append tokens to the numbered branches. Gives each one's new hidden states, [tokens, width]."""
        rows = []
        for branch, ids in tokens.items():
            rows += [(token, position, branch) for position, token in enumerate(ids, self.lengths[branch])]
            self.lengths[branch] += len(ids)
        hidden = []
        for block in torch.tensor(rows, device=self.model.device).split(QUERY_BLOCK):
            ids_here, positions, branches = block.unbind(1)
            self.attention.extend(branches)
            embeddings = self.model.get_input_embeddings()(ids_here)
            with quick_linears(embeddings.device):
                hidden.append(
                    self.model.read(
                        embeddings, positions, self.attention, self.scene.conditioning, [len(block)]
                    )
                )
        return list(torch.cat(hidden).split([len(ids) for ids in tokens.values()]))


def _sample(logits: Tensor, settings: Settings, generator: torch.Generator) -> int:
    probabilities, tokens = (logits.cpu() / settings.temperature).softmax(-1).sort(descending=True)
    probabilities[probabilities.cumsum(0) - probabilities >= settings.top_p] = 0
    return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])


@torch.no_grad()
def decode(
    model: SceneModel,
    scene: EncodedScene,
    prompts: Sequence[Sequence[int]],
    settings: Settings,
    end_token: int,
) -> Iterator[tuple[int, int, Tensor]]:
    """Yield a prompt's index, its next token and that token's logits. A finished prompt leaves the batch."""
    branches = Branches(model, scene, len(prompts), sum(len(p) + settings.max_new_tokens for p in prompts))
    # Each draws from its own stream, so that an answer does not depend on what else was asked.
    generators = [
        torch.Generator().manual_seed(hash((settings.seed, scene.key, *p)) % 2**63) for p in prompts
    ]
    pending: dict[int, Sequence[int]] = dict(enumerate(prompts))
    for _ in range(settings.max_new_tokens):
        last = torch.stack([hidden[-1] for hidden in branches.grow(pending)])
        with quick_linears(last.device):
            logits = model.logits(last)
        best, chosen = (values.tolist() for values in logits.max(-1))
        if not torch.tensor(best).isfinite().all():
            raise DriveLeoError("The model's output is not finite, so its weights are damaged; load others.")
        if settings.temperature:
            chosen = [_sample(row, settings, generators[i]) for i, row in zip(pending, logits, strict=True)]
        yield from zip(pending, chosen, logits, strict=True)
        pending = {i: [token] for i, token in zip(pending, chosen, strict=True) if token != end_token}
        if not pending:
            return
