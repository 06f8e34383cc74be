"""Running a side of a comparison in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

CHECKOUT = Path(__file__).resolve().parents[2]
DRIVE_LEO = (sys.executable, "-m", "drive_leo.apps.cli")
MAXRSS_A_MIB = 2 ** (20 if sys.platform == "darwin" else 10)


def _failed(log: Path) -> NoReturn:
    sys.exit(f"{log.read_text()[-3000:]}\nerror: {log.stem} failed.")


def run(command: Sequence[Any], log: Path) -> float:
    """Run a command in its log's folder. Gives its peak resident memory in MiB."""
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, cwd=log.parent)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        _failed(log)
    return usage.ru_maxrss / MAXRSS_A_MIB


class Side:
    """A running program of `benchmarks.sides`, which idles between requests."""

    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log = process, log

    def ask(self, request: str, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            print(json.dumps([request, arguments]), file=self._process.stdin, flush=True)
        except BrokenPipeError:
            _failed(self._log)
        return json.loads(self._process.stdout.readline() or _failed(self._log))


@contextmanager
def started(python: Path | str, program: str, settings: Mapping[str, Any], log: Path) -> Iterator[Side]:
    command = [str(python), str(CHECKOUT / "benchmarks" / "sides" / f"{program}.py"), json.dumps(settings)]
    pipe = subprocess.PIPE
    with log.open("w") as errors:
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True)
    try:
        yield Side(process, log)
    finally:
        process.kill()
        process.communicate()
