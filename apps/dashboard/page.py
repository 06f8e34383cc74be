"""The page: its theme, its header, and the two tabs."""

from typing import Any

import gradio as gr

from . import views
from .replay_tab import ReplayTab
from .review_tab import ReviewTab
from .visit import Visit
from .wiring import Updates, listen, panel
from .workspace import Workspace


def theme() -> gr.Theme:
    """The fonts ship with Gradio, so the page asks no other host for them."""
    # Bold stands in for semi-bold, whose file lacks most Latin letters.
    fonts = gr.themes.LocalFont
    return gr.themes.Base(
        primary_hue="indigo",
        neutral_hue="slate",
        font=(fonts("IBM Plex Sans", weights=(400, 700)), "ui-sans-serif", "system-ui", "sans-serif"),
        font_mono=(fonts("IBM Plex Mono", weights=(400,)), "ui-monospace", "monospace"),
    ).set(
        body_background_fill="#f3f5f9",
        body_background_fill_dark="#0b0f19",
        block_background_fill_dark="#151b2a",
        border_color_primary="#dde2ea",
        border_color_primary_dark="#283147",
        body_text_color_subdued="#5d6a80",
        body_text_color_subdued_dark="#97a3b8",
        input_background_fill="#ffffff",
        input_background_fill_dark="#0f1422",
        input_border_width="1px",
        input_border_color_focus="*primary_500",
        input_border_color_focus_dark="*primary_400",
        input_padding="8px 10px",
        button_primary_background_fill="*primary_600",
        button_secondary_background_fill="*neutral_100",
        button_secondary_background_fill_dark="#222a3e",
    )


def build_page(workspace: Workspace) -> gr.Blocks:
    page = gr.Blocks(title="drive-leo", analytics_enabled=False, fill_width=True)
    with page:
        header = panel("header")
        with gr.Tabs(elem_id="tabs"):
            with gr.Tab("Replay", render_children=True):
                replay = ReplayTab(workspace)
            with gr.Tab("Review", render_children=True):
                review = ReviewTab(workspace, workspace.review) if workspace.review else None
                if review is None:
                    gr.HTML(views.no_predictions(workspace), apply_default_css=False)
        timer = gr.Timer(0.7, active=False)
        drawn = gr.State(())
        inputs = [drawn, replay.visit, *([review.visit, *review.filters] if review else [])]
        outputs = [drawn, timer, header, *replay.panels, *(review.panels if review else [])]

        def loading() -> Updates:
            settled = workspace.settled
            return {drawn: settled, timer: gr.Timer(active=not all(settled)), header: views.header(workspace)}

        def open_page(_: object, visit: Visit, *reviewing: Any) -> Updates:
            return loading() | replay.draw(visit) | (review.select(*reviewing) if review else {})

        def catch_up(settled: tuple[bool, ...], visit: Visit, *reviewing: Any) -> Any:
            if settled == workspace.settled:
                return gr.skip()
            return loading() | replay.draw_model(visit) | (review.refresh(*reviewing) if review else {})

        listen(page.load, open_page, inputs, outputs)
        listen(timer.tick, catch_up, inputs, outputs, trigger_mode="once")
    return page
