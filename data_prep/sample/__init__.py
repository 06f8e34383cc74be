"""A synthetic data set, drawn on demand."""

from .prepare import prepare_sample

__all__ = ["prepare_sample"]
