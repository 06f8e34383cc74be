"""The file that the DriveLM challenge's server takes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.answer_files import read_answer_files
from drive_leo.evaluation.answers.lining_up import line_up
from drive_leo.evaluation.answers.reference_files import read_questions
from drive_leo.evaluation.answers.references import quoted
from drive_leo.evaluation.cautions import notes_on, shortfalls
from drive_leo.progress import notify
from drive_leo.storage.files import StrPath, write_json
from drive_leo.storage.outputs import claim_file


@typed_call
def write_submission(
    predictions: StrPath,
    out: StrPath = "submission.json",
    references: StrPath | None = None,
    *,
    method: str = "",
    team: str = "",
    authors: str | Sequence[str] = (),
    email: str = "",
    institution: str = "",
    country: str = "",
    answer_column: str | None = None,
    allow_missing: bool = False,
    allow_duplicates: bool = False,
    overwrite: bool = False,
) -> int:
    """Write an answer for each question of `references`, which need hold no answers. Returns how many.

    With `allow_missing`, a question with no row gets an empty answer.
    """
    if Path(out).suffix.lower() != ".json":
        raise DriveLeoError(f"--out {out} must be a .json file; give another name.")
    (answers,) = read_answer_files([predictions], answer_column)
    if not (references := references or answers.references()):
        raise DriveLeoError(f"Nothing says which scenes {predictions} answers; give --references.")
    asked = read_questions(references)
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
    with claim_file(out, "submission", inputs=[predictions, references], overwrite=overwrite) as staged:
        write_json(staged, entrant | {"results": results})
    if blank := [f"--{key}" for key, value in entrant.items() if not value]:
        notify(f"Left blank: {', '.join(blank)}. The challenge asks for each.")
    for note in notes_on(shortfalls(run)):
        notify(note)
    return len(results)
