import pytest

from drive_leo.apps.dashboard.workspace import Workspace
from drive_leo.data_prep.video import Cutting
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


@pytest.fixture(scope="session")
def searched(tmp_path_factory):
    """The folder of a search for "a bus", in a video of 24 seconds and a folder of six images."""
    from drive_leo.workflows.search import search
    from tests.workflows.search.makers import make_index_model

    root = tmp_path_factory.mktemp("searched")
    (stills := root / "footage/stills").mkdir(parents=True)
    footage.make_video(root / "footage/drive.avi", seconds=24)
    for number, colour in enumerate(footage.COLOURS):
        footage.picture(stills / f"{number}.png", colour)
    options = {"index_model": make_index_model(root / "siglip"), "cutting": Cutting(with_images=True)}
    search(root / "footage", "a bus", out=root / "found", **options)
    return root / "found"
