"""ROSE: the frames take no prompt tokens, and rotate the language model's projections instead."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from drive_leo.errors import DriveLeoError
from drive_leo.inputs import Row
from drive_leo.model.attention import TreeAttention, dispatch_attention
from drive_leo.model.base import Conditioning, Networks, SceneModel, TreeOutput
from drive_leo.model.config import DriveLeoConfig
from drive_leo.model.feature_cache import FeatureStore
from drive_leo.spec import RoseSpec


def cayley(triangles: Tensor, size: int) -> Tensor:
    """[..., size(size - 1)/2] → orthogonal [..., size, size], as (I + P)(I - P)⁻¹. Solved in fp32."""
    rows, columns = torch.tril_indices(size, size, -1, device=triangles.device)
    lower = triangles.new_zeros(*triangles.shape[:-1], size, size, dtype=torch.float32)
    lower[..., rows, columns] = triangles.float()
    skew = lower - lower.mT
    identity = torch.eye(size, device=triangles.device)
    # The two factors commute, so the inverse may go on the left.
    return torch.linalg.solve(identity - skew, identity + skew)


def rotate(hidden: Tensor, rotations: Tensor | Sequence[Tensor], tree_lengths: Sequence[int]) -> Tensor:
    """x → xR block by block, each tree by its own R: the same as turning the weights W into RW.

    hidden: [1, tokens, width]; rotations: [trees, blocks, size, size].
    """
    trees = hidden[0].unflatten(-1, (len(rotations[0]), -1)).split(list(tree_lengths))
    turned = [torch.einsum("tbi,bij->tbj", x, r.to(x.dtype)) for x, r in zip(trees, rotations, strict=True)]
    return torch.cat(turned).reshape(hidden.shape)


class RotatedLayer(GradientCheckpointingLayer):
    """A decoder layer's own parts, run with a rotation before each of the seven projections."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.self_attn = layer.self_attn
        self.mlp = layer.mlp
        self.input_layernorm = layer.input_layernorm
        self.post_attention_layernorm = layer.post_attention_layernorm

    def input_widths(self) -> dict[str, int]:
        children = (*self.self_attn.named_children(), *self.mlp.named_children())
        prefix = self.self_attn.layer_idx
        return {f"{prefix}.{name}": child.in_features for name, child in children if name.endswith("_proj")}

    def forward(
        self,
        hidden: Tensor,
        *,
        position_embeddings: tuple[Tensor, Tensor],
        rotations: Conditioning,
        tree_lengths: Sequence[int],
        **kwargs: Any,
    ) -> Tensor:
        attn, mlp = self.self_attn, self.mlp

        def project(owner: Any, name: str, inputs: Tensor) -> Tensor:
            return getattr(owner, name)(rotate(inputs, rotations[f"{attn.layer_idx}.{name}"], tree_lengths))

        def heads(name: str, inputs: Tensor) -> Tensor:
            split = project(attn, f"{name}_proj", inputs).unflatten(-1, (-1, attn.head_dim))
            norm = getattr(attn, f"{name}_norm", None)
            return (norm(split) if norm else split).transpose(1, 2)

        normed = self.input_layernorm(hidden)
        query, key = apply_rotary_pos_emb(heads("q", normed), heads("k", normed), *position_embeddings)
        attended, _ = dispatch_attention(
            attn, query, key, heads("v", normed), None, scaling=attn.scaling, attention=kwargs["attention"]
        )
        hidden = hidden + project(attn, "o_proj", attended.flatten(2))
        normed = self.post_attention_layernorm(hidden)
        gated = mlp.act_fn(project(mlp, "gate_proj", normed)) * project(mlp, "up_proj", normed)
        return hidden + project(mlp, "down_proj", gated)


class RotationGenerator(nn.Module):
    """A learnt query for each block of each projection reads the frames, and a head makes its rotation."""

    def __init__(self, feature_width: int, input_widths: Mapping[str, int], spec: RoseSpec) -> None:
        super().__init__()
        for width in input_widths.values():
            if width % spec.blocks or width == spec.blocks:
                raise DriveLeoError(
                    f"rose.blocks={spec.blocks} does not cut a projection {width} wide into equal blocks of "
                    "two or more; choose a smaller number that divides it."
                )
        self.spec = spec
        self.block_sizes = {name: width // spec.blocks for name, width in input_widths.items()}
        self.embed = nn.Sequential(nn.LayerNorm(feature_width), nn.Linear(feature_width, spec.width))
        self.frame_embedding = nn.Embedding(spec.max_frames, spec.width)
        self.queries = nn.Parameter(torch.randn(len(input_widths) * spec.blocks, spec.width))
        self.key_value = nn.Linear(spec.width, 2 * spec.width)
        self.norm = nn.LayerNorm(spec.width)
        sizes = sorted(set(self.block_sizes.values()))
        self.heads = nn.ModuleDict(
            {str(size): nn.Linear(spec.width, size * (size - 1) // 2) for size in sizes}
        )

    def reset_parameters(self) -> None:
        nn.init.normal_(self.queries)
        nn.init.normal_(self.frame_embedding.weight, std=0.02)
        # Every rotation starts as the identity, so the model starts as its language model.
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, tile_frames: Tensor, tile_counts: Sequence[int]) -> Conditioning:
        """features: [tiles, tokens, width]. Gives each projection's [trees, blocks, size, size]."""
        tokens = self.embed(features) + self.frame_embedding(tile_frames)[:, None]
        queries = self.queries.unflatten(-1, (self.spec.heads, -1)).transpose(0, 1)
        found = []
        for tiles in self.key_value(tokens).split(list(tile_counts)):
            if len(tiles):
                key, value = tiles.flatten(0, 1).unflatten(-1, (2, self.spec.heads, -1)).permute(1, 2, 0, 3)
                read = F.scaled_dot_product_attention(queries[None].to(key.dtype), key[None], value[None])
                found.append(read[0].transpose(0, 1).flatten(1))
            else:
                found.append(torch.zeros_like(self.queries))
        summaries = self.norm(torch.stack(found)).unflatten(1, (-1, self.spec.blocks))
        # A scene with no frames is left unrotated.
        seeing = summaries.new_tensor([count > 0 for count in tile_counts]).view(-1, 1, 1)
        return {
            name: cayley(self.heads[str(size)](summary) * seeing * self.spec.width**-0.5, size)
            for (name, size), summary in zip(self.block_sizes.items(), summaries.unbind(1), strict=True)
        }


class Rose(SceneModel):
    bridge_name = "generator"

    def __init__(self, config: DriveLeoConfig, networks: Networks) -> None:
        super().__init__(config, networks)
        spec = RoseSpec.model_validate(config.rose)
        layers = self.language_model.model.layers
        widths: dict[str, int] = {}
        for index in range(0, len(layers), spec.every):
            layers[index] = RotatedLayer(layers[index])
            widths |= layers[index].input_widths()
        self.bridge = RotationGenerator(self.encoders[0].width, widths, spec)
        self.post_init()

    def forward(self, row: Row) -> TreeOutput:
        embeddings, rotations = self.embed(row)

        # Each tree is read through its own rotations.
        tree = TreeAttention(row.lengths, row.parents, embeddings.device, embeddings.dtype)
        hidden = self.read(embeddings, row.positions, tree, rotations, tree.tree_lengths)

        # Each token of an answer is predicted from the one before it.
        return self.answer_losses(hidden, row)

    def embed(self, row: Row, store: FeatureStore | None = None) -> tuple[Tensor, Conditioning]:
        # The prompt is text alone. The generator turns each scene's features into rotations.
        (features,) = self.features(row.tiles, store)
        return self.get_input_embeddings()(row.ids), self.bridge(features, row.tile_frames, row.tile_counts)
