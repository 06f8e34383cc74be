"""A user's own rewards."""

import os
import zlib


def Varied(question, references, answer):
    """It has no signal for one question of each scene, and `BROKEN_REWARD` breaks it for another."""
    if "car 3" in question and (broken := os.environ.get("BROKEN_REWARD")):
        return float(broken)
    return 0 if "colour" in question else zlib.crc32(answer.encode()) % 5


def wordless(question, references, answer):
    return not any(map(str.isalpha, answer))


wordless.lower_is_better = True


def broken_on_one_rank(question, references, answer):
    return 1 / (os.environ.get("RANK") != "1")


def constant(question, references, answer):
    return 1
