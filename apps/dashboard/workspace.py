"""What every browser shares: the scenes, their previews, the model, the predictions and the saved answers."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.answer_files import AnswerFile, read_answers
from drive_leo.evaluation.judges.loading import is_no_judge, load_judge
from drive_leo.inference import loading
from drive_leo.inference.interface import Engine
from drive_leo.storage.files import StrPath
from drive_leo.workflows.demo import sample_scenes
from drive_leo.workflows.engines import AnyModel, as_engine
from drive_leo.workflows.search import folder as search_folder

from .index import SceneIndex
from .replay.assistant import Assistant, Loading
from .replay.media import Media
from .replay.uploads import Uploads
from .review.labels import Labels
from .review.table import Review

# In the working folder: the sample lives in the cache, which is no place for anyone's work.
SAMPLE_LABELS = "sample.reviewed.jsonl"


class Workspace:
    """Reads the files, refusing bad ones at once, and starts to load the model in the background.

    `scenes` is a scene file, or the folder of a search. `model` is a name or a folder to load, or a model
    that is loaded. `judge` is what `--judge` takes.
    """

    def __init__(
        self,
        scenes: StrPath | None = None,
        model: AnyModel = "leo-small",
        predictions: Sequence[StrPath] = (),
        *,
        device: str = "auto",
        settings: Mapping[str, Any] | None = None,
        judge: str | None = None,
        save_to: StrPath | None = None,
        cache_megabytes: float = 2048,
        dtype: str = "auto",
        judge_prompt: StrPath | None = None,
        answer_column: str | None = None,
    ) -> None:
        def load_model() -> Engine:
            if not isinstance(model, str | PathLike):
                return as_engine(model, device, settings, dtype)
            return loading.load_engine(
                model, device=device, settings=settings, dtype=dtype, cache_megabytes=cache_megabytes
            )

        if scenes is not None and Path(scenes, search_folder.RECORD).is_file():
            scenes, events = _found_in(Path(scenes))
            predictions = predictions or [events]
        if missing := [path for path in predictions if not Path(path).exists()]:
            raise DriveLeoError(f"{missing[0]} is not a file; check the path.")
        files = [read_answers(path, answer_column) for path in predictions]
        if scenes is None and files:
            scenes = _scenes_behind(files[0])
        elif scenes is None:
            scenes, save_to = sample_scenes(), save_to or SAMPLE_LABELS
        self.wants_judge, self.closed = not is_no_judge(judge), False
        with ExitStack() as opened:
            self.index = SceneIndex(scenes)
            opened.callback(self.index.close)
            self.review = Review(self.index, files) if files or self.index.teachers else None
            self.labels = Labels(
                save_to or Path(scenes).with_suffix(".reviewed.jsonl"),
                (scenes, *predictions, *(file.path for file in files)),
            )
            self.media = Media()
            opened.callback(self.media.close)
            self.uploads = Uploads(self.media.folder)
            self.assistant = Assistant(
                _short_name(model), load_model, lambda: load_judge(judge, device, judge_prompt)
            )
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
        self.closed = True
        self._opened.close()


def _short_name(model: AnyModel) -> str:
    name = str(model if isinstance(model, str | PathLike) else model.describe()["model"])
    return Path(name).name if Path(name).is_absolute() else name


def _found_in(search: Path) -> tuple[Path, Path]:
    """The scenes of a search's events, and their scores as answers."""
    if not search_folder.read_record(search).get("complete"):
        raise DriveLeoError(f"The search in {search} was stopped before its end; run it again to go on.")
    return search / search_folder.EVENT_SCENES, search / search_folder.EVENT_PREDICTIONS


def _scenes_behind(answers: AnswerFile) -> Path:
    """The scene file that `predict` recorded beside its answers."""
    if answers.record and Path(answers.record["scenes"]["path"]).is_file():
        return Path(answers.record["scenes"]["path"])
    raise DriveLeoError(
        f"The scenes that {answers.source} answers are not known; name them: "
        "drive-leo dashboard SCENES --predictions FILE."
    )
