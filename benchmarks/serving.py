"""Many clients at once, each with one question about the same clip, against `predict` on that clip.

With --limits: the memory and time that the heaviest requests take, on a server of its own on loopback.
"""

import argparse
import base64
import http.client
import io
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from PIL import Image
from PIL.PngImagePlugin import PngInfo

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


def _picture(size: tuple[int, int], mode: str = "RGB", kind: str = "PNG", **options: Any) -> dict[str, Any]:
    Image.new(mode, size).save(file := io.BytesIO(), kind, **options)
    url = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _chat(*pictures: dict[str, Any], **more: Any) -> bytes:
    messages = [{"role": "user", "content": [*pictures, {"type": "text", "text": "Is it dark?"}]}]
    return json.dumps({"model": "served", "max_tokens": 1, "messages": messages, **more}).encode()


def _request(port: int, body: bytes | None) -> tuple[int, float]:
    """The status and the seconds of a chat, or with no body of /health."""
    began = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(*(("POST", "/v1/chat/completions") if body else ("GET", "/health")), body)
        return connection.getresponse().status, time.perf_counter() - began


def _under_load(server: psutil.Process, port: int, bodies: list[bytes], stalled: list[int]) -> dict[str, Any]:
    """`stalled` holds how many bytes each of some uploads sends, before it stops without closing."""
    peak, health = 0, []
    with ExitStack() as uploads, ThreadPoolExecutor(len(bodies) + 1) as clients:
        for size in stalled:
            upload = uploads.enter_context(socket.create_connection(("127.0.0.1", port)))
            head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 32000000\r\n\r\n"
            with suppress(ConnectionError):
                upload.sendall(head + b" " * size)
            peak = max(peak, server.memory_info().rss)
        sent = [clients.submit(_request, port, body) for body in bodies]
        ordinary = clients.submit(_request, port, _chat())
        while not health or not all(each.done() for each in (*sent, ordinary)):
            health.append(_request(port, None)[1])
            peak = max(peak, server.memory_info().rss)
            time.sleep(0.02)
    time.sleep(1)
    return {
        "statuses": sorted({each.result()[0] for each in sent}),
        "slowest s": max((each.result()[1] for each in sent), default=0.0),
        "ordinary chat": ordinary.result()[0],
        "ordinary s": ordinary.result()[1],
        "health s": max(health),
        "peak": peak,
        "after": server.memory_info().rss,
    }


def _limits(model: str, device: str) -> None:
    line, large = _chat(_picture((39_000_000, 1), "1")), _chat(_picture((6300, 6300)))
    comments = PngInfo()
    for number in range(63):
        comments.add_text(str(number), "a" * 2**20, zip=True)
    unknown = _chat(**{f"k{number}": 0 for number in range(2_150_000)})
    loads: dict[str, tuple[list[bytes], list[int]]] = {
        "16 of 39,000,000 x 1": ([line] * 16, []),
        "16 of 6300 x 6300": ([large] * 16, []),
        "3 of those, as WebP": ([_chat(_picture((6300, 6300), "RGBA", "WEBP"))] * 3, []),
        "16 of 32 PNGs with 63 MB of comments": (
            [_chat(*[_picture((8, 8), pnginfo=comments)] * 32)] * 16,
            [],
        ),
        "30 MB of unknown keys": ([unknown], []),
        "80 of 30 MB at once": ([_chat(metadata={"note": "a" * 30_000_000})] * 80, []),
        "80 stalled at 1 kB": ([], [1000] * 80),
        "80 stalled at 30 MB": ([], [30_000_000] * 80),
    }
    command = [sys.executable, "-m", "drive_leo.apps.cli", "serve", "--name", "served", "--port", "0"]
    with psutil.Popen([*command, "--model", model, "--device", device], stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline().rpartition(b":")[2].partition(b"/")[0])
            _request(port, _chat(_picture((1280, 720))))
            idle = server.memory_info().rss
            print(json.dumps({"idle MB": round(idle / 1e6)}))
            for name, load in loads.items():
                found = _under_load(server, port, *load)
                found |= {
                    f"{key} MB over idle": round((found.pop(key) - idle) / 1e6) for key in ("peak", "after")
                }
                rounded = {
                    key: round(each, 2) if type(each) is float else each for key, each in found.items()
                }
                print(json.dumps({"load": name} | rounded), flush=True)
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="single-small")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clients", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=12, help="the longest answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--limits", action="store_true", help="print a line of JSON for each heavy load")
    arguments = parser.parse_args()
    if arguments.limits:
        return _limits(arguments.model, arguments.device)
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
