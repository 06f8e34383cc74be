"""A scene as other trainers' samples, which show their models all that ours would be shown."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drive_leo.boxes import find_boxes
from drive_leo.media.images import image_size
from drive_leo.prompts.frames import frame_labels, state_text
from drive_leo.prompts.turns import Anchor, BoxStyle, ShownFrame
from drive_leo.reasoning import CLOSING, OPENING
from drive_leo.scenes import Question, Scene
from drive_leo.storage.digests import digest_of
from drive_leo.tables import clean_text

from ..common.details import DETAILS_KEY, TurnDetails, details_of

# Other trainers would take one that was typed for a place to put a picture or a box.
_PLACEHOLDER = re.compile(r"<(image|video|audio|bbox|ref-object)>")
# A text with none of these is read back as it was written.
_MAY_BE_MARKUP = re.compile(r"[<{]|bbox_2d")


def turn_digest(question: str, answer: str) -> str:
    return digest_of([clean_text(question), clean_text(answer)])[:8]


def _conversations(scene: Scene) -> Iterator[list[tuple[int, Question]]]:
    """The path from a first question to each last one. Questions that are independent stay apart."""
    placed = {question.id: (place, question) for place, question in enumerate(scene.questions)}
    parents = {question.parent for question in scene.questions}
    for name in [name for name in placed if name not in parents]:
        path = [placed[name]]
        while (parent := path[-1][1].parent) is not None:
            path.append(placed[parent])
        yield path[::-1]
    if not placed:
        yield []


def _written(text: str, scene: Scene, internvl: bool) -> str:
    """InternVL has boxes in thousandths, and LLaVA in shares of the picture."""
    text = _PLACEHOLDER.sub(r"< \1 >", text)
    if not (scene.frames and find_boxes(text)):
        return text
    sizes = (image_size(frame.path) for frame in scene.frames)
    anchor = Anchor("", tuple(ShownFrame(n, size, size) for n, size in enumerate(sizes)), len(scene.frames))
    if internvl:
        return "".join(BoxStyle().write(anchor, text))
    parts = BoxStyle("[{}, {}, {}, {}]").write(anchor, text)
    parts[1::2] = (re.sub(r"-?\d+(?=,|\]$)", lambda v: f"{int(v[0]) / 1000:.3f}", box) for box in parts[1::2])
    return "".join(parts)


def _lead(scene: Scene, internvl: bool) -> str:
    several_cameras = len({frame.camera for frame in scene.frames}) > 1
    labels = frame_labels(scene.frames, named=internvl or several_cameras)
    return "".join(f"{label}{': ' * bool(label)}<image>\n" for label in labels) + state_text(scene.state)


def samples_of(scene: Scene, images: list[str], folder: Path, internvl: bool) -> Iterator[dict[str, Any]]:
    """`images` are the frames' paths from `folder`."""
    shared: dict[str, Any] = {"image": images[0] if len(images) == 1 else images} if images else {}
    if internvl and images:
        widths, heights = zip(*(image_size(frame.path) for frame in scene.frames), strict=True)
        single = {"width": widths[0], "height": heights[0]}
        shared |= single if len(images) == 1 else {"width_list": widths, "height_list": heights}
    # LLaVA's own code knows no system turn. LLaMA-Factory and ms-swift read either.
    opening = [{"from": "system", "value": scene.system}] if scene.system and internvl else []
    shared |= {"system": scene.system} if scene.system and not internvl else {}
    details, lead = details_of(scene, str(folder)), _lead(scene, internvl)
    for path in _conversations(scene):
        details.scene, details.turns, messages = scene.id, [], list[dict[str, Any]]()
        for place, q in path:
            answer = (*q.answers, "")[0]
            reasoned = f"{OPENING}\n{q.reasoning}\n{CLOSING}\n\n{answer}" if q.reasoning else answer
            asked, said = (_written(text, scene, internvl) for text in (q.question, reasoned))
            messages += [
                {"from": "human", "value": (asked := lead * (not messages) + asked)},
                {"from": "gpt", "value": said} | ({} if q.learn else {"loss": False}),
            ]
            turn = TurnDetails.of(q, place, ("learn",))
            turn.more_answers = list(q.answers[1:])
            if any(_MAY_BE_MARKUP.search(t) or clean_text(t) != t for t in (q.question, reasoned)):
                turn.question, turn.written = q.question, turn_digest(asked, said)
                turn.answer = answer if q.answers else None
            details.turns.append(turn)
        last = path[-1][1].id if path else scene.id
        yield {
            "id": last if last.startswith(scene.id) else f"{scene.id}_{last}",
            **shared,
            "conversations": opening + messages,
            DETAILS_KEY: details.model_dump(exclude_defaults=True),
        }
