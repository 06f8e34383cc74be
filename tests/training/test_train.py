"""Training in one process: what it learns, what it leaves behind, and how it stops."""

import errno
import json
import os
import shutil
import signal
import sys
from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from drive_leo.checkpoints.exporting import merge
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.errors import DriveLeoError
from drive_leo.inference.loading import load_engine
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.model.leo import Leo
from drive_leo.prompts.trees import Tree, row_of
from drive_leo.scenes import read_scenes, write_scenes
from drive_leo.training import session
from drive_leo.training.launch import train
from drive_leo.training.run_folder import RunFolder
from tests import bases, tiny
from tests.model.helpers import tree_of
from tests.training.helpers import likelihoods, logged, rewind

FULL = {"lora_rank": 0}


def test_it_matches_a_plain_loop_over_one_question_at_a_time(settings, tmp_path):
    changes = {
        "batch_size": 18,
        "max_steps": 3,
        "turns": "independent",
        "micro_batch_tokens": 150,
        "warmup_ratio": 0,
    }
    changes |= {
        "projector_learning_rate": 0.01,
        "schedule": "constant",
        "weight_decay": 0,
        "output": tmp_path,
    }
    run = train("lingoqa-small", settings | FULL | changes)

    loaded = load_model(resolve_model(settings["model"]))
    trained = [
        *loaded.model.bridge.requires_grad_().parameters(),
        *loaded.model.language_model.requires_grad_().parameters(),
    ]
    optimizer, expected = torch.optim.Adam(trained, 0.01), []
    trees = [tree_of(loaded.processor, scene) for scene in read_scenes(settings["data"])]
    for _ in range(4):
        loss = torch.cat(
            [loaded.model(row_of([Tree(t.root, [turn])])).token_losses for t in trees for turn in t.turns]
        ).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        expected.append(loss.item())
    assert [*logged(run).values(), logged(run, "eval_loss")[3]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", [{}, FULL], ids=["lora", "full"])
def test_the_encoders_stay_and_a_reloaded_run_answers_as_before_saving(settings, tmp_path, monkeypatch, kind):
    kept, load = [], session.load_for_training
    monkeypatch.setattr(session, "load_for_training", lambda *given: kept.append(load(*given)) or kept[0])
    run = train("lingoqa-small", settings | kind | {"output": tmp_path})
    before, after = (load_model(resolve_model(each)).model.state_dict() for each in (settings["model"], run))
    changed = {name.split(".")[0] for name in before if not before[name].equal(after[name])}
    assert changed == {"bridge", "language_model"}
    in_memory = SceneEngine(kept[0], "in memory")
    assert likelihoods(run, settings["data"]) == pytest.approx(
        likelihoods(in_memory, settings["data"]), abs=1e-3
    )
    assert load_engine(run).describe()["untrained"] == []


def test_the_folder_records_the_run(reference_run):
    record = json.loads((reference_run / "run.json").read_text())
    assert (record["recipe"]["lora_rank"], len(record["identity"]["data"][0]["fingerprint"])) == (16, 16)
    assert f"{logged(reference_run)[7]:.4f}" in (reference_run / "README.md").read_text()
    assert (reference_run / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert list(logged(reference_run, "eval_loss")) == [3, 6, 7]
    events = EventAccumulator(str(reference_run / "tensorboard")).Reload()
    assert {each.step: each.value for each in events.Scalars("loss")} == pytest.approx(logged(reference_run))


def test_a_merged_run_answers_alike_and_needs_nothing_else(settings, tmp_path):
    model = tiny.make_leo(tmp_path / "parts")
    first = train("lingoqa-small", settings | {"model": model, "output": tmp_path / "first", "max_steps": 2})
    second = train(
        "lingoqa-small", settings | {"model": first, "output": tmp_path / "second", "max_steps": 2}
    )
    assert logged(second)[1] < logged(first)[1]
    expected, merged = likelihoods(second, settings["data"]), merge(second)
    tiny.make_internvl(tmp_path / "parts" / "internvl", tied=True)
    with pytest.raises(DriveLeoError, match="trained on other weights"):
        load_engine(first)
    shutil.rmtree(first)
    shutil.rmtree(tmp_path / "parts")
    with pytest.raises(DriveLeoError, match="which is gone"):
        load_engine(second)
    assert likelihoods(merged, settings["data"]) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(DriveLeoError, match="merge is fixed by the weights"):
        resolve_model(merged, {"merge": "append"})


@pytest.mark.parametrize("kind", [{"lora_dropout": 0.3}, FULL], ids=["lora", "full"])
def test_sigterm_saves_and_the_resumed_losses_are_an_unbroken_runs(
    settings, tmp_path, monkeypatch, capsys, kind
):
    same = settings | kind | {"logging_steps": 3, "save_steps": 100}
    unbroken = train("lingoqa-small", same | {"output": tmp_path / "unbroken"})

    def at_step_four(self, args, state, control, **kwargs):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(session.Display, "on_step_begin", at_step_four)
        with pytest.raises(DriveLeoError, match="after saving checkpoint-4"):
            train("lingoqa-small", same | {"output": tmp_path / "run"})
    with pytest.raises(DriveLeoError, match="has not finished"):
        load_engine(tmp_path / "run")
    resumed = train("lingoqa-small", same | {"output": tmp_path / "run"})
    assert "Resuming from checkpoint-4" in capsys.readouterr().err
    assert logged(resumed) == logged(unbroken)
    assert load_engine(resumed).describe()["weights"] == load_engine(unbroken).describe()["weights"]


def test_a_change_is_refused_by_name_and_a_finished_run_is_left_alone(settings, reference_run, tmp_path):
    run = shutil.copytree(reference_run, tmp_path / "run")
    same, stamps = settings | {"output": run}, {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    train("lingoqa-small", same)
    with pytest.raises(DriveLeoError, match="finished run, which is never overwritten"):
        train("lingoqa-small", same | {"max_steps": 9})
    assert stamps == {path: path.stat().st_mtime_ns for path in run.rglob("*")}

    rewind(run, 3)
    write_scenes(tmp_path / "fewer.jsonl", read_scenes(settings["data"])[1:])
    for change, message in (
        ({"learning_rate": 0.5}, "learning_rate changed from 0.01 to 0.5"),
        ({"model.frames": 1}, "model.frames changed from 2 to 1"),
        ({"data": tmp_path / "fewer.jsonl"}, "the data changed"),
    ):
        with pytest.raises(DriveLeoError, match=message):
            train("lingoqa-small", same | change)
    with pytest.raises(DriveLeoError, match=r"number of ranks \(--nproc\) changed from 1 to 2"):
        train("lingoqa-small", same, nproc=2)
    with pytest.raises(DriveLeoError, match="not a run's"):
        train("lingoqa-small", settings | {"output": tmp_path})
    write_scenes(tmp_path / "moved.jsonl", read_scenes(settings["data"]))
    train("lingoqa-small", same | {"data": tmp_path / "moved.jsonl", "save_steps": 7})
    assert logged(run) == logged(reference_run)
    rewind(run, 7)
    assert logged(train("lingoqa-small", same)) == logged(reference_run)


def test_a_run_begun_with_an_earlier_releases_fault_is_not_resumed(settings, reference_run, tmp_path):
    run = shutil.copytree(reference_run, tmp_path / "run")
    rewind(run, 3)
    faulty = run / "checkpoint-3"
    bases.rewrite(faulty / "drive_leo.json", lambda manifest: manifest.update(faults=["tied"]))
    with pytest.raises(DriveLeoError, match=r"cannot be resumed.*output layer.*Train it again"):
        train("lingoqa-small", settings | {"output": run})

    # One that starts from such a model has been warned, and may go on as it began.
    later = settings | {"model": faulty, "output": tmp_path / "later", "max_steps": 2, "save_steps": 1}
    losses = logged(train("lingoqa-small", later))
    rewind(tmp_path / "later", 1)
    assert logged(train("lingoqa-small", later)) == losses


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("not finite", r"not finite at step 4, on scene 'clip\d'"),
        ("memory", r"Out of memory at step 4.*scene 'clip\d'.*micro_batch_tokens"),
        ("gradient", "gradient is not finite at step 4"),
        ("disk", "Could not save step 6.*No space left.*free some disk"),
        ("memory to save", "Could not save step 6.*memory, not disk"),
    ],
)
def test_a_fault_names_its_cause_and_leaves_the_checkpoint_whole(
    settings, reference_run, tmp_path, monkeypatch, fault, message
):
    run = shutil.copytree(reference_run, tmp_path / "run")
    rewind(run, 3)

    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        if fault == "disk":
            patch.setattr(torch, "save", full_disk)
        elif fault == "memory to save":
            patch.setattr(torch, "save", lambda *_: torch.empty(2**50))
        else:
            place = Leo._in_prompt
            spoil = {
                "not finite": lambda seen: seen * torch.nan,
                "gradient": lambda seen: seen + (seen * 0).sqrt(),
                "memory": lambda seen: torch.empty(2**50),
            }[fault]
            patch.setattr(Leo, "_in_prompt", lambda self, seen, *rest: place(self, spoil(seen), *rest))
        with pytest.raises(DriveLeoError, match=message):
            train("lingoqa-small", settings | {"output": run})
    assert [path.name for path in RunFolder(run).checkpoints()] == ["checkpoint-3"]
    assert not RunFolder(run).staging.exists()
    assert logged(train("lingoqa-small", settings | {"output": run})) == logged(reference_run)


@pytest.mark.parametrize("fault", ["no answer", "does not fit", "does not exist", "not a readable image"])
def test_bad_data_stops_the_run_with_the_scene(settings, tmp_path, fault):
    scenes = read_scenes(tiny.make_scenes(tmp_path / "data"))
    question, frame = scenes[3].questions[0], tmp_path / "data" / "3-2.png"
    if fault == "no answer":
        question = replace(question, answers=(" ",))
    elif fault == "does not fit":
        question = replace(question, question="#" * 9000)
    elif fault == "does not exist":
        frame.unlink()
    else:
        frame.write_bytes(frame.read_bytes()[:-2000])
    write_scenes(tmp_path / "bad.jsonl", [*scenes[:3], replace(scenes[3], questions=(question,))])
    with pytest.raises(DriveLeoError, match=f"Scene 'clip3'.*{fault}"):
        train("lingoqa-small", settings | {"data": tmp_path / "bad.jsonl", "output": tmp_path / "run"})


def test_a_step_stops_for_the_host_as_often_however_many_micro_batches_it_has(
    settings, tmp_path, monkeypatch
):
    stops = []

    def counting(original):
        def counted(tensor):
            stops.extend([1] * ("drive_leo/training/" in sys._getframe(1).f_code.co_filename))
            return original(tensor)

        return counted

    for name in ("item", "tolist", "__float__", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))
    counts = []
    for tokens in (1, 10**6):
        stops.clear()
        changes = {"micro_batch_tokens": tokens, "max_steps": 2, "output": tmp_path / str(tokens)}
        train("lingoqa-small", settings | changes)
        counts.append(len(stops))
    assert counts[0] == counts[1] > 0


def test_shared_frames_are_reported_and_logs_reach_an_integration(settings, tmp_path, capsys):
    apart = tiny.make_scenes(tmp_path / "apart", [1, 1, 1], seed=1)
    short = settings | {"max_steps": 1, "validation": apart}
    run = train("lingoqa-small", short | {"output": tmp_path / "first"})
    assert "shares frames" not in capsys.readouterr().err
    assert len(list(run.rglob("events.*"))) == 1

    shutil.copy(read_scenes(settings["data"])[3].frames[0].path, tmp_path / "apart" / "1-2.png")
    run = train("lingoqa-small", short | {"output": tmp_path / "second", "report_to": "TensorBoard"})
    assert "shares frames with the data, in 1 of its 3 scenes (such as 'clip1')" in capsys.readouterr().err
    (theirs,) = (run / "runs").iterdir()
    (point,) = EventAccumulator(str(theirs)).Reload().Scalars("train/loss")
    assert point.value == pytest.approx(logged(run)[1])
    for name, message in (("wanb", "did you mean 'wandb'"), ("swanlab", "not installed")):
        with pytest.raises(DriveLeoError, match=message):
            train("lingoqa-small", short | {"output": tmp_path / "third", "report_to": name})
