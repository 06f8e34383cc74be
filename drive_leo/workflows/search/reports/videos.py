"""The events' videos. The database lists those that a search made, and it touches no other."""

import sqlite3
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from drive_leo.media import preview
from drive_leo.progress import notify, track
from drive_leo.storage.digests import content_digest
from drive_leo.storage.files import replacing
from drive_leo.workflows.search.library import Library
from drive_leo.workflows.search.reports.results import Result, video_name

_NOTE = "INSERT OR REPLACE INTO videos VALUES (?, ?, ?, ?, ?)"


def adopt_videos(database: sqlite3.Connection, folder: Path, rows: Iterable[dict[str, str]]) -> None:
    """Those that version 1 listed. What they show is not known, so they are made again."""
    with database:
        for row in rows:
            content = content_digest(folder / row["video"])
            database.execute(_NOTE, (row["video"], content, row["question"], row["recording"], ""))


def save_videos(
    database: sqlite3.Connection,
    folder: Path,
    library: Library,
    results: Sequence[Result],
    asked: Collection[str],
) -> None:
    """One goes if its recording was replaced, or its question was `asked` again and no longer lists it."""
    listed = {video_name(event) for one in results for event in one.finding.events}
    wanted = {video_name(event): event for one in results if one.asked.cut for event in one.finding.events}
    contents = {one.name: one.content for one in library.recordings}
    own: dict[str, tuple[str, str, str]] = {}
    for name, content, *about in database.execute("SELECT * FROM videos").fetchall():
        if (folder / name).is_file() and content_digest(folder / name) == content:
            own[name] = tuple(about)
    for name, event in track(wanted.items(), "Saving videos", "event"):
        shows = contents[event.recording]
        if name not in own and (folder / name).exists():
            notify(
                f"note: {folder / name} is not as the search made it, and is kept; delete it for a new one."
            )
        elif name not in own or own[name][2] != shows:
            with replacing(folder / name) as partial:
                preview.write_scene_video(library.stretch(event.places), partial)
                with database:
                    database.execute(
                        _NOTE, (name, content_digest(partial), event.question, event.recording, shows)
                    )
    for name, (question, recording, shows) in own.items():
        replaced = shows not in ("", contents.get(recording, shows))
        if (
            name not in wanted
            and recording in contents
            and (replaced or (question in asked and name not in listed))
        ):
            (folder / name).unlink()
