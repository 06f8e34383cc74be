"""What a reader of a score must know about the answers behind it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from drive_leo.errors import one_line
from drive_leo.evaluation.answers.references import Reference
from drive_leo.evaluation.answers.short_answers import words
from drive_leo.evaluation.metrics.geometry import BASELINE
from drive_leo.evaluation.metrics.metric import Answers, Marker, has_answer
from drive_leo.evaluation.metrics.rules import choices
from drive_leo.progress import counted

_NEARLY_ALL = 0.95
_FEWEST, _FEWEST_OF_A_KIND, _FEWEST_OF_A_WORDING = 4, 10, 5
_SHORTFALLS = {
    "missing": "Questions with no row, which count as wrong: {:,}.",
    "cut_short": "Answers that were cut short: {:,}; predict with a higher --max-new-tokens.",
    "unended": "Of those, reasoning that never ended, which has no answer and counts as wrong: {:,}.",
    "refused": "Answers that the model refused to give: {:,}.",
    "empty": "Answers that are empty: {:,}.",
}
_UNREADABLE = {
    "number": "Answers with no number of the reference's kind, which count as wrong, and as 0 in the error",
    "box": "Answers with no box that could be read, which have an IoU of 0",
    "l2": "Answers with no path or too few waypoints, which are scored as standing still",
}


def shortfalls(run: Answers) -> dict[str, int]:
    rows = [row for row in run if row]
    return {
        "missing": len(run) - len(rows),
        "cut_short": sum(row.cut_short for row in rows),
        "unended": sum(not has_answer(row) for row in rows),
        "refused": sum(row.refused for row in rows),
        "empty": sum(has_answer(row) and not (row.answer.strip() or row.refused) for row in rows),
    }


def notes_on(counts: Mapping[str, Any]) -> list[str]:
    """How many of a run's answers are not whole, or could not be read."""
    notes = [wording.format(counts[name]) for name, wording in _SHORTFALLS.items() if counts[name]]
    notes += [f"{_UNREADABLE[name]}: {n:,}." for name, n in counts.get("unreadable_answers", {}).items() if n]
    if replies := counts.get("unreadable"):
        notes.append(
            f"Replies of the judge that could not be read, which count as wrong: {replies:,}. "
            "Scoring again asks for those alone."
        )
    return notes


def _gist(item: Reference, text: str) -> str:
    """Answers that take the same option are one answer, however they put it."""
    picked = choices(item.question, item.answers, text)
    return (picked and picked[1]) or " ".join(words(text))


def _commonest(gists: Iterable[str]) -> tuple[str, int]:
    return Counter(gists).most_common(1)[0]


def one_answer_notes(items: Sequence[Reference], run: Answers) -> list[str]:
    """Say so if a run gives one answer to everything, to a whole kind, or to each wording on every scene."""
    pairs = [(item, row.answer) for item, row in zip(items, run, strict=True) if row and row.answer]
    if len(pairs) < _FEWEST:
        return []
    gists = [_gist(item, text) for item, text in pairs]

    def same(rows: Sequence[int], what: str) -> str | None:
        gist, count = _commonest(gists[row] for row in rows)
        if count < _NEARLY_ALL * len(rows):
            return None
        share = f"all {count:,}" if count == len(rows) else f"{count:,} of the {len(rows):,}"
        shown = one_line(pairs[next(row for row in rows if gists[row] == gist)][1])[:60]
        return f"It gives one answer, {shown!r}, to {share} {what}"

    def truths_vary(rows: Sequence[int]) -> bool:
        truths = (_gist(pairs[row][0], pairs[row][0].answers[0]) for row in rows)
        return _commonest(truths)[1] < _NEARLY_ALL * len(rows)

    warning = "so that score says how common the answer is, and nothing of what the model sees."
    if everything := same(range(len(pairs)), "questions"):
        return [f"{everything}, {warning}"]
    kinds, wordings = defaultdict(list), defaultdict(list)
    for row, (item, _) in enumerate(pairs):
        kinds[item.kind].append(row)
        wordings[item.question].append(row)
    recurring = [rows for rows in wordings.values() if len(rows) >= _FEWEST_OF_A_WORDING]
    if len(recurring) > 1 and all(same(rows, "") for rows in recurring) and any(map(truths_vary, recurring)):
        return [f"It gives one answer to each of {len(recurring):,} recurring questions, whatever the scene."]
    return [
        f"{said}, {warning}"
        for kind, rows in kinds.items()
        if len(rows) >= _FEWEST_OF_A_KIND
        and (said := same(rows, f"questions of the kind {one_line(kind)!r}"))
        and truths_vary(rows)
    ]


def coverage_notes(marker: Marker) -> list[str]:
    """Which metrics count only some of the questions. What goes beside one counts the same,
    but for a baseline that needs the state.
    """
    labels = defaultdict(list)
    parts = {name for metric in marker.metrics.values() for name in metric.beside} - {BASELINE}
    for name, measure in marker.marks[0].measures.items():
        if marker.metrics[name].marks_one_answer and name not in parts:
            labels[measure.counted].append(marker.metrics[name].name)
    return [
        f"Only {count:,} of the {counted(len(marker.items), 'question')} count towards {', '.join(names)}."
        for count, names in labels.items()
        if count < len(marker.items)
    ]


def _frames_shown(record: Mapping[str, Any], most: int) -> str | None:
    """Which of a scene's frames a run of `predict` was shown, if its record says."""
    if (frames := record["model"].get("prompt", {}).get("frames")) is None:
        return None
    listed = isinstance(frames, list)
    chosen = (
        f"frames {', '.join(map(str, frames))}" if listed else counted(min(frames, most or frames), "frame")
    )
    by_control = {"blind": "no frames", "last-frame": "the last frame", "shuffled": "another scene's frames"}
    return by_control.get(record["method"]["control"], f"{chosen} of each scene")


def different_frames_note(
    records: Mapping[str, Mapping[str, Any] | None], items: Sequence[Reference] = ()
) -> list[str]:
    """`records` are under their runs' names. No run was shown more frames than the `items` have."""
    known = {name: record for name, record in records.items() if record}
    files = {name: record["scenes"] for name, record in known.items()}
    if all(len({each[key] for each in files.values()}) > 1 for key in ("path", "fingerprint")):
        sides = "; ".join(f"{name} {each['path']}" for name, each in files.items())
        notes, items = [f"They answered different scene files ({sides}), whose frames may differ."], ()
    else:
        notes = []
    most = max((len({frame.time for frame in item.frames}) for item in items), default=0)
    shown = {name: frames for name, record in known.items() if (frames := _frames_shown(record, most))}
    if len(set(shown.values())) > 1:
        sides = "; ".join(f"{name} {frames}" for name, frames in shown.items())
        notes.append(f"They were shown different frames ({sides}), so a difference may come from that alone.")
    return notes
