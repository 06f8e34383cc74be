"""The passes over the footage, which the ranks share: for standstills, for the index, and with a model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from drive_leo.data_prep.common.archives import readable_size, require_space
from drive_leo.data_prep.common.results import BadInput
from drive_leo.endpoint import spot_check
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Engine
from drive_leo.launch.crew import Crew
from drive_leo.progress import counted, notify, progress_bar
from drive_leo.scenes import Scene
from drive_leo.workflows.engines import AnyModel, as_engine, ranks_device
from drive_leo.workflows.search.checks import Answered, Asking, Checker, Store, ask, find_standstills
from drive_leo.workflows.search.index import Embedded, Fault, Index, embed
from drive_leo.workflows.search.library import Library, Part
from drive_leo.workflows.search.recordings import Clip

if TYPE_CHECKING:
    from drive_leo.workflows.search.embedder import Embedder

_STANDSTILL = "standstill"
_TRIAL_MOMENTS = 10


@dataclass
class Models:
    """A rank's models, each loaded when it is first wanted. `index_model` is a name and its revision."""

    index_model: tuple[str, str | None] | None
    model: AnyModel | None
    settings: Mapping[str, Any]
    device: str
    dtype: str
    one_of_several: bool

    @property
    def _device(self) -> str:
        return ranks_device(self.device) if self.one_of_several else self.device

    @cached_property
    def embedder(self) -> "Embedder":
        from drive_leo.workflows.search.embedder import Embedder

        assert self.index_model
        return Embedder(*self.index_model, self._device, self.dtype)

    @cached_property
    def engine(self) -> Engine:
        assert self.model is not None
        return as_engine(self.model, self._device, self.settings, self.dtype)

    def describe(self) -> dict[str, Any]:
        return {
            "index model": self.index_model and self.embedder.describe()["identity"],
            "answering model": None if self.model is None else Checker.of(self.engine, Clip()).key,
        }


def _embed(readers: int | None, models: Models, parts: Iterable[Part]) -> Iterator[Embedded | Fault]:
    on_cpu = models.embedder.device.type == "cpu"
    return embed(models.embedder, parts, readers or (1 if on_cpu else min(8, os.cpu_count() or 1)))


def _ask(
    clip: Clip, frames: Path | None, models: Models, work: Iterable[Asking]
) -> Iterator[Answered | Fault]:
    return ask(models.engine, work, clip, frames)


def _compare(clip: Clip, _: Models, work: Iterable[Asking]) -> Iterator[Answered]:
    return find_standstills(work, clip)


class Passes:
    """Each stores a result as it comes, and asks only for what is not stored. `library` loses what is bad."""

    def __init__(self, crew: Crew[Models], library: Library, store: Store, bad: BadInput) -> None:
        self.crew, self.library, self.store, self.bad = crew, library, store, bad
        self._reported: set[str] = set()

    def _report(self, fault: Fault) -> None:
        if fault.reason not in self._reported:
            self._reported.add(fault.reason)
            self.bad(DriveLeoError(fault.reason))

    def _leave_out(self, moments: Iterable[int]) -> None:
        self.library = self.library.without(set(moments))
        if not len(self.library):
            raise DriveLeoError(f"The footage gave no moment to search. {' '.join(self.bad.skipped[:1])}")

    def drop_standstills(self, clip: Clip, among: range, limit: int | None) -> None:
        """Of the moments `among`, the first `limit` that move are left."""
        keys = self.library.clip_keys(clip)
        known = self.store.get(_STANDSTILL, "", keys)
        todo = {moment: [""] for moment in among if np.isnan(known[moment])}
        self._answer("Comparing", partial(_compare, clip), _STANDSTILL, clip, todo)
        still = [int(m) for m in np.flatnonzero(self.store.get(_STANDSTILL, "", keys) == 1) if m in among]
        notify(f"Dropped {counted(len(still), 'moment')} as standstills.")
        self._leave_out([*still, *sorted(set(among) - set(still))[limit or len(among) :]])

    def add_to(self, index: Index, readers: int | None) -> None:
        keys = self.library.picture_keys
        missing = np.flatnonzero((index.rows(keys) < 0).any(axis=1))
        if not len(missing):
            return
        todo = np.sort(missing[np.unique(keys[missing], return_index=True, axis=0)[1]])
        if done := len(keys) - len(missing):
            notify(f"The index has {done:,} of {counted(len(keys), 'moment')}, and gains the rest.")
        parts = self.library.parts(todo, Clip(), self.crew.size)
        total = sum(len(part.moments) * len(part.recording.cameras) for part in parts)
        with (
            progress_bar("Indexing", total, "picture") as bar,
            closing(self.crew.map(partial(_embed, readers), parts)) as results,
        ):
            for result in results:
                if isinstance(result, Fault):
                    self._report(result)
                else:
                    index.add(*result)
                bar.update(1 if isinstance(result, Fault) else len(result.keys))
        self._leave_out(map(int, np.flatnonzero((index.rows(keys) < 0).any(axis=1))))

    def upgrade(self, checker: Checker, frames: Path) -> None:
        def clips() -> Iterator[tuple[int, Scene | DriveLeoError]]:
            keys = self.library.clip_keys(checker.clip)
            for moments, recording in self.library.parts(range(len(self.library)), checker.clip):
                yield from zip(keys[moments], recording.scenes(checker.clip, frames), strict=True)

        self.store.upgrade(checker, clips())

    def doubt_endpoint(self, checker: Checker, questions: Iterable[str]) -> None:
        """Forget each question's answers unless the endpoint still gives a few of them."""
        engine, keys = self.crew.worker.engine, self.library.clip_keys(checker.clip)

        def again(question: str, moments: list[int]) -> list[float]:
            work = self._askings({moment: [question] for moment in moments}, checker.clip)
            found = {
                r.moment: r.yes[question] for r in ask(engine, work, checker.clip) if isinstance(r, Answered)
            }
            return [found.get(moment, np.nan) for moment in moments]

        for question in questions if engine.remote else ():
            known = self.store.get(checker.key, question, keys)
            stored = {int(moment): float(known[moment]) for moment in np.flatnonzero(~np.isnan(known))}
            if not spot_check(stored, partial(again, question)):
                notify(f"The endpoint now answers {question!r} otherwise, so it is asked afresh.")
                self.store.forget(checker.key, question)

    def check(
        self,
        checker: Checker,
        wanted: Mapping[str, Sequence[int]],
        frames: Path | None,
        features: Path | None,
    ) -> None:
        """Ask each question of its moments. `frames` and `features` are the folders that keep those."""
        keys, todo = self.library.clip_keys(checker.clip), dict[int, list[str]]()
        for question, moments in wanted.items():
            known = self.store.get(checker.key, question, keys)
            for moment in moments:
                if np.isnan(known[moment]) and self.library.times[moment] >= checker.earliest:
                    todo.setdefault(moment, []).append(question)
        work = partial(_ask, checker.clip, frames)
        growth = _Growth([folder for folder in (frames, features) if folder], len(todo))
        self._leave_out(self._answer("Checking", work, checker.key, checker.clip, todo, growth))

    def _askings(self, todo: Mapping[int, Sequence[str]], clip: Clip) -> list[Asking]:
        parts = self.library.parts(sorted(todo), clip, self.crew.size)
        return [Asking(part, [todo[moment] for moment in part.moments]) for part in parts]

    def _answer(
        self,
        label: str,
        work: Callable[[Models, Iterable[Asking]], Iterator[Answered | Fault]],
        model: str,
        clip: Clip,
        todo: Mapping[int, Sequence[str]],
        watch: Callable[[int], None] = lambda _: None,
    ) -> list[int]:
        """Gives the moments that have no picture."""
        if not todo:
            return []
        keys, faulty = self.library.clip_keys(clip), []
        with (
            progress_bar(label, len(todo), "moment") as bar,
            closing(self.crew.map(work, self._askings(todo, clip))) as results,
        ):
            for count, result in enumerate(results, 1):
                if isinstance(result, Fault):
                    self._report(result)
                    faulty.append(result.moment)
                else:
                    self.store.add(model, keys[result.moment], result.yes)
                bar.update()
                watch(count)
        return faulty


class _Growth:
    """After a few moments, says how much the folders will grow, and stops if there is no room for that."""

    def __init__(self, folders: list[Path], total: int) -> None:
        self._folders, self._scale = folders * (total > _TRIAL_MOMENTS), total / _TRIAL_MOMENTS - 1
        self._before = list(map(self._size, self._folders))

    @staticmethod
    def _size(folder: Path) -> int:
        return sum(path.stat().st_size for path in folder.rglob("[!.]*.*"))

    def __call__(self, count: int) -> None:
        for folder, before in (
            zip(self._folders, self._before, strict=True) if count == _TRIAL_MOMENTS else ()
        ):
            if (size := (self._size(folder) - before) * self._scale) > 0:
                require_space(folder, size, f"Keeping every moment in {folder}")
                notify(f"{folder} will grow by about {readable_size(size)}.")
