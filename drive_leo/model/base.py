"""What Leo and ROSE share: encoders, and a language model that reads a row of trees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.utils import ModelOutput

from drive_leo.inputs import Row, Tiles
from drive_leo.model.attention import ATTENTION_NAME, Attention, TreeAttention, dispatch_attention
from drive_leo.model.config import DriveLeoConfig
from drive_leo.model.cpu_linear import quick_linears
from drive_leo.model.encoders import beside_first, make_encoder
from drive_leo.model.feature_cache import FeatureStore
from drive_leo.spec import families

Conditioning = dict[str, Tensor]
"""What the frames do to the language model other than through its prompt: ROSE's rotations."""


class Networks(Protocol):
    """What a model asks of its base's family."""

    def language_model(self, config: Any) -> Any:
        """Has `model` and `lm_head`, and calls the attention that is named ATTENTION_NAME."""

    def language_inputs(self, embeddings: Tensor, positions: Tensor, config: Any) -> dict[str, Any]:
        """[tokens, width] and [axes, tokens], as the language model's arguments."""


@dataclass
class TreeOutput(ModelOutput):
    """One row for each label, in order; `loss` is the mean of `token_losses`."""

    loss: Tensor | None = None
    token_losses: Tensor | None = None
    logits: Tensor | None = None


def also_takes_packed(forward: Callable[[Any, Row], TreeOutput]) -> Callable[..., TreeOutput]:
    """Let a `forward` be called with what `prompts.trees.pack` gives, as well as with a Row."""

    @wraps(forward)
    def either(model: Any, *given: Any, **named: Any) -> TreeOutput:
        typed = "row" in named or (given and isinstance(given[0], Row))
        return (forward if typed else SceneModel.forward)(model, *given, **named)

    return either


class SceneModel(PreTrainedModel):
    config_class = DriveLeoConfig
    config: DriveLeoConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    bridge_name: ClassVar[str]
    """What recipes call the part between the encoders and the language model."""

    def __init__(self, config: DriveLeoConfig) -> None:
        super().__init__(config)
        AttentionInterface.register(ATTENTION_NAME, dispatch_attention)
        # A ModuleList forgets its members' type.
        self.encoders: Any = nn.ModuleList(make_encoder(encoder) for encoder in config.encoder_configs())
        self.language_model = self._family.language_model(config.language_config())
        self.feature_cache: FeatureStore | None = None

    @property
    def _family(self) -> Networks:
        return families()[self.config.family]

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.get_input_embeddings()

    def features(self, tiles: Tiles, store: FeatureStore | None = None) -> list[Tensor]:
        """One [tiles, tokens, width] for each encoder. Frames that keep their shape come as one long tile."""
        store = store or self.feature_cache
        if not len(tiles):
            like = next(self.get_input_embeddings().parameters())
            return [like.new_zeros(0, each.grid**2, each.width) for each in self.encoders]
        with quick_linears(tiles[0].device):
            found = [
                store.features(each, tiles) if store and each.frozen else each(tiles)
                for each in self.encoders
            ]
        return beside_first(self.encoders[0], found, tiles)

    def embed(self, row: Row, store: FeatureStore | None = None) -> tuple[Tensor, Conditioning]:
        """All that the language model is given of a row: [tokens, width], and the conditioning."""
        return self.see(row.ids, row.tiles, row.tile_frames, row.tile_counts, store)

    def see(
        self,
        input_ids: Tensor,
        tiles: Tiles,
        tile_frames: Tensor,
        tile_counts: Sequence[int],
        store: FeatureStore | None = None,
    ) -> tuple[Tensor, Conditioning]:
        """`forward`, as far as the language model: the embeddings, [tokens, width], and the conditioning."""
        raise NotImplementedError

    def read(
        self,
        embeddings: Tensor,
        position_ids: Tensor,
        attention: Attention,
        conditioning: Any = None,
        tree_lengths: Sequence[int] = (),
    ) -> Tensor:
        """The language model's last hidden states, [tokens, width]."""
        language = self.language_model
        inputs = self._family.language_inputs(embeddings, torch.atleast_2d(position_ids), language.config)
        if conditioning:
            inputs |= {"rotations": conditioning, "tree_lengths": tree_lengths}
        return language.model(**inputs, use_cache=False, attention=attention).last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.language_model.lm_head(hidden).float()

    def answer_losses(self, hidden: Tensor, row: Row) -> TreeOutput:
        """Logits are computed only at the labels. The token before a label is always on its path."""
        logits = self.logits(hidden[row.labelled - 1])
        losses = F.cross_entropy(logits, row.labels[row.labelled], reduction="none")
        return TreeOutput(loss=losses.mean(), token_losses=losses, logits=logits)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        labels: Tensor,
        segment_lengths: Sequence[int],
        segment_parents: Sequence[int],
        tiles: Tiles,
        tile_frames: Tensor,
        tile_counts: Sequence[int],
    ) -> TreeOutput:
        """Takes what `prompts.trees.pack` gives, and needs only `see` of a subclass."""
        segments = segment_lengths, segment_parents
        row = Row.of(input_ids, position_ids, labels, *segments, tiles, tile_frames, tile_counts)
        embeddings, conditioning = self.see(input_ids, tiles, tile_frames, tile_counts)
        tree = TreeAttention(*segments, embeddings.device, embeddings.dtype)
        return self.answer_losses(
            self.read(embeddings, row.positions, tree, conditioning, tree.tree_lengths), row
        )
