"""The options that several commands share, and the settings that they stand for."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from drive_leo.errors import DriveLeoError

DEFAULT_MODEL = "leo-small"

_ANOTHER_PAIR = re.compile(r"^[^\"'{\[]*[,; ]\s*\w+=")

Command = Callable[..., None]
Values = dict[str, Any]

Model = Annotated[
    str,
    typer.Option(
        "--model", metavar="MODEL", help="A preset, a YAML file, a run's folder, hf:NAME or openai:NAME."
    ),
]
Base = Annotated[
    str | None,
    typer.Option("--base", metavar="FOLDER", help="Where a LoRA run's base is now, if it has moved."),
]
Device = Annotated[str, typer.Option("--device", metavar="DEVICE", help="auto, cpu, cuda or mps.")]
Dtype = Annotated[
    str, typer.Option("--dtype", metavar="DTYPE", help="auto (bf16 on a GPU, else fp32), fp32 or bf16.")
]
Frames = Annotated[
    str | None,
    typer.Option(
        "--frames", metavar="N|I,J", help="How many frames to show (2), or which ones (0,2,4; for one, '4,')."
    ),
]
MaxTiles = Annotated[int | None, typer.Option("--max-tiles", help="The tile budget that the frames share.")]
SystemPrompt = Annotated[
    str | None, typer.Option("--system-prompt", "--system", help="Replaces the model's own.")
]
Think = Annotated[
    bool | None,
    typer.Option(
        "--think/--no-think",
        help="Reason before answering, if it can.  [default: as the model does]",
        show_default=False,
    ),
]
FrameTimes = Annotated[
    bool | None,
    typer.Option(
        "--frame-times/--no-frame-times",
        help="Put each frame's seconds in its label.  [default: as trained]",
        show_default=False,
    ),
]
ReasoningTokens = Annotated[
    int | None, typer.Option("--reasoning-tokens", help="What a model that reasons gets beyond an answer's.")
]
ExtraBody = Annotated[
    str | None,
    typer.Option(
        "--extra-body",
        metavar="JSON",
        help='More fields for an openai: model\'s requests: {"reasoning_effort": "low"}.',
    ),
]
Seed = Annotated[int | None, typer.Option("--seed", help="Seeds assembly and sampling.")]
MaxNewTokens = Annotated[int | None, typer.Option("--max-new-tokens", help="The longest answer, in tokens.")]
Temperature = Annotated[float | None, typer.Option("--temperature", help="0, the default, decodes greedily.")]
TopP = Annotated[float | None, typer.Option("--top-p", help="Nucleus sampling, with a temperature above 0.")]
FeatureCache = Annotated[
    Path | None,
    typer.Option(
        "--feature-cache", metavar="FOLDER", help="Keep the frozen encoders' outputs here for reuse."
    ),
]
Judge = Annotated[
    str | None,
    typer.Option(
        "--judge",
        metavar="JUDGE",
        help="A hub name, a folder, openai:NAME or none.  [default: wayveai/Lingo-Judge]",
    ),
]
JudgePrompt = Annotated[
    Path | None,
    typer.Option(
        "--judge-prompt",
        metavar="FILE",
        help="Your own prompt for an openai: judge, with {question}, {references} and {answer}.",
    ),
]
AnswerColumn = Annotated[
    str | None,
    typer.Option(
        "--answer-column",
        metavar="NAME",
        help="The column that holds the model's answers, where a file has several.",
    ),
]
Metrics = Annotated[
    str | None,
    typer.Option(
        "--metrics",
        metavar="A,B",
        help="Metrics, with commas; number:5% sets a tolerance, and FILE.py:FUNCTION adds your own."
        "  [default: all that suit the references]",
    ),
]
NoAuth = Annotated[
    bool,
    typer.Option(
        "--no-auth", help="Make no key or login for other machines: let in anyone who can reach it."
    ),
]
Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace files that are edited, or that another run or program wrote."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]


def parse_frames(text: str) -> int | list[int]:
    """`3` is a count. A comma or brackets make a list of indices."""
    text = text.strip()
    try:
        if "," in text or text.startswith("["):
            return [int(part) for part in text.strip("[]").split(",") if part.strip()]
        return int(text)
    except ValueError:
        raise DriveLeoError(
            f"--frames {text!r} is neither a count (2) nor indices (0,2,4); give one."
        ) from None


def parse_pairs(flag: str, texts: Iterable[str]) -> Values:
    """From JSON objects and KEY=VALUE texts. A value is JSON if it reads as that, and otherwise text."""
    pairs: Values = {}
    for text in texts:
        key, equals, value = (part.strip() for part in text.partition("="))
        try:
            given = json.loads(text) if text.lstrip().startswith("{") else {key: json.loads(value)}
        except (ValueError, RecursionError):
            given = {key: value} if equals and not key.startswith("{") else {}
        if not given or "" in given or (not text.lstrip().startswith("{") and _ANOTHER_PAIR.search(value)):
            raise DriveLeoError(
                f"{flag} {text!r:.80} is not one KEY=VALUE or a JSON object; give it once for each key."
            )
        pairs |= given
    return pairs


def _parse_extra_body(text: str) -> Values:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise DriveLeoError(
            f"--extra-body {text!r:.80} is not a JSON object; give one, as in '{{\"top_k\": 20}}'."
        )
    return fields


def settings_from(
    frames: Frames = None,
    max_tiles: MaxTiles = None,
    system_prompt: SystemPrompt = None,
    think: Think = None,
    frame_times: FrameTimes = None,
    seed: Seed = None,
    max_new_tokens: MaxNewTokens = None,
    reasoning_tokens: ReasoningTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    feature_cache: FeatureCache = None,
    base: Base = None,
    extra_body: ExtraBody = None,
) -> dict[str, Any]:
    """The overrides for `load_engine`: only those that were given, so that a run keeps its own."""
    given = {key: value for key, value in locals().items() if value is not None}
    readers: Values = {"frames": parse_frames, "feature_cache": str, "extra_body": _parse_extra_body}
    return {key: readers[key](value) if key in readers else value for key, value in given.items()}


def grouped(**groups: Callable[..., Values]) -> Callable[[Command], Command]:
    """Give a command each function's options, in place of the parameter that gets the function's result."""
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            made = {name: groups[name](**{key: given.pop(key) for key in members[name]}) for name in groups}
            command(**given, **made)

        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for name, own in inspect.signature(command).parameters.items()
            for parameter in (members[name].values() if name in groups else [own])
        ]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))
