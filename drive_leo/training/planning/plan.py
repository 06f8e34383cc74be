"""The step plan: which questions each step learns from, and what each follows. No torch here.

It is a function of the data, the recipe and the epoch, and knows nothing of ranks.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random

from drive_leo.scenes import Scene
from drive_leo.spec import NO_PARENT
from drive_leo.training.planning.evening import Rota
from drive_leo.training.recipe import Recipe


@dataclass(frozen=True, slots=True)
class Group:
    """Questions of one scene that may share a sequence, by their indices in it.

    `drawn` maps a question to the parent that the `turns` scheme gave it, which may be in another step.
    """

    scene: Scene
    questions: tuple[int, ...]
    drawn: Mapping[int, int]
    epoch: int


Step = tuple[Group, ...]
Asked = tuple[Scene, Sequence[int]]


def _chain(earlier: Sequence[int], recipe: Recipe, random: Random) -> int:
    return earlier[-1] if earlier else NO_PARENT


def _stochastic(earlier: Sequence[int], recipe: Recipe, random: Random) -> int:
    """StochasT: walk back through the turns, drop each with a chance drawn afresh, and stop at one kept."""
    kept = (turn for turn in reversed(earlier) if random.random() >= random.betavariate(*recipe.turns_beta))
    return next(kept, NO_PARENT)


TURN_SCHEMES: dict[str, Callable[[Sequence[int], Recipe, Random], int] | None] = {
    "independent": None,
    "chain": _chain,
    "stochastic": _stochastic,
}


def learnt(scene: Scene) -> list[int]:
    """The indices of the questions to learn from. The others are there only for their follow-ups."""
    return [
        index for index, question in enumerate(scene.questions) if question.learn and not question.context
    ]


class StepPlan:
    """Every step but an epoch's last holds exactly `batch_size` questions. `questions` counts them all.

    `resting` counts those of the data that each epoch leaves out, to even the answers.
    """

    def __init__(self, sources: Sequence[tuple[Sequence[Scene], float]], recipe: Recipe) -> None:
        self._sources = [
            (scenes, weight, Rota(scenes, list(map(learnt, scenes)), recipe)) for scenes, weight in sources
        ]
        self.resting = sum(rota.resting for _, _, rota in self._sources)
        self._recipe = recipe
        self._scheme = TURN_SCHEMES[recipe.turns]
        self._latest: dict[int, list[Step]] = {}
        self._starts = [0]
        self.questions = 0
        while self._starts[-1] < recipe.max_steps if recipe.max_steps else len(self._starts) <= recipe.epochs:
            scenes, _ = self._draw_scenes(len(self._starts) - 1)
            questions = sum(len(asked) for _, asked in scenes)
            room = (
                (recipe.max_steps - self._starts[-1]) * recipe.batch_size if recipe.max_steps else questions
            )
            self.questions += min(questions, room)
            self._starts.append(self._starts[-1] + math.ceil(questions / recipe.batch_size))

    def __len__(self) -> int:
        return self._recipe.max_steps or self._starts[-1]

    def __getitem__(self, step: int) -> Step:
        if not 0 <= step < len(self):
            raise IndexError(step)
        epoch = bisect_right(self._starts, step) - 1
        if epoch not in self._latest:
            self._latest = {epoch: self._plan_epoch(epoch)}
        return self._latest[epoch][step - self._starts[epoch]]

    def __iter__(self) -> Iterator[Step]:
        return (self[step] for step in range(len(self)))

    @property
    def first_epoch(self) -> range:
        return range(min(self._starts[1], len(self)))

    def epochs_after(self, steps: int) -> float:
        epoch = max(bisect_right(self._starts, steps - 1) - 1, 0)
        return epoch + (steps - self._starts[epoch]) / (self._starts[epoch + 1] - self._starts[epoch])

    def _draw_scenes(self, epoch: int) -> tuple[list[Asked], Random]:
        random = Random(f"{self._recipe.seed}/{epoch}")
        drawn: list[Asked] = []
        for every, weight, rota in self._sources:
            scenes = [each for each in zip(every, rota.asked_in(epoch), strict=True) if each[1]]
            repeats, more = divmod(max(1, round(weight * len(scenes))), len(scenes))
            drawn += [*scenes] * repeats + random.sample(scenes, more)
        return drawn, random

    def _plan_epoch(self, epoch: int) -> list[Step]:
        scenes, random = self._draw_scenes(epoch)
        groups = []
        for scene, questions in scenes:
            order = random.sample(questions, len(questions))
            size = self._recipe.questions_per_sequence or len(order)
            groups += [(scene, sorted(order[at : at + size])) for at in range(0, len(order), size)]
        random.shuffle(groups)
        # Parents are drawn last, so that every scheme trains on the same questions at each step.
        planned = deque(
            Group(scene, tuple(some), self._draw_parents(scene, some, random), epoch)
            for scene, some in groups
        )
        return list(_fill_steps(planned, self._recipe.batch_size))

    def _draw_parents(self, scene: Scene, questions: Sequence[int], random: Random) -> dict[int, int]:
        if self._scheme is None:
            return {}
        # StochasT redraws a conversation's own links; a chain keeps them.
        redraw = self._scheme is _stochastic
        return {
            question: self._scheme(questions[:place], self._recipe, random)
            for place, question in enumerate(questions)
            if redraw or scene.questions[question].parent is None
        }


class Excerpt(StepPlan):
    """Some of a plan's steps, as a plan of one epoch."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._starts, self.resting = [0, len(steps)], 0
        self.questions = sum(len(group.questions) for step in steps for group in step)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, step: int) -> Step:
        return self._steps[step]


def _fill_steps(groups: deque[Group], batch_size: int) -> Iterator[Step]:
    """Cutting a scene costs a second encoding, so gaps are filled from the one that is already cut."""
    spare: Group | None = None
    while groups or spare:
        step, room = [], batch_size
        while room and (groups or spare):
            if groups and len(groups[0].questions) <= room:
                group = groups.popleft()
            else:
                whole = spare or groups.popleft()
                group = replace(whole, questions=whole.questions[:room])
                spare = replace(whole, questions=whole.questions[room:]) if whole.questions[room:] else None
            step.append(group)
            room -= len(group.questions)
        yield tuple(step)
