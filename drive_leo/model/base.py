"""What Leo and ROSE share: encoders, and a language model that reads a row of trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.utils import ModelOutput

from drive_leo.inputs import Row, Tiles
from drive_leo.model.attention import ATTENTION_NAME, Attention, dispatch_attention
from drive_leo.model.config import DriveLeoConfig, EncoderConfig
from drive_leo.model.cpu_linear import quick_linears
from drive_leo.model.encoders import VisionEncoder, beside_first
from drive_leo.model.feature_cache import FeatureStore, in_run_dtype

Conditioning = dict[str, Tensor]
"""What the frames do to the language model other than through its prompt: ROSE's rotations."""


class Networks(Protocol):
    """What a model asks of its base's family."""

    def make_encoder(self, config: EncoderConfig) -> VisionEncoder: ...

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


class SceneModel(PreTrainedModel):
    config_class = DriveLeoConfig
    config: DriveLeoConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    bridge_name: ClassVar[str]
    """What recipes call the part between the encoders and the language model."""

    def __init__(self, config: DriveLeoConfig, networks: Networks) -> None:
        super().__init__(config)
        self._family = networks
        AttentionInterface.register(ATTENTION_NAME, dispatch_attention)
        # A ModuleList forgets its members' type.
        self.encoders: Any = nn.ModuleList(networks.make_encoder(each) for each in config.encoder_configs())
        self.language_model = networks.language_model(config.language_config())
        self.feature_cache: FeatureStore | None = None

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.get_input_embeddings()

    def features(self, tiles: Tiles, store: FeatureStore | None = None) -> list[Tensor]:
        """One [tiles, tokens, width] for each encoder. Frames that keep their shape come as one long tile."""
        store = store or self.feature_cache
        if not len(tiles):
            like = next(self.encoders.parameters())
            return [like.new_zeros(0, each.grid**2, each.width) for each in self.encoders]
        with quick_linears(tiles[0].device):
            found = [
                store.features(each, tiles) if store and each.frozen else in_run_dtype(each(tiles))
                for each in self.encoders
            ]
        return beside_first(self.encoders[0], found, tiles)

    def embed(self, row: Row, store: FeatureStore | None = None) -> tuple[Tensor, Conditioning]:
        """All that the language model is given of a row: [tokens, width], and the conditioning."""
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
        """Logits are computed only at the labels."""
        logits = self.logits(hidden[row.predictors])
        losses = F.cross_entropy(logits, row.labels[row.labelled], reduction="none")
        return TreeOutput(loss=losses.mean(), token_losses=losses, logits=logits)
