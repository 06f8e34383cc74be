"""The Predictor for `hf:` models: any of transformers' image-text-to-text models, on the same frames."""

import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import isqrt
from types import SimpleNamespace
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor
from transformers import PROCESSOR_MAPPING, AutoModelForImageTextToText, AutoProcessor
from transformers.utils import is_torchvision_available

from drive_leo.checkpoints.assembly import weights_fingerprint
from drive_leo.checkpoints.devices import choose_device
from drive_leo.checkpoints.sources import read_config, read_model, reading
from drive_leo.errors import DriveLeoError, first_line
from drive_leo.inference.interface import Answer, Encoded, Predictor, Query
from drive_leo.media.images import image_size, read_image
from drive_leo.prompts.frames import choose_frames, frame_labels, moments
from drive_leo.scenes import Frame
from drive_leo.spec import Settings
from drive_leo.views import FrameView, SceneView

_UNSTATED_CONTEXT = 2048


@dataclass(frozen=True, eq=False)
class _Pictures:
    """Decoded frames. Models differ too much to share a prefix, so each question reads them anew."""

    images: tuple[Image.Image, ...] = ()
    labels: tuple[str, ...] = ()
    tiles_each: int = 1

    @property
    def nbytes(self) -> int:
        return sum(3 * image.width * image.height for image in self.images)


def _read_processor(name: str, config: Any) -> Any:
    """Frames go in as images, so the video processor, which alone needs torchvision, can be left out."""
    kind = PROCESSOR_MAPPING.get(type(config), None)
    if is_torchvision_available() or kind is None or "video_processor" not in kind.get_attributes():
        return AutoProcessor.from_pretrained(name, trust_remote_code=False)
    parts = [part for part in kind.get_attributes() if part != "video_processor"]
    members = {
        "get_attributes": classmethod(lambda _: parts),
        "video_processor": SimpleNamespace(num_frames=None, fps=None),
    }
    for_images: Any = type(kind.__name__, (kind,), members)
    return for_images.from_pretrained(name, video_processor=None, trust_remote_code=False)


class _Prompter:
    """Builds a model's inputs with its own processor and chat template."""

    def __init__(self, name: str, processor: Any, settings: Settings) -> None:
        self.name, self.processor, self.settings = name, processor, settings
        added = processor.tokenizer.added_tokens_decoder.values()
        self._controls = [token.content for token in added if token.special or token.content[0] in "<["]
        self._system = self._inert(settings.system_prompt)

    def _inert(self, text: str) -> str:
        """Processors search the whole prompt for control tokens, so a typed one gets a zero-width space."""
        for token in filter(text.__contains__, self._controls):
            text = text.replace(token, f"{token[0]}\u200b{token[1:]}")
        return text

    def _tiling(self, budget: int) -> dict[str, Any]:
        """Hold a frame to its share of the tiles, where the processor has a setting for that."""
        images = self.processor.image_processor
        if hasattr(images, "crop_to_patches"):
            return {"crop_to_patches": budget > 1, "max_patches": budget}
        if hasattr(images, "do_image_splitting") and isinstance(
            getattr(images, "max_image_size", None), dict
        ):
            edge = isqrt(budget) * images.max_image_size["longest_edge"]
            return {"do_image_splitting": isqrt(budget) > 1, "size": {"longest_edge": edge}}
        return {}

    def _messages(self, scene: _Pictures, said: Sequence[str]) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[turn % 2], "content": [{"type": "text", "text": text}]}
            for turn, text in enumerate(said)
        ]
        shown: list[dict[str, Any]] = []
        for image, label in zip(scene.images, scene.labels, strict=True):
            shown += [{"type": "text", "text": self._inert(f"{label}: ")}] if label else []
            shown.append({"type": "image", "image": image})
        messages[0]["content"][:0] = shown
        system = {"role": "system", "content": [{"type": "text", "text": self._system}]}
        return [system, *messages] if self._system else messages

    def _without_template(self, scene: _Pictures, said: Sequence[str]) -> Any:
        """BLIP-2's own way of asking, for models from before chat templates."""
        if len(scene.images) > 1:
            raise DriveLeoError(f"hf:{self.name} has no chat template and takes one image; give --frames 1.")
        turns = (text if turn % 2 else f"Question: {text} Answer:" for turn, text in enumerate(said))
        text = " ".join([self._system, *turns]).strip()
        return self.processor(images=list(scene.images) or None, text=text, return_tensors="pt")

    def inputs(self, scene: _Pictures, query: str | Query, answer: str | None = None) -> Any:
        query = Query(query) if isinstance(query, str) else query
        texts = [*(text for exchange in query.history for text in exchange), query.question, answer]
        said = [self._inert(text) for text in texts if text is not None]
        if self.processor.chat_template is None:
            return self._without_template(scene, said)
        return self.processor.apply_chat_template(
            self._messages(scene, said),
            add_generation_prompt=answer is None,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"images_kwargs": self._tiling(scene.tiles_each)},
        )

    def answer_ids(self, answer: str, ends: Sequence[int]) -> list[int]:
        """The tokens that the template gives an answer, up to and with the end of its turn."""
        asked, whole = (
            self.inputs(_Pictures(), "?", a)["input_ids"][0].tolist() for a in (None, answer.strip())
        )
        shared = next((i for i, (a, b) in enumerate(zip(asked, whole, strict=False)) if a != b), len(asked))
        ids = [*whole[shared:], ends[0]]
        return ids[: next(index for index, token in enumerate(ids) if token in ends) + 1]


class _HubPredictor:
    """Threads may share it: one question runs at a time, since these models keep state as they decode."""

    def __init__(self, name: str, model: Any, processor: Any, settings: Settings) -> None:
        self._name, self._model, self._settings = name, model, settings
        self._prompter, self._tokenizer = _Prompter(name, processor, settings), processor.tokenizer
        self._lock = threading.RLock()
        text = model.config.get_text_config()
        self._context = getattr(text, "max_position_embeddings", None) or _UNSTATED_CONTEXT
        self._weights = weights_fingerprint(model.state_dict())
        stated = model.generation_config.eos_token_id
        ends = [*(stated if isinstance(stated, list) else [stated]), self._tokenizer.eos_token_id]
        if processor.chat_template is not None:
            # A template's end of turn is not always among the config's end tokens.
            whole = self._prompter.inputs(_Pictures(), "?", "Yes")["input_ids"][0].tolist()
            special = self._tokenizer.added_tokens_decoder
            ends += [token for token in whole[-3:] if token in special and special[token].special][:1]
        self._ends = [token for token in ends if token is not None]
        self._yes, self._no = self._first_tokens("yes"), self._first_tokens("no")

    def _first_tokens(self, word: str) -> list[int]:
        spellings = (
            self._prompter.answer_ids(w, self._ends) for w in (word, word.capitalize(), word.upper())
        )
        return sorted({ids[0] for ids in spellings if len(ids) == 2})

    def describe(self) -> dict[str, Any]:
        def chosen(*names: str) -> dict[str, Any]:
            return self._settings.model_dump(mode="json", include=set(names))

        return {
            "model": f"hf:{self._name}",
            "weights": self._weights,
            "prompt": chosen("frames", "max_tiles", "system_prompt") | {"context": self._context},
            "decoding": chosen("max_new_tokens", "temperature", "top_p", "seed"),
        }

    def _pictures(
        self, frames: Sequence[Frame], read: Callable[[str], Image.Image], last_only: bool
    ) -> _Pictures:
        chosen = choose_frames(frames, self._settings.frames)
        tiles_each = max(1, self._settings.max_tiles // max(1, len(chosen)))
        shown = moments(chosen)[-1] if last_only and chosen else chosen
        return _Pictures(tuple(read(frame.path) for frame in shown), tuple(frame_labels(shown)), tiles_each)

    def view(self, frames: Sequence[Frame]) -> SceneView:
        """Where a processor cuts its tiles is its own affair, so each frame is drawn whole."""
        blank = self._pictures(frames, lambda path: Image.new("RGB", image_size(path)), last_only=False)
        views = []
        with self._lock:
            for frame, image in zip(choose_frames(frames, self._settings.frames), blank.images, strict=True):
                pixels = self._prompter.inputs(_Pictures((image,), ("",), blank.tiles_each), "")[
                    "pixel_values"
                ]
                tiles = pixels.shape[:-3].numel() if isinstance(pixels, Tensor) else 1
                views.append(FrameView(frame, ((0.0, 0.0, 1.0, 1.0),), tiles))
            return SceneView(tuple(views), self._length(blank, ""), self._context)

    def _length(self, scene: _Pictures, query: str | Query) -> int:
        return int(self._prompter.inputs(scene, query)["input_ids"].shape[1])

    def count_tokens(self, query: str | Query) -> int:
        with self._lock:
            return self._length(_Pictures(), query) - self._length(_Pictures(), "")

    def encode(self, frames: Sequence[Frame], *, last_only: bool = False) -> Encoded:
        return self._pictures(frames, read_image, last_only)

    def _generate(
        self, scene: Encoded, query: str | Query, room: int, **options: Any
    ) -> tuple[list[int], Any]:
        """The new tokens, and the logits that each was chosen from."""
        with self._lock, torch.no_grad(), torch.random.fork_rng(devices=[]):
            inputs = self._prompter.inputs(cast(_Pictures, scene), query)
            prompt = inputs["input_ids"].shape[1]
            if prompt + room > self._context:
                raise DriveLeoError(
                    f"The question does not fit: {prompt:,} tokens of frames and text + {room:,} of answer = "
                    f"{prompt + room:,}, over the context of {self._context:,}; shorten it, or lower frames, "
                    "max_tiles or max_new_tokens."
                )
            torch.manual_seed(hash((self._settings.seed, *inputs["input_ids"][0].tolist())) % 2**63)
            # Our settings decide the decoding, whatever the model's own defaults are.
            plain = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}
            try:
                output = self._model.generate(
                    **inputs.to(self._model.device, dtype=self._model.dtype),
                    **plain | options,
                    max_new_tokens=room,
                    eos_token_id=self._ends,
                    pad_token_id=self._ends[0],
                    output_logits=True,
                    return_dict_in_generate=True,
                )
            except (TypeError, ValueError, torch.OutOfMemoryError) as error:
                raise DriveLeoError(
                    f"hf:{self._name} cannot take these frames ({first_line(error)}); "
                    "try --frames 1, with no control."
                ) from None
        logits = torch.cat(output.logits).float()
        return output.sequences[0, -len(logits) :].tolist(), logits

    def _decode(self, scene: Encoded, query: str | Query, **options: Any) -> tuple[list[int], Any]:
        settings = self._settings
        if settings.temperature:
            options |= {
                "do_sample": True,
                "temperature": settings.temperature,
                "top_p": settings.top_p,
                "top_k": 0,
            }
        return self._generate(scene, query, settings.max_new_tokens, **options)

    def _text(self, ids: Sequence[int]) -> str:
        kept = [token for token in ids if token not in self._ends]
        return str(self._tokenizer.decode(kept, skip_special_tokens=True)).strip()

    def answer(self, scene: Encoded, queries: Sequence[str | Query]) -> list[Answer]:
        answers = []
        for query in queries:
            ids, logits = self._decode(scene, query)
            text, yes = self._text(ids), None
            if self._yes and self._no and re.match(r"(yes|no)\b", text, re.IGNORECASE):
                yes = float((logits[0, self._yes].logsumexp(0) - logits[0, self._no].logsumexp(0)).sigmoid())
            answers.append(Answer(text, yes, ids[-1] not in self._ends))
        return answers

    def stream(self, scene: Encoded, query: str | Query) -> Iterator[str]:
        tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        closed = threading.Event()

        def after_token(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            tokens.put(int(ids[0, -1]))
            return torch.tensor([closed.is_set()], device=ids.device)

        with ThreadPoolExecutor(1) as thread:
            work = thread.submit(self._decode, scene, query, stopping_criteria=[after_token])
            work.add_done_callback(lambda _: tokens.put(None))
            ids = []
            try:
                while (token := tokens.get()) is not None:
                    ids.append(token)
                    yield self._text(ids)
                work.result()
            finally:
                closed.set()

    def log_prob(self, scene: Encoded, queries: Sequence[str | Query], answers: Sequence[str]) -> list[float]:
        return [self._log_prob(scene, query, answer) for query, answer in zip(queries, answers, strict=True)]

    def _log_prob(self, scene: Encoded, query: str | Query, answer: str) -> float:
        """Generation is made to take the answer's tokens, which works whatever inputs a model needs."""
        with self._lock:
            ids = self._prompter.answer_ids(answer, self._ends)
        forced = iter(ids)

        def force(_: Tensor, scores: Tensor) -> Tensor:
            return torch.zeros_like(scores).index_fill(1, torch.tensor(next(forced), device=scores.device), 1)

        _, logits = self._generate(scene, query, len(ids), logits_processor=[force])
        return float(logits.log_softmax(-1)[range(len(ids)), ids].sum())


def load_hf_predictor(name: str, device: str, settings: Settings) -> Predictor:
    """`name` is a model on the Hugging Face hub or a folder. No code from either is run."""
    if not name.strip():
        raise DriveLeoError("hf: needs a name after it, as in hf:HuggingFaceTB/SmolVLM-256M-Instruct.")
    if settings.feature_cache:
        raise DriveLeoError("The feature cache holds our own encoders' outputs; leave it out for hf: models.")
    place, dtype = choose_device(device)
    config = read_config(name)
    if type(config) not in AutoModelForImageTextToText._model_mapping:
        raise DriveLeoError(f"hf:{name} is a {config.model_type} model; give an image-text-to-text one.")
    try:
        with reading(name):
            processor = _read_processor(name, config)
    except ImportError as error:
        reason = " ".join(str(error).split())[:200]
        raise DriveLeoError(f"hf:{name} needs another package ({reason}); install it.") from None
    if not hasattr(processor, "image_processor"):
        raise DriveLeoError(f"hf:{name} has no image processor; save its processor in the same folder.")
    model = read_model(AutoModelForImageTextToText, name, dtype, trust_remote_code=False)
    return _HubPredictor(name, model.to(place).eval(), processor, settings)
