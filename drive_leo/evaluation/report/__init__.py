"""Results as a page and as tables."""

from drive_leo.evaluation.report.writing import report

__all__ = ["report"]
