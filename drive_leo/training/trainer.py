"""transformers' Trainer, taught to follow the step plan, to stop on any fault and to save atomically."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainingArguments

from drive_leo.checkpoints.loading import LoadedModel, load_trained_weights
from drive_leo.checkpoints.saving import names_to_save, save_model
from drive_leo.errors import DriveLeoError, first_line
from drive_leo.files import read_json, write_json
from drive_leo.prompts.trees import to_device
from drive_leo.training.job import Job
from drive_leo.training.loader import Row, Share, ShareLoader
from drive_leo.training.plan import StepPlan
from drive_leo.training.run_folder import STATE_NAME, RunFolder
from drive_leo.training.zero import whole

_UNLOGGED_NAME = "unlogged_losses.json"


def training_arguments(job: Job, device: torch.device, dtype: torch.dtype) -> Any:
    recipe = job.recipe
    arguments = TrainingArguments(
        output_dir=recipe.output,
        # To the Trainer a whole step is one item, so that it neither batches nor accumulates.
        per_device_train_batch_size=1,
        max_steps=len(job.plan),
        learning_rate=recipe.learning_rate,
        lr_scheduler_type="constant_with_warmup" if recipe.schedule == "constant" else recipe.schedule,
        warmup_steps=math.ceil(recipe.warmup_ratio * len(job.plan)) if len(job.plan) > 1 else 0,
        max_grad_norm=recipe.max_grad_norm,
        bf16=dtype == torch.bfloat16,
        use_cpu=device.type == "cpu",
        deepspeed=job.deepspeed,
        ddp_backend="gloo" if device.type == "cpu" and (job.ranks > 1 or job.deepspeed) else None,
        # A trained encoder has weights, such as a mask token, that a tile never reaches.
        ddp_find_unused_parameters=any(part.startswith("encoder") for part in recipe.train),
        ddp_broadcast_buffers=False,
        logging_nan_inf_filter=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        seed=recipe.seed,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # One process is one GPU, never DataParallel.
    return arguments


class SceneTrainer(Trainer):
    def __init__(self, job: Job, loaded: LoadedModel, arguments: Any) -> None:
        super().__init__(model=loaded.model, args=arguments)
        self.remove_callback(PrinterCallback)
        self.job, self.loaded = job, loaded
        self.folder = RunFolder(job.recipe.output)
        self.unlogged_losses: list[float] = []
        self._questions, self._clock = 0, time.monotonic()

    def _loader(self, plan: StepPlan) -> ShareLoader:
        rank, budget = self.args.process_index, self.job.recipe.micro_batch_tokens
        return ShareLoader(plan, self.loaded.processor, rank, self.args.world_size, budget)

    def get_train_dataloader(self) -> ShareLoader:
        return self._loader(self.job.plan)

    def get_resumed_dataloader(self, dataloader: ShareLoader, num_batches: int) -> ShareLoader:
        return dataloader.starting_at(num_batches)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        recipe = self.job.recipe
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                rate = (name.startswith("bridge.") and recipe.projector_learning_rate) or recipe.learning_rate
                groups.setdefault((rate, recipe.weight_decay * (parameter.ndim > 1)), []).append(parameter)
        self.optimizer = torch.optim.AdamW(
            [
                {"params": parameters, "lr": rate, "weight_decay": decay}
                # The rate that is logged is the first group's.
                for (rate, decay), parameters in sorted(
                    groups.items(), key=lambda g: g[0][0] != recipe.learning_rate
                )
            ],
            betas=recipe.adam_betas,
            fused=None if self.job.deepspeed else True,
        )
        return self.optimizer

    def total(self, value: float) -> float:
        """The sum over all ranks."""
        if self.args.world_size == 1:
            return value
        summed = torch.tensor(value, dtype=torch.float32, device=self.args.device)
        dist.all_reduce(summed)
        return float(summed)

    def _stop_together(self, problem: str | None) -> None:
        """If any rank has a problem, all raise it, so that none waits for another."""
        if self.total(float(problem is not None)):
            problems = [problem] * self.args.world_size
            if self.args.world_size > 1:
                dist.all_gather_object(problems, problem)
            raise DriveLeoError(next(each for each in problems if each))

    def _summed_loss(self, model: Any, row: Row) -> Tensor:
        losses = model(**to_device(row.inputs, self.args.device)).token_losses
        finite = losses[: len(row.scenes)].isfinite().tolist()
        self._stop_together(
            None
            if all(finite)
            else f"The loss is not finite at step {self.state.global_step + 1}, on scene "
            f"{row.scenes[finite.index(False)]!r}; look at that scene, or lower learning_rate."
        )
        counted: Tensor = losses[: len(row.scenes)].sum()
        return counted

    @contextmanager
    def _within_memory(self, rows: list[Row]) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not any(
                words in str(error) for words in ("out of memory", "can't allocate memory")
            ):
                raise
            largest = max(rows, key=lambda row: len(row.inputs["input_ids"]))
            raise DriveLeoError(
                f"Out of memory at step {self.state.global_step + 1}, with up to "
                f"{len(largest.inputs['input_ids']):,} tokens at once "
                f"(scene {(largest.scenes or ['none'])[0]!r}); "
                "lower micro_batch_tokens or model.max_tiles, "
                "or set gradient_checkpointing=true or deepspeed=zero3."
            ) from None

    def training_step(self, model: Any, inputs: dict[str, Share], num_items_in_batch: Any = None) -> Tensor:
        """Backpropagate the mean loss over the whole step's answer tokens, a micro-batch at a time."""
        share = inputs["share"]
        self._stop_together(share.problem)
        model.train()
        torch.manual_seed(hash((self.args.seed, self.state.global_step, self.args.process_index)) % 2**63)
        loss = 0.0
        for row in share.rows:
            last = row is share.rows[-1]
            # DeepSpeed takes its optimizer step inside the backward pass that this marks.
            self.accelerator.sync_gradients = last
            quiet = nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model)
            with quiet, self._within_memory(share.rows):
                part = self._summed_loss(model, row) / share.labels
                # Gradients are averaged over ranks, and these parts must add up.
                self.accelerator.backward(part * self.args.world_size)
            loss += part.item()
        self.unlogged_losses.append(self.total(loss))
        self._questions += share.questions
        return torch.tensor(self.unlogged_losses[-1], device=self.args.device)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.state.epoch = self.job.plan.epochs_after(self.state.global_step)
        if "loss" in logs:
            # The Trainer's own mean starts afresh on resuming, and would differ from an unbroken run's.
            logs["loss"] = sum(self.unlogged_losses) / len(self.unlogged_losses)
            logs["seconds"] = time.monotonic() - self._clock
            logs["questions_per_second"] = self._questions / logs["seconds"]
            self.unlogged_losses, self._questions, self._clock = [], 0, time.monotonic()
        super().log(logs, start_time)

    @torch.no_grad()
    def evaluate(self, **unused: Any) -> dict[str, float]:
        """Log the mean loss over the validation file's answer tokens."""
        if self.job.validation_plan is None:
            return {}
        self.model_wrapped.eval()
        loss, labels = 0.0, 0
        for item in self._loader(self.job.validation_plan):
            share = item["share"]
            self._stop_together(share.problem)
            with self._within_memory(share.rows):
                loss += sum(self._summed_loss(self.model_wrapped, row).item() for row in share.rows)
            labels += share.labels
        metrics = {"eval_loss": self.total(loss) / labels}
        self.log(metrics)
        return metrics

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Save the model and the Trainer's state in the staging folder, for the caller to add to."""
        main, staging = self.is_world_process_zero(), self.folder.staging
        values = {name: whole(self.model.get_parameter(name), main) for name in names_to_save(self.loaded)}
        weights = {name: value for name, value in values.items() if value is not None}
        broken = next((name for name, value in weights.items() if not value.isfinite().all()), None)
        self._stop_together(
            broken and f"{broken} is not finite after step {self.state.global_step}; lower learning_rate."
        )
        try:
            if main:
                save_model(self.loaded, staging, weights)
                self.state.save_to_json(str(staging / STATE_NAME))
            self.accelerator.wait_for_everyone()
            yield staging
            self.accelerator.wait_for_everyone()
        except (OSError, RuntimeError, SafetensorError) as error:
            raise DriveLeoError(
                f"Could not save step {self.state.global_step} in output={self.folder.path} "
                f"({first_line(error)[:120]}); free some disk space and run the same command again."
            ) from None

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with self.staging() as staging:
            self._save_optimizer_and_scheduler(str(staging))
            if self.is_world_process_zero():
                write_json(staging / _UNLOGGED_NAME, self.unlogged_losses)
        if self.is_world_process_zero():
            self.folder.commit_checkpoint(self.state.global_step, self.job.recipe.keep_checkpoints)
        self.accelerator.wait_for_everyone()

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        load_trained_weights(self.loaded.model, Path(checkpoint))

    def _load_rng_state(self, checkpoint: str) -> None:
        """Each step seeds itself, so there is no state to restore."""

    def train_from(self, checkpoint: Path | None) -> None:
        self.unlogged_losses = read_json(checkpoint / _UNLOGGED_NAME) if checkpoint else []
        self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
