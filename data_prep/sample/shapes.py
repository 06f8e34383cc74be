"""What stands and moves in the sample: vehicles, people, signals, trees and buildings."""

import math
import random
from dataclasses import dataclass

from .canvas import Colour, Point, Shape, Thing, mix, shade

VEHICLE_SIZES = {"car": (0.9, 2.15, 1.46), "van": (0.98, 2.5, 2.2), "bus": (1.22, 5.0, 3.1)}
"""Half of the width, half of the length, and the height."""
PAINTS: dict[str, Colour] = {
    "red": (208, 38, 42),
    "blue": (36, 96, 200),
    "white": (238, 240, 242),
    "yellow": (250, 196, 30),
    "green": (34, 140, 92),
    "black": (44, 46, 54),
    "orange": (250, 120, 28),
    "grey": (140, 148, 158),
}
SIGNALS: dict[str, Colour] = {"red": (255, 44, 36), "amber": (255, 178, 20), "green": (30, 255, 130)}
_DARK, _GLASS, _STEEL, _SKIN = (26, 27, 32), (52, 72, 96), (74, 82, 92), (222, 170, 134)
_LAMP, _WINDOW_LIGHT = (255, 244, 214), (255, 208, 128)
_WALLS = ((196, 112, 84), (232, 208, 170), (168, 92, 76), (214, 200, 188), (138, 164, 176), (226, 172, 118))


def decal(face: Shape, box: tuple[float, float, float, float], colour: Colour, glow: float = 0.0) -> None:
    """Paint a patch on a four-sided face; `box` is left, bottom, right and top, as shares of it."""
    a, b, c, d = face.points
    left, bottom, right, top = box
    corners = ((left, bottom), (right, bottom), (right, top), (left, top))
    face.decals.append(Shape([mix(mix(a, b, u), mix(d, c, u), v) for u, v in corners], colour, glow=glow))


def _face(points: list[Point], colour: Colour) -> Shape:
    (ux, uy, uz), (vx, vy, vz) = ([p - o for p, o in zip(points[k], points[0], strict=True)] for k in (1, 3))
    x, y, z = vy * uz - vz * uy, vz * ux - vx * uz, vx * uy - vy * ux
    length = math.hypot(x, y, z)
    return Shape(points, colour, (x / length, y / length, z / length))


@dataclass(frozen=True)
class Pose:
    """Where a thing stands, and its heading: 0 is along the road, and a quarter turn is to the right."""

    x: float
    z: float
    heading: float = 0.0

    def at(self, right: float, up: float, ahead: float) -> Point:
        sin, cos = math.sin(self.heading), math.cos(self.heading)
        return self.x + right * cos + ahead * sin, up, self.z + ahead * cos - right * sin

    def block(self, colour: Colour, low: tuple[float, ...], high: tuple[float, ...]) -> list[Shape]:
        """The back, right, front, left and top of a solid between two (height, half width, back, front)."""
        under, over = (
            [
                self.at(-half, y, back),
                self.at(half, y, back),
                self.at(half, y, front),
                self.at(-half, y, front),
            ]
            for y, half, back, front in (low, high)
        )
        sides = [[under[k], under[(k + 1) % 4], over[(k + 1) % 4], over[k]] for k in range(4)]
        return [_face(points, colour) for points in (*sides, over)]

    def box(self, colour: Colour, bottom: float, top: float, *plan: float) -> list[Shape]:
        return self.block(colour, (bottom, *plan), (top, *plan))

    def rod(self, colour: Colour, radius: float, *points: Point, glow: float = 0.0) -> Shape:
        return Shape([self.at(*point) for point in points], colour, radius=radius, glow=glow)


def _wheel_rim(side: float, ahead: float, radius: float, hub: float) -> list[Point]:
    angles = (step * math.tau / 16 for step in range(17))
    return [(side, hub + radius * math.sin(angle), ahead + radius * math.cos(angle)) for angle in angles]


def vehicle(pose: Pose, kind: str, paint: Colour, *, lamps: bool, braking: bool) -> Thing:
    """A car, a van or a bus."""
    half, end, roof = VEHICLE_SIZES[kind]
    waist = {"car": 0.88, "van": 1.1, "bus": 1.3}[kind]
    shapes = pose.box(_DARK, 0.16, 0.4, half - 0.1, 0.2 - end, end - 0.2)
    for side in (-1, 1):
        x, _, z = pose.at(side * (half - 0.14), 0, 0)
        shapes += Pose(x, z, pose.heading).box(_DARK, 0, 0.3, 0.13, 0.6 - end, 1.0 - end)
        shapes += Pose(x, z, pose.heading).box(_DARK, 0, 0.3, 0.13, end - 1.0, end - 0.6)
    shapes += pose.block(
        shade(paint, 0.72), (0.25, half - 0.06, 0.1 - end, end - 0.1), (0.48, half, -end, end)
    )
    body = pose.block(paint, (0.48, half, -end, end), (waist, half - 0.02, 0.05 - end, end - 0.1))
    for left in (0.03, 0.75):
        red = (255, 40, 30) if braking or lamps else (150, 16, 22)
        decal(body[0], (left - 0.01, 0.52, left + 0.23, 0.96), shade(_DARK, 1.5))
        decal(body[0], (left, 0.58, left + 0.22, 0.9), red, 1.0 if braking else 0.6 * lamps)
        decal(body[2], (left, 0.45, left + 0.22, 0.85), _LAMP, 1.0 if lamps else 0.1)
    decal(body[0], (0.36, 0.15, 0.64, 0.46), (244, 240, 214))
    decal(body[2], (0.3, 0.15, 0.7, 0.75), _DARK)
    boot, bonnet, rake = {"car": (0.45, 1.15, 0.62), "van": (0.1, 0.85, 0.1), "bus": (0.06, 0.12, 0.05)}[kind]
    belt = (waist + 0.11, half - 0.1, boot - end, end - bonnet)
    shoulder = pose.block(mix(paint, (255, 255, 255), 0.1), (waist, half - 0.02, 0.05 - end, end - 0.1), belt)
    narrowing = 0.3 if kind == "car" else 0.16
    cabin = pose.block(
        paint, belt, (roof, half - narrowing, boot + rake - end, end - bonnet - max(rake, bonnet / 2))
    )
    for index, face in enumerate(cabin[:4]):
        panes = {"car": 2, "van": 3, "bus": 6}[kind] if index % 2 else 1
        for pane in range(panes):
            left, right, top = (pane + 0.07) / panes, (pane + 0.93) / panes, 0.86 if kind == "car" else 0.74
            decal(face, (left, 0.1, right, top), shade(_GLASS, 0.62))
            decal(face, (left, top - 0.28, right, top), _GLASS)
    mirrors = [
        pose.rod(shade(paint, 0.7), 0.075, (s * (half + 0.06), waist + 0.17, end - bonnet)) for s in (-1, 1)
    ]
    shapes += mirrors + body + shoulder + cabin
    for side in (-1, 1):
        normal = Pose(0, 0, pose.heading).at(side, 0, 0)
        for ahead in (0.8 - end, end - 0.8):
            for radius, colour in ((0.35, _DARK), (0.21, (188, 194, 202)), (0.07, _STEEL)):
                rim = _wheel_rim(side * (half + 0.01), ahead, radius, 0.35)
                shapes.append(Shape([pose.at(*point) for point in rim], colour, normal))
    return Thing(pose.z, shapes)


def _head(pose: Pose, height: float, ahead: float, top: Colour) -> list[Shape]:
    return [
        pose.rod(top, 0.118, (0, height + 0.03, ahead - 0.02)),
        pose.rod(_SKIN, 0.098, (0, height - 0.01, ahead + 0.02)),
    ]


def pedestrian(pose: Pose, coat: Colour, stride: float) -> Thing:
    """`stride`, from -1 to 1, is how far the legs are apart."""
    trousers, shapes = (46, 56, 84), []
    for side in (-1, 1):
        swing, dim = side * stride, 0.88 + 0.12 * side
        foot = (side * 0.1, 0.07, 0.34 * swing - 0.04)
        leg = (side * 0.09, 0.9, 0), (side * 0.1, 0.5, 0.2 * swing + 0.05), foot
        arm = (
            (side * 0.22, 1.4, 0),
            (side * 0.26, 1.13, -0.15 * swing),
            (side * 0.25, 0.93, 0.08 - 0.27 * swing),
        )
        shapes += [pose.rod(shade(trousers, dim), 0.075, *leg)]
        shapes += [pose.rod(_DARK, 0.05, foot, (foot[0], 0.05, foot[2] + 0.14))]
        if side == 1:
            shapes += [pose.rod(coat, 0.165, (0, 1.02, 0), (0, 1.33, 0.01))]
        shapes += [
            pose.rod(_SKIN, 0.05, arm[2]),
            pose.rod(shade(coat, 0.78), 0.052, *arm[:2], mix(*arm[1:], 0.8)),
        ]
    return Thing(pose.z, shapes + _head(pose, 1.63, 0.02, (58, 40, 30)))


def cyclist(pose: Pose, coat: Colour) -> Thing:
    frame = (0, 0.35, -0.55), (0, 0.88, -0.2), (0, 0.88, 0.38), (0, 0.32, -0.05), (0, 0.35, -0.55)
    shapes = [pose.rod(_DARK, 0.03, *_wheel_rim(0, ahead, 0.33, 0.35)) for ahead in (-0.55, 0.55)]
    shapes += [
        pose.rod((36, 44, 66), 0.065, (-0.1, 1.0, -0.2), (-0.12, 0.82, 0.16), (-0.1, 0.46, -0.02)),
        pose.rod(PAINTS["red"], 0.026, *frame),
        pose.rod(PAINTS["red"], 0.026, (0, 0.35, 0.55), (0, 1.06, 0.34)),
        pose.rod((46, 56, 84), 0.07, (0.1, 1.0, -0.2), (0.12, 0.62, 0.04), (0.1, 0.2, -0.06)),
        pose.rod(coat, 0.155, (0, 1.1, -0.18), (0, 1.42, 0.04)),
        *(pose.rod(shade(coat, 0.8), 0.048, (s * 0.2, 1.44, 0.06), (s * 0.26, 1.08, 0.36)) for s in (-1, 1)),
    ]
    return Thing(pose.z, shapes + _head(pose, 1.68, 0.16, PAINTS["white"]))


def cone(pose: Pose) -> Thing:
    sides = pose.block(PAINTS["orange"], (0.05, 0.17, -0.17, 0.17), (0.78, 0.03, -0.03, 0.03))
    for face in sides[:4]:
        decal(face, (0, 0.45, 1, 0.7), (255, 255, 255))
    return Thing(pose.z, pose.box(_DARK, 0, 0.05, 0.25, -0.25, 0.25) + sides)


def traffic_light(pose: Pose, showing: str) -> Thing:
    """A pole at the kerb with one head on it, and another on an arm over the lane."""
    shapes = [pose.rod(_STEEL, 0.07, (0, 0, 0), (0, 5.3, 0), (-0.5, 5.7, 0), (-3.2, 5.7, 0))]
    for right, middle in ((0.0, 3.1), (-3.2, 5.2)):
        head = Pose(pose.x + right, pose.z - 0.1)
        shapes += head.box((236, 200, 60), middle - 0.82, middle + 0.82, 0.35, 0, 0.02)
        shapes += head.box(_DARK, middle - 0.76, middle + 0.76, 0.29, -0.15, 0)
        for place, (name, colour) in enumerate(SIGNALS.items()):
            on, centre = name == showing, (0, middle + 0.48 * (1 - place), -0.16)
            shapes.append(head.rod(colour if on else mix(_DARK, colour, 0.1), 0.2, centre, glow=float(on)))
    return Thing(pose.z, shapes)


def street_lamp(pose: Pose, lit: bool) -> Thing:
    reach = -math.copysign(1, pose.x)
    pole = pose.rod(_STEEL, 0.055, (0, 0, 0), (0, 6.4, 0), (0.5 * reach, 7, 0), (1.6 * reach, 7.15, 0))
    lamp = pose.rod(
        _LAMP if lit else (200, 204, 210), 0.11, (1.3 * reach, 7.03, 0), (1.8 * reach, 7.05, 0), glow=lit
    )
    return Thing(pose.z, [pole, lamp])


def tree(pose: Pose, chance: random.Random, size: float) -> Thing:
    leaf = mix((58, 122, 58), (136, 164, 56), chance.random())
    shapes = [pose.rod((92, 68, 52), 0.12 * size, (0, 0.1, 0), (0, 3.4 * size, 0))]
    for layer, (count, spread, radius) in enumerate(((9, 1.15, 0.8), (10, 1.1, 0.52), (12, 1.05, 0.28))):
        for step in range(count):
            angle, out = step * math.tau / count + chance.random(), spread * chance.uniform(0.35, 1)
            centre = (out * math.cos(angle) - 0.14 * layer, 4.1 + 0.2 * layer + out * math.sin(angle), 0)
            colour = shade(leaf, 0.66 + 0.2 * layer + chance.uniform(0, 0.08))
            shapes.append(pose.rod(colour, radius * size, shade(centre, size)))
    return Thing(pose.z, shapes)


def fir(pose: Pose, chance: random.Random, size: float) -> Thing:
    needles = mix((36, 92, 66), (70, 122, 70), chance.random())
    shapes = [pose.rod((84, 62, 48), 0.13 * size, (0, 0.1, 0), (0, 1.5 * size, 0))]
    for tier in range(5):
        half, base = size * (1.7 - 0.29 * tier), size * (1.1 + 1.0 * tier)
        for side, factor in ((-1, 1.1), (1, 0.78)):
            corners = [(side * half, base, 0), (0, base - 0.2 * size, -half), (0, base + 2 * size, 0)]
            shapes.append(
                Shape([pose.at(*corner) for corner in corners], shade(needles, factor + 0.05 * tier))
            )
    return Thing(pose.z, shapes)


def _windows(face: Shape, floors: int, bays: int, chance: random.Random, lit: bool, detail: bool) -> None:
    for floor in range(1, floors):
        for bay in range(bays):
            left, right, low, high = (bay + 0.27) / bays, (bay + 0.73) / bays, floor + 0.22, floor + 0.78
            if detail:
                trim = (
                    left - 0.05 / bays,
                    (low - 0.06) / floors,
                    right + 0.05 / bays,
                    (high + 0.04) / floors,
                )
                decal(face, trim, (240, 234, 224))
            on = chance.random() < 0.4 and lit
            glass = (
                shade(_WINDOW_LIGHT, chance.uniform(0.7, 1))
                if on
                else shade(_GLASS, chance.uniform(0.9, 1.7))
            )
            decal(face, (left, low / floors, right, high / floors), glass, 0.14 * on)


def building(side: int, near: float, length: float, chance: random.Random, lit: bool) -> Thing:
    """A house with a shop, on the left (-1) or right (1) of the street."""
    floors, wall = chance.choice((2, 3, 3, 4, 5)), chance.choice(_WALLS)
    pose, height = Pose(side * (14.2 + chance.uniform(0, 0.5)), near), 3.2 * floors
    walls = pose.box(wall, 0, height, 5, 0, length)
    front, bays = walls[3 if side > 0 else 1], round(length / 2.8)
    for face, count in ((walls[0], 3), (front, bays)):
        _windows(face, floors, count, chance, lit, detail=near < 70)
        fascia = shade(chance.choice(list(PAINTS.values())), 0.62)
        decal(face, (0.03, 0, 0.97, 0.98 / floors), fascia)
        for bay in range(count):
            box = (
                0.04 + 0.92 * (bay + 0.1) / count,
                0.14 / floors,
                0.04 + 0.92 * (bay + 0.9) / count,
                0.72 / floors,
            )
            decal(face, box, shade(_WINDOW_LIGHT, 0.8) if lit else shade(_GLASS, 1.35), 0.1 * lit)
    cornice = pose.box(mix(wall, (255, 250, 240), 0.5), height - 0.1, height + 0.45, 5.15, -0.15, length)
    return Thing(near + length, walls + cornice)
