"""Questions for nuScenes: NuScenes-QA's, or ones derived by rule from the annotated boxes."""

import math
from collections.abc import Sequence
from typing import Any

from drive_leo.scenes import Question
from drive_leo.storage.files import StrPath, read_json

from ..common.questions import check_question, given_answers
from ..common.records import Record, Text, parse_record
from ..common.results import BadInput

RANGE_METRES = 40
_BARELY_VISIBLE = "v0-40"
_KINDS = {
    "pedestrian": "pedestrians",
    "car": "cars",
    "truck": "trucks",
    "bus": "buses",
    "bicycle": "bicycles",
    "trafficcone": "traffic cones",
}
_COUNTED = ("pedestrian", "car")
_MOTION = {"vehicle.moving": True, "vehicle.stopped": False, "vehicle.parked": False}


class _Entry(Record):
    sample_token: str
    question: Text
    answer: Text | None = None
    template_type: Text | None = None


class _File(Record):
    questions: list[Any]


def read_nuscenes_qa(files: Sequence[StrPath], bad: BadInput) -> dict[str, list[Question]]:
    """Each sample's questions, with the ids `<sample>_<n>`."""
    by_sample: dict[str, list[Question]] = {}
    for file in files:
        entries, stored = [], read_json(file)
        with bad.guard(str(file)):
            entries = parse_record(_File, stored, "NuScenes-QA").questions
        for number, record in enumerate(entries, 1):
            with bad.guard(f"{file}, question {number}"):
                entry = parse_record(_Entry, record, "NuScenes-QA")
                asked = by_sample.setdefault(entry.sample_token, [])
                name, answers = f"{entry.sample_token}_{len(asked)}", given_answers([entry.answer or ""])
                asked.append(check_question(Question(name, entry.question, answers, entry.template_type)))
    return by_sample


def _in_view(tables: Any, sample: dict[str, Any], cameras: Sequence[str]) -> list[dict[str, Any]]:
    """The annotations that the cameras show, nearest first."""
    distances = {}
    for camera in cameras:
        for box in tables.get_sample_data(sample["data"][camera])[1]:
            distances[box.token] = math.hypot(box.center[0], box.center[2])
    near = sorted(
        (token for token in distances if distances[token] <= RANGE_METRES), key=distances.__getitem__
    )
    hidden = {level["token"] for level in tables.visibility if level["level"] == _BARELY_VISIBLE}
    annotations = (tables.get("sample_annotation", token) for token in near)
    return [annotation for annotation in annotations if annotation["visibility_token"] not in hidden]


def derived_questions(tables: Any, sample: dict[str, Any], cameras: Sequence[str]) -> list[Question]:
    seen = _in_view(tables, sample, cameras)
    place = f"within {RANGE_METRES} metres {'ahead' if len(cameras) == 1 else 'around you'}"
    asked = []
    for kind, plural in _KINDS.items():
        count = sum(kind in annotation["category_name"].split(".") for annotation in seen)
        asked.append((f"any-{kind}", "exist", f"Can you see any {plural} {place}?", "yes" if count else "no"))
        if kind in _COUNTED:
            asked.append((f"count-{kind}", "count", f"How many {plural} can you see {place}?", str(count)))
    car = next((annotation for annotation in seen if "car" in annotation["category_name"].split(".")), None)
    states = [tables.get("attribute", token)["name"] for token in car["attribute_tokens"]] if car else []
    for moving in [_MOTION[state] for state in states if state in _MOTION][:1]:
        question = f"Is the nearest car that you can see {place} moving?"
        asked.append(("nearest-car-moving", "status", question, "yes" if moving else "no"))
    return [
        Question(f"{sample['token']}_{name}", text, (answer,), category, source="derived")
        for name, category, text, answer in asked
    ]
