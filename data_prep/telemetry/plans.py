"""What a track gives a scene: its state, and questions on where the car goes next."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from drive_leo.progress import counted, notify
from drive_leo.scenes import Question, Reading, Scene

from .track import PLAN_SECONDS, WAYPOINT_SECONDS, Ahead, Track

PLAN, MANOEUVRE = "plan", "manoeuvre"
PLAN_QUESTION = (
    "Where will the car be over the next 3 s? Give six waypoints 0.5 s apart, as [(x, y), ...] in metres, "
    "with x forward and y left."
)
MANOEUVRE_QUESTION = "What will the car do over the next 3 s?"
_READING_SECONDS, _MOST_READINGS = 0.25, 40
_TURN_DEGREES, _BEND_DEGREES, _COMMAND_METRES = 25, 8, 2
_STANDING_MPS = 0.3


def manoeuvre(ahead: Ahead) -> str:
    """In few and fixed words, so that answers can be matched."""
    points = ahead.waypoints
    if max(math.hypot(*point) for point in points) < 0.5:
        return "Stay stopped."
    if points[-1][0] < 0 and abs(ahead.turn) < 90:
        return "Reverse."
    side = "left" if ahead.turn > 0 else "right"
    way = f"{'Turn' if abs(ahead.turn) > _TURN_DEGREES else 'Bear'} {side}"
    first, last = math.hypot(*points[0]) / WAYPOINT_SECONDS, math.dist(*points[-2:]) / WAYPOINT_SECONDS
    if last < _STANDING_MPS:
        pace = "coming to a stop"
    elif first < min(2 * _STANDING_MPS, last / 2):
        pace = "moving off"
    elif abs(last - first) > max(1, 0.15 * first):
        pace = "slowing down" if last < first else "speeding up"
    else:
        pace = "at a steady speed"
    return f"{way if abs(ahead.turn) > _BEND_DEGREES else 'Go straight'}, {pace}."


def command(ahead: Ahead) -> str:
    """As planners on nuScenes derive it, from how far to the side the last waypoint lies."""
    side = ahead.waypoints[-1][1]
    return "go straight" if abs(side) < _COMMAND_METRES else f"turn {'left' if side > 0 else 'right'}"


def plan_questions(ahead: Ahead, prefix: str = "") -> tuple[Question, Question]:
    path = ", ".join(f"({x:.2f}, {y:.2f})" for x, y in ahead.waypoints)
    return (
        Question(prefix + PLAN, PLAN_QUESTION, (f"[{path}]",), PLAN, source="derived"),
        Question(prefix + MANOEUVRE, MANOEUVRE_QUESTION, (manoeuvre(ahead),), MANOEUVRE, source="derived"),
    )


@dataclass
class Driving:
    """Gives scenes their state, and their plan and command if asked, and counts those that lack one."""

    plan: bool = False
    command: bool = False
    lacking: Counter[str] = field(default_factory=Counter)

    def add(self, scene: Scene, track: Track | None, now: float, prefix: str = "") -> Scene:
        """`now` is the track's time at the scene's last frame."""
        state = track.state_at(now) if track else {}
        ahead = track.ahead(now) if track and (self.plan or self.command) else None
        self.lacking["state"] += not state
        self.lacking["future"] += (self.plan or self.command) and not ahead
        if ahead and self.command:
            state["command"] = command(ahead)
        return replace(
            scene,
            questions=scene.questions + (plan_questions(ahead, prefix) if ahead and self.plan else ()),
            state=state or None,
            telemetry=_readings(scene, track, now) if track else (),
        )

    def report(self) -> None:
        if count := self.lacking["state"]:
            notify(f"No state for {counted(count, 'scene')}, since no samples lead up to the last frame.")
        if count := self.lacking["future"]:
            what = " or ".join(["plan"] * self.plan + ["command"] * self.command)
            notify(
                f"No {what} for {counted(count, 'scene')}, since the positions end or have a gap within "
                f"{PLAN_SECONDS:g} s of the last frame."
            )


def _readings(scene: Scene, track: Track, now: float) -> tuple[Reading, ...]:
    """A reading with an empty state marks a gap, so that none is shown in its place."""
    first, last = scene.frames[0].time, scene.frames[-1].time
    count = min(_MOST_READINGS, math.ceil((last - first) / _READING_SECONDS))
    times = [round(first + (last - first) * place / count, 3) for place in range(count + 1)] if count else []
    readings = tuple(Reading(time, track.state_at(now + time - last)) for time in times)
    return readings if any(reading.state for reading in readings) else ()
