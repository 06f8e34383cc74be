"""`hf:` models of our own families, and those that think before they answer."""

import pytest
import torch
import transformers as hf

from drive_leo.checkpoints.loading import resolve_model
from drive_leo.inference.interface import Decoding
from drive_leo.inference.loading import load_engine
from drive_leo.inference.pictures import as_frames
from tests import bases
from tests.model.helpers import picture

QUESTION = "Is there a car?"


@pytest.mark.parametrize("name", ["internvl", "qwen3_vl", "qwen3_5"])
def test_a_base_answers_alike_through_transformers_and_through_the_engine(model_on, name):
    settings, frames = {"max_new_tokens": 5, "max_tiles": 2}, as_frames(picture(200, 100))
    ours = load_engine(model_on(name), settings=settings)
    theirs = load_engine(f"hf:{resolve_model(model_on(name)).spec.base}", settings=settings)
    expected, found = (list(each.generate(each.encode(frames), QUESTION))[-1] for each in (ours, theirs))
    assert (found.text, found.prompt_tokens) == (expected.text, expected.prompt_tokens)
    assert found.confidence == pytest.approx(expected.confidence, rel=1e-3)
    assert theirs.yes_probabilities(theirs.encode(frames), [QUESTION]) == pytest.approx(
        ours.yes_probabilities(ours.encode(frames), [QUESTION]), abs=1e-4
    )


@pytest.mark.parametrize("template_opens_it", [True, False])
def test_thinking_is_never_taken_for_the_answer(tmp_path, template_opens_it):
    base = bases.make_qwen(tmp_path, "qwen3_5", "<think>\n" * template_opens_it)
    engine, tokenizer = load_engine(f"hf:{base}"), hf.AutoTokenizer.from_pretrained(base)
    script = tokenizer.encode(
        "<think>\n" * (not template_opens_it) + "No, no. " * 40 + "\n</think>\n\nYes<|im_end|>"
    )

    def ask(limit):
        # The random model is made to say the script.
        tokens = iter(script)
        forcing = engine._model.lm_head.register_forward_hook(
            lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(tokens)), 50.0)
        )
        with forcing:
            return engine.answer(engine.encode(()), [QUESTION], Decoding(limit))[0]

    whole, cut = ask(None), ask(4)
    assert (whole.text, whole.cut_short) == ("Yes", False)
    assert whole.reasoning == ("No, no. " * 40).strip() and whole.tokens > engine.settings.max_new_tokens
    assert whole.written == f"<think>\n{whole.reasoning} \n</think>\n\nYes"
    assert whole.yes_probability > 0.99
    assert (cut.text, cut.cut_short, cut.yes_probability) == ("", True, None)
