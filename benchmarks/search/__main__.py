"""How often `search` is right and what it costs, beside SigLIP 2 on a bare phrase.

    python -m benchmarks.search DATA --out DIR [--parts precision speed scale] [--model MODEL ...]

DATA holds `camvid-search.csv`, `camvid-qa/` and `dashcam/`. Each MODEL is measured as a checker, and the
first one also on every moment. Times are the processor's, so that other work on the machine matters little.
"""

import argparse
from pathlib import Path

from benchmarks.harness.measuring import show
from benchmarks.search import cost, precision

PARTS = {"precision": precision.measure, "speed": cost.speed, "scale": cost.scale}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="for the searches, which resume")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", nargs="+", default=[], help="shown one frame as one tile")
    parser.add_argument("--check", type=int, default=60, help="moments a question, on the held-out drives")
    parser.add_argument("--feature-cache")
    parser.add_argument("--hours", type=int, default=100)
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    show({part: PARTS[part](given) for part in given.parts}, given.json)


if __name__ == "__main__":
    main()
