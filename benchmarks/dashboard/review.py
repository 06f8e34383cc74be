"""A reviewer's waits, in Chromium: for the page, for the next row, for the Wrong filter, and for a save.

Run it from a checkout with the `test` extra and Chromium installed. The rows are made up.
"""

import argparse
import json
import random
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from PIL import Image

from benchmarks.dashboard.running import NO_MODEL, TIMER, served
from drive_leo.errors import DriveLeoError
from drive_leo.predictions import Prediction, write_predictions
from drive_leo.scenes import Frame, Question, Scene, iter_scenes, write_scenes

QUESTIONS_A_SCENE = 15
THINGS = ("car", "van", "bus", "cyclist", "pedestrian", "lorry", "traffic light", "crossing")

ALL_WRONG = "[...document.querySelectorAll('.leo-rows .leo-verdict')].every((v) => v.innerText == 'Wrong')"
OPEN_ROW = "document.querySelector('.leo-question').textContent"


def _write_rows(folder: Path, rows: int) -> list[Scene]:
    """No two questions or answers have the same words, so that no verdict can be reused."""
    dice, scenes, answers = random.Random(0), [], []
    Image.effect_noise((640, 360), 40).convert("RGB").save(folder / "frame.jpg")
    frames = tuple(Frame(str(folder / "frame.jpg"), second) for second in range(5))
    for scene in range(rows // QUESTIONS_A_SCENE):
        questions = []
        for number in range(QUESTIONS_A_SCENE):
            thing = f"{dice.choice(THINGS)} {scene}-{number}"
            truth, said = (dice.choice((f"Yes, the {thing} is close.", f"No {thing} is near.")) for _ in "ab")
            questions.append(Question(f"q{number}", f"Is the {thing} close to us?", (truth,)))
            answers.append(Prediction(f"clip-{scene}", f"q{number}", said))
        scenes.append(Scene(f"clip-{scene}", frames, tuple(questions)))
    write_scenes(folder / "scenes.jsonl", scenes)
    write_predictions(folder / "answers.csv", answers)
    return scenes


def _press_accept(page: Any, labels: Path, presses: int) -> dict[str, float]:
    """Times each press to the next row, and to the server's word that the file holds the answer."""
    shown, written = [], []
    for _ in range(presses):
        page.evaluate(TIMER, ["keydown", f"{OPEN_ROW} != {json.dumps(page.evaluate(OPEN_ROW))}"])
        accepted, started = page.evaluate(OPEN_ROW), perf_counter()
        page.keyboard.press("a")
        shown.append(page.evaluate("timed"))
        page.wait_for_function("sessionStorage['leo-queue'] == '[]'")
        written.append(1000 * (perf_counter() - started))
    if not any(q.question == accepted for scene in iter_scenes(labels) for q in scene.questions):
        raise DriveLeoError("The last answer is not in the file.")
    return {
        "next_row_ms": statistics.median(shown),
        "slowest_next_row_ms": max(shown),
        "in_file_ms": statistics.median(written),
        "slowest_in_file_ms": max(written),
    }


def measure(rows: int, answers: int, latency: int, presses: int, model: str = NO_MODEL) -> dict[str, Any]:
    from tests.chromium import slow_down, started_chromium

    with tempfile.TemporaryDirectory() as scratch, started_chromium() as chromium:
        folder, labels = Path(scratch), Path(scratch, "saved.jsonl")
        last = _write_rows(folder, rows)[-(answers // QUESTIONS_A_SCENE + 1) :]
        page, started = chromium.new_page(viewport={"width": 1366, "height": 768}), perf_counter()
        page.set_default_timeout(0)
        files = (folder / "scenes.jsonl", "--predictions", folder / "answers.csv", "--save-to", labels)
        with served(*files, "--model", model) as url:
            result: dict[str, Any] = {"rows": rows, "latency_ms": latency, "model": model}
            result["served_seconds"] = perf_counter() - started
            page.goto(f"{url}?tab=review")
            page.wait_for_selector(".leo-question")
            result["first_rows_seconds"] = perf_counter() - started
            page.wait_for_selector("#verdicts abbr")
            result["all_rows_seconds"] = perf_counter() - started
            page.evaluate(TIMER, ["click", ALL_WRONG])
            page.locator("#show").get_by_text("Wrong").click()
            result["first_wrong_filter_ms"] = page.evaluate("timed")

            slow_down(page, latency)
            result["empty_file"] = _press_accept(page, labels, presses)
            full = (replace(s, questions=tuple(replace(q, source="user") for q in s.questions)) for s in last)
            write_scenes(labels, full)
            result["answers"] = len(last) * QUESTIONS_A_SCENE
            page.wait_for_selector(f"#review >> text={result['answers']:,} answers saved")
            result["full_file"] = _press_accept(page, labels, presses)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=450_000)
    parser.add_argument("--answers", type=int, default=10_000, help="how many the full file already holds")
    parser.add_argument("--latency", type=int, default=500, help="milliseconds a round trip, for the keys")
    parser.add_argument("--presses", type=int, default=20)
    parser.add_argument("--model", default=NO_MODEL, help="one that loads meanwhile (default: none)")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    if given.presses < 1 or given.rows < given.answers + 10 * given.presses + 2 * QUESTIONS_A_SCENE:
        parser.error("--presses must be 1 or more, and --rows well above --answers")
    try:
        result = measure(given.rows, given.answers, given.latency, given.presses, given.model)
    except DriveLeoError as error:
        raise SystemExit(f"error: {error}") from None
    if given.json:
        print(json.dumps(result, indent=2))
        return
    print(
        f"The page was served after {result['served_seconds']:.1f} s, showed its first rows after "
        f"{result['first_rows_seconds']:.1f} s, and all {result['rows']:,} after "
        f"{result['all_rows_seconds']:.1f} s."
    )
    print(f"The first Wrong filter took {result['first_wrong_filter_ms']:.0f} ms, with no added latency.")
    print(f"From A, at {given.latency} ms of latency; the median of {given.presses}, and the slowest:")
    for count, times in ((0, result["empty_file"]), (result["answers"], result["full_file"])):
        print(
            f"  {count:>7,} answers saved: next row {times['next_row_ms']:.0f} ms "
            f"({times['slowest_next_row_ms']:.0f}), known to be in the file {times['in_file_ms']:.0f} ms "
            f"({times['slowest_in_file_ms']:.0f})"
        )


if __name__ == "__main__":
    main()
