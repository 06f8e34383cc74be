"""Answering one scene's questions behind one encoding, with the controls and probes that ask if it looked."""

import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile

from drive_leo.endpoint import EndpointError
from drive_leo.errors import DriveLeoError, WriteError
from drive_leo.evaluation.latin_square import FILLER_QUESTION, conversations, orderings
from drive_leo.inference.interface import Answer, Decoding, Encoded, Engine, Exchange, Query, overlapped
from drive_leo.predictions import Prediction
from drive_leo.progress import counted, notify
from drive_leo.reasoning import final_answer
from drive_leo.scenes import Question, Scene
from drive_leo.workflows.predict.tasks import Method, SceneTask

_NO_SCENES_FAULT = (EndpointError, WriteError)


@dataclass
class Outcome:
    """`skipped` says why for each question left out. `memory` is the answering process's peak, in bytes."""

    scene_id: str
    predictions: list[Prediction] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    tiles: int | None = None
    memory: dict[str, int] = field(default_factory=dict)


def peak_memory() -> dict[str, int]:
    peaks = {}
    with suppress(ImportError):  # Windows has no such module.
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peaks["host"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        peaks["gpu"] = max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))
    return peaks


def as_prediction(answer: Answer, scene_id: str = "", question_id: str = "") -> Prediction:
    row = Prediction(
        scene_id,
        question_id,
        answer.text,
        answer.yes_probability,
        answer.cut_short,
        confidence=answer.confidence,
        refused=answer.refused,
        written=answer.written or answer.text,
        reasoning=answer.reasoning or "",
    )
    return with_final_answer(row)


def with_final_answer(row: Prediction) -> Prediction:
    """Reasoning that never ended has none, and counts as cut short."""
    unended = final_answer(row.written) is None
    answer = "" if unended else final_answer(row.answer) or ""
    return replace(
        row,
        answer=answer,
        written=row.written * (row.written != answer),
        cut_short=row.cut_short or unended,
        reasoning_cut_short=unended,
    )


def note_flaws(rows: Sequence[Prediction]) -> None:
    """Say how many answers are not whole ones."""
    unended = sum(row.reasoning_cut_short for row in rows)
    for count, flaw in (
        (unended, "cut short while reasoning; --max-new-tokens allows more, and --no-think asks for none"),
        (sum(row.cut_short for row in rows) - unended, "cut short; --max-new-tokens allows longer ones"),
        (sum(row.refused for row in rows), "refused by the model or its filter"),
        (sum(not (row.answer.strip() or row.refused or row.reasoning_cut_short) for row in rows), "empty"),
    ):
        if count:
            notify(f"{count:,} of {counted(len(rows), 'answer')} {'was' if count == 1 else 'were'} {flaw}.")


def _by_conversation(task: SceneTask) -> Iterator[SceneTask]:
    """A task for each first question with its follow-ups, where any of them is left to answer."""
    first: dict[str | None, str] = {}
    families: dict[str, list[Question]] = {}
    for question in task.scene.questions:
        first[question.id] = first.get(question.parent, question.id)
        families.setdefault(first[question.id], []).append(question)
    for family in families.values():
        if any(question.id not in task.answered for question in family):
            yield replace(task, scene=replace(task.scene, questions=tuple(family)))


def answer_tasks(method: Method, engine: Engine, tasks: Iterable[SceneTask]) -> Iterator[Outcome]:
    return _Answerer(method, engine).run(tasks)


class _Answerer:
    def __init__(self, method: Method, engine: Engine) -> None:
        self.engine, self.method, self._decoding = engine, method, Decoding(seed=method.seed)
        # An endpoint is paid for each answer, so each is kept as it comes, and none is asked for twice.
        self._piecemeal = engine.remote and not method.latin_square

    def run(self, tasks: Iterable[SceneTask]) -> Generator[Outcome, None, None]:
        """Yield outcomes as they end. A failure starts no more, and is raised once those under way end.

        An endpoint's scene comes in several outcomes.
        """
        failures: dict[int, BaseException] = {}

        def attempt(numbered: tuple[int, SceneTask]) -> Outcome:
            number, task = numbered
            outcome = Outcome(task.scene.id)
            try:
                self._fill(outcome, task)
            except BaseException as error:
                # A fault that we did not foresee keeps its traceback, which would not say where it struck.
                error.add_note(f"This happened in scene {task.scene.id!r}.")
                failures[number] = error
                return outcome if self._piecemeal else Outcome(task.scene.id)
            return outcome

        if self._piecemeal:
            tasks = (part for task in tasks for part in _by_conversation(task))
        wanted = takewhile(lambda _: not failures, enumerate(tasks))
        yield from overlapped(self.engine, attempt, wanted, ordered=False)
        if failures:
            raise failures[min(failures)]

    def _fill(self, outcome: Outcome, task: SceneTask) -> None:
        try:
            encoded = self.engine.encode(task.scene, last_only=self.method.control == "last-frame")
            self._answer(task, encoded, outcome)
            if self.method.latin_square:
                self._reorder(task.scene, encoded, outcome)
            if not self.engine.remote:
                views = self.engine.view(task.scene).frames
                if self.method.control == "last-frame":
                    views = tuple(view for view in views if view.frame.time == views[-1].frame.time)
                outcome.tiles = sum(view.tiles for view in views)
        except _NO_SCENES_FAULT:
            raise
        except DriveLeoError as error:
            if not self.method.skip_bad:
                raise DriveLeoError(
                    f"Scene {task.scene.id!r}: {error} --skip-bad goes on without it."
                ) from None
            outcome.predictions, outcome.skipped = [], dict.fromkeys(task.left, str(error))
        outcome.memory = peak_memory()

    def _answer(self, task: SceneTask, encoded: Encoded, outcome: Outcome) -> None:
        """Ask in waves: first the questions with no parent, then those whose parents have been answered."""
        turns: dict[str | None, tuple[Exchange, ...]] = {None: ()}
        waiting = list(task.scene.questions)
        while wave := [question for question in waiting if question.parent in turns]:
            waiting = [question for question in waiting if question.parent not in turns]
            fresh = [
                (q, Query(q.question, turns[q.parent], task.draws[q.id]))
                for q in wave
                if q.id not in task.answered
            ]
            self._ask(task.scene, encoded, fresh, outcome)
            answers = {**task.answered, **{row.question_id: row.answer for row in outcome.predictions}}
            for question in wave:
                if question.id in answers:
                    turns[question.id] = (*turns[question.parent], (question.question, answers[question.id]))
        for question in waiting:
            if question.id not in task.answered:
                outcome.skipped[question.id] = f"it follows {question.parent!r}, which was left out."

    def _ask(
        self, scene: Scene, encoded: Encoded, asked: list[tuple[Question, Query]], outcome: Outcome
    ) -> None:
        if len(asked) > 1 and not self.engine.remote:
            try:
                outcome.predictions += self._predictions(scene, encoded, asked)
                return
            except DriveLeoError as error:
                together = counted(len(asked), "question")
                notify(
                    f"note: scene {scene.id!r}: {together} failed together, so each is asked alone: {error}"
                )
        for question, query in asked:
            try:
                outcome.predictions += self._predictions(scene, encoded, [(question, query)])
            except _NO_SCENES_FAULT:
                raise
            except DriveLeoError as error:
                if not self.method.skip_bad:
                    raise DriveLeoError(f"question {question.id!r}: {error}") from None
                outcome.skipped[question.id] = str(error)

    def _predictions(
        self, scene: Scene, encoded: Encoded, asked: list[tuple[Question, Query]]
    ) -> list[Prediction]:
        questions, queries = zip(*asked, strict=True)
        answers = self.engine.answer(encoded, queries, self._decoding)
        rows = [as_prediction(answer, scene.id, q.id) for q, answer in zip(questions, answers, strict=True)]
        if not self.method.visual_contribution:
            return rows
        texts = [q.answers[0] if q.answers else row.answer for q, row in zip(questions, rows, strict=True)]
        seeing = self.engine.log_prob(encoded, queries, texts)
        blind = self.engine.log_prob(self.engine.encode(replace(scene, frames=())), queries, texts)
        return [
            replace(row, visual_contribution=a - b) for row, a, b in zip(rows, seeing, blind, strict=True)
        ]

    def _reorder(self, scene: Scene, encoded: Encoded, outcome: Outcome) -> None:
        """Hold each conversation in all of its orders at once, a turn at a time."""
        # A follow-up means nothing before its parent, so it takes no part.
        movable = [q for q in scene.questions if q.parent is None and q.id not in outcome.skipped]
        reordered: dict[str, tuple[str, ...]] = {}
        for questions in conversations(movable):
            texts = [*(question.question for question in questions), FILLER_QUESTION]
            square = orderings(len(questions))
            histories: list[list[Exchange]] = [[] for _ in square]
            for turn in zip(*square, strict=True):
                queries = [
                    Query(texts[index], tuple(past)) for index, past in zip(turn, histories, strict=True)
                ]
                answers = self.engine.answer(encoded, queries, self._decoding)
                for past, query, answer in zip(histories, queries, answers, strict=True):
                    past.append((query.question, as_prediction(answer).answer))
            for index, question in enumerate(questions):
                held = zip(square, histories, strict=True)
                reordered[question.id] = tuple(past[order.index(index)][1] for order, past in held)
        outcome.predictions = [
            replace(row, reordered=reordered.get(row.question_id, ())) for row in outcome.predictions
        ]
