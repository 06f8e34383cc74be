"""Guessing an answer's next tokens from its own question, history and text so far.

A step that waits on the weights checks a few tokens for the price of one. A guess is kept only if the model
chooses it too, so no answer changes.
"""

from collections.abc import Sequence

import numpy as np

_LONGEST_MATCH = 4


def draft(ids: Sequence[int], most: int) -> list[int]:
    """What followed the last tokens when they came before. The longer the match, the more is guessed."""
    known = np.asarray(ids)
    ends, matched = np.arange(len(known) - 1), 0
    while matched < min(_LONGEST_MATCH, len(known)):
        further = ends[(ends >= matched) & (known[ends - matched] == known[-1 - matched])]
        if not len(further):
            break
        ends, matched = further, matched + 1
    start = ends[-1] + 1 if matched else len(known)
    return list(ids[start : start + min(most, max(0, 2 * matched - 1))])
