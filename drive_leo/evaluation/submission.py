"""The file that the DriveLM challenge's server takes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.answer_files import quoted, read_answers
from drive_leo.evaluation.answers.references import line_up, read_questions
from drive_leo.evaluation.metrics.registry import notes_on
from drive_leo.progress import notify
from drive_leo.storage.files import StrPath, read_json, write_json

_KEYS = {"method", "team", "results"}


def write_submission(
    predictions: StrPath,
    out: StrPath = "submission.json",
    references: StrPath | None = None,
    *,
    method: str = "",
    team: str = "",
    authors: Sequence[str] = (),
    email: str = "",
    institution: str = "",
    country: str = "",
    answer_column: str | None = None,
    allow_missing: bool = False,
    allow_duplicates: bool = False,
) -> int:
    """Write an answer for each question of `references`, which need hold no answers. Returns how many.

    With `allow_missing`, a question with no row gets an empty answer.
    """
    earlier = (
        read_json(out)
        if Path(out).suffix.lower() == ".json" and Path(out).is_file()
        else dict.fromkeys(_KEYS)
    )
    if Path(out).suffix.lower() != ".json" or not (isinstance(earlier, dict) and earlier.keys() >= _KEYS):
        raise DriveLeoError(
            f"--out {out} must be a new .json file or an earlier submission; give another name."
        )
    answers = read_answers(predictions, answer_column)
    asked = read_questions(references or answers.references())
    name, uses = Counter(item.key[1] for item in asked.items).most_common(1)[0]
    if uses > 1:
        raise DriveLeoError(
            f"{asked.path} has {uses} questions with the id {quoted(name)}, so its ids are not DriveLM's; "
            "make the scenes with `drive-leo prepare drivelm`."
        )
    run = line_up(answers, asked, allow_missing=allow_missing, allow_duplicates=allow_duplicates)
    entrant = {
        "method": method,
        "team": team,
        "authors": [authors] if isinstance(authors, str) else list(authors),
        "email": email,
        "institution": institution,
        "country": country,
    }
    results = [
        {"id": item.key[1], "question": item.question, "answer": row.answer if row else ""}
        for item, row in zip(asked.items, run, strict=True)
    ]
    write_json(out, entrant | {"results": results})
    if blank := [f"--{key}" for key, value in entrant.items() if not value]:
        notify(f"Left blank: {', '.join(blank)}. The challenge asks for each.")
    for note in notes_on(run):
        notify(note)
    return len(results)
