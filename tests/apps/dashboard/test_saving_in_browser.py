"""What is saved is what was on screen: in Chromium, over a slow link, and through restarts."""

import random
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from drive_leo.evaluation.judges.loading import load_judge
from drive_leo.predictions import Prediction, write_predictions
from drive_leo.scenes import Frame, Question, Scene, read_scenes, write_scenes
from tests.apps.dashboard.footage import COLOURS, make_video, picture, saved, watch
from tests.apps.dashboard.served import Served, on_disk, type_in
from tests.chromium import slow_down

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]

SCENES, EACH = 6, 30
ON_SCREEN = """() => ({
    scene: document.querySelector("#review-player h2").textContent,
    question: document.querySelector(".leo-question").textContent,
    answers: [...document.querySelectorAll(".leo-item h4[title] + p")].map((answer) => answer.textContent),
    field: document.querySelector("#review-answer textarea").value,
})"""
DELAY_ROWS = """(seconds) => {
    const send = fetch;
    window.fetch = async (url, options) => {
        if (url === "leo/rows") await new Promise((wake) => setTimeout(wake, seconds * 1000));
        return send(url, options);
    };
}"""
OPEN_UNSAVED = """(share) => {
    const rows = document.querySelectorAll(".leo-rows tbody tr:not(:has(.leo-saved))");
    const back = document.querySelector('#review-table [aria-label="Previous page"]');
    (rows[Math.floor(share * rows.length)] ?? back).click();
}"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Question 1 of each scene follows up question 0, and 3 follows up 2, which has no reference."""
    folder = tmp_path_factory.mktemp("many")

    def question(n):
        return Question(
            f"q{n}",
            f"Is car {n} near?",
            ("Yes.",) * (n != 2),
            parent={1: "q0", 3: "q2"}.get(n),
            source="user",
        )

    frames = [(Frame(picture(folder / f"{s}.png", COLOURS[s])),) for s in range(SCENES)]
    write_scenes(
        folder / "scenes.jsonl",
        [Scene(f"s{s}", frames[s], tuple(map(question, range(EACH)))) for s in range(SCENES)],
    )
    for name in "ab":
        said = [(s, n, "Yes" if (s + n) % 3 else "No") for s in range(SCENES) for n in range(EACH)]
        write_predictions(
            folder / f"{name}.csv",
            [Prediction(f"s{s}", f"q{n}", f"{word}, {name} {s} {n}") for s, n, word in said],
        )
    return folder / "scenes.jsonl", [folder / "a.csv", folder / "b.csv"]


@pytest.fixture(scope="module")
def served(browser, files, predictor, tmp_path_factory):
    served = Served(files, watch(predictor), tmp_path_factory.mktemp("labels") / "saved.jsonl")
    yield served
    served.model.running.set()
    served.stop()


@pytest.fixture
def reviewing(visit, served):
    """Opens a row with nothing saved yet, over a link whose round trip takes half a second."""

    def opened(scene="s1", question="q5", tab="review", latency=500, **more):
        served.labels.unlink(missing_ok=True)
        page = visit(served.url, f"?tab={tab}&scene={scene}&question={question}", **more)
        expect(page.locator(".leo-question" if tab == "review" else "#sees figure")).to_be_visible()
        page.link = slow_down(page, latency)
        return page

    return opened


def test_two_quick_corrections_are_two_corrections(reviewing, served):
    page = reviewing()
    page.keyboard.type("ca van and a bus\ncan ambulance ahead\n")
    assert on_disk(page, served) == {
        "s1/q5": ("a van and a bus", "user"),
        "s1/q6": ("an ambulance ahead", "user"),
    }


def test_a_late_reply_leaves_the_field_alone(reviewing, served):
    page = reviewing()
    page.keyboard.type("aca parked")
    expect(page.locator(".leo-rows .leo-saved")).to_have_text("Accepted")
    page.keyboard.type(" car\n")
    assert on_disk(page, served) == {"s1/q5": ("No, a 1 5", "model"), "s1/q6": ("a parked car", "user")}


def test_news_of_ones_own_save_is_no_conflict_when_it_comes_before_the_reply(reviewing, served):
    page, replies = reviewing(latency=0), []
    page.evaluate("() => { performance.now = () => 0 }")  # So that every key comes within a glance.
    page.route("**/leo/save", lambda route: replies.append((route, route.fetch())), times=1)
    with page.expect_response(lambda got: got.url.endswith("/leo/status") and got.json()["labels"]):
        page.keyboard.type("ca van\n")
    page.wait_for_event("request", lambda sent: sent.url.endswith("/leo/status"))
    ((route, reply),) = replies
    route.fulfill(response=reply)
    assert on_disk(page, served) == {"s1/q5": ("a van", "user")}
    page.keyboard.type("pb")
    assert on_disk(page, served) == {"s1/q5": ("No, b 1 5", "model")}


def test_a_double_click_saves_one_row(reviewing, served):
    page = reviewing()
    page.keyboard.type("cone")
    page.locator("#review-editor").get_by_role("button", name="Save").dblclick()
    page.keyboard.press("Enter")
    page.locator('[data-key="b"]').dblclick()
    assert on_disk(page, served) == {"s1/q5": ("one", "user"), "s1/q6": ("Yes, b 1 6", "model")}


def test_what_is_typed_is_kept_whatever_happens_to_its_row(reviewing, served):
    page, field = reviewing("s5", "q28", latency=0), "#review-answer textarea"
    page.keyboard.type("ca tram")
    page.locator(".leo-rows tbody tr").last.click()
    expect(page.locator("#notices q")).to_have_text("a tram")
    page.keyboard.type("ca tractor")
    page.keyboard.press("Escape")
    page.keyboard.press("a")
    assert on_disk(page, served) == {"s5/q29": ("Yes, a 5 29", "model")}
    page.on("dialog", lambda dialog: dialog.accept())
    page.reload()
    expect(page.locator(field)).to_have_value("a tractor")
    page.keyboard.type("c\np")
    expect(page.locator(field)).to_have_value("a tram")
    page.keyboard.type("c\n")
    assert on_disk(page, served) == {"s5/q28": ("a tram", "user"), "s5/q29": ("a tractor", "user")}


def test_a_restart_keeps_the_open_scene(reviewing, served):
    page = reviewing("s0", tab="replay")
    page.locator(".leo-scene", has_text="s4").click()
    expect(page.locator("#player video")).to_be_visible()
    served.stop()
    served.start()
    type_in(page, "question", "What is ahead?")
    page.locator("#chat").get_by_role("button", name="Accept").click()
    assert served.model.encoded[-1][0].path.endswith("4.png")
    assert [key.split("/")[0] for key in on_disk(page, served)] == ["s4"]
    page.wait_for_function("document.querySelector('#player video').readyState > 1")


def test_a_follow_up_alone_is_marked(reviewing, served):
    page = reviewing(question="q1")
    page.keyboard.type("cvery\n")
    assert on_disk(page, served) == {"s1/q0": ("Yes.", "user"), "s1/q1": ("very", "user")}
    page.reload()
    expect(page.locator(".leo-rows tr:has(.leo-saved) td:first-child p")).to_have_text(["Is car 1 near?"])
    expect(page.locator(".leo-destination")).to_contain_text("1 of 180 reviewed")


def test_a_follow_up_whose_parent_has_no_reference_can_be_trained_on(reviewing, served, tiny_model, tmp_path):
    from typer.testing import CliRunner

    from drive_leo.apps.cli import app

    page = reviewing(question="q3")
    page.keyboard.type("cvery\npp")
    assert on_disk(page, served) == {"s1/q3": ("very", "user")}
    expect(page.locator(".leo-question")).to_have_text("Is car 2 near?")
    settings = [f"model={tiny_model}", f"data={served.labels}", f"output={tmp_path / 'run'}", "max_steps=1"]
    assert (
        CliRunner().invoke(app, ["train", "lingoqa-small", *settings], catch_exceptions=False).exit_code == 0
    )


def test_a_corrected_row_offers_its_correction_selected(reviewing, served):
    page, selected = (
        reviewing(),
        "(({value, selectionStart: a, selectionEnd: b}) => value?.slice(a, b))(document.activeElement)",
    )
    page.keyboard.type("ca lorry\npc")
    assert page.evaluate(selected) == "a lorry"
    page.keyboard.type("\np")
    assert on_disk(page, served) == {"s1/q5": ("a lorry", "user")}
    page.reload()
    expect(page.locator(".leo-question")).to_have_text("Is car 5 near?")
    page.keyboard.press("c")
    assert page.evaluate(selected) == "a lorry"


def test_a_label_in_a_questions_words_answers_it_and_is_marked_in_review(reviewing, served):
    page = reviewing("s0")
    page.get_by_role("tab", name="Replay").click()
    page.get_by_role("button", name="Add a label").click()
    page.keyboard.type("is car 7 near\nNo.\n")
    assert on_disk(page, served) == {"s0/q7": ("No.", "user")}
    page.get_by_role("tab", name="Review").click()
    expect(page.locator(".leo-rows tr:has(.leo-saved) td:first-child p")).to_have_text(["Is car 7 near?"])


def test_a_save_while_the_server_is_down_is_said_and_kept(reviewing, served):
    page = reviewing()
    try:
        served.dashboard.workspace.close()  # As for a request that is under way at Ctrl-C.
        page.keyboard.type("ca cyclist\n")
        expect(page.locator("#notices")).to_contain_text("Offline. The dashboard does not answer")
    finally:
        served.stop()
    try:
        page.keyboard.type("ca dog\n")
        expect(page.locator("#notices q")).to_have_text(["a cyclist", "a dog"])
        assert not served.labels.exists()
    finally:
        served.start()
    assert on_disk(page, served) == {"s1/q5": ("a cyclist", "user"), "s1/q6": ("a dog", "user")}
    expect(page.locator("#notices")).to_be_empty()

    served.labels.write_text("damaged\n")
    page.keyboard.type("ca horse\n")
    expect(page.locator("#notices")).to_contain_text("line 1 is not a scene")
    served.labels.unlink()
    page.get_by_role("button", name="Try again").click()
    assert on_disk(page, served) == {"s1/q7": ("a horse", "user")}


@pytest.mark.parametrize("rows_late_by", [0, 3])
def test_a_random_run_saves_what_was_on_screen(reviewing, served, rows_late_by):
    page, dice = reviewing("s1", "q25", latency=0), random.Random(0)
    if rows_late_by:
        page.evaluate(DELAY_ROWS, rows_late_by)
    expected, history, link = {}, [], page.link
    look = lambda: SimpleNamespace(**page.evaluate(ON_SCREEN))  # noqa: E731

    # A filter's reply may change the row between a look and a key, so the page looks as each one lands.
    page.evaluate(f"""for (const name of ["keydown", "click"])
        addEventListener(name, (event) => event.isTrusted && (window.seen = ({ON_SCREEN})()), true)""")

    def expect_saved(text):
        seen = SimpleNamespace(**page.evaluate("seen"))
        key, answer = f"{seen.scene}/q{seen.question.split()[2]}", text(seen)
        history.append((key, expected.get(key)))
        expected[key] = (answer, "model" if answer in seen.answers else "user")

    def accept():
        column = dice.randrange(2)
        if dice.random() < 0.7:
            page.keyboard.press("ab"[column])
        else:
            page.locator(f'[data-key="{"ab"[column]}"]').click()
        expect_saved(lambda seen: seen.answers[column])

    def correct():
        words = "".join(dice.choices("abcnpu", k=dice.randrange(4)))
        page.keyboard.type("c" + words)
        wait()
        begun, ending = look(), dice.choice(["Enter", "Enter", "Save", "Escape"])
        if ending == "Save":
            page.locator("#review-editor button").click()
        else:
            page.keyboard.press(ending)
        if ending != "Escape":
            assert page.evaluate("seen.question") == begun.question
            expect_saved(lambda seen: words or seen.field)

    def undo():
        page.keyboard.press("u")
        if history:
            key, before = history.pop()
            expected[key] = before

    def wait():
        page.wait_for_timeout(dice.choice([0, 0, 20, 200]))

    # The one sure way back from the list's end: a filter's late reply leaves the open row alone.
    def open_unsaved():
        page.evaluate(OPEN_UNSAVED, dice.random())

    steps = {
        accept: 6,
        correct: 5,
        undo: 2,
        wait: 2,
        open_unsaved: 3,
        lambda: page.keyboard.press(dice.choice("nnp")): 4,
        lambda: page.locator(".leo-rows tbody tr").last.dispatch_event("click"): 1,
        lambda: page.locator("#show").get_by_text(dice.choice(["All", "Wrong", "Not reviewed"])).click(): 1,
        lambda: link(dice.choice([0, 100, 500]), offline=dice.random() < 0.2): 2,
    }
    # Replies' timing decides which rows come up, and so how many steps it takes to save enough of them.
    for done, step in enumerate(dice.choices(list(steps), list(steps.values()), k=400)):
        step()
        if done >= 120 and sum(map(bool, expected.values())) > 20:
            break
    link(0)
    on_disk(page, served)
    reviewed = served.dashboard.workspace.labels.reviewed
    held = {key: label for key, label in saved(served.labels).items() if tuple(key.split("/")) in reviewed}
    assert held == {key: label for key, label in expected.items() if label}
    assert len(held) > 20


def test_rows_come_as_they_are_needed_and_the_address_keeps_the_place(reviewing, visit, served):
    page = reviewing("s5", "q20", latency=0, width=390)
    for label in ("101–150 of 180", "51–100 of 180", "1–50 of 180"):
        page.locator("#review-table").get_by_label("Previous page").click()
        expect(page.locator("#review-table .leo-pager span")).to_have_text(label)
        expect(page.locator(".leo-rows tbody tr")).to_have_count(50)
    page.get_by_placeholder("Filter by text").fill("car 12")
    page.locator("#show").get_by_text("Right", exact=True).click()
    expect(page.locator(".leo-rows tbody tr")).to_have_count(4)
    page.keyboard.press("n")
    page.wait_for_url("**scene=s2*")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    other = visit(served.url, "?" + urlsplit(page.url).query)
    expect(other.locator('.leo-rows [aria-current="true"]')).to_contain_text("Yes, a 2 12")
    expect(other.locator(".leo-rows tbody tr")).to_have_count(4)
    expect(other.get_by_placeholder("Filter by text")).to_have_value("car 12")
    expect(other.get_by_role("radio", name="Right", exact=True)).to_be_checked()


def test_a_dropped_link_keeps_the_chat_and_the_upload(reviewing, served, tmp_path):
    page = reviewing(tab="replay", latency=0)
    # The link drops for the second of its parts.
    video, parts = Path(make_video(tmp_path / "mine.avi")), []
    video.write_bytes(video.read_bytes() + bytes(10**6))
    page.route(
        "**/leo/part*",
        lambda route: parts.append(route) if "offset=0" not in route.request.url else route.continue_(),
    )
    page.locator("input[type=file]").set_input_files(video)
    expect(page.locator("#upload")).to_contain_text("Uploading · 51%")
    while not parts:
        page.wait_for_timeout(20)
    parts[0].abort()
    page.unroute("**/leo/part*")
    page.wait_for_function("document.querySelector('#player [data-steps] video')?.readyState > 1")
    page.locator("#player video").evaluate("video => video.currentTime = 3.538")
    type_in(page, "question", "One?")
    page.keyboard.press("Enter")
    expect(page.locator("[data-stage=done]")).to_have_count(1)
    expect(page.locator(".leo-moment")).to_have_text("At 0:03.5")

    page.link(0, offline=True)
    type_in(page, "question", "Two?")
    expect(page.locator("#notices")).to_contain_text("Offline")
    page.link(0)
    expect(page.locator("[data-stage=done] .leo-asked")).to_have_text(["One?", "Two?"])
    assert served.model.encoded[-1][-1].time == 3.5 and served.model.queries[-1].history[0][0] == "One?"

    type_in(page, "question", "§" * 9000)
    expect(page.locator("#chat")).to_contain_text("over the context")
    expect(page.locator("#question textarea")).to_have_value("§" * 9000)
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(page.locator("#player h2")).to_have_text("mine.avi")
    expect(page.locator("[data-stage=done]")).to_have_count(2)
    expect(page.locator("#player .leo-controls")).to_contain_text("0:03.5 /")
    expect(page.locator("body.dark")).to_be_attached()
    page.evaluate("localStorage.clear()")

    served.stop()
    served.start()
    expect(page.locator("#player")).to_contain_text("upload it again")
    type_in(page, "question", "Three?")
    expect(page.locator("[data-stage=failed]").last).to_contain_text("upload it again")


def test_own_questions_get_predicts_answers_and_the_judges_verdicts(
    visit,
    scene_file,
    prediction_files,
    predictor,
    judge_folder,
    tmp_path,
):
    from drive_leo.workflows.predict import predict

    judge, scenes = load_judge(judge_folder), {scene.id: scene for scene in read_scenes(scene_file)}
    served = Served((scene_file, prediction_files), predictor, tmp_path / "saved.jsonl", judge_folder)
    try:
        page = visit(served.url)
        expect(page.locator("#state")).to_contain_text("(not Lingo-Judge)")
        expect(page.locator("#player video")).to_be_visible()
        type_in(page, "question", "This must not reach them.")
        page.locator("#questions").get_by_text("Why?").dblclick()
        expect(page.locator("[data-stage=done] .leo-asked")).to_have_text(
            ["This must not reach them.", "Is the light red?", "Why?"]
        )
        answers = [
            row.answer for row in predict(scene_file, predictor, tmp_path / "a.csv", skip_bad=True)[:2]
        ]
        assert page.locator(".leo-answer").all_text_contents()[1:] == answers
        cases = [
            (q.question, q.answers, a) for q, a in zip(scenes["junction"].questions, answers, strict=False)
        ]
        words = [f"{'Right' if v.correct else 'Wrong'} · {v.probability:.2f}" for v in judge.verdicts(cases)]
        expect(page.locator("#chat .leo-verdict")).to_have_text(words)

        page.get_by_role("tab", name="Review").click()
        expect(page.locator("#verdicts")).to_contain_text("(not Lingo-Judge)")
        rows = served.dashboard.workspace.review.table.rows
        rows = [row for row in rows if all(row.answers)]
        right = [
            [
                judge.verdicts([(r.question.question, r.question.answers, a.answer)])[0].correct
                for a in r.answers
            ]
            for r in rows
        ]
        expect(page.locator(".leo-rows .leo-verdict")).to_have_text(
            [("Wrong", "Right")[v] for row in right for v in row]
        )
        page.locator("#show").get_by_text("Wrong").click()
        expect(page.locator(".leo-rows tbody tr")).to_have_count(sum(not all(row) for row in right))
        page.close()
    finally:
        served.stop()
