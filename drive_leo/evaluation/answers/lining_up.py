"""Answers lined up with the references' questions: by their ids, or else by what their rows say."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import add
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.answer_files import AnswerFile
from drive_leo.evaluation.answers.other_tools import Held
from drive_leo.evaluation.answers.prompts import has_instructions_around, heart, letters
from drive_leo.evaluation.answers.reference_files import held_keys, is_scene_file
from drive_leo.evaluation.answers.references import Reference, References, quoted
from drive_leo.evaluation.answers.short_answers import words
from drive_leo.evaluation.metrics.rules import choices, final_references, matches
from drive_leo.predictions import Key, Prediction
from drive_leo.scenes import fingerprint, iter_scenes

_COPIED_SHARE = 0.95


def _with_scene_ids(answers: AnswerFile, known: Sequence[Key]) -> list[Prediction]:
    if all(row.segment_id for row in answers.rows):
        return answers.rows
    uses, is_known = Counter(question_id for _, question_id in known), set(known).__contains__
    scene_of = {question_id: scene_id for scene_id, question_id in known}
    rows = []
    for row, held in zip(answers.rows, answers.table.held or [Held("")] * len(answers.rows), strict=True):
        scene_id = row.segment_id or held.scene_id * is_known((held.scene_id, row.question_id))
        if not scene_id and uses[row.question_id] > 1:
            raise DriveLeoError(
                f"{answers.source}: {uses[row.question_id]} scenes have a question {row.question_id!r}; "
                "say which in a segment_id column."
            )
        rows.append(replace(row, segment_id=scene_id or scene_of.get(row.question_id, "")))
    return rows


@lru_cache(maxsize=1 << 16)
def _truths(question: str, references: tuple[str, ...]) -> frozenset[str]:
    """References in a form that is the same in two files, though one says "B" and the other "B. Turning"."""
    picked = choices(question, references, "")
    said = (" ".join(words(text)) for text in final_references(references))
    return frozenset([picked[0]] if picked else said)


def _ending(picture: str, parts: int) -> str:
    return "/".join(picture.replace("\\", "/").split("/")[-parts:])


class _Pairing:
    """Finds each row's question by its text, its scene or pictures, and its reference."""

    def __init__(self, answers: AnswerFile, references: References) -> None:
        self._answers, self._references = answers, references
        self._held, self._items = answers.table.held, references.items
        self._theirs, self._ours = self._places()

    def _places(self) -> tuple[list[str], list[str]]:
        """The rows' and the questions' scenes and pictures, as far as both name them alike; or blank."""
        held, items = self._held, self._items
        theirs, ours = [each.scene_id for each in held], [item.key[0] for item in items]
        named = all(theirs) and not set(theirs).isdisjoint(ours)
        if not named:
            theirs, ours = [""] * len(held), [""] * len(items)
        pictures = [item.picture or (item.frames[-1].path if item.frames else "") for item in items]
        if not (all(each.pictures for each in held) and all(pictures)):
            return theirs, ours
        # Two tools may keep the same pictures under different folders.
        for parts in (3, 2, 1):
            their_ends = [_ending(each.pictures[-1], parts) for each in held]
            our_ends = [_ending(picture, parts) for picture in pictures]
            if not set(their_ends).isdisjoint(our_ends) or (parts == 1 and not named):
                return list(map(add, theirs, their_ends)), list(map(add, ours, our_ends))
        return theirs, ours

    def _same_truth(self, held: Held, item: Reference) -> bool:
        if not held.references or held.references == item.answers:
            return True
        return not _truths(item.question, held.references).isdisjoint(_truths(item.question, item.answers))

    def _fits(self, row: int, place: int, *, truth: bool = True) -> bool:
        held, item = self._held[row], self._items[place]
        if self._theirs[row] != self._ours[place] or (truth and not self._same_truth(held, item)):
            return False
        return self._answers.asks(held.question, item.question) or (
            self._references.held and has_instructions_around(item.question, held.question)
        )

    def _by_id(self, rows: Sequence[int]) -> list[int] | None:
        places = {item.key[1]: place for place, item in enumerate(self._items)}
        found = [places.get(self._answers.rows[row].question_id, -1) for row in rows]
        fit = -1 not in found and all(map(self._fits, rows, found))
        return found if fit and len(places) == len(self._items) else None

    def _in_order(self, rows: Sequence[int]) -> list[int] | None:
        places = list(range(len(self._items)))
        told = any(each.question or each.references for each in self._held)
        if not told or len(rows) != len(places) or not all(map(self._fits, rows, places)):
            return None
        if not any(self._ours):
            self._answers.note(
                f"{Path(self._answers.source).name} is paired with the questions in their order."
            )
        return places

    def _by_content(self, rows: Sequence[int]) -> list[int]:
        ways: list[Callable[[str], Hashable]] = [letters, heart]
        index: dict[Hashable, list[int]] = defaultdict(list)
        for place, item in enumerate(self._items):
            for way in ways:
                for truth in ("", *_truths(item.question, item.answers)):
                    index[way, way(item.question), self._ours[place], truth].append(place)
        found = []
        for row in rows:
            held = self._held[row]
            truths = ("", *_truths(held.question, held.references))
            groups = [
                index.get((way, way(held.question), self._theirs[row], t), []) for way in ways for t in truths
            ]
            alone = (group[0] for group in groups if len(group) == 1)
            fitting = next(
                (each for each in alone if self._fits(row, each, truth=self._references.held)), None
            )
            if fitting is None:
                raise self._unpaired(held, groups)
            found.append(fitting)
        return found

    def _unpaired(self, held: Held, groups: Sequence[Sequence[int]]) -> DriveLeoError:
        fewest, other = min(filter(None, groups), key=len, default=()), self._references.path
        if len(fewest) > 1:
            reason = f"{len(fewest):,} rows of {other} ask that in another order; nothing tells them apart"
        elif fewest and not self._same_truth(held, item := self._items[fewest[0]]):
            reason = (
                f"its reference is {quoted(held.references[0])}, and {quoted(item.answers[0])} in {other}"
            )
        else:
            reason = f"{other} has no such question" + (" on that scene" if any(self._ours) else "")
        return DriveLeoError(
            f"{self._answers.source}, {held.where} ({quoted(held.question)}) cannot be paired: {reason}; "
            "give files on the same questions, in the same order or with the same ids."
        )

    def rows(self) -> list[Prediction]:
        # What has no reference is not scored, in either file.
        skips = self._references.held and any(each.references for each in self._held)
        rows = [n for n, each in enumerate(self._held) if not skips or final_references(each.references)]
        places = self._by_id(rows) or self._in_order(rows) or self._by_content(rows)
        keys = (self._items[place].key for place in places)
        return [
            replace(self._answers.rows[row], segment_id=key[0], question_id=key[1], question="")
            for row, key in zip(rows, keys, strict=True)
        ]


def keyed_rows(answers: AnswerFile, references: References) -> list[Prediction]:
    """The file's rows under the references' ids. One with ids of its own is not checked against them yet."""
    held, known = answers.table.held, [*(item.key for item in references.items), *references.unscored]
    if references.held and answers.path == references.path and not answers.scored:
        answers.note(answers.table.taken)
        keyed = zip(answers.rows, held_keys(answers), strict=True)
        return [replace(row, segment_id=key[0], question_id=key[1], question="") for row, key in keyed]
    if references.held and held:
        answers.note(answers.table.taken)
        return _Pairing(answers, references).rows()
    answers.note(answers.table.answer_note)
    ids = {row.question_id for row in answers.rows}
    if ids.isdisjoint(key[1] for key in known) and any(each.question for each in held):
        return _Pairing(answers, references).rows()
    if ids == {""}:
        raise DriveLeoError(
            f"{answers.source} has no ids or questions to find its references by; add a question_id."
        )
    return _with_scene_ids(answers, known)


def _counted(keys: Sequence[Key], one: str, many: str, remedy: str) -> str:
    scene_id, question_id = keys[0]
    example = f"{quoted(question_id)}" + (f" in scene {quoted(scene_id)}" if scene_id else "")
    if len(keys) == 1:
        return f"1 {one} ({example}; {remedy})"
    return f"{len(keys)} {many} (such as {example}; {remedy})"


def _note_older_record(answers: AnswerFile, references: References) -> None:
    """A record that does not identify each question can tell only that something has changed."""
    if not answers.record or "questions" in answers.record:
        return
    then = answers.record["scenes"]
    path = next(filter(is_scene_file, map(Path, (references.path, then["path"]))), None)
    if path and fingerprint(scene for scene in iter_scenes(path) if scene.questions) != then["fingerprint"]:
        answers.note(
            f"{path} differs from the scenes that {answers.name} was predicted on, and its older record "
            "cannot tell how. If a question was edited, predict again; changed references do no harm."
        )


def _check_not_copied(answers: AnswerFile, references: References, run: Sequence[Prediction | None]) -> None:
    """Answers that all but repeat the references may be a copy of them, under a name that we misread."""
    pairs = [(item, row) for item, row in zip(references.items, run, strict=True) if row]
    if not pairs or answers.record:
        return
    rivals, copies = answers.table.unknown, (matches(row.answer, item.answers) for item, row in pairs)
    if rivals and sum(copies) >= _COPIED_SHARE * len(pairs):
        raise DriveLeoError(
            f"{answers.source}: 'answer' repeats the references, so the model's answers may be in "
            f"{' or '.join(map(repr, rivals[:6]))}; name the model's column with --answer-column."
        )
    if any(each.question for each in answers.table.held) and all(row.answer in i.answers for i, row in pairs):
        answers.note(
            f"Every answer of {answers.name} is a copy of its reference; check that they are a model's."
        )


def line_up(
    answers: AnswerFile,
    references: References,
    *,
    allow_missing: bool = False,
    allow_duplicates: bool = False,
) -> list[Prediction | None]:
    """Each reference's prediction, or None where it has none and that is allowed."""
    wanted = [item.key for item in references.items]
    rows = keyed_rows(answers, references)
    keys = [row.key for row in rows]
    first = dict(zip(reversed(keys), reversed(rows), strict=True))
    run = [first.get(key) for key in wanted]
    # Before the ids are counted, since the remedy for a missing one would hide this.
    for item, row in zip(references.items, run, strict=True):
        if row:
            answers.check(row, item.key[0], item.question)
    uses, is_known = Counter(keys), {*wanted, *references.unscored}.__contains__
    problems = []
    if not allow_missing and (
        missing := [key for key in wanted if key not in first and key not in answers.excused]
    ):
        remedy = "--allow-missing counts a missing answer as wrong"
        problems.append(_counted(missing, "question with no row", "questions with no row", remedy))
    if unknown := [key for key in uses if not is_known(key)]:
        problems.append(_counted(unknown, "unknown id", "unknown ids", "check --references"))
    if not allow_duplicates and (repeated := [key for key, count in uses.items() if count > 1]):
        remedy = "--allow-duplicates scores an id's first row"
        problems.append(_counted(repeated, "duplicate id", "duplicate ids", remedy))
    if problems:
        raise DriveLeoError(f"{answers.source} has {' and '.join(problems)}.")
    _note_older_record(answers, references)
    _check_not_copied(answers, references, run)
    return run
