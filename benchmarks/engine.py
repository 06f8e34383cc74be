"""The engine on a CPU: against llama.cpp, and in bf16 against fp32.

The sides of a case take turns, on the same threads, weights and tokens. A figure is the median of the
rounds, with their least and most, and a gain is the same of each round's own ratio. On one thread, sides
are timed against llama.cpp by the processor's time, which other jobs disturb less.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from benchmarks.harness.measuring import machine, show, spread
from benchmarks.harness.processes import DRIVE_LEO, MAXRSS_A_MIB, Side, run, started
from benchmarks.harness.workloads import FOUR_BY_THREE, make_clip
from benchmarks.training import precision
from drive_leo.checkpoints.devices import has_bf16
from drive_leo.checkpoints.loading import load_processor
from drive_leo.progress import notify, track
from drive_leo.prompts.processor import Processor
from drive_leo.scenes import Frame, write_scenes
from drive_leo.spec import VISUAL_TOKEN
from drive_leo.storage.files import read_json, write_json
from drive_leo.training.job import prepare_job
from drive_leo.training.recipe import load_recipe

Result = dict[str, Any]
CPU = torch.device("cpu")
NEW_TOKENS = 12
LLAMA_WEIGHTS = ("bf16" if has_bf16(CPU) else "f16", "q8_0")
"""The 16-bit kind that the processor reads without emulation, and the usual 8-bit one."""

_SUBJECTS = (
    "road weather traffic lighting sky scene colours buildings vehicles lanes signs kerb trees view risks"
)
LONG_QUESTIONS = [f"Describe the {subject} in detail." for subject in _SUBJECTS.split()]
"""Their answers run to the limit, so that every side writes as many tokens."""
FOLLOW_UP = "Describe the whole image again, in more detail."


def gain(theirs: Sequence[float], ours: Sequence[float]) -> Result:
    return spread([a / b for a, b in zip(theirs, ours, strict=True)])


def share_equal(first: Sequence[Result], second: Sequence[Result]) -> float:
    """Of two sides' answers over all rounds."""
    pairs = [
        pair for a, b in zip(first, second, strict=True) for pair in zip(a["texts"], b["texts"], strict=True)
    ]
    return sum(a == b for a, b in pairs) / len(pairs)


def llama_root(processor: Processor, frames: Sequence[Frame], folder: Path) -> list[list[int] | str]:
    """A root as runs of ids, with a file of RGB bytes in each tile's place."""
    root = processor.root(processor.plan(frames))
    tiles = enumerate(root.tiles)
    parts: list[list[int] | str] = []
    for visual, ids in groupby(root.ids, lambda id_: id_ == VISUAL_TOKEN):
        if visual:
            number, tile = next(tiles)
            (path := folder / f"tile-{number}.rgb").write_bytes(tile.transpose(1, 2, 0).tobytes())
        parts.append(str(path) if visual else list(ids))
    return parts


@dataclass
class Bench:
    """One case's folder and processes."""

    options: argparse.Namespace
    folder: Path
    stack: ExitStack

    @property
    def dtypes(self) -> list[str]:
        return ["fp32", "bf16"] if has_bf16(CPU) else ["fp32"]

    @property
    def clock(self) -> str:
        return "process_time" if self.options.threads == 1 else "perf_counter"

    def frames(self, count: int) -> tuple[Frame, ...]:
        return make_clip(self.folder, FOUR_BY_THREE, 0, 1, count).frames

    def leo(self, settings: Mapping[str, Any], dtype: str) -> Side:
        given = {"model": self.options.model, "settings": settings, "dtype": dtype, "clock": self.clock}
        return self.stack.enter_context(started(sys.executable, "leo", given, self.folder / f"{dtype}.log"))

    def llama(self, processor: Processor, weights: str) -> Side:
        """Converted from the same checkpoint, and told to leave a tile at its size."""
        language, vision = (self.options.gguf / f"{part}-{weights}.gguf" for part in ("language", "vision"))
        if not (source := self.folder / "checkpoint").exists():
            source.mkdir()
            for path in Path(snapshot_download(processor.spec.base, ignore_patterns="onnx/*")).iterdir():
                (source / path.name).symlink_to(path)
            sizes = read_json(path := source / "preprocessor_config.json")
            path.unlink()
            write_json(path, sizes | {"size": {"longest_edge": processor.layout.tile_size}})
        for path, flags in ((language, []), (vision, ["--mmproj"])):
            if not path.exists():
                notify(f"Converting to {path}")
                command = [sys.executable, self.options.llama_converter, source, "--outtype", weights, *flags]
                run([*command, "--outfile", path.with_suffix(".part")], self.folder / "conversion.log")
                path.with_suffix(".part").rename(path)
        settings = {"language": str(language), "vision": str(vision), "new_tokens": NEW_TOKENS}
        settings |= {"threads": self.options.threads, "clock": self.clock}
        log = self.folder / f"llama-{weights}.log"
        return self.stack.enter_context(started(self.options.llama_python, "llama", settings, log))

    def against_llama(self) -> Result:
        settings = {"frames": 2, "max_tiles": 2, "max_new_tokens": NEW_TOKENS}
        processor = load_processor(self.options.model, settings)
        kinds = LLAMA_WEIGHTS[: 1 + self.options.eight_bit]
        theirs = {f"llama.cpp {weights}": self.llama(processor, weights) for weights in kinds}
        ours = {dtype: self.leo(settings, dtype) for dtype in (*self.dtypes, "unpacked")}
        frames = self.frames(2 * self.options.rounds + 1)
        chat = processor.chat
        prompts = {
            "follow_up": [chat.end_token, *chat.question(FOLLOW_UP, follows_answer=True)],
            "side": processor.layout.tile_size,
        }
        runs: dict[str, list[Result]] = {name: [] for name in (*theirs, *ours)}
        # Each round has new frames, and the first only warms up.
        rounds = [(frames[start : start + 2], LONG_QUESTIONS) for start in range(1, len(frames), 2)]
        for clip, questions in track([(frames[:1], LONG_QUESTIONS[:2]), *rounds], "Measuring", "round"):
            plan, root = processor.plan(clip), llama_root(processor, clip, self.folder)
            asked = [processor.prompt(plan.anchor, question) for question in questions]
            for name, side in theirs.items():
                found = side.ask("conversation", root=root, questions=asked, **prompts)
                equal = found["root_tokens"] == len(plan.ids)
                runs[name].append(
                    found | {"texts": list(map(chat.decode, found["ids"])), "full_length": equal}
                )
            for name, side in ours.items():
                paths = [frame.path for frame in clip]
                runs[name].append(
                    side.ask("conversation", paths=paths, questions=questions, follow_up=FOLLOW_UP)
                )
        runs = {name: each[1:] for name, each in runs.items()}

        def seconds(name: str, work: str) -> list[float]:
            return [each["seconds"].get(work, each["seconds"]["clip"]) for each in runs[name]]

        result: Result = {"build": next(iter(theirs.values())).ask("build"), "root_tokens": len(plan.ids)}
        for work in ("clip", "first_answer", "follow_up", "clip_in_one_batch"):
            result[work] = {name: spread(seconds(name, work)) for name in runs} | {
                f"gain of {own} over {other}": gain(seconds(other, work), seconds(own, work))
                for own in self.dtypes
                for other in theirs
            }
        totals = {name: side.ask("totals") for name, side in (theirs | ours).items()}
        result["loading_seconds"] = {name: each["loading"] for name, each in totals.items()}
        result["peak_mib"] = {name: each["peak"] / MAXRSS_A_MIB for name, each in totals.items()}
        same = {name: share_equal(each, runs["unpacked"]) for name, each in runs.items()}
        equal_tokens = all(each["full_length"] for rounds in runs.values() for each in rounds)
        # Rounding flips near-ties, but a side that was given other work would match next to nothing.
        agree = equal_tokens and same["fp32"] == 1 and same[f"llama.cpp {LLAMA_WEIGHTS[0]}"] >= 0.5
        return result | {"answers_as_unpacked": same, "equal_tokens": equal_tokens, "agree": agree}

    def _scene_file(self, clips: int) -> Path:
        clip = make_clip(self.folder, FOUR_BY_THREE, 15, NEW_TOKENS, 2 * clips)
        scenes = (replace(clip, id=str(n), frames=clip.frames[2 * n : 2 * n + 2]) for n in range(clips))
        write_scenes(path := self.folder / "scenes.jsonl", scenes)
        return path

    def training(self) -> Result:
        """`train lingoqa-small` with a clip a step, by its own log. Its first step only warms up.

        Its bf16 must follow fp32 as closely as PEFT's does under the same autocast.
        """
        settings = {"data": self._scene_file(self.options.rounds + 1), "model": self.options.two_encoders}
        settings |= {"model.frames": 2, "model.max_tiles": 2, "batch_size": 15, "epochs": 1}
        settings |= {"logging_steps": 1, "device": "cpu"}
        seconds, losses = {}, {}
        for dtype in self.dtypes:
            words = [
                f"{key}={value}" for key, value in (settings | {"dtype": dtype, "output": dtype}).items()
            ]
            run([*DRIVE_LEO, "train", "lingoqa-small", *words], self.folder / f"{dtype}.log")
            steps = [
                e for e in read_json(self.folder / dtype / "trainer_state.json")["log_history"] if "loss" in e
            ]
            seconds[dtype], losses[dtype] = [e["seconds"] for e in steps[1:]], [e["loss"] for e in steps]
        checked = settings | {"output": self.folder / "checked", "train": "language"}
        beside_peft = precision.compare(prepare_job(load_recipe("lingoqa-small", checked)))
        return {
            **{name: spread(each) for name, each in seconds.items()},
            f"gain of {dtype}": gain(seconds["fp32"], seconds[dtype]),
            "losses": losses,
            "beside_peft": beside_peft,
            "agree": beside_peft["agree"],
        }

    def memory(self) -> Result:
        """The peak resident MiB of a whole `predict` command on three clips, with its loading."""
        command = [*DRIVE_LEO, "predict", self._scene_file(3), "--model", self.options.two_encoders]
        command += ["--device", "cpu", "--max-tiles", 2, "--max-new-tokens", NEW_TOKENS]
        peaks: dict[str, list[float]] = {dtype: [] for dtype in self.dtypes}
        for number in range(self.options.rounds):
            for dtype, found in peaks.items():
                flags = ["--dtype", dtype, "--out", f"{dtype}-{number}.csv"]
                found.append(run([*command, *flags], self.folder / f"{dtype}.log"))
        return {name: spread(each) for name, each in peaks.items()} | {
            f"{dtype} as a share of fp32": gain(peaks[dtype], peaks["fp32"])
        }


CASES: dict[str, Callable[[Bench], Result]] = {
    "llama.cpp": Bench.against_llama,
    "training": Bench.training,
    "memory": Bench.memory,
}


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument(
        "--llama-python", type=_path, help="the Python of an environment with llama-cpp-python"
    )
    parser.add_argument("--llama-converter", type=_path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("--gguf", type=_path, help="a folder in which to keep the model's converted weights")
    parser.add_argument("--eight-bit", action="store_true", help="also run llama.cpp on 8-bit weights")
    parser.add_argument("--model", default="single-small", help="for llama.cpp")
    parser.add_argument("--two-encoders", default="leo-small", help="the model for training and memory")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(words)
    options.cases = options.cases or list(CASES)
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no case is named {min(unknown)}; choose from {', '.join(CASES)}")
    if min(options.threads, options.rounds) < 1:
        parser.error("--threads and --rounds must be 1 or more")
    needed = options.llama_python, options.llama_converter
    if "llama.cpp" in options.cases and not all(path and path.is_file() for path in needed):
        parser.error(
            "llama.cpp needs the files --llama-python and --llama-converter; see docs/performance.md"
        )
    return options


def measure_case(name: str, options: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        options = argparse.Namespace(**vars(options) | {"gguf": options.gguf or Path(folder)})
        options.gguf.mkdir(parents=True, exist_ok=True)
        return CASES[name](Bench(options, Path(folder), stack))


def main() -> None:
    options = parse()
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    results = {"machine": machine(CPU, torch.float32) | {"bf16_instructions": has_bf16(CPU)}}
    try:
        for name in options.cases:
            notify(f"Measuring {name}")
            results[name] = measure_case(name, options)
    finally:
        show(results, options.json)
    if disagreeing := [name for name, result in results.items() if result.get("agree") is False]:
        sys.exit(f"error: the sides disagree in {', '.join(disagreeing)}.")


if __name__ == "__main__":
    main()
