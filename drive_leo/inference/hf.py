"""The Engine for `hf:` models: any of transformers' image-text-to-text models, on the same frames."""

import queue
import re
import threading
import zlib
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModelForImageTextToText

from drive_leo.checkpoints.assembly import weights_fingerprint
from drive_leo.checkpoints.devices import choose_device, dtype_name, warn_if_emulated
from drive_leo.checkpoints.sources import read_config, read_model, read_processor
from drive_leo.errors import DriveLeoError, first_line
from drive_leo.families import family_of
from drive_leo.inference.hf_prompts import Pictures, Prompter
from drive_leo.inference.interface import (
    Answer,
    Decoding,
    Encoded,
    Engine,
    Query,
    Shown,
    as_question,
    frames_in,
)
from drive_leo.inference.sampling import Draw, choose, seed_of, summary, token_of
from drive_leo.inference.writing import (
    SCENE_SETTINGS,
    Token,
    Verdicts,
    Writer,
    described,
    for_scene,
    spelling,
)
from drive_leo.prompts.frames import (
    AnyFrame,
    choose_frames,
    frame_labels,
    image_of,
    moments,
    size_of,
    state_text,
)
from drive_leo.prompts.turns import Anchor, ShownFrame
from drive_leo.reasoning import CLOSING
from drive_leo.scenes import Frame, Scene
from drive_leo.spec import TILE_SIDE, Settings
from drive_leo.views import FrameView, SceneView

_UNSTATED_CONTEXT = 2048


class _HubEngine(Engine):
    """Threads may share it: one question runs at a time, since these models keep state as they decode."""

    def __init__(self, name: str, model: Any, processor: Any, settings: Settings) -> None:
        self._name, self._model, self.settings = name, model, settings
        family, self._tokenizer = family_of(model.config), processor.tokenizer
        self._prompter = Prompter(name, processor, family.boxes if family.sees else None)
        self._check_think(settings.think)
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
        self._unspoken = {*self._ends} | {
            id_
            for id_, token in self._tokenizer.added_tokens_decoder.items()
            if token.special and not re.search("think|box|ref|quad", token.content)
        }
        self._verdicts = Verdicts(
            *((self._spell("yes", bare), self._spell("no", bare)) for bare in (False, True))
        )

    def _check_think(self, think: bool | None) -> None:
        if think and not self._prompter.can_think:
            raise DriveLeoError(f"hf:{self._name} has not learnt to reason; leave out --think.")
        if think is False and self._prompter.opens[False]:
            raise DriveLeoError(
                f"hf:{self._name} always thinks before it answers; choose its Instruct variant."
            )

    def _spell(self, word: str, bare: bool) -> list[int]:
        """The single tokens for a word: as the template opens an answer, or `bare` after a thought."""
        spellings = [
            self._tokenizer.encode(each, add_special_tokens=False)
            if bare
            else self._prompter.answer_ids(each, self._ends)[:-1]
            for each in (word, word.capitalize(), word.upper())
        ]
        return sorted({ids[0] for ids in spellings if len(ids) == 1})

    def describe(self) -> dict[str, Any]:
        reasons = self._prompter.opens[False] or bool(self.settings.think)
        found = described(self.settings, SCENE_SETTINGS, reasons)
        found["prompt"]["context"] = self._context
        return {
            "model": f"hf:{self._name}",
            "weights": self._weights,
            "dtype": dtype_name(self._model.dtype),
            **found,
        }

    def _pictures(
        self, scene: Shown, read: Callable[[AnyFrame], Image.Image], last_only: bool, settings: Settings
    ) -> Pictures:
        self._check_think(settings.think)
        frames = frames_in(scene)
        chosen = choose_frames(frames, settings.frames)
        tiles_each = max(1, settings.max_tiles // max(1, len(chosen)))
        shown = moments(chosen)[-1] if last_only and chosen else chosen
        images, numbers = tuple(map(read, shown)), {id(frame): number for number, frame in enumerate(frames)}
        placed = []
        for frame, image in zip(shown, images, strict=True):
            resized = None
            if self._prompter.boxes and self._prompter.boxes.resized:
                with self._lock:
                    resized = self._frame_view(frame, Pictures((image,), ("",), tiles_each)).size
            placed.append(ShownFrame(numbers[id(frame)], image.size, resized or image.size))
        system, state = (scene.system, scene.state) if isinstance(scene, Scene) else (None, None)
        return Pictures(
            images,
            tuple(frame_labels(shown, timed=settings.frame_times)),
            tiles_each,
            system or settings.system_prompt,
            state_text(state),
            bool(settings.think),
            Anchor(shown=tuple(placed), count=len(frames), hidden=last_only),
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

    def view(self, scene: Shown, *, settings: Mapping[str, Any] | None = None) -> SceneView:
        chosen = for_scene(self.settings, settings)
        blank = self._pictures(scene, lambda frame: Image.new("RGB", size_of(frame)), False, chosen)
        with self._lock:
            views = tuple(
                self._frame_view(frame, Pictures((image,), ("",), blank.tiles_each))
                for frame, image in zip(
                    choose_frames(frames_in(scene), chosen.frames), blank.images, strict=True
                )
            )
            return SceneView(views, self._length(blank, ""), self._context)

    def _length(self, scene: Pictures, query: str | Query) -> int:
        return int(self._prompter.inputs(scene, query)["input_ids"].shape[1])

    def count_tokens(self, query: str | Query) -> int:
        with self._lock:
            return self._length(Pictures(), query) - self._length(Pictures(), "")

    def encode(
        self,
        scene: Shown,
        *,
        last_only: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> Encoded:
        return self._pictures(scene, image_of, last_only, for_scene(self.settings, settings))

    def _inputs(self, scene: Pictures, query: str | Query, room: int) -> Any:
        with self._lock:
            inputs = self._prompter.inputs(scene, as_question(query))
        if (prompt := inputs["input_ids"].shape[1]) + room > self._context:
            raise DriveLeoError(
                f"The question does not fit: {prompt:,} tokens of frames and text + {room:,} of answer = "
                f"{prompt + room:,}, over the context of {self._context:,}; shorten it, or lower frames, "
                "max_tiles or max_new_tokens."
            )
        return inputs

    def _generate(self, inputs: Any, room: int, pick: Callable[[Tensor], int], **options: Any) -> None:
        """Generation is made to take the tokens that we pick, which works whatever a model needs."""

        def picked(_: Tensor, scores: Tensor) -> Tensor:
            token = torch.tensor(pick(scores.float()), device=scores.device)
            return torch.zeros_like(scores).index_fill(1, token, 1)

        with self._lock, torch.no_grad():
            # Our settings decide the decoding, whatever the model's own defaults are.
            plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
            try:
                self._model.generate(
                    **inputs.to(self._model.device, dtype=self._model.dtype),
                    **plain | options,
                    logits_processor=[picked],
                    max_new_tokens=room,
                    eos_token_id=self._ends,
                    pad_token_id=self._ends[0],
                )
            except (TypeError, ValueError, torch.OutOfMemoryError) as error:
                raise DriveLeoError(
                    f"hf:{self._name} cannot take these frames ({first_line(error)}); "
                    "try --frames 1, with no control."
                ) from None

    def _text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode([token for token in ids if token not in self._unspoken]))

    def _token(self, logits: Tensor, token: Tensor, top: int = 0) -> Token:
        watched = torch.tensor(self._verdicts.ids, dtype=torch.long, device=logits.device)
        return token_of(summary(logits, token, watched, top)[0].tolist(), self._verdicts.ids, top, self._ends)

    def _tokens(self, inputs: Any, writer: Writer, draw: Draw) -> Generator[Token, None, None]:
        found: queue.SimpleQueue[Token | None] = queue.SimpleQueue()
        closed, ids = threading.Event(), list[int]()

        def pick(logits: Tensor) -> int:
            chosen = choose(logits, [draw._replace(place=len(ids))])
            found.put(token := self._token(logits, chosen, writer.decoding.logprobs or 0))
            ids.append(token.id)
            return token.id

        def is_done(row: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor([closed.is_set() or writer.is_full(ids)], device=row.device)

        with ThreadPoolExecutor(1) as thread:
            most = writer.limit + writer.spare
            work = thread.submit(self._generate, inputs, most, pick, stopping_criteria=[is_done])
            work.add_done_callback(lambda _: found.put(None))
            try:
                yield from iter(found.get, None)
                work.result()
            finally:
                closed.set()

    def generate(
        self, scene: Encoded, query: str | Query, decoding: Decoding | None = None
    ) -> Generator[Answer, None, None]:
        scene, settings, boxes = cast(Pictures, scene), self.settings_for(decoding), self._prompter.boxes
        inputs = self._inputs(scene, query, limit := settings.max_new_tokens)
        prompt, opened = inputs["input_ids"][0].tolist(), self._prompter.opens[scene.think]
        spare = min(settings.reasoning_tokens, self._context - len(prompt) - limit)
        writer = Writer(
            self._text,
            partial(spelling, self._tokenizer),
            len(prompt),
            *((limit + spare, 0) if opened else (limit, spare)),
            decoding=decoding or Decoding(),
            verdicts=self._verdicts,
            opened=opened,
            in_pixels=partial(boxes.read, scene.anchor) if boxes else None,
        )
        # Many scenes have one prompt, and must not all have one stream.
        pixels = [zlib.crc32(image.tobytes()) for image in scene.images if settings.temperature]
        seed = seed_of(settings.seed, pixels, prompt, int(as_question(query).draw))
        with closing(
            self._tokens(inputs, writer, Draw(settings.temperature, settings.top_p, seed, 0))
        ) as tokens:
            yield from writer.answers(tokens)

    def _given(self, scene: Encoded, query: str | Query, ids: Sequence[int]) -> list[Token]:
        """These tokens as the model rates them, after no thought."""
        no_thought = self._tokenizer.encode(f"\n{CLOSING}\n\n", add_special_tokens=False)
        forced, seen = [*no_thought * self._prompter.opens[False], *ids], list[Token]()

        def pick(logits: Tensor) -> int:
            seen.append(self._token(logits, torch.tensor([forced[len(seen)]], device=logits.device)))
            return seen[-1].id

        inputs = self._inputs(replace(cast(Pictures, scene), think=False), query, len(forced))
        self._generate(inputs, len(forced), pick)
        return seen[-len(ids) :]

    def yes_probabilities(self, scene: Encoded, queries: Sequence[str | Query]) -> list[float]:
        firsts = [self._given(scene, query, self._ends[:1])[0] for query in queries]
        chances = [self._verdicts.chance(token, self._prompter.opens[False]) for token in firsts]
        if None in chances:
            raise DriveLeoError(f"hf:{self._name} has no single tokens for yes and no; choose another model.")
        return [chance for chance in chances if chance is not None]

    def log_prob(self, scene: Encoded, queries: Sequence[str | Query], answers: Sequence[str]) -> list[float]:
        with self._lock:
            targets = [self._prompter.answer_ids(answer, self._ends) for answer in answers]
        return [
            sum(token.log_prob for token in self._given(scene, query, ids))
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
