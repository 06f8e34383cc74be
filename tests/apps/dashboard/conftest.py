import pytest

from drive_leo.apps.dashboard.workspace import Workspace
from tests.apps.dashboard import footage


@pytest.fixture(scope="session")
def scene_file(tmp_path_factory):
    return footage.make_scenes(tmp_path_factory.mktemp("footage"))


@pytest.fixture(scope="session")
def prediction_files(scene_file):
    return footage.make_predictions(scene_file.parent)


@pytest.fixture(scope="session")
def predictor(tiny_model):
    from drive_leo.inference.loading import load_engine

    return load_engine(tiny_model, device="cpu")


@pytest.fixture
def watched(predictor):
    model = footage.watch(predictor)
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


@pytest.fixture(scope="session")
def browser(chromium):
    from playwright.sync_api import expect

    expect.set_options(timeout=footage.WAIT * 1000)
    # One context for all, whose cache makes every page after the first quick to load.
    return chromium.new_context()


@pytest.fixture
def visit(browser):
    """Opens a page as a new visitor, and checks afterwards that it raised nothing and asked no other host."""
    pages, faults = [], []

    def opened(url, query="", width=1366, context=browser):
        pages.append(page := context.new_page())
        page.set_viewport_size({"width": width, "height": 768})
        page.set_default_timeout(footage.WAIT * 1000)
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith((url, "data:")) or faults.append(sent.url))
        page.goto(url + query)
        return page

    yield opened
    for page in pages:
        page.close()
    assert faults == []
