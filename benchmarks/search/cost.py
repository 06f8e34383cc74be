"""What an hour of footage costs in time and disk, and what a question costs on many hours."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

THINGS = ("tram", "cyclist", "bus", "truck", "bridge", "dog", "tunnel", "motorcycle", "barrier", "tractor")
QUESTIONS = [f"Is there a {thing}?" for thing in THINGS]
HOUR, MINUTE = 3600, 60


def seconds(work: Callable[..., object], *arguments: Any, **named: Any) -> float:
    started = time.process_time()
    work(*arguments, **named)
    return time.process_time() - started


def speed(given: argparse.Namespace) -> dict[str, Any]:
    """Whole searches of a real video with ten questions, at two lengths, from which the hour's follows."""
    import torch
    from transformers import AutoModel

    from drive_leo.data_prep.video import Cutting
    from drive_leo.workflows.search import folder as layout
    from drive_leo.workflows.search import search
    from drive_leo.workflows.search.embedder import Embedder
    from drive_leo.workflows.search.index import DEFAULT_INDEX_MODEL

    def run(moments: int, **options: Any) -> tuple[float, int]:
        with tempfile.TemporaryDirectory() as out:
            options |= {"out": out, "every": 0.25, "cutting": Cutting(limit=moments), "dtype": "fp32"}
            taken = seconds(search, given.data / "dashcam/highway.mp4", QUESTIONS, **options)
            growing = [*Path(out).glob(f"{layout.INDEX}/*"), Path(out, layout.SCORES)]
            return taken, sum(path.stat().st_size for path in growing)

    def for_an_hour(few: int, more: int, **options: Any) -> tuple[float, float, float]:
        short, long = np.array(run(few, **options)), np.array(run(more, **options))
        each = (long - short) / (more - few)
        taken, size = short + each * (HOUR - few)
        return float(each[0]), float(taken), float(size)

    Embedder(DEFAULT_INDEX_MODEL, None)  # So that no search pays for the imports.
    each, hour, size = for_an_hour(2, 26)
    with torch.inference_mode():
        model, views = AutoModel.from_pretrained(DEFAULT_INDEX_MODEL).vision_model, torch.rand(6, 3, 224, 224)
        bare = median(seconds(model, views) for _ in range(3)) / 2
    results = {"seconds_a_moment": each, "times_the_bare_model": each / bare, "seconds_an_hour": hour}
    for name in given.model[:1]:
        # Its cache would spare it a frame that it has seen, so each length has an engine of its own.
        lengths = {
            moments: run(moments, model=name, every_moment=True, settings={"frames": 1, "max_tiles": 1})[0]
            for moments in (2, 1, 7)  # The first pays for the imports.
        }
        slow = (lengths[7] - lengths[1]) / 6
        results |= {"every_moment_seconds_a_moment": slow, "times_as_fast": slow * HOUR / hour}
    return results | {"megabytes_an_hour": size / 1e6}


def scale(given: argparse.Namespace) -> dict[str, Any]:
    """New questions, the phrase's embedding included, on one-minute recordings with random vectors."""
    from drive_leo.workflows.search import folder as layout
    from drive_leo.workflows.search import open_search
    from drive_leo.workflows.search.embedder import Embedder
    from drive_leo.workflows.search.index import DEFAULT_INDEX_MODEL, Index
    from drive_leo.workflows.search.library import Library
    from drive_leo.workflows.search.recordings import Camera, Clip, File, Recording

    description = Embedder(DEFAULT_INDEX_MODEL, None).describe()
    times, random = tuple(map(float, range(MINUTE))), np.random.default_rng(0)
    library = Library(
        (
            Recording(name, name, (Camera("front", (File(name, name),)),), times, 1.0, times[-1], name)
            for name in (f"/{number}.mp4" for number in range(given.hours * MINUTE))
        ),
        Clip(),
    )
    vectors = random.normal(size=(HOUR, description["regions"], description["width"])).astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        index = Index(folder / layout.INDEX, description)
        for keys in np.split(library.picture_keys[:, 0], given.hours):
            index.add(keys, vectors)
        layout.write_library(folder, library)
        layout.write_record(folder, {"source": "/", "index": description, "complete": True})
        searched = open_search(folder)
        loading = seconds(searched.load)
        taken = [seconds(searched.rank, question, limit=100) for question in QUESTIONS[:5]]
    return {"hours": given.hours, "loading": loading, "first_question": taken[0], "later": median(taken[1:])}
