"""On the same completions, GRPO's loss and gradients are those of the slow obvious way, and of TRL."""

import copy

import pytest
import torch

from drive_leo.model.encoders import VisionEncoder
from drive_leo.prompts.trees import Tree, Turn, row_of
from drive_leo.scenes import Question, Scene, write_scenes
from drive_leo.training.job import prepare_job
from drive_leo.training.objectives import grpo
from drive_leo.training.recipe import load_recipe
from drive_leo.training.session import load_for_training
from tests import bases
from tests.model.helpers import TINY_ROSE, gradients
from tests.training import rewards

GROUP, TEMPERATURE = 5, 0.3
QUESTIONS = (
    Question("0", "What colour is the light?", ("red",)),
    Question("1", "Is there a car?", ("Yes",)),
    Question("2", "Why?", parent="1"),
)


def one_at_a_time(loaded, start, scene, groups, kl):
    """Each completion is a sequence of its own, with its own frames and question."""
    processor, total = loaded.processor, 0
    plan = processor.plan(scene)
    for question, answers in zip(scene.questions, groups, strict=True):
        history = [("Is there a car?", "Yes")] if question.parent else []
        prompt = processor.prompt(plan.anchor, question.question, history)
        marks = torch.tensor(
            [rewards.Varied(question.question, (), each.text) for each in answers], dtype=torch.float32
        )
        for answer, advantage in zip(answers, (marks - marks.mean()) / (marks.std() + 1e-4), strict=True):
            row = row_of([Tree(processor.root(plan), [Turn(prompt, answer.ids)])])
            now, then = (
                (model(row).logits / TEMPERATURE).log_softmax(-1)[range(len(answer.ids)), answer.ids]
                for model in (loaded.model, start)
            )
            ratio = (now - now.detach()).exp()
            clipped = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            total += (clipped + kl * ratio * ((then - now).exp() - (then - now) - 1)).sum()
    return total / sum(len(answer.ids) for answers in groups for answer in answers)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {"kl": 0.3 * (number % 2)}) for number, name in enumerate(bases.OWN)),
        ("leo", {"lora_rank": 0, "kl": 0.3, "micro_batch_tokens": 1, "gradient_checkpointing": True}),
        ("leo", {f"model.{key}": value for key, value in TINY_ROSE.items()}),
    ],
)
def test_the_loss_and_gradients_are_those_of_each_completion_alone(
    name, changes, model_on, tiny_model, scenes, tmp_path, monkeypatch
):
    scene = Scene("a", scenes[0].frames, QUESTIONS, state={"speed_mps": 3})
    write_scenes(tmp_path / "s.jsonl", [scene])
    settings = {"model": tiny_model if name == "leo" else model_on(name), "data": tmp_path / "s.jsonl"}
    settings |= {"output": tmp_path, "train": "bridge,language", "rewards": f"{rewards.__file__}:Varied"}
    settings |= {
        "group_size": GROUP,
        "temperature": TEMPERATURE,
        "model.max_new_tokens": 2,
        "model.max_tiles": 2,
    }
    job = prepare_job(load_recipe("grpo-small", settings | changes))
    loaded, drawn, draw = load_for_training(job, torch.float32), [], grpo.draw
    objective, start = grpo.Grpo(job, loaded, torch.device("cpu")), copy.deepcopy(loaded.model)
    for parameter in (each for each in loaded.model.parameters() if each.requires_grad):
        parameter.data += 0.02 * torch.randn_like(parameter)
    monkeypatch.setattr(grpo, "draw", lambda *given: drawn.extend(draw(*given)) or drawn)
    encodings = []
    for encoder in (each for each in loaded.model.modules() if isinstance(each, VisionEncoder)):
        encoder.register_forward_hook(lambda module, *_: encodings.append(module))

    with objective.share(objective.read(job.plan[0]), 1) as share:
        loaded.model.train()
        loss = 0
        for batch in share.batches:
            (part := objective.token_losses(loaded.model, batch).sum() / share.labels).backward()
            loss += part.item()
    assert encodings == list(loaded.model.encoders)
    found = gradients(loaded.model)

    groups = [drawn[at : at + GROUP] for at in range(0, len(drawn), GROUP)]
    expected = one_at_a_time(loaded, start.requires_grad_(False), scene, groups, job.recipe.kl)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-4)
    ours, theirs = (
        torch.cat([each[key].flatten() for key in found]) for each in (found, gradients(loaded.model))
    )
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()

    marks = [
        {rewards.Varied(q.question, (), a.text) for a in each}
        for q, each in zip(QUESTIONS, groups, strict=True)
    ]
    learnt = [
        {a.ids for a in each}
        for each, own in zip(groups, marks, strict=True)
        if len(own) > 1 or job.recipe.kl
    ]
    assert sum(len(batch.scenes) for batch in share.batches) == sum(
        len(ids) for each in learnt for ids in each
    )


@pytest.mark.parametrize("settings", [{}, {"kl": 0.5, "temperature": 0.7}])
def test_the_loss_and_gradient_are_trls(tmp_path, settings):
    pytest.importorskip("trl", reason="TRL is not installed")
    from benchmarks.training import grpo as benchmark

    case = benchmark.make_case(bases.make_smolvlm(tmp_path / "base"), tmp_path, 3, **settings)
    found = benchmark.agreement(case, benchmark.trl_step(case))
    assert found["agree"], found
