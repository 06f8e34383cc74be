import pytest

from tests.data_prep.makers import write_video
from tests.workflows.search.makers import make_index_model


@pytest.fixture(scope="session")
def footage(tmp_path_factory):
    """Fourteen moments, whose frames carry their numbers."""
    folder = tmp_path_factory.mktemp("footage")
    write_video(folder / "a.mp4", 85)
    write_video(folder / "day two/b@1.mp4", 45, numbers=range(500, 545))
    return folder


@pytest.fixture(scope="session")
def index_model(tmp_path_factory):
    return make_index_model(tmp_path_factory.mktemp("siglip"))
