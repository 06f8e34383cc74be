"""One run of a search, on the rank that writes: the passes over the footage, and then the reports."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from drive_leo.data_prep.common.results import SKIPPED_FILE, BadInput, say_skipped
from drive_leo.data_prep.video import Cutting
from drive_leo.errors import DriveLeoError
from drive_leo.launch.crew import Crew
from drive_leo.predictions import details_path, versions
from drive_leo.progress import notify
from drive_leo.storage.files import write_bytes, write_text
from drive_leo.storage.outputs import Claim, claim, locked, receipt_path
from drive_leo.workflows.search import folder as layout
from drive_leo.workflows.search.checks import Checker, Store, opened_store
from drive_leo.workflows.search.events import Finding
from drive_leo.workflows.search.finding import find_recordings
from drive_leo.workflows.search.folder import Asked, Contents
from drive_leo.workflows.search.index import Index
from drive_leo.workflows.search.library import Library
from drive_leo.workflows.search.passes import Models, Passes
from drive_leo.workflows.search.phrases import as_question
from drive_leo.workflows.search.recordings import Clip
from drive_leo.workflows.search.reports.page import write_page
from drive_leo.workflows.search.reports.results import Result, write_results
from drive_leo.workflows.search.reports.videos import adopt_videos, save_videos
from drive_leo.workflows.search.searched import Searched

_OUTPUTS = (
    *(layout.EVENTS, layout.PAGE, layout.EVENT_SCENES, layout.EVENT_PREDICTIONS, layout.SHORTLIST),
    *(layout.SCORES, layout.MOMENTS, SKIPPED_FILE, details_path(layout.EVENT_PREDICTIONS).name),
    layout.LABELLED,
)


@dataclass(frozen=True)
class Request:
    """`pictures` are the examples, by where the folder keeps them."""

    source: Path
    folder: Path
    asked: Sequence[Asked]
    pictures: Mapping[str, Path]
    cutting: Cutting
    clip_frames: int | None
    check: int
    skip_bad: bool
    overwrite: bool


def lead(request: Request, crew: Crew[Models]) -> list[Finding]:
    folder, bad = request.folder, BadInput(request.skip_bad)
    with locked(folder / layout.RECORD):
        earlier = layout.earlier_contents(folder)
        with _claim(request, earlier) as outputs:
            models = crew.worker
            index = models.embedder.describe() if models.index_model else None
            if index and earlier.index and index["identity"] != earlier.index["identity"]:
                notify(f"The index was made by other weights, so {index['model']} makes one of its own.")
            clip = Clip(1, request.cutting.rate, request.cutting.max_side)
            checker = None if models.model is None else Checker.of(models.engine, clip, request.clip_frames)
            now = [
                replace(one, checker=checker) if checker and not one.like else one for one in request.asked
            ]
            asked = list({one.question: one for one in (*earlier.asked, *now)}.values())
            library = _library(request, earlier, asked, bad)
            if not (folder / layout.RECORD).exists():
                layout.write_record(folder, {"source": str(request.source), "complete": False})
            for name, path in request.pictures.items():
                write_bytes(folder / name, path.read_bytes())
            with opened_store(folder / layout.STORE, writing=True) as store:
                passes = Passes(crew, library, store, bad)
                _look(request, passes, earlier, asked, index)

                def opened() -> Searched:
                    return Searched(folder, Contents(passes.library, asked, index), lambda: models.embedder)

                if checker:
                    _check(request, passes, checker, [one for one in now if not one.like], opened())
                searched = opened()
                results = [Result.of(searched, one) for one in asked]
                record = _record(request, passes.library, results, index, checker, bad)
                _report(outputs, store, record, passes.library, results, now)
        layout.write_library(folder, passes.library)
        layout.write_record(folder, record)
    say_skipped(bad.skipped, folder / SKIPPED_FILE)
    findings = {one.asked.question: one.finding for one in results}
    return [findings[one.question] for one in now]


def _claim(request: Request, earlier: Contents) -> AbstractContextManager[Claim]:
    """Version 1 left no receipts, but its record vouches for the names that it used."""
    labelled, vouched = request.folder / layout.LABELLED, bool(earlier.version_1) and not request.overwrite
    if vouched and labelled.exists() and not receipt_path(labelled).exists():
        raise DriveLeoError(
            f"This would replace {labelled} (of unknown origin); move it, or add --overwrite."
        )
    return claim(request.folder, "search", names=_OUTPUTS, overwrite=vouched or request.overwrite)


def _standstill_clip(request: Request) -> Clip:
    return Clip(max(2, request.clip_frames or 0), request.cutting.rate)


def _library(request: Request, earlier: Contents, asked: Sequence[Asked], bad: BadInput) -> Library:
    """Its scenes are as long as any of the questions' models needs."""
    cutting, clips = request.cutting, [one.checker.clip for one in asked if one.checker]
    frames = request.clip_frames or max((clip.frames for clip in clips), default=1)
    clip = Clip(frames, cutting.rate, cutting.max_side)
    clips += [clip, *[_standstill_clip(request)] * cutting.skip_static]
    found = find_recordings(request.source, request.folder, cutting, clips, earlier.library.recordings, bad)
    if not len(library := Library(found, clip)):
        raise DriveLeoError(f"{request.source} gave no moment to search. {' '.join(bad.skipped[:1])}")
    return library


def _look(
    request: Request, passes: Passes, earlier: Contents, asked: Sequence[Asked], index: dict[str, Any] | None
) -> None:
    folder, cutting = request.folder, request.cutting
    if cutting.skip_static:
        own = [one.moments for one in passes.library.recordings if one.lies_in(request.source)]
        among = range(own[0].start, own[-1].stop) if own else range(0)
        passes.drop_standstills(_standstill_clip(request), among, cutting.limit)
    if earlier.version_1:
        adopt_videos(passes.store.database, folder, layout.videos_of_version_1(folder))
    for checker in {one.checker.key: one.checker for one in asked if one.checker}.values():
        passes.upgrade(checker, folder / layout.FRAMES)
    if index:
        passes.add_to(Index(folder / layout.INDEX, index), cutting.workers)


def _check(
    request: Request, passes: Passes, checker: Checker, asked: Sequence[Asked], searched: Searched
) -> None:
    if checker.earliest:
        notify(
            f"note: the model picks frames by their place in a clip of {checker.clip.frames}, so it is shown "
            f"no moment before {checker.earliest:g} s; with a count, such as --frames 2, it is."
        )
    passes.doubt_endpoint(checker, [as_question(one.question) for one in asked])
    wanted = {
        as_question(one.question): range(len(passes.library))
        if one.every_moment
        else searched.rank(one, limit=0).candidates(request.check)
        for one in asked
    }
    features = passes.crew.worker.settings.get("feature_cache")
    frames = request.folder / layout.FRAMES if any(one.every_moment for one in asked) else None
    passes.check(checker, wanted, frames, Path(features).expanduser() if features else None)


def _record(
    request: Request,
    library: Library,
    results: Sequence[Result],
    index: dict[str, Any] | None,
    checker: Checker | None,
    bad: BadInput,
) -> dict[str, Any]:
    return {
        "source": str(request.source),
        "index": index,
        "model": checker and checker.description,
        "cutting": asdict(request.cutting) | {"frames": library.clip.frames},
        "recordings": len(library.recordings),
        "moments": len(library),
        "questions": [one.finding.summary() for one in results],
        "asked": [layout.stored_question(one.asked, request.folder) for one in results],
        "skipped": bad.skipped,
        "versions": versions(),
        "complete": True,
    }


def _report(
    outputs: Claim,
    store: Store,
    record: Mapping[str, Any],
    library: Library,
    results: Sequence[Result],
    now: Sequence[Asked],
) -> None:
    write_results(outputs, library, results)
    write_page(outputs.path(layout.PAGE), record, library, results)
    if record["skipped"]:
        write_text(outputs.path(SKIPPED_FILE), "".join(f"{line}\n" for line in record["skipped"]))
    save_videos(store.database, outputs.folder, library, results, {one.question for one in now})
