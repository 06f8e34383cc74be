"""What every browser shares: the scenes, their previews, the model, the predictions and the saved answers."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.judge import Judge, load_judge
from drive_leo.files import StrPath
from drive_leo.inference.interface import Predictor
from drive_leo.predictions import read_record
from drive_leo.workflows.demo import sample_scenes
from drive_leo.workflows.workers import as_predictor

from .assistant import CACHE_MEGABYTES, Assistant, Loading
from .index import SceneIndex
from .labels import Labels
from .media import Media
from .review import Review

NO_JUDGE = "none"
# In the working folder: the sample lives in the cache, which is no place for anyone's work.
SAMPLE_LABELS = "sample.reviewed.jsonl"


class Workspace:
    """Reads the files, refusing bad ones at once, and starts to load the model in the background.

    `model` is what `load_predictor` takes, or what it returns. `judge` is what `load_judge` takes, or "none".
    """

    def __init__(
        self,
        scenes: StrPath | None = None,
        model: StrPath | Predictor = "leo-small",
        predictions: Sequence[StrPath] = (),
        *,
        device: str = "auto",
        settings: Mapping[str, Any] | None = None,
        judge: str | None = None,
        save_to: StrPath | None = None,
        cache_megabytes: float = CACHE_MEGABYTES,
    ) -> None:
        if scenes is None and predictions:
            scenes = _scenes_behind(predictions[0])
        elif scenes is None:
            scenes, save_to = sample_scenes(), save_to or SAMPLE_LABELS
        with ExitStack() as opened:
            self.index = SceneIndex(scenes)
            opened.callback(self.index.close)
            self.review = Review(self.index, predictions) if predictions else None
            self.labels = Labels(
                save_to or Path(scenes).with_suffix(".reviewed.jsonl"), (scenes, *predictions)
            )
            self.media = Media()
            opened.callback(self.media.close)
            self.assistant = Assistant(
                _short_name(model),
                partial(as_predictor, model, device, settings),
                partial(_judge, judge, device),
                cache_megabytes,
            )
            opened.callback(self.assistant.close)
            self.judging = Loading(self._judge_review, after=self.assistant.judge.settled)
            self._opened = opened.pop_all()

    def _judge_review(self) -> None:
        if self.review and (judge := self.assistant.judge.value):
            self.review.apply_judge(judge)

    @property
    def settled(self) -> tuple[bool, ...]:
        """Which of the model, the judge and the judging of the predictions are over."""
        return tuple(
            job.settled.is_set() for job in (self.assistant.model, self.assistant.judge, self.judging)
        )

    @property
    def busy(self) -> bool:
        return self.assistant.working or not all(self.settled)

    def close(self) -> None:
        self._opened.close()


def _judge(name: str | None, device: str) -> Judge | None:
    return None if name == NO_JUDGE else load_judge(name, device)


def _short_name(model: StrPath | Predictor) -> str:
    name = str(model if isinstance(model, str | PathLike) else model.describe()["model"])
    return Path(name).name if Path(name).is_absolute() else name


def _scenes_behind(predictions: StrPath) -> Path:
    """The scene file that `predict` recorded beside its answers."""
    if not Path(predictions).is_file():
        raise DriveLeoError(f"{predictions} is not a file; check the path.")
    record = read_record(predictions)
    if record and Path(record["scenes"]["path"]).is_file():
        return Path(record["scenes"]["path"])
    raise DriveLeoError(
        f"The scenes that {predictions} answers are not known; name them: "
        "drive-leo dashboard SCENES --predictions FILE."
    )
