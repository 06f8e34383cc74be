"""The Engine for `hf:` models: any of transformers' image-text-to-text models, on the same frames."""

import queue
import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModelForImageTextToText

from drive_leo.checkpoints.assembly import weights_fingerprint
from drive_leo.checkpoints.devices import choose_device, dtype_name, warn_if_emulated
from drive_leo.checkpoints.sources import read_config, read_model, read_processor
from drive_leo.errors import DriveLeoError, first_line
from drive_leo.inference.hf_prompts import Pictures, Prompter
from drive_leo.inference.interface import Answer, Decoding, Encoded, Engine, Query
from drive_leo.inference.writing import (
    DECODING_SETTINGS,
    SCENE_SETTINGS,
    Token,
    answers_so_far,
    for_call,
    for_scene,
)
from drive_leo.progress import notify
from drive_leo.prompts.frames import AnyFrame, choose_frames, frame_labels, image_of, moments, size_of
from drive_leo.scenes import Frame
from drive_leo.spec import TILE_SIDE, Settings
from drive_leo.views import FrameView, SceneView

_UNSTATED_CONTEXT = 2048
_THINK, _THOUGHT = "<think>", "</think>"


class _HubEngine(Engine):
    """Threads may share it: one question runs at a time, since these models keep state as they decode."""

    def __init__(self, name: str, model: Any, processor: Any, settings: Settings) -> None:
        self._name, self._model, self._settings = name, model, settings
        self._prompter, self._tokenizer = Prompter(name, processor), processor.tokenizer
        self._lock = threading.RLock()
        text = model.config.get_text_config()
        self._context = getattr(text, "max_position_embeddings", None) or _UNSTATED_CONTEXT
        self._weights = weights_fingerprint(model.state_dict())
        stated = model.generation_config.eos_token_id
        ends = [*(stated if isinstance(stated, list) else [stated]), self._tokenizer.eos_token_id]
        if processor.chat_template is not None:
            # A template's end of turn is not always among the config's end tokens.
            whole = self._prompter.inputs(Pictures(), "?", "Yes")["input_ids"][0].tolist()
            special = self._tokenizer.added_tokens_decoder
            ends[:0] = [token for token in whole[-3:] if token in special and special[token].special][:1]
        self._ends = [token for token in ends if token is not None]
        self._yes, self._no = self._first_tokens("yes"), self._first_tokens("no")
        if self._prompter.thinks:
            notify(
                f"note: hf:{name} thinks before it answers. Its thinking is left out of the answers but "
                "counts against --max-new-tokens, so raise that."
            )

    def _first_tokens(self, word: str) -> list[int]:
        spellings = (
            self._prompter.answer_ids(w, self._ends) for w in (word, word.capitalize(), word.upper())
        )
        return sorted({ids[0] for ids in spellings if len(ids) == 2})

    def describe(self) -> dict[str, Any]:
        return {
            "model": f"hf:{self._name}",
            "weights": self._weights,
            "dtype": dtype_name(self._model.dtype),
            "prompt": self._settings.model_dump(mode="json", include={*SCENE_SETTINGS})
            | {"context": self._context},
            "decoding": self._settings.model_dump(mode="json", include=DECODING_SETTINGS),
        }

    def _pictures(
        self,
        frames: Sequence[AnyFrame],
        read: Callable[[AnyFrame], Image.Image],
        last_only: bool,
        settings: Settings,
    ) -> Pictures:
        chosen = choose_frames(frames, settings.frames)
        tiles_each = max(1, settings.max_tiles // max(1, len(chosen)))
        shown = moments(chosen)[-1] if last_only and chosen else chosen
        return Pictures(
            tuple(map(read, shown)), tuple(frame_labels(shown)), tiles_each, settings.system_prompt
        )

    def _frame_view(self, frame: AnyFrame, alone: Pictures) -> FrameView:
        """Where a processor cuts its tiles is its own affair, so each frame is drawn whole."""
        inputs = self._prompter.inputs(alone, "")
        view = FrameView(Frame(frame.path, frame.time, frame.camera), ((0.0, 0.0, 1.0, 1.0),), 1)
        images, pixels = self._prompter.processor.image_processor, inputs["pixel_values"]
        if "image_grid_thw" in inputs and hasattr(images, "merge_size"):
            _, rows, columns = inputs["image_grid_thw"][0].tolist()
            tokens, size = (
                rows * columns // images.merge_size**2,
                (columns * images.patch_size, rows * images.patch_size),
            )
            return replace(view, tiles=-(-tokens // TILE_SIDE**2), tokens=tokens, size=size)
        return replace(view, tiles=pixels.shape[:-3].numel()) if isinstance(pixels, Tensor) else view

    def view(self, frames: Sequence[AnyFrame], *, settings: Mapping[str, Any] | None = None) -> SceneView:
        chosen = for_scene(self._settings, settings)
        blank = self._pictures(frames, lambda frame: Image.new("RGB", size_of(frame)), False, chosen)
        with self._lock:
            views = tuple(
                self._frame_view(frame, Pictures((image,), ("",), blank.tiles_each))
                for frame, image in zip(choose_frames(frames, chosen.frames), blank.images, strict=True)
            )
            return SceneView(views, self._length(blank, ""), self._context)

    def _length(self, scene: Pictures, query: str | Query) -> int:
        return int(self._prompter.inputs(scene, query)["input_ids"].shape[1])

    def count_tokens(self, query: str | Query) -> int:
        with self._lock:
            return self._length(Pictures(), query) - self._length(Pictures(), "")

    def encode(
        self,
        frames: Sequence[AnyFrame],
        *,
        last_only: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> Encoded:
        return self._pictures(frames, image_of, last_only, for_scene(self._settings, settings))

    def _inputs(self, scene: Encoded, query: str | Query, room: int) -> Any:
        with self._lock:
            inputs = self._prompter.inputs(cast(Pictures, scene), query)
        if (prompt := inputs["input_ids"].shape[1]) + room > self._context:
            raise DriveLeoError(
                f"The question does not fit: {prompt:,} tokens of frames and text + {room:,} of answer = "
                f"{prompt + room:,}, over the context of {self._context:,}; shorten it, or lower frames, "
                "max_tiles or max_new_tokens."
            )
        return inputs

    def _generate(self, inputs: Any, room: int, seed: int = 0, **options: Any) -> None:
        with self._lock, torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(hash((seed, *inputs["input_ids"][0].tolist())) % 2**63)
            # Our settings decide the decoding, whatever the model's own defaults are.
            plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
            try:
                self._model.generate(
                    **inputs.to(self._model.device, dtype=self._model.dtype),
                    **plain | options,
                    max_new_tokens=room,
                    eos_token_id=self._ends,
                    pad_token_id=self._ends[0],
                )
            except (TypeError, ValueError, torch.OutOfMemoryError) as error:
                raise DriveLeoError(
                    f"hf:{self._name} cannot take these frames ({first_line(error)}); "
                    "try --frames 1, with no control."
                ) from None

    def _yes_probability(self, logits: Tensor) -> float:
        return float((logits[self._yes].logsumexp(0) - logits[self._no].logsumexp(0)).sigmoid())

    def _text(self, ids: Sequence[int]) -> str:
        """What follows any thinking, which is nothing until the thought has ended."""
        kept = [token for token in ids if token not in self._ends]
        marked = self._tokenizer.decode(kept)
        if _THOUGHT in marked:
            start = next(n for n in range(len(kept) + 1) if _THOUGHT in self._tokenizer.decode(kept[:n]))
            kept = kept[start:]
        elif self._prompter.thinks or marked.lstrip().startswith(_THINK):
            return ""
        return str(self._tokenizer.decode(kept, skip_special_tokens=True))

    def _tokens(self, inputs: Any, settings: Settings) -> Generator[Token, None, None]:
        found: queue.SimpleQueue[Token | None] = queue.SimpleQueue()
        closed, ids, logits, begun = threading.Event(), [], torch.empty(0), False

        def before_token(_: Tensor, scores: Tensor) -> Tensor:
            nonlocal logits
            logits = scores[0].float().clone()
            return scores

        def after_token(row: Tensor, *_: Any, **__: Any) -> Tensor:
            nonlocal begun
            ids.append(token := int(row[0, -1]))
            first = not begun and bool(self._text(ids).strip())
            begun = begun or first
            yes = self._yes_probability(logits) if first and self._yes and self._no else None
            found.put(Token(token, float(logits.log_softmax(0)[token]), token in self._ends, yes))
            return torch.tensor([closed.is_set()], device=row.device)

        options: dict[str, Any] = {"logits_processor": [before_token], "stopping_criteria": [after_token]}
        if settings.temperature:
            options |= {
                "do_sample": True,
                "temperature": settings.temperature,
                "top_p": settings.top_p,
                "top_k": 0,
            }
        with ThreadPoolExecutor(1) as thread:
            work = thread.submit(self._generate, inputs, settings.max_new_tokens, settings.seed, **options)
            work.add_done_callback(lambda _: found.put(None))
            try:
                yield from iter(found.get, None)
                work.result()
            finally:
                closed.set()

    def generate(
        self, scene: Encoded, query: str | Query, decoding: Decoding | None = None
    ) -> Generator[Answer, None, None]:
        settings = for_call(self._settings, decoding)
        inputs = self._inputs(scene, query, settings.max_new_tokens)
        counts = inputs["input_ids"].shape[1], settings.max_new_tokens
        with closing(self._tokens(inputs, settings)) as tokens:
            yield from answers_so_far(tokens, self._text, *counts, decoding)

    def _logits(self, scene: Encoded, query: str | Query, ids: Sequence[int]) -> Tensor:
        """Generation is made to take these tokens, after no thought, which works whatever a model needs."""
        no_thought = self._tokenizer.encode(f"\n{_THOUGHT}\n\n", add_special_tokens=False)
        forced, seen = [*no_thought * self._prompter.thinks, *ids], list[Tensor]()

        def force(_: Tensor, scores: Tensor) -> Tensor:
            seen.append(scores[0].float().clone())
            token = torch.tensor(forced[len(seen) - 1], device=scores.device)
            return torch.zeros_like(scores).index_fill(1, token, 1)

        self._generate(self._inputs(scene, query, len(forced)), len(forced), logits_processor=[force])
        return torch.stack(seen[-len(ids) :])

    def yes_probabilities(self, scene: Encoded, queries: Sequence[str | Query]) -> list[float]:
        if not (self._yes and self._no):
            raise DriveLeoError(f"hf:{self._name} has no single tokens for yes and no; choose another model.")
        return [self._yes_probability(self._logits(scene, query, self._yes[:1])[0]) for query in queries]

    def log_prob(self, scene: Encoded, queries: Sequence[str | Query], answers: Sequence[str]) -> list[float]:
        with self._lock:
            targets = [self._prompter.answer_ids(answer, self._ends) for answer in answers]
        return [
            float(self._logits(scene, query, ids).log_softmax(-1)[range(len(ids)), ids].sum())
            for query, ids in zip(queries, targets, strict=True)
        ]


def load_hf_engine(name: str, device: str, settings: Settings, dtype: str = "auto") -> Engine:
    """`name` is a model on the Hugging Face hub or a folder. No code from either is run."""
    if not name.strip():
        raise DriveLeoError("hf: needs a name after it, as in hf:HuggingFaceTB/SmolVLM-256M-Instruct.")
    if settings.feature_cache:
        raise DriveLeoError("The feature cache holds our own encoders' outputs; leave it out for hf: models.")
    place, precision = choose_device(device, dtype)
    warn_if_emulated(place, precision)
    config = read_config(name)
    if type(config) not in AutoModelForImageTextToText._model_mapping:
        raise DriveLeoError(f"hf:{name} is a {config.model_type} model; give an image-text-to-text one.")
    processor = read_processor(name, config)
    model = read_model(AutoModelForImageTextToText, name, precision, trust_remote_code=False)
    return _HubEngine(name, model.to(place).eval(), processor, settings)
