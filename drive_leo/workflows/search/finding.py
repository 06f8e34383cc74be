"""From the footage that a search is given, and what its folder held before, to its library."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from drive_leo.data_prep.common.paths import some_of
from drive_leo.data_prep.common.results import BadInput
from drive_leo.data_prep.video import Cutting, decord_frames
from drive_leo.data_prep.video.finding import find_footage
from drive_leo.data_prep.video.footage import Footage
from drive_leo.progress import counted, notify, track
from drive_leo.workflows.search.recordings import Camera, Clip, File, Recording


def find_recordings(
    source: Path,
    folder: Path,
    cutting: Cutting,
    clips: Sequence[Clip],
    earlier: Sequence[Recording],
    bad: BadInput,
) -> list[Recording]:
    """Other sources' that were searched before, then this one's, with the images that `clips` show."""
    if cutting.decoder == "decord":
        decord_frames.require_decord()
    found = find_footage(
        source, folder, cutting.image_rate, cameras=cutting.cameras, with_images=cutting.with_images
    )
    files = {file.path: file for one in earlier for camera in one.cameras for file in camera.files}
    before, own = {one.place: one for one in earlier}, list[Recording]()
    room = None if cutting.skip_static else cutting.limit
    for footage in track(found, "Opening recordings", "file"):
        with bad.guard():
            recording = _recording(footage, cutting, clips, files, before)
            times = recording.times[:room]
            own.append(replace(recording, times=times, left_out=recording.times[len(times) :]))
            if room is not None and not (room := room - len(times)):
                break
    kept = _from_elsewhere(source, earlier, own)
    return [*kept, *_named_apart(source, own, kept, before)]


def _recording(
    footage: Footage,
    cutting: Cutting,
    clips: Sequence[Clip],
    files: dict[str, File],
    before: dict[tuple[str, int], Recording],
) -> Recording:
    def file(path: Path) -> File:
        return files.get(str(path), File(str(path), "")).now()

    def camera(one: Footage, times: Sequence[float]) -> Camera:
        if one.images:
            return Camera(one.camera, tuple(file(one.image_at(time)) for time in times), tuple(times))
        return Camera(one.camera, (file(one.path),), (), one.stream, one.offset)

    every = cutting.every or 1.0
    options = {"every": every, "decoder": cutting.decoder}
    names = {"name": footage.name, "drive": cutting.drive_of(footage)}
    known = before.get((str(footage.path), footage.stream))
    if known and not any(one.images for one in footage.cameras):
        # Opening each of thousands of videos again would take longer than the search.
        cameras = tuple(camera(one, ()) for one in footage.cameras)
        again = replace(known, cameras=cameras, **names, **options)
        if (again.content, every, cutting.decoder) == (known.content, known.every, known.decoder):
            return replace(again, times=tuple(sorted(known.times + known.left_out)), left_out=())
    videos = [one for one in footage.cameras if not one.images]
    for one in videos if cutting.decoder == "decord" else ():
        decord_frames.refuse_misread(one.path)
    cutting = replace(cutting, from_start=True, skip_static=False)
    ends, shapes = (
        cutting.ends(footage),
        {replace(cutting, frames=one.frames, rate=one.rate) for one in clips},
    )
    shown = sorted({time for shape in shapes for end in ends for time in shape.clip(footage, end)})
    regular = {time for clip in clips for end in ends for time in clip.times(end)}
    return Recording(
        cameras=tuple(camera(one, shown) for one in footage.cameras),
        times=tuple(ends),
        last=footage.last,
        # Whoever plays a recording sees its first stream.
        video=None if footage.images or footage.stream else str(footage.path),
        seekable=all(one.info.seekable for one in videos),
        step=footage.step if footage.stamps and not set(shown) <= regular else None,
        **names,
        **options,
    )


def _from_elsewhere(source: Path, earlier: Sequence[Recording], own: Sequence[Recording]) -> list[Recording]:
    """What is neither under `source` nor now found there under another path."""
    contents, kept, lost = {one.content for one in own}, [], []
    for one in earlier:
        if one.lies_in(source) or one.content in contents:
            continue
        files = [file for camera in one.cameras for file in camera.files]
        if all(os.path.isfile(file.path) and file.now().digest == file.digest for file in files):
            kept.append(one)
        else:
            lost.append(one.name)
    if kept:
        notify(f"The search also covers {counted(len(kept), 'recording')} that it was given before.")
    if lost:
        notify(
            f"No longer searched, as they have changed or gone: {some_of(lost)}. Give them again to add them."
        )
    return kept


def _named_apart(
    source: Path,
    own: Sequence[Recording],
    kept: Sequence[Recording],
    before: dict[tuple[str, int], Recording],
) -> list[Recording]:
    """A recording keeps its name, which is in the ids of people's answers. A new one gets a free one."""
    taken = {one.name for one in kept} | {before[one.place].name for one in own if one.place in before}
    named = []
    for one in own:
        if one.place in before:
            name = before[one.place].name
        else:
            name, folders = one.name, list((source if source.is_dir() else source.parent).parts)
            while name in taken:
                name = f"{folders.pop() if folders else '_'}/{name}"
            taken.add(name)
        named.append(replace(one, name=name, drive=name if one.drive == one.name else one.drive))
    return named
