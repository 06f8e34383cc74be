"""Training and scoring several settings."""

from drive_leo.workflows.sweep.run import sweep

__all__ = ["sweep"]
