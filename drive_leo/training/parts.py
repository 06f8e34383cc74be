"""Choosing which parts of a model learn."""

from torch import nn

from drive_leo.checkpoints.lora import LoraSpec, add_adapter
from drive_leo.errors import DriveLeoError
from drive_leo.model.base import SceneModel
from drive_leo.training.recipe import Recipe


def unfreeze(model: SceneModel, recipe: Recipe) -> LoraSpec | None:
    """Leave only the recipe's parts trainable, and give the language model its adapter if it has one."""
    parts: dict[str, nn.Module] = {
        model.bridge_name: model.bridge,
        "bridge": model.bridge,
        "language": model.language_model,
        "encoders": model.encoders,
        **{f"encoder{number}": encoder for number, encoder in enumerate(model.encoders, 1)},
    }
    if unknown := [name for name in recipe.train if name not in parts]:
        raise DriveLeoError(
            f"train names {unknown[0]!r}, which this model lacks; choose from {', '.join(parts)}."
        )
    model.requires_grad_(False)
    lora = None
    if recipe.lora_rank:
        alpha = recipe.lora_alpha or 2 * recipe.lora_rank
        lora = LoraSpec(rank=recipe.lora_rank, alpha=alpha, dropout=recipe.lora_dropout)
        add_adapter(model, lora)
    for name in recipe.train:
        if not (lora and name == "language"):
            parts[name].requires_grad_(True)
    return lora


def checkpoint_activations(model: SceneModel) -> None:
    """Recompute each layer's activations in the backward pass, wherever one passes through."""
    trained_encoders = [encoder.backbone for encoder in model.encoders if not encoder.frozen]
    for part in (model.language_model, *trained_encoders):
        if part.supports_gradient_checkpointing:
            part.activation_checkpointing_enable({"use_reentrant": False})
