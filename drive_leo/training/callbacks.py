"""What happens between steps: when to log, validate, save and stop, and what the user is shown."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from transformers import TrainerCallback

from drive_leo.progress import notify, progress_bar
from drive_leo.training.trainer import SceneTrainer


class Schedule(TrainerCallback):
    """Read from the recipe at every step, so that a resumed run may change how often."""

    def __init__(self, trainer: SceneTrainer) -> None:
        self.trainer = trainer
        self.signalled = False

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """SIGTERM or Ctrl-C saves and ends the run after this step. A second Ctrl-C does not wait."""

        def request_stop(number: int, frame: Any) -> None:
            if self.signalled and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signalled = True

        on_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
        before = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        recipe, step = self.trainer.job.recipe, state.global_step
        last = step == state.max_steps
        stop = self.trainer.total(float(self.signalled)) > 0 and not last
        control.should_log = last or step % recipe.logging_steps == 0
        due = last or step % (recipe.eval_steps or recipe.save_steps) == 0
        control.should_evaluate = due and recipe.validation is not None and not stop
        control.should_save = stop or step % recipe.save_steps == 0
        control.should_training_stop = stop or last

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_evaluate = False


class Display(TrainerCallback):
    """A bar with the time left, a line for each log, and TensorBoard. For the first rank only."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress_bar("Training", state.max_steps, "step", done=state.global_step)
        # Points beyond the checkpoint are about to be logged again.
        self.board = SummaryWriter(f"{args.output_dir}/tensorboard", purge_step=state.global_step + 1)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        step = f"step {state.global_step}/{state.max_steps}"
        if "loss" in logs:
            notify(f"{step}: loss {logs['loss']:.4f}, {logs['questions_per_second']:.3g} questions a second")
        elif "eval_loss" in logs:
            notify(f"{step}: validation loss {logs['eval_loss']:.4f}")
        else:
            return
        for name, value in logs.items():
            self.board.add_scalar(name, value, state.global_step)
        self.board.flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.close()
        self.board.close()
