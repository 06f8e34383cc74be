"""How a rank ends."""

import atexit
import os
import sys
from functools import partial

import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.launch.ranks import run_ranks
from tests import places


class DiesAtShutdown:
    def __del__(self, die=os._exit):
        die(6)


def leave_much_to_the_end(path):
    sys.kept_until_shutdown = DiesAtShutdown()
    atexit.register(path.touch)
    print("unflushed", end="")
    return "done"


@pytest.fixture(autouse=True)
def where_ranks_find_tests(monkeypatch):
    monkeypatch.chdir(places.ROOT)


def test_a_finished_rank_tidies_up_and_outlives_a_fault_in_pythons_shutdown(tmp_path, capfd):
    assert run_ranks(partial(leave_much_to_the_end, tmp_path / "tidied"), nproc=1) == ["done"]
    assert (tmp_path / "tidied").exists()
    assert "unflushed" in capfd.readouterr().err


def test_a_rank_that_raised_still_fails():
    with pytest.raises(DriveLeoError, match="Rank 0 ended with status 1"):
        run_ranks(partial(int, "no number"), nproc=1)
