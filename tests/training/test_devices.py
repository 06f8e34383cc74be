"""A GPU that PyTorch cannot use never means the CPU in silence."""

import pytest
import torch

from drive_leo.checkpoints.devices import choose_device
from drive_leo.errors import DriveLeoError

A_CARD = "GPU 0: NVIDIA A100-SXM4-80GB (UUID: GPU-5d)"


@pytest.mark.parametrize(
    ("listed", "variables", "message"),
    [
        (A_CARD, {}, r"has a GPU \(NVIDIA A100-SXM4-80GB\).*--device cpu"),
        ("Failed to initialize NVML: Driver/library version mismatch", {}, "driver does not match"),
        ("", {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}, "Slurm job was given a GPU"),
        ("", {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "10"}, "Slurm job was given a GPU"),
        ("No devices found.", {}, None),
        (A_CARD, {"CUDA_VISIBLE_DEVICES": ""}, None),
        (A_CARD, {"SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "0"}, None),
    ],
)
def test_auto_stops_where_a_gpu_is_meant(tmp_path, monkeypatch, listed, variables, message):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{listed}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr("os.environ", {"PATH": str(tmp_path), **variables})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert choose_device("cpu")[0].type == "cpu"
    if message is None:
        assert choose_device()[0].type == "cpu"
    else:
        with pytest.raises(DriveLeoError, match=message):
            choose_device()
