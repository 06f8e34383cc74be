"""Scores, intervals, comparisons and reports. Nothing here imports the model."""
