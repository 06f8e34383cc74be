"""How long the Search tab takes, in Chromium, from Enter to the events and from a mark to the new ranking.

Give it the folder of any search with an index; the marks go to a temporary file.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.dashboard.running import NO_MODEL, TIMER, served
from drive_leo.errors import DriveLeoError

PHRASES = ("a cyclist", "a red traffic light", "road works", "a bus", "a zebra crossing", "parked cars")
LISTED = "document.querySelector('#marked').textContent.includes({})"
LEARNT = "document.querySelector('#found-summary').textContent.includes('1 mark')"


def measure(folder: Path) -> dict[str, Any]:
    from tests.chromium import started_chromium

    searches, marks = [], []
    with (
        tempfile.TemporaryDirectory() as scratch,
        started_chromium() as chromium,
        served(folder, "--model", NO_MODEL, "--save-to", Path(scratch, "marks.jsonl")) as url,
    ):
        page = chromium.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(0)
        page.goto(url)
        page.wait_for_selector("text=No model")  # Its turn to load comes after the index's model.
        for phrase in PHRASES:
            page.fill("#sought textarea", phrase)
            page.evaluate(TIMER, ["keydown", LISTED.format(json.dumps(phrase))])
            page.keyboard.press("Enter")
            searches.append(page.evaluate("timed"))
            page.wait_for_function("document.querySelector('#event-player video')?.readyState")
            page.evaluate(TIMER, ["keydown", LEARNT])
            page.keyboard.press("w")
            marks.append(page.evaluate("timed"))
        footage = page.inner_text(".leo-source")
    return {
        "footage": footage,
        "first_search_ms": searches[0],
        "search_ms": statistics.median(searches),
        "mark_ms": statistics.median(marks),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    try:
        print(json.dumps(measure(parser.parse_args().folder), indent=2))
    except DriveLeoError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
