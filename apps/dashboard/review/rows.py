"""The review's rows: each question of the scenes, with each file's answer to it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.answer_files import AnswerFile
from drive_leo.evaluation.answers.lining_up import keyed_rows
from drive_leo.evaluation.answers.references import References, scene_references
from drive_leo.evaluation.metrics import geometry, number, rules
from drive_leo.predictions import Prediction
from drive_leo.progress import counted, track
from drive_leo.reasoning import split_reasoning
from drive_leo.scenes import Question
from drive_leo.tables import clean_text

from ..index import SceneIndex
from ..saving.questions import is_label, is_reviewed

_Given = dict[int, dict[str, Prediction]]
"""A file's answers, by their scene's position and their question's id."""


@dataclass(slots=True)
class ReviewRow:
    """A question, the position of its scene, which has so many `frames`, and each file's answer to it.

    A verdict is None where that file has no answer, or the question has no reference.
    `taken_in` is the question as the scenes hold it, where a person has already passed its label.
    """

    position: int
    scene_id: str
    question: Question
    answers: tuple[Prediction | None, ...]
    verdicts: tuple[bool | None, ...] = ()
    taken_in: Question | None = None
    frames: int = 0

    @property
    def closed(self) -> bool:
        """With no judge, an open answer may be right in other words; all that is known is that it differs."""
        asked = self.question.question, self.question.answers
        return bool(rules.choices(*asked, "") or number.readings(*asked, "") or geometry.is_geometric(*asked))

    @property
    def yes_probability(self) -> float | None:
        """From the first file that gives one."""
        return next((a.yes_probability for a in self.answers if a and a.yes_probability is not None), None)

    @property
    def reasonings(self) -> list[str]:
        return [(a.reasoning or split_reasoning(a.written, whole=True)[0]) if a else "" for a in self.answers]

    @property
    def text(self) -> str:
        answers = (given.answer for given in self.answers if given)
        return "\n".join((self.scene_id, self.question.question, *self.question.answers, *answers)).casefold()


def label_rows(index: SceneIndex) -> Iterator[ReviewRow]:
    """The answers that `drive-leo label` wrote into the scenes, and the questions that it left."""
    for position in track(range(len(index)), "Reading labels", "scene"):
        scene_id, _, questions = index.questions(position)
        for label in questions:
            if is_label(label) or not label.answers:
                asked = Question(label.id, label.question, confidence=label.confidence)
                given = None
                if label.answers:
                    given = Prediction(scene_id, label.id, label.answers[0], reasoning=label.reasoning or "")
                yield ReviewRow(
                    position, scene_id, asked, (given,), (), label if is_reviewed(label) else None
                )


def by_probability(file: AnswerFile) -> AnswerFile:
    """A search's answers say which side of its cut-off a score lies, which may be No beside 0.98."""
    file.rows = [
        row if (yes := row.yes_probability) is None else replace(row, answer="Yes" if yes >= 0.5 else "No")
        for row in file.rows
    ]
    return file


def first_rows(index: SceneIndex, beginnings: Sequence[AnswerFile]) -> list[ReviewRow]:
    """The questions that every file answers in its first rows. The rest of a file may answer any other."""
    if not all(map(_has_ids, beginnings)):
        return []
    given = [_placed(index, file.rows)[0] for file in beginnings]
    rows = (row for position in sorted(given[0]) for row in _scenes_rows(index, position, beginnings, given))
    return [row for row in rows if all(row.answers)]


def all_rows(
    index: SceneIndex, files: Sequence[AnswerFile], note: Callable[[str], None]
) -> Iterator[ReviewRow]:
    placed = [_placed(index, _with_ids(index, file)) for file in files]
    given, matched = [answers for answers, _, _ in placed], [0] * len(files)
    for position in track(range(len(index)), "Matching predictions", "scene"):
        for row in _scenes_rows(index, position, files, given):
            for column, answer in enumerate(row.answers):
                matched[column] += answer is not None
            yield row
    for file, (_, count, twice), found in zip(files, placed, matched, strict=True):
        if not found:
            raise DriveLeoError(
                f"{file.source} has {counted(count, 'answer')}, but none to a question in {index.path}; "
                "give the scene file that they were predicted from."
            )
        if twice:
            note(f"{file.source} answers {counted(twice, 'question')} twice; the first is shown.")
        if found < count:
            note(f"Left out of {file.source}: {counted(count - found, 'answer')} to no question here.")


def _scenes_rows(
    index: SceneIndex, position: int, files: Sequence[AnswerFile], given: Sequence[_Given]
) -> Iterator[ReviewRow]:
    scene_id, frames, questions = index.questions(position)
    own = [answers.get(position, {}) for answers in given]
    for question in questions:
        name = clean_text(question.id)
        found = tuple([answers.get(name) for answers in own])
        for file, answer in zip(files, found, strict=True):
            if answer:
                file.check(answer, scene_id, question.question)
        yield ReviewRow(position, scene_id, question, found, frames=frames)


def _with_ids(index: SceneIndex, file: AnswerFile) -> Sequence[Prediction]:
    """Other tools' rows may lack ids, and are then paired with the questions as `score` pairs them."""
    if _has_ids(file):
        file.note(file.table.answer_note)
        return file.rows
    scenes = (index[position] for position in range(len(index)))
    return keyed_rows(file, References(str(index.path), scene_references(scenes), []))


def _has_ids(file: AnswerFile) -> bool:
    return all(row.segment_id and row.question_id for row in file.rows)


def _placed(index: SceneIndex, rows: Sequence[Prediction]) -> tuple[_Given, int, int]:
    """The answers, how many questions they answer, and how often one is answered again differently."""
    given: _Given = defaultdict(dict)
    strays, twice, segment, position = set(), 0, None, None
    for row in rows:
        if row.segment_id != segment:
            segment, position = row.segment_id, index.position(row.segment_id)
        if position is None:
            strays.add(row.key)
        else:
            twice += given[position].setdefault(clean_text(row.question_id), row).answer != row.answer
    return given, sum(map(len, given.values())) + len(strays), twice
