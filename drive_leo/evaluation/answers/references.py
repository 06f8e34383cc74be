"""A question that is to be scored, with its right answers."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from drive_leo.evaluation.answers.kinds import kind_of
from drive_leo.evaluation.metrics.rules import final_references
from drive_leo.predictions import Key, key_of
from drive_leo.scenes import Frame, Scene

_LONGEST_QUOTE = 200


@dataclass(frozen=True, slots=True)
class Reference:
    """`answers` holds final answers, without their reasoning. `state` is the scene's.

    `picture` is the last that another tool's file names, whether or not it is to be had among the `frames`.
    """

    key: Key
    question: str
    answers: tuple[str, ...]
    kind: str
    frames: tuple[Frame, ...]
    tags: tuple[int, ...] = ()
    source: str | None = None
    state: Mapping[str, Any] | None = None
    picture: str = ""


@dataclass(frozen=True)
class References:
    """`unscored` holds the questions that have no reference answer.

    `held` says that they stood beside a model's answers, so that their ids may mean nothing to another file.
    """

    path: str
    items: list[Reference]
    unscored: list[Key]
    held: bool = False

    @cached_property
    def fingerprint(self) -> str:
        """The same for a scene file and for the table that it was prepared from."""
        texts = sorted((item.key, item.question, sorted(set(item.answers))) for item in self.items)
        return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]


def scene_references(scenes: Iterable[Scene]) -> list[Reference]:
    """Every question of the scenes. An answer that is not to be learnt may be wrong, and is no reference."""
    return [
        Reference(
            key_of(scene.id, q.id),
            q.question,
            final_references(q.answers) if q.learn else (),
            q.category or kind_of(q.question),
            scene.frames,
            q.tags,
            q.source,
            scene.state,
        )
        for scene in scenes
        for q in scene.questions
    ]


def quoted(text: str) -> str:
    """For a message. Ids often differ only at one end, so a long text loses its middle."""
    half = _LONGEST_QUOTE // 2
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:half]}…{text[-half:]}")


def named_question(item: Reference) -> str:
    return f"question {quoted(item.key[1])} in scene {quoted(item.key[0])}, {quoted(item.question)}"
