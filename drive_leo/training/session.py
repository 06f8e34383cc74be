"""One rank's part in a run, from loading the model to saving it."""

import copy
import os
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version

import torch

from drive_leo.checkpoints.devices import choose_device
from drive_leo.checkpoints.loading import LoadedModel, load_model
from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify
from drive_leo.training.callbacks import Display, Schedule
from drive_leo.training.job import Job
from drive_leo.training.parts import checkpoint_activations, unfreeze
from drive_leo.training.run_folder import RunFolder
from drive_leo.training.summary import plot_losses, write_model_card
from drive_leo.training.trainer import SceneTrainer, training_arguments
from drive_leo.training.zero import start_deepspeed


def load_for_training(job: Job, dtype: torch.dtype) -> LoadedModel:
    loaded = load_model(job.source, dtype)
    model = loaded.model
    torch.manual_seed(job.recipe.seed)
    loaded.lora = unfreeze(model, job.recipe)
    if next(model.bridge.parameters()).requires_grad:
        loaded.untrained = ()
    if job.deepspeed is None:
        # Small updates would vanish in bf16. DeepSpeed keeps fp32 copies of its own.
        for parameter in model.parameters():
            parameter.data = parameter.data.float() if parameter.requires_grad else parameter.data
    if job.recipe.gradient_checkpointing:
        checkpoint_activations(model)
    return loaded


def run_rank(job: Job, rank: int = 0) -> None:
    folder = RunFolder(job.recipe.output)
    device, dtype = choose_device(job.recipe.device)
    if device.type == "cpu":
        # accelerate imports DeepSpeed wherever it is installed, and that would look for a GPU.
        os.environ["DS_ACCELERATOR"] = "cpu"
    if job.deepspeed:
        start_deepspeed(on_cpu=device.type == "cpu")
    with folder.held() if rank == 0 else nullcontext():
        # Before the arguments exist, since they would make transformers shard each source as it loads.
        loaded = load_for_training(job, dtype)
        identity = job.identity | {"start_weights": loaded.weights, "precision": str(dtype)}
        folder.check(identity)
        if folder.finished:
            return
        checkpoint = next(reversed(folder.checkpoints()), None)
        # The Trainer fills the word "auto" in, in place.
        arguments = training_arguments(replace(job, deepspeed=copy.deepcopy(job.deepspeed)), device, dtype)
        trainer = SceneTrainer(job, loaded, arguments)
        schedule = Schedule(trainer)
        trainer.add_callback(schedule)
        trainer.accelerator.wait_for_everyone()
        if rank == 0:
            versions = {name: version(name) for name in ("torch", "transformers", "accelerate")}
            recipe = job.recipe.model_dump(mode="json")
            folder.write_record({"recipe": recipe, "identity": identity, "versions": versions})
            trainer.add_callback(Display())
            if checkpoint:
                notify(f"Resuming from {checkpoint.name}")
        with schedule.catching_signals():
            trainer.train_from(checkpoint)
            if trainer.state.global_step < len(job.plan):
                raise DriveLeoError(
                    f"Stopped by a signal, after saving checkpoint-{trainer.state.global_step} "
                    f"in {folder.path}; run the same command to go on."
                )
            with trainer.staging() as staging:
                if rank == 0:
                    plot_losses(trainer.state.log_history, staging / "loss.png")
                    write_model_card(job, loaded, trainer.state.log_history, staging / "README.md")
            if rank == 0:
                folder.commit_model()
