"""The dashboard loads in the background, so a notebook's own load can come at the same time."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from drive_leo.checkpoints.assembly import skeleton
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.evaluation.judges.loading import load_judge
from drive_leo.inference.loading import load_engine


@pytest.fixture
def restless_threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(usual)


def test_loads_at_once_give_what_they_give_alone(tiny_model, judge_folder, restless_threads):
    source = resolve_model(tiny_model)
    loads = [
        lambda: load_engine(tiny_model, device="cpu").describe(),
        lambda: load_engine(tiny_model, device="cpu", dtype="bf16").describe(),
        lambda: load_judge(judge_folder, "cpu").check_value(),
        lambda: load_model(source).origin,
        lambda: {(weight.device, weight.dtype) for weight in skeleton(source.config()).parameters()},
    ]
    alone = [load() for load in loads]
    with ThreadPoolExecutor(len(loads)) as pool:
        assert list(pool.map(lambda load: load(), loads * 3)) == alone * 3
    later = torch.nn.Linear(1, 1).weight
    assert (later.device.type, later.dtype) == ("cpu", torch.float32)
