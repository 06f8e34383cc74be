"""Time and peak memory of `drive-leo prepare lingoqa` on a table of LingoQA's size, and on multiples."""

import argparse
import hashlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLIPS = {"action": 24_500, "scenery": 3_500}
QUESTIONS = {"action": 11, "scenery": 43}
MOST_SECONDS, MOST_BYTES = 30, 10**9


def _token(*parts: object) -> str:
    return hashlib.md5(repr(parts).encode()).hexdigest()


def write_data(root: Path, scale: float) -> None:
    """A clip's rows lie far apart and no two texts are alike. Frames are empty, as they are not decoded."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema(
        [(name, pa.string()) for name in ("question_id", "segment_id", "question", "answer")]
        + [("images", pa.list_(pa.string()))]
    )
    for part, clips in CLIPS.items():
        segments = [_token(part, number) for number in range(round(clips * scale))]
        images = [[f"images/train/{segment}/{index}.jpg" for index in range(5)] for segment in segments]
        for names in images:
            (root / part / names[0]).parent.mkdir(parents=True)
            for name in names:
                (root / part / name).touch()
        with pq.ParquetWriter(root / part / "train.parquet", schema) as writer:
            for turn in range(QUESTIONS[part]):
                ids = [_token(segment, turn) for segment in segments]
                questions = [
                    f"What are you paying attention to at this junction, {name[:8]}?" for name in ids
                ]
                answers = [
                    f"I am watching the cyclist and the light, as either may stop me: {name}." for name in ids
                ]
                writer.write_table(pa.table([ids, segments, questions, answers, images], schema=schema))


def measure(scale: float, scratch: str | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        # In a process of its own, since a child's peak memory starts from its parent's.
        writer = multiprocessing.Process(target=write_data, args=(Path(folder), scale))
        writer.start()
        writer.join()
        command = [sys.executable, "-m", "drive_leo.apps.cli", "prepare", "lingoqa", folder, "--json"]
        started = time.perf_counter()
        with subprocess.Popen([*command, "--out", f"{folder}/out"], stdout=subprocess.PIPE) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status:
        sys.exit("prepare failed")
    written = json.loads(output)["files"]["train"]
    rows = sum(round(clips * scale) * QUESTIONS[part] for part, clips in CLIPS.items())
    if written["questions"] != rows:
        sys.exit(f"prepare wrote {written['questions']:,} of {rows:,} questions")
    return {
        "scale": scale,
        "rows": rows,
        "clips": written["scenes"],
        "seconds": round(seconds, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scales", type=float, nargs="+", default=[1, 10], help="multiples of LingoQA's size"
    )
    parser.add_argument("--scratch", help="where to write the data (ten times the size is 1.4 million files)")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    results = [measure(scale, arguments.scratch) for scale in arguments.scales]
    if arguments.json:
        print(json.dumps(results, indent=2))
    else:
        print("| Rows | Clips | Seconds | CPU seconds | Peak memory |\n|---|---|---|---|---|")
        for one in results:
            memory = f"{one['peak_bytes'] / 1e9:.2f} GB"
            print(
                f"| {one['rows']:,} | {one['clips']:,} | {one['seconds']} | {one['cpu_seconds']} | {memory} |"
            )
    if any(
        one["scale"] == 1 and (one["seconds"] > MOST_SECONDS or one["peak_bytes"] > MOST_BYTES)
        for one in results
    ):
        sys.exit(f"LingoQA's size must take under {MOST_SECONDS} s and 1 GB")


if __name__ == "__main__":
    main()
