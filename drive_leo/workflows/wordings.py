"""The questions that `search` and `label` put to every scene."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from drive_leo.data_prep.common.question_table import read_questions
from drive_leo.data_prep.common.questions import check_question
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Question
from drive_leo.storage.files import StrPath
from drive_leo.tables import clean_text


def _worded(text: str, category: str | None = None) -> Question:
    """The id follows the wording, so that a saved answer never passes to another run's other question."""
    text = clean_text(text)
    name = "q-" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return Question(name, text, category=category)


def _listed(path: Path) -> Iterator[Question]:
    if path.suffix.lower() == ".txt":
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except UnicodeError:
            raise DriveLeoError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
        yield from map(_worded, filter(clean_text, lines))
        return
    for row in read_questions(path):
        if row.file or row.time is not None or row.question.answers:
            raise DriveLeoError(
                f"{row.where} has a file, time or answer, but these questions go to every scene; "
                "give such a table to `drive-leo prepare video --questions`."
            )
        yield _worded(row.question.question, row.question.category)


def gather_questions(texts: str | Iterable[str], listing: StrPath | None = None) -> list[Question]:
    """Each wording once: those given, then those of a table, or of a .txt file with one on each line."""
    listed = [] if listing is None else list(_listed(Path(listing)))
    if listing is not None and not listed:
        raise DriveLeoError(f"{listing} holds no questions; add one.")
    given = [*map(_worded, [texts] if isinstance(texts, str) else texts), *listed]
    try:
        return list({question.id: check_question(question) for question in given}.values())
    except DriveLeoError as error:
        raise DriveLeoError(f"Among the questions, {error}") from None
