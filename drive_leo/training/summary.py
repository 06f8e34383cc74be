"""What a finished run shows of itself: a loss plot and a model card."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from drive_leo.checkpoints.loading import LoadedModel
from drive_leo.storage.files import write_text
from drive_leo.training.job import TrainingJob
from drive_leo.training.run_folder import RunFolder

History = Sequence[Mapping[str, Any]]
_CURVES = {"loss": "training", "eval_loss": "validation"}
_ROLLOUT_PANELS = {
    "no_signal": "share of groups with no signal",
    "entropy": "entropy, nats a token",
    "length": "tokens a completion",
    "cut_short": "share of completions cut short",
    "kl": "KL from the start",
}


def _panels(history: History) -> dict[str, Mapping[str, str]]:
    """Each panel's title, with its curves' keys and names."""
    keys = list(dict.fromkeys(key for entry in history for key in entry))
    if "no_signal" not in keys:
        return {"loss per answer token": _CURVES}
    titles = {key: f"reward: {key[7:]}" for key in keys if key.startswith("reward/")} | _ROLLOUT_PANELS
    titles |= {
        key: f"validation {key[5:]}" for key in keys if key.startswith("eval_") and key != "eval_seconds"
    }
    return {title: {key: title} for key, title in titles.items() if key in keys}


def plot_losses(history: History, path: Path) -> None:
    panels = _panels(history)
    columns = min(len(panels), 3)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(7, 3.8) if columns == 1 else (11, 2.8 * rows), layout="constrained")
    for place, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for key, label in curves.items():
            if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
                marker = "o" if len(points) < 40 else None
                axes.plot(*zip(*points, strict=True), label=label, marker=marker, ms=4, clip_on=False)
        axes.set_title(title, loc="left", size=11, parse_math=False)
        axes.update_datalim([(0, 0)], updatex=False)  # So that the margin above counts from 0.
        axes.autoscale_view()
        axes.set(xlabel="step", ylim=(0, 1) if title.startswith("share") else (min(0, axes.dataLim.y0), None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if len(curves) > 1:
            axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def _code(name: str) -> str:
    """A user's name for something, as text that is neither Markdown nor HTML."""
    return "`" + re.sub(r"[`|\s]+", " ", name) + "`"


def write_model_card(job: TrainingJob, loaded: LoadedModel, history: History, path: Path) -> None:
    recipe, spec = job.recipe, job.source.spec
    data = zip(recipe.data, job.identity["data"], strict=True)
    steps = history[-1]["step"] if history else len(job.plan)
    facts = {
        "Started from": _code(recipe.model),
        "Base model": _code(spec.base),
        "Encoders": ", ".join(_code(encoder.source) for encoder in spec.encoders),
        "Trained": ", ".join(recipe.train) + (f" (LoRA, rank {loaded.lora.rank})" if loaded.lora else ""),
        "Data": ", ".join(
            f"{_code(Path(source.path).name)} ({seen['fingerprint']})" for source, seen in data
        ),
        "Steps": f"{steps:,} of {recipe.batch_size} questions, at a rate of {recipe.learning_rate:g}",
        "Prompt": f"frames {spec.frames}, {spec.tiling} tiling, {recipe.turns} turns",
    }
    if job.plan.resting:
        facts["Answers"] = "evened, so it gives a rare one more readily than the data does"
    if recipe.method == "grpo":
        facts["Method"] = (
            f"GRPO, in groups of {recipe.group_size}, at a temperature of {recipe.temperature:g}"
        )
        for name, weight in recipe.rewards.items():
            marks = [entry[f"reward/{name}"] for entry in history if f"reward/{name}" in entry]
            course = f", from {marks[0]:.3f} to {marks[-1]:.3f}" if marks else ""
            facts[f"Reward {_code(name)}"] = f"weight {weight:g}{course}"
    else:
        for key, label in _CURVES.items():
            if losses := [entry[key] for entry in history if key in entry]:
                facts[f"Last {label} loss"] = f"{losses[-1]:.4f}"
    if steps < len(job.plan):
        facts["Stopped early"] = f"of {len(job.plan):,} steps, with a patience of {recipe.patience}"
    if best := RunFolder(recipe.output).best_so_far():
        facts[f"Best validation {_code(str(recipe.keep_best))}"] = (
            f"{best[1]:.4f}, at step {best[0]:,}, kept in `best/`"
        )
    rows = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    write_text(
        path,
        "---\nlibrary_name: drive-leo\npipeline_tag: image-text-to-text\n---\n\n"
        f"# {_code(Path(recipe.output).resolve().name)}\n\n"
        f"A model that answers questions about driving video, trained with drive-leo.\n\n"
        '    drive-leo ask FRAME.jpg -q "Is it safe to go?" --model THIS_FOLDER\n\n'
        f"| | |\n|---|---|\n{rows}\n\n![Loss](loss.png)\n\n"
        "`run.json` holds every setting. The terms of the base model, the encoders and the data apply to "
        "these weights. They are for research, and not for operating a vehicle.\n",
    )
