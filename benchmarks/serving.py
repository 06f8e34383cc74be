"""Many clients at once, each with one question about the same clip, against `predict` on that clip."""

import argparse
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness.measuring import show
from benchmarks.harness.workloads import FOUR_BY_THREE, make_clip
from drive_leo.apps.server.limits import Limits
from drive_leo.apps.server.listening import listen, web_server
from drive_leo.apps.server.routes import create_app
from drive_leo.inference.loading import load_engine
from drive_leo.scenes import write_scenes
from drive_leo.workflows.predict import predict


def _timed(work: Callable[[], Any]) -> dict[str, Any]:
    wall, cpu = time.perf_counter(), time.process_time()
    return {"rows": work(), "wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="single-small")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clients", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=12, help="the longest answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    settings = {"max_new_tokens": arguments.tokens}
    # An engine each, and new frames each round, so that neither side finds the other's work in a cache.
    direct, served = (load_engine(arguments.model, device=arguments.device, settings=settings) for _ in "ab")
    runs: dict[str, list[dict[str, Any]]] = {"predict": [], "serve": []}
    with tempfile.TemporaryDirectory() as name, listen("127.0.0.1", 0) as listener:
        server = web_server(create_app(served, "served", Limits(running=arguments.clients)))
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        os.environ |= {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{listener.getsockname()[1]}/v1",
            "OPENAI_API_KEY": "none",
            "DRIVE_LEO_OPENAI_CONCURRENCY": str(arguments.clients),
        }
        # Each question is a request of its own, with the frames. The clients' work counts against the server.
        models = {"predict": direct, "serve": load_engine("openai:served", settings=settings)}
        folder = Path(name)
        clip = make_clip(folder, FOUR_BY_THREE, arguments.clients, 2, frames=2 * arguments.rounds + 2)
        for number in range(arguments.rounds + 1):
            scenes = folder / f"{number}.jsonl"
            write_scenes(scenes, [replace(clip, frames=clip.frames[2 * number : 2 * number + 2])])
            for side, model in models.items():
                run = _timed(partial(predict, scenes, model, folder / f"{side}-{number}.csv"))
                runs[side] += [run] if number else []  # The first round only warms up.
        server.should_exit = True
    pairs = list(zip(runs["predict"], runs["serve"], strict=True))
    results: dict[str, Any] = {
        "same_answers": all([r.answer for r in a["rows"]] == [r.answer for r in b["rows"]] for a, b in pairs)
    }
    for clock in ("wall", "cpu"):
        ratios = [b[clock] / a[clock] for a, b in pairs]
        results[f"{clock}_seconds"] = {
            **{side: statistics.median(run[clock] for run in runs[side]) for side in runs},
            "ratio": {"median": statistics.median(ratios), "least": min(ratios), "most": max(ratios)},
        }
    show(results, arguments.json)


if __name__ == "__main__":
    main()
