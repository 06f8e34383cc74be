"""Models that say whether an answer agrees with a reference."""
