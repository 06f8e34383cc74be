"""A search's folder, opened to be asked more. Threads may share it, and it writes nothing."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Engine
from drive_leo.media.images import read_image
from drive_leo.scenes import Question, Scene
from drive_leo.storage.digests import content_digest
from drive_leo.storage.files import StrPath
from drive_leo.workflows.search import folder as layout
from drive_leo.workflows.search import ranking
from drive_leo.workflows.search.checks import Asking, Checker, ask, opened_store
from drive_leo.workflows.search.events import BEST_FEW, CUT_OFF, Finding, Scores, chances, find_events
from drive_leo.workflows.search.folder import Asked, Contents
from drive_leo.workflows.search.index import Fault, Index, Stored, Vectors
from drive_leo.workflows.search.marks import Mark, Placing
from drive_leo.workflows.search.phrases import as_phrase, as_question, like_question
from drive_leo.workflows.search.recordings import Clip
from drive_leo.workflows.wordings import gather_questions

if TYPE_CHECKING:
    from drive_leo.workflows.search.embedder import Embedder

Sought = str | int | Path | Asked
"""A phrase or a question, a moment or a picture that others should look like, or one of the folder's own."""


@typed_call
def open_search(folder: StrPath, device: str = "auto") -> "Searched":
    """Loads no model until a new question needs it."""
    path = Path(os.path.realpath(folder))
    if not layout.read_record(path).get("complete"):
        raise DriveLeoError(f"The search in {folder} was stopped before its end; run it again to go on.")
    contents = layout.read_contents(path)
    return Searched(path, contents, partial(_load_embedder, contents, device))


def _load_embedder(contents: Contents, device: str) -> "Embedder":
    from drive_leo.workflows.search.embedder import Embedder

    index = contents.index or {}
    embedder = Embedder(index["model"], index["revision"], device)
    if embedder.describe()["identity"] != index["identity"]:
        raise DriveLeoError(f"{index['model']} has changed since it made this index; run the search again.")
    return embedder


class Searched:
    def __init__(self, folder: Path, contents: Contents, load: Callable[[], "Embedder"]) -> None:
        self.folder, self.library, self.indexed = folder, contents.library, contents.index is not None
        self.questions = [asked.question for asked in contents.asked]
        self._contents, self._load, self._lock = contents, lru_cache(maxsize=1)(load), threading.Lock()
        self._placing = Placing(self.library)
        self._phrases = lru_cache(maxsize=1)(lambda: ranking.Phrases(self.embedder()))
        # A page asks again after every mark and check.
        self._phrase = lru_cache(maxsize=256)(lambda phrase: self._phrases().target(phrase))
        self._picture = lru_cache(maxsize=1024)(
            lambda path, _: self.embedder().embed_picture(read_image(path))
        )
        self._odds = lru_cache(maxsize=8)(self._index_odds)
        self._answers = lru_cache(maxsize=8)(self._stored_answers)

    def load(self) -> None:
        """All that the first question would wait for."""
        self._phrases()
        self._index  # noqa: B018

    def embedder(self) -> "Embedder":
        self._require_index()
        with self._lock:
            return self._load()

    def _require_index(self) -> None:
        if not self.indexed:
            raise DriveLeoError(
                f"{self.folder} has no index, so it answers only its own questions; "
                "run `drive-leo search` into it without --every-moment."
            )

    def asked(self, query: Sought) -> Asked:
        """With the options that the folder holds for it."""
        if isinstance(query, Asked):
            return query
        if isinstance(query, str):
            wording = as_question(gather_questions(query)[0].question)
            alike = [one for one in self._contents.asked if as_question(one.question) == wording]
            return min(alike, key=lambda one: one.question != query, default=Asked(query))
        name = query.name if isinstance(query, Path) else self.library.scene_id(query)
        return Asked(like_question(name))

    def question(self, query: Sought) -> Question:
        """What an answering model is asked, and what a person's mark is saved under."""
        asked = self.asked(query)
        (worded,) = gather_questions(as_question(asked.question))
        return Question(worded.id, worded.question, category=asked.category)

    def marks(self, scenes: Iterable[Scene], query: Sought) -> list[Mark]:
        return self._placing.marks(scenes, self.asked(query).question)

    def rank(
        self,
        query: Sought,
        marks: Sequence[Mark] = (),
        checks: Mapping[int, float] | None = None,
        limit: int | None = None,
        at_least: int = BEST_FEW,
    ) -> Finding:
        """`marks` and `checks`, an answering model's P(yes) by moment, are laid over the stored ones."""
        asked = self.asked(query)
        every = (*self.marks(asked.marks, asked), *marks)
        marks = tuple({one.picture if one.moment is None else one.moment: one for one in every}.values())
        answers = (
            self._answers(asked.checker.key, asked.question, asked.checker.clip) if asked.checker else None
        )
        if asked.every_moment and answers is not None:
            unchecked, checks = answers, {}
            scores = ranking.shifted_to_marks(answers, marks)
        else:
            like = self.folder / asked.like if asked.like else query
            sought = like if isinstance(like, int | Path) else as_phrase(asked.question)
            odds = self._odds(sought, marks, isinstance(sought, Path) and self._digest(sought))
            known = (
                () if answers is None else ((int(m), float(answers[m])) for m in np.flatnonzero(answers >= 0))
            )
            checks = dict(known) | dict(checks or {})
            unchecked, scores = chances(odds), chances(ranking.with_checks(odds, checks))
        threshold = CUT_OFF if asked.threshold is None else asked.threshold
        for mark in sorted(marks, key=lambda one: one.right):
            if mark.moment is not None:
                for moment in [mark.moment] if mark.right else self._ruled_out(mark.moment, mark.places):
                    scores[moment] = float(mark.right)
        events, count = find_events(
            asked.question, scores, self.library, threshold, asked.gap, limit=limit, at_least=at_least
        )
        given = asked.threshold is not None
        return Finding(asked.question, scores, threshold, given, events, count, unchecked, checks, len(marks))

    def check(
        self, engine: Engine, query: Sought, moments: Iterable[int]
    ) -> Generator[tuple[int, float], None, None]:
        """The model's P(yes) for each moment, as it comes. Closing it stops the work."""
        question, checker = self.question(query).question, Checker.of(engine, self.library.clip)
        whole = (moment for moment in moments if self.library.times[moment] >= checker.earliest)
        parts = (part for moment in whole for part in self.library.parts([moment], checker.clip))
        with closing(ask(engine, (Asking(part, [[question]]) for part in parts), checker.clip)) as results:
            for result in results:
                if isinstance(result, Fault):
                    raise DriveLeoError(result.reason)
                yield result.moment, result.yes[question]

    def _stored_answers(self, model: str, question: str, clip: Clip) -> Scores:
        if self._contents.version_1:
            return self._contents.scores[question]
        if not (self.folder / layout.STORE).exists():
            return np.full(len(self.library), np.nan)
        with opened_store(self.folder / layout.STORE) as store:
            return store.get(model, as_question(question), self.library.clip_keys(clip))

    @cached_property
    def _index(self) -> tuple[Stored, NDArray[np.intp]]:
        """All vectors, and each moment's rows among them."""
        self._require_index()
        index = Index(self.folder / layout.INDEX, self._contents.index or {})
        if ((rows := index.rows(self.library.picture_keys)) < 0).any():
            raise DriveLeoError(f"Part of {self.folder / layout.INDEX} is missing; run the search again.")
        return index.stored(), rows

    @staticmethod
    def _digest(picture: StrPath) -> str:
        return content_digest(picture) if os.path.isfile(picture) else ""

    def _vectors(self, example: int | StrPath) -> Vectors:
        """[cameras, regions, width]."""
        stored, rows = self._index
        if isinstance(example, int):
            return stored.vectors(rows[example])
        return np.stack([self._picture(Path(example), self._digest(example))] * rows.shape[1])

    def _index_odds(self, sought: str | int | Path, marks: Sequence[Mark], _digest: object) -> Scores:
        stored, rows = self._index
        if isinstance(sought, str):
            target = self._phrase(sought)
        else:
            target = ranking.of_picture(self._vectors(sought)[0])
        if marks:
            shown = np.stack(
                [self._vectors(one.picture if one.moment is None else one.moment) for one in marks]
            )
            target = ranking.learnt(target, shown, np.array([one.right for one in marks]))
        return np.asarray(target.odds(stored.products(target.direction))[rows].max(axis=1))

    def _ruled_out(self, moment: int, played: range) -> set[int]:
        """What was played, and the neighbours that look the same, which would else be new events."""
        found, within = {moment, *played}, self.library.recording_of(moment).moments
        for step in (-1, 1) if self.indexed else ():
            other = moment + step
            while other in within and ranking.look_the_same(self._vectors(moment), self._vectors(other)):
                found.add(other)
                other += step
        return found
