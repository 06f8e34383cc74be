"""The page: its theme and its layout. It runs no Python for an event; its scripts call `routes.py`."""

import json
from typing import Any

import gradio as gr

from .. import views
from ..replay.uploads import LIMITS
from ..review.table import ALL, Review
from ..workspace import Workspace

_SCRIPTS = (
    "page/link",
    "review/saves",
    "replay/player",
    "replay/chat",
    "replay/replay",
    "review/review",
    "page/page",
)


def script() -> str:
    """The scripts share one scope, in this order."""
    return '(() => {"use strict";\n' + "\n".join(views.asset(f"{name}.js") for name in _SCRIPTS) + "})();"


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


def _panel(name: str, content: str = "") -> None:
    gr.HTML(content, elem_id=name, elem_classes="leo-panel", js_on_load=None, apply_default_css=False)


def _bare(label: str, name: str) -> dict[str, Any]:
    return {"label": label, "elem_id": name, "show_label": False, "container": False, "interactive": True}


def _replay_tab() -> list[Any]:
    with gr.Row(elem_id="replay"):
        with gr.Column(elem_classes="leo-card", elem_id="browse"):
            search = gr.Textbox(
                "", placeholder="Search scenes", max_lines=1, **_bare("Search scenes", "search")
            )
            _panel("scenes", views.render("replay/replay", "scenes"))
            upload = gr.UploadButton(
                "Upload a video or images", file_count="multiple", size="md", elem_id="upload"
            )
            _panel("upload-note", views.render("replay/replay", "upload_note", LIMITS))
        with gr.Column(elem_id="stage"):
            _panel("player", views.render("replay/player", "slot"))
            _panel("sees", views.render("replay/player", "slot"))
        with gr.Column(elem_classes="leo-card", elem_id="talk"):
            _panel("talk-panel", views.render("replay/replay", "talk"))
    search.change(None, [search], js="(text) => leo.search(text)")
    upload.upload(None, [upload], js="(files) => { leo.upload(files); }")
    return [search]


def _review_tab(review: Review) -> list[Any]:
    with gr.Row(elem_id="review"):
        with gr.Column(elem_classes="leo-card", elem_id="review-list"):
            with gr.Row(elem_id="filters"):
                filters: list[Any] = [
                    gr.Radio(review.filters, value=ALL, **_bare("Show", "show")),
                    gr.Textbox(
                        "", placeholder="Filter by text", max_lines=1, **_bare("Filter rows", "filter")
                    ),
                    gr.Dropdown(
                        list(review.orders),
                        value=review.first_order,
                        filterable=False,
                        visible=len(review.orders) > 1,
                        **_bare("Order", "order"),
                    ),
                ]
            _panel("review-table", views.render("review/review", "table", review))
        with gr.Column(elem_id="review-stage"):
            _panel("review-player", views.render("replay/player", "slot"))
            with gr.Column(elem_classes="leo-card", elem_id="review-detail"):
                _panel("review-item", views.render("review/review", "detail", review))
    for control in filters:
        control.change(None, filters, js="(show, filter, order) => leo.filter({ show, filter, order })")
    return filters


def _offered(review: Review | None) -> dict[str, list[str]]:
    if review is None:
        return {}
    return {"show": review.filters, "filter": [""], "order": [review.first_order, *review.orders]}


def build_page(workspace: Workspace, *, can_log_out: bool = False) -> gr.Blocks:
    """Fields whose text is saved are plain HTML: Gradio's take a value or the focus some frames late."""
    page = gr.Blocks(title="drive-leo", analytics_enabled=False, fill_width=True)
    with page:
        _panel("header", views.render("replay/player", "header", workspace, can_log_out))
        with gr.Tabs(elem_id="tabs") as tabs:
            with gr.Tab("Replay", id="replay"):
                controls = _replay_tab()
            with gr.Tab("Review", id="review"):
                if workspace.review:
                    controls += _review_tab(workspace.review)
                else:
                    _panel("no-review", views.render("review/review", "no_predictions", workspace))
        tabs.change(None, js="() => { leo.tabChanged(); }")
        page.load(
            None, outputs=[tabs, *controls], js=f"() => leo.start({json.dumps(_offered(workspace.review))})"
        )
    return page
