"""Caption metrics against pycocoevalcap and NLTK, and the limits that Java runs under."""

import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pycocoevalcap.tokenizer.ptbtokenizer as ptb
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.metrics import java
from drive_leo.evaluation.metrics.captions import Captions
from drive_leo.evaluation.scoring import IncompleteScores, score

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="Java is not installed")

AWKWARD = [
    ("The car ahead is braking, so I slow down.", ("I am slowing because the car ahead brakes.", "Slowing.")),
    ("first\rsecond\vthird\ffourth", ("first second and third", "a fourth one")),
    ("a line\u2028break and\u2029another\x85one", ("a line break and another one",)),
    ("", ("There are two cyclists.", "2")),
    ("...", ("Nothing\u00a0at all", "?")),
    ("left ||| right", ("the left lane\nis free", "right")),
    (
        "The café's sign says “STOP” (in red) 🚗",
        ("A stop sign outside the café.", "A stop sign outside the café."),
    ),
    ("<c1,CAM_FRONT,1321.7,495.0> is an automobile", ("<c1,CAM_FRONT,1321.7,495.0> is a parked car.",)),
    ("Yes, there is one pedestrian on the crossing.", ("Yes, there is one pedestrian on the crossing.", "1")),
    ("None", ("None", "NA")),
    ("No.", ("No.", "0")),
    ("2", ("No.", "Two")),
    ("No.", ("There is none.", "No.")),
    ("We can't go; it's 3.5 m away - wait!", ("We cannot go yet, it is 3.5 m away.",)),
]


def coco_tokens(groups):
    """pycocoevalcap's tokenizer, given text whose white space is folded, which it needs to keep its rows."""
    captions = {i: [{"caption": " ".join(text.split())} for text in group] for i, group in enumerate(groups)}
    return ptb.PTBTokenizer().tokenize(captions)


@needs_java
def test_scores_and_resampled_scores_equal_pycocoevalcaps_on_awkward_text():
    answers, references = zip(*AWKWARD, strict=True)
    said, wanted = coco_tokens([[answer] for answer in answers]), coco_tokens(references)
    captions, their_meteor = Captions(references, [answers]), Meteor()
    (bleu,), (meteor,) = captions.bleu(), captions.meteor()

    everything = list(range(len(AWKWARD)))
    for rows in (everything, [0, 0, 3, 6, 8, 8, 8], [8], [3]):
        weights = np.bincount(rows, minlength=len(AWKWARD))[None].astype(float)
        drawn = [dict(enumerate(texts[row] for row in rows)) for texts in (wanted, said)]
        assert bleu(weights)[0] == pytest.approx(100 * Bleu(4).compute_score(*drawn, verbose=0)[0][3])
        assert meteor(weights)[0] == pytest.approx(100 * their_meteor.compute_score(*drawn)[0])
    assert captions.cider()[0].value == pytest.approx(100 * Cider().compute_score(wanted, said)[0])
    assert captions.rouge_l()[0].value == pytest.approx(100 * Rouge().compute_score(wanted, said)[0])


def test_nltk_meteor_has_its_formulas_value():
    try:
        (measure,) = Captions([["the car stops"], ["yes"]], [["The auto stopped", ""]]).meteor_nltk()
    except DriveLeoError as error:
        pytest.skip(str(error))
    # Three words match, exactly, by synonym and by stem, in one chunk; the empty answer scores 0.
    assert measure.value == pytest.approx(100 * (1 - 0.5 * (1 / 3) ** 3) / 2)


@needs_java
def test_the_tokenizer_writes_nothing_where_it_is_installed(monkeypatch, tmp_path):
    jar = shutil.copy(Path(ptb.__file__).with_name(ptb.STANFORD_CORENLP_3_4_1_JAR), tmp_path)
    monkeypatch.setattr(java, "_jar", lambda *_: jar)
    monkeypatch.chdir(tmp_path)
    # Permissions don't bind root, but even a file that is removed again changes its folder's time.
    os.utime(tmp_path, (0, 0))
    assert java.tokenize(["A car, parked.", "", "Two"]) == ["a car parked", "", "two"]
    assert tmp_path.stat().st_mtime == 0


@needs_java
def test_java_is_stopped_at_its_time_limit_and_leaves_no_process(monkeypatch):
    before = psutil.Process().children(recursive=True)
    monkeypatch.setenv(java.TIME_LIMIT_VARIABLE, "0.3")
    with pytest.raises(DriveLeoError, match=r"METEOR was stopped after 0\.3 s"):
        java.meteor_statistics([("a car", ["a van"])])
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_without_java_the_rest_is_scored_and_the_way_to_install_it_is_given(
    monkeypatch, write_references, write_run
):
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(IncompleteScores, match=r"bleu, cider\. Java is not installed.* install") as failure:
        score(write_run([["Yes"]]), write_references([[("Is it?", ("yes",))]]), "bleu,cider,match")
    assert failure.value.result["match"] == 100
    assert "bleu" not in failure.value.result
