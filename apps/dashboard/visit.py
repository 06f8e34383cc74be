"""What one browser is looking at, and what it can do there. Nothing here is shared with another."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Scene

from .chat import Chat, Turn
from .labels import Source
from .review import Review, Row
from .uploads import Upload
from .workspace import Workspace

UPLOAD = -1
"""The position of a visit's upload, ahead of the file's scenes."""

KEPT_CHATS = 20


@dataclass
class Visit:
    """The Replay tab. `correcting` is the turn whose answer is in the editor."""

    search: str = ""
    page: int = 0
    position: int = 0
    upload: Upload | None = None
    playhead: float = 0.0
    chats: OrderedDict[int, Chat] = field(default_factory=OrderedDict)
    correcting: Turn | None = None

    @property
    def open_upload(self) -> Upload | None:
        return self.upload if self.position == UPLOAD else None

    @property
    def chat(self) -> Chat:
        return self.chats.setdefault(self.position, Chat())

    def subject(self, workspace: Workspace) -> Scene:
        """What a question asked now would be about."""
        upload = self.open_upload
        return upload.clip(self.playhead) if upload else workspace.index[self.position]

    def open(self, position: int) -> None:
        if position == self.position:
            return
        self.chat.stop()
        self.position, self.correcting = position, None
        self.chats[position] = self.chats.pop(position, Chat())
        if len(self.chats) > KEPT_CHATS:
            self.chats.popitem(last=False)
        if self.open_upload:
            self.playhead = self.open_upload.start_at

    def move_to(self, playhead: float | None) -> None:
        """None is from a page whose video has yet to load."""
        if playhead is not None:
            self.playhead = playhead

    def take(self, upload: Upload) -> None:
        """A new upload replaces the last."""
        self.close()
        self.chats.pop(UPLOAD, None)
        self.upload, self.position, self.playhead, self.correcting = upload, UPLOAD, upload.start_at, None

    def ask(self, workspace: Workspace, question: str) -> Turn:
        turn = self.chat.add_typed(self.subject(workspace), question)
        workspace.assistant.submit(turn)
        return turn

    def ask_own(self, workspace: Workspace, number: int) -> Turn:
        scene = self.subject(workspace)
        turns = self.chat.add_own(scene, scene.questions[number])
        for turn in turns:
            workspace.assistant.submit(turn)
        return turns[-1]

    def new_chat(self) -> None:
        self.chat.stop()
        self.chats[self.position] = Chat()

    def save(self, workspace: Workspace, question: str, answer: str, turn: Turn | None) -> None:
        """Save an answer to a turn's question, or, with no turn or in other words, to a new question."""
        scene = turn.scene if turn else self.subject(workspace)
        same = turn if turn and turn.question.strip() == question.strip() else None
        source = _source(answer, [same.answer] if same else [])
        own = same.own.id if same and same.own else None
        workspace.labels.save(
            scene, question, answer, source, question_id=own, uploaded=bool(self.open_upload)
        )
        if same:
            same.saved = source

    def close(self) -> None:
        self.chat.stop()
        if self.upload:
            self.upload.delete()


@dataclass
class ReviewVisit:
    """The Review tab. `listed` holds the numbers of the rows that pass the filters, in their order."""

    listed: Sequence[int] = ()
    place: int = 0

    def select(self, review: Review, show: str, text: str, order: str, *, stay: bool = False) -> None:
        """With `stay`, the open row remains so if it is still listed."""
        current = self.number if stay else None
        listed = review.select(show, text, order)
        self.listed, self.place = listed, listed.index(current) if current in listed else 0

    @property
    def number(self) -> int | None:
        return self.listed[self.place] if self.listed else None

    def row(self, review: Review | None) -> Row | None:
        return None if review is None or self.number is None else review.rows[self.number]

    def go_to(self, place: int) -> None:
        self.place = max(0, min(place, len(self.listed) - 1))

    def save(self, workspace: Workspace, answer: str) -> None:
        """Save an answer for the open row, and go on to the next."""
        if (row := self.row(workspace.review)) is None:
            raise DriveLeoError("No row is open; loosen the filters.")
        source = _source(answer, [given.answer for given in row.answers if given])
        workspace.labels.save(
            workspace.index[row.position], row.question.question, answer, source, question_id=row.question.id
        )
        self.go_to(self.place + 1)

    def accept(self, workspace: Workspace, number: int, column: int) -> None:
        """`number` is the row that the page showed: a second key press must not accept the next unseen."""
        row = self.row(workspace.review)
        if row and number == self.number and (given := row.answers[column]):
            self.save(workspace, given.answer)


def _source(answer: str, by_models: Sequence[str]) -> Source:
    return "model" if answer.strip() in map(str.strip, by_models) else "user"
