"""Leo: each tile goes through every encoder, and their merged tokens stand in the prompt."""

import torch.nn.functional as F
from torch import Tensor

from drive_leo.inputs import Row
from drive_leo.model.attention import TreeAttention
from drive_leo.model.base import Conditioning, Networks, SceneModel, TreeOutput
from drive_leo.model.config import DriveLeoConfig
from drive_leo.model.feature_cache import FeatureStore
from drive_leo.model.fusion import FUSIONS
from drive_leo.model.motion import Motion


class Leo(SceneModel):
    bridge_name = "projectors"

    def __init__(self, config: DriveLeoConfig, networks: Networks) -> None:
        super().__init__(config, networks)
        self.bridge = FUSIONS[config.fusion](
            [encoder.width for encoder in self.encoders],
            [encoder.projector() for encoder in self.encoders],
            config.merge,
            self.language_model.config.hidden_size,
        )
        if (index := config.motion_encoder) is not None:
            unshuffle, width = self.encoders[index].settings.unshuffle, self.language_model.config.hidden_size
            self.bridge.motion = Motion(index, config.token_grid, unshuffle, width)
        self.post_init()

    def forward(self, row: Row) -> TreeOutput:
        embeddings, _ = self.embed(row)

        # The language model reads the frames once. A turn sees them and its own ancestors, and no other.
        tree = TreeAttention(row.lengths, row.parents, embeddings.device, embeddings.dtype)
        hidden = self.read(embeddings, row.positions, tree)

        # Each token of an answer is predicted from the one before it, and the loss is the cross-entropy.
        return self.answer_losses(hidden, row)

    def embed(self, row: Row, store: FeatureStore | None = None) -> tuple[Tensor, Conditioning]:
        # Every encoder sees every tile: [tiles, tokens, its own width] each.
        features = self.features(row.tiles, store)

        # A projector each brings them to the language model's width, and their tokens alternate.
        visual_tokens = self.bridge(features)
        if motion := getattr(self.bridge, "motion", None):
            visual_tokens = visual_tokens + motion(features, row.tile_frames, row.tile_counts)

        # Those take the places that the prompt has kept for them: [tokens, width].
        return self._in_prompt(visual_tokens, row.ids, row.slots), {}

    def _in_prompt(self, visual_tokens: Tensor, ids: Tensor, slots: Tensor) -> Tensor:
        tokens = visual_tokens.flatten(0, 1)
        if len(slots) != len(tokens):
            raise ValueError(f"The prompt has {len(slots)} places for the tiles' {len(tokens)} tokens.")
        words = self.get_input_embeddings()(ids.clamp(min=0))
        # Some bases' tokens are wider than words: the rest is added to later layers.
        words = F.pad(words, (0, tokens.shape[1] - words.shape[1]))
        return words.index_copy(0, slots, tokens.to(words.dtype))
