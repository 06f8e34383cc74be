"""Have a teacher answer the questions that have no answer, and join in what people have said."""

from drive_leo.workflows.label.run import label

__all__ = ["label"]
