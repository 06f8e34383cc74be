"""Bringing a run that a record of version 1 describes into today's form, as far as that can vouch for it."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from drive_leo.predictions import Prediction
from drive_leo.reasoning import split_reasoning
from drive_leo.scenes import Scene
from drive_leo.tables import clean_text
from drive_leo.workflows.predict.answering import with_final_answer
from drive_leo.workflows.predict.tasks import Method, conversation, seen


def upgraded_record(
    record: Mapping[str, Any], now: Mapping[str, Any], shown: Sequence[Scene], method: Method, dtype: str
) -> dict[str, Any] | None:
    """It knew frames by name and size, and no state or system prompt. A scene that agrees is taken on.

    The earliest had no `inputs`, and so vouch only for scenes that have not changed at all; else give None.
    """
    # One from before --dtype ran under `auto`, which another dtype must agree with.
    usual = {} if dtype == "auto" else {"dtype": "bf16" if "gpu" in record["peak_memory"] else "fp32"}
    upgraded = {**record, "model": usual | record["model"]}
    if "inputs" not in record:
        same = record["scenes"]["fingerprint"] == now["scenes"]["fingerprint"]
        return upgraded | {name: now[name] for name in ("questions", "inputs")} if same else None
    vouched = (
        clean_text(scene.id)
        for scene in shown
        if not scene.state
        and scene.system is None
        and record["inputs"].get(clean_text(scene.id)) == _by_name_and_size(scene, method, record["model"])
    )
    return upgraded | {"inputs": record["inputs"] | {name: now["inputs"][name] for name in vouched}}


def _by_name_and_size(scene: Scene, method: Method, model: Mapping[str, Any]) -> str:
    frames = [
        (
            os.path.basename(f.path),
            os.path.getsize(f.path) if os.path.isfile(f.path) else None,
            f.time,
            f.camera,
        )
        for f in seen(scene, method, model).frames
    ]
    return hashlib.sha256(json.dumps([frames, *conversation(scene, method)]).encode()).hexdigest()[:12]


def upgraded_row(row: Prediction) -> Prediction:
    """Its answer was the whole text."""
    reasoning, text, _ = split_reasoning(row.answer, whole=True)
    return with_final_answer(replace(row, answer=text, written=row.answer, reasoning=reasoning))
