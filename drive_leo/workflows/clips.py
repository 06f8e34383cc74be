"""The Python API's model: encode a clip once, then ask about it."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from drive_leo.arguments import typed_call
from drive_leo.errors import DriveLeoError, one_line
from drive_leo.evaluation.printout import Block, as_html
from drive_leo.inference.interface import Answer, Decoding, Encoded, Engine, Query, as_query
from drive_leo.inference.loading import load_engine
from drive_leo.inference.pictures import as_frames
from drive_leo.inference.writing import for_scene
from drive_leo.media.images import image_size
from drive_leo.progress import counted
from drive_leo.scenes import MAX_TEXT_LENGTH, Frame, Scene, root_fault
from drive_leo.spec import DEFAULT_MODEL
from drive_leo.storage.files import StrPath
from drive_leo.views import SceneView

Questions = str | Query | Iterable[str | Query]

_MOST_VIDEO_FRAMES = 1024


def checked_questions(questions: Questions) -> list[Query]:
    several = isinstance(questions, Iterable) and not isinstance(questions, str | bytes)
    listed: list[Any] = list(questions) if several else [questions]  # type: ignore[arg-type]
    asked = [each if isinstance(each, Query) else Query(each) for each in listed]
    if not asked or not all(each.question.strip() for each in asked):
        raise DriveLeoError("A question is empty; give each one in words, such as 'Is the light green?'.")
    if max(len(each.question) for each in asked) > MAX_TEXT_LENGTH:
        raise DriveLeoError(f"A question has over {MAX_TEXT_LENGTH:,} characters; shorten it.")
    return asked


def _video_in(scene: Scene) -> str | None:
    from drive_leo.media.video import is_video

    paths = (frame.path for frame in scene.frames if isinstance(frame, Frame))
    return next(filter(is_video, paths), None)


def checked_scene(
    media: Any, at: float | None, state: Mapping[str, Any] | None, system_prompt: str | None
) -> Scene:
    """Of what `as_frames` takes. A video is its one frame."""
    from drive_leo.media import video

    frames: Any = as_frames(media)
    if not frames:
        raise DriveLeoError("There is nothing to look at; give images in time order, or one video.")
    scene = replace(media, frames=frames) if isinstance(media, Scene) else Scene("clip", frames)
    scene = scene if state is None else replace(scene, state=dict(state))
    scene = scene if system_prompt is None else replace(scene, system=system_prompt)
    if not isinstance(scene.state, Mapping | None) or not isinstance(scene.system, str | None):
        raise DriveLeoError("A Scene's state is a dict and its system is text; give those, or None.")
    if fault := root_fault(scene):
        raise DriveLeoError(f"The clip {fault}")
    paths = [frame.path for frame in frames if isinstance(frame, Frame)]
    for path in paths:
        if Path(path).is_dir():
            raise DriveLeoError(f"{path} is a folder; give its images, as in {Path(path, '*.jpg')}.")
    if recording := _video_in(scene):
        if len(frames) > 1:
            raise DriveLeoError("A video is asked about alone; give one video, or images only.")
        video.check_time(recording, at or 0.0)
    elif at is not None:
        raise DriveLeoError("--at picks a moment in a video; leave it out for images.")
    else:
        for path in paths:
            image_size(path)
    return scene


@contextmanager
def _cut(scene: Scene, at: float | None, choice: int | Sequence[int]) -> Iterator[Scene]:
    """A video as a clip with all of the frames that `choice` needs, which last as long as the block."""
    from drive_leo.media import video

    if not (recording := _video_in(scene)):
        yield scene
        return
    end = video.last_time(recording) if at is None else at
    count = (
        choice if isinstance(choice, int) else max(index + 1 if index >= 0 else -index for index in choice)
    )
    if count > _MOST_VIDEO_FRAMES:
        raise DriveLeoError(f"frames asks for {count:,} of a video; give at most {_MOST_VIDEO_FRAMES:,}.")
    times = video.clip_times(end)
    if count > video.CLIP_FRAMES and end > 0:
        times = video.clip_times(end, count, max(video.CLIP_RATE, (count - 1) / end))
    with TemporaryDirectory(prefix="drive-leo-") as scratch:
        yield replace(scene, frames=tuple(video.save_frames(recording, times, scratch)))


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

    @typed_call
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

        Settings that are left out are the model's own. With no seed, here or in `load`, each sample is fresh.
        """
        asked = checked_questions(questions)
        decoding = Decoding(max_new_tokens, temperature, top_p, seed, _stops(stop))
        return Answers(self._engine.answer(self._encoded, asked, decoding), asked)

    @typed_call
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

    @typed_call
    def yes_probabilities(self, questions: Questions) -> list[float]:
        """P(yes) / (P(yes) + P(no)) for each question, with no decoding."""
        return self._engine.yes_probabilities(self._encoded, checked_questions(questions))

    def __repr__(self) -> str:
        return f"<Clip of {counted(len(self.view.frames), 'frame')}, in {counted(self.view.tokens, 'token')}>"


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """What `load` gives. `ask`, `predict` and `evaluate` take it in place of a name."""

    engine: Engine

    @typed_call
    def encode(
        self,
        media: Any,
        *,
        at: float | None = None,
        frames: int | Sequence[int] | None = None,
        max_tiles: int | None = None,
        system_prompt: str | None = None,
        state: Mapping[str, Any] | None = None,
        think: bool | None = None,
    ) -> Clip:
        """`media` is a Scene; or paths, PIL images or uint8 RGB arrays [height, width, 3] in time order.

        Of one video, it takes five frames at 1 Hz that end at `at` seconds, or else on its last. If `frames`
        asks for more it takes those, closer together where the video is too short. The model then chooses
        among the frames. The other arguments replace the model's own, and the Scene's, for this clip.
        """
        given = {"frames": frames, "max_tiles": max_tiles, "system_prompt": system_prompt, "think": think}
        settings = {key: value for key, value in given.items() if value is not None}
        scene = checked_scene(media, at, state, system_prompt)
        with _cut(scene, at, for_scene(self.engine.settings, settings).frames) as shown:
            view = self.engine.view(shown, settings=settings)
            return Clip(view, self.engine, self.engine.encode(shown, settings=settings))

    def describe(self) -> dict[str, Any]:
        """All that decides an answer, as JSON."""
        return self.engine.describe()

    def __repr__(self) -> str:
        described = self.describe()
        return f"<Model {described['model']}, frames={described['prompt']['frames']}>"


@typed_call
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
