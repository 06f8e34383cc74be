"""Answering every question of a scene file."""

from drive_leo.workflows.predict.run import predict

__all__ = ["predict"]
