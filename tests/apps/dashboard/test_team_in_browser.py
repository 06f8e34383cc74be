"""Two reviewers at once, and what is drawn of a scene, in Chromium."""

from dataclasses import replace

import pytest

from drive_leo.predictions import Prediction, write_predictions
from drive_leo.scenes import Question, Reading, read_scenes, write_scenes
from tests.apps.dashboard.footage import watch
from tests.apps.dashboard.served import Served, on_disk, type_in

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

LOGINS = {"first": "one", "second": "two words"}


def log_in(page, name):
    page.get_by_label("Name").fill(name)
    page.get_by_label("Password").fill(LOGINS[name])
    page.keyboard.press("Enter")
    expect(page.locator(".leo-question")).to_have_text("Is there a van ahead?")
    return page


def test_two_reviewers_keep_each_others_work(
    visit, chromium, scene_file, prediction_files, predictor, tmp_path
):
    served = Served((scene_file, prediction_files), predictor, tmp_path / "saved.jsonl", logins=LOGINS)

    def held(page):
        on_disk(page, served)
        return {s.id: (*q.answers, q.reviewer) for s in read_scenes(served.labels) for q in s.questions}

    try:
        place = "?tab=review&scene=motorway&question=van"
        first = log_in(visit(served.url, place), "first")
        second = log_in(visit(served.url, place, context=chromium.new_context()), "second")
        second.keyboard.type("ca bus")
        first.keyboard.type("ca lorry\n")
        expect(second.locator(".leo-item [data-mark]")).to_have_text("Corrected by firsta lorry")
        second.keyboard.press("Enter")
        expect(second.locator("#notices q")).to_have_text(["a lorry", "a bus"])
        assert held(second) == {"motorway": ("a lorry", "first")}
        second.get_by_role("button", name="Save mine").click()
        assert held(second) == {"motorway": ("a bus", "second")}

        first.keyboard.press("u")
        expect(first.locator("#notices")).to_contain_text("Not undone")
        expect(first.locator(".leo-item [data-mark]")).to_contain_text("a bus")
        second.keyboard.press("u")
        assert held(second) == {"motorway": ("a lorry", "first")}
        second.close()

        served.stop()
        served.start()
        expect(first.get_by_role("link", name="Log in")).to_be_visible()
        first.keyboard.type("nbp")
        first.wait_for_url("**scene=motorway*")
        first.get_by_role("link", name="Log in").click()
        assert held(log_in(first, "first")) == {"motorway": ("a lorry", "first"), "surround": ("no", "first")}
        first.close()
    finally:
        served.stop()


def test_reasoning_streams_and_the_state_follows_the_playhead(visit, scene_file, model_on, tmp_path):
    from drive_leo.inference.loading import load_engine

    path = str([(2.0 * n, 0.0) for n in range(1, 7)])
    scene = replace(
        read_scenes(scene_file)[0],
        questions=(Question("plan", "Where next? " + "And why is that? " * 200, (path,)),),
        telemetry=tuple(Reading(second, {"speed_mps": 2.0 * second}) for second in range(5)),
    )
    write_scenes(tmp_path / "plan.jsonl", [scene])
    write_predictions(tmp_path / "a.csv", [Prediction(scene.id, "plan", path, reasoning="It is <clear>.")])
    model = watch(load_engine(model_on("qwen3_5"), settings={"think": True, "max_new_tokens": 12}))
    served = Served((tmp_path / "plan.jsonl", [tmp_path / "a.csv"]), model, tmp_path / "saved.jsonl")
    try:
        page = visit(served.url)
        for second in (3, 1):
            page.locator("#player").get_by_title(f"Go to 0:0{second}").click()
            expect(page.locator("#player .leo-state dd")).to_have_text(f"{2 * second}.0 m/s")

        model.running.clear()
        type_in(page, "question", "What now?")
        thought = page.locator("#chat .leo-reasoning p")
        expect(page.locator("#chat .leo-latest")).not_to_be_empty()
        expect(thought).to_be_hidden()
        page.locator("#chat summary").click()
        begun = thought.text_content()
        model.running.set()
        expect(page.locator("[data-stage=done]")).to_contain_text("It never ended its reasoning")
        (whole,) = model.answer(model.encode(scene), ["What now?"])
        expect(thought).to_be_visible()
        assert thought.text_content() == whole.reasoning != begun and whole.reasoning.startswith(begun)

        page.get_by_role("tab", name="Review").click()
        expect(page.locator("#review-player [data-path]")).to_have_count(2)
        expect(page.locator(".leo-item h4[title] + p")).to_be_in_viewport(ratio=0.9)
        page.locator(".leo-item summary").click()
        expect(page.locator(".leo-item .leo-reasoning p")).to_have_text("It is <clear>.")
        page.close()
    finally:
        model.running.set()
        served.stop()
