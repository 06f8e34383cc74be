from functools import cache

import pytest

from drive_leo.scenes import read_scenes
from tests import tiny
from tests.bases import make_base


@pytest.fixture(scope="session")
def scenes(tiny_scenes):
    return read_scenes(tiny_scenes)


@pytest.fixture(scope="session")
def model_on(tmp_path_factory):
    """The path of a one-encoder model file, for the name of a tiny base or a miniature."""

    @cache
    def made(name):
        folder = tmp_path_factory.mktemp(name.replace(".", "_"))
        return tiny.write_yaml(folder / "model.yaml", base=make_base(folder / "base", name), max_new_tokens=6)

    return made


@pytest.fixture(scope="session")
def second_encoder(tmp_path_factory):
    return tiny.make_encoder(tmp_path_factory.mktemp("dinov2"), "dinov2")
