import pytest

from drive_leo.apps.dashboard.workspace import Workspace
from tests.dashboard import footage


@pytest.fixture(scope="session")
def scene_file(tmp_path_factory):
    return footage.make_scenes(tmp_path_factory.mktemp("footage"))


@pytest.fixture(scope="session")
def prediction_files(scene_file):
    return footage.make_predictions(scene_file.parent)


@pytest.fixture(scope="session")
def predictor(tiny_model):
    from drive_leo.inference.loading import load_predictor

    return load_predictor(tiny_model, device="cpu")


@pytest.fixture
def watched(predictor):
    model = footage.Watched(predictor)
    yield model
    model.running.set()


@pytest.fixture
def open_workspace(scene_file, tmp_path, request):
    def opened(model, predictions=(), scenes=scene_file, **options):
        options = {"judge": "none", "save_to": tmp_path / "saved.jsonl"} | options
        workspace = Workspace(scenes, model, predictions, **options)
        request.addfinalizer(workspace.close)
        assert workspace.judging.settled.wait(footage.WAIT)
        return workspace

    return opened


@pytest.fixture
def workspace(open_workspace, watched, prediction_files):
    return open_workspace(watched, prediction_files)
