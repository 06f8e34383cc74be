"""One rank's part in a run, from loading the model to saving it."""

import copy
import os
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version

import torch

from drive_leo.checkpoints.devices import choose_device
from drive_leo.checkpoints.loading import LoadedModel, load_model
from drive_leo.launch.signals import Stopped
from drive_leo.progress import notify
from drive_leo.training.callbacks import Best, Display, Schedule
from drive_leo.training.failures import within_memory
from drive_leo.training.job import Job
from drive_leo.training.parts import checkpoint_activations, unfreeze
from drive_leo.training.precision import mix_precision
from drive_leo.training.reporting import reporting
from drive_leo.training.run_folder import RunFolder
from drive_leo.training.summary import plot_losses, write_model_card
from drive_leo.training.trainer import SceneTrainer, training_arguments
from drive_leo.training.zero import loading_whole, start_deepspeed


def load_for_training(job: Job, dtype: torch.dtype) -> LoadedModel:
    with loading_whole():
        loaded = load_model(job.source, dtype, carry=bool(job.recipe.lora_rank))
    model = loaded.model
    torch.manual_seed(job.recipe.seed)
    loaded.lora = unfreeze(model, job.recipe)
    if next(model.bridge.parameters()).requires_grad:
        loaded.untrained = ()
    rounded = mix_precision(model, job) if dtype == torch.bfloat16 else 0
    if rounded and os.environ.get("RANK", "0") == "0":
        notify(
            f"note: {rounded:,} weights of {job.recipe.model} stay frozen in this run and are rounded to "
            "bf16, which loses their smallest updates; to keep those, train them too, or set dtype=fp32."
        )
    if job.recipe.gradient_checkpointing:
        checkpoint_activations(model)
    return loaded


def run_rank(job: Job, rank: int = 0) -> SceneTrainer | None:
    """Returns the trainer, unless the run turned out to be finished."""
    folder = RunFolder(job.recipe.output)
    device, dtype = choose_device(job.recipe.device, job.recipe.dtype)
    if device.type == "cpu":
        # accelerate imports DeepSpeed wherever it is installed, and that would look for a GPU.
        os.environ["DS_ACCELERATOR"] = "cpu"
    if job.deepspeed:
        start_deepspeed(on_cpu=device.type == "cpu")
    with folder.held() if rank == 0 else nullcontext(), within_memory("with the weights and the optimizer"):
        loaded = load_for_training(job, dtype)
        identity = job.identity | {"start_weights": loaded.weights, "precision": str(dtype)}
        folder.check(identity)
        if folder.finished:
            return None
        # The Trainer fills the word "auto" in, in place.
        arguments = training_arguments(replace(job, deepspeed=copy.deepcopy(job.deepspeed)), device, dtype)
        trainer = SceneTrainer(job, loaded, arguments)
        trainer.accelerator.wait_for_everyone()
        if rank == 0:
            versions = {name: version(name) for name in ("torch", "transformers", "accelerate")}
            recipe = job.recipe.model_dump(mode="json")
            folder.write_record({"recipe": recipe, "identity": identity, "versions": versions})
        with reporting(job.recipe.report_to):
            _train(trainer, rank == 0)
    return trainer


def _train(trainer: SceneTrainer, first: bool) -> None:
    job, folder = trainer.job, trainer.folder
    checkpoint = next(reversed(folder.checkpoints()), None)
    if checkpoint and first:
        notify(f"Resuming from {checkpoint.name}")
    best, schedule = Best(trainer), Schedule(trainer)
    for callback in (*[Display()] * first, best, schedule):
        trainer.add_callback(callback)
    with schedule.catching_signals():
        trainer.train_from(checkpoint)
        step, history = trainer.state.global_step, trainer.state.log_history
        if step < len(job.plan) and not best.out_of_patience:
            raise Stopped(
                f"Stopped by a signal, after saving checkpoint-{step} in {folder.path}; "
                "run the same command to go on."
            )
        with trainer.staging(then=folder.commit_model) as staging:
            if first:
                plot_losses(history, staging / "loss.png")
                write_model_card(job, trainer.loaded, history, staging / "README.md")
    if trainer.total(float(trainer.signalled)):
        raise Stopped(f"Stopped by a signal, after finishing {folder.path}; run the same command to go on.")
