"""The judge that `--judge` names."""

from drive_leo.endpoint import PREFIX
from drive_leo.errors import DriveLeoError
from drive_leo.evaluation.judges.chat import ChatJudge
from drive_leo.evaluation.judges.classifier import ClassifierJudge
from drive_leo.evaluation.judges.interface import Judge
from drive_leo.storage.files import StrPath

NO_JUDGE = "none"


def is_no_judge(judge: object) -> bool:
    return isinstance(judge, str) and judge.strip().casefold() == NO_JUDGE


def is_language_model(judge: object) -> bool:
    """For a judge or its name."""
    return (judge.name if isinstance(judge, Judge) else str(judge)).startswith(PREFIX)


def load_judge(
    judge: StrPath | Judge | None = None, device: str = "auto", prompt: StrPath | None = None
) -> Judge | None:
    """From the hub, a folder or "openai:NAME"; by default Lingo-Judge, and None for "none"."""
    if prompt is not None and (isinstance(judge, Judge) or not is_language_model(judge)):
        raise DriveLeoError(f"--judge-prompt is for a language model; give --judge {PREFIX}NAME with it.")
    if isinstance(judge, Judge):
        return judge
    if is_language_model(judge):
        return ChatJudge(str(judge), prompt)
    return None if is_no_judge(judge) else ClassifierJudge(judge, device)
