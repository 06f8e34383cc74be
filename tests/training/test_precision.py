"""bf16 in one process, and what becomes of an earlier stage's small updates."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from drive_leo.checkpoints import devices
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.errors import DriveLeoError
from drive_leo.model import cpu_linear
from drive_leo.training.job import prepare_job
from drive_leo.training.launch import train
from drive_leo.training.objectives.supervised import Supervised
from drive_leo.training.recipe import load_recipe
from drive_leo.training.session import load_for_training
from tests.training.helpers import logged, rewind

PROJECTION = "language_model.model.layers.0.mlp.up_proj"


def test_bf16_follows_fp32_resumes_and_is_part_of_the_run(
    settings, reference_run, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(devices, "has_bf16", lambda device: False)
    same = settings | {"output": tmp_path / "run", "dtype": "BF16", "gradient_checkpointing": True}
    run = train("lingoqa-small", same)
    assert "only emulates bf16" in capsys.readouterr().err
    losses = logged(run)
    assert losses == pytest.approx(logged(reference_run), rel=0.03)
    assert losses != pytest.approx(logged(reference_run), abs=1e-4)
    assert {value.dtype for value in load_file(run / "adapter.safetensors").values()} == {torch.float32}
    for _ in ("finished", "unfinished"):
        for dtype in ("fp32", "auto"):
            with pytest.raises(DriveLeoError, match="dtype changed from bf16 to fp32"):
                train("lingoqa-small", same | {"dtype": dtype})
        rewind(run, 3)
    assert logged(train("lingoqa-small", same)) == losses

    rewind(shutil.copytree(reference_run, tmp_path / "auto"), 6)
    resumed = train("lingoqa-small", settings | {"output": tmp_path / "auto", "dtype": "fp32"})
    assert logged(resumed) == logged(reference_run)


class Casts(TorchDispatchMode):
    """Notes which tensors are cast, and in what dtypes matrices are multiplied."""

    def __init__(self):
        super().__init__()
        self.cast, self.products = set(), set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket is torch.ops.aten._to_copy:
            self.cast.add(args[0].untyped_storage().data_ptr())
        elif operation.overloadpacket in (
            torch.ops.aten.mm,
            torch.ops.aten.addmm,
            torch.ops.aten.convolution,
        ):
            self.products.add(args[1].dtype)
        return operation(*args, **kwargs or {})


def test_in_bf16_frozen_layers_multiply_in_bf16_and_are_never_cast(settings, monkeypatch):
    monkeypatch.setattr(
        cpu_linear, "can_pack_bf16", lambda: True
    )  # Or the encoders would emulate it in fp32.
    job = prepare_job(load_recipe("lingoqa-small", settings))
    loaded = load_for_training(job, torch.bfloat16)
    (batch,) = Supervised(job, loaded).read(job.plan[0]).batches
    with Casts() as seen:
        with torch.autocast("cpu", torch.bfloat16):
            loss = loaded.model(batch.row).loss
        loss.backward()
    layers = (each for each in loaded.model.modules() if isinstance(each, torch.nn.Linear | torch.nn.Conv2d))
    cast = {
        (each.weight.requires_grad, each.weight.untyped_storage().data_ptr() in seen.cast) for each in layers
    }
    assert (cast, seen.products) == ({(True, True), (False, False)}, {torch.bfloat16})


def next_stage(settings, earlier, **changes):
    job = prepare_job(load_recipe("lingoqa-small", settings | {"model": earlier} | changes))
    return load_for_training(job, torch.bfloat16).model


def test_an_earlier_stages_small_updates_are_kept(settings, faint_run, capsys):
    before, after = (load_model(resolve_model(each)).model for each in (settings["model"], faint_run))
    start = before.get_submodule(PROJECTION).weight.bfloat16().float()
    update = after.get_submodule(PROJECTION).weight - before.get_submodule(PROJECTION).weight
    assert ((start + update).bfloat16() == start).float().mean() > 0.9

    full = next_stage(settings, faint_run, lora_rank=0)
    assert (full.get_submodule(PROJECTION).weight - start - update).norm() < 0.02 * update.norm()
    assert all(map(torch.equal, full.bridge.parameters(), after.bridge.parameters()))

    adapted = next_stage(settings, faint_run).get_submodule(PROJECTION).float()
    assert (adapted(torch.eye(start.shape[1])).T - start - update).norm() < 0.02 * update.norm()
    assert "rounded" not in capsys.readouterr().err


def test_a_stage_that_leaves_the_language_model_frozen_carries_the_earlier_adapter(
    settings, faint_run, tmp_path
):
    same = settings | {"model": faint_run, "lora_rank": 0, "train": "bridge", "dtype": "bf16"}
    same |= {"output": tmp_path, "max_steps": 2, "save_steps": 1, "validation": None}
    losses = logged(run := train("lingoqa-small", same))
    earlier, later = (load_model(resolve_model(each)).model for each in (faint_run, run))
    assert later.get_submodule(PROJECTION).weight.equal(earlier.get_submodule(PROJECTION).weight)
    assert not all(map(torch.equal, later.bridge.parameters(), earlier.bridge.parameters()))
    rewind(run, 1)
    assert logged(train("lingoqa-small", same)) == losses


def test_a_young_adapters_term_is_not_rounded_away(settings):
    layer = next_stage(settings, settings["model"]).get_submodule(PROJECTION)
    inputs = torch.randn(1, 4000, layer.in_features).bfloat16()

    def outputs(forward):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return forward(inputs).float().flatten()

    before = outputs(layer)
    layer.lora_B.default.weight.data.normal_(std=3e-5)
    term = layer.scaling["default"] * layer.lora_B.default(layer.lora_A.default(inputs.float())).flatten()
    ours, pefts = (
        (outputs(forward) - before) @ term / (term @ term)
        for forward in (layer, type(layer).forward.__get__(layer))
    )
    assert pefts < 0.5
    assert ours.item() == pytest.approx(1, abs=0.1)
