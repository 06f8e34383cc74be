"""`train --dry-run`: check a recipe and say what it will cost, with no weights loaded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from drive_leo.checkpoints.assembly import skeleton
from drive_leo.checkpoints.blueprint import build_config, shipped_config
from drive_leo.checkpoints.devices import choose_device
from drive_leo.checkpoints.sources import SourceUnavailableError
from drive_leo.errors import DriveLeoError
from drive_leo.families import processor_for
from drive_leo.progress import counted, notify
from drive_leo.prompts.chat import EstimatedChat
from drive_leo.storage.files import StrPath
from drive_leo.training.job import TrainingJob, prepare_job, uncollected
from drive_leo.training.parts import unfreeze
from drive_leo.training.planning.fitting import ways_to_fit
from drive_leo.training.planning.hours import GPU_TFLOPS, format_hours, local_tflops, training_hours
from drive_leo.training.planning.memory import (
    checkpoint_bytes,
    count_parameters,
    disk_bytes,
    format_bytes,
    gpu_bytes,
    host_bytes,
    value_bytes,
)
from drive_leo.training.planning.survey import SAMPLE, Pictures, check_job, heaviest_steps, measure_workload
from drive_leo.training.recipe import Overrides, load_recipe


def _planned_device(job: TrainingJob, for_gpus: bool) -> str:
    if job.recipe.device != "auto":
        return job.recipe.device
    try:
        return "cuda" if for_gpus else choose_device()[0].type
    except DriveLeoError as error:
        notify(f"note: {error}")
        return "cuda"


@uncollected()
def dry_run(
    recipe: StrPath,
    overrides: Overrides = (),
    *,
    ranks: int = 1,
    nnodes: int = 1,
    gpu_memory: float | None = None,
    gpu_tflops: float | None = None,
    elsewhere: bool = False,
) -> dict[str, Any]:
    """Counts are exact unless `tokens_estimated` or `sampled`. Hours and sizes, in bytes, are estimates.

    `ranks` counts all `nnodes` machines'. `gpu_memory` is one card's, in GiB, and `gpu_tflops` its rate.
    `device=auto` is this machine's device, unless the run is for `elsewhere` or plainly for GPUs.
    """
    card = [each for each in (gpu_memory, gpu_tflops) if each is not None]
    if not all(0 < each < math.inf for each in card):
        raise DriveLeoError(
            "--gpu-memory and --gpu-tflops must be above 0; give one card's, such as 80 and 400."
        )
    job = prepare_job(load_recipe(recipe, overrides), ranks, to_plan=True)
    folder = job.checked_folder()
    device = _planned_device(job, for_gpus=bool(elsewhere or card or ranks > 1 or job.deepspeed))
    if card and device != "cuda":
        raise DriveLeoError(
            f"--gpu-memory and --gpu-tflops describe a CUDA GPU; drop them, or device={device}."
        )
    job = replace(job, recipe=job.recipe.model_copy(update={"device": device}))
    try:
        config = job.source.config()
        processor = job.source.processor(config)
    except SourceUnavailableError as error:
        config = build_config(job.source.spec, shipped_config)
        processor = processor_for(job.source.spec, config, EstimatedChat())
        notify(f"note: {error} Planning from the shipped shapes, with text at four characters a token.")
    model, processor = skeleton(config), job.fitted(processor)
    unfreeze(model, job.recipe)
    roots = check_job(job, processor)
    heaviest = heaviest_steps(job, processor, roots) if job.plan.questions > SAMPLE else None
    work = measure_workload(job, processor, heaviest)
    every, trained = count_parameters(model)
    size, checkpoints = value_bytes(job.recipe), folder.checkpoints()
    tflops = gpu_tflops or (GPU_TFLOPS if device == "cuda" else local_tflops(device) / (ranks // nnodes))
    pictures = Pictures.of(roots.values(), processor)
    plan = {
        "model": job.recipe.model,
        "method": job.recipe.method,
        "device": device,
        "ranks": ranks,
        "dtype": "bf16" if size == 2 else "fp32",
        "steps": len(job.plan),
        "scenes": len(job.scenes),
        **asdict(work),
        "sampled": heaviest is not None,
        "tokens_estimated": isinstance(processor.chat, EstimatedChat),
        "parameters": every,
        "trainable_parameters": trained,
        "checkpoint_disk": checkpoint_bytes(model, job, size),
        "hours": training_hours(model, job, work, pictures, tflops),
        "tflops": tflops,
        "finished": folder.finished,
        "resumes_from": checkpoints[-1].name if checkpoints and not folder.finished else None,
    }
    memory = gpu_bytes(model, job, work) if device == "cuda" else {}
    for name, parts in {
        "gpu_memory": memory,
        "host_memory": host_bytes(model, job, work, ranks // nnodes),
        "disk": disk_bytes(model, job, pictures),
    }.items():
        plan |= {name: sum(parts.values()), f"{name}_parts": parts}
    if gpu_memory is not None:
        limit, measure = (
            int(gpu_memory * 2**30),
            partial(measure_workload, processor=processor, heaviest=heaviest),
        )
        fits = sum(memory.values()) <= limit
        ways = [] if fits else ways_to_fit(model, job, limit, measure)
        plan |= {"gpu_memory_limit": limit, "fits": fits, "ways_to_fit": ways}
    return plan


def _fit(plan: dict[str, Any]) -> list[str]:
    spare = plan["gpu_memory_limit"] - plan["gpu_memory"]
    if plan["fits"]:
        return [f"yes, by that estimate, with {format_bytes(spare)} to spare; --rehearse measures it"]
    lines = [f"no, it is {format_bytes(-spare)} over"]
    for way in plan["ways_to_fit"]:
        words = " ".join(f"{key}={str(value).lower()}" for key, value in way["settings"].items())
        caveat = ", but trains only an adapter of the language model" * ("lora_rank" in way["settings"])
        lines.append(f"{words} would take {format_bytes(way['gpu_memory'])}{caveat}")
    if not plan["ways_to_fit"]:
        lines.append("lower model.max_tiles or model.frames, or take a smaller model or a larger GPU")
    return lines


def format_dry_run(plan: dict[str, Any]) -> str:
    def estimate(name: str, basis: str) -> list[str]:
        parts = (f"{part} {format_bytes(count)}" for part, count in plan[f"{name}_parts"].items())
        return [f"{format_bytes(plan[name])}, estimated {basis}", ", ".join(parts)]

    about, roughly = "about " * (plan["tokens_estimated"] or plan["sampled"]), "about " * plan["sampled"]
    gpu = plan["device"] == "cuda"
    rate = "a rank (--gpu-tflops)" if gpu else "a rank, which this machine reaches"
    rows = {
        "model": [plan["model"]],
        "device": [
            f"{plan['device']}, in {plan['dtype']}" + " (--device cuda plans for another)" * (not gpu)
        ],
        "ranks": [plan["ranks"]],
        "steps": [f"{plan['steps']:,}"],
        "questions": [
            f"{plan['questions']:,} in {roughly}{counted(plan['sequences'], 'sequence')}, "
            f"from {counted(plan['scenes'], 'scene')}"
        ],
        "tokens": [
            f"{about}{plan['tokens']:,}, of which {plan['answer_tokens']:,} are answers "
            f"({plan['tokens_unshared']:,} if each question paid for its frames)",
            *[f"scaled from a sample of about {SAMPLE:,} questions"] * plan["sampled"],
        ],
        "trainable parameters": [f"{plan['trainable_parameters']:,} of {plan['parameters']:,}"],
        "memory a GPU": estimate("gpu_memory", "from the heaviest steps' tensors") if gpu else [],
        "memory a machine": estimate("host_memory", "from what its ranks hold at once"),
        "disk a checkpoint": [
            f"{format_bytes(plan['checkpoint_disk'])}, estimated from the weights and optimizer"
        ],
        "disk in all": estimate("disk", "for all that is kept, and a save under way"),
        "time": [
            f"{format_hours(plan['hours'])}, estimated from operations at {plan['tflops']:.3g} TFLOP/s "
            f"{rate}, without saves or validation"
        ],
    }
    if plan["method"] == "grpo":
        rows["tokens"][0] = (
            f"at most {about}{plan['tokens']:,}, of which {plan['answer_tokens']:,} are completions, "
            "if all differ and run to their limit"
        )
        rows["time"].append("drawing a token at a time is slower than that; --rehearse measures it")
    if "fits" in plan:
        rows[f"fits {plan['gpu_memory_limit'] / 2**30:g} GiB"] = _fit(plan)
    if plan["finished"] or plan["resumes_from"]:
        rows["output"] = ["already finished" if plan["finished"] else f"resumes from {plan['resumes_from']}"]
    return format_rows(rows)


def format_rows(rows: Mapping[str, Sequence[object]]) -> str:
    return "\n".join(
        f"{'' if number else name:<21} {line}"
        for name, lines in rows.items()
        for number, line in enumerate(lines)
    )
