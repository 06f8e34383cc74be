"""The joining of hits, on scores whose events are known, and the wordings of a query."""

import numpy as np
import pytest

from drive_leo.progress import clock
from drive_leo.workflows.search.events import find_events, probability
from drive_leo.workflows.search.library import Library
from drive_leo.workflows.search.phrases import as_phrase, as_question, doubt_about
from drive_leo.workflows.search.recordings import Clip, Recording


def stretches(scores, recordings=None, every=1.0, **options):
    recordings = recordings or {"a": range(len(scores))}
    library = Library(
        (
            Recording(name, name, (), tuple(times), every, times[-1], name)
            for name, times in recordings.items()
        ),
        Clip(),
    )
    events, count = find_events("Q?", np.array(scores), library, 0.5, **options)
    assert sum(event.above_threshold for event in events) == min(count, len(events))
    return [(e.recording, e.start, e.end, e.peak, e.score) for e in events]


def test_hits_join_across_one_miss_but_never_across_recordings():
    scores, times = [0.6, 0.9, 0.1, 0.5, 0.7, 0.8, 0.95], {"a": [0, 1, 2, 3, 4], "b": [5, 9]}
    apart = [("b", 9, 9, 9, 0.95), ("a", 0, 1, 1, 0.9), ("b", 5, 5, 5, 0.8), ("a", 3, 4, 4, 0.7)]
    assert stretches(scores, times, gap=0) == apart
    assert stretches(scores, times) == [apart[0], ("a", 0, 4, 1, 0.9), apart[2]]
    assert stretches(scores, times, gap=3, limit=1) == [("b", 5, 9, 9, 0.95)]
    assert len(stretches([0.9, 0.1, 0.1, 0.9])) == 2


def test_rounded_times_are_still_neighbours():
    assert len(stretches([0.9] * 4, {"a": [0, 0.333, 0.667, 1]}, every=1 / 3, gap=0)) == 1


def test_the_nearest_few_are_apart_from_events_and_from_each_other():
    scores = [0.3, 0.6, 0.39, 0.1, 0.2, np.nan, 0.21, 0, 0.22, 0, 0.23, 0, 0.24]
    assert [event[3] for event in stretches(scores, at_least=5)] == [1, 12, 8, 4]
    assert stretches([np.nan] * 3, at_least=5) == []


@pytest.mark.parametrize(
    ("query", "phrase", "question"),
    [
        ("Is there a tram?", "a tram", None),
        ("Are there any parked cars in the picture?", "parked cars", None),
        ("Can you see a bus?", "a bus", None),
        ("Is the road flooded?", "the road flooded", None),
        ("A cyclist at a junction", "a cyclist at a junction", "Is there a cyclist at a junction?"),
        ("people crossing", "people crossing", "Are there people crossing?"),
        ("a bus", "a bus", "Is there a bus?"),
    ],
)
def test_a_query_is_a_phrase_to_the_index_and_a_question_to_a_model(query, phrase, question):
    assert (as_phrase(query), as_question(query)) == (phrase, question or query)
    assert doubt_about(query, by_index=True) is None


def test_what_the_index_cannot_answer_is_pointed_out():
    assert "name the thing" in doubt_about("What is ahead?", by_index=False)
    assert "overlooks" in doubt_about("a cyclist without a helmet", by_index=True)
    assert doubt_about("Is there no car?", by_index=False) is None


def test_numbers_as_they_are_shown():
    assert list(map(clock, [0, 10, 83.5, 59.9999, 3600])) == ["0:00", "0:10", "1:23.5", "1:00", "1:00:00"]
    shown = ["0.000", "0.500", "0.999910", "0.0000020", "1.000"]
    assert list(map(probability, [0, 0.5, 0.99991, 2e-6, 1])) == shown
