"""The sample's drives. Pictures and answers both follow from these, so the answers are true."""

from collections.abc import Iterator
from dataclasses import dataclass

CLIP_SECONDS = 4
LANE = 1.8
CAMERA_HEIGHT = 1.5
CROSSING = 9.0
_VEHICLES = ("car", "van", "bus")


@dataclass(frozen=True)
class Actor:
    """Its place in the last frame, from the road's centre and the camera, and its speed in m/s."""

    kind: str
    colour: str
    x: float
    z: float
    across: float = 0.0
    along: float = 0.0

    def place(self, time: float) -> tuple[float, float]:
        return self.x - self.across * (CLIP_SECONDS - time), self.z - self.along * (CLIP_SECONDS - time)


@dataclass(frozen=True)
class Drive:
    """`speeds` and `signal` give the first and last frame's. A drive with `topics` is for evaluation."""

    name: str
    lighting: str
    speeds: tuple[float, float]
    actors: tuple[Actor, ...]
    signal: tuple[str, str] | None = None
    town: bool = True
    topics: tuple[str, ...] = ()

    def position(self, time: float) -> float:
        """The camera's z, which is 0 in the last frame."""
        first, last = self.speeds
        left = CLIP_SECONDS - time
        return -left * (last + (first - last) * left / (2 * CLIP_SECONDS))


def _walker(colour: str, x: float, across: float, z: float = CROSSING) -> Actor:
    return Actor("pedestrian", colour, x, z, across)


def _ahead(kind: str, colour: str, z: float, speed: float) -> Actor:
    return Actor(kind, colour, LANE, z, along=speed)


def _oncoming(kind: str, colour: str, z: float, speed: float = 8.0) -> Actor:
    # One that waits creeps, which is what turns it to face the camera.
    return Actor(kind, colour, -LANE, z, along=-max(speed, 0.01))


_CONES = tuple(Actor("cone", "orange", max(0.6, 3.4 - 0.7 * k), 6.5 + 1.7 * k) for k in range(9))

DRIVES = (
    Drive(
        "red-light-crossing",
        "day",
        (4, 0),
        (
            _walker("red", 3.0, 1.2),
            _walker("yellow", 0.2, 1.1, CROSSING + 0.9),
            _oncoming("bus", "red", 33, 0),
        ),
        signal=("red", "red"),
        topics=("action", "signal", "pedestrians", "direction", "daylight"),
    ),
    Drive(
        "sunset-following",
        "sunset",
        (9, 9),
        (_ahead("car", "red", 9, 6), _oncoming("car", "white", 17), _oncoming("van", "blue", 42)),
        topics=("action", "lead", "gap", "pedestrians", "signal"),
    ),
    Drive(
        "night-light-turns-green",
        "night",
        (0, 0),
        (_oncoming("car", "white", 29, 0), _oncoming("bus", "red", 38, 0)),
        signal=("red", "green"),
        topics=("signal", "change", "daylight", "pedestrians", "moving"),
    ),
    Drive(
        "country-road",
        "day",
        (14, 14),
        (_ahead("car", "blue", 17, 16), _oncoming("van", "white", 24, 12)),
        town=False,
        topics=("setting", "lead", "gap", "cyclist", "moving"),
    ),
    Drive(
        "roadworks",
        "overcast",
        (7, 1),
        (*_CONES, Actor("van", "yellow", 2.3, 25), _oncoming("car", "green", 14, 5)),
        topics=("action", "cones", "pedestrians", "signal", "setting"),
    ),
    Drive(
        "cyclist-at-junction",
        "sunset",
        (0, 0),
        (Actor("cyclist", "green", 0.2, CROSSING - 0.6, -1.6), _oncoming("car", "blue", 29, 0)),
        signal=("red", "red"),
        topics=("cyclist", "direction", "signal", "change", "moving"),
    ),
    Drive("green-light", "day", (5, 5), (_ahead("car", "white", 14, 6),), signal=("green", "green")),
    Drive("night-crossing", "night", (3, 0), (_walker("orange", 0.8, -1.2),), signal=("amber", "red")),
    Drive("behind-a-bus", "overcast", (8, 5), (_ahead("bus", "red", 14, 4), _oncoming("car", "grey", 20))),
    Drive("country-sunset", "sunset", (13, 13), (_ahead("car", "yellow", 10, 10),), town=False),
    Drive("country-roadworks", "day", (8, 2), _CONES, town=False),
    Drive(
        "cyclist-crossing",
        "day",
        (2, 0),
        (Actor("cyclist", "blue", 3.2, CROSSING, 1.6), _oncoming("van", "orange", 30, 0)),
        signal=("red", "red"),
    ),
)

Exchange = tuple[str, str, str, str]
"""A topic, its question, a full answer and a short one."""


def _yes_or_no(topic: str, question: str, truth: bool, if_so: str, if_not: str) -> Exchange:
    return topic, question, f"Yes, {if_so}." if truth else f"No, {if_not}.", "Yes." if truth else "No."


def _action(drive: Drive, lead: Actor | None, cones: bool) -> tuple[str, str]:
    first, last = drive.speeds
    if drive.signal and drive.signal[1] == "red":
        return "stopping" if first else "waiting", "the traffic light is red"
    if drive.signal:
        return "driving on" if last else "about to move off", "the traffic light is green"
    if cones:
        return "slowing down", "roadworks close my lane"
    return "following the road", f"the {lead.kind} ahead is moving" if lead else "it is clear"


def exchanges(drive: Drive) -> Iterator[Exchange]:
    """Every question that the drive can answer. Those on motion and change need two frames."""
    kinds = [actor.kind for actor in drive.actors]
    lead = next((a for a in drive.actors if a.kind in _VEHICLES and a.x == LANE), None)
    action, reason = _action(drive, lead, "cone" in kinds)
    yield (
        "action",
        "You are the driver. What are you doing, and why?",
        f"I am {action}, because {reason}.",
        f"{action.capitalize()}: {reason}.",
    )
    if drive.signal:
        before, now = drive.signal
        yield (
            "signal",
            "What colour is the traffic light now?",
            f"The traffic light is {now}.",
            f"{now.title()}.",
        )
        changed = f"it changed from {before} to {now}"
        yield _yes_or_no(
            "change", "Did the traffic light change?", before != now, changed, f"it stayed {now}"
        )
    else:
        yield "signal", "Is there a traffic light ahead?", "No, there is no traffic light.", "No."
    walkers = kinds.count("pedestrian")
    counted = ("", "one pedestrian is crossing", "two pedestrians are crossing")[walkers]
    question = "Is anyone crossing the road on foot? If so, how many?"
    yield _yes_or_no("pedestrians", question, walkers > 0, counted, "nobody is crossing on foot")
    if crossing := next((actor for actor in drive.actors if actor.across), None):
        way = "left to right" if crossing.across > 0 else "right to left"
        who = "are the pedestrians" if walkers > 1 else f"is the {crossing.kind}"
        yield "direction", f"Which way {who} crossing?", f"From {way}.", f"To the {way.split()[-1]}."
    if lead:
        question = f"What colour is the {lead.kind} ahead in your lane?"
        yield "lead", question, f"The {lead.kind} ahead is {lead.colour}.", f"{lead.colour.title()}."
        trend = "closer" if lead.z < lead.place(0)[1] - drive.position(0) else "further away"
        question = f"Is the {lead.kind} ahead getting closer or further away?"
        yield "gap", question, f"It is getting {trend}.", f"{trend.capitalize()}."
    yield _yes_or_no(
        "moving", "Did your car move during this clip?", any(drive.speeds), "it moved", "it stood still"
    )
    yield _yes_or_no(
        "cyclist", "Can you see a cyclist?", "cyclist" in kinds, "there is a cyclist", "there is none"
    )
    yield _yes_or_no(
        "cones", "Are there any traffic cones?", "cone" in kinds, "cones close my lane", "there are none"
    )
    if drive.lighting != "sunset":
        time = "night" if drive.lighting == "night" else "day"
        yield "daylight", "Is it day or night?", f"It is {time}.", f"{time.title()}."
    place = "in a town" if drive.town else "in the countryside"
    yield "setting", "Are you in a town or in the countryside?", f"I am {place}.", f"{place.capitalize()}."
