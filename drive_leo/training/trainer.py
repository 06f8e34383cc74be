"""transformers' Trainer, taught to follow the step plan, to stop on any fault and to save atomically."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import broadcast_object_list, gather_object
from torch import Tensor
from transformers import PrinterCallback, Trainer, TrainingArguments

from drive_leo.checkpoints.loading import LoadedModel, load_trained_weights
from drive_leo.checkpoints.saving import names_to_save, save_model
from drive_leo.errors import DriveLeoError
from drive_leo.storage.files import read_json, write_json
from drive_leo.training.failures import saving, stop_together, within_memory
from drive_leo.training.job import TrainingJob
from drive_leo.training.loader import StepLoader
from drive_leo.training.objectives.grpo import Grpo
from drive_leo.training.objectives.objective import Objective, Share
from drive_leo.training.objectives.supervised import Supervised
from drive_leo.training.planning.plan import StepPlan
from drive_leo.training.run_folder import STATE_NAME, RunFolder
from drive_leo.training.validation import answer_scenes, validation_score
from drive_leo.training.zero import set_master_weights, shard_weights, whole

_UNLOGGED_NAME = "unlogged_losses.json"


def training_arguments(job: TrainingJob, device: torch.device, dtype: torch.dtype) -> Any:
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
        deepspeed=deepcopy(job.deepspeed),  # The Trainer fills the word "auto" in, in place.
        ddp_backend="gloo" if device.type == "cpu" and (job.ranks > 1 or job.deepspeed) else None,
        # A trained encoder has weights, such as a mask token, that a tile never reaches.
        ddp_find_unused_parameters=any(part.startswith("encoder") for part in recipe.train),
        ddp_broadcast_buffers=False,
        logging_nan_inf_filter=False,
        logging_strategy="no",
        save_strategy="no",
        run_name=Path(recipe.output).resolve().name,
        disable_tqdm=True,
        seed=recipe.seed,
    )
    arguments._n_gpu = min(arguments.n_gpu, 1)  # One process is one GPU, never DataParallel.
    arguments.report_to = list(recipe.report_to)  # Left to itself, it adds some that it finds.
    return arguments


class SceneTrainer(Trainer):
    control: Any

    def __init__(self, job: TrainingJob, loaded: LoadedModel, arguments: Any) -> None:
        super().__init__(model=loaded.model, args=arguments)
        self.remove_callback(PrinterCallback)
        self.job, self.loaded = job, loaded
        self.objective: Objective = (
            Grpo(job, loaded, arguments.device) if job.recipe.method == "grpo" else Supervised(job, loaded)
        )
        self.folder = RunFolder(job.recipe.output)
        self.unlogged_losses: list[float] = []
        self.signalled = self.any_rank_signalled = False
        self.seconds_to_save = 0.0
        self._dtype = torch.bfloat16 if arguments.bf16 else torch.float32
        self._questions, self._clock = 0, time.monotonic()

    def get_train_dataloader(self) -> StepLoader:
        return StepLoader(self.job.plan, self.objective.read)

    def get_resumed_dataloader(self, dataloader: StepLoader, num_batches: int) -> StepLoader:
        # A resumed run's patience may be spent before its first step.
        return replace(
            dataloader, start=len(dataloader) if self.control.should_training_stop else num_batches
        )

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        recipe = self.job.recipe
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                rate = (name.startswith("bridge.") and recipe.projector_learning_rate) or recipe.learning_rate
                shape = getattr(parameter, "ds_shape", parameter.shape)  # A sharded one's own is flat.
                groups.setdefault((rate, recipe.weight_decay * (len(shape) > 1)), []).append(parameter)
        self.optimizer = torch.optim.AdamW(
            [
                {"params": parameters, "lr": rate, "weight_decay": decay}
                # The rate that is logged is the first group's.
                for (rate, decay), parameters in sorted(
                    groups.items(), key=lambda g: g[0][0] != recipe.learning_rate
                )
            ],
            betas=recipe.adam_betas,
            # On the host, where an offloaded optimizer runs, the unfused one is eight times as slow.
            fused=True if self.job.deepspeed is None or self.job.offloads_optimizer else None,
        )
        return self.optimizer

    def _confer(self, share: Share, losses: list[Tensor]) -> float:
        """The step's loss, summed over all ranks. This is where they learn of any fault or signal."""
        own = torch.cat(losses).detach()
        flags = torch.tensor([share.problem is not None, self.signalled], dtype=own.dtype)
        news = torch.cat([own.sum()[None], flags.to(own.device, non_blocking=True)])
        if self.args.world_size > 1:
            dist.all_reduce(news)
        loss, problems, signals = news.tolist()
        self.any_rank_signalled = signals > 0
        if problems or not math.isfinite(loss):
            scenes = [scene for batch in share.batches for scene in batch.scenes]
            culprits = (
                f"The loss is not finite at step {self.state.global_step + 1}, on scene {scene!r}; "
                "look at that scene, or lower learning_rate."
                for scene, finite in zip(scenes, own.isfinite().tolist(), strict=True)
                if not finite
            )
            stop_together(share.problem or next(culprits, None))
        return float(loss)

    def _running(self, share: Share) -> AbstractContextManager[None]:
        if not share.batches:
            raise DriveLeoError(share.problem)
        largest = max(share.batches, key=lambda batch: len(batch.row.ids))
        return within_memory(
            f"at step {self.state.global_step + 1}, with up to {len(largest.row.ids):,} tokens "
            f"at once (scene {(largest.scenes or ['none'])[0]!r})"
        )

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Backpropagate the mean loss over the whole step's answer tokens, a micro-batch at a time."""
        with self.objective.share(inputs["read"], self.state.global_step + 1) as share:
            self._backpropagate(model, share)
        self._questions += share.questions
        return torch.full((), self.unlogged_losses[-1], device=self.args.device)

    def _backpropagate(self, model: Any, share: Share) -> None:
        model.train()
        torch.manual_seed(hash((self.args.seed, self.state.global_step, self.args.process_index)) % 2**63)
        losses = []
        with self._running(share):
            for batch in share.batches:
                last = batch is share.batches[-1]
                # DeepSpeed takes its optimizer step inside the backward pass that this marks.
                self.accelerator.sync_gradients = last
                with nullcontext() if last or self.is_deepspeed_enabled else self.accelerator.no_sync(model):
                    part = self.objective.token_losses(model, batch)
                    losses.append(part.detach())
                    if last:
                        self.unlogged_losses.append(self._confer(share, losses) / share.labels)
                    # Gradients are averaged over ranks, and these parts must add up.
                    self.accelerator.backward(part.sum() / share.labels * self.args.world_size)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> float:
        """A finite loss can have a gradient that is not. DeepSpeed would skip the step without a word."""
        skipped = self.accelerator.optimizer_step_was_skipped
        norm = math.inf if skipped else float(super()._get_grad_norm(model, grad_norm))
        if not 0 <= norm < math.inf:
            raise DriveLeoError(
                f"The gradient is not finite at step {self.state.global_step + 1}; lower learning_rate."
            )
        return norm

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.state.epoch = self.job.plan.epochs_after(self.state.global_step)
        if "loss" in logs:
            # The Trainer's own mean starts afresh on resuming, and would differ from an unbroken run's.
            logs["loss"] = sum(self.unlogged_losses) / len(self.unlogged_losses)
            logs |= self.objective.logs()
            logs["seconds"] = time.monotonic() - self._clock
            logs["questions_per_second"] = self._questions / logs["seconds"]
            self.unlogged_losses, self._questions, self._clock = [], 0, time.monotonic()
        super().log(logs, start_time)

    @torch.no_grad()
    def evaluate(self, **unused: Any) -> dict[str, float]:
        """Log the mean loss over the validation file's answer tokens, and the metric of `keep_best`."""
        if self.job.validation_plan is None:
            return {}
        self.model_wrapped.eval()
        supervised = Supervised(self.job, self.loaded)
        loss, labels, began = 0.0, 0, time.monotonic()
        for item in StepLoader(self.job.validation_plan, supervised.read):
            share = item["read"]
            with self._running(share):
                loss += self._confer(
                    share, [supervised.token_losses(self.model_wrapped, batch) for batch in share.batches]
                )
            labels += share.labels
        metrics = {"eval_loss": loss / labels}
        if metric := self.job.recipe.metric:
            metrics[f"eval_{metric}"] = self._score_answers(self.job.validation_plan)
        metrics["eval_seconds"] = time.monotonic() - began
        self._clock += metrics["eval_seconds"]  # The logged speed is that of training.
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _score_answers(self, plan: StepPlan) -> float:
        """Each rank answers its share of the scenes, and the first scores them all."""
        planned = {group.scene.id: group.scene for step in plan for group in step}
        scenes = list(planned.values())[self.args.process_index :: self.args.world_size]
        # Ranks decode different amounts, so they cannot lend each other shards: each loads the model whole.
        with (
            self.staging(then=self.folder.clear_staging)
            if self.job.shards_weights
            else nullcontext() as saved
        ):
            answers = answer_scenes(self.loaded, saved, scenes, self.args.device, self._dtype)
        shares = gather_object([answers])
        main = self.is_world_process_zero()
        everyones = {key: answer for share in shares for key, answer in share.items()}
        value = validation_score(self.job, everyones, str(self.args.device)) if main else None
        return float(broadcast_object_list([value])[0])

    @contextmanager
    def staging(self, then: Callable[[], None] | None = None) -> Iterator[Path]:
        """Save the model and the Trainer's state in the staging folder, for the caller to add to.

        When every rank has done so, the first calls `then`.
        """
        with saving(self.state.global_step, self.folder.path):
            self._stage_model()
            self.accelerator.wait_for_everyone()
            yield self.folder.staging
            self.accelerator.wait_for_everyone()
            if then and self.is_world_process_zero():
                then()
            self.accelerator.wait_for_everyone()

    def _stage_model(self) -> None:
        main = self.is_world_process_zero()
        values = {name: whole(self.model.get_parameter(name), main) for name in names_to_save(self.loaded)}
        weights = {name: value for name, value in values.items() if value is not None}
        broken = next((name for name, value in weights.items() if not value.isfinite().all()), None)
        stop_together(
            broken and f"{broken} is not finite after step {self.state.global_step}; lower learning_rate."
        )
        if main:
            save_model(self.loaded, self.folder.staging, weights)
            self.state.save_to_json(str(self.folder.staging / STATE_NAME))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, keep, began = self.state.global_step, self.job.recipe.keep_checkpoints, time.monotonic()
        with self.staging(then=lambda: self.folder.commit_checkpoint(step, keep)) as staging:
            self._save_optimizer_and_scheduler(str(staging))
            if self.is_world_process_zero():
                write_json(staging / _UNLOGGED_NAME, self.unlogged_losses)
                self.objective.save(staging)
        self.seconds_to_save = time.monotonic() - began

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, checkpoint: str | None) -> Any:
        if self.job.deepspeed is None:
            return super()._prepare_for_training(max_steps, train_dataloader, checkpoint)
        # DeepSpeed makes its fp32 copies from the weights that it has just rounded.
        rounds = self._dtype != torch.float32 and checkpoint is None
        trained = (each for each in self.model.parameters() if each.requires_grad)
        exact = {each: each.data for each in trained if rounds and each.dtype == torch.float32}
        if self.job.shards_weights:
            shard_weights(self.model, self.job.deepspeed, self._dtype, self.args.device)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, checkpoint)
        set_master_weights(exact)
        return prepared

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        load_trained_weights(self.loaded.model, Path(checkpoint))

    def train_from(self, checkpoint: Path | None) -> None:
        self.unlogged_losses = read_json(checkpoint / _UNLOGGED_NAME) if checkpoint else []
        self.objective.start(checkpoint)
        self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
