"""The page: its theme and its layout. It runs no Python for an event; its scripts call `routes.py`."""

import json
from typing import Any
from urllib.parse import quote

import gradio as gr
from fastapi import FastAPI

from ..replay.uploads import LIMITS
from ..templates import asset, render
from ..workspace import Workspace

_SCRIPTS = (
    *("page/link", "saving/saves", "saving/drafts", "player/player"),
    *("replay/chat", "replay/turns", "replay/editor", "replay/replay", "replay/upload", "review/review"),
    *("search/checking", "search/found", "search/search", "page/page"),
)
_STYLES = (
    "page/layout",
    "page/parts",
    "player/player",
    "replay/replay",
    "review/review",
    "search/search",
    "page/narrow",
)


def _script() -> str:
    """The scripts share one scope, in this order."""
    return '(() => {"use strict";\n' + "\n".join(asset(f"{name}.js") for name in _SCRIPTS) + "})();"


def _theme() -> gr.Theme:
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


def _panel(name: str, template: str = "page/parts", macro: str = "slot", *arguments: Any) -> None:
    content = render(template, macro, *arguments)
    gr.HTML(content, elem_id=name, elem_classes="leo-panel", js_on_load=None, apply_default_css=False)


def _filter_box(name: str, hint: str, function: str) -> gr.Textbox:
    """Fields whose text is saved are plain HTML: Gradio's take a value or the focus some frames late."""
    box = gr.Textbox(
        "", placeholder=hint, label=hint, elem_id=name, max_lines=1, container=False, interactive=True
    )
    box.change(None, [box], js=f"(text) => leo.{function}(text)")
    return box


def _tab(name: str) -> gr.Column:
    return gr.Column(elem_id=f"{name}-tab", elem_classes="leo-tab", min_width=0)


def _search_tab(workspace: Workspace) -> None:
    if not workspace.footage:
        return _panel("no-footage", "search/search", "no_footage")
    with gr.Row(elem_id="footage"):
        with gr.Column(elem_classes="leo-card", elem_id="found"):
            _panel("results", "search/search", "results")
        with gr.Column(elem_id="event-stage"):
            _panel("event-player")
            with gr.Column(elem_classes="leo-card", elem_id="marking"):
                _panel("marks", "search/search", "marking")
            with gr.Column(elem_classes="leo-card", elem_id="event-talk"):
                _panel("event-chat", "search/search", "talk")


def _replay_tab() -> gr.Textbox:
    with gr.Row(elem_id="replay"):
        with gr.Column(elem_classes="leo-card", elem_id="browse"):
            box = _filter_box("search", "Search scenes", "searchScenes")
            _panel("scenes", "replay/replay", "scenes")
            _panel("upload", "replay/replay", "upload", LIMITS)
        with gr.Column(elem_id="stage"):
            _panel("player")
            _panel("sees")
        with gr.Column(elem_classes="leo-card", elem_id="talk"):
            _panel("talk-panel", "replay/replay", "talk")
    return box


def _review_tab(workspace: Workspace) -> gr.Textbox:
    _panel("no-review", "review/review", "no_predictions", workspace.index.path, bool(workspace.footage))
    with gr.Row(elem_id="review"):
        with gr.Column(elem_classes="leo-card", elem_id="review-list"):
            with gr.Row(elem_id="filters"):
                _panel("show")
                box = _filter_box("filter", "Filter by text", "filterRows")
                _panel("order")
            _panel("review-table", "review/review", "table")
        with gr.Column(elem_id="review-stage"):
            _panel("review-player")
            with gr.Column(elem_classes="leo-card", elem_id="review-detail"):
                _panel("review-item", "review/review", "detail")
    return box


def mount_page(app: FastAPI, workspace: Workspace, *, can_log_out: bool) -> None:
    page = gr.Blocks(title="drive-leo", analytics_enabled=False, fill_width=True)
    with page:
        _panel("header", "page/parts", "header", can_log_out)
        # Not Gradio's tabs, which draw a tab only once it is opened: the scripts draw in all of them.
        with _tab("search"):
            _search_tab(workspace)
        with _tab("replay"):
            scene_box = _replay_tab()
        with _tab("review"):
            row_box = _review_tab(workspace)
        page.load(
            None, outputs=[scene_box, row_box], js=f"() => leo.start({json.dumps(bool(workspace.footage))})"
        )
    icon = "data:image/svg+xml," + quote(asset("page/icon.html"))
    gr.mount_gradio_app(
        app,
        page,
        "",
        theme=_theme(),
        css="".join(asset(f"{name}.css") for name in _STYLES),
        head=f'<link rel="icon" href="{icon}"><script>{_script()}</script>',
        app_kwargs={"openapi_url": None},
        footer_links=[],
        # Each of these could otherwise be switched on by a GRADIO_ variable.
        ssr_mode=False,
        mcp_server=False,
        run_history=False,
        enable_monitoring=False,
    )
