"""`report` and `evaluate`, and the stored formats that later releases must go on reading."""

import csv
import json
import random
from itertools import pairwise

import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.comparison import compare
from drive_leo.evaluation.report import report
from drive_leo.evaluation.result_files import read_result
from drive_leo.evaluation.scoring import score
from drive_leo.predictions import Prediction, read_predictions, read_record
from drive_leo.scenes import read_scenes
from tests.places import FIXTURES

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


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_tables_have_the_best_in_bold_and_paired_differences_and_no_published_row(written):
    markdown, latex = (path.read_text() for path in written[1:3])
    assert markdown.splitlines()[:6] == [
        "| Model | Match | Choice |",
        "|---|---:|---:|",
        r"| base\_line \| 5% | 0.0 [0.0, 0.0] | 0.0 [0.0, 0.0] |",
        "| =tuned | **50.0** [50.0, 50.0] | **50.0** [50.0, 50.0] |",
        "| *Paired differences* | | |",
        r"| =tuned − base\_line \| 5% | +50.0 [+50.0, +50.0] | +50.0 [+50.0, +50.0] |",
    ]
    assert r"=tuned $-$ base\_line \textbar{} 5\% & +50.0" in latex
    assert r"=tuned & \textbf{50.0} {\scriptsize [50.0, 50.0]}" in latex
    assert {line.count(" & ") for line in latex.splitlines() if " & " in line} == {2}
    assert not any("Published" in path.read_text() for path in written)


@pytest.mark.parametrize("is_lingoqa", [True, False])
def test_published_rows_stand_only_beside_lingoqas_evaluation_set(
    is_lingoqa, write_references, write_run, tmp_path
):
    first = "What is the current action and its justification?" if is_lingoqa else "What is it?"
    references = write_references([[(first, ("go",)), *[("Is it?", ("yes",))] * 4]] * 100)
    result = score(write_run([["go"] * 5] * 100), references, "match", resamples=100)
    markdown = report(result, tmp_path, failures=0)[1].read_text()
    for line in (
        "| Model | Frames | Lingo-Judge | Match | BLEU-4 | METEOR (COCO) | METEOR (NLTK) | CIDEr |",
        "| Leo | 2 | 61.00 |  | 14.91 |  | 35.44 (presumed) | 69.72 |",
        "| LingoQA | 5 | 60.80 |  | 15.00 | 18.56 (presumed) |  | 65.62 |",
        "| Qwen-Drive-1.0 (4B) |  | 79.4 |",
        "Qwen-Drive-1.0 (4B): its README",
    ):
        assert (line in markdown) is is_lingoqa
    assert "Published" not in report(result, tmp_path, failures=0, columns="match")[1].read_text()


@pytest.fixture
def models(write_references, write_predicted, tmp_path):
    """Results of two models, and of the second one's control."""
    chance = random.Random(0)
    references = write_references(
        [[("Is it?", (chance.choice(["yes", "no"]),)) for _ in range(3)] for _ in range(12)]
    )
    paths = []
    for name, options in (
        ("base", {"weights": "a", "cut_short": 2}),
        ("tuned", {}),
        ("blind", {"control": "blind"}),
    ):
        answers = [[chance.choice(["yes", "no"]) for _ in range(3)] for _ in range(12)]
        run = write_predicted(references, answers, f"{name}.csv", **options)
        paths.append(tmp_path / f"{name}.json")
        score(run, metrics="match,balanced_choice", out=paths[-1])
    return paths


def test_one_table_pairs_models_and_their_controls_as_compare_does(cli, models, tmp_path):
    ran = cli("report", *models, "--out", tmp_path, "--columns", "balanced_choice,control,match,cut-short")
    assert "report.table.csv" in ran.stdout
    rows = {row["Model"]: row for row in read_csv(tmp_path / "report.table.csv")}
    assert list(rows) == ["base", "tuned", "blind", "tuned − base", "blind − tuned"]
    assert list(rows["base"])[2:7] == [
        *(f"Balanced choice{end}" for end in ("", " low", " high")),
        "Control",
        "Match",
    ]
    assert [(row["Control"], row["Cut short"]) for row in rows.values()][:3] == [
        ("", "2"),
        ("", "0"),
        ("blind", "0"),
    ]
    for a, b in pairwise(models):
        compared = compare(a, b, metrics="match,balanced_choice")
        for name, label in (("match", "Match"), ("balanced_choice", "Balanced choice")):
            given = [float(rows[f"{b.stem} − {a.stem}"][label + end]) for end in ("", " low", " high")]
            assert given == pytest.approx(
                [compared[name][k] for k in ("difference", "low", "high")], abs=1e-4
            )
    best = max(models, key=lambda path: read_result(path)["match"]).stem
    assert "Match" in rows[best]["Best in"]

    markdown = report(models, tmp_path, baseline="blind")[1].read_text()
    assert "| base − blind |" in markdown and "| tuned − blind |" in markdown
    for arguments, message in (
        ({"columns": "matc"}, "did you mean 'match'"),
        ({"baseline": "x"}, "none of 'base'"),
    ):
        with pytest.raises(DriveLeoError, match=message):
            report(models, tmp_path, **arguments)


def test_a_result_is_scored_anew_only_if_it_lacks_what_is_asked_for(models, tmp_path):
    assert "Balanced choice" in report(models[0], tmp_path, metrics="match", judge="none")[1].read_text()
    assert (
        "| Model | Frames | Choice | Cut short |"
        in report(models[0], tmp_path, metrics="choice")[1].read_text()
    )


def test_model_labelled_references_are_marked_in_every_table(cli, write_references, write_run, tmp_path):
    references = write_references(
        [[("Is it?", ("yes",), None, None, source) for source in ("model", "user")]] * 2
    )
    run, flags = write_run([["yes", "no"]] * 2), ("--references", references, "--metrics", "match")
    assert "2 of them against model-labelled answers" in cli("score", run, *flags).stdout
    assert "2 of them against model-labelled answers" in cli("compare", run, run, *flags).stdout
    cli("report", run, *flags, "--columns", "match", "--out", tmp_path / "out")
    assert ["model-labelled" in path.read_text() for path in (tmp_path / "out").glob("report.*")] == [
        True
    ] * 5
    assert [row["references_by"] for row in read_csv(tmp_path / "out/report.questions.csv")] == [
        "model-labelled",
        "",
    ] * 2


def test_the_csv_has_a_row_a_question_and_no_formula(written):
    rows = read_csv(written[4])
    assert [row["correct"] for row in rows] == ["0"] * 8 + ["0", "1"] * 4
    assert (rows[8]["model"], rows[8]["references"], rows[8]["answer"]) == (
        "'=tuned",
        "'=SUM(A1)",
        f"'@{MARKUP}",
    )


@pytest.mark.browser
def test_the_page_stands_alone_and_shows_text_as_typed(written, chromium):
    page, requested = chromium.new_page(), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(written[0].as_uri())
    text = page.inner_text("body")
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    plots = page.locator("svg").count()
    page.set_viewport_size({"width": 390, "height": 800})
    overflows = page.eval_on_selector_all(
        "html, .wide, td", "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
    )
    assert [url for url in requested if not url.startswith("data:")] == [written[0].as_uri()]
    assert (widths, plots, overflows) == ([64] * 9, 2, 0)
    for shown in (f"@{MARKUP}", "<i>kind</i>", "+50.0 to +50.0", "3 of the 4 scenes"):
        assert shown in text


def test_results_on_different_questions_are_not_compared(write_references, write_run, tmp_path):
    run = write_run([["yes"]] * 2)
    results = [score(run, write_references([[("Is it?", (truth,))]] * 2), "match") for truth in ("yes", "no")]
    page = report(results, tmp_path / "both.html")[0].read_text()
    assert "scored on different questions" in page
    assert "run (2)" in page
    assert "run (2) − " not in page and "<b>100" not in page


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
    run = FIXTURES / "evaluation/v1.csv"
    assert read_predictions(run) == [
        Prediction("s0", "q0", "Yes, it is.", 0.9, False, 1.5, ("Yes.", "No.")),
        Prediction("s1", "q0", "It is", None, True, -0.5, ("No.", "No.")),
    ]
    assert read_record(run)["model"]["prompt"]["frames"] == 2
    assert read_result(FIXTURES / "evaluation/v1.result.json")["cra"] == 75
    page = report(FIXTURES / "evaluation/v1.result.json", tmp_path)[0].read_text()
    assert "leo-small (weights 0123456789abcdef)" in page
    assert "does not exist" in page
    older = FIXTURES / "evaluation/v1.result.json"
    assert score(older, metrics="match")["match"] == read_result(older)["match"]
    assert (
        "| b − a |  | +0.0 [+0.0, +0.0] |" in report([older] * 2, tmp_path, names=["a", "b"])[1].read_text()
    )


def test_a_version_2_result_is_reported_and_scored_again_without_its_predictions(tmp_path):
    stored = FIXTURES / "evaluation/v2.result.json"
    table = report(stored, tmp_path, columns="choice,l2,box_iou")[1].read_text()
    assert "| theirs | 50.0 [0.0, 100.0] | 2.00 [2.00, 2.00] | 80.0 [80.0, 80.0] |" in table
    again = score(stored, metrics="choice,l2")
    assert (again["choice"], again["l2"], again["unended"]) == (50, 2, 1)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "later.json").write_text('{"version": 3}')
    with pytest.raises(DriveLeoError, match="upgrade drive-leo"):
        report(tmp_path / "later.json", tmp_path)
