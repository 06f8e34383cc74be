"""The Search tab, in Chromium, with a real index and the real engine."""

import errno
import os
import shutil
import threading

import pytest

from drive_leo.apps.dashboard.saving import labels
from drive_leo.scenes import read_scenes
from drive_leo.workflows.search import open_search
from tests.apps.dashboard.footage import WAIT, watch
from tests.apps.dashboard.served import Served, on_disk, type_in

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

LISTED = "[...document.querySelectorAll('.leo-events > button')].map((card) => card.dataset.value)"


def shows(page, searched, query, marks=()):
    events = searched.rank(query, marks, limit=24, at_least=24).events
    ids = [searched.library.scene_id(event.peak_place) for event in events]
    page.wait_for_function(f"(ids) => String({LISTED}) == String(ids)", arg=ids)
    return ids


def test_search_watch_ask_and_mark(visit, searched, predictor, tmp_path):
    model, allowed, apart = watch(predictor), threading.Semaphore(0), open_search(searched)
    model.yes_probabilities = lambda *case: (
        allowed.acquire(timeout=3 * WAIT) and predictor.yes_probabilities(*case)
    )
    served = Served((searched, ()), model, tmp_path / "marks.jsonl")
    try:
        page = visit(served.url)
        shows(page, apart, "a bus")
        allowed.release()
        expect(page.locator("#found-summary")).to_contain_text("1 verdict")
        page.locator("#checking").get_by_role("button", name="Stop").click()
        expect(page.locator("#checking")).to_have_text("Ask the model")

        type_in(page, "sought", "a red van")
        first = shows(page, apart, "a red van")[0]
        page.locator("#checking").get_by_role("button", name="Stop").click()
        page.wait_for_function("document.querySelector('#event-player video')?.duration >= 1")
        type_in(page, "question", "What is it?")
        expect(page.locator("#event-talk [data-stage=done]")).to_be_visible()
        assert f"@{model.encoded[-1][-1].time:g}s" in first
        page.keyboard.press("Escape")

        page.keyboard.press("w")
        expect(page.locator("#chat")).not_to_contain_text("What is it?")
        ((name, answer),) = on_disk(page, served).items()
        assert name.startswith(f"{first}/") and answer == ("No", "user")
        marks = apart.marks(read_scenes(served.labels), "a red van")
        assert shows(page, apart, "a red van", marks)[0] != first
        page.keyboard.type("ur")
        assert on_disk(page, served) == {name: ("Yes", "user")}
        expect(page.locator(".leo-events > button").first).to_contain_text("Saved: Yes")

        # Each ranking draws the timelines anew, so one is found and measured in a single step.
        shows(page, apart, "a red van", apart.marks(read_scenes(served.labels), "a red van"))
        timeline = '.leo-timelines [data-value="drive.avi"]'
        width = page.evaluate("(line) => document.querySelector(line).offsetWidth", timeline)
        page.locator(timeline).click(position={"x": width * 9.5 / 24, "y": 9})
        expect(page.locator("#event-player .leo-title")).to_contain_text("from 0:07 to 0:11")
        page.wait_for_function("(v = document.querySelector('#event-player video')).paused && v.currentTime")
        expect(page.locator("#event-player .leo-now")).to_have_text("Best")
        page.locator("#event-player").get_by_title("Go to 0:03").click()
        page.keyboard.press("m")
        like = apart.library.recordings[0].moments[10], apart.marks(read_scenes(served.labels), "a red van")
        shows(page, apart, *like)
        page.wait_for_url("**like=drive.avi*")
        page.reload()
        shows(page, apart, *like)
        expect(page.locator("#marked")).to_contain_text("Is there a red van?")
        page.close()
    finally:
        allowed.release(100)
        served.stop()


def test_a_read_only_folder_is_searched_and_says_where_marks_can_go(
    visit, searched, predictor, tmp_path, monkeypatch
):
    def refuse(path):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), path)

    (folder := shutil.copytree(searched.parent, tmp_path / "copy") / "found").chmod(0o555)
    if os.access(folder, os.W_OK):  # No mode holds back root.
        monkeypatch.setattr(os, "access", lambda path, _, **__: os.path.exists(path) and path != folder)
        monkeypatch.setattr(labels, "FileLock", refuse)
    served, before = Served((folder, ()), predictor, None), sorted(folder.rglob("*"))
    try:
        page = visit(served.url, width=390)
        expect(page.locator("#notices")).to_contain_text("its folder is read-only")
        page.locator(".leo-events > button").nth(1).click()
        expect(page.locator("#event-player video")).to_be_in_viewport(ratio=0.9)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.keyboard.press("r")
        expect(page.locator("#notices div", has_text="Not saved")).to_contain_text("--save-to FILE")
        expect(page.locator("#notices q")).to_have_text("Yes")
        expect(page.locator(".leo-events")).not_to_contain_text("Sav")
        assert sorted(folder.rglob("*")) == before
        page.close()
    finally:
        served.stop()
        folder.chmod(0o755)
