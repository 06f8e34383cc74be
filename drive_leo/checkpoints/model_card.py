"""An exported model's card: the lines that load it, and how to show it frames as training did."""

import json
import re
import shlex
from importlib.resources import files
from pathlib import Path

import torch
from jinja2 import Environment, StrictUndefined

from drive_leo.checkpoints.sources import located
from drive_leo.errors import one_line
from drive_leo.families.family import Family
from drive_leo.prompts.frames import frame_labels, state_text
from drive_leo.prompts.processor import Processor
from drive_leo.scenes import Frame
from drive_leo.spec import ModelSpec
from drive_leo.storage.files import read_json


def usual_count(spec: ModelSpec) -> int:
    return spec.frames if isinstance(spec.frames, int) else len(set(spec.frames))


def usual_budget(spec: ModelSpec) -> int:
    """A frame's share of `max_tiles`, in a clip of one camera that is long enough."""
    return 1 if spec.tiling == "none" else max(1, spec.max_tiles // usual_count(spec))


def _python(value: object) -> str:
    """A literal that cannot close the fence around it."""
    return repr(value).replace("`", r"\x60")


def _markdown(text: str) -> str:
    """A name as text, in which nothing is HTML or markup."""
    return re.sub(r"[^\w ./-]|(?<!\w)_|_(?!\w)", lambda found: f"&#{ord(found[0])};", one_line(text))


def _shell(text: object) -> str:
    """One word on one line, where it cannot close the fence around it."""
    return shlex.quote(one_line(str(text)))


def model_card(
    processor: Processor, family: Family, base: str, name: str, written: Path, dtype: torch.dtype
) -> str:
    """For the folder `name`, whose weights of `dtype` are in `written` so far."""
    spec, layout, markup = processor.spec, processor.layout, family.markup
    count, budget = usual_count(spec), usual_budget(spec)
    before, after = family.card_lines(layout, budget)
    adapter = read_json(path) if (path := written / "adapter_config.json").exists() else None
    clip = [Frame("", float(second)) for second in range(count)]
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"python": _python, "yaml": json.dumps, "markdown": _markdown, "shell": _shell}
    template = environment.from_string(files(__package__).joinpath("model_card.jinja").read_text("utf-8"))
    return template.render(
        name=name,
        base=located(base)[0],
        revision=located(base)[1],
        on_the_hub=not Path(base).is_dir(),
        adapter=adapter,
        dtype=str(dtype).removeprefix("torch."),
        packages=["transformers", "torchvision", *["peft"] * bool(adapter), *family.packages],
        spec=spec,
        layout=layout,
        count=count,
        budget=budget,
        labels=frame_labels(clip, named=spec.frame_labels, timed=spec.frame_times),
        markup=markup,
        after_frame=markup.after_labelled.removeprefix(markup.after_unlabelled),
        image_options=family.image_options(layout, budget),
        video_options=family.video_options(layout, budget, count) if spec.video and count > 1 else None,
        before=before,
        after=after,
        chat=processor.chat,
        limit=spec.max_new_tokens + spec.reasoning_tokens * processor.chat.reasons,
        state=state_text({"command": "turn left", "speed_mps": 8.1}).strip(),
    )
