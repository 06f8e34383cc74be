"""COCO's two Java programs, the tokenizer and METEOR, run through pipes and within a time limit."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib import resources

from pycocoevalcap.tokenizer.ptbtokenizer import PUNCTUATIONS, STANFORD_CORENLP_3_4_1_JAR

from drive_leo.errors import DriveLeoError
from drive_leo.progress import notify

TIME_LIMIT_VARIABLE = "DRIVE_LEO_JAVA_SECONDS"
_BASE_SECONDS = 300
_SECONDS_A_LINE = 0.02
METEOR_STATISTICS = 23


def _time_limit(lines: int) -> float:
    try:
        return float(os.environ.get(TIME_LIMIT_VARIABLE) or _BASE_SECONDS + _SECONDS_A_LINE * lines)
    except ValueError:
        raise DriveLeoError(
            f"{TIME_LIMIT_VARIABLE} is not a number; set it to a number of seconds."
        ) from None


def _run(name: str, arguments: Sequence[str], lines: Sequence[str]) -> list[str]:
    """One line out for each line in. Java stops at the end of its input, so it cannot outlive us for long."""
    java = shutil.which("java")
    install = "brew install openjdk" if sys.platform == "darwin" else "sudo apt install default-jre-headless"
    if java is None:
        raise DriveLeoError(f"Java is not installed; install it with `{install}`.")
    limit = _time_limit(len(lines))
    try:
        # Without its performance counters, Java writes no file at all.
        ended = subprocess.run(
            [java, "-XX:-UsePerfData", "-XX:+UseSerialGC", "-Xmx2G", "-Dfile.encoding=UTF-8", *arguments],
            input="".join(f"{line}\n" for line in lines).encode(errors="replace"),
            capture_output=True,
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        raise DriveLeoError(f"{name} was stopped after {limit:g} s; raise {TIME_LIMIT_VARIABLE}.") from None
    if ended.returncode:
        said = (ended.stderr + ended.stdout).decode(errors="replace").strip().partition("\n")[0]
        raise DriveLeoError(f"{name} failed ({said or ended.returncode}); install Java with `{install}`.")
    answers = ended.stdout.decode().split("\n")[:-1]
    if len(answers) != len(lines):
        raise DriveLeoError(f"{name} gave {len(answers)} lines for {len(lines)} texts; check Java's options.")
    return answers


def _jar(folder: str, name: str) -> str:
    return str(resources.files(f"pycocoevalcap.{folder}") / name)


def tokenize(texts: Sequence[str]) -> list[str]:
    """Lower-case PTB tokens without punctuation, as pycocoevalcap makes them."""
    # The tokenizer starts a line at any of Unicode's line breaks, which would shift every later text.
    folded = [" ".join(text.split()) for text in texts]
    jar = _jar("tokenizer", STANFORD_CORENLP_3_4_1_JAR)
    program = ["-cp", jar, "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    lines = _run("COCO's tokenizer", program, folded)
    return [" ".join(word for word in line.rstrip().split(" ") if word not in PUNCTUATIONS) for line in lines]


def meteor_statistics(pairs: Sequence[tuple[str, Sequence[str]]]) -> list[list[float]]:
    """METEOR 1.5's counts for each tokenized answer against the best of its references."""
    notify("Running METEOR, which takes some seconds to start.")
    lines = [
        " ||| ".join(
            ("SCORE", *(text.replace("|||", "").replace("  ", " ") for text in (*references, answer)))
        )
        for answer, references in pairs
    ]
    program = ["-jar", _jar("meteor", "meteor-1.5.jar"), "-", "-", "-stdio", "-l", "en", "-norm"]
    counts = [line.split() for line in _run("METEOR", program, lines)]
    if any(len(row) != METEOR_STATISTICS for row in counts):
        raise DriveLeoError("METEOR's output is not that of version 1.5; reinstall pycocoevalcap==1.2.")
    return [list(map(float, row)) for row in counts]
