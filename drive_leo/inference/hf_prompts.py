"""An `hf:` model's inputs, built by its own processor and chat template."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isqrt
from typing import Any

from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Query, as_query
from drive_leo.prompts.chat import Markup, is_control, opens_a_thought
from drive_leo.prompts.turns import Anchor, BoxStyle
from drive_leo.reasoning import OPENING
from drive_leo.spec import TILE_SIDE


@dataclass(frozen=True, eq=False)
class Pictures:
    """Decoded frames. Models differ too much to share a prefix, so each question reads them anew."""

    images: tuple[Image.Image, ...] = ()
    labels: tuple[str, ...] = ()
    tiles_each: int = 1
    system_prompt: str = ""
    state: str = ""
    think: bool = False
    anchor: Anchor = field(default_factory=Anchor)

    @property
    def nbytes(self) -> int:
        return sum(3 * image.width * image.height for image in self.images)


class Prompter:
    """`boxes` is the model's way to write them, if it is of a family that we know."""

    def __init__(self, name: str, processor: Any, boxes: BoxStyle | None) -> None:
        self.name, self.processor, self.boxes = name, processor, boxes
        added = processor.tokenizer.added_tokens_decoder.values()
        self._controls = [token.content for token in added if is_control(token)]
        self._switchable = "enable_thinking" in str(processor.chat_template)
        self.opens = {think: self._opens_a_thought(think) for think in (False, True)}
        """Whether the prompt opens a thought, with thinking off and on."""
        self.can_think = self._switchable or OPENING in str(processor.chat_template)

    def _opens_a_thought(self, think: bool) -> bool:
        ids = self.inputs(Pictures(think=think), "?")["input_ids"][0]
        return opens_a_thought(self.processor.tokenizer.decode(ids))

    def _said(self, scene: Pictures, text: str) -> str:
        parts = self.boxes.write(scene.anchor, text) if self.boxes else [text]
        return "".join(part if isinstance(part, Markup) else self._inert(part) for part in parts)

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
        if hasattr(images, "merge_size") and getattr(images.size, "longest_edge", None):
            # Its sizes are areas, and a tile is worth 256 tokens.
            most = min(
                images.size.longest_edge, budget * (TILE_SIDE * images.patch_size * images.merge_size) ** 2
            )
            return {"size": {"shortest_edge": min(images.size.shortest_edge, most), "longest_edge": most}}
        return {}

    def _messages(self, scene: Pictures, said: Sequence[str]) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[turn % 2], "content": [{"type": "text", "text": text}]}
            for turn, text in enumerate(said)
        ]
        shown: list[dict[str, Any]] = []
        for image, label in zip(scene.images, scene.labels, strict=True):
            shown += [{"type": "text", "text": self._inert(f"{label}: ")}] if label else []
            shown.append({"type": "image", "image": image})
        messages[0]["content"][:0] = shown
        system = {"role": "system", "content": [{"type": "text", "text": self._inert(scene.system_prompt)}]}
        return [system, *messages] if scene.system_prompt else messages

    def _without_template(self, scene: Pictures, said: Sequence[str]) -> Any:
        """BLIP-2's own way of asking, for models from before chat templates."""
        if len(scene.images) > 1:
            raise DriveLeoError(f"hf:{self.name} has no chat template and takes one image; give --frames 1.")
        turns = (text if turn % 2 else f"Question: {text} Answer:" for turn, text in enumerate(said))
        text = " ".join([self._inert(scene.system_prompt), *turns]).strip()
        return self.processor(images=list(scene.images) or None, text=text, return_tensors="pt")

    def inputs(self, scene: Pictures, query: str | Query, answer: str | None = None) -> Any:
        query = as_query(query)
        texts = [*(text for exchange in query.history for text in exchange), query.question, answer]
        said = [self._said(scene, text) for text in texts if text is not None]
        said[0] = self._inert(scene.state) + said[0]
        if self.processor.chat_template is None:
            return self._without_template(scene, said)
        return self.processor.apply_chat_template(
            self._messages(scene, said),
            add_generation_prompt=answer is None,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"images_kwargs": self._tiling(scene.tiles_each)},
            **{"enable_thinking": scene.think} if self._switchable else {},
        )

    def answer_ids(self, answer: str, ends: Sequence[int]) -> list[int]:
        """The tokens that the template gives an answer, up to and with the end of its turn."""
        if self.opens[False]:
            return [
                *self.processor.tokenizer.encode(self._inert(answer.strip()), add_special_tokens=False),
                ends[0],
            ]
        asked, whole = (
            self.inputs(Pictures(), "?", a)["input_ids"][0].tolist() for a in (None, answer.strip())
        )
        shared = next((i for i, (a, b) in enumerate(zip(asked, whole, strict=False)) if a != b), len(asked))
        ids = [*whole[shared:], ends[0]]
        return ids[: next(index for index, token in enumerate(ids) if token in ends) + 1]
