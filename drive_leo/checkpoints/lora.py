"""Low-rank adapters on the language model, through PEFT."""

from pydantic import PositiveFloat, PositiveInt

from drive_leo.model.base import SceneModel
from drive_leo.spec import Strict

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class LoraSpec(Strict):
    rank: PositiveInt
    alpha: PositiveFloat
    dropout: float = 0.0


def add_adapter(model: SceneModel, lora: LoraSpec) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=PROJECTIONS
    )
    inject_adapter_in_model(config, model.language_model)


def fold_adapter(model: SceneModel) -> None:
    """Add the adapter into the weights and remove it."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "lora_A"):
            module.merge()
            model.set_submodule(name, module.get_base_layer())
    del model.language_model.peft_config
