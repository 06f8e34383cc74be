"""One rank's part in a run, from loading the model to saving it."""

import os
from contextlib import nullcontext
from importlib.metadata import version

import torch
from accelerate.utils import gather_object

from drive_leo.checkpoints.devices import choose_device
from drive_leo.checkpoints.loading import LoadedModel, load_model
from drive_leo.checkpoints.manifest import read_manifest
from drive_leo.errors import DriveLeoError
from drive_leo.launch.signals import Stopped
from drive_leo.progress import notify
from drive_leo.storage.files import writing_to
from drive_leo.training.callbacks import Best, Display, Schedule
from drive_leo.training.failures import within_memory
from drive_leo.training.job import TrainingJob
from drive_leo.training.parts import checkpoint_activations, unfreeze
from drive_leo.training.precision import mix_precision
from drive_leo.training.reporting import reporting
from drive_leo.training.run_folder import RunFolder
from drive_leo.training.summary import plot_losses, write_model_card
from drive_leo.training.trainer import SceneTrainer, training_arguments
from drive_leo.training.zero import loading_whole, start_deepspeed


def load_for_training(job: TrainingJob, dtype: torch.dtype) -> LoadedModel:
    begun = [read_manifest(each) for each in RunFolder(job.recipe.output).checkpoints()[-1:]]
    # An earlier adapter stays apart from weights that stay in bf16, unless this run has saved them whole.
    stays_frozen = bool(job.recipe.lora_rank) or "language" not in job.recipe.train
    with loading_whole():
        loaded = load_model(job.source, dtype, carry=stays_frozen and all(each.origin for each in begun))
    model, loaded.processor = loaded.model, job.fitted(loaded.processor)
    torch.manual_seed(job.recipe.seed)
    loaded.lora = unfreeze(model, job.recipe)
    if next(model.bridge.parameters()).requires_grad:
        loaded.untrained = ()
    rounded = mix_precision(model, job) if dtype == torch.bfloat16 else 0
    if rounded and job.rank == 0:
        notify(
            f"note: {rounded:,} weights of {job.recipe.model} stay frozen in this run and are rounded to "
            "bf16, which loses their smallest updates; to keep those, train them too, or set dtype=fp32."
        )
    if job.recipe.gradient_checkpointing:
        checkpoint_activations(model)
    return loaded


def run_rank(job: TrainingJob) -> SceneTrainer | None:
    """Returns the trainer, unless the run turned out to be finished."""
    folder = RunFolder(job.recipe.output)
    device, dtype = choose_device(job.recipe.device, job.recipe.dtype)
    if device.type == "cpu":
        # accelerate imports DeepSpeed wherever it is installed, and that would look for a GPU.
        os.environ["DS_ACCELERATOR"] = "cpu"
    if job.deepspeed:
        start_deepspeed(on_cpu=device.type == "cpu")
    with (
        writing_to(folder.path),
        folder.held() if job.rank == 0 else nullcontext(),
        within_memory("with the weights and the optimizer"),
    ):
        loaded = load_for_training(job, dtype)
        identity = job.identity | {"start_weights": loaded.weights, "precision": str(dtype)}
        folder.check(identity)
        if folder.finished:
            return None
        trainer = SceneTrainer(job, loaded, training_arguments(job, device, dtype))
        trainer.accelerator.wait_for_everyone()
        if job.rank == 0:
            versions = {name: version(name) for name in ("torch", "transformers", "accelerate")}
            recipe = job.recipe.model_dump(mode="json")
            folder.write_record({"recipe": recipe, "identity": identity, "versions": versions})
        with reporting(job.recipe.report_to):
            _train(trainer)
    return trainer


def _train(trainer: SceneTrainer) -> None:
    job, folder, first = trainer.job, trainer.folder, trainer.job.rank == 0
    checkpoint = next(reversed(folder.checkpoints()), None)
    if checkpoint and first:
        notify(f"Resuming from {checkpoint.name}")
    best, schedule = Best(trainer), Schedule(trainer)
    for callback in (*[Display()] * first, best, schedule):
        trainer.add_callback(callback)
    with schedule.catching_signals():
        trainer.train_from(checkpoint)
        step, history = trainer.state.global_step, trainer.state.log_history
        dead_end = trainer.objective.dead_end()
        if step < len(job.plan) and not best.out_of_patience:
            if dead_end:
                raise DriveLeoError(
                    f"{dead_end} The model so far is in {folder.path / f'checkpoint-{step}'}; to go on "
                    "all the same, raise signal_patience."
                )
            raise Stopped(
                f"Stopped by a signal, after saving checkpoint-{step} in {folder.path}; "
                "run the same command to go on."
            )
        if dead_end and first:
            notify(f"note: {dead_end}")
        with trainer.staging(then=folder.commit_model) as staging:
            if first:
                plot_losses(history, staging / "loss.png")
                write_model_card(job, trainer.loaded, history, staging / "README.md")
    if any(gather_object([trainer.signalled])):
        raise Stopped(f"Stopped by a signal, after finishing {folder.path}; run the same command to go on.")
