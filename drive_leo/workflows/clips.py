"""The Python API's model: encode a clip once, then ask about it."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.printout import Block, as_html, one_line
from drive_leo.inference.interface import Answer, Decoding, Encoded, Engine, Query, as_query
from drive_leo.inference.loading import load_engine
from drive_leo.inference.pictures import as_frames
from drive_leo.media.images import image_size
from drive_leo.progress import counted
from drive_leo.scenes import MAX_TEXT_LENGTH, Frame
from drive_leo.spec import DEFAULT_MODEL
from drive_leo.storage.files import StrPath
from drive_leo.views import SceneView

Questions = str | Query | Iterable[str | Query]


def checked_questions(questions: Questions) -> list[str | Query]:
    listed = [questions] if isinstance(questions, str | Query) else list(questions)
    texts = [each.question if isinstance(each, Query) else each for each in listed]
    if not all(isinstance(text, str) for text in texts):
        raise DriveLeoError("A question is not text; give a string, or a list of strings.")
    if not texts or not all(map(str.strip, texts)):
        raise DriveLeoError("A question is empty; give each one in words, such as 'Is the light green?'.")
    if max(map(len, texts)) > MAX_TEXT_LENGTH:
        raise DriveLeoError(f"A question has over {MAX_TEXT_LENGTH:,} characters; shorten it.")
    return listed


@contextmanager
def frames_of(media: Any, at: float | None) -> Iterator[Sequence[Any]]:
    """What `as_frames` takes, or one video, whose frames at 1 Hz last as long as the block."""
    from drive_leo.media import video

    frames = as_frames(media)
    if not frames:
        raise DriveLeoError("There is nothing to look at; give images in time order, or one video.")
    paths = [frame.path for frame in frames if isinstance(frame, Frame)]
    for path in paths:
        if Path(path).is_dir():
            raise DriveLeoError(f"{path} is a folder; give its images, as in {Path(path, '*.jpg')}.")
    if any(map(video.is_video, paths)):
        if len(frames) > 1:
            raise DriveLeoError("A video is asked about alone; give one video, or images only.")
        with TemporaryDirectory(prefix="drive-leo-") as scratch:
            yield video.save_clip(paths[0], at, scratch)
        return
    if at is not None:
        raise DriveLeoError("--at picks a moment in a video; leave it out for images.")
    for path in paths:
        image_size(path)
    yield frames


def _stops(stop: str | Sequence[str]) -> tuple[str, ...]:
    return (stop,) if isinstance(stop, str) else tuple(stop)


class Answers(list[Answer]):
    """A list of answers, which a notebook shows beside their questions."""

    def __init__(self, answers: Iterable[Answer] = (), questions: Iterable[str | Query] = ()) -> None:
        super().__init__(answers)
        # By identity, so that the pairs hold when the list is sorted or cut.
        self._asked = {
            id(answer): as_query(each).question for answer, each in zip(self, questions, strict=False)
        }

    def _rows(self) -> list[tuple[str, str, str]]:
        return [
            (
                self._asked.get(id(answer), ""),
                answer.text + " [cut short]" * answer.cut_short,
                "" if answer.yes_probability is None else f"{answer.yes_probability:.2f}",
            )
            for answer in self
        ]

    def _repr_html_(self) -> str:
        table: Block = [("Question", "Answer", "P(yes)"), *self._rows()]
        return as_html([table])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text("\n".join(f"{one_line(asked)}\n  {one_line(said)}" for asked, said, _ in self._rows()))


@dataclass(frozen=True, repr=False, eq=False)
class Clip:
    """Frames as a model holds them. It never changes, so ask it any number of times, from any thread.

    `view` says which frames were chosen, and how they were cut.
    """

    view: SceneView
    _engine: Engine
    _encoded: Encoded

    @property
    def nbytes(self) -> int:
        return self._encoded.nbytes

    def ask(
        self,
        questions: Questions,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Answers:
        """An answer to each question, as if it were asked alone. A `Query` follows up earlier turns.

        Settings that are left out are the model's own.
        """
        asked = checked_questions(questions)
        decoding = Decoding(max_new_tokens, temperature, top_p, seed, _stops(stop))
        return Answers(self._engine.answer(self._encoded, asked, decoding), asked)

    def stream(
        self,
        question: str | Query,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
    ) -> Generator[Answer, None, None]:
        """The answer so far, once a token. Closing the generator stops the work."""
        (asked,) = checked_questions([question])
        decoding = Decoding(max_new_tokens, temperature, top_p, seed, _stops(stop))
        with closing(self._engine.generate(self._encoded, asked, decoding)) as answers:
            yield from answers

    def yes_probabilities(self, questions: Questions) -> list[float]:
        """P(yes) / (P(yes) + P(no)) for each question, with no decoding."""
        return self._engine.yes_probabilities(self._encoded, checked_questions(questions))

    def __repr__(self) -> str:
        return f"<Clip of {counted(len(self.view.frames), 'frame')}, in {counted(self.view.tokens, 'token')}>"


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """What `load` gives. `ask`, `predict` and `evaluate` take it in place of a name."""

    engine: Engine

    def encode(
        self,
        media: Any,
        *,
        at: float | None = None,
        frames: int | Sequence[int] | None = None,
        max_tiles: int | None = None,
        system_prompt: str | None = None,
    ) -> Clip:
        """`media` is a Scene; or paths, PIL images or uint8 RGB arrays [height, width, 3] in time order.

        Of one video, it takes the five frames at 1 Hz that end at `at` seconds, or else on its last.
        The model then chooses among the frames. The other settings replace its own, for this clip.
        """
        given = {"frames": frames, "max_tiles": max_tiles, "system_prompt": system_prompt}
        settings = {key: value for key, value in given.items() if value is not None}
        with frames_of(media, at) as shown:
            view = self.engine.view(shown, settings=settings)
            return Clip(view, self.engine, self.engine.encode(shown, settings=settings))

    def describe(self) -> dict[str, Any]:
        """All that decides an answer, as JSON."""
        return self.engine.describe()

    def __repr__(self) -> str:
        described = self.describe()
        return f"<Model {described['model']}, frames={described['prompt']['frames']}>"


def load(
    model: StrPath = DEFAULT_MODEL,
    *,
    device: str = "auto",
    dtype: str = "auto",
    settings: Mapping[str, Any] | None = None,
    **more_settings: Any,
) -> Model:
    """`model` is a preset, a YAML file, a run's folder or hub name, `hf:NAME` or `openai:NAME`.

    Its settings, such as `frames=5` or `base=FOLDER`, go by keyword or in `settings`.
    """
    chosen = {
        key: str(value) if isinstance(value, Path) else value
        for key, value in {**(settings or {}), **more_settings}.items()
    }
    return Model(load_engine(model, device=device, dtype=dtype, settings=chosen))
