"""Search footage: bring its index up to date, rank each question, and write what was found."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from drive_leo.arguments import typed_call
from drive_leo.data_prep.common.paths import existing
from drive_leo.data_prep.video.cutting import MAX_CLIP_FRAMES, Cutting
from drive_leo.errors import DriveLeoError
from drive_leo.launch.crew import share_work
from drive_leo.media.images import check_image
from drive_leo.progress import notify
from drive_leo.scenes import iter_scenes
from drive_leo.spec import DEFAULT_MODEL
from drive_leo.storage.digests import content_digest
from drive_leo.storage.files import StrPath
from drive_leo.workflows.engines import AnyModel
from drive_leo.workflows.search import folder as layout
from drive_leo.workflows.search.events import Finding
from drive_leo.workflows.search.folder import Asked, Contents
from drive_leo.workflows.search.index import DEFAULT_INDEX_MODEL
from drive_leo.workflows.search.leading import Request, lead
from drive_leo.workflows.search.marks import is_about, verdicts
from drive_leo.workflows.search.passes import Models
from drive_leo.workflows.search.phrases import doubt_about, is_like_question, like_question
from drive_leo.workflows.wordings import gather_questions

CHECKED = 60


@typed_call
def search(
    source: StrPath,
    questions: str | Sequence[str] = (),
    model: AnyModel | None = None,
    out: StrPath = "search",
    *,
    question_file: StrPath | None = None,
    like: StrPath | Sequence[StrPath] = (),
    marks: StrPath | None = None,
    index_model: StrPath | None = None,
    check: int = CHECKED,
    every_moment: bool = False,
    threshold: float | None = None,
    gap: float | None = None,
    cut: bool = False,
    every: float = 1.0,
    clip_frames: int | None = None,
    cutting: Cutting | None = None,
    keep_features: bool = False,
    skip_bad: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    settings: Mapping[str, Any] | None = None,
    nproc: int = 1,
    nnodes: int = 1,
    torchrun: Mapping[str, str] | None = None,
) -> list[Finding]:
    """Write the events of each question, phrase and picture to the folder `out`, and return them.

    With none of those, it is the folder's own that are returned. `model` checks the `check` best moments of
    each question. `cutting` gives the footage's options, but for `every` and `clip_frames`.
    """
    footage, folder = existing(source).resolve(), Path(os.path.realpath(out))
    _check_arguments(footage, folder, threshold, gap, clip_frames, check)
    pictures = _examples([like] if isinstance(like, str | os.PathLike) else like)
    if every_moment and pictures:
        raise DriveLeoError("--like asks the index, which --every-moment does without; give one of them.")
    earlier = layout.earlier_contents(folder)
    plain = Asked("", every_moment=every_moment, threshold=threshold, gap=gap, cut=cut)
    asked = [
        replace(plain, question=q.question, category=q.category)
        for q in gather_questions(questions, question_file)
    ]
    asked += [replace(plain, question=like_question(path.name), like=name) for name, path in pictures.items()]
    if not asked:
        asked = _asked_again(earlier.asked, plain, marks)
    asked = _with_marks(asked, marks, folder)
    if every_moment and not asked:
        raise DriveLeoError('There is nothing to search for; give a question, as -q "Is the car turning?".')
    for doubt in filter(None, (doubt_about(one.question, by_index=not every_moment) for one in asked)):
        notify(f"note: {doubt}")

    model, settings = DEFAULT_MODEL if every_moment and model is None else model, dict(settings or {})
    if keep_features:
        settings.setdefault("feature_cache", str(folder / layout.FEATURES))
    if settings and model is None:
        notify(
            f"note: no answering model is used, so {', '.join(settings)} changes nothing; --model gives one."
        )
    if min(nproc, nnodes) < 1:
        raise DriveLeoError(f"--nproc is {nproc} and --nnodes is {nnodes}; give 1 or more.")
    if nproc * nnodes > 1 and not isinstance(model, str | os.PathLike | None):
        raise DriveLeoError("Each of several processes loads the model itself; give its name or folder.")
    chosen = _index_model(index_model, earlier) if earlier.index or not every_moment else None
    if chosen and index_model and chosen[0] != DEFAULT_INDEX_MODEL and threshold is None and not marks:
        notify(f"note: the cut-off was set for {DEFAULT_INDEX_MODEL}; --marks or --threshold sets another's.")
    load = partial(Models, chosen, model, settings, device, dtype, nproc * nnodes > 1)
    cutting = replace(cutting or Cutting(), every=every)
    request = Request(footage, folder, asked, pictures, cutting, clip_frames, check, skip_bad, overwrite)
    return share_work(partial(lead, request), load, nproc=nproc, nnodes=nnodes, torchrun=torchrun) or []


def _check_arguments(
    source: Path,
    folder: Path,
    threshold: float | None,
    gap: float | None,
    clip_frames: int | None,
    check: int,
) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise DriveLeoError(f"--threshold is {threshold:g}; give a score, from 0 to 1.")
    if gap is not None and not 0 <= gap < math.inf:
        raise DriveLeoError(f"--gap is {gap:g}; give 0 or more seconds.")
    if clip_frames is not None and not 1 <= clip_frames <= MAX_CLIP_FRAMES:
        raise DriveLeoError(f"--clip-frames is {clip_frames}; give 1 to {MAX_CLIP_FRAMES:,}.")
    if check < 1:
        raise DriveLeoError(f"--check is {check}; give 1 or more, or leave --model out.")
    if folder.is_file():
        raise DriveLeoError(f"{folder} is a file; --out takes a folder.")
    if source.is_relative_to(folder):
        raise DriveLeoError(f"--out {folder} holds the footage itself; give the search a folder of its own.")


def _examples(paths: Sequence[StrPath]) -> dict[str, Path]:
    pictures = {}
    for path in map(Path, paths):
        check_image(path)
        pictures[f"{layout.INDEX}/{content_digest(path)[:20]}{path.suffix}"] = path.resolve()
    return pictures


def _asked_again(earlier: Sequence[Asked], plain: Asked, marks: StrPath | None) -> list[Asked]:
    """With no question given, the options are for the folder's own, and for those that were marked."""
    given = {name: value for name, value in vars(plain).items() if value != getattr(Asked(""), name)}
    asked = [replace(one, **given) for one in earlier if not (plain.every_moment and one.like)]
    for verdict in verdicts(iter_scenes(marks)) if marks else ():
        text = verdict.questions[0].question
        if not is_like_question(text) and not any(is_about(verdict, one.question) for one in asked):
            asked.append(replace(plain, question=text))
    return asked


def _with_marks(asked: Sequence[Asked], marks: StrPath | None, folder: Path) -> list[Asked]:
    path = Path(marks or folder / layout.MARKS)
    marked = list(verdicts(iter_scenes(path))) if marks or path.is_file() else []
    own = [tuple(scene for scene in marked if is_about(scene, one.question)) for one in asked]
    if not marks:
        if any(scenes and not one.marks for one, scenes in zip(asked, own, strict=True)):
            notify(f"note: these questions have marks; add --marks {path} to learn from them.")
        return list(asked)
    if not any(own):
        others = ", ".join(map(repr, dict.fromkeys(scene.questions[0].question for scene in marked[:50])))
        remedy = f"it has them for {others}" if marked else "mark some events in `drive-leo dashboard`"
        raise DriveLeoError(f"{marks} holds no person's yes or no to these questions; {remedy}.")
    return [replace(one, marks=scenes) for one, scenes in zip(asked, own, strict=True)]


def _index_model(given: StrPath | None, earlier: Contents) -> tuple[str, str | None]:
    """The folder's own unless another is given, and at its revision, since an update would start afresh."""
    name = None if given is None else os.path.abspath(given) if os.path.isdir(given) else os.fspath(given)
    if earlier.index and name in (None, earlier.index["model"]):
        return earlier.index["model"], earlier.index["revision"]
    return name or DEFAULT_INDEX_MODEL, None
