"""The engine for Leo and ROSE: a frame cache, then a scene cache, then one decoding batch."""

import hashlib
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from drive_leo.checkpoints.devices import dtype_name
from drive_leo.checkpoints.loading import LoadedModel
from drive_leo.errors import DriveLeoError
from drive_leo.inference import scheduler
from drive_leo.inference.decoding import Batch, EncodedScene
from drive_leo.inference.fixed_steps import Capture, FixedBatch
from drive_leo.inference.interface import Answer, Decoding, Encoded, Engine, Query, as_query, as_question
from drive_leo.inference.scheduler import Request, Scheduler
from drive_leo.inference.writing import DECODING_SETTINGS, SCENE_SETTINGS, answers_so_far, for_call, for_scene
from drive_leo.model.attention import PrefillAttention
from drive_leo.model.cpu_linear import quick_linears
from drive_leo.model.feature_cache import RecentFeatures
from drive_leo.prompts.frames import AnyFrame
from drive_leo.prompts.processor import Processor
from drive_leo.prompts.trees import Root, Tree, row_of
from drive_leo.recent import Recent
from drive_leo.spec import Settings
from drive_leo.views import SceneView

CPU_CACHE_MEGABYTES = 512
GPU_CACHE_SHARE = 0.1
"""Half of the cache is for scenes, a quarter for frames, and a quarter for conversations."""

_PROMPT_KEYS = {*SCENE_SETTINGS, "tiling", "grid", "overlap", "frame_labels", "context"}


def _content(root: Root, lead: str) -> tuple[str, int]:
    """What tells a root from any other, and what seeds its sampling."""
    shapes = [tile.shape for tile in root.tiles]
    digest, key = hashlib.sha256(repr((root.ids, lead, root.tile_frames, shapes)).encode()), 0
    for tile in root.tiles:
        pixels = np.ascontiguousarray(tile).data
        digest.update(pixels)
        key = zlib.crc32(pixels, key)
    return digest.hexdigest(), key


def _cache_bytes(device: torch.device, megabytes: float | None) -> float:
    if megabytes is None and device.type == "cuda":
        return GPU_CACHE_SHARE * torch.cuda.get_device_properties(device).total_memory
    return (CPU_CACHE_MEGABYTES if megabytes is None else megabytes) * 2**20


class SceneEngine(Engine):
    """It finds frames and scenes by their content, so make another once the weights have changed.

    `fixed_steps` is the default on a GPU, and `capture`, such as `cuda_graph`, records those steps.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        name: str,
        *,
        cache_megabytes: float | None = None,
        fixed_steps: bool | None = None,
        capture: Capture | None = None,
    ) -> None:
        self.model = model = loaded.model
        self.processor = loaded.processor
        self.spec = loaded.processor.spec
        self._chat = chat = loaded.processor.chat
        self._identity = {"model": name, "weights": loaded.weights, "untrained": list(loaded.untrained)}
        cache = _cache_bytes(model.device, cache_megabytes)
        self._frames = RecentFeatures(cache / 4, 256, model.feature_cache)
        self._scenes: Recent[str, EncodedScene] = Recent(cache / 2, 16 if cache_megabytes is None else 64)
        fixed = model.device.type == "cuda" if fixed_steps is None else fixed_steps
        # ROSE's rotations differ from scene to scene, so its steps have no fixed shape.
        batch = partial(FixedBatch, capture=capture) if fixed and self.spec.architecture != "rose" else Batch
        yes, no = chat.first_tokens("yes"), chat.first_tokens("no")
        self.scheduler = Scheduler(partial(batch, model), chat.end_token, yes, no, cache / 4)
        usual = self.spec.max_tiles * self.processor.layout.tokens_per_tile
        self.concurrency = max(2, min(scheduler.MOST_SCENES, scheduler.SCENE_TOKENS // max(usual, 1)))

    def describe(self) -> dict[str, Any]:
        in_bf16 = any(weight.dtype == torch.bfloat16 for weight in self.model.parameters())
        return self._identity | {
            "dtype": dtype_name(torch.bfloat16 if in_bf16 else torch.float32),
            "design": self.spec.model_dump(mode="json", include={"architecture", "merge", "fusion"}),
            "prompt": self.spec.model_dump(mode="json", include=_PROMPT_KEYS),
            "decoding": self.spec.model_dump(mode="json", include=DECODING_SETTINGS),
        }

    def _processor(self, settings: Mapping[str, Any] | None) -> Processor:
        return self.processor.with_spec(for_scene(self.spec, settings)) if settings else self.processor

    def view(self, frames: Sequence[AnyFrame], *, settings: Mapping[str, Any] | None = None) -> SceneView:
        return self._processor(settings).view(frames)

    def count_tokens(self, query: str | Query) -> int:
        query = as_query(query)
        return len(self.processor.prompt("", query.question, query.history))

    def encode(
        self,
        frames: Sequence[AnyFrame],
        *,
        last_only: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> EncodedScene:
        """Reading and tiling stay on the caller's thread, and so overlap the model's work for others."""
        processor = self._processor(settings)
        plan = processor.plan(frames, last_only=last_only)
        processor.check_fit(len(plan.ids))
        root = processor.root(plan)
        return self.scheduler.run(partial(self._prefill, root, plan.lead, *_content(root, plan.lead)))

    def _prefill(self, root: Root, lead: str, digest: str, key: int) -> EncodedScene:
        if scene := self._scenes.get(digest):
            return scene
        row, attention, tokens = row_of([Tree(root)]).to(self.model.device), PrefillAttention(), len(root.ids)
        embeddings, conditioning = self.model.embed(row, self._frames)
        with quick_linears(embeddings.device):
            self.model.read(embeddings, row.positions, attention, conditioning, [tokens])
        layers = tuple(attention.layers)
        scene = EncodedScene(
            layers, conditioning, tokens, lead, key, attention.states, root.next_position, digest
        )
        self._scenes.put(digest, scene)
        return scene

    def _request(
        self, scene: Encoded, query: Query, settings: Settings, given: Sequence[int] = ()
    ) -> Request:
        if not isinstance(scene, EncodedScene):
            raise DriveLeoError("Pass what this engine's encode() returned.")
        prompt = self.processor.prompt(scene.lead, query.question, query.history)
        room = len(given) or settings.max_new_tokens
        self.processor.check_fit(scene.tokens, len(prompt), room, query.question)
        return Request(scene, prompt, settings, bool(query.history), given)

    def _requests(
        self, scene: Encoded, queries: Sequence[str | Query], decoding: Decoding | None
    ) -> list[Request]:
        settings = for_call(self.spec, decoding)
        return [self._request(scene, as_question(query), settings) for query in queries]

    @contextmanager
    def _submitted(self, requests: list[Request]) -> Iterator[list[Request]]:
        try:
            self.scheduler.submit(requests)
            yield requests
        finally:
            for request in requests:
                request.leave()

    def _follow(self, request: Request, decoding: Decoding | None, only_last: bool) -> Iterator[Answer]:
        counts = request.scene.tokens + len(request.prompt), request.settings.max_new_tokens
        yield from answers_so_far(request.tokens(), self._chat.text, *counts, decoding, only_last=only_last)
        request.leave()

    def answer(
        self, scene: Encoded, queries: Sequence[str | Query], decoding: Decoding | None = None
    ) -> list[Answer]:
        with self._submitted(self._requests(scene, queries, decoding)) as requests:
            return [answer for request in requests for answer in self._follow(request, decoding, True)]

    def generate(
        self, scene: Encoded, query: str | Query, decoding: Decoding | None = None
    ) -> Generator[Answer, None, None]:
        with self._submitted(self._requests(scene, [query], decoding)) as (request,):
            yield from self._follow(request, decoding, False)

    def yes_probabilities(self, scene: Encoded, queries: Sequence[str | Query]) -> list[float]:
        with self._submitted(
            self._requests(scene, queries, Decoding(max_new_tokens=1, temperature=0))
        ) as requests:
            chances = [next(request.tokens()).yes for request in requests]
        if None in chances:
            raise DriveLeoError("This model has no single tokens for yes and no; choose another.")
        return [chance for chance in chances if chance is not None]

    def log_prob(self, scene: Encoded, queries: Sequence[str | Query], answers: Sequence[str]) -> list[float]:
        pairs = zip(map(as_question, queries), map(self._chat.answer, answers), strict=True)
        with self._submitted(
            [self._request(scene, query, self.spec, ids) for query, ids in pairs]
        ) as requests:
            return [next(request.tokens()).log_prob for request in requests]
