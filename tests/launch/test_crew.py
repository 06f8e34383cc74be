"""Sharing tasks among real ranks."""

import os
import signal
import time
from functools import partial

import psutil
import pytest
from torch.distributed import HashStore

from drive_leo.errors import DriveLeoError
from drive_leo.launch import crew as crews
from drive_leo.launch.crew import Crew, share_work
from tests import places


class Worker:
    def __init__(self):
        self.rank = int(os.environ["RANK"])

    def describe(self):
        return {"weights": "same", "device": self.rank}


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def second_is_slow(folder, worker, tasks):
    for task in tasks:
        if worker.rank:
            (folder / "began").touch()
        wait_for(folder / ("rest done" if worker.rank else "began"))
        yield worker.rank, task
    (folder / "rest done").touch()


def second_fails(folder, worker, tasks):
    for task in tasks:
        if worker.rank:
            wait_for(folder / "first began")
            raise DriveLeoError(f"{task} is broken.")
        (folder / "first began").touch()
        time.sleep(1)
        yield task


def second_is_killed(worker, tasks):
    while not worker.rank:
        time.sleep(1)
    yield next(iter(tasks))
    os.kill(os.getpid(), signal.SIGKILL)


def lead(folder, crew):
    with (folder / "log").open("w", buffering=1) as log:
        listening = [c for c in psutil.Process().parent().net_connections() if c.status == "LISTEN"]
        print({c.laddr.ip for c in listening if c.laddr.port == int(os.environ["MASTER_PORT"])}, file=log)
        shared = list(crew.map(partial(second_is_slow, folder), "abcdefgh"))
        print(*("".join(task for by, task in shared if by == rank) for rank in (0, 1)), file=log)
        try:
            for task in crew.map(partial(second_fails, folder), "ijklmnop"):
                print(task, file=log)
        except DriveLeoError as error:
            print(error, file=log)
        for task in crew.map(second_is_killed, "qrst"):
            time.sleep(1)  # torchrun stops this rank meanwhile.
            print(task, file=log)


def test_ranks_take_neighbours_help_each_other_and_lose_nothing_that_was_finished(tmp_path, monkeypatch):
    monkeypatch.chdir(places.ROOT)  # Where the ranks find `tests`.
    with pytest.raises(DriveLeoError, match=r"Rank 1 ended with status -9 \(SIGKILL"):
        share_work(partial(lead, tmp_path), Worker, nproc=2)
    lines = (tmp_path / "log").read_text().splitlines()
    assert lines == ["{'127.0.0.1'}", "abcdhgf e", "i", "m is broken.", "s"]


def test_a_machine_that_falls_silent_stops_the_run_and_its_results_are_kept(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(crews, "_SILENT_SECONDS", 0.05)
    crew, kept = Crew(Worker, HashStore(), 2), []
    for post in ((1, "result", "b"), (0, "result", "a"), (0, "end")):
        crew._post(*post)
    with pytest.raises(DriveLeoError, match="Rank 1 was lost"):
        kept.extend(crew.map(second_is_killed, "abc"))
    assert kept == ["b", "a"]
