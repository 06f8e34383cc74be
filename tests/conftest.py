import os

import pytest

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
