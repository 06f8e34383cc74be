"""The engine for Leo and ROSE: a frame cache, then a scene cache, then one decoding batch."""

import hashlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch

from drive_leo.checkpoints.devices import dtype_name
from drive_leo.checkpoints.loading import LoadedModel
from drive_leo.errors import DriveLeoError
from drive_leo.inference import scheduler
from drive_leo.inference.decoding import Batch, Prefix
from drive_leo.inference.fixed_steps import Capture, FixedBatch
from drive_leo.inference.interface import (
    Answer,
    Decoding,
    Encoded,
    Engine,
    Query,
    Shown,
    as_query,
    as_question,
)
from drive_leo.inference.sampling import Draw, seed_of
from drive_leo.inference.scheduler import Request, Scheduler
from drive_leo.inference.writing import SCENE_SETTINGS, Verdicts, Writer, described, for_scene, spelling
from drive_leo.model.attention import PrefillAttention
from drive_leo.model.cpu_linear import quick_linears
from drive_leo.model.feature_cache import RecentFeatures
from drive_leo.prompts.chat import ChatFormat
from drive_leo.prompts.processor import Processor
from drive_leo.prompts.trees import Root, Tree, row_of
from drive_leo.prompts.turns import Anchor
from drive_leo.recent import Recent
from drive_leo.views import SceneView

CPU_CACHE_MEGABYTES = 512
GPU_CACHE_SHARE = 0.1
"""Half of the cache is for scenes, a quarter for frames, and a quarter for conversations."""

_PROMPT_KEYS = {*SCENE_SETTINGS, "tiling", "grid", "overlap", "frame_labels", "context"}


@dataclass(frozen=True, eq=False)
class EncodedScene:
    """A prefilled scene, and how its questions are put."""

    prefix: Prefix
    processor: Processor
    anchor: Anchor

    @property
    def tokens(self) -> int:
        return self.prefix.tokens

    @property
    def nbytes(self) -> int:
        return self.prefix.nbytes


def _own(scene: Encoded) -> EncodedScene:
    if not isinstance(scene, EncodedScene):
        raise DriveLeoError("Pass what this engine's encode() returned.")
    return scene


def _digest(root: Root) -> str:
    shapes = [tile.shape for tile in root.tiles]
    digest = hashlib.sha256(repr((root.ids, root.tile_frames, shapes)).encode())
    for part in (root.positions, *root.tiles):
        digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()


def _verdicts(chat: ChatFormat) -> Verdicts:
    def after_a_thought(word: str) -> list[int]:
        spellings = (chat.reasoned_answer((), (each,)) for each in (word, word.capitalize(), word.upper()))
        return sorted({ids[-2] for ids in spellings if len(ids) == len(chat.reasoned_answer((), ())) + 1})

    plain = chat.first_tokens("yes"), chat.first_tokens("no")
    return Verdicts(plain, (after_a_thought("yes"), after_a_thought("no")))


def _cache_bytes(device: torch.device, megabytes: float | None) -> float:
    if megabytes is None and device.type == "cuda":
        return GPU_CACHE_SHARE * torch.cuda.get_device_properties(device).total_memory
    return (CPU_CACHE_MEGABYTES if megabytes is None else megabytes) * 2**20


class SceneEngine(Engine):
    """It finds frames and scenes by their content, so make another once the weights have changed.

    It alters no layer, so the model may be one that is being trained. `fixed_steps` is the default on a GPU,
    and `capture`, such as `cuda_graph`, records those steps. `free_rows` is the scheduler's.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        name: str,
        *,
        cache_megabytes: float | None = None,
        fixed_steps: bool | None = None,
        capture: Capture | None = None,
        free_rows: int = 1,
    ) -> None:
        self.model = model = loaded.model
        self.processor = loaded.processor
        self.settings = self.spec = loaded.processor.spec
        self._identity = {"model": name, "weights": loaded.weights, "untrained": list(loaded.untrained)}
        cache = _cache_bytes(model.device, cache_megabytes)
        self._frames = RecentFeatures(cache / 4, 256, model.feature_cache)
        self._scenes: Recent[str, Prefix] = Recent(cache / 2, 16 if cache_megabytes is None else 64)
        fixed = model.device.type == "cuda" if fixed_steps is None else fixed_steps
        # ROSE's rotations differ from scene to scene, so its steps have no fixed shape.
        batch = partial(FixedBatch, capture=capture) if fixed and self.spec.architecture != "rose" else Batch
        self._verdicts, end = _verdicts(self.processor.chat), self.processor.chat.end_token
        self.scheduler = Scheduler(
            partial(batch, model), end, self._verdicts.ids, cache / 4, fixed, free_rows
        )
        usual = self.spec.max_tiles * self.processor.layout.tokens_per_tile
        self.concurrency = max(2, min(scheduler.MOST_SCENES, scheduler.SCENE_TOKENS // max(usual, 1)))

    def describe(self) -> dict[str, Any]:
        in_bf16 = any(weight.dtype == torch.bfloat16 for weight in self.model.parameters())
        return self._identity | {
            "dtype": dtype_name(torch.bfloat16 if in_bf16 else torch.float32),
            "design": self.spec.model_dump(mode="json", include={"architecture", "merge", "fusion"}),
            **described(self.spec, _PROMPT_KEYS, self.processor.chat.reasons),
        }

    def _processor(self, settings: Mapping[str, Any] | None) -> Processor:
        return self.processor.with_spec(for_scene(self.spec, settings)) if settings else self.processor

    def view(self, scene: Shown, *, settings: Mapping[str, Any] | None = None) -> SceneView:
        return self._processor(settings).view(scene)

    def count_tokens(self, query: str | Query) -> int:
        query = as_query(query)
        return len(self.processor.prompt(Anchor(), query.question, query.history))

    def encode(
        self, scene: Shown, *, last_only: bool = False, settings: Mapping[str, Any] | None = None
    ) -> EncodedScene:
        """Reading and tiling stay on the caller's thread, and so overlap the model's work for others."""
        processor = self._processor(settings)
        plan = processor.plan(scene, last_only=last_only)
        processor.check_fit(len(plan.ids))
        root = processor.root(plan)
        return EncodedScene(
            self.scheduler.run(partial(self._prefill, root, _digest(root))), processor, plan.anchor
        )

    def _prefill(self, root: Root, digest: str) -> Prefix:
        if prefix := self._scenes.get(digest):
            return prefix
        row, attention, tokens = row_of([Tree(root)]).to(self.model.device), PrefillAttention(), len(root.ids)
        embeddings, conditioning = self.model.embed(row, self._frames)
        with quick_linears(embeddings.device):
            self.model.read(embeddings, row.positions, attention, conditioning, [tokens])
        prefix = Prefix(attention.layers, attention.states, conditioning, tokens, root.next_position, digest)
        self._scenes.put(digest, prefix)
        return prefix

    def _request(
        self, scene: Encoded, query: str | Query, decoding: Decoding | None, said: Sequence[int] = ()
    ) -> Request:
        """`said` is put in the model's mouth."""
        scene, query, settings = _own(scene), as_question(query), self.settings_for(decoding)
        processor, chat = scene.processor, scene.processor.chat
        prompt = [*processor.prompt(scene.anchor, query.question, query.history), *said]
        processor.check_fit(scene.tokens, len(prompt), limit := settings.max_new_tokens, query.question)
        spare = min(settings.reasoning_tokens, self.spec.context - scene.tokens - len(prompt) - limit)
        writer = Writer(
            chat.text,
            partial(spelling, chat.tokenizer),
            scene.tokens + len(prompt),
            *((limit + spare, 0) if chat.reasons else (limit, spare)),
            decoding=decoding or Decoding(),
            verdicts=self._verdicts,
            opened=chat.thinks,
            in_pixels=partial(processor.in_pixels, scene.anchor),
        )
        seed = seed_of(settings.seed, scene.prefix.digest, prompt, int(query.draw))
        draw = Draw(settings.temperature, settings.top_p, seed, 0)
        return Request(scene.prefix, prompt, writer, draw, bool(query.history))

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[list[Request]]:
        try:
            self.scheduler.submit(requests)
            yield requests
        finally:
            for request in requests:
                request.leave()

    def answer_all(
        self, asked: Sequence[tuple[Encoded, Sequence[str | Query]]], decoding: Decoding | None = None
    ) -> list[list[Answer]]:
        wanted = [self._request(scene, query, decoding) for scene, queries in asked for query in queries]
        with self._submitted(wanted) as requests:
            answers = (answer for request in requests for answer in request.answers(only_last=True))
            return [list(islice(answers, len(queries))) for _, queries in asked]

    def answer(
        self, scene: Encoded, queries: Sequence[str | Query], decoding: Decoding | None = None
    ) -> list[Answer]:
        return self.answer_all([(scene, queries)], decoding)[0]

    def generate(
        self, scene: Encoded, query: str | Query, decoding: Decoding | None = None
    ) -> Generator[Answer, None, None]:
        with self._submitted([self._request(scene, query, decoding)]) as (request,):
            yield from request.answers(only_last=False)

    def yes_probabilities(self, scene: Encoded, queries: Sequence[str | Query]) -> list[float]:
        """A model that thinks first is given an empty thought."""
        chat, first = _own(scene).processor.chat, Decoding(max_new_tokens=1, temperature=0)
        said = chat.reasoned_answer((), ())[:-1] if chat.thinks else ()
        with self._submitted([self._request(scene, query, first, said) for query in queries]) as requests:
            chances = [self._verdicts.chance(next(request.tokens()), chat.thinks) for request in requests]
        if None in chances:
            raise DriveLeoError("This model has no single tokens for yes and no; choose another.")
        return [chance for chance in chances if chance is not None]

    def log_prob(self, scene: Encoded, queries: Sequence[str | Query], answers: Sequence[str]) -> list[float]:
        targets = [_own(scene).processor.answer_ids(_own(scene).anchor, answer) for answer in answers]
        wanted = [
            replace(self._request(scene, query, Decoding(len(ids))), given=ids)
            for query, ids in zip(queries, targets, strict=True)
        ]
        with self._submitted(wanted) as requests:
            return [next(request.tokens()).log_prob for request in requests]
