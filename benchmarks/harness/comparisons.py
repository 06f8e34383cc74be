"""One clip, trained on or answered both ways, with a check that the results agree."""

from collections.abc import Callable, Sequence
from functools import partial
from math import log
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.measuring import Measured, measure, spread
from benchmarks.harness.operations import clip_operations
from benchmarks.harness.plain import PlainLeo
from drive_leo.checkpoints.loading import LoadedModel
from drive_leo.inference.fixed_steps import cuda_graph
from drive_leo.inference.interface import Decoding
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.prompts.trees import Tree, row_of
from drive_leo.scenes import Scene

NEVER_ENDS = -1
"""As an end token, it makes every answer the stated length."""


class Comparison:
    """`rate` is the machine's matrix-multiply rate. The baseline takes `batch` questions at a time.

    Operations are counted only against the usual baseline, PlainLeo. `engine` answers for our side, where
    that is to be the model as `load_engine` holds it.
    """

    def __init__(self, loaded: LoadedModel, rate: float, plain: Any = None, engine: Any = None) -> None:
        self.loaded, self.rate, self.engine = loaded, rate, engine
        self.model: Any = loaded.model
        self.exact = self.model.language_model.dtype == torch.float32
        self.plain = plain or PlainLeo(self.model)

    def _report(
        self, ours: Measured, plain: Measured, agreement: dict[str, Any], *work: Any
    ) -> dict[str, Any]:
        tiles, root, turns, outputs, training = work
        sides = {
            name: {"seconds": side.seconds, "peak_extra_mib": side.peak_bytes and side.peak_bytes / 2**20}
            for name, side in (("ours", ours), ("baseline", plain))
        }
        ratios = {"speedup": plain.seconds / ours.seconds}
        if isinstance(self.plain, PlainLeo):
            count = partial(clip_operations, self.model, tiles, root, training=training)
            needed = {
                "ours": count(turns, outputs * len(turns)),
                "baseline": sum(count([length], outputs) for length in turns),
            }
            ratios["operations_ratio"] = needed["baseline"] / needed["ours"]
            for name, side in (("ours", ours), ("baseline", plain)):
                sides[name]["share_of_matmul_rate"] = needed[name] / side.seconds / self.rate
        return {"questions": len(turns), "root_tokens": root, **ratios, **agreement, **sides}

    def training(self, scene: Scene, batch: int) -> dict[str, Any]:
        """Forward and backward. The optimizer's step is the same on both sides, and is left out."""
        model, processor = self.model.train(), self.loaded.processor
        self.plain.model.train()
        plan = processor.plan(scene.frames)
        turns = [processor.turn(plan.anchor, each.question, each.answers[0]) for each in scene.questions]
        labels = sum(len(turn.answer) for turn in turns)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

        def ours() -> float:
            loss = model(row_of([Tree(processor.root(plan), turns)]).to(model.device)).loss
            loss.backward()
            return float(loss.detach())

        def plain() -> float:
            root, total = processor.root(plan), 0.0
            for start in range(0, len(turns), batch):
                loss = self.plain.summed_loss(root, turns[start : start + batch]) / labels
                loss.backward()
                total += float(loss.detach())
            return total

        def run(side: Callable[[], float]) -> tuple[Measured, Tensor]:
            model.zero_grad()
            measured = measure(side, model.device)
            return measured, torch.cat([_sample(parameter.grad) for parameter in trained])

        (first, our_gradient), (second, their_gradient) = run(ours), run(plain)
        loss_gap = abs(first.result - second.result) / second.result
        gradient_gap = float((our_gradient - their_gradient).norm() / their_gradient.norm())
        agree = (
            loss_gap < 1e-4 and gradient_gap < 1e-3 if self.exact else loss_gap < 1e-2 and gradient_gap < 0.1
        )
        agreement = {"agree": agree, "loss_gap": loss_gap, "gradient_gap": gradient_gap}
        work = (plan.tiles, len(plan.ids), [len(turn) for turn in turns], labels // len(turns), True)
        return self._report(first, second, agreement, *work)

    def prediction(self, scene: Scene, batch: int, new_tokens: int) -> dict[str, Any]:
        model, processor = self.model.eval(), self.loaded.processor
        self.plain.model.eval()
        plan = processor.plan(scene.frames)
        prompts = [processor.prompt(plan.anchor, each.question) for each in scene.questions]
        engine = self.engine or SceneEngine(self.loaded, "benchmark")
        engine.scheduler.end_token = NEVER_ENDS

        def ours() -> list[list[int]]:
            questions = [each.question for each in scene.questions]
            answers = engine.answer(engine.encode(scene.frames), questions, Decoding(new_tokens))
            return [list(answer.ids) for answer in answers]

        def plain() -> list[list[int]]:
            root = processor.root(plan)
            batches = (prompts[start : start + batch] for start in range(0, len(prompts), batch))
            return [answer for some in batches for answer in self.plain.generate(root, some, new_tokens)]

        first, second = measure(ours, model.device), measure(plain, model.device)
        same = _share_equal(first.result, second.result)
        # In bf16, rounding flips near-ties, and an answer then goes its own way.
        starts = _share_equal([each[:1] for each in first.result], [each[:1] for each in second.result])
        agreement = {"agree": same == 1 if self.exact else starts >= 0.8, "share_of_answers_equal": same}
        work = (
            plan.tiles,
            len(plan.ids),
            [len(each) + new_tokens - 1 for each in prompts],
            new_tokens,
            False,
        )
        return self._report(first, second, agreement, *work)

    def fixed_steps(self, scene: Scene, new_tokens: int) -> dict[str, Any]:
        """Decoding an encoded clip in growing steps, in fixed ones, and in those as a CUDA graph."""
        paths: dict[str, dict[str, Any]] = {"growing": {"fixed_steps": False}, "fixed": {"fixed_steps": True}}
        if self.model.eval().device.type == "cuda":
            paths["cuda_graph"] = {"fixed_steps": True, "capture": cuda_graph}
        questions, runs = [each.question for each in scene.questions], {}
        for name, options in paths.items():
            engine = SceneEngine(self.loaded, name, **options)
            answer = partial(engine.answer, engine.encode(scene.frames), questions, Decoding(new_tokens))
            # The first run warms up, and records the graph.
            runs[name] = [measure(answer, self.model.device) for _ in range(4)][1:]
        expected, result = runs["growing"][0].result, {}
        for name, rounds in runs.items():
            answers = rounds[0].result
            result[name] = {
                "tokens_a_second": spread(
                    [sum(each.tokens for each in answers) / run.seconds for run in rounds]
                ),
                "share_of_answers_equal": _share_equal(answers, expected),
                # Random weights write tokens that have no text, so their probabilities are compared too.
                "confidence_gap": median(
                    abs(log(a.confidence / b.confidence)) for a, b in zip(answers, expected, strict=True)
                ),
            }
        agree = all(
            each["share_of_answers_equal"] == 1 and each["confidence_gap"] < 1e-4
            if self.exact
            else each["confidence_gap"] < 0.1
            for each in result.values()
        )
        return {"agree": agree, **result}


def _sample(gradient: Tensor) -> Tensor:
    return gradient.flatten()[:: gradient.numel() // 100_003 + 1].float().cpu()


def _share_equal(first: Sequence[Any], second: Sequence[Any]) -> float:
    return sum(a == b for a, b in zip(first, second, strict=True)) / len(first)
