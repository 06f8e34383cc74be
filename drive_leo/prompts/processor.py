"""The one processor: it builds the prompts of training, prediction and the dashboard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.media.images import Picture
from drive_leo.prompts.chat import ChatFormat, Piece
from drive_leo.prompts.frames import (
    AnyFrame,
    choose_frames,
    frame_labels,
    image_of,
    moments,
    seconds,
    size_of,
    state_text,
    videos,
)
from drive_leo.prompts.markup import FrameMarkup, Framing
from drive_leo.prompts.tiling import Size, TileGrid, Video, WholeFrame, cut_tiles, in_pairs
from drive_leo.prompts.trees import Root, Turn
from drive_leo.prompts.turns import Anchor, ShownFrame
from drive_leo.reasoning import OPENING, split_reasoning
from drive_leo.scenes import Frame, Scene
from drive_leo.spec import NO_PARENT, VISUAL_TOKEN, Layout, ModelSpec
from drive_leo.views import FrameView, SceneView


@dataclass(frozen=True)
class Shot:
    """What stands in the prompt under one label: a frame, or one camera's video. `size` is a frame's."""

    frames: Sequence[AnyFrame]
    size: Size
    grid: TileGrid
    label: str = ""

    def cut(self, tile_size: int) -> Sequence[NDArray[np.uint8]]:
        cut = [cut_tiles(image_of(frame), self.grid, tile_size) for frame in self.frames]
        if isinstance(self.grid, Video):
            return [np.concatenate([first[0], second[0]]) for first, second in in_pairs(cut)]
        return list(cut[0])


@dataclass(frozen=True)
class RootPlan:
    """A root before its pixels are read."""

    shots: Sequence[Shot]
    ids: tuple[int, ...]
    anchor: Anchor

    @property
    def frames(self) -> tuple[AnyFrame, ...]:
        return tuple(frame for shot in self.shots for frame in shot.frames)

    @property
    def grids(self) -> list[TileGrid]:
        return [shot.grid for shot in self.shots]

    @property
    def lead(self) -> Anchor:
        return self.anchor

    @property
    def tiles(self) -> int:
        return sum(shot.grid.tiles for shot in self.shots)


@lru_cache(maxsize=64)
def _render(
    chat: ChatFormat,
    layout: Layout,
    markup: FrameMarkup,
    system: str,
    shots: tuple[tuple[TileGrid, str], ...],
    state: str,
) -> tuple[tuple[int, ...], str]:
    """All that a scene puts before the model, as ids, and the white space that is left to a question.

    A data set's clips have few shapes, so most share them.
    """
    pieces: list[Piece] = list(_opening(chat, system))
    lead = ""
    if isinstance(last := pieces[-1], str):
        # A space is tokenised with the word after it, and the templates put none before an image.
        pieces[-1] = stripped = last.rstrip(" ")
        lead = last[len(stripped) :]
    for grid, label in shots if layout.tokens_per_tile else ():
        *before_tiles, closing = markup.around(grid)
        pieces += [f"{lead}{label}: "] if label else []
        for text, tokens in zip(before_tiles, grid.tokens(layout), strict=True):
            pieces += [*chat.markup(text), *[VISUAL_TOKEN] * tokens]
        pieces += [*chat.markup(closing), markup.after_labelled if label else markup.after_unlabelled]
        lead = ""
    if state:
        pieces, lead = [*pieces, lead + state], ""
    return tuple(chat.encode(pieces)), lead


@lru_cache(maxsize=64)
def _opening(chat: ChatFormat, system: str) -> tuple[Piece, ...]:
    return tuple(chat.opening(system))


class Processor:
    def __init__(self, spec: ModelSpec, layout: Layout, chat: ChatFormat, family: Framing) -> None:
        self.spec = spec
        self.layout = layout
        self.chat = chat.thinking(spec.think)
        self._family = family
        _opening(self.chat, spec.system_prompt)  # A template that has no place for it is refused at once.

    def with_spec(self, spec: ModelSpec) -> "Processor":
        """The same model's processor under other settings."""
        if spec.think and not self.spec.think:
            self.check_can_think()
        return Processor(spec, self.layout, self.chat, self._family)

    def check_can_think(self) -> None:
        """For a model that has not been trained here to reason."""
        if not self.chat.can_think:
            raise DriveLeoError(
                f"{self.spec.base} has not learnt to reason; leave out --think, choose a base that has, such "
                "as qwen3.5-0.8b, or train it on questions that have reasoning."
            )

    def plan(self, scene: Scene | Sequence[AnyFrame], *, last_only: bool = False) -> RootPlan:
        """Choose a scene's frames and lay out its root, reading only the images' headers."""
        frames: Sequence[AnyFrame] = scene.frames if isinstance(scene, Scene) else scene
        chosen = choose_frames(frames, self.spec.frames)
        if self.spec.architecture == "rose" and len(chosen) > self.spec.rose.max_frames:
            raise DriveLeoError(
                f"{len(chosen)} frames are chosen, but this ROSE takes {self.spec.rose.max_frames}; "
                "lower frames."
            )
        budget = max(1, self.spec.max_tiles // max(len(chosen), 1))
        if last_only and chosen:
            chosen = tuple(moments(chosen)[-1])
        shots = (self.spec.video and self._videos(chosen, budget)) or self._stills(chosen, budget)
        if self.spec.motion and len({(shot.grid, shot.frames[0].camera) for shot in shots}) > 1:
            raise DriveLeoError(
                "A model with motion compares each frame with the one before, and these differ in camera or "
                "shape; give it frames of one camera."
            )
        system, state = (scene.system, scene.state) if isinstance(scene, Scene) else (None, None)
        ids, lead = self._rendered(shots, system, state)
        numbers = {id(frame): number for number, frame in enumerate(frames)}
        shown = tuple(
            ShownFrame(numbers[id(frame)], shot.size, shot.grid.canvas(self.layout.tile_size)[0])
            for shot in shots
            for frame in shot.frames
        )
        return RootPlan(shots, ids, Anchor(lead, shown, len(frames), last_only))

    def _stills(self, chosen: Sequence[AnyFrame], budget: int) -> list[Shot]:
        labels = frame_labels(chosen, named=self.spec.frame_labels, timed=self.spec.frame_times)
        return [self._shot([frame], budget, label) for frame, label in zip(chosen, labels, strict=True)]

    def _videos(self, chosen: Sequence[AnyFrame], budget: int) -> list[Shot]:
        cameras = videos(chosen)
        named = self.spec.frame_labels and len(cameras) > 1
        return [
            self._shot(frames, budget, frames[0].camera * named, seconds([chosen[0], *frames])[1:])
            for frames in cameras
        ]

    def _shot(self, frames: Sequence[AnyFrame], budget: int, label: str, times: Sequence[float] = ()) -> Shot:
        size = size_of(frames[0])
        return Shot(frames, size, self._family.grid(self.spec, self.layout, size, budget, times), label)

    def _rendered(
        self, shots: Sequence[Shot], system: str | None = None, state: Mapping[str, Any] | None = None
    ) -> tuple[tuple[int, ...], str]:
        shapes, system = tuple((shot.grid, shot.label) for shot in shots), system or self.spec.system_prompt
        return _render(self.chat, self.layout, self._family.markup, system, shapes, state_text(state))

    def root(self, plan: RootPlan) -> Root:
        size = self.layout.tile_size
        cut = [shot.cut(size) for shot in plan.shots]
        tiles = [tile for shot in cut for tile in shot]
        stacked = np.stack(tiles) if len({tile.shape for tile in tiles}) == 1 else tiles
        return Root(
            plan.ids,
            stacked if tiles else np.zeros((0, 3, size, size), np.uint8),
            [index for index, shot in enumerate(cut) for _ in shot],
            self._family.positions(plan.ids, plan.grids, self.layout),
        )

    def blank_root(self) -> Root:
        """One black tile, for a rank that must run the whole model but has nothing to learn from."""
        size = self.layout.tile_size, self.layout.tile_size
        grid = self._family.grid(self.spec.model_copy(update={"tiling": "none"}), self.layout, size, 1)
        shots = [Shot([Picture(Image.new("RGB", size))], size, grid)]
        return self.root(RootPlan(shots, self._rendered(shots)[0], Anchor()))

    def _asked(self, anchor: Anchor, question: str, follows_answer: bool, before_thought: bool) -> list[int]:
        parts = self._family.boxes.write(anchor, question)
        return self.chat.question(
            *parts, lead=anchor.lead, follows_answer=follows_answer, before_thought=before_thought
        )

    def turn(
        self,
        anchor: Anchor,
        question: str,
        answer: str,
        parent: int = NO_PARENT,
        reasoning: str | None = None,
    ) -> Turn:
        """Without `reasoning`, a think block that opens the answer is taken for it."""
        anchor = anchor or Anchor()
        if answer.lstrip().startswith(OPENING) and (parts := split_reasoning(answer, whole=True)).ended:
            reasoning, answer = reasoning or parts.reasoning, parts.answer
        follows, said = parent != NO_PARENT, self._family.boxes.write(anchor, answer)
        plain = Turn(self._asked(anchor, question, follows, False), self.chat.answer(*said), parent)
        if not self.chat.thinks and not (reasoning or "").strip():
            return plain
        reasoned = self.chat.reasoned_answer(self._family.boxes.write(anchor, reasoning or ""), said)
        asked, recalled = self._asked(anchor, question, follows, True), [*plain.question, *plain.answer]
        return Turn(asked, self.chat.thought_opening() + reasoned, parent, recalled=recalled)

    def prompt(self, anchor: Anchor, question: str, history: Sequence[tuple[str, str]] = ()) -> list[int]:
        """What follows the root when a question is asked: the same tokens that training puts there."""
        anchor = anchor or Anchor()
        ids: list[int] = []
        for index, (asked, answered) in enumerate(history):
            turn = self.turn(anchor, asked, answered, parent=index - 1)
            ids += turn.recalled or [*turn.question, *turn.answer]
        ids += self._asked(anchor, question, bool(history), self.chat.thinks)
        return ids + self.chat.thought_opening() if self.chat.thinks else ids

    def answer_ids(self, anchor: Anchor, answer: str) -> list[int]:
        """What follows a prompt if the model gives this answer with no reasoning."""
        said = self._family.boxes.write(anchor, answer)
        return self.chat.reasoned_answer((), said) if self.chat.thinks else self.chat.answer(*said)

    def in_pixels(self, anchor: Anchor, text: str, *, partial: bool = False) -> str:
        """What the model wrote, with its boxes as `drive_leo.boxes` has them. `partial` text may go on."""
        return self._family.boxes.read(anchor, text, partial=partial)

    def answer_budget(self, used: int) -> int:
        """The most tokens that may be written after `used` of root and prompt."""
        spare = max(0, self.spec.context - used - self.spec.max_new_tokens)
        return self.spec.max_new_tokens + min(spare, self.spec.reasoning_tokens * self.chat.reasons)

    def check_fit(self, root: int, prompt: int = 0, answer: int = 0, question: str | None = None) -> None:
        """Refuse a path that overruns the context, with the arithmetic."""
        if root + prompt + answer <= self.spec.context:
            return
        if question is None:
            raise DriveLeoError(
                f"The frames and system prompt take {root:,} tokens, over the context of "
                f"{self.spec.context:,}; lower frames or max_tiles."
            )
        shown = question if len(question) <= 50 else question[:47] + "..."
        raise DriveLeoError(
            f"The question {shown!r} does not fit: {root:,} tokens of frames and system prompt + {prompt:,} "
            f"of question and earlier turns + {answer:,} of answer = {root + prompt + answer:,}, over the "
            f"context of {self.spec.context:,}; shorten it, or lower frames, max_tiles or max_new_tokens."
        )

    def view(self, scene: Scene | Sequence[AnyFrame]) -> SceneView:
        plan = self.plan(scene)
        views = []
        for shot in plan.shots:
            grid, tokens = shot.grid, sum(shot.grid.tokens(self.layout))
            tiles = WholeFrame(grid.columns, grid.rows).tiles if isinstance(grid, Video) else grid.tiles
            (width, height), boxes = grid.canvas(self.layout.tile_size)
            shares = tuple((a / width, b / height, c / width, d / height) for a, b, c, d in boxes)
            for index, frame in enumerate(shot.frames):
                # A video's frames share its tokens.
                own = len(range(index, tokens, len(shot.frames)))
                named = Frame(frame.path, frame.time, frame.camera)
                views.append(FrameView(named, shares, tiles, own, (width, height)))
        views.sort(key=lambda view: view.frame.time)
        return SceneView(tuple(views), len(plan.ids), self.spec.context)

    def count_tokens(self, question: str, answer: str | None = None) -> int:
        """What a first question, and its answer if given, add to a scene's tokens."""
        return len(
            self.prompt(Anchor(), question) if answer is None else self.turn(Anchor(), question, answer)
        )
