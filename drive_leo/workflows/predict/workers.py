"""Moved to `drive_leo.workflows.engines`."""

from drive_leo.workflows.engines import AnyModel
from drive_leo.workflows.engines import as_engine as as_predictor

__all__ = ["AnyModel", "as_predictor"]
