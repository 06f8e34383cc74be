"""What both tabs need from Gradio: HTML panels that fire events, and errors shown as plain messages."""

import functools
import html
from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from drive_leo.errors import DriveLeoError

Updates = dict[Any, Any]
"""New values by component."""


def field(label: str, hint: str, name: str, lines: int = 1) -> gr.Textbox:
    """A bare text field that grows to `lines`, and that Enter submits."""
    return gr.Textbox(
        "", label=label, placeholder=hint, elem_id=name, max_lines=lines, show_label=False, container=False
    )


def panel(name: str, events: Sequence[str] = (), *, reveal: bool = False) -> gr.HTML:
    """Each of `events` becomes a listener on the panel; page.js says how they are fired."""
    script = f"leo.connect(element, trigger, {list(events)});"
    if reveal:
        script += "watch('value', () => requestAnimationFrame(() => leo.reveal(element)));"
    return gr.HTML(elem_id=name, elem_classes="leo-panel", js_on_load=script, apply_default_css=False)


def listen(event: Callable[..., Any], handler: Callable[..., Any], *components: Any, **options: Any) -> Any:
    """As `follow`, but bad input leaves the page as it was, with a message."""

    @functools.wraps(handler)
    def guarded(*arguments: Any) -> Any:
        try:
            return handler(*arguments)
        except DriveLeoError as error:
            # Gradio draws a message as HTML.
            gr.Warning(html.escape(str(error)), duration=15)
            return gr.skip()

    return follow(event, guarded, *components, **options)


def follow(
    event: Callable[..., Any],
    handler: Callable[..., Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    **options: Any,
) -> Any:
    """No limit on concurrency, or one browser's slow event would hold up another's."""
    defaults = {"show_progress": "hidden", "trigger_mode": "always_last"}
    return event(
        handler,
        list(inputs),
        list(outputs),
        api_visibility="private",
        concurrency_limit=None,
        **defaults | options,
    )
