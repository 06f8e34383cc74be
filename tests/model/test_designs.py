"""Every design of the Leo study trains, saves, reloads and answers; a senseless one is refused."""

import pytest
import torch
from PIL import Image
from transformers import AutoModel

from drive_leo.checkpoints.blueprint import build_config, shipped_config
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.checkpoints.saving import save_model
from drive_leo.errors import DriveLeoError
from drive_leo.inference.loading import load_engine
from drive_leo.inference.scene_engine import SceneEngine
from drive_leo.presets import shipped_names
from drive_leo.prompts.trees import Tree
from drive_leo.training.parts import unfreeze
from drive_leo.training.recipe import load_recipe
from tests import tiny
from tests.model.helpers import TINY_ROSE, load, run, tree_of, visual_tokens

MERGES = ("interleave", "append", "channel", "cross_attention")
DESIGNS = [
    *({"merge": merge, "fusion": fusion} for merge in MERGES for fusion in ("post", "pre")),
    *({"tiling": tiling} for tiling in ("none", "grid", "overlap")),
    *({"encoders": ["base", second]} for second in ("dinov2", "convnext", "clip", "siglip")),
    {"encoders": ["siglip"]},
    {"encoders": ["siglip", "sam", "dinov2"], "base": "qwen2", "token_grid": 2},
    TINY_ROSE | {"encoders": ["siglip"], "base": "qwen2"},
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    made = {
        kind: tiny.make_encoder(folder / kind, kind)
        for kind in ("sam", "dinov2", "convnext", "clip", "siglip")
    }
    return made | {"base": "base", "qwen2": tiny.make_language_model(folder / "qwen2", "qwen2")}


@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: "-".join(map(str, design.values())))
def test_a_design_trains_saves_reloads_and_answers(design, sources, tiny_model, scenes, tmp_path):
    design = dict(design)
    if "encoders" in design:
        design["encoders"] = [sources[name] for name in design["encoders"]]
    if "base" in design:
        design["base"] = sources[design["base"]]
    loaded, scene = load(tiny_model, **design), scenes[2]
    model, tree = loaded.model, tree_of(loaded.processor, scene)
    unfreeze(model, load_recipe("lingoqa-small", {"data": "x", "train": "bridge,encoders", "lora_rank": 0}))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-3), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(run(model.train(), tree).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    changed = {name for name, value in model.state_dict().items() if not value.equal(before[name])}
    assert all(any(name.startswith(f"encoders.{n}.") for name in changed) for n in range(len(model.encoders)))
    assert not any(name.startswith("language_model.") for name in changed)

    save_model(loaded, tmp_path)
    reloaded = load_engine(tmp_path, device="cpu")
    questions, answers = zip(*((each.question, each.answers[0]) for each in scene.questions), strict=True)
    apart = [-run(model.eval(), Tree(tree.root, [turn])).token_losses.sum().item() for turn in tree.turns]
    encoded, original = reloaded.encode(scene.frames), SceneEngine(loaded, "before")
    assert reloaded.log_prob(encoded, questions, answers) == pytest.approx(apart, abs=1e-3)
    assert reloaded.answer(encoded, questions) == original.answer(original.encode(scene.frames), questions)


def test_append_holds_the_tokens_of_interleave_in_another_order(tiny_model):
    tiles = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    mixed, appended, joined = (
        visual_tokens(load(tiny_model, merge=each).model, tiles) for each in MERGES[:3]
    )
    torch.testing.assert_close(appended, torch.cat([mixed[:, 0::2], mixed[:, 1::2]], 1))
    torch.testing.assert_close(joined, mixed[:, 0::2] + mixed[:, 1::2])


@pytest.mark.parametrize(
    ("design", "reason"),
    [
        ({"encoders": ["base"], "merge": "channel"}, "this model has one"),
        ({"encoders": ["base"], "fusion": "pre"}, "this model has one"),
        ({"architecture": "rose"}, "ROSE has one encoder"),
        ({"rose.blocks": 2}, "do nothing in Leo"),
        (TINY_ROSE | {"rose.blocks": 5}, "equal blocks"),
        ({"tiling": "grid", "grid": [1, 1]}, "no tiling"),
        ({"encoders.1.image_size": 40}, "multiple of 16"),
        ({"encoders.0.image_size": 64}, "runs only at 32 px"),
        ({"merge": "blend"}, "'interleave', 'append', 'channel' or 'cross_attention'"),
        ({"marge": "append"}, "nearest known one is 'merge'"),
        ({"encoders.1.imagesize": 32}, "nearest known one is 'image_size'"),
        ({"encoders.7.source": "x"}, "numbered from 0"),
        ({"context": 10**6}, "beyond the 8192 positions"),
        ({"frames": 0}, "1 or more"),
    ],
)
def test_a_senseless_design_is_refused_with_the_reason(tiny_model, design, reason):
    with pytest.raises(DriveLeoError, match=reason):
        load(tiny_model, **design)


def test_assembly_is_seeded_and_says_once_what_is_untrained(tiny_model, capsys):
    state = torch.get_rng_state()
    assert load(tiny_model).weights == load(tiny_model).weights != load(tiny_model, seed=1).weights
    assert torch.get_rng_state().equal(state)
    load_engine(tiny_model)
    assert capsys.readouterr().err.count("second projector is untrained") == 1
    load_engine(tiny_model, settings={"encoders": ["base"]})
    assert "untrained" not in capsys.readouterr().err


@pytest.mark.parametrize("preset", [name for name in shipped_names("models") if "small" not in name])
def test_the_large_presets_have_the_tokens_that_they_claim(preset):
    layout = build_config(resolve_model(preset).spec, shipped_config).layout()
    assert (layout.tile_size, layout.tokens_per_tile) == {
        "qwen": (512, 256),
        "qwen2.5": (448, 256),
        "qwen3": (512, 256),
        "qwen3.5": (512, 256),
        "leo": (512 if "qwen" in preset else 448, 512),
        "single": (448, 256),
        "rose": (384, 0),
    }[preset.split("-")[0]]


@pytest.mark.real_weights
@torch.no_grad()
def test_real_dinov2_gives_its_own_patches(tiny_model, scenes):
    second = {"source": "facebook/dinov2-small", "image_size": 56}
    loaded = load_model(resolve_model(tiny_model, {"encoders": ["base", second]}))
    image = Image.open(scenes[0].frames[0].path).resize((56, 56))
    tile = (
        torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(1, 56, 56, 3).permute(0, 3, 1, 2)
    )
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    patches = AutoModel.from_pretrained("facebook/dinov2-small")((tile / 255 - mean) / std).last_hidden_state[
        0, 1:
    ]
    torch.testing.assert_close(
        loaded.model.encoders[1](tile)[0, 1], patches[[2, 3, 6, 7]].flatten(), atol=1e-4, rtol=0
    )
    assert run(loaded.model, tree_of(loaded.processor, scenes[0])).loss.isfinite()
