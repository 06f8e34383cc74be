"""An exported model's card: the lines that load it, and how to show it frames as training did."""

import json
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from drive_leo.families.family import Family
from drive_leo.prompts.processor import Processor
from drive_leo.spec import ModelSpec


def _usual_count(spec: ModelSpec) -> int:
    return spec.frames if isinstance(spec.frames, int) else len(set(spec.frames))


def usual_budget(spec: ModelSpec) -> int:
    """A frame's share of `max_tiles`, in a clip of one camera that is long enough."""
    return 1 if spec.tiling == "none" else max(1, spec.max_tiles // _usual_count(spec))


def _python(value: object) -> str:
    """A literal that cannot close the fence around it."""
    return repr(value).replace("`", r"\x60")


def model_card(processor: Processor, family: Family, base: str, name: str, *, is_adapter: bool) -> str:
    spec, layout, markup = processor.spec, processor.layout, family.markup
    count, budget = _usual_count(spec), usual_budget(spec)
    before, after = family.card_lines(layout, budget)
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"python": _python, "yaml": json.dumps}
    template = environment.from_string(files(__package__).joinpath("model_card.jinja").read_text("utf-8"))
    return template.render(
        name=name,
        base=base,
        on_the_hub=not Path(base).is_dir(),
        is_adapter=is_adapter,
        packages=["transformers", "torchvision", *["peft"] * is_adapter, *family.packages],
        spec=spec,
        layout=layout,
        count=count,
        budget=budget,
        labelled=spec.frame_labels and count > 1,
        after_frame=markup.after_labelled.removeprefix(markup.after_unlabelled),
        image_options=family.image_options(layout, budget),
        before=before,
        after=after,
        can_think="enable_thinking" in processor.chat.tokenizer.chat_template,
    )
