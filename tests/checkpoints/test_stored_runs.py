"""Stored runs: those with an earlier release's faults, adapters on adapters, moved ones, and the hub's."""

import json
import shutil
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from drive_leo.checkpoints.exporting import export, merge
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.checkpoints.saving import save_model
from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Query
from drive_leo.inference.loading import load_engine
from drive_leo.inference.pictures import as_frames
from drive_leo.model.feature_cache import FeatureCache
from drive_leo.prompts.trees import Tree
from tests import places, tiny
from tests.model.helpers import load, run, save_adapter, tree_of

FAULTY = places.FIXTURES / "faulty-v1"
QUERIES = ["Is it red?", Query("Why?", (("Is it red?", "Yes."),))]


def behaviour(model, frames, **settings):
    predictor = load_engine(model, settings=settings)
    scene = predictor.encode(as_frames(frames))
    return {
        "answers": [answer.text for answer in predictor.answer(scene, QUERIES)],
        "log_probs": pytest.approx(predictor.log_prob(scene, QUERIES, ["Yes.", "It is red."]), abs=1e-3),
    }


def same(first, second):
    return first["answers"] == second["answers"] and first["log_probs"] == second["log_probs"].expected


@pytest.mark.parametrize("folder", ["whole", "adapter"])
def test_a_run_with_the_old_prompt_and_tied_layer_answers_as_it_did(tmp_path, monkeypatch, capsys, folder):
    monkeypatch.chdir(shutil.copytree(FAULTY, tmp_path / "stored"))
    expected = json.loads(Path("expected.json").read_text())[folder]
    assert behaviour(folder, "frame.png") == expected
    notice = capsys.readouterr().err
    assert all(words in notice for words in ("no start token", "output layer", "train it again"))

    # The faults go with the weights, and a new model on the same base has neither.
    save_model(load(folder), "again")
    assert behaviour("again", "frame.png") == expected
    assert "train it again" in capsys.readouterr().err
    save_model(load(tiny.write_yaml("new.yaml", base="base", max_new_tokens=6)), "new")
    assert behaviour("new", "frame.png") != expected
    assert "train it again" not in capsys.readouterr().err
    with pytest.raises(DriveLeoError, match="would answer otherwise in transformers"):
        export(folder)


@torch.no_grad()
def test_a_folder_of_the_second_version_keeps_its_prompt_and_losses():
    """It is a Qwen that takes video and has learnt to reason."""
    loaded = load(places.FIXTURES / "model-v2/run")
    plan = loaded.processor.plan(as_frames([FAULTY / "frame.png"] * 3))
    turn = loaded.processor.turn(plan.anchor, "Why?", "Stop.", reasoning="It is red.")
    expected = json.loads((places.FIXTURES / "model-v2/expected.json").read_text())
    assert [*plan.ids, *loaded.processor.prompt(plan.anchor, "Why?")] == expected["ids"]
    loss = run(loaded.model, Tree(loaded.processor.root(plan), [turn])).loss
    assert float(loss) == pytest.approx(expected["loss"], abs=1e-4)


@torch.no_grad()
def test_a_small_adapter_survives_bf16(model_on, tmp_path):
    first = save_adapter(model_on("smolvlm"), tmp_path / "first", size=0.001)
    second = save_adapter(first, tmp_path / "second", torch.bfloat16, size=0.001)

    def layer(model, dtype, **options):
        loaded = load_model(resolve_model(model), dtype, **options)
        return loaded.model.language_model.model.layers[0].mlp.up_proj

    untouched = layer(model_on("smolvlm"), torch.float32).weight
    update = layer(second, torch.float32).weight - untouched
    assert update.norm() > 1.2 * (layer(first, torch.float32).weight - untouched).norm()

    def error(found):
        return float((found - update).norm() / update.norm())

    rounded = untouched.bfloat16().float()
    assert error((rounded + update).bfloat16().float() - rounded) > 0.5
    assert error(layer(second, torch.bfloat16).weight - rounded) < 0.02
    carrying = layer(second, torch.bfloat16, carry=True)
    assert carrying.weight.dtype == torch.bfloat16
    carrying.weight.zero_()
    assert error(carrying(torch.eye(update.shape[1], dtype=torch.bfloat16)).T.float()) < 0.02


def test_features_made_under_autocast_are_cached_apart(tiny_model, scenes, tmp_path):
    loaded = load(tiny_model)
    tree = tree_of(loaded.processor, scenes[0])
    expected = run(loaded.model, tree).logits
    loaded.model.feature_cache = FeatureCache(tmp_path)
    with torch.autocast("cpu", torch.bfloat16):
        run(loaded.model, tree)
    torch.testing.assert_close(run(loaded.model, tree).logits, expected, atol=1e-5, rtol=0)
    assert len(list(tmp_path.iterdir())) == 2 * len(loaded.model.encoders)


def test_base_says_where_an_adapters_base_or_earlier_run_has_gone(model_on, scenes, tmp_path):
    base = shutil.copytree(resolve_model(model_on("smolvlm")).spec.base, tmp_path / "base")
    model = tiny.write_yaml(tmp_path / "model.yaml", base=str(base), max_new_tokens=4)
    first = save_adapter(model, tmp_path / "first")
    second = save_adapter(first, tmp_path / "second")
    expected = behaviour(second, scenes[0])

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(DriveLeoError, match="--base FOLDER"):
        load(second)
    assert same(behaviour(second, scenes[0], base=str(moved)), expected)
    moved.rename(base)
    earlier = first.rename(tmp_path / "earlier")
    with pytest.raises(DriveLeoError, match="--base FOLDER"):
        load(second)
    with pytest.raises(DriveLeoError, match="is a run; give that model's own folder"):
        load(earlier, base=str(second))
    merged = merge(second, base=earlier)
    assert same(behaviour(merged, scenes[0]), expected)
    assert resolve_model(merged).spec.base == str(base)


def commit_of(folder):
    return sha1(b"".join(path.read_bytes() for path in folder.glob("*.safetensors"))).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback, which serves the folders OWNER/NAME in the path that it gives.

    A folder's commit follows from its weights, and OWNER/NAME@COMMIT is an earlier one. `gated` refuses all.
    """
    root = tmp_path / "hub"

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = self.path.partition("?")[0].strip("/").removeprefix("api/models/").split("/")
            folder, kind = root.joinpath(*parts[:2]), parts[2]
            if (earlier := folder.with_name(f"{folder.name}@{parts[3]}")).exists():
                folder = earlier
            commit = commit_of(folder)
            files = {str(each.relative_to(folder)): each for each in folder.rglob("*") if each.is_file()}
            listed = [
                {
                    "type": "file",
                    "path": name,
                    "size": path.stat().st_size,
                    "oid": sha1(name.encode()).hexdigest(),
                }
                for name, path in files.items()
            ]
            about = {"id": "/".join(parts[:2]), "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            wanted = files.get("/".join(parts[4:]))
            lacking = "RepoNotFound" if not files else "EntryNotFound" * (kind == "resolve" and not wanted)
            body = wanted.read_bytes() if wanted else json.dumps(listed if kind == "tree" else about).encode()
            lacking = "GatedRepo" if parts[0] == "gated" else lacking
            self.send_response({"": 200, "GatedRepo": 403}.get(lacking, 404))
            self.send_header("X-Error-Code", lacking)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield root
        server.shutdown()


def test_a_run_on_the_hub_is_a_model(hub, model_on, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = save_adapter(model_on("smolvlm"), hub / "lab/night")
    (trained / "checkpoint-9").mkdir()
    (trained / "checkpoint-9/optimizer.pt").write_bytes(b"large")
    assert same(behaviour("lab/night", scenes[0]), behaviour(trained, scenes[0]))
    assert not list(tmp_path.glob("cache/**/optimizer.pt"))
    assert merge("lab/night") == tmp_path / "night-merged"

    shutil.copytree(resolve_model(trained).spec.base, hub / "lab/plain")
    with pytest.raises(DriveLeoError, match="not a drive-leo run; to ask it questions give hf:lab/plain"):
        resolve_model("lab/plain")
    with pytest.raises(DriveLeoError, match="could not be fetched"):
        resolve_model("lab/absent")


def publish_update(folder):
    shutil.copytree(folder, f"{folder}@{commit_of(folder)}")
    for path in folder.glob("*.safetensors"):
        save_file({name: 2 * value for name, value in load_file(path).items()}, path, {"format": "pt"})


def test_a_run_keeps_the_revisions_that_it_was_trained_on(
    hub, model_on, second_encoder, scenes, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    base = shutil.copytree(resolve_model(model_on("smolvlm")).spec.base, hub / "lab/base")
    encoder = shutil.copytree(second_encoder, hub / "lab/eye")
    model = tiny.write_yaml("model.yaml", base="lab/base", encoders=["base", "lab/eye"], max_new_tokens=4)
    first = save_adapter(model, hub / "lab/first")
    second = save_adapter("lab/first", tmp_path / "second")
    revisions = {"lab/base": commit_of(base), "lab/eye": commit_of(encoder)}
    assert resolve_model(second).spec.revisions == revisions
    expected, untouched = behaviour(second, scenes[0]), load(model).weights

    for folder in (base, encoder, first):
        publish_update(folder)
    shutil.rmtree("cache")
    assert load(model).weights != untouched == load(model, revisions=revisions).weights
    assert same(behaviour(second, scenes[0]), expected)
    with pytest.raises(DriveLeoError, match=r"other weights.*--base NAME@COMMIT"):
        load(second, base="lab/base@main")


def test_a_gated_model_says_how_to_get_access(hub):
    for opening in (lambda: load("single-small", base="gated/model"), lambda: load("gated/model")):
        with pytest.raises(
            DriveLeoError, match=r"access at https://huggingface\.co/gated/model.*hf auth login"
        ):
            opening()


@pytest.mark.parametrize(
    ("trained_in", "opened_in"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
def test_a_run_on_a_resized_encoder_opens_in_the_other_precision(tiny_model, tmp_path, trained_in, opened_in):
    smaller_sam = {"encoders.1.image_size": 32}
    expected = load_model(resolve_model(tiny_model, smaller_sam), trained_in).model.encoders[1]
    trained = save_adapter(tiny_model, tmp_path, trained_in, **smaller_sam)
    found = load_model(resolve_model(trained), opened_in).model.encoders[1]
    torch.testing.assert_close(found.state_dict(), expected.to(opened_in).state_dict(), atol=0, rtol=0)
