"""Finding events in footage."""

from drive_leo.workflows.search.run import search
from drive_leo.workflows.search.searched import open_search

__all__ = ["open_search", "search"]
