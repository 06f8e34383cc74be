"""Low-rank adapters on the language model, through PEFT."""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from drive_leo.families import BY_NAME
from drive_leo.families.family import Family
from drive_leo.model.base import SceneModel
from drive_leo.spec import Strict

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class LoraSpec(Strict):
    rank: PositiveInt
    alpha: PositiveFloat
    dropout: float = 0.0


def adapted_layers(family: Family) -> list[str]:
    return [*PROJECTIONS, *family.more_projections]


def add_adapter(model: SceneModel, lora: LoraSpec) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    targets = adapted_layers(BY_NAME[model.config.family])
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets)
    inject_adapter_in_model(config, model.language_model)


class _Carrying(nn.Linear):
    """A layer with finished adapters beside its weights, since bf16 weights would round them away."""

    down: Tensor
    up: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + F.linear(F.linear(input, self.down), self.up)


def _forward_rounding_once(module: Any, inputs: Tensor) -> Tensor:
    rows, layer, terms = inputs.flatten(0, -2), getattr(module, "base_layer", module), []
    if layer is not module:
        down = module.lora_A.default(module.lora_dropout.default(rows))
        terms.append(module.lora_B.default(down * module.scaling["default"]))
    if isinstance(layer, _Carrying):
        terms.append(F.linear(F.linear(rows, layer.down), layer.up))
    outputs: Tensor = torch.addmm(sum(terms[1:], terms[0]), rows, layer.weight.T)
    return (outputs if layer.bias is None else outputs.add(layer.bias)).view(*inputs.shape[:-1], -1)


def round_once(model: nn.Module) -> None:
    """Add each adapter's term inside its layer's product, whose sum is kept in fp32 until it is whole.

    Added afterwards, as PEFT adds it, a term below half of bf16's step leaves the rounded product as it was.
    """
    for name, module in model.named_modules():
        if hasattr(module, "lora_A") or (isinstance(module, _Carrying) and not name.endswith("base_layer")):
            module.forward = MethodType(_forward_rounding_once, module)


@torch.no_grad()
def carry_adapter(model: SceneModel) -> None:
    """Freeze the adapter into a fixed term of each layer, which leaves room for another."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "lora_A"):
            layer: Any = module.get_base_layer()
            down, up = module.lora_A.default.weight, module.lora_B.default.weight * module.scaling["default"]
            if isinstance(layer, _Carrying):
                down, up = torch.cat([layer.down, down]), torch.cat([layer.up, up], 1)
            layer.__class__ = _Carrying
            layer.register_buffer("down", down.detach(), persistent=False)
            layer.register_buffer("up", up.detach(), persistent=False)
            model.set_submodule(name, layer)
    vars(model.language_model).pop("peft_config", None)


def carries_adapter(model: nn.Module) -> bool:
    return any(isinstance(module, _Carrying) for module in model.modules())


@torch.no_grad()
def fold_adapter(model: SceneModel) -> None:
    """Add the adapter, and any that are carried, into the weights. Those become fp32, to hold the sum."""
    for layer in model.modules():
        if isinstance(layer, _Carrying):
            layer.float().weight += layer.up @ layer.down
            del layer.up, layer.down
            layer.__class__ = nn.Linear  # type: ignore[assignment]
    adapted: list[tuple[str, Any]] = [each for each in model.named_modules() if hasattr(each[1], "lora_A")]
    for name, module in adapted:
        module.float().merge()
        model.set_submodule(name, module.get_base_layer())
    vars(model.language_model).pop("peft_config", None)
