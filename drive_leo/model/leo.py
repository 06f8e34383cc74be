"""Leo: each tile goes through every encoder, and their merged tokens stand in the prompt."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from drive_leo.inputs import Row, Tiles, visual_slots
from drive_leo.model.attention import TreeAttention
from drive_leo.model.base import Conditioning, SceneModel, TreeOutput, also_takes_packed
from drive_leo.model.config import DriveLeoConfig
from drive_leo.model.feature_cache import FeatureStore
from drive_leo.model.fusion import FUSIONS
from drive_leo.model.motion import Motion


class Leo(SceneModel):
    bridge_name = "projectors"

    def __init__(self, config: DriveLeoConfig) -> None:
        super().__init__(config)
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

    @also_takes_packed
    def forward(self, row: Row) -> TreeOutput:
        # Every encoder sees every tile: [tiles, tokens, its own width] each.
        features = self.features(row.tiles)

        # A projector each brings them to the language model's width, and their tokens alternate.
        visual_tokens = self._bridged(features, row.tile_frames, row.tile_counts)

        # Those take the places that the prompt has kept for them: [tokens, width].
        embeddings = self._in_prompt(visual_tokens, row.ids, row.slots)

        # The language model reads the frames once. A turn sees them and its own ancestors, and no other.
        tree = TreeAttention(row.lengths, row.parents, embeddings.device, embeddings.dtype)
        hidden = self.read(embeddings, row.positions, tree)

        # Each token of an answer is predicted from the one before it, and the loss is the cross-entropy.
        return self.answer_losses(hidden, row)

    def _bridged(self, features: Sequence[Tensor], tile_frames: Tensor, tile_counts: Sequence[int]) -> Tensor:
        tokens: Tensor = self.bridge(features)
        motion = getattr(self.bridge, "motion", None)
        return tokens if motion is None else tokens + motion(features, tile_frames, tile_counts)

    def _in_prompt(self, visual_tokens: Tensor, ids: Tensor, slots: Tensor) -> Tensor:
        tokens = visual_tokens.flatten(0, 1)
        if len(slots) != len(tokens):
            raise ValueError(f"The prompt has {len(slots)} places for the tiles' {len(tokens)} tokens.")
        words = self.get_input_embeddings()(ids.clamp(min=0))
        # Some bases' tokens are wider than words: the rest is added to later layers.
        words = F.pad(words, (0, tokens.shape[1] - words.shape[1]))
        return words.index_copy(0, slots, tokens.to(words.dtype))

    def visual_tokens(self, tiles: Tiles) -> Tensor:
        """uint8 [tiles, 3, size, size] → [tiles, tokens a tile, language width], each on its own."""
        return self.bridge(self.features(tiles))

    def see(
        self,
        input_ids: Tensor,
        tiles: Tiles,
        tile_frames: Tensor,
        tile_counts: Sequence[int],
        store: FeatureStore | None = None,
    ) -> tuple[Tensor, Conditioning]:
        visual_tokens = self._bridged(self.features(tiles, store), tile_frames, tile_counts)
        return self._in_prompt(visual_tokens, input_ids, visual_slots(input_ids)), {}
