"""Estimates, by counting tensors, of what a run needs on each GPU, on each machine and on disk, in bytes."""

from typing import Any

from torch import nn

from drive_leo.checkpoints.assembly import skeleton
from drive_leo.checkpoints.loading import ModelSource
from drive_leo.inference.scheduler import LIVE_TOKENS, SCENE_TOKENS
from drive_leo.model.base import SceneModel
from drive_leo.model.rose import Rose
from drive_leo.training.job import TrainingJob
from drive_leo.training.planning.survey import Pictures, Workload
from drive_leo.training.recipe import Recipe

CUDA_OVERHEAD = 1.5 * 2**30
"""The context, kernels' workspaces and the allocator's slack."""
PROGRAM = 2 * 2**30
"""What a process takes of the host before it loads anything."""
_A_QUESTION = 2**10
_STATE_COPIES, _CHUNK_VALUES = 17, 5 * 64
"""Counted on transformers' chunked delta rule: copies of a head, and rows of a chunk's own matrices."""


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """All, and those that are trained."""
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained)


def on_a_gpu(recipe: Recipe) -> bool:
    return recipe.device in ("auto", "cuda")


def value_bytes(recipe: Recipe) -> int:
    return 2 if recipe.dtype == "bf16" or (recipe.dtype == "auto" and on_a_gpu(recipe)) else 4


def _zero(job: TrainingJob) -> dict[str, Any]:
    return job.deepspeed["zero_optimization"] if job.deepspeed else {"stage": 0}


def _state(model: SceneModel, job: TrainingJob) -> tuple[dict[str, float], float]:
    """A rank's weights, gradients and optimizer on its device, and how much more it has offloaded."""
    (every, trained), size, zero = count_parameters(model), value_bytes(job.recipe), _zero(job)
    if job.deepspeed is None:
        # Trained weights are fp32, with a bf16 copy under autocast. DDP reduces gradients in a copy too.
        weights, gradients = size * every + 4 * trained * (size == 2), 4 * trained * min(job.ranks, 2)
        return {"weights": weights, "gradients": gradients, "optimizer": 8 * trained}, 0
    parts, offloaded = {}, 0.0
    for name, whole, from_stage, offload in (
        ("weights", size * every, 3, "offload_param"),
        ("gradients", size * trained, 2, "offload_optimizer"),
        # An fp32 copy, Adam's two moments, and the gradient widened for the step.
        ("optimizer", 16 * trained, 1, "offload_optimizer"),
    ):
        parts[name] = whole / job.ranks if zero["stage"] >= from_stage else whole
        if zero["stage"] >= from_stage and zero.get(offload, {}).get("device", "none") != "none":
            parts[name], offloaded = 0, offloaded + parts[name]
    parts["gradients"] += 2 * size * min(trained, zero.get("reduce_bucket_size", 5e8))
    if job.shards_weights:
        parts["weights"] += size * min(every, zero.get("stage3_max_live_parameters", 1e9))
    return parts, offloaded


def gpu_bytes(model: SceneModel, job: TrainingJob, work: Workload) -> dict[str, int]:
    size = value_bytes(job.recipe)
    activations = activation_bytes(model, job.recipe.gradient_checkpointing, work, size)
    parts = _state(model, job)[0] | {"activations": activations, "overhead": CUDA_OVERHEAD}
    if job.recipe.method == "grpo":
        parts |= _rollout_bytes(model, job, work, activations)
    if job.recipe.metric and job.shards_weights:
        parts["a whole model to answer with"] = size * count_parameters(model)[0]
    return {name: int(part) for name, part in parts.items()}


def _rollout_bytes(
    model: SceneModel, job: TrainingJob, work: Workload, activations: float
) -> dict[str, float]:
    """The KV cache is gone before the gradient's activations come, so only the larger of them counts."""
    text: Any = model.language_model.config
    size, roots = value_bytes(job.recipe), work.most_root_tokens_at_once
    width = attention_width(text) * text.num_key_value_heads // text.num_attention_heads
    tokens = min(roots, SCENE_TOKENS) + min(LIVE_TOKENS, roots + work.answer_tokens)
    cache = 2 * size * width * (text.num_hidden_layers - stateful_layers(text)) * tokens
    trained = count_parameters(model)[1]
    parts = {
        "activations": max(activations, cache),
        "a step's features": size * roots * sum(each.width for each in model.encoders if each.frozen),
        "starting weights": bool(job.recipe.kl) * trained * (size if job.deepspeed else 4),
    }
    return {name: part for name, part in parts.items() if part}


def depth_and_width(config: Any) -> tuple[int, int]:
    """Of an encoder. One that is no plain transformer is taken for a large one."""
    depth = getattr(config, "num_hidden_layers", getattr(config, "depth", 24))
    return depth, getattr(config, "hidden_size", 1024)


def attention_width(text: Any) -> int:
    """Of all of a language model's heads together."""
    heads = text.num_attention_heads
    return int(heads * (getattr(text, "head_dim", None) or text.hidden_size // heads))


def stateful_layers(text: Any) -> int:
    return list(getattr(text, "layer_types", None) or ()).count("linear_attention")


def _state_bytes(text: Any) -> int:
    """What the delta rule keeps of a token in a layer, in fp32: its products, and its chunk's memory."""
    if not stateful_layers(text):
        return 0
    return int(4 * text.linear_num_value_heads * (_STATE_COPIES * text.linear_value_head_dim + _CHUNK_VALUES))


def activation_bytes(model: SceneModel, checkpointing: bool, work: Workload, size: int = 2) -> float:
    """`size` is the bytes of one value."""

    def kept_for_backward(tokens: float, layers: int, width: int, a_token: float) -> float:
        return tokens * (layers * size * width + 2 * a_token if checkpointing else layers * a_token)

    text: Any = model.language_model.config
    tokens, width = work.most_tokens_at_once, text.hidden_size
    a_token = size * (10 * width + 6 * attention_width(text) + 4 * text.intermediate_size)
    a_token += _rotated_inputs(model, size) + _state_bytes(text)
    language = kept_for_backward(tokens, text.num_hidden_layers, width, a_token)
    language += 14 * work.most_labels_at_once * text.vocab_size + _rotation_bytes(model, work, size)
    passing = 0.0
    for encoder in model.encoders:
        patches = (
            Pictures(work.most_tiles_at_once, work.most_area_at_once).tiles_for(encoder) * encoder.patches**2
        )
        depth, width = depth_and_width(encoder.backbone.config)
        if encoder.frozen:
            passing = max(passing, size * patches * 24 * width)
        else:
            language += kept_for_backward(patches, depth, width, size * 28 * width)
    # A frozen encoder's activations are gone before the language model starts.
    return max(language, passing)


def _rotated_inputs(model: SceneModel, size: int) -> float:
    """A token's rotated copy of each projection's input, as a mean over all layers."""
    if not isinstance(model, Rose):
        return 0
    widths = sum(model.bridge.block_sizes.values()) * model.bridge.spec.blocks
    return float(2 * size * widths / model.language_model.config.num_hidden_layers)


def _rotation_bytes(model: SceneModel, work: Workload, size: int) -> int:
    """ROSE makes every rotation anew for each sequence, and checkpointing does not reach them."""
    if not isinstance(model, Rose):
        return 0
    generator, encoder = model.bridge, model.encoders[0]
    # In fp32: the solver's matrix, factors and result, and the gradient. Then the copy that is applied.
    rotations = (16 + size) * generator.spec.blocks * sum(side**2 for side in generator.block_sizes.values())
    queries = 4 * size * generator.queries.numel()
    a_tile = size * encoder.grid**2 * (2 * encoder.width + 3 * generator.spec.width)
    return int(work.most_sequences_at_once * (rotations + queries) + work.most_tiles_at_once * a_tile)


def host_bytes_to_load(source: ModelSource, size: int = 4) -> int:
    """What one process takes to load a model whose values have `size` bytes."""
    return PROGRAM + size * count_parameters(skeleton(source.config()))[0]


def host_bytes(model: SceneModel, job: TrainingJob, work: Workload, nproc: int) -> dict[str, int]:
    """On a machine of `nproc` ranks."""
    (every, trained), size = count_parameters(model), value_bytes(job.recipe)
    # An earlier stage's trained weights are read in fp32 too.
    loading = size * every + 4 * trained * (
        size == 2 and (job.source.folder is not None or not job.deepspeed)
    )
    resuming = (
        max(_deepspeed_weights(model, job, size), 12 * trained / job.ranks) if job.deepspeed else 8 * trained
    )
    questions = sum(len(scene.questions) for scene in (*job.scenes, *job.validation_scenes))
    parts = {
        "programs and data": (PROGRAM + _A_QUESTION * questions) * (nproc + (job.ranks > 1)),
        "loading or saving": nproc * max(loading, resuming),
        "offloaded": nproc * _state(model, job)[1],
    }
    if not on_a_gpu(job.recipe):
        parts["training"] = nproc * (sum(gpu_bytes(model, job, work).values()) - CUDA_OVERHEAD)
    return {name: int(part) for name, part in parts.items() if part}


def _deepspeed_weights(model: SceneModel, job: TrainingJob, size: int) -> int:
    """DeepSpeed's own copy in a checkpoint: the whole model below ZeRO-3, and from ZeRO-2 the frozen part."""
    (every, trained), stage = count_parameters(model), _zero(job)["stage"]
    return size * (every * bool(stage < 3) + (every - trained) * bool(stage > 1))


def model_bytes(model: SceneModel, job: TrainingJob, weight_bytes: int) -> int:
    """A folder that `--model` takes."""
    saved, trained = count_parameters(model)
    if job.recipe.lora_rank:
        saved = trained + sum(each.numel() for each in model.bridge.parameters() if not each.requires_grad)
    return weight_bytes * (saved - trained) + (weight_bytes if job.deepspeed else 4) * trained


def checkpoint_bytes(model: SceneModel, job: TrainingJob, weight_bytes: int) -> int:
    """The loadable model, plus what resuming needs. `weight_bytes` is 2 in bf16 and 4 in fp32."""
    trained = count_parameters(model)[1]
    resuming = _deepspeed_weights(model, job, weight_bytes) + 12 * trained if job.deepspeed else 8 * trained
    return model_bytes(model, job, weight_bytes) + resuming


def disk_bytes(model: SceneModel, job: TrainingJob, pictures: Pictures) -> dict[str, int]:
    """The most that a run holds at once. `pictures` counts each scene's once."""
    recipe, size = job.recipe, value_bytes(job.recipe)
    # The oldest goes only when the newest is whole. A signal may bring a save that is not due.
    checkpoints = min(recipe.keep_checkpoints, len(job.plan) // recipe.save_steps) + 1
    frozen = (encoder for encoder in model.encoders if encoder.frozen and job.source.spec.feature_cache)
    parts = {
        "checkpoints": checkpoints * checkpoint_bytes(model, job, size),
        "model": model_bytes(model, job, size),
        "best": model_bytes(model, job, size) * bool(recipe.keep_best),
        "feature cache": round(
            size * sum(pictures.tiles_for(each) * each.grid**2 * each.width for each in frozen)
        ),
    }
    return {name: part for name, part in parts.items() if part}


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**28 else f"{count / 2**20:.1f} MiB"
