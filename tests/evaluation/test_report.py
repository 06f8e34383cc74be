"""`report` and `evaluate`, and the stored formats that later releases must go on reading."""

import csv
import json
from pathlib import Path

import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.report import report
from drive_leo.evaluation.results import read_result
from drive_leo.evaluation.scoring import score
from drive_leo.predictions import Prediction, read_predictions, read_record
from drive_leo.scenes import read_scenes
from tests.chromium import started_chromium

FIXTURES = Path(__file__).parents[1] / "fixtures/evaluation"

MARKUP = "<b>bold</b> <c1,CAM_FRONT,1.0,2.0> {{ 7 * 7 }} $x$"


@pytest.fixture
def written(write_references, write_run, tiny_scenes, tmp_path):
    """A report on two runs, whose texts hold markup and formulas."""
    scene = [(MARKUP, ("=SUM(A1)",), "<i>kind</i>"), ("Is it red?", ("Yes.",))]
    references = write_references([scene] * 4, read_scenes(tiny_scenes)[0].frames)
    runs = [write_run([[f"@{MARKUP}", answer]] * 4, f"{answer}.csv") for answer in ("no", "yes")]
    names = ["base_line | 5%", "=tuned"]
    return report(
        runs, tmp_path / "out", references=references, metrics="match,choice", names=names, failures=3
    )


def test_tables_give_scores_beside_the_published_ones(written):
    markdown, latex = (path.read_text() for path in written[1:3])
    assert (
        "| Model | Frames | Lingo-Judge | Match | Choice | BLEU-4 | METEOR (COCO) | METEOR (NLTK) |"
        in markdown
    )
    assert r"| base\_line \| 5% |  |  | 0.0 [0.0, 0.0] |" in markdown
    assert "| Leo | 2 | 61.00 |  |  | 14.91 |  | 35.44 (presumed) | 69.72 |" in markdown
    assert "| LingoQA | 5 | 60.80 |  |  | 15.00 | 18.56 (presumed) |  | 65.62 |" in markdown
    assert "not from LingoQA's evaluation set" in markdown
    assert r"base\_line \textbar{} 5\% &" in latex
    assert {line.count(" & ") for line in latex.splitlines() if " & " in line} == {8}


def test_the_csv_has_a_row_a_question_and_no_formula(written):
    with written[3].open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["correct"] for row in rows] == ["0"] * 8 + ["0", "1"] * 4
    assert (rows[8]["model"], rows[8]["references"], rows[8]["answer"]) == (
        "'=tuned",
        "'=SUM(A1)",
        f"'@{MARKUP}",
    )


@pytest.mark.browser
def test_the_page_stands_alone_and_shows_text_as_typed(written):
    with started_chromium() as browser:
        page, requested = browser.new_page(), []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(written[0].as_uri())
        text = page.inner_text("body")
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        plots = page.locator("svg").count()
    assert [url for url in requested if not url.startswith("data:")] == [written[0].as_uri()]
    assert (widths, plots) == ([64] * 9, 2)
    for shown in (f"@{MARKUP}", "<i>kind</i>", "+50.0 to +50.0", "3 of the 4 scenes"):
        assert shown in text


def test_results_on_different_questions_are_not_compared(write_references, write_run, tmp_path):
    run = write_run([["yes"]] * 2)
    results = [score(run, write_references([[("Is it?", (truth,))]] * 2), "match") for truth in ("yes", "no")]
    page = report(results, tmp_path / "both.html")[0].read_text()
    assert "scored on different questions" in page
    assert "run (2)" in page
    assert "Against" not in page


def test_evaluate_predicts_scores_and_reports(cli, tiny_model, tiny_scenes, judge_folder, tmp_path):
    out = tmp_path / "tuned"
    flags = ("--metrics", "match", "--judge", judge_folder, "--max-tiles", 2, "--json")
    printed = json.loads(cli("evaluate", tiny_scenes, "--model", tiny_model, "--out", out, *flags).stdout)
    again = score(out / "predictions.csv", tiny_scenes, "match", judge=judge_folder)
    assert read_result(out) == again
    assert printed["lingo_judge"] == again["lingo_judge"]
    assert (printed["run"]["model"]["prompt"]["max_tiles"], printed["run"]["tiles"]) == (2, {"2": 5})
    page = (out / "report.html").read_text()
    for recorded in (
        tiny_model,
        "max_tiles 2",
        "temperature 0.0",
        again["run"]["scenes"]["fingerprint"],
        "torch",
    ):
        assert recorded in page
    assert cli("report", out, "--out", tmp_path / "again.html").exit_code == 0
    assert (tmp_path / "again.html").read_text() == page


def test_evaluate_finds_what_would_stop_the_scoring_before_it_answers(cli, write_references, tmp_path):
    ran = cli(
        "evaluate", write_references([[("Why?", ())]]), "--model", "no-such-model", "--out", tmp_path / "e"
    )
    assert "holds no reference answers" in str(ran.exception)


def test_version_1_files_still_open(tmp_path):
    run = FIXTURES / "v1.csv"
    assert read_predictions(run) == [
        Prediction("s0", "q0", "Yes, it is.", 0.9, False, 1.5, ("Yes.", "No.")),
        Prediction("s1", "q0", "It is", None, True, -0.5, ("No.", "No.")),
    ]
    assert read_record(run)["model"]["prompt"]["frames"] == 2
    assert read_result(FIXTURES / "v1.result.json")["cra"] == 75
    page = report(FIXTURES / "v1.result.json", tmp_path)[0].read_text()
    assert "leo-small (weights 0123456789abcdef)" in page
    assert "does not exist" in page


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "later.json").write_text('{"version": 2}')
    with pytest.raises(DriveLeoError, match="upgrade drive-leo"):
        report(tmp_path / "later.json", tmp_path)
