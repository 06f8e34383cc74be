"""Thin a scene file until each wording has every answer equally often, so that guessing earns no reward."""

import argparse
from collections import defaultdict
from dataclasses import replace
from random import Random

from drive_leo.scenes import Scene, read_scenes, write_scenes


def balanced(scenes: list[Scene]) -> list[Scene]:
    asked: dict[str, dict[str, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for scene in scenes:
        for each in scene.questions:
            asked[each.question][each.answers[0]].append((scene.id, each.id))
    random, kept = Random(0), set()
    for by_answer in asked.values():
        for keys in by_answer.values():
            kept.update(random.sample(keys, min(map(len, by_answer.values()))))
    thinned = (
        replace(scene, questions=tuple(each for each in scene.questions if (scene.id, each.id) in kept))
        for scene in scenes
    )
    return [scene for scene in thinned if scene.questions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes")
    parser.add_argument("out")
    options = parser.parse_args()
    write_scenes(options.out, balanced(list(read_scenes(options.scenes))))


if __name__ == "__main__":
    main()
