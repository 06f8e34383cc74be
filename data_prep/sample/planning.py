"""The sample's clips with all else that a scene can hold: a state, a plan, reasoning and a box."""

from dataclasses import replace
from itertools import product

import numpy as np

from drive_leo.boxes import box_text
from drive_leo.scenes import Question, Scene

from ..telemetry.plans import Driving
from ..telemetry.track import PLAN_SECONDS, Series, Track
from .canvas import FOCAL, HORIZON, WIDTH
from .drives import CAMERA_HEIGHT, CLIP_SECONDS, LANE, Actor, Drive, exchanges
from .shapes import VEHICLE_SIZES

_MOVING_OFF_MPS2 = 1.5


def _track(drive: Drive) -> Track:
    """After the clip, the car goes on gaining or losing speed as it did, or moves off at a green light."""
    first, last = drive.speeds
    times = np.arange(10 * (CLIP_SECONDS + PLAN_SECONDS) + 1) / 10
    speeds = np.maximum(0, first + (last - first) * times / CLIP_SECONDS)
    if drive.signal and drive.signal[1] == "green" and not last:
        speeds += _MOVING_OFF_MPS2 * np.maximum(0, times - CLIP_SECONDS)
    driven = np.concatenate([[0], np.cumsum((speeds[1:] + speeds[:-1]) / 2 * np.diff(times))])
    return Track(Series(times, driven + 0j), Series(times, 0 * times), Series(times, speeds))


def _box(vehicle: Actor) -> str:
    half, end, roof = VEHICLE_SIZES[vehicle.kind]
    corners = list(product((-half, half), (0, roof), (vehicle.z - end, vehicle.z + end)))
    across = [WIDTH / 2 + FOCAL * (vehicle.x + side - LANE) / z for side, _, z in corners]
    down = [HORIZON - FOCAL * (height - CAMERA_HEIGHT) / z for _, height, z in corners]
    return box_text((round(min(across)), round(min(down)), round(max(across)), round(max(down))))


def planning_scene(clip: Scene, drive: Drive) -> Scene:
    scene = Driving(plan=True).add(replace(clip, questions=()), _track(drive), CLIP_SECONDS, f"{clip.id}-")
    plan, manoeuvre = scene.questions
    _, _, action, _ = next(exchanges(drive))
    reasoning = f"My speed is {drive.speeds[1]:g} m/s, and the road is straight. {action}"
    questions = [plan, replace(manoeuvre, reasoning=reasoning)]
    vehicles = [actor for actor in drive.actors if actor.kind in VEHICLE_SIZES]
    if nearest := min(vehicles, key=lambda actor: actor.z, default=None):
        text = f"Where is the {nearest.colour} {nearest.kind}? Give its box."
        questions.append(Question(f"{clip.id}-box", text, (_box(nearest),), "box", source="derived"))
    return replace(scene, questions=tuple(questions))
