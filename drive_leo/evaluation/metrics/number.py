"""`number`: whether an answer's number is near the reference's, in whichever units."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from drive_leo.evaluation.answers.quantities import Quantity, answered_value, reference_quantity
from drive_leo.evaluation.answers.references import Reference
from drive_leo.evaluation.metrics.geometry import is_geometric
from drive_leo.evaluation.metrics.metric import Marker, Metric
from drive_leo.predictions import Prediction

TOLERANCE = 0.1
_ROUNDING = 1e-9
_UNSUITED = "No reference is a number."


class Reading(NamedTuple):
    """`said` is in the unit of `wanted`, and None if the answer has no number of its kind."""

    wanted: Quantity
    said: float | None

    @property
    def error(self) -> float:
        return abs((self.said or 0) - self.wanted.value)

    def within(self, tolerance: float) -> bool:
        return self.said is not None and self.error <= (tolerance + _ROUNDING) * abs(self.wanted.value)


@lru_cache(maxsize=1 << 17)
def readings(question: str, references: tuple[str, ...], answer: str) -> tuple[Reading, ...]:
    """One for each reference that is a number."""
    if is_geometric(question, references):
        return ()
    wanted = filter(None, (reference_quantity(question, text) for text in references))
    return tuple(Reading(each, answered_value(question, each, answer)) for each in wanted)


def _of(item: Reference, row: Prediction) -> Sequence[Reading]:
    return readings(item.question, item.answers, row.answer)


def _near(tolerance: float, item: Reference, row: Prediction) -> bool | None:
    return any(each.within(tolerance) for each in found) if (found := _of(item, row)) else None


def _error(item: Reference, row: Prediction) -> float | None:
    return min((each.error for each in _of(item, row)), default=None)


def notes_on_units(marker: Marker) -> list[str]:
    """The error is in each reference's own unit, and its mean says little where they differ."""
    found = (each.wanted.unit for item in marker.items for each in readings(item.question, item.answers, ""))
    units = sorted({unit.name if unit else "none" for unit in found})
    mixed = f"The absolute error mixes the references' units ({', '.join(units)}); read it by kind."
    return [mixed] * (len(units) > 1)


def number_within(tolerance: float) -> Metric:
    return Metric(
        "number",
        f"Number (within {100 * tolerance:g}%)",
        partial(_near, tolerance),
        readable=lambda item, row: any(each.said is not None for each in _of(item, row)),
        beside=("number_error",),
        unsuited=_UNSUITED,
    )


METRICS = (
    number_within(TOLERANCE),
    Metric(
        "number_error",
        "Mean absolute error",
        _error,
        scale=1,
        lower_is_better=True,
        by_default=False,
        unsuited=_UNSUITED,
    ),
)
