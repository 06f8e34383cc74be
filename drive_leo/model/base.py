"""What Leo and ROSE share: encoders, a language model, and the loss over a row of trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import ModelOutput

from drive_leo.model.attention import ATTENTION_NAME, Attention, TreeAttention, dispatch_attention
from drive_leo.model.config import DriveLeoConfig
from drive_leo.model.cpu_linear import quick_linears
from drive_leo.model.encoders import VisionEncoder
from drive_leo.model.feature_cache import FeatureCache
from drive_leo.spec import NO_LABEL

Conditioning = dict[str, Tensor]
"""What the frames do to the language model other than through its prompt: ROSE's rotations."""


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

    def __init__(self, config: DriveLeoConfig) -> None:
        super().__init__(config)
        AttentionInterface.register(ATTENTION_NAME, dispatch_attention)
        # A ModuleList forgets its members' type.
        self.encoders: Any = nn.ModuleList(VisionEncoder(encoder) for encoder in config.encoder_configs())
        self.language_model = AutoModelForCausalLM.from_config(
            config.language_config(), attn_implementation=ATTENTION_NAME, dtype=torch.get_default_dtype()
        )
        self.feature_cache: FeatureCache | None = None

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.get_input_embeddings()

    def features(self, tiles: Tensor) -> list[Tensor]:
        """uint8 [tiles, 3, size, size] → one [tiles, tokens, width] for each encoder."""
        cache = self.feature_cache
        with quick_linears(tiles.device):
            return [
                cache.features(each, tiles) if cache and each.frozen else each(tiles)
                for each in self.encoders
            ]

    def see(
        self, input_ids: Tensor, tiles: Tensor, tile_frames: Tensor, tile_counts: Sequence[int]
    ) -> tuple[Tensor, Conditioning]:
        """The row's embeddings, [tokens, width], and its trees' conditioning."""
        raise NotImplementedError

    def read(
        self,
        embeddings: Tensor,
        position_ids: Tensor,
        attention: Attention,
        conditioning: Conditioning,
        tree_lengths: Sequence[int],
    ) -> Tensor:
        """The language model's last hidden states, [tokens, width]."""
        extra: dict[str, Any] = (
            {"rotations": conditioning, "tree_lengths": tree_lengths} if conditioning else {}
        )
        return self.language_model.model(
            inputs_embeds=embeddings[None],
            position_ids=position_ids[None],
            use_cache=False,
            attention=attention,
            **extra,
        ).last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.language_model.lm_head(hidden).float()

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        labels: Tensor,
        segment_lengths: Sequence[int],
        segment_parents: Sequence[int],
        tiles: Tensor,
        tile_frames: Tensor,
        tile_counts: Sequence[int],
    ) -> TreeOutput:
        """Takes what `prompts.trees.pack` gives. Logits are computed only at the labels."""
        embeddings, conditioning = self.see(input_ids, tiles, tile_frames, tile_counts)
        attention = TreeAttention(segment_lengths, segment_parents, embeddings.device, embeddings.dtype)
        hidden = self.read(embeddings, position_ids, attention, conditioning, attention.tree_lengths)
        # A label always follows its own question, so the token before it is on its path.
        labelled = (labels != NO_LABEL).nonzero()[:, 0]
        logits = self.logits(hidden[labelled - 1])
        token_losses = F.cross_entropy(logits, labels[labelled], reduction="none")
        return TreeOutput(loss=token_losses.mean(), token_losses=token_losses, logits=logits)
