"""`hf:` models of our own families, and those that think before they answer."""

from dataclasses import replace

import pytest
import torch
import transformers as hf

from drive_leo.checkpoints.loading import resolve_model
from drive_leo.errors import DriveLeoError
from drive_leo.families import qwen3_5
from drive_leo.inference.interface import Decoding
from drive_leo.inference.loading import load_engine
from drive_leo.inference.pictures import as_frames
from drive_leo.scenes import Scene
from tests import bases, tiny
from tests.model.helpers import picture

QUESTION = "Is there a car?"


@pytest.mark.parametrize("name", ["internvl", "qwen3_vl", "qwen3_5"])
def test_a_base_answers_alike_through_transformers_and_through_the_engine(model_on, name):
    settings, frames = {"max_new_tokens": 5, "max_tiles": 2}, Scene("a", as_frames(picture(200, 100)))
    if name != "qwen3_vl":
        frames = replace(frames, state={"speed_mps": 8.1}, system="Drive.")
    ours = load_engine(model_on(name), settings=settings)
    theirs = load_engine(f"hf:{resolve_model(model_on(name)).spec.base}", settings=settings)
    expected, found = (list(each.generate(each.encode(frames), QUESTION))[-1] for each in (ours, theirs))
    assert (found.text, found.prompt_tokens) == (expected.text, expected.prompt_tokens)
    assert found.confidence == pytest.approx(expected.confidence, rel=1e-3)
    assert theirs.yes_probabilities(theirs.encode(frames), [QUESTION]) == pytest.approx(
        ours.yes_probabilities(ours.encode(frames), [QUESTION]), abs=1e-4
    )


@pytest.mark.parametrize("kind", ["ours", "hf"])
@pytest.mark.parametrize("opener", ["the template", "think", "the model"])
def test_a_thought_has_room_to_finish_and_is_never_taken_for_the_answer(tmp_path, kind, opener):
    base = bases.make_qwen(tmp_path, "qwen3_5", "<think>\n" * (opener == "the template"))
    if opener == "think":
        switch = "{{ '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}"
        (tmp_path / "chat_template.jinja").write_text(bases.template("", thought=switch))
    name = f"hf:{base}" if kind == "hf" else tiny.write_yaml(tmp_path / "model.yaml", base=base)
    engine, tokenizer = load_engine(name), hf.AutoTokenizer.from_pretrained(base)
    engine.settings = engine.settings.model_copy(update={"max_new_tokens": 8})
    network = engine._model if kind == "hf" else engine.model.language_model
    thought = "<think>\n" * (opener == "the model") + "No, no. " * 4 + "\n</think>\n\nYes<|im_end|>"

    def ask(script, limit=None, think=opener == "think"):
        # The random model is made to say the script.
        tokens = iter(tokenizer.encode(script))
        forcing = network.lm_head.register_forward_hook(
            lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(tokens)), 50.0)
        )
        with forcing:
            scene = engine.encode((), settings={"think": True} if think else {})
            return list(engine.generate(scene, QUESTION, Decoding(limit, stop=("no.",))))

    *growing, whole = ask(thought)
    assert (whole.text, whole.cut_short, whole.reasoning) == ("Yes", False, ("No, no. " * 4).strip())
    assert whole.tokens > 8 and whole.yes_probability > 0.99
    assert whole.written == f"<think>\n{whole.reasoning} \n</think>\n\nYes"
    assert all("Yes".startswith(a.text) and whole.reasoning.startswith(a.reasoning or "") for a in growing)
    cut = ask(thought, 4)[-1]
    assert (cut.text, cut.cut_short, cut.yes_probability, cut.tokens) == ("", True, None, 4)
    if opener != "the template":
        rambling = ask("Yes, yes. " * 20, think=False)[-1]
        assert (rambling.tokens, rambling.cut_short, rambling.reasoning) == (8, True, None)


def test_a_base_that_cannot_reason_refuses_to(model_on):
    for name in (model_on("internvl"), f"hf:{resolve_model(model_on('internvl')).spec.base}"):
        with pytest.raises(DriveLeoError, match="has not learnt to reason"):
            load_engine(name, settings={"think": True})


@pytest.mark.parametrize(("device", "installed"), [("cuda", False), ("cuda", True), ("cpu", False)])
def test_a_gpu_is_told_of_missing_fused_kernels(device, installed, monkeypatch, capsys):
    monkeypatch.setattr(qwen3_5, "find_spec", lambda name: installed)
    qwen3_5._mention_kernels.__wrapped__(device)
    told = "pip install flash-linear-attention" in capsys.readouterr().err
    assert told == (device == "cuda" and not installed)
