"""The intervals' coverage on simulated scenes whose true score is known."""

import numpy as np

from drive_leo.evaluation.bootstrap import Bootstrap, difference, mean_of

SCENES, QUESTIONS, TRIALS = 100, 5, 400
SCENE_IDS = [f"s{row // QUESTIONS}" for row in range(SCENES * QUESTIONS)]


def simulated(random):
    """Answers that are right 60% of the time, and that err together within a scene."""
    return random.random(SCENES * QUESTIONS) < random.beta(0.6, 0.4, SCENES).repeat(QUESTIONS)


def coverage(truth, metric, groups=SCENE_IDS, trials=TRIALS):
    random = np.random.default_rng(0)
    intervals = [Bootstrap(seed=trial).intervals(groups, [metric(random)])[0] for trial in range(trials)]
    return np.mean([low <= truth <= high for low, high in intervals])


def test_intervals_over_scenes_cover_the_truth_where_those_over_questions_do_not():
    def metric(random):
        return mean_of(simulated(random))

    assert 0.92 <= coverage(60, metric) <= 0.98
    assert coverage(60, metric, [str(row) for row in range(len(SCENE_IDS))], trials=60) < 0.85


def test_paired_intervals_cover_a_known_gain():
    def metric(random):
        a = simulated(random)
        # B mends a fifth of A's 40 points of errors.
        return difference(mean_of(a), mean_of(a | (random.random(len(a)) < 0.2)))

    assert 0.92 <= coverage(8, metric) <= 0.98


def test_the_seed_decides_the_interval_and_one_scene_gives_none():
    measure = mean_of(np.random.default_rng(0).random(len(SCENE_IDS)))
    first, again, other = (Bootstrap(200, seed).intervals(SCENE_IDS, [measure]) for seed in (1, 1, 2))
    assert first == again != other
    assert Bootstrap().intervals(["s"] * len(SCENE_IDS), [measure]) == [None]
