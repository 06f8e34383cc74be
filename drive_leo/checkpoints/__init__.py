"""The one place that assembles, saves and loads a model with its processor."""
