"""Finding events in footage."""

from drive_leo.workflows.search.run import search

__all__ = ["search"]
