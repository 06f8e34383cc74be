"""The one processor: it builds the prompts of training, prediction and the dashboard."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from PIL import Image

from drive_leo.errors import DriveLeoError
from drive_leo.media.images import Picture
from drive_leo.prompts.chat import ChatFormat, Piece
from drive_leo.prompts.frames import AnyFrame, choose_frames, frame_labels, image_of, moments, size_of
from drive_leo.prompts.markup import FrameMarkup, Framing
from drive_leo.prompts.tiling import TileGrid, cut_tiles
from drive_leo.prompts.trees import Root, Turn
from drive_leo.scenes import Frame
from drive_leo.spec import NO_PARENT, VISUAL_TOKEN, Layout, ModelSpec
from drive_leo.views import FrameView, SceneView

Grids = tuple[TileGrid, ...]


@dataclass(frozen=True)
class RootPlan:
    """A root before its pixels are read. `lead` is white space that belongs to the first question."""

    frames: tuple[AnyFrame, ...]
    grids: Grids
    ids: tuple[int, ...]
    lead: str

    @property
    def tiles(self) -> int:
        return sum(grid.tiles for grid in self.grids)


@lru_cache(maxsize=64)
def _root_ids(
    chat: ChatFormat,
    layout: Layout,
    markup: FrameMarkup,
    opening: tuple[Piece, ...],
    grids: Grids,
    labels: tuple[str, ...],
) -> tuple[tuple[int, ...], str]:
    """A root's ids and lead. A data set's clips have few shapes, so most share them."""
    pieces, lead = list(opening), ""
    if isinstance(last := pieces[-1], str):
        # A space is tokenised with the word after it, and the templates put none before an image.
        pieces[-1] = stripped = last.rstrip(" ")
        lead = last[len(stripped) :]
    for grid, label in zip(grids, labels, strict=True) if layout.tokens_per_tile else ():
        *before_tiles, closing = markup.around(grid)
        pieces += [f"{lead}{label}: "] if label else []
        for text, tokens in zip(before_tiles, grid.tokens(layout), strict=True):
            pieces += [*chat.markup(text), *[VISUAL_TOKEN] * tokens]
        pieces += [*chat.markup(closing), markup.after_labelled if label else markup.after_unlabelled]
        lead = ""
    return tuple(chat.encode(pieces)), lead


class Processor:
    def __init__(self, spec: ModelSpec, layout: Layout, chat: ChatFormat, family: Framing) -> None:
        self.spec = spec
        self.layout = layout
        self.chat = chat
        self._family = family
        self._opening = tuple(chat.opening(spec.system_prompt))

    def with_spec(self, spec: ModelSpec) -> "Processor":
        """The same model's processor under other settings."""
        return Processor(spec, self.layout, self.chat, self._family)

    def plan(self, frames: Sequence[AnyFrame], *, last_only: bool = False) -> RootPlan:
        """Choose a scene's frames and lay out its root, reading only the images' headers."""
        chosen = choose_frames(frames, self.spec.frames)
        if self.spec.architecture == "rose" and len(chosen) > self.spec.rose.max_frames:
            raise DriveLeoError(
                f"{len(chosen)} frames are chosen, but this ROSE takes {self.spec.rose.max_frames}; "
                "lower frames."
            )
        budget = max(1, self.spec.max_tiles // max(len(chosen), 1))
        if last_only and chosen:
            chosen = tuple(moments(chosen)[-1])
        grids = tuple(self._family.grid(self.spec, self.layout, size_of(each), budget) for each in chosen)
        if self.spec.motion and (len(set(grids)) > 1 or len({each.camera for each in chosen}) > 1):
            raise DriveLeoError(
                "A model with motion compares each frame with the one before, and these differ in camera or "
                "shape; give it frames of one camera."
            )
        labels = frame_labels(chosen) if self.spec.frame_labels else [""] * len(chosen)
        return self._laid_out(chosen, grids, tuple(labels))

    def _laid_out(self, frames: tuple[AnyFrame, ...], grids: Grids, labels: tuple[str, ...]) -> RootPlan:
        ids, lead = _root_ids(self.chat, self.layout, self._family.markup, self._opening, grids, labels)
        return RootPlan(frames, grids, ids, lead)

    def root(self, plan: RootPlan) -> Root:
        size = self.layout.tile_size
        cut = [cut_tiles(image_of(f), g, size) for f, g in zip(plan.frames, plan.grids, strict=True)]
        tiles = [tile for frame in cut for tile in frame]
        stacked = np.stack(tiles) if len({tile.shape for tile in tiles}) == 1 else tiles
        return Root(
            plan.ids,
            stacked if tiles else np.zeros((0, 3, size, size), np.uint8),
            [index for index, frame in enumerate(cut) for _ in frame],
            self._family.positions(plan.ids, plan.grids, self.layout),
        )

    def blank_root(self) -> Root:
        """One black tile, for a rank that must run the whole model but has nothing to learn from."""
        size = self.layout.tile_size, self.layout.tile_size
        grid = self._family.grid(self.spec.model_copy(update={"tiling": "none"}), self.layout, size, 1)
        return self.root(self._laid_out((Picture(Image.new("RGB", size)),), (grid,), ("",)))

    def turn(self, lead: str, question: str, answer: str, parent: int = NO_PARENT) -> Turn:
        asked = self.chat.question(question, lead=lead, follows_answer=parent != NO_PARENT)
        return Turn(asked, self.chat.answer(answer), parent)

    def prompt(self, lead: str, question: str, history: Sequence[tuple[str, str]] = ()) -> list[int]:
        """What follows the root when a question is asked: the same tokens that training puts there."""
        ids: list[int] = []
        for index, (asked, answered) in enumerate(history):
            turn = self.turn(lead, asked, answered, parent=index - 1)
            ids += [*turn.question, *turn.answer]
        return ids + self.chat.question(question, lead=lead, follows_answer=bool(history))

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

    def view(self, frames: Sequence[AnyFrame]) -> SceneView:
        plan = self.plan(frames)
        views = []
        for frame, grid in zip(plan.frames, plan.grids, strict=True):
            (width, height), boxes = grid.canvas(self.layout.tile_size)
            shares = tuple((a / width, b / height, c / width, d / height) for a, b, c, d in boxes)
            named = Frame(frame.path, frame.time, frame.camera)
            views.append(FrameView(named, shares, grid.tiles, sum(grid.tokens(self.layout)), (width, height)))
        return SceneView(tuple(views), len(plan.ids), self.spec.context)

    def count_tokens(self, question: str, answer: str | None = None) -> int:
        """What a first question, and its answer if given, add to a scene's tokens."""
        return len(self.prompt("", question)) + (0 if answer is None else len(self.chat.answer(answer)))
