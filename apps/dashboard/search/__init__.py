"""The Search tab: the best events for what is typed, a model's verdicts on them, and people's marks."""
