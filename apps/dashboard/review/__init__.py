"""The Review tab: answers, verdicts and saving."""
