"""Lays out a drive's road and surroundings, and renders its frames."""

import math
import random
import zlib
from collections.abc import Iterator

from PIL import Image

from . import shapes
from .canvas import Canvas, Colour, Lighting, Shape, Thing, ring, shade
from .drives import CAMERA_HEIGHT, CLIP_SECONDS, CROSSING, LANE, Actor, Drive
from .shapes import PAINTS, Pose

_LIGHTINGS = {
    "day": Lighting(
        zenith=(52, 122, 214),
        horizon=(204, 226, 244),
        cloud=(255, 255, 255),
        sun=(-0.42, 0.8, -0.43),
        ambient=(0.6, 0.65, 0.76),
        direct=(0.6, 0.53, 0.37),
        haze=300,
    ),
    "sunset": Lighting(
        zenith=(70, 88, 168),
        horizon=(255, 200, 140),
        cloud=(255, 172, 150),
        sun=(-0.3, 0.42, -0.85),
        ambient=(0.58, 0.52, 0.64),
        direct=(0.62, 0.42, 0.16),
        haze=210,
    ),
    "overcast": Lighting(
        zenith=(136, 152, 174),
        horizon=(214, 220, 226),
        cloud=(226, 230, 236),
        sun=(-0.1, 0.98, -0.15),
        ambient=(0.74, 0.77, 0.82),
        direct=(0.26, 0.25, 0.23),
        haze=130,
    ),
    "night": Lighting(
        zenith=(6, 10, 32),
        horizon=(42, 50, 92),
        cloud=(44, 48, 82),
        sun=(0.0, 0.8, -0.6),
        ambient=(0.2, 0.22, 0.36),
        direct=(0.24, 0.21, 0.14),
        haze=170,
        lamps=True,
    ),
}
_ASPHALT, _PAINT, _PAVEMENT, _GRASS = (92, 94, 100), (240, 240, 232), (186, 180, 172), (112, 156, 72)
_KERB, _FAR = 3.9, 210
_SIDE_STREET = (CROSSING + 4.5, CROSSING + 12.5)


def _patch(left: float, right: float, near: float, far: float, colour: Colour) -> Shape:
    return Shape([(left, 0, near), (right, 0, near), (right, 0, far), (left, 0, far)], colour)


def _steps(start: float, stop: float, step: float) -> Iterator[float]:
    return (start + index * step for index in range(math.ceil((stop - start) / step)))


def _road(drive: Drive, start: float, chance: random.Random) -> Iterator[Shape]:
    yield _patch(-3000, 3000, start, 3000, _PAVEMENT if drive.town else _GRASS)
    for side in (-1, 1):
        if drive.town:
            for x in _steps(_KERB + 0.3, 9, 1.2):
                for z in _steps(start, 45, 1.5):
                    slab = shade(_PAVEMENT, chance.uniform(1.0, 1.09))
                    yield _patch(side * x, side * (x + 1.16), z, z + 1.44, slab)
        else:
            for z in _steps(start, 400, 22):
                field = chance.choice((_GRASS, (136, 170, 76), (206, 186, 92), (96, 144, 68)))
                yield _patch(side * 9, side * 400, z, z + 22, field)
        yield _patch(
            0, side * (_KERB + 0.28), start, 3000, (214, 210, 202) if drive.town else (168, 154, 122)
        )
        yield _patch(0, side * (_KERB + 0.06), start, 3000, shade(_ASPHALT, 0.66))
    yield _patch(-_KERB, _KERB, start, 3000, _ASPHALT)
    for track in (-LANE - 0.8, -LANE + 0.8, LANE - 0.8, LANE + 0.8):
        for half, wear in ((0.42, 0.98), (0.3, 0.96), (0.16, 0.94)):
            yield _patch(track - half, track + half, start, 3000, shade(_ASPHALT, wear))
    for side in (-1, 1):
        yield _patch(side * 3.5, side * 3.62, start, 3000, (236, 200, 84) if drive.town else _PAINT)
    for z in _steps(start, _FAR, 6):
        if not (drive.signal and CROSSING - 7 < z < _SIDE_STREET[1] + 2):
            yield _patch(-0.07, 0.07, z, z + 2.8, _PAINT)
    if drive.signal:
        yield _patch(-200, 200, *_SIDE_STREET, _ASPHALT)
        yield _patch(0, 3.5, CROSSING - 3.9, CROSSING - 3.55, _PAINT)
        for x in _steps(-3.3, 3.3, 1.0):
            yield _patch(x, x + 0.55, CROSSING - 1.8, CROSSING + 2.2, _PAINT)


def _town(drive: Drive, start: float, chance: random.Random, lit: bool) -> Iterator[Thing]:
    gap = (_SIDE_STREET[0] - 2, _SIDE_STREET[1] + 2) if drive.signal else (0, 0)
    for side in (-1, 1):
        for z, direction, limit in ((gap[0], -1, start - 10), (gap[1], 1, _FAR)):
            while (limit - z) * direction > 0:
                length = chance.uniform(8, 14)
                yield shapes.building(side, min(z, z + direction * length), length, chance, lit)
                z += direction * length
        for z in _steps(-48 + 3 * side, 120, 13):
            # Nothing may stand in the junction, or hide the signal from those who approach it.
            if z > start and not (drive.signal and -8 < z < gap[1] + 2):
                yield shapes.tree(Pose(side * 6.3, z), chance, chance.uniform(0.9, 1.15))
    yield from (shapes.street_lamp(pose, lit) for pose in _lamps(drive))


def _lamps(drive: Drive) -> list[Pose]:
    poses = (Pose(side * 4.7, z) for side in (-1, 1) for z in _steps(-41.5 + 13 * (side > 0), 150, 26))
    return [pose for pose in poses if not (drive.signal and 0 < pose.z < _SIDE_STREET[1])]


def _countryside(start: float, chance: random.Random) -> Iterator[Thing]:
    for side in (-1, 1):
        for z in _steps(start, _FAR, 4.5):
            pose = Pose(side * (7.5 + chance.expovariate(1 / 13)), z + chance.uniform(0, 4))
            yield chance.choice((shapes.fir, shapes.fir, shapes.tree))(pose, chance, chance.uniform(1, 1.7))
        for z in _steps(start, 110, 3):
            post, wood = Pose(side * 5.6, z), (176, 140, 102)
            rails = [
                Shape([post.at(0, y + up, d) for up, d in ((0, 0), (0, 3), (0.1, 3), (0.1, 0))], wood)
                for y in (0.4, 0.8)
            ]
            yield Thing(z, [*rails, *post.box(shade(wood, 0.85), 0, 1.05, 0.06, -0.06, 0.06)])


def _actor(actor: Actor, drive: Drive, time: float, lamps: bool) -> Thing:
    pose, paint = Pose(*actor.place(time), math.atan2(actor.across, actor.along)), PAINTS[actor.colour]
    if drive.lighting == "night" and actor.across:
        paint = shade(paint, 2.4)  # In the headlights.
    if actor.kind == "pedestrian":
        return shapes.pedestrian(pose, paint, (1.0, -0.6)[int(time) % 2])
    if actor.kind == "cyclist":
        return shapes.cyclist(pose, paint)
    if actor.kind == "cone":
        return shapes.cone(pose)
    return shapes.vehicle(pose, actor.kind, paint, lamps=lamps, braking=0 < actor.along < drive.speeds[1])


def render_drive(drive: Drive) -> Iterator[Image.Image]:
    """Five frames, a second apart."""
    seed, light = zlib.crc32(drive.name.encode()), _LIGHTINGS[drive.lighting]
    chance, start, lit = random.Random(seed), drive.position(0) - 2, drive.lighting in ("night", "sunset")
    road = list(_road(drive, start, chance))
    scenery = list(_town(drive, start, chance, lit) if drive.town else _countryside(start, chance))
    for time in range(CLIP_SECONDS + 1):
        z = drive.position(time)
        actors = [_actor(actor, drive, time, lit) for actor in drive.actors]
        if drive.signal:
            showing = drive.signal[time >= CLIP_SECONDS - 1]
            actors.append(shapes.traffic_light(Pose(4.9, _SIDE_STREET[0] - 0.6), showing))
        pools = [ring(pose.x * 0.6, pose.z, 3.4, 1.4) for pose in _lamps(drive)] + [
            ring(LANE, z + 9, 1.9, 2.6)
        ]
        canvas = Canvas((LANE, CAMERA_HEIGHT, z), light, seed)
        canvas.ground(road, scenery + actors, pools)
        canvas.paint(scenery + actors)
        yield canvas.finish()
