"""`train --dry-run`: check a recipe and say what it will cost, with no weights loaded."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from drive_leo.checkpoints.assembly import skeleton
from drive_leo.checkpoints.blueprint import build_config, shipped_config
from drive_leo.checkpoints.sources import SourceUnavailableError
from drive_leo.files import StrPath
from drive_leo.progress import counted, notify
from drive_leo.prompts.chat import ChatFormat, Piece
from drive_leo.prompts.processor import Processor
from drive_leo.training.job import prepare_job
from drive_leo.training.memory import checkpoint_bytes, count_parameters, gpu_bytes
from drive_leo.training.parts import unfreeze
from drive_leo.training.recipe import Overrides, load_recipe
from drive_leo.training.run_folder import RunFolder
from drive_leo.training.survey import check_data, measure_workload


class EstimatedChat(ChatFormat):
    """Counts ChatML at four characters a token, where the tokenizer is out of reach. Its ids mean nothing."""

    def __init__(self) -> None:
        self.end_token = 0
        self._reply = [0] * 5
        self._next_question = [0] * 4
        self._answer_lead = ""

    def markup(self, text: str) -> list[Piece]:
        return [0] if text else []

    def opening(self, system_prompt: str) -> list[Piece]:
        return [system_prompt, *[0] * (8 if system_prompt else 3)]

    def encode(self, pieces: Iterable[Piece]) -> list[int]:
        return [0] * sum(-(-len(piece) // 4) if isinstance(piece, str) else 1 for piece in pieces)


def dry_run(recipe: StrPath, overrides: Overrides = (), *, ranks: int = 1) -> dict[str, Any]:
    """Counts are exact unless `tokens_estimated`; the memory and disk figures are estimates, in bytes."""
    job = prepare_job(load_recipe(recipe, overrides), ranks)
    folder = RunFolder(job.recipe.output)
    folder.check(job.identity)
    try:
        config = job.source.config()
        processor = job.source.processor(config)
    except SourceUnavailableError as error:
        config = build_config(job.source.spec, shipped_config)
        processor = Processor(job.source.spec, config.layout(), EstimatedChat())
        notify(f"note: {error} Planning from the shipped shapes, with text at four characters a token.")
    model = skeleton(config)
    unfreeze(model, job.recipe)
    check_data(job, processor)
    work = measure_workload(job, processor)
    every, trained = count_parameters(model)
    memory = gpu_bytes(model, job, work)
    checkpoints = folder.checkpoints()
    return {
        "model": job.recipe.model,
        "ranks": ranks,
        "steps": len(job.plan),
        "scenes": len(job.scenes),
        **asdict(work),
        "tokens_estimated": isinstance(processor.chat, EstimatedChat),
        "parameters": every,
        "trainable_parameters": trained,
        "gpu_memory": sum(memory.values()),
        "gpu_memory_parts": memory,
        "checkpoint_disk": checkpoint_bytes(model, job, 2),
        "checkpoint_disk_on_cpu": checkpoint_bytes(model, job, 4),
        "finished": folder.finished,
        "resumes_from": checkpoints[-1].name if checkpoints and not folder.finished else None,
    }


def format_dry_run(plan: dict[str, Any]) -> str:
    def size(count: int) -> str:
        return f"{count / 2**30:.1f} GiB" if count >= 2**28 else f"{count / 2**20:.1f} MiB"

    about = "about " * plan["tokens_estimated"]
    parts = ", ".join(f"{name} {size(count)}" for name, count in plan["gpu_memory_parts"].items())
    rows = {
        "model": plan["model"],
        "ranks": plan["ranks"],
        "steps": f"{plan['steps']:,}",
        "questions": f"{plan['questions']:,} in {counted(plan['sequences'], 'sequence')}, "
        f"from {counted(plan['scenes'], 'scene')}",
        "tokens": f"{about}{plan['tokens']:,}, of which {plan['answer_tokens']:,} are answers "
        f"({plan['tokens_unshared']:,} if each question paid for its frames)",
        "trainable parameters": f"{plan['trainable_parameters']:,} of {plan['parameters']:,}",
        "memory a GPU": f"{size(plan['gpu_memory'])}, estimated for bf16 ({parts})",
        "disk a checkpoint": f"{size(plan['checkpoint_disk'])}, estimated "
        f"({size(plan['checkpoint_disk_on_cpu'])} from a CPU)",
    }
    if plan["finished"] or plan["resumes_from"]:
        rows["output"] = "already finished" if plan["finished"] else f"resumes from {plan['resumes_from']}"
    return "\n".join(f"{name:<21} {value}" for name, value in rows.items())
