import json
import shutil
import sys
from pathlib import Path

from drive_leo.inference.loading import load_engine
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.scenes import read_scenes


def logged(run, key="loss"):
    history = json.loads((Path(run) / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry[key] for entry in history if key in entry}


def likelihoods(model, scene_file):
    engine, scene = (
        model if isinstance(model, SceneEngine) else load_engine(model),
        read_scenes(scene_file)[2],
    )
    questions, answers = zip(*((each.question, each.answers[0]) for each in scene.questions), strict=True)
    return engine.log_prob(engine.encode(scene.frames), questions, answers)


def rewind(run, step, keep=()):
    """Leave a finished run as it was just after one of its checkpoints."""
    for path in Path(run).iterdir():
        if path.name not in ("run.json", f"checkpoint-{step}", *keep):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def command(settings, *flags, recipe="lingoqa-small"):
    words = [f"{key}={value}" for key, value in settings.items()]
    return [sys.executable, "-m", "drive_leo.apps.cli", "train", recipe, *words, *flags]
