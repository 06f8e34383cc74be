"""A small painter's-algorithm renderer for the sample. Metres: x is right, y is up and z is ahead."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageDraw, ImageFilter

WIDTH, HEIGHT = 800, 600
FOCAL, HORIZON = 640.0, 322.0
_SCALE = 2  # Drawn larger and then reduced, which smooths the edges.
_NEAR = 0.6

Point = tuple[float, float, float]
Colour = tuple[float, float, float]


def mix(first: Colour, second: Colour, share: float) -> Colour:
    return (
        first[0] + (second[0] - first[0]) * share,
        first[1] + (second[1] - first[1]) * share,
        first[2] + (second[2] - first[2]) * share,
    )


def shade(colour: Colour, factor: float) -> Colour:
    return (colour[0] * factor, colour[1] * factor, colour[2] * factor)


@dataclass(frozen=True)
class Lighting:
    """`sun` points at the sun. `ambient` and `direct` multiply each channel, and `haze` is a distance."""

    zenith: Colour
    horizon: Colour
    cloud: Colour
    sun: Point
    ambient: Colour
    direct: Colour
    haze: float
    lamps: bool = False

    def lit(self, colour: Colour, facing: float) -> Colour:
        red, green, blue = (
            c * (a + d * facing) for c, a, d in zip(colour, self.ambient, self.direct, strict=True)
        )
        return red, green, blue


@dataclass(slots=True)
class Shape:
    """A polygon, or with a `radius` a ball or a rounded rod. With a `normal` it is seen from one side.

    `glow`, from 0 to 1, makes it a lamp. `decals` are drawn on it whenever it is drawn.
    """

    points: Sequence[Point]
    colour: Colour
    normal: Point | None = None
    radius: float = 0.0
    glow: float = 0.0
    decals: list["Shape"] = field(default_factory=list)


@dataclass(frozen=True)
class Thing:
    """Shapes in drawing order. Things are drawn from the greatest `z` to the least."""

    z: float
    shapes: Sequence[Shape]


def _ink(colour: Colour, glow: float = 0.0) -> tuple[int, int, int, int]:
    return min(255, int(colour[0])), min(255, int(colour[1])), min(255, int(colour[2])), int(255 * glow)


def _image(pixels: NDArray[Any]) -> Image.Image:
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


@lru_cache(maxsize=2)
def _sky(light: Lighting, seed: int) -> Image.Image:
    """A gradient, clouds on a plane overhead, and two ranges of hills."""
    noise, chance = np.random.default_rng(seed), random.Random(seed)
    rows, columns = np.mgrid[: int(HORIZON) + 1, :WIDTH].astype(np.float32)
    height = ((HORIZON - rows) / HORIZON).clip(0, 1)
    pixels = np.array(light.horizon) + np.subtract(light.zenith, light.horizon) * height[..., None] ** 0.62
    octaves = (
        np.asarray(
            Image.fromarray(noise.random((n, n), np.float32)).resize((768, 768), Image.Resampling.BICUBIC)
        )
        * (12 / n) ** 0.8
        for n in (12, 24, 48, 96, 192)
    )
    cover = np.sum(list(octaves), axis=0)
    reach = 1 / (height + 0.22)
    across = (384 + (columns - WIDTH / 2) * reach * 0.2).astype(int)
    density = ((cover[(reach * 165).astype(int), across] - cover.mean()) / cover.std() - 0.35).clip(
        0, 1.4
    ) / 1.4
    pixels += (light.cloud - pixels) * (density * (height * 5).clip(0, 0.85))[..., None]
    sky = Image.new("RGB", (WIDTH * _SCALE, HEIGHT * _SCALE))
    sky.paste(_image(pixels).resize((sky.width, len(pixels) * _SCALE), Image.Resampling.NEAREST))
    for tall, share in ((62, 0.2), (30, 0.38)):
        waves = [(chance.uniform(0, 7), k / 170, 0.4 / k) for k in (1, 2.3, 5.1, 11.7)]
        ridge = [
            (
                x * _SCALE,
                _SCALE * (HORIZON - tall * (0.65 + sum(a * math.sin(p + f * x) for p, f, a in waves))),
            )
            for x in range(0, WIDTH + 4, 4)
        ]
        colour = mix(light.horizon, light.lit((62, 98, 128), 0.3), share)
        ImageDraw.Draw(sky).polygon([*ridge, sky.size, (0, sky.height)], _ink(colour)[:3])
    return sky


@lru_cache(maxsize=1)
def _lens() -> Image.Image:
    """Darkens the corners."""
    rows, columns = np.mgrid[-1 : 1 : HEIGHT * 1j, -1 : 1 : WIDTH * 1j]
    return _image(255 - 26 * (rows**2 + columns**2) ** 1.3).convert("RGB")


class Canvas:
    """One frame, seen from `eye`. Call `ground`, then `paint`, then `finish`."""

    def __init__(self, eye: Point, light: Lighting, seed: int) -> None:
        self.eye, self.light = eye, light
        self.image = _sky(light, seed).copy()

    def _project(self, points: Sequence[Point], scale: float = _SCALE) -> list[tuple[float, float]]:
        x0, y0, z0 = self.eye
        near = z0 + _NEAR
        if any(point[2] < near for point in points):
            kept = []
            for before, after in zip((points[-1], *points), points, strict=False):
                if (before[2] < near) != (after[2] < near):
                    kept.append(mix(before, after, (near - before[2]) / (after[2] - before[2])))
                if after[2] >= near:
                    kept.append(after)
            points = kept
        return [
            (
                scale * (WIDTH / 2 + FOCAL * (x - x0) / (z - z0)),
                scale * (HORIZON - FOCAL * (y - y0) / (z - z0)),
            )
            for x, y, z in points
        ]

    def _mask(self, patches: Iterable[Sequence[Point]], blur: float) -> Image.Image:
        mask = Image.new("L", (WIDTH, HEIGHT))
        draw = ImageDraw.Draw(mask)
        for patch in patches:
            if len(outline := self._project(patch, 1)) > 2:
                draw.polygon(outline, 255)
        return mask.filter(ImageFilter.BoxBlur(blur))

    def _shadow(self, shape: Shape) -> list[list[Point]]:
        across, up, ahead = self.light.sun
        cast = [(x - y * across / up, 0.0, z - y * ahead / up) for x, y, z in shape.points]
        if not (half := shape.radius):
            return [cast]
        strips = [
            [(x - half, 0.0, z), (x + half, 0.0, z), (u + half, 0.0, w), (u - half, 0.0, w)]
            for (x, _, z), (u, _, w) in pairwise(cast)
        ]
        return strips or [ring(cast[0][0], cast[0][2], half)]

    def ground(
        self, surface: Iterable[Shape], things: Iterable[Thing], pools: Iterable[Sequence[Point]]
    ) -> None:
        """Flat shapes, with the things' shadows and the lamps' pools of light on them, fading into haze."""
        flat = Image.new("RGB", self.image.size)
        draw = ImageDraw.Draw(flat)
        for shape in surface:
            if len(outline := self._project(shape.points)) > 2:
                draw.polygon(outline, _ink(shape.colour)[:3])
        top, light = int(HORIZON), self.light
        pixels = np.asarray(flat.reduce(_SCALE), np.float32)[top:]
        near = (thing for thing in things if -15 < thing.z - self.eye[2] < 50)
        shadows = self._mask(
            (part for thing in near for shape in thing.shapes for part in self._shadow(shape)), 1.2
        )
        sunlit = 1 - np.asarray(shadows, np.float32)[top:, :, None] / 255
        brightness = np.array(light.ambient, np.float32) + np.array(light.direct, np.float32) * 0.85 * sunlit
        if light.lamps:
            brightness += np.asarray(self._mask(pools, 24), np.float32)[top:, :, None] * [
                0.0026,
                0.0022,
                0.0014,
            ]
        grain = 1 + 0.07 * (np.random.default_rng(0).random((HEIGHT - top, WIDTH, 1), np.float32) - 0.5)
        distance = FOCAL * self.eye[1] / (np.arange(HEIGHT - top, dtype=np.float32) + 0.5)
        clear = np.exp(-distance / light.haze).clip(0.35)[:, None, None]
        land = _image(pixels * brightness * grain * clear + np.array(light.horizon, np.float32) * (1 - clear))
        self.image.paste(
            land.resize((land.width * _SCALE, land.height * _SCALE), Image.Resampling.NEAREST),
            (0, top * _SCALE),
        )

    def paint(self, things: Iterable[Thing]) -> None:
        self.image.putalpha(0)  # The fourth channel records what glows, and is covered like the others.
        draw = ImageDraw.Draw(self.image)
        for thing in sorted(things, key=lambda thing: -thing.z):
            distance = thing.z - self.eye[2]
            if distance > -3:
                fog = 1 - math.exp(-max(distance - 10, 0) / self.light.haze)
                for shape in thing.shapes:
                    self._draw(draw, shape, fog)

    def _draw(self, draw: ImageDraw.ImageDraw, shape: Shape, fog: float, facing: float = 0.55) -> None:
        if normal := shape.normal:
            if sum(n * (e - p) for n, e, p in zip(normal, self.eye, shape.points[0], strict=True)) <= 0:
                return
            towards_sun = sum(n * s for n, s in zip(normal, self.light.sun, strict=True))
            facing = max(0.0, towards_sun) + 0.22 * normal[1] + 0.12 * abs(normal[2])
        colour = shape.colour if shape.glow else self.light.lit(shape.colour, facing)
        ink = _ink(mix(colour, self.light.horizon, fog / 2 if shape.glow else fog), shape.glow)
        outline = self._project(shape.points)
        if shape.radius and outline:
            radius = _SCALE * FOCAL * shape.radius / max(shape.points[0][2] - self.eye[2], _NEAR)
            if len(outline) > 1:
                draw.line(outline, ink, max(1, round(2 * radius)))
            for x, y in outline:
                draw.ellipse((x - radius, y - radius, x + radius, y + radius), ink)
        elif len(outline) > 2:
            draw.polygon(outline, ink)
        for decal in shape.decals if outline else ():
            self._draw(draw, decal, fog, facing)

    def finish(self) -> Image.Image:
        """Add the halo of lamps, and the car's own bonnet."""
        picture = self.image.convert("RGB")
        width, height = picture.size
        draw = ImageDraw.Draw(picture)
        sheen, paint = mix(self.light.zenith, self.light.horizon, 0.6), self.light.lit((24, 30, 44), 0.4)
        for step in range(12):
            top = height * (0.935 + 0.0045 * step)
            colour = mix(paint, sheen, 0.42 * 0.72**step)
            draw.ellipse((-0.2 * width, top, 1.2 * width, top + 0.4 * height), _ink(colour)[:3])
        picture = picture.reduce(_SCALE)
        glow = self.image.getchannel("A").reduce(4 * _SCALE).convert("RGB")
        lamps = ImageChops.multiply(picture.reduce(4), glow)
        tight, wide = (lamps.filter(ImageFilter.GaussianBlur(blur)) for blur in (1, 4))
        halo = ImageChops.add(tight, wide, scale=0.55 if self.light.lamps else 1.2)
        picture = ImageChops.screen(picture, halo.resize(picture.size, Image.Resampling.BILINEAR))
        return ImageChops.multiply(picture, _lens())


def ring(x: float, z: float, radius: float, stretch: float = 1.0) -> list[Point]:
    """A circle on the ground, drawn out along the road by `stretch`."""
    angles = (step * math.tau / 10 for step in range(10))
    return [(x + radius * math.cos(angle), 0.0, z + radius * stretch * math.sin(angle)) for angle in angles]
