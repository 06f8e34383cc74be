"""A look at a scene file before training."""

from .findings import inspect_scenes

__all__ = ["inspect_scenes"]
