"""What happens between steps: when to log, validate, save and stop, and what the user is shown."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from drive_leo.launch.signals import handling_signals
from drive_leo.progress import notify, progress_bar
from drive_leo.training.reporting import Board
from drive_leo.training.trainer import SceneTrainer


@dataclass
class Schedule(TrainerCallback):
    """Read from the recipe at every step, so that a resumed run may change how often."""

    trainer: SceneTrainer

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """SIGTERM or Ctrl-C saves and ends the run after this step. A second Ctrl-C does not wait."""

        def request_stop(number: int, frame: Any) -> None:
            if self.trainer.signalled and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.trainer.signalled = True

        with handling_signals(request_stop):
            yield

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Make up for a validation that a signal left no time for."""
        step = state.global_step
        due = step and self.trainer.job.recipe.validates_at(step, state.max_steps)
        if due and not any("eval_loss" in entry and entry["step"] == step for entry in state.log_history):
            self.trainer.evaluate()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        recipe, step = self.trainer.job.recipe, state.global_step
        last = step == state.max_steps
        stop = bool(self.trainer.any_rank_signalled or self.trainer.objective.dead_end()) and not last
        control.should_log = last or step % recipe.logging_steps == 0
        control.should_evaluate = recipe.validates_at(step, state.max_steps) and not stop
        control.should_save = stop or step % recipe.save_steps == 0
        control.should_training_stop = stop or last

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_evaluate = False


@dataclass
class Best(TrainerCallback):
    """Keeps the best model in the run's `best`, and ends the run when its patience is spent.

    That folder and the log are all of its state, so a resumed run chooses as an unbroken one does.
    """

    trainer: SceneTrainer

    @property
    def out_of_patience(self) -> bool:
        state, patience = self.trainer.state, self.trainer.job.recipe.patience
        if patience is None or state.best_global_step is None:
            return False
        since = (entry for entry in state.log_history if entry["step"] > state.best_global_step)
        return sum("eval_loss" in entry for entry in since) >= patience

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # It may be newer than the checkpoint.
        state.best_global_step, state.best_metric = self.trainer.folder.best_so_far() or (None, None)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        trainer, recipe = self.trainer, self.trainer.job.recipe
        if recipe.keep_best is None:
            return
        value, sign = metrics[f"eval_{recipe.keep_best}"], -1 if trainer.job.lowest_is_best else 1
        if state.best_metric is None or sign * value > sign * state.best_metric:
            state.best_global_step, state.best_metric = state.global_step, value
            with trainer.staging(then=trainer.folder.commit_best):
                pass
        elif self.out_of_patience and state.global_step < state.max_steps:
            control.should_training_stop, control.should_save = True, False
            if state.is_world_process_zero:
                notify(f"Stopping early: no better {recipe.keep_best} since step {state.best_global_step}.")


def _rollouts(logs: dict[str, float]) -> str:
    rewards = [f"{name[7:]} {value:.3f}" for name, value in logs.items() if name.startswith("reward/")]
    return (
        f"{', '.join(rewards) or 'no reward'}; no signal in {logs['no_signal']:.0%} of groups, "
        f"entropy {logs['entropy']:.2f}, {logs['length']:.1f} tokens, {logs['cut_short']:.0%} cut short"
        + (f", KL {logs['kl']:.2g}" if "kl" in logs else "")
    )


class Display(TrainerCallback):
    """A bar with the time left, a line for each log, and TensorBoard. For the first rank only."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress_bar("Training", state.max_steps, "step", done=state.global_step)
        self.board = Board(Path(args.output_dir, "tensorboard"), state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        step = f"step {state.global_step}/{state.max_steps}"
        if "loss" in logs:
            learnt = _rollouts(logs) if "no_signal" in logs else f"loss {logs['loss']:.4f}"
            notify(f"{step}: {learnt}, {logs['questions_per_second']:.3g} questions a second")
        elif "eval_loss" in logs:
            others = [name for name in logs if name not in ("eval_loss", "eval_seconds")]
            scores = (f", {name[5:]} {logs[name]:.2f}" for name in others if name.startswith("eval_"))
            notify(f"{step}: validation loss {logs['eval_loss']:.4f}{''.join(scores)}")
        else:
            return
        self.board.add(state.global_step, logs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.close()
