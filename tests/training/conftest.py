import pytest

from drive_leo.training.launch import train
from tests.training import rewards


@pytest.fixture(scope="session")
def settings(tiny_model, tiny_scenes):
    """Two epochs of five steps. Some steps hold one scene, and one holds two questions."""
    return {
        "model": tiny_model,
        "model.frames": 2,
        "model.max_tiles": 6,
        "data": tiny_scenes,
        "validation": tiny_scenes,
        "device": "cpu",
        "batch_size": 4,
        "epochs": 1,
        "max_steps": 7,
        "learning_rate": 0.01,
        "projector_learning_rate": 0.003,
        "max_grad_norm": 1,
        "logging_steps": 1,
        "save_steps": 3,
        "turns": "stochastic",
    }


@pytest.fixture(scope="session")
def reference_run(settings, tmp_path_factory):
    """An unbroken LoRA run in one process."""
    return train("lingoqa-small", settings | {"output": tmp_path_factory.mktemp("reference") / "run"})


@pytest.fixture(scope="session")
def faint_run(settings, tmp_path_factory):
    """A LoRA run whose updates are mostly too small for bf16 weights to show."""
    faint = {"learning_rate": 1e-5, "max_steps": 2, "validation": None}
    return train("lingoqa-small", settings | faint | {"output": tmp_path_factory.mktemp("faint") / "run"})


@pytest.fixture(scope="session")
def grpo_settings(tiny_model, tiny_scenes):
    """Four steps of four questions, for `grpo-small`."""
    model = {"model": tiny_model, "model.frames": 1, "model.max_tiles": 1, "model.max_new_tokens": 3}
    steps = {"batch_size": 4, "max_steps": 4, "logging_steps": 2, "save_steps": 1, "keep_checkpoints": 4}
    method = {"rewards": f"{rewards.__file__}:Varied", "group_size": 4, "kl": 0.1, "learning_rate": 0.01}
    return model | steps | method | {"data": tiny_scenes, "device": "cpu"}
