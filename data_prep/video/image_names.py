"""What the names in a folder of images tell: which belong together, and how far apart they were taken."""

import re
import statistics
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from drive_leo.progress import counted, notify

from ..common.camera_names import are_cameras, camera_word
from ..common.image_times import Stamps, listed_stamps, named_stamps, time_list
from ..common.paths import folded, some_of

# The letters a to f alone may be the start of a hash.
_PREFIX = re.compile(r"\D*[^\W\da-f_]\D*")
_COUNTER = re.compile(r"(\D*)(\d{1,11})(\D*)")


def series_in(folder: Path, paths: Sequence[Path]) -> dict[str, list[Path]]:
    """A folder's images by camera, or by the word before their number. One series has no name."""
    keys = [camera_word(path.stem) for path in paths]
    if not are_cameras(set(keys)):
        starts = (_PREFIX.match(folded(path.stem)) for path in paths)
        keys = [start[0].strip("-_. (") if start else "" for start in starts]
    # Where most names stand alone, they are not numbered at all.
    if not 1 < len(set(keys)) <= len(paths) / 2:
        return {"": list(paths)}
    series: dict[str, list[Path]] = {}
    for key, path in zip(keys, paths, strict=True):
        series.setdefault(key, []).append(path)
    firsts = some_of([own[0].name for own in series.values()])
    notify(
        f"{folder} holds {len(series):,} series of images, which begin with {firsts}; each is a recording."
    )
    return series


def _counted_stamps(paths: Sequence[Path], rate: float) -> Stamps | None:
    """For images that are numbered evenly but for some that are missing."""
    numbers = [int(found[2]) for path in paths if (found := _COUNTER.fullmatch(path.stem))]
    steps = [later - earlier for earlier, later in pairwise(numbers)]
    if len(numbers) < len(paths) or not steps or (usual := statistics.median_low(steps)) <= 0:
        return None
    if max(steps) < 1.75 * usual:
        return None
    if min(steps) < usual or steps.count(usual) <= len(steps) / 2:
        notify(
            f"{paths[0].parent}: the names' numbers are too uneven to be times, so only their order counts."
        )
        return None
    return Stamps(tuple(round((number - numbers[0]) / usual / rate, 3) for number in numbers), None)


def stamps_of(paths: Sequence[Path], rate: float | None) -> Stamps | None:
    """None where the images are evenly timed. A `rate` that the user gives overrules their timestamps."""
    folder, stamps = paths[0].parent, None
    if rate is None:
        listing = time_list(folder)
        stamps = listed_stamps(listing, paths, "give --image-rate") if listing else named_stamps(paths)
        if stamps:
            source = listing.name if listing else "their names"
            notify(f"{folder}: {counted(len(paths), 'image')} over {stamps.seconds[-1]:.1f} s, by {source}.")
    return stamps or _counted_stamps(paths, rate or 1.0)
