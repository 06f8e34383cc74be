"""A bare language model. It has never seen a picture, so it learns Leo's own marks for one, as text."""

from drive_leo.families.family import Family

FAMILY = Family(
    name="text",
    title="or a bare Llama, Qwen2 or Qwen3",
    unshuffle=lambda config: 1,
    projector_kind="mlp",
    language="model",
    encoder="",
    projector="",
)
