"""Leo: each tile goes through every encoder, and their merged tokens stand in the prompt."""

from collections.abc import Sequence

from torch import Tensor

from drive_leo.model.base import Conditioning, SceneModel
from drive_leo.model.config import DriveLeoConfig
from drive_leo.model.fusion import FUSIONS
from drive_leo.spec import VISUAL_TOKEN


class Leo(SceneModel):
    bridge_name = "projectors"

    def __init__(self, config: DriveLeoConfig) -> None:
        super().__init__(config)
        self.bridge = FUSIONS[config.fusion](
            [encoder.width for encoder in self.encoders],
            [encoder.projector for encoder in config.encoder_configs()],
            config.merge,
            self.language_model.config.hidden_size,
        )
        self.post_init()

    def visual_tokens(self, tiles: Tensor) -> Tensor:
        """uint8 [tiles, 3, size, size] → [tiles, tokens a tile, language width]."""
        return self.bridge(self.features(tiles))

    def see(
        self, input_ids: Tensor, tiles: Tensor, tile_frames: Tensor, tile_counts: Sequence[int]
    ) -> tuple[Tensor, Conditioning]:
        slots = (input_ids == VISUAL_TOKEN).nonzero()[:, 0]
        expected = len(tiles) * self.config.layout().tokens_per_tile
        if len(slots) != expected:
            raise ValueError(f"The prompt has {len(slots)} places for the tiles' {expected} tokens.")
        embeddings = self.get_input_embeddings()(input_ids.clamp(min=0))
        if expected:
            tokens = self.visual_tokens(tiles).flatten(0, 1)
            embeddings = embeddings.index_copy(0, slots, tokens.to(embeddings.dtype))
        return embeddings, {}
