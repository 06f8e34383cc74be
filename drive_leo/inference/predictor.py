"""The Predictor for Leo and ROSE."""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from drive_leo.checkpoints.loading import LoadedModel
from drive_leo.errors import DriveLeoError
from drive_leo.inference.decoding import Branches, EncodedScene, decode
from drive_leo.inference.interface import Answer, Encoded, Query
from drive_leo.model.attention import RootAttention
from drive_leo.model.cpu_linear import quick_linears
from drive_leo.prompts.trees import Tree, pack, to_device
from drive_leo.scenes import Frame
from drive_leo.views import SceneView

BRANCH_TOKENS = 4096
"""Questions are decoded together until their prompts and answers could take this many tokens."""

_PROMPT_KEYS = {
    "frames",
    "max_tiles",
    "system_prompt",
    "tiling",
    "grid",
    "overlap",
    "frame_labels",
    "context",
}
_DECODING_KEYS = {"max_new_tokens", "temperature", "top_p", "seed"}


def _as_query(query: str | Query) -> Query:
    return Query(query) if isinstance(query, str) else query


def _own(scene: Encoded) -> EncodedScene:
    if not isinstance(scene, EncodedScene):
        raise TypeError("Pass what this predictor's encode() returned.")
    return scene


def _groups(lengths: Sequence[int]) -> Iterator[slice]:
    start = total = 0
    for index, length in enumerate(lengths):
        if total and total + length > BRANCH_TOKENS:
            yield slice(start, index)
            start, total = index, 0
        total += length
    if total:
        yield slice(start, len(lengths))


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise DriveLeoError("The device ran out of memory; lower frames or max_tiles.") from None


class ScenePredictor:
    """Holds no state between calls, so threads may share it."""

    def __init__(self, loaded: LoadedModel, name: str) -> None:
        self.model = loaded.model
        self.processor = loaded.processor
        self.spec = loaded.processor.spec
        self._chat = loaded.processor.chat
        self._identity = {"model": name, "weights": loaded.weights, "untrained": list(loaded.untrained)}
        self._yes, self._no = self._chat.first_tokens("yes"), self._chat.first_tokens("no")

    def describe(self) -> dict[str, Any]:
        return self._identity | {
            "design": self.spec.model_dump(mode="json", include={"architecture", "merge", "fusion"}),
            "prompt": self.spec.model_dump(mode="json", include=_PROMPT_KEYS),
            "decoding": self.spec.model_dump(mode="json", include=_DECODING_KEYS),
        }

    def view(self, frames: Sequence[Frame]) -> SceneView:
        return self.processor.view(frames)

    def count_tokens(self, query: str | Query) -> int:
        query = _as_query(query)
        return len(self.processor.prompt("", query.question, query.history))

    @torch.no_grad()
    @_within_memory()
    def encode(self, frames: Sequence[Frame], *, last_only: bool = False) -> EncodedScene:
        plan = self.processor.plan(frames, last_only=last_only)
        self.processor.check_fit(len(plan.ids))
        root = self.processor.root(plan)
        row = to_device(pack([Tree(root)]), self.model.device)
        embeddings, conditioning = self.model.see(
            row["input_ids"], row["tiles"], row["tile_frames"], row["tile_counts"]
        )
        attention = RootAttention()
        with quick_linears(embeddings.device):
            self.model.read(embeddings, row["position_ids"], attention, conditioning, [len(plan.ids)])
        key = zlib.crc32(root.tiles.tobytes())
        return EncodedScene(tuple(attention.layers), conditioning, len(plan.ids), plan.lead, key)

    def _prompt(self, scene: EncodedScene, query: str | Query, answer_tokens: int) -> list[int]:
        query = _as_query(query)
        if not query.question.strip():
            raise DriveLeoError("The question is empty; type one.")
        prompt = self.processor.prompt(scene.lead, query.question, query.history)
        self.processor.check_fit(scene.tokens, len(prompt), answer_tokens, query.question)
        return prompt

    @_within_memory()
    def answer(self, scene: Encoded, queries: Sequence[str | Query]) -> list[Answer]:
        scene, end = _own(scene), self._chat.end_token
        prompts = [self._prompt(scene, query, self.spec.max_new_tokens) for query in queries]
        tokens: list[list[int]] = [[] for _ in prompts]
        yes: list[float | None] = [None] * len(prompts)
        for group in _groups([len(prompt) + self.spec.max_new_tokens for prompt in prompts]):
            for index, token, logits in decode(self.model, scene, prompts[group], self.spec, end):
                if not tokens[group.start + index]:
                    yes[group.start + index] = self._yes_probability(logits)
                tokens[group.start + index].append(token)
        texts = map(self._chat.decode, tokens)
        return [
            Answer(text, chance if re.match(r"(yes|no)\b", text, re.IGNORECASE) else None, ids[-1] != end)
            for text, chance, ids in zip(texts, yes, tokens, strict=True)
        ]

    def _yes_probability(self, logits: Tensor) -> float | None:
        if not (self._yes and self._no):
            return None
        return float((logits[self._yes].logsumexp(0) - logits[self._no].logsumexp(0)).sigmoid())

    def stream(self, scene: Encoded, query: str | Query) -> Iterator[str]:
        scene = _own(scene)
        prompt = self._prompt(scene, query, self.spec.max_new_tokens)
        tokens = []
        with _within_memory():
            for _, token, _ in decode(self.model, scene, [prompt], self.spec, self._chat.end_token):
                tokens.append(token)
                yield self._chat.decode(tokens)

    @torch.no_grad()
    @_within_memory()
    def log_prob(self, scene: Encoded, queries: Sequence[str | Query], answers: Sequence[str]) -> list[float]:
        scene = _own(scene)
        targets = [self._chat.answer(answer) for answer in answers]
        paths = [self._prompt(scene, q, len(ids)) + ids[:-1] for q, ids in zip(queries, targets, strict=True)]
        results = []
        for group in _groups([len(path) for path in paths]):
            branches = Branches(self.model, scene, len(paths[group]), sum(map(len, paths[group])))
            for hidden, ids in zip(branches.grow(dict(enumerate(paths[group]))), targets[group], strict=True):
                log_probs = self.model.logits(hidden[-len(ids) :]).log_softmax(-1)
                results.append(float(log_probs[range(len(ids)), ids].sum()))
        return results
