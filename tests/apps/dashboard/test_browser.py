"""The page itself, in Chromium. The tests share one server and one browser."""

import re
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from drive_leo.apps.dashboard.workspace import Workspace
from drive_leo.scenes import read_scenes
from tests.apps.dashboard.footage import COLOURS, MARKUP, WAIT, make_video, nearest_colour, picture, watch

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

CENTRE = """video => {
    const canvas = new OffscreenCanvas(9, 9).getContext("2d");
    canvas.drawImage(video, 0, 0, 9, 9);
    return [...canvas.getImageData(4, 4, 1, 1).data];
}"""


@pytest.fixture(scope="module")
def served(browser, scene_file, prediction_files, predictor, tmp_path_factory):
    from drive_leo.apps.dashboard import server

    model, labels = watch(predictor), tmp_path_factory.mktemp("labels") / "saved.jsonl"
    workspace = Workspace(scene_file, model, prediction_files, judge="none", save_to=labels)
    dashboard = server.Dashboard(workspace)
    yield SimpleNamespace(url=dashboard.url, model=model, labels=labels)
    model.running.set()
    dashboard.close()


def until(page, selector, condition):
    page.wait_for_function(f"(video = document.querySelector('{selector}')) && ({condition})")


def ask(page, question):
    page.get_by_placeholder("Ask a question").fill(question)
    page.get_by_placeholder("Ask a question").press("Enter")


def upload(page, *files):
    page.locator("input[type=file]").set_input_files(files)


def saved(served):
    return {
        q.question: (q.answers, q.source) for scene in read_scenes(served.labels) for q in scene.questions
    }


def test_play_search_and_ask(visit, served):
    page = visit(served.url)
    until(page, "#player video", "video.currentTime > 0")
    page.locator("#player").get_by_title("Go to 0:02").click()
    until(page, "#player video", "video.paused && !video.seeking && Math.floor(video.currentTime) == 2")
    assert nearest_colour(page.locator("#player video").evaluate(CENTRE)) == 2
    expect(page.locator("#sees")).to_contain_text("of 8,192 tokens")

    page.locator("#questions button").last.click()
    expect(page.locator("[data-stage=done] .leo-asked")).to_have_text(MARKUP)
    expect(page.locator("#chat .leo-references p")).to_have_text("<b>No</b>, it is _far_.")
    ask(page, "And then?")
    expect(page.locator("[data-stage=done]").nth(1)).to_contain_text("scene cached")
    assert served.model.queries[-1].history[0][0] == MARKUP
    assert page.evaluate("window.broken") is None

    page.locator("#chat").get_by_role("button", name="Correct").last.click()
    expect(page.get_by_placeholder("The right answer", exact=True)).to_be_focused()
    page.get_by_placeholder("The right answer", exact=True).fill("It turns green.")
    page.keyboard.press("Enter")
    expect(page.locator("#chat .leo-saved")).to_have_text("Corrected")
    assert saved(served)["And then?"] == (("It turns green.",), "user")

    # No reply about the last scene is shown beside the next, however late it comes.
    held = []
    page.route("**/leo/sees", lambda route: held.append(route))
    for name in ("motorway", "surround"):
        with page.expect_request("**/leo/sees"):
            page.locator(".leo-scene", has_text=name).click()
        expect(page.locator("#sees figure")).to_have_count(0)
    page.wait_for_timeout(50)
    for route in reversed(held):
        route.continue_()
    expect(page.locator("#sees figcaption").first).to_contain_text(re.compile("front|back"))
    page.unroute("**/leo/sees")
    assert not page.locator("#player video").evaluate("video => video.controls")

    page.get_by_placeholder("Search scenes").fill("unread")
    expect(page.locator(".leo-scene")).to_have_count(1)
    page.locator(".leo-scene").click()
    expect(page.locator("#player .leo-failure")).to_contain_text("private.png is not a readable image")


def test_two_visitors_upload_stream_and_stop(visit, served, tmp_path):
    page, other = visit(served.url), visit(served.url)
    expect(page.locator("#player h2")).to_have_text("junction")
    for name, content, message in (
        ("empty.mp4", b"", "empty.mp4 is empty"),
        ("<i>broken.mp4", b"no video", "broken.mp4 is not a readable video"),
    ):
        upload(page, {"name": name, "mimeType": "video/mp4", "buffer": content})
        expect(page.get_by_text(message)).to_be_visible()
    upload(page, make_video(tmp_path / "mine.avi"))
    expect(page.locator("#player h2")).to_have_text("mine.avi")
    until(page, "#player video", "video.readyState >= 2 && video.currentTime == 4")
    for play_on in (
        page.get_by_role("button", name="Play", exact=True).click,
        partial(page.keyboard.press, "ArrowRight"),
    ):
        page.locator("#player video").evaluate("video => { video.currentTime = 5.7; video.play(); }")
        until(page, "#player video", "video.ended")
        play_on()
        until(page, "#player video", "video.currentTime < 2")
    page.keyboard.press("ArrowRight")
    until(page, "#player video", "video.paused && video.currentTime == 1")
    page.locator("#player video").evaluate("video => video.currentTime = 2.5")
    expect(page.locator("#sees figcaption").last).to_contain_text("0:02.5")

    served.model.running.clear()
    ask(page, "What is mine?")
    expect(page.locator("[data-stage=answering] .leo-answer")).not_to_be_empty()
    assert served.model.encoded[-1][-1].time == 2.5

    other.locator(".leo-scene", has_text="motorway").click()
    expect(other.locator("#player h2")).to_have_text("motorway")
    until(other, "#player video", "video.duration < 3 && video.currentTime > 0")
    ask(other, "What is ours?")
    expect(other.locator("[data-stage=answering] .leo-answer")).not_to_be_empty()
    assert "mine" not in other.locator("#replay").inner_text()

    page.get_by_role("button", name="Stop").click()
    expect(page.locator("[data-stage=stopped]")).to_be_visible()
    served.model.running.set()
    expect(other.locator("[data-stage=done]")).to_be_visible()
    assert "ours" not in page.locator("#chat").inner_text()

    page.get_by_role("button", name="Correct").click()
    page.keyboard.type("Half a thought")
    upload(page, *(picture(tmp_path / f"still{n}.png", COLOURS[n]) for n in range(3)))
    expect(page.locator("#upload")).to_contain_text("Your upload is ready")
    expect(page.get_by_label("Answer to save")).to_have_value("Half a thought")
    page.locator(".leo-scene", has_text="still0").click()
    page.locator("#notices", has_text="Half a thought").get_by_role("button", name="Save").click()
    expect(page.locator("#notices")).to_be_empty()
    expect(page.locator("#player h2")).to_have_text("still0.png and 2 more")
    ask(page, "And these?")
    expect(page.locator("[data-stage=done]")).to_be_visible()
    assert len(served.model.encoded[-1]) == 3
    assert saved(served)["What is mine?"] == (("Half a thought",), "user")


def test_a_phone_shows_the_tabs_and_which_answer_each_button_accepts(visit, served):
    page = visit(served.url, "?tab=review", width=390)
    expect(page.locator(".leo-question")).to_be_visible()
    tab = page.get_by_role("tab", name="Review").bounding_box()
    assert page.locator("[data-go=theme]").bounding_box()["x"] >= tab["x"] + tab["width"]
    expect(page.locator("[data-do=accept] kbd:visible")).to_have_text(["A", "B"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.get_by_role("tab", name="Replay").click()
    page.locator(".leo-scene", has_text="motorway").click()
    expect(page.locator("#player video")).to_be_in_viewport(ratio=0.9)


def test_review_by_mouse_and_keys(visit, served):
    page = visit(served.url)
    page.get_by_role("tab", name="Review").click()
    rows, question = page.locator(".leo-rows tbody tr"), page.locator(".leo-question")
    expect(rows).to_have_count(4)
    expect(rows.nth(1).locator("td p").first).to_have_text(MARKUP)
    rows.nth(2).click()
    expect(page.locator("#review-player h2")).to_have_text("motorway")
    until(page, "#review-player video", "video.duration < 3 && video.currentTime > 0")

    page.get_by_label("Order").select_option("Most likely yes first")
    expect(rows.first).to_contain_text("0.90")
    page.locator("#show").get_by_text("Disagree").click()
    expect(rows).to_have_count(2)
    page.keyboard.press("n")
    expect(question).to_have_text("Is the light red?")
    page.keyboard.press("p")
    expect(question).to_have_text("Is there a van ahead?")
    page.keyboard.press("a")
    expect(question).to_have_text("Is the light red?")
    page.keyboard.press("c")
    expect(page.get_by_placeholder("Enter saves")).to_be_focused()
    page.keyboard.type("an amber one")
    page.keyboard.press("Enter")
    expect(rows.last).to_contain_text("Corrected")
    assert saved(served)["Is there a van ahead?"] == (("Yes, a white one.",), "model")
    assert saved(served)["Is the light red?"] == (("an amber one",), "user")

    page.get_by_placeholder("Filter by text").fill("white")
    expect(rows).to_have_count(1)


def test_login_then_browse_while_the_model_loads(visit, scene_file, predictor, tmp_path, monkeypatch):
    from drive_leo.apps.dashboard.server import Dashboard
    from drive_leo.inference import loading

    loaded = threading.Event()
    monkeypatch.setattr(loading, "load_engine", lambda *_, **__: loaded.wait(3 * WAIT) and predictor)
    workspace = Workspace(scene_file, "slow", judge="none", save_to=tmp_path / "saved.jsonl")
    dashboard = Dashboard(workspace, logins={"visitor": "secret"})
    try:
        page = visit(dashboard.url)
        link = dashboard.url + workspace.media.video(workspace.index[0])
        assert page.request.get(link).status == 401
        page.locator("input[type=text]").fill("visitor")
        page.locator("input[type=password]").fill("secret")
        page.get_by_role("button", name="Login").click()
        expect(page.locator("#model-state")).to_have_text("Loading slow")
        until(page, "#player video", "video.currentTime > 0")
        assert page.request.get(link, headers={"Range": "bytes=0-9"}).status == 206

        page.get_by_role("tab", name="Review").click()
        expect(page.get_by_text("No predictions to review")).to_be_visible()
        expect(page.locator(".leo-rows")).to_be_hidden()
        page.get_by_role("tab", name="Replay").click()
        ask(page, "Are you there?")
        expect(page.locator("#chat")).to_contain_text("Waiting for the model to load")
        loaded.set()
        expect(page.locator("#model-state")).to_have_text("slow ready")
        expect(page.locator("[data-stage=done]")).to_be_visible()
        expect(page.locator("#sees")).to_contain_text("tokens")

        assert page.request.post(f"{dashboard.url}leo/status", data={}).status == 200
        page.get_by_role("link", name="Log out").click()
        expect(page.get_by_role("button", name="Login")).to_be_visible()
        assert page.request.post(f"{dashboard.url}leo/status", data={}).status == 401
        page.close()
    finally:
        loaded.set()
        dashboard.close()
