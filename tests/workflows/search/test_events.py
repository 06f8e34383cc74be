"""The threshold and the joining of hits, on scores whose events are known."""

import numpy as np
import pytest

from drive_leo.workflows.search.events import clock, find_events, own_threshold, probability


def chances(log_odds):
    return 1 / (1 + np.exp(-np.asarray(log_odds, float)))


def stretches(scores, *, times=None, recordings=None, threshold=0.5, reach=1.0):
    recordings = recordings or {"a": range(len(scores))}
    finding = find_events("Q?", np.array(scores), times or range(len(scores)), recordings, threshold, reach)
    return finding, [(e.recording, e.start, e.end, e.peak, e.score) for e in finding.events]


@pytest.mark.parametrize("lean", [-9, 0, 4])
@pytest.mark.parametrize(("moments", "hits"), [(9, 1), (60, 6), (60, 20), (60, 36), (36_000, 5)])
def test_the_same_hits_are_found_however_the_model_leans(lean, moments, hits):
    log_odds = np.random.default_rng(0).uniform(-1, 1, moments) + lean
    log_odds[:hits] += 6
    scores = chances(log_odds)
    assert np.flatnonzero(scores >= own_threshold(scores)).tolist() == list(range(hits))


@pytest.mark.parametrize("lean", [-6, 0, 4])
def test_noise_seldom_stands_out(lean):
    trials = chances(np.random.default_rng(0).normal(lean, 1, (200, 60)))
    assert np.mean([scores.max() >= own_threshold(scores) for scores in trials]) < 0.15


@pytest.mark.parametrize(
    "log_odds",
    [
        [3.0],
        [0.0, 1.2],
        [2.0] * 50,
        [0.0] * 40 + [-0.6, 0.6, -0.3, 0.3] * 5,
        [-1.0, -1.2] * 29 + [-12.0],
        [-1.0, -1.2] * 24 + [-8.0] * 12,
    ],
    ids=["one", "two", "constant", "a standstill", "a blurred frame", "a dark stretch"],
)
def test_nothing_stands_out(log_odds):
    finding, events = stretches(chances(log_odds), threshold=None)
    assert not finding.found
    assert finding.verdict().startswith("Nothing stands out")
    assert events[0][4] == finding.scores.max()


def test_a_certain_yes_is_a_hit_even_if_it_is_everywhere():
    assert stretches([1.0] * 50, threshold=None)[1] == [("a", 0, 49, 0, 1.0)]


def test_most_of_the_footage_is_found_when_the_model_says_no_to_the_rest():
    finding, events = stretches(chances([5.0] * 48 + [-5.0] * 12), threshold=None)
    assert [event[:3] for event in events] == [("a", 0, 47)]
    assert "48 of 60 moments reached the threshold of 0.500, set from" in finding.verdict()


def test_neighbours_join_but_never_across_recordings_or_missing_moments():
    scores, times = [0.6, 0.9, 0.1, 0.5, 0.7, 0.8, 0.95], [0, 1, 2, 3, 4, 5, 9]
    within = {"times": times, "recordings": {"a": range(5), "b": range(5, 7)}}
    apart = [("b", 9, 9, 9, 0.95), ("a", 0, 1, 1, 0.9), ("b", 5, 5, 5, 0.8), ("a", 3, 4, 4, 0.7)]
    assert stretches(scores, **within)[1] == apart
    assert stretches(scores, reach=2, **within)[1] == [apart[0], ("a", 0, 4, 1, 0.9), apart[2]]


def test_rounded_times_are_still_neighbours():
    assert len(stretches([0.9] * 4, times=[0, 0.333, 0.667, 1], reach=1 / 3)[1]) == 1


def test_the_best_few_are_separate_summits():
    finding, events = stretches([0.3, 0.4, 0.39, 0.1, 0.2, 0, 0.21, 0, 0.22, 0, 0.23, 0, 0.24])
    assert [event[3] for event in events] == [1, 12, 10, 8, 6]
    assert not any(event.above_threshold for event in finding.events)
    assert "threshold of 0.500, as given" in finding.verdict()


def test_numbers_as_they_are_shown():
    assert list(map(clock, [0, 10, 83.5, 59.999, 3600])) == ["0:00", "0:10", "1:23.5", "1:00", "1:00:00"]
    assert list(map(probability, [0, 0.5, 0.99991, 2e-6, 1])) == [
        "0.000",
        "0.500",
        "0.999910",
        "0.0000020",
        "1.000",
    ]
