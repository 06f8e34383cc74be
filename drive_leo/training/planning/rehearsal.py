"""`train --rehearse`: the real run's heaviest steps, a save and a resume, measured and then removed."""

import gc
import math
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from accelerate.utils import gather_object

from drive_leo.checkpoints.checking import check_base
from drive_leo.checkpoints.devices import choose_device, dtype_name
from drive_leo.errors import DriveLeoError, first_line
from drive_leo.launch.signals import Stopped, interrupting
from drive_leo.progress import counted, notify
from drive_leo.storage.files import StrPath
from drive_leo.training.failures import is_out_of_memory
from drive_leo.training.job import TrainingJob, prepare_job
from drive_leo.training.launch import check_launch, on_ranks
from drive_leo.training.planning.dry_run import format_rows
from drive_leo.training.planning.hours import format_hours
from drive_leo.training.planning.memory import format_bytes
from drive_leo.training.planning.plan import Excerpt, Step
from drive_leo.training.planning.survey import heaviest_steps, typical_steps
from drive_leo.training.recipe import Overrides, load_recipe
from drive_leo.training.run_folder import RECORD_NAME, RunFolder, step_of

_TYPICAL, _TIMED, _SAVED = 3, (2, 3), 4
"""Three typical steps, of which the first only warms up, then the three heaviest, with a save after one."""
LOSS_TOLERANCE = 0.01
"""How far resumed losses may stray, as a share. A GPU does not repeat its sums exactly."""


@dataclass(frozen=True)
class _Take:
    """What one launch logged, and each rank's peaks in bytes."""

    history: list[dict[str, Any]]
    seconds_to_save: float
    checkpoint_disk: int
    peaks: list[dict[str, int]]

    def logged(self, key: str) -> dict[int, float]:
        return {entry["step"]: entry[key] for entry in self.history if key in entry}


def rehearse(
    recipe: StrPath,
    overrides: Overrides = (),
    *,
    nproc: int = 1,
    nnodes: int = 1,
    torchrun: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """All but `hours` is measured. `problems` has a sentence for each reason not to start the run."""
    job = prepare_job(load_recipe(recipe, overrides), nproc * nnodes)
    folder = job.checked_folder()
    roots = check_launch(job, nproc)
    steps = typical_steps(job, _TYPICAL) + heaviest_steps(
        job, job.source.processor(job.source.config()), roots
    )
    try:
        with interrupting(), _scratch(folder.path) as scratch:
            short = _shortened(job, steps, scratch)
            notify(f"Rehearsing {len(steps)} steps in {scratch}")
            first = on_ranks(_take, short, nproc, nnodes, torchrun)
            again = on_ranks(_take, short, nproc, nnodes, _next_port(torchrun or {}))
    except Stopped:
        raise Stopped("The rehearsal was stopped by a signal, and has left nothing behind.") from None
    # GRPO's loss is about 0 whatever the weights are.
    telling = "entropy" if job.recipe.method == "grpo" else "loss"
    losses, resumed = first.logged("loss"), again.logged(telling)
    resumes = all(
        math.isclose(resumed[step], value, rel_tol=LOSS_TOLERANCE)
        for step, value in first.logged(telling).items()
    )
    agrees, comparison = _compare_base(job)
    problems = ["The resumed run's losses are not the unbroken run's; do not rely on resuming."] * (
        not resumes
    )
    problems += [f"The base does not run as transformers runs it: {comparison}"] * (agrees is False)
    peaks = first.peaks + again.peaks
    return {
        "model": job.recipe.model,
        "ranks": job.ranks,
        "dtype": dtype_name(choose_device(job.recipe.device, job.recipe.dtype)[1]),
        "losses": list(losses.values()),
        "gpu_memory": max(each["gpu"] for each in peaks) or None,
        "host_memory_a_rank": max(each["host"] for each in peaks),
        "checkpoint_disk": first.checkpoint_disk,
        "seconds_to_save": first.seconds_to_save,
        **_pace(job, short, first),
        "resumes": resumes,
        "base_agrees": agrees,
        "base": comparison,
        "problems": problems,
    }


@contextmanager
def _scratch(output: Path) -> Iterator[Path]:
    """Within the output, so that it is the run's own disk that is timed, and that all machines share."""
    made = [path for path in (output, *output.parents) if not path.exists()]
    scratch = output / ".rehearsal"
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        for path in made:
            with suppress(OSError):
                path.rmdir()


def _shortened(job: TrainingJob, steps: list[Step], scratch: Path) -> TrainingJob:
    """The same job on a few steps, which writes nowhere but in `scratch`."""
    changes: dict[str, Any] = {"output": str(scratch), "report_to": (), "patience": None}
    changes |= {"signal_patience": len(steps) + 1}
    changes |= {"logging_steps": 1, "save_steps": _SAVED, "eval_steps": len(steps)}
    spec = job.source.spec
    spec = spec.model_copy(update={"feature_cache": spec.feature_cache and str(scratch / ".features")})
    short = replace(
        job,
        recipe=job.recipe.model_copy(update=changes),
        source=replace(job.source, spec=spec),
        plan=Excerpt(steps),
    )
    if job.validation_plan is None:
        return short
    return replace(short, validation_plan=Excerpt([job.validation_plan[0]]))


def _take(job: TrainingJob) -> _Take:
    """Train to the end, and then leave the folder as if the run had been killed after its save."""
    from drive_leo.training.session import run_rank

    gc.collect()  # In one process, the first take's Trainer may still hold its memory.
    trainer = run_rank(job)
    assert trainer is not None
    (checkpoint,) = trainer.folder.checkpoints()
    disk = sum(path.stat().st_size for path in checkpoint.rglob("*") if path.is_file())
    peaks = gather_object([_peaks()])
    for path in trainer.folder.path.iterdir() if job.rank == 0 else ():
        if path.is_file() and path.name != RECORD_NAME:
            path.unlink()
    return _Take(trainer.state.log_history, trainer.seconds_to_save, disk, peaks)


def _peaks() -> dict[str, int]:
    if sys.platform == "win32":
        host = psutil.Process().memory_info().peak_wset
    else:
        import resource

        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"host": host, "gpu": torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0}


def _next_port(flags: Mapping[str, str]) -> dict[str, str]:
    """For a second meeting of the machines, since the first one's server may still be closing."""
    if endpoint := flags.get("rdzv-endpoint"):
        from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

        port = parse_rendezvous_endpoint(endpoint, 29400)[1]
        return {**flags, "rdzv-endpoint": f"{endpoint.removesuffix(f':{port}')}:{port and port + 1}"}
    return {**flags, "master-port": str(int(flags.get("master-port", 29500)) + 1)} if flags else {}


def _pace(job: TrainingJob, short: TrainingJob, take: _Take) -> dict[str, Any]:
    recipe, seconds = job.recipe, take.logged("seconds")
    questions = Excerpt([short.plan[step - 1] for step in _TIMED]).questions
    rate = questions / sum(seconds[step] for step in _TIMED)
    folder = RunFolder(recipe.output)
    done = len(job.plan) if folder.finished else max(map(step_of, folder.checkpoints()), default=0)
    left = range(done + 1, len(job.plan) + 1)
    total = job.plan.questions * len(left) / len(job.plan) / rate
    total += take.seconds_to_save * sum(step % recipe.save_steps == 0 for step in left)
    if job.validation_plan and short.validation_plan:
        (measured,) = take.logged("eval_seconds").values()
        a_validation = measured * job.validation_plan.questions / short.validation_plan.questions
        total += a_validation * sum(recipe.validates_at(step, len(job.plan)) for step in left)
    return {"questions_per_second": rate, "steps_to_go": len(left), "hours": total / 3600}


def _compare_base(job: TrainingJob) -> tuple[bool | None, str]:
    notify("Comparing the base with transformers' own")
    gc.collect()
    scene = next((scene for scene in job.scenes if scene.frames), job.scenes[0])
    device, dtype = choose_device(job.recipe.device, job.recipe.dtype)
    try:
        check = check_base(job.source, scene.frames, scene.questions[0].question, device, dtype)
    except (RuntimeError, DriveLeoError) as error:
        if not (isinstance(error, DriveLeoError) or is_out_of_memory(error)):
            raise
        return None, f"not compared: {first_line(error)}"
    return check.agrees, f"{check} (scene {scene.id!r})"


def format_rehearsal(found: dict[str, Any]) -> str:
    gpu = found["gpu_memory"]
    rows = {
        "model": f"{found['model']}, in {found['dtype']}",
        "ranks": found["ranks"],
        "losses": ", ".join(f"{loss:.4f}" for loss in found["losses"]),
        "memory a GPU": f"{format_bytes(gpu)}, measured at its peak"
        if gpu
        else "none, as it used no CUDA GPU",
        "host memory a rank": f"{format_bytes(found['host_memory_a_rank'])}, measured at its peak",
        "a checkpoint": f"{format_bytes(found['checkpoint_disk'])}, in {found['seconds_to_save']:.1f} s",
        "resuming": "gave the same losses" if found["resumes"] else "gave other losses",
        "speed": f"{found['questions_per_second']:.3g} questions a second, measured on two typical steps",
        "time to go": f"{format_hours(found['hours'])} at that speed, "
        f"for {counted(found['steps_to_go'], 'step')} with their saves and validations",
        "base": found["base"],
    }
    return format_rows({name: [line] for name, line in rows.items()})
