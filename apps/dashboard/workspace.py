"""What every browser shares: the scenes, their previews, the model, the predictions and the saved answers."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.answers.answer_files import AnswerFile, read_answer_files
from drive_leo.evaluation.judges.loading import is_no_judge, load_judge
from drive_leo.evaluation.result_files import PREDICTIONS_FILE, RESULT_FILE
from drive_leo.inference import loading
from drive_leo.inference.interface import Engine
from drive_leo.progress import notify
from drive_leo.storage.files import StrPath
from drive_leo.workflows.demo import sample_folder, sample_scenes
from drive_leo.workflows.engines import AnyModel, as_engine
from drive_leo.workflows.search import folder as search_folder
from drive_leo.workflows.search import open_search

from .background import Loading
from .index import SceneIndex
from .player.media import Media
from .replay.assistant import Assistant
from .replay.uploads import Uploads
from .review.reading import Review
from .review.rows import by_probability
from .saving.labels import SUFFIX, Labels
from .search.footage import Footage

# In the working folder: the sample lives in the cache, which is no place for anyone's work.
SAMPLE_LABELS = f"sample{SUFFIX}"
LONG_BYTES = 10**6
"""Files of this size in all are read behind the page."""


class Workspace:
    """Starts to read the files and to load the model. Bad files are refused at once, unless they are long.

    `scenes` is a scene file, or the folder of a search. `model` is a name or a folder to load, or a model
    that is loaded. `judge` is what `--judge` takes. With `after`, nothing slow begins until that is set.
    """

    @typed_call
    def __init__(
        self,
        scenes: StrPath | None = None,
        model: AnyModel = "leo-small",
        predictions: Sequence[StrPath] = (),
        *,
        device: str = "auto",
        settings: Mapping[str, Any] | None = None,
        judge: StrPath | None = None,
        save_to: StrPath | None = None,
        cache_megabytes: float = 2048,
        dtype: str = "auto",
        judge_prompt: StrPath | None = None,
        answer_column: str | None = None,
        after: threading.Event | None = None,
    ) -> None:
        def load_model() -> Engine:
            if not isinstance(model, str | PathLike):
                return as_engine(model, device, settings, dtype)
            return loading.load_engine(
                model, device=device, settings=settings, dtype=dtype, cache_megabytes=cache_megabytes
            )

        def read_files(limit: int | None) -> list[AnswerFile]:
            files = read_answer_files(predictions, answer_column, limit=limit) if predictions else []
            return list(map(by_probability, files)) if scored else files

        searched, scored = None, False
        if scenes is not None and Path(scenes, search_folder.RECORD).is_file():
            searched, folder = open_search(scenes, device), Path(scenes)
            scenes = folder / search_folder.EVENT_SCENES
            if scored := bool(searched.questions and not predictions):
                predictions = [folder / search_folder.EVENT_PREDICTIONS]
        if missing := [path for path in predictions if not Path(path).exists()]:
            raise DriveLeoError(f"{missing[0]} is not a file; check the path.")
        if scenes is None and predictions:
            scenes = _scenes_behind(read_files(1)[0])
        elif scenes is None:
            scenes, save_to = _sample(), save_to or SAMPLE_LABELS
        if after is None:
            (after := threading.Event()).set()
        self.wants_judge, self.closed = not is_no_judge(judge), False
        with ExitStack() as opened:
            self.index = SceneIndex(scenes, may_be_empty=bool(searched))
            opened.callback(self.index.close)
            self.review = Review(self.index, read_files)
            sources = [file for path in (scenes, *predictions) for file in _files_in(Path(path))]
            self.labels = Labels(save_to or Path(scenes).with_suffix(SUFFIX), sources)
            if sum(file.stat().st_size for file in sources) < LONG_BYTES:
                self.index.scan()
                self.review.read()
                self.reading = Loading(lambda: None)
                self.reading.settled.wait()
                turn = after
            else:
                turn = threading.Event()
                self.reading = Loading(partial(self._read_long_files, turn), after)
            if refusal := self.labels.unwritable():
                notify(refusal)
            self.media = Media()
            opened.callback(self.media.close)
            self.uploads = Uploads(self.media.folder)
            # Loads take turns: the first rows, then the index's model, then the one that answers.
            self.footage = Footage(searched, turn) if searched else None
            turn = self.footage.loading.settled if self.footage else turn
            self.assistant = Assistant(
                _short_name(model), load_model, lambda: load_judge(judge, device, judge_prompt), turn
            )
            self.judging = Loading(self._judge_review, self.assistant.judge.settled, self.reading.settled)
            self._opened = opened.pop_all()

    def _read_long_files(self, begun: threading.Event) -> None:
        try:
            self.index.scan()
            self.review.read_first()
            begun.set()
            self.review.read()
        except ValueError:
            if not self.closed:  # Closing the scene file ends the reading.
                raise
        finally:
            begun.set()

    def _judge_review(self) -> None:
        if judge := self.assistant.judge.value:
            self.review.apply_judge(judge)

    @property
    def searching(self) -> Footage:
        if self.footage is None:
            raise DriveLeoError("The dashboard has no footage; start it on the folder of a search.")
        return self.footage

    @property
    def settled(self) -> tuple[bool, ...]:
        """Which of the reading, the loading of each model and the judging of the predictions are over."""
        jobs: list[Loading[Any]] = [self.reading, self.assistant.model, self.assistant.judge, self.judging]
        jobs += [self.footage.loading] if self.footage else []
        return tuple(not job.under_way for job in jobs)

    @property
    def busy(self) -> bool:
        return self.assistant.working or not all(self.settled)

    def close(self) -> None:
        self.closed = True
        self._opened.close()


def _files_in(path: Path) -> list[Path]:
    """A folder of `evaluate` is read through these."""
    files = [path / PREDICTIONS_FILE, path / RESULT_FILE] if path.is_dir() else [path]
    return list(filter(Path.is_file, files))


def _short_name(model: AnyModel) -> str:
    name = str(model if isinstance(model, str | PathLike) else model.describe()["model"])
    return Path(name).name if Path(name).is_absolute() else name


def _sample() -> Path:
    """A sample that someone has edited, or that another run is drawing again, is shown as it is."""
    try:
        return sample_scenes()
    except DriveLeoError:
        if not (edited := sample_folder() / "val.jsonl").is_file():
            raise
        return edited


def _scenes_behind(answers: AnswerFile) -> Path:
    """The scene file that `predict` recorded beside its answers."""
    if answers.record and Path(answers.record["scenes"]["path"]).is_file():
        return Path(answers.record["scenes"]["path"])
    raise DriveLeoError(
        f"The scenes that {answers.source} answers are not known; name them: "
        "drive-leo dashboard SCENES --predictions FILE."
    )
