import os

import pytest

from tests.chromium import started_chromium

# Tiny models gain nothing from threads, and test workers would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import make_leo

    return make_leo(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_scenes(tmp_path_factory):
    from tests.tiny import make_scenes

    return make_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="session")
def chromium():
    """One for all tests, since a thread cannot start Playwright twice."""
    with started_chromium() as started:
        yield started


@pytest.fixture(autouse=True)
def seeded():
    """So that a test's random numbers do not depend on the tests before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def ordinary_scheduling():
    """As root, the AV1 encoder leaves its caller real-time. Later child processes would starve each other."""
    yield
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_FIFO:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
