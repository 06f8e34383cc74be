"""Choosing a whole batch's next tokens on its device, with no wait for the host."""

import hashlib
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from drive_leo.inference.kv_cache import on_device
from drive_leo.inference.writing import Token

_COLDEST = 1e-30


class Draw(NamedTuple):
    """One token's. It follows from `seed` and its `place` in the answer, whatever else is in the batch."""

    temperature: float
    top_p: float
    seed: int
    place: int


def seed_of(*asked: object) -> int:
    """A question's own stream, from the call's seed and all that tells the question from another."""
    return int.from_bytes(hashlib.sha256(repr(asked).encode()).digest()[:8])


def _nucleus(weights: Tensor, top_p: Tensor) -> Tensor:
    """Zero all but the likeliest tokens that together reach `top_p`, and any that tie with the last."""
    total = weights.sum(-1, keepdim=True)
    if weights.is_cpu:
        # Sorting is slow here and looking is free. Tokens below this sum to less than what is left out.
        likely = weights * (weights.shape[1] / total) >= (1 - top_p).masked_fill(top_p >= 1, torch.inf)
        ranked = weights.topk(max(1, int(likely.sum(-1).max()))).values
    else:
        ranked = weights.sort(descending=True).values
    least = ranked.masked_fill(ranked.cumsum(-1) - ranked >= top_p * total, torch.inf).amin(-1, keepdim=True)
    return weights.masked_fill((weights < least) & (top_p < 1), 0)


def choose(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """[rows, vocabulary] → [rows].

    A draw is a race: each weight is divided by exponential noise, and the largest wins. Unlike a point on the
    running sum, that is all but never changed by rounding. Blocks of tokens race first and then the winner's
    tokens, so a row needs hundreds of random numbers, where the vocabulary would need a hundred thousand.
    """
    best, likeliest = logits.max(-1)
    if not any(draw.temperature for draw in draws):
        return likeliest
    side = math.isqrt(logits.shape[1] - 1) + 1
    given = np.empty((len(draws), 2 + 2 * side), np.float32)
    for row, draw in zip(given, draws, strict=True):
        row[:2] = min(draw.temperature, 1 / _COLDEST), draw.top_p
        row[2:] = np.random.default_rng([draw.seed, draw.place]).standard_exponential(2 * side)
    temperature, top_p, outer, inner = on_device(given, logits.device).split([1, 1, side, side], 1)
    weights = ((logits - best[:, None]) / temperature.clamp(min=_COLDEST)).exp()
    if any(draw.top_p < 1 for draw in draws):
        weights = _nucleus(weights, top_p)
    blocks = F.pad(weights, (0, side**2 - weights.shape[1])).view(-1, side, side)
    block = (blocks.sum(-1) / outer).argmax(-1)
    within = (blocks.take_along_dim(block[:, None, None], 1)[:, 0] / inner).argmax(-1)
    return torch.where(temperature[:, 0] > 0, block * side + within, likeliest)


def summary(logits: Tensor, tokens: Tensor, watched: Tensor, top: int) -> Tensor:
    """All that the host needs of a step, a row each. Ids fit in fp32."""
    log_probs = logits.log_softmax(-1)
    parts = [
        tokens[:, None].float(),
        log_probs.gather(1, tokens[:, None]),
        log_probs.index_select(1, watched),
    ]
    if top:
        likeliest = log_probs.topk(min(top, logits.shape[1]))
        parts.append(torch.stack([likeliest.indices.float(), likeliest.values], -1).flatten(1))
    return torch.cat(parts, 1)


def token_of(row: Sequence[float], watched: Sequence[int], top: int, ends: Container[int]) -> Token:
    """From a row of `summary`, with no more than `top` of its likeliest tokens."""
    chosen, ranked = int(row[0]), row[2 + len(watched) :][: 2 * top]
    likeliest = list(zip(map(int, ranked[::2]), ranked[1::2], strict=True))
    return Token(chosen, row[1], chosen in ends, dict(zip(watched, row[2:], strict=False)), likeliest)
