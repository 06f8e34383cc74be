"""The Replay tab's Gradio components and events: the scene list, the player and the chat."""

import asyncio
import html
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import gradio as gr

from drive_leo.progress import counted

from . import views
from .assistant import explain
from .uploads import Upload
from .visit import UPLOAD, Visit
from .wiring import Updates, field, follow, listen, panel
from .workspace import Workspace

_REDRAW_SECONDS = 0.06


class ReplayTab:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.visit = gr.State(Visit(), delete_callback=Visit.close)
        self.playhead = gr.Number(visible=False)
        with gr.Row(elem_id="replay"):
            with gr.Column(elem_classes="leo-card", elem_id="browse"):
                self.search = field("Search scenes", "Search scenes", "search")
                self.scenes = panel("scenes", ("open_scene", "turn_page"), reveal=True)
                self.upload = gr.UploadButton(
                    "Upload a video or images", file_count="multiple", size="md", elem_id="upload"
                )
                self.upload_note = panel("upload-note")
            with gr.Column(elem_id="stage"):
                self.player = panel("player", ("move_playhead",))
                self.sees = panel("sees")
            with gr.Column(elem_classes="leo-card", elem_id="talk"):
                self._lay_out_chat()
        self.panels = [
            self.scenes,
            self.upload_note,
            self.player,
            self.sees,
            self.questions,
            self.chat,
            self.editor,
        ]
        self._connect()

    def _lay_out_chat(self) -> None:
        self.questions = panel("questions", ("ask_own",), reveal=True)
        with gr.Row(elem_id="chat-heading"):
            gr.HTML("<h3>Chat</h3>", apply_default_css=False)
            self.write = gr.Button("Add a label", size="sm", elem_classes="leo-link")
            self.clear = gr.Button("New chat", size="sm", elem_classes="leo-link")
        self.chat = panel("chat", ("accept_turn", "correct_turn"))
        with gr.Column(visible=False, elem_id="editor") as self.editor:
            self.label_question = field("Question to save", "Question", "label-question", lines=3)
            self.label_answer = field("Answer to save", "The right answer", "label-answer", lines=3)
            with gr.Row():
                self.save = gr.Button("Save", variant="primary", size="md")
                self.cancel = gr.Button("Cancel", size="md")
        with gr.Row(elem_id="composer"):
            self.question = field("Question", "Ask a question", "question", lines=4)
            self.send = gr.Button("Ask", variant="primary", size="md", elem_id="ask")
            self.stop = gr.Button("Stop", variant="stop", size="md", elem_id="stop")

    def _connect(self) -> None:
        visit, panels = [self.visit], self.panels
        editor = [self.editor, self.label_question, self.label_answer]
        listen(self.search.change, self._search, [*visit, self.search], [self.scenes])
        listen(self.scenes.turn_page, self._turn_page, visit, [self.scenes])
        listen(self.scenes.open_scene, self._open, visit, panels)
        listen(self.player.move_playhead, self._move_playhead, visit, [self.sees])
        follow(self.upload.upload, self._take_upload, [*visit, self.upload], panels)

        # The page reads the playhead as the question is sent, since its last report may be on the way.
        with_playhead = "(...values) => [...values.slice(0, -1), leo.playhead()]"
        typed = [*visit, self.question, self.playhead]
        for asked in (
            listen(self.question.submit, self._ask, typed, [self.question], js=with_playhead),
            listen(self.send.click, self._ask, typed, [self.question], js=with_playhead),
            listen(self.questions.ask_own, self._ask_own, visit, [], trigger_mode="multiple"),
        ):
            follow(asked.then, self._stream, visit, [self.chat], trigger_mode="multiple")
        listen(self.stop.click, self._stop, visit, [self.chat])
        listen(self.clear.click, self._new_chat, visit, [self.chat])

        listen(self.chat.accept_turn, self._accept, visit, [self.chat])
        listen(self.chat.correct_turn, self._correct, visit, editor).then(
            js="() => leo.focus('#label-answer')"
        )
        listen(self.write.click, self._write, visit, editor).then(js="() => leo.focus('#label-question')")
        listen(self.cancel.click, lambda: gr.update(visible=False), [], [self.editor])
        label = [*visit, self.label_question, self.label_answer, self.playhead]
        for event in (self.save.click, self.label_answer.submit):
            listen(event, self._save, label, [self.editor, self.chat], js=with_playhead, trigger_mode="once")

    def draw(self, visit: Visit) -> Updates:
        return self.draw_model(visit) | {
            self.scenes: views.scene_list(self.workspace, visit),
            self.player: views.player(self.workspace, visit.position, visit.open_upload),
            self.questions: views.questions(self.workspace, visit),
            self.editor: gr.update(visible=False),
            self.upload_note: views.upload_note(),
        }

    def draw_model(self, visit: Visit) -> Updates:
        """The panels that change once the model has loaded, or failed to."""
        return {self.sees: views.sees(self.workspace, visit), self.chat: views.chat(self.workspace, visit)}

    def _search(self, visit: Visit, words: str) -> str:
        visit.search, visit.page = words, 0
        return views.scene_list(self.workspace, visit)

    def _turn_page(self, visit: Visit, event: gr.EventData) -> str:
        visit.page = max(0, int(event.value))
        return views.scene_list(self.workspace, visit)

    def _open(self, visit: Visit, event: gr.EventData) -> Updates:
        position = int(event.value)
        if 0 <= position < len(self.workspace.index) or (position == UPLOAD and visit.upload):
            visit.open(position)
        return self.draw(visit)

    def _move_playhead(self, visit: Visit, event: gr.EventData) -> str:
        visit.move_to(float(event.value))
        return views.sees(self.workspace, visit)

    async def _take_upload(self, visit: Visit, files: list[str] | None) -> AsyncIterator[Updates]:
        shares = [0.0]

        def take() -> Updates:
            try:
                visit.take(Upload(files or (), self.workspace.media.folder, shares.append))
                return self.draw(visit)
            except Exception as error:
                return {self.upload_note: views.upload_note(error=explain(error))}
            finally:
                for path in map(Path, files or ()):
                    if path.resolve().is_relative_to(Path(self.upload.GRADIO_CACHE).resolve()):
                        path.unlink(missing_ok=True)

        taking = asyncio.create_task(asyncio.to_thread(take))
        while not taking.done():
            yield {self.upload_note: views.upload_note(share=shares[-1])}
            await asyncio.wait([taking], timeout=0.5)
        yield taking.result()

    def _ask(self, visit: Visit, question: str, playhead: float | None) -> str:
        visit.move_to(playhead)
        visit.ask(self.workspace, question)
        return ""

    def _ask_own(self, visit: Visit, event: gr.EventData) -> None:
        visit.ask_own(self.workspace, int(event.value))

    async def _stream(self, visit: Visit) -> AsyncIterator[str]:
        """Waiting here takes no thread, so any number of questions may wait for the model."""
        shown, busy = None, True
        while busy:
            busy = visit.chat.busy
            if (drawn := views.chat(self.workspace, visit)) != shown:
                yield (shown := drawn)
            await asyncio.sleep(_REDRAW_SECONDS * busy)

    def _stop(self, visit: Visit) -> str:
        visit.chat.stop()
        return views.chat(self.workspace, visit)

    def _new_chat(self, visit: Visit) -> str:
        visit.new_chat()
        return views.chat(self.workspace, visit)

    def _accept(self, visit: Visit, event: gr.EventData) -> str:
        turn = visit.chat.turns[int(event.value)]
        visit.save(self.workspace, turn.question, turn.answer, turn)
        return self._saved(visit)

    def _correct(self, visit: Visit, event: gr.EventData) -> tuple[Any, str, str]:
        turn = visit.correcting = visit.chat.turns[int(event.value)]
        return gr.update(visible=True), turn.question, turn.answer

    def _write(self, visit: Visit) -> tuple[Any, str, str]:
        visit.correcting = None
        return gr.update(visible=True), "", ""

    def _save(self, visit: Visit, question: str, answer: str, playhead: float | None) -> tuple[Any, str]:
        visit.move_to(playhead)
        visit.save(self.workspace, question, answer, visit.correcting)
        return gr.update(visible=False), self._saved(visit)

    def _saved(self, visit: Visit) -> str:
        labels = self.workspace.labels
        gr.Info(html.escape(f"{labels.path} now holds {counted(len(labels), 'answer')}."), duration=4)
        return views.chat(self.workspace, visit)
