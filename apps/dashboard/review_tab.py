"""The Review tab's Gradio components and events: the table, its filters, and accepting and correcting."""

from typing import Any

import gradio as gr

from . import views
from .review import ORDERS, Review
from .visit import ReviewVisit
from .wiring import Updates, field, listen, panel
from .workspace import Workspace


class ReviewTab:
    def __init__(self, workspace: Workspace, review: Review) -> None:
        self.workspace, self.review = workspace, review
        self.visit = gr.State(ReviewVisit())
        with gr.Row(elem_id="review"):
            with gr.Column(elem_classes="leo-card", elem_id="review-list"):
                with gr.Row(elem_id="filters"):
                    bare: dict[str, Any] = {"show_label": False, "container": False}
                    show = gr.Radio(
                        review.filters,
                        value="All",
                        label="Show",
                        visible=len(review.filters) > 1,
                        elem_id="show",
                        **bare,
                    )
                    text = field("Filter rows", "Filter by text", "filter")
                    order = gr.Dropdown(
                        list(ORDERS),
                        value=review.first_order,
                        label="Order",
                        filterable=False,
                        visible=review.has_probabilities,
                        elem_id="order",
                        **bare,
                    )
                self.table = panel("review-table", ("open_row", "turn_page"), reveal=True)
            with gr.Column(elem_id="review-stage"):
                self.player = panel("review-player")
                with gr.Column(elem_classes="leo-card", elem_id="review-detail"):
                    self.item = panel("review-item", ("open_row", "accept_row"))
                    with gr.Row(elem_id="review-editor"):
                        self.answer = field(
                            "Corrected answer", "The right answer; Enter saves", "review-answer", 3
                        )
                        save = gr.Button("Save", variant="primary", size="md")
        self.filters = [show, text, order]
        self.panels = [self.table, self.player, self.item, self.answer]

        for event in (show.change, text.change, order.change):
            listen(event, self.select, [self.visit, *self.filters], self.panels)
        for event in (self.table.open_row, self.item.open_row):
            listen(event, self._open, [self.visit], self.panels)
        listen(self.table.turn_page, self._turn_page, [self.visit], self.panels)
        listen(self.item.accept_row, self._accept, [self.visit], self.panels)
        for event in (save.click, self.answer.submit):
            # Leaving the field gives the keys back to the rows.
            saved = listen(event, self._correct, [self.visit, self.answer], self.panels, trigger_mode="once")
            saved.then(js="() => document.activeElement.blur()")

    def select(self, visit: ReviewVisit, show: str, text: str, order: str) -> Updates:
        visit.select(self.review, show, text, order)
        return self._draw(visit)

    def refresh(self, visit: ReviewVisit, show: str, text: str, order: str) -> Updates:
        """For new verdicts. The open row stays open, and so does a correction that is being typed."""
        before = visit.number
        visit.select(self.review, show, text, order, stay=True)
        updates = self._draw(visit)
        if visit.number == before:
            del updates[self.answer]
        return updates

    def _draw(self, visit: ReviewVisit) -> Updates:
        row = visit.row(self.review)
        return {
            self.table: views.review_table(self.workspace, self.review, visit),
            self.player: views.player(self.workspace, row.position if row else None),
            self.item: views.review_item(self.workspace, self.review, visit),
            self.answer: next((given.answer for given in row.answers if given), "") if row else "",
        }

    def _open(self, visit: ReviewVisit, event: gr.EventData) -> Updates:
        visit.go_to(int(event.value))
        return self._draw(visit)

    def _turn_page(self, visit: ReviewVisit, event: gr.EventData) -> Updates:
        visit.go_to(int(event.value) * views.ROWS_A_PAGE)
        return self._draw(visit)

    def _accept(self, visit: ReviewVisit, event: gr.EventData) -> Updates:
        number, column = map(int, event.value.split())
        visit.accept(self.workspace, number, column)
        return self._draw(visit)

    def _correct(self, visit: ReviewVisit, answer: str) -> Updates:
        visit.save(self.workspace, answer)
        return self._draw(visit)
