"""`number`, `box` and `l2`: how they read answers, and their values against the obvious computation."""

import json

import numpy as np
import pytest
from PIL import Image

from drive_leo.evaluation.answers.references import Reference
from drive_leo.evaluation.comparison import compare
from drive_leo.evaluation.marking import mark_answers
from drive_leo.evaluation.metrics.registry import find_metric
from drive_leo.evaluation.report import report
from drive_leo.evaluation.scoring import score
from drive_leo.scenes import Frame, Question, Scene, write_scenes

PATH = "[(1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (6, 0)]"


def mark(name, question, reference, answer):
    item = Reference(("s", "q"), question, (reference,), "", (Frame("0.jpg"), Frame("1.jpg", 1)))
    return mark_answers(find_metric(name), [(item, answer)])[0]


@pytest.mark.parametrize(
    ("question", "reference", "answer", "error"),
    [
        ("How far is the van?", "12 m", "About **12.5** metres.", 0.5),
        ("How far is the van?", "The van is 30.48m away.", "The van, 2 lanes over, is 100 feet off", 0),
        ("How far is the van?", "1.2 km", "1,100 m", 0.1),
        ("How far is the van?", "12 m", "12,5 m", 0.5),
        ("How far is the van?", "12 m", "between 10 and 15 m", 0.5),
        ("How far is the van?", "12 m", "10-15m", 0.5),
        ("How far is the van?", "25 m", "twenty-five", 0),
        ("How far is the van?", "12 m", '{"distance_m": 11}', 1),
        ("How far is the van?", "12 m", "It was 20 m, so the answer is 13 m", 1),
        ("How far is the van?", "12 m", "<think>20 m</think>1.2e1", 0),
        (
            "How far is <c1,CAM_FRONT,10.0,20.0>, in metres?",
            "12",
            "<c1,CAM_FRONT,10.0,20.0> is 1300 cm off",
            1,
        ),
        ("The bus is 5 m off. How far is the van?", "12 m", "With the bus at 5 m, it is at 14 m.", 2),
        ("How fast are we going?", "36 km/h", "20 m in 2 s, so 10 m/s", 0),
        ("How fast are we going?", "10 metres per second", "22.3694 miles an hour", 0),
        ("How fast are we going?", "0 m/s", "We are stationary.", 0),
        ("What is our acceleration?", "-1.5 m/s^2", "At 8 m/s, it is −1.0 m/s².", 0.5),
        ("How many cars are there?", "There are two.", "3, within 10 m", 1),
        ("How many cars are there?", "2", "None.", 2),
        ("", "7.5", "8", 0.5),
        ("How far is the van?", "30.48 m", '{"distance": 100, "unit": "feet"}', 0),
        ("How far is the van?", "30.48 m", "$100$ \\text{ft}", 0),
        ("How far is the van?", "12 m", "A car is 4.5 m long, so the distance is about 13 m.", 1),
        ("How far is the van?", "12 m", "13 m, and the safe distance is 20 m.", 1),
        ("How far is the van?", "12 m", "10 m × 1.3 = 13 m", 1),
        ("How fast are we going?", "10 m/s", '{"speed_kmh": 36}', 0),
        ("How fast are we going?", "10 m/s", "The limit is 50 km/h, and our speed is 36 km/h.", 0),
        ("Is there one car?", "Yes, one.", "1", None),
        ("What is ahead?", "Bus number 12.", "12", None),
        ("How far? A. 5 m B. 10 m", "B. 10 m", "10 m", None),
        ("How far will we go?", PATH, "6 m", None),
    ],
)
def test_numbers_are_read_and_converted(question, reference, answer, error):
    assert mark("number_error", question, reference, answer) == pytest.approx(error, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "answer", "right"),
    [
        *(("number", said, 1) for said in ("11", "9.0 m", "0.011 km")),
        *(
            ("number", said, 0)
            for said in ("11.01", "10 km/h", "Far.", "", "<think>10 m", "1e999", "9" * 400)
        ),
        ("number:20%", "12 m", 1),
        ("number:0.05", "11 m", 0),
    ],
)
def test_a_number_is_right_within_its_tolerance(name, answer, right):
    assert mark(name, "How far?", "10 m", answer) == right


def written(form, joint=", ", count=6):
    return joint.join(form.format(x=n, t=n / 2) for n in range(1, count + 1))


@pytest.mark.parametrize(
    "answer",
    [
        written("({x}.0,−2)"),
        f"Here it is [PT, {written('(+{x}.00, -2.00, +0.10)')}].",
        f"<PLANNING>For 3 seconds, as [x, y]: {written('[{x}, -2]')}</PLANNING>",
        "[" + written('{{"t": {t}, "y": -2, "x": {x}}}') + "]",
        json.dumps({"waypoints": [[n, -2] for n in range(1, 7)]}, indent=4),
        json.dumps({"x": list(range(1, 7)), "y": [-2] * 6}),
        written("{x}. At {t} s: x = {x} m, y = -2 m", "\n"),
        written("After {t} s it is {x} m ahead and 2 m to the right.", " "),
        written("At {t} s, the car is expected to have gone on along its lane, to ({x}, -2).", "\n"),
        written("{t} s: {x}, -2", "\n"),
        written("({t}, {x}, -2)"),
        written("{x} -2", " "),
        "(0, 0), " + written("({x}, -2)"),
        written("({x}, -2)", count=8),
        written("({x}, -2, 0.1, 5.0)"),
        "| t (s) | x (m) | y (m) |\n|---|---|---|\n" + written("| {t} | {x} | -2 |", "\n"),
        f"Notable: car at (2.1,5.0)\nTrajectory:\n[{written('({x},-2)')}]",
        f"[{written('(-{x}, 0)', count=4)}] then [{written('({x}, -2)')}]",
        f"Plan: {written('({x}, -2)')}\nHistory: {written('(-{x}, 0)')}",
        f"So far it went {written('(-{x}, 0)')}. Since the road bends to the right from here on, "
        f"next {written('({x}, -2)')}",
    ],
)
def test_paths_are_read_as_models_write_them(answer):
    assert mark("l2", "Where next?", PATH, answer) == 2


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "Straight on.",
        f"A car at (1, 2), so [{written('({x}, 0)', count=5)}]",
        written("({x}, 0)", count=5),
        f"<think>{PATH}",
        PATH.replace("6", "1e300"),
    ],
)
def test_a_path_that_cannot_be_read_stands_still(answer):
    assert mark("l2", "Where next?", PATH, answer) == 3.5


def test_horizons_follow_the_spacing_that_is_stated_and_objects_places_are_no_path():
    assert mark("l2_at_3s", "Where next, at 1-second intervals?", "(1, 0) (2, 0) (3, 0)", "") == 3
    assert mark("l2_at_2s", "Where next?", "(1, 0) (2, 0) (3, 0)", "") is None
    assert (
        mark("l2", "What is near?", "A car at (1, 2), a red van at (3, 4) and a bus at (5, 6).", "") is None
    )


@pytest.mark.parametrize(
    ("answer", "iou"),
    [
        ("The van <box>[10, 20, 50, 50]</box>.", 0.75),
        ("<box frame=1>[10, 20, 50, 50]</box>", 0.75),
        ("<box frame=0>[10, 20, 50, 60]</box>", 0),
        ('[{"bbox_2d": [10, 20, 50, 50], "label": "van 2"}]', 0.75),
        ("<|box_start|>(10,20),(50,50)<|box_end|>", 0.75),
        ('{"x_min": 10, "x_max": 50, "y_min": 20, "y_max": 50}', 0.75),
        ("From (10, 20) to (50, 50).", 0.75),
        ("10, 20, 50, 50", 0.75),
        ('{"x": 10, "y": 20, "width": 40, "height": 30}', 0.75),
        ("[10, 20, 50, 50, 0.9]", 0.75),
        ("It is at [10, 20, 50, 50], so the box is [10, 20, 50, 50].", 0.75),
        ("[10, 20, 50, 60] and [0, 0, 5, 5]", 0.5),
        ("[50, 60, 10, 20]", 0),
        ("On the left.", 0),
    ],
)
def test_boxes_are_read_as_models_write_them(answer, iou):
    for reference in (
        "<box>[10, 20, 50, 60]</box>",
        "It is at [10, 20, 50, 60].",
        "<box>(10,20),(50,60)</box>",
    ):
        assert mark("box_iou", "Where is the van?", reference, answer) == iou


def test_box_equals_a_count_of_pixels_over_every_true_box(write_references, write_run):
    chance = np.random.default_rng(0)
    truths = [
        chance.integers(0, 9, (1 + n % 2, 4)) + np.array([[10, 10, 25, 25], [60, 60, 75, 75]])[: 1 + n % 2]
        for n in range(20)
    ]
    said = [boxes + chance.integers(-3, 4, boxes.shape) for boxes in truths]

    def pixels(box):
        return {(x, y) for x in range(box[0], box[2]) for y in range(box[1], box[3])}

    pairs = zip(map(pixels, np.vstack(truths)), map(pixels, np.vstack(said)), strict=True)
    ious = np.array([0, *(len(a & b) / len(a | b) for a, b in list(pairs)[1:])])
    references = write_references([[("Where?", (str(boxes.tolist()),))] for boxes in truths])
    result = score(write_run([["No idea"], *([str(boxes[::-1].tolist())] for boxes in said[1:])]), references)
    assert (result["box"], result["box_iou"]) == pytest.approx(
        (100 * np.mean(ious >= 0.5), 100 * ious.mean())
    )
    assert 0 < result["box"] < 95
    assert (list(result["metrics"]), result["unreadable_answers"]) == (["box", "box_iou"], {"box": 1})


@pytest.fixture
def plans(tmp_path, write_run):
    """Twelve scenes with a path, a box and a question in words, and a near and a far run's answers."""
    chance = np.random.default_rng(0)
    speeds, times = chance.uniform(0, 12, 12).round(1), np.arange(1, 7) / 2
    steady = np.stack([np.outer(speeds, times), np.zeros((12, 6))], axis=2)
    truth = (steady + chance.normal(0, 0.4, (12, 1, 2)) * times[:, None] ** 2).round(2)
    Image.new("RGB", (80, 60), "grey").save(tmp_path / "0.jpg")
    scenes = [
        Scene(
            f"s{n}",
            (Frame(str(tmp_path / "0.jpg")),),
            (
                Question("q0", "Where next?", (str(path.tolist()),), "plan"),
                Question("q1", "Where is the van?", ("<box>[10, 20, 50, 60]</box>",)),
                Question("q2", "Is it clear?", ("Yes",)),
            ),
            state={"speed_mps": speeds[n].item()},
        )
        for n, path in enumerate(truth)
    ]
    write_scenes(tmp_path / "val.jsonl", scenes)
    near, far = ((truth + chance.normal(0, noise, truth.shape)).round(2) for noise in (0.2, 3))
    runs = [
        write_run([[str(path.tolist()), "[10, 20, 50, 50]", "Yes"] for path in paths], name)
        for paths, name in ((near, "near.csv"), (far, "far.csv"))
    ]
    errors = [np.linalg.norm(paths - truth, axis=2) for paths in (near, steady)]
    return tmp_path / "val.jsonl", runs, errors


def test_l2_under_both_definitions_stands_beside_constant_velocity(plans, monkeypatch):
    references, (near, _), (errors, steady) = plans
    monkeypatch.setenv("PATH", "")
    result = score(near, references, judge="none", resamples=100)
    expected = {"l2": errors.mean(), "l2_final": errors[:, 5].mean(), "l2_constant_velocity": steady.mean()}
    expected |= {f"l2_at_{n}s": errors[:, 2 * n - 1].mean() for n in (1, 2, 3)}
    expected |= {f"l2_up_to_{n}s": errors[:, : 2 * n].mean() for n in (1, 2, 3)}
    expected |= {"l2_minus_constant_velocity": errors.mean() - steady.mean(), "choice": 100, "box": 100}
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    assert result["intervals"]["l2_minus_constant_velocity"]["high"] < 0
    assert "l2" not in result["by_kind"]["yes or no"] and "number" not in result


def test_lower_is_better_in_tables_and_the_report_draws_paths_and_boxes(cli, plans, tmp_path):
    references, runs, _ = plans
    printed = cli("compare", *runs, "--references", references, "--metrics", "l2", "--resamples", 100).stdout
    assert "A is lower, which is better" in printed and "higher" not in printed
    compared = compare(*runs, references, "l2,box", resamples=100)
    assert len(compared["flipped"]["lost"]) == 12

    page, markdown, *_ = report(
        runs, tmp_path / "out", references=references, metrics="l2,box", columns="l2,box"
    )
    rows = markdown.read_text().splitlines()[2:6]
    assert rows[0].startswith(f"| near | **{compared['l2']['a']:.2f}**") and "**" not in rows[1]
    assert rows[3].endswith("| +0.0 [+0.0, +0.0] |")
    html = page.read_text()
    assert (html.count("<polyline"), html.count("<image ")) == (12 * 4, 12)
    assert (
        'viewBox="0 0 80 60"' in html
        and '<rect class="run1" x="10.0" y="20.0" width="40.0" height="30.0"/>' in html
    )
