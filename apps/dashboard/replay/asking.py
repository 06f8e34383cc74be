"""One turn of the chat, as a page asks for it."""

from collections.abc import Generator
from contextlib import closing
from functools import partial

from drive_leo.inference.interface import Exchange, Query

from ..action import Reply, Stream
from ..player.drawings import drawings
from ..saving.actions import shown
from ..saving.questions import question_in_words
from ..subjects import Subject, shown_question
from ..workspace import Workspace


class Ask(Stream):
    """`question_id` names one of the scene's own questions."""

    subject: Subject
    question: str
    question_id: str | None = None
    history: tuple[Exchange, ...] = ()

    def news(self, workspace: Workspace) -> Generator[Reply, None, None]:
        scene = self.subject.find(workspace)
        if self.question_id is None:
            # Not a follow-up of the scene's: in the same words, it would be about something else.
            question = question_in_words((q for q in scene.questions if q.parent is None), self.question)
        else:
            question = shown_question(scene, self.question_id, self.question)
        references, key = question.answers if self.question_id else (), (scene.id, question.id)
        drawn = partial(drawings, workspace.media, scene, self.question, references)
        time, reviewed, _ = workspace.labels.changes(None)
        yield {
            "label": {"key": key, "question": question.question},
            "saved": {"label": shown(reviewed.get(key)), "time": time},
            "references": list(dict.fromkeys(references)),
            "drawings": drawn(),
        }
        answer, query = "", Query(self.question, self.history)
        with closing(workspace.assistant.reply(scene, query, references)) as reply:
            for news in reply:
                answer = news.get("answer", answer)
                yield news
        yield {"stage": "done", "drawings": drawn({"Model": answer})}
