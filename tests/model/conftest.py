import pytest

from drive_leo.scenes import read_scenes


@pytest.fixture(scope="session")
def scenes(tiny_scenes):
    return read_scenes(tiny_scenes)
