"""InternVL 2.5, 3 and 3.5: the base of the paper's Leo."""

from drive_leo.families.family import Family

FAMILY = Family(
    name="internvl",
    title="InternVL",
    unshuffle=lambda config: round(1 / config.downsample_ratio),
    projector_kind="mlp",
    language="model.language_model",
    encoder="model.vision_tower",
    projector="model.multi_modal_projector",
    image_options=lambda layout, budget: {"crop_to_patches": True, "min_patches": 1, "max_patches": budget},
)
