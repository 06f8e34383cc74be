"""Knowing before the queue: the dry run's counts and estimates, and the rehearsal's measurements."""

import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from drive_leo.apps.cli import app
from drive_leo.checkpoints import loading
from drive_leo.checkpoints.sources import SourceUnavailableError
from drive_leo.errors import DriveLeoError
from drive_leo.scenes import Frame, Question, Scene, frames_from_images, read_scenes, write_scenes
from drive_leo.training import trainer
from drive_leo.training.job import prepare_job
from drive_leo.training.launch import train
from drive_leo.training.objectives.supervised import Supervised
from drive_leo.training.planning import dry_run as planning
from drive_leo.training.planning import rehearsal, survey
from drive_leo.training.planning.dry_run import dry_run, format_dry_run
from drive_leo.training.planning.hours import operations
from drive_leo.training.planning.memory import activation_bytes
from drive_leo.training.recipe import load_recipe
from drive_leo.training.session import load_for_training
from tests import bases, tiny
from tests.model.helpers import TINY_ROSE
from tests.training.helpers import command, logged

GIB = 2**30


def size_of(folder, pattern):
    return sum(path.stat().st_size for path in folder.rglob(pattern))


def one_step(job):
    """The model, the first step as one row, the bytes kept for its backward pass, and its operations."""
    loaded, kept = load_for_training(job, torch.float32), {}
    (batch,) = Supervised(job, loaded).read(job.plan[0]).batches

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = loaded.model(batch.row).loss
        loss.backward()
    weights = {each.untyped_storage().data_ptr() for each in loaded.model.parameters()}
    activations = sum(size for place, size in kept.items() if place not in weights)
    return loaded, batch.row, activations, counter.get_total_flops()


def test_a_dry_run_reads_no_weights_and_foretells_the_run(settings, tmp_path, monkeypatch):
    same = settings | {"output": tmp_path / "run", "keep_best": "loss", "keep_checkpoints": 1}
    same |= {
        "model.feature_cache": tmp_path / "features",
        "validation": tiny.make_scenes(tmp_path, [1], seed=1),
    }
    with monkeypatch.context() as patch:
        patch.delattr(loading, "assemble")
        plan = dry_run("lingoqa-small", same)
    assert not (tmp_path / "run").exists()
    assert "GPU" not in format_dry_run(plan)
    assert (plan["gpu_memory"], plan["dtype"], "training" in plan["host_memory_parts"]) == (0, "fp32", True)
    assert plan["hours"] > 20 * dry_run("lingoqa-small", same | {"device": "cuda"})["hours"]
    assert (plan["steps"], plan["questions"], plan["tokens_estimated"], plan["sampled"]) == (
        7,
        26,
        False,
        False,
    )

    run, disk = train("lingoqa-small", same), plan["disk_parts"]
    assert plan["trainable_parameters"] == sum(
        v.numel() for v in load_file(run / "adapter.safetensors").values()
    )
    checkpoint = size_of(run / "checkpoint-6", "*.safetensors") + size_of(
        run / "checkpoint-6", "optimizer.pt"
    )
    assert plan["checkpoint_disk"] == pytest.approx(checkpoint, rel=0.2)
    assert disk["checkpoints"] == 2 * plan["checkpoint_disk"]
    assert disk["best"] == pytest.approx(size_of(run / "best", "*.safetensors"), rel=0.2)
    features = (load_file(path)["features"] for path in (tmp_path / "features").rglob("*.safetensors"))
    assert disk["feature cache"] == sum(each.nbytes for each in features)


def test_a_large_run_is_sampled_but_its_heaviest_scene_and_any_fault_are_found(
    settings, tmp_path, monkeypatch
):
    clips = read_scenes(settings["data"])
    scenes = [replace(clips[n % 5], id=str(n)) for n in range(150)]
    scenes[77] = replace(scenes[77], questions=(Question("long", "Why?", ("There is one. " * 150,)),))
    write_scenes(tmp_path / "many.jsonl", scenes)
    same = settings | {
        "data": tmp_path / "many.jsonl",
        "output": tmp_path / "run",
        "max_steps": None,
        "epochs": 2,
    }
    same |= {"turns": "independent", "batch_size": 8, "validation": None}
    exact = dry_run("lingoqa-small", same)
    for module in (survey, planning):
        monkeypatch.setattr(module, "SAMPLE", 200)
    sampled = dry_run("lingoqa-small", same)
    assert (exact["sampled"], sampled["sampled"], sampled["questions"]) == (False, True, exact["questions"])
    assert sampled["most_labels_at_once"] == pytest.approx(exact["most_labels_at_once"], rel=0.05)
    assert sampled["tokens"] == pytest.approx(exact["tokens"], rel=0.15)
    assert "scaled from a sample" in format_dry_run(sampled)
    with pytest.raises(DriveLeoError, match=r"Scene '77'.*does not fit"):
        dry_run("lingoqa-small", same | {"model.context": 400})


@pytest.mark.parametrize(
    ("recipe", "model"), [("lingoqa-small", {}), ("rose-stage1", TINY_ROSE | {"rose.blocks": 1})]
)
def test_the_estimates_follow_what_torch_counts(settings, recipe, model):
    changes = {f"model.{key}": value for key, value in model.items()} | {"deepspeed": None, "lora_rank": 0}
    changes |= {
        "max_steps": 1,
        "batch_size": 18,
        "micro_batch_tokens": 10**6,
        "gradient_checkpointing": False,
    }
    job = prepare_job(
        load_recipe(recipe, settings | changes | {"turns": "independent", "questions_per_sequence": 1})
    )
    loaded, _, measured, flops = one_step(job)
    work = survey.measure_workload(job, loaded.processor)
    assert measured < activation_bytes(loaded.model, False, work, 4) < 2 * measured
    if not model:
        # On a CPU, torch leaves attention out of its count.
        assert operations(loaded.model, False, replace(work, attended=0)) == pytest.approx(flops, rel=0.3)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_a_qwens_tokens_cache_and_activations_are_foretold(settings, tmp_path, kind):
    """Its frames keep their shape, here less than a tile, while a second encoder's stay square."""
    encoders = ["base", tiny.make_encoder(tmp_path / "dinov2", "dinov2")]
    model = tiny.write_yaml(
        tmp_path / "m.yaml", base=bases.make_qwen(tmp_path / kind, kind), encoders=encoders
    )
    same = settings | {"model": model, "model.feature_cache": tmp_path / "features", "validation": None}
    same |= {"max_steps": 1, "batch_size": 18, "dtype": "fp32", "gradient_checkpointing": False}
    plan = dry_run("lingoqa-qwen3-vl", same | {"output": tmp_path / "run", "device": "cuda"})
    row, kept = one_step(prepare_job(load_recipe("lingoqa-qwen3-vl", same)))[1:3]
    assert (plan["tokens"], plan["answer_tokens"]) == (len(row.ids), len(row.labelled))
    features = (load_file(path)["features"] for path in (tmp_path / "features").rglob("*.safetensors"))
    assert plan["disk_parts"]["feature cache"] == sum(each.nbytes for each in features)
    assert kept < plan["gpu_memory_parts"]["activations"] < 2 * kept


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Clips of LingoQA's size, with no hub in reach."""

    def unreachable(spec):
        raise SourceUnavailableError("No hub.")

    monkeypatch.setattr(loading, "build_config", unreachable)
    Image.new("RGB", (1600, 900)).save(tmp_path / "a.jpg")
    question = ("What is the current action?", ("I am slowing down. " * 3,))
    questions = tuple(Question(str(n), *question) for n in range(44))
    frames = frames_from_images([tmp_path / "a.jpg"] * 5)
    write_scenes(tmp_path / "s.jsonl", [Scene(str(n), frames, questions) for n in range(4)])
    cameras = tuple(Frame(str(tmp_path / "a.jpg"), 0, f"CAM_{n}") for n in range(6))
    write_scenes(tmp_path / "cameras.jsonl", [Scene("0", cameras, questions[:1])])
    return {"data": tmp_path / "s.jsonl", "output": tmp_path / "run"}


def test_the_large_recipes_fit_the_cards_that_they_are_planned_for(offline, tmp_path, capsys):
    paper = dry_run("lingoqa-8b", offline, ranks=8, gpu_memory=80)
    assert "shipped shapes" in capsys.readouterr().err
    assert paper["tokens"] > 176 * 3072
    assert 7.7e9 < paper["trainable_parameters"] < 7.9e9
    assert paper["fits"]
    assert paper["host_memory"] > 8 * 2 * paper["parameters"]
    assert "about " in format_dry_run(paper)
    assert dry_run("lingoqa-8b-lora", offline, gpu_memory=24)["fits"]
    qwen = dry_run("lingoqa-qwen3-vl", offline, gpu_memory=24)
    assert qwen["fits"]
    assert 5 * 480 < qwen["tokens_unshared"] / qwen["questions"] < 5 * 540
    assert 6 * 512 < dry_run("drivelm-8b", offline | {"data": tmp_path / "cameras.jsonl"})["tokens"] < 7 * 512


def test_a_run_that_does_not_fit_is_told_settings_that_do(offline):
    plan = dry_run("lingoqa-8b-fast", offline, ranks=8, gpu_memory=32)
    whole, adapter = plan["ways_to_fit"]
    assert (plan["fits"], "lora_rank" in whole["settings"], "lora_rank" in adapter["settings"]) == (
        False,
        False,
        True,
    )
    changed = dry_run("lingoqa-8b-fast", offline | whole["settings"], ranks=8, gpu_memory=32)
    assert changed["gpu_memory"] == whole["gpu_memory"] <= 32 * GIB
    assert "deepspeed=zero3" in format_dry_run(plan)
    assert "lower model.max_tiles" in format_dry_run(dry_run("lingoqa-8b-lora", offline, gpu_memory=2))


@pytest.fixture(scope="module")
def comparable(settings, tmp_path_factory):
    """With a base that has a processor, so that transformers can run it too."""
    folder = tmp_path_factory.mktemp("comparable")
    base = bases.make_internvl(folder / "base")
    return settings | {"model": tiny.write_yaml(folder / "m.yaml", base=base, encoders=["base"])}


def test_a_rehearsal_measures_the_real_trainer_and_leaves_nothing(comparable, tmp_path):
    same = comparable | {"output": tmp_path / "runs" / "mine", "keep_best": "loss"}
    same |= {"model.feature_cache": tmp_path / "features"}
    ran = CliRunner().invoke(app, command(same, "--rehearse", "--json")[3:], catch_exceptions=False)
    found = json.loads(ran.stdout)
    assert "Resuming from checkpoint-4" in ran.stderr
    assert list(tmp_path.iterdir()) == []
    run = train("lingoqa-small", same | {"max_steps": 3})
    assert found["losses"][0] == pytest.approx(logged(run)[1])
    assert (found["resumes"], found["base_agrees"], found["steps_to_go"]) == (True, True, 7)
    assert found["checkpoint_disk"] == pytest.approx(size_of(run / "checkpoint-3", "*"), rel=0.05)
    assert found["hours"] * 3600 > 26 / found["questions_per_second"] > 0
    assert "gave the same losses" in rehearsal.format_rehearsal(found)


def test_a_rehearsal_fails_on_a_wrong_base_or_a_broken_resume(comparable, tmp_path, monkeypatch):
    assemble = loading.assemble

    def tied(*given):
        model, untrained = assemble(*given)
        model.language_model.lm_head.weight.data = model.get_input_embeddings().weight.data.clone()
        return model, untrained

    monkeypatch.setattr(loading, "assemble", tied)
    monkeypatch.setattr(trainer, "load_trained_weights", lambda *_: None)
    with pytest.raises(DriveLeoError, match=r"resumed run's losses.*not run as transformers"):
        CliRunner().invoke(
            app, command(comparable | {"output": tmp_path}, "--rehearse")[3:], catch_exceptions=False
        )
