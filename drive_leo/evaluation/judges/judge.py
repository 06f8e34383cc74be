"""Goes once the dashboard imports from `interface` and `loading`."""

from drive_leo.evaluation.judges.interface import Judge
from drive_leo.evaluation.judges.loading import NO_JUDGE, is_no_judge, load_judge

open_judge, LINGO_JUDGE = load_judge, ""
__all__ = ["NO_JUDGE", "Judge", "is_no_judge", "load_judge", "open_judge"]
