"""The page's own files. Jinja escapes every text, so a question is shown as it was typed."""

import shlex
from importlib import resources
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from drive_leo.progress import clock, counted


def asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


_TEMPLATES = Environment(
    loader=FunctionLoader(asset),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "clock": clock,
    "counted": counted,
    # In the middle, since the ids of one drive differ only at their ends.
    "shortened": lambda name: f"{name[:9]}…{name[-7:]}" if len(name) > 24 else name,
    "quoted": lambda path: shlex.quote(str(path)),
    "thousands": "{:,}".format,
}


def render(template: str, macro: str, *arguments: Any) -> str:
    return str(getattr(_TEMPLATES.get_template(f"{template}.jinja").module, macro)(*arguments)).strip()
