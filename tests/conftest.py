import os
from functools import cache

import pytest

from tests.chromium import started_chromium

# Tiny models gain nothing from threads, and test workers would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import make_leo

    return make_leo(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_scenes(tmp_path_factory):
    from tests.tiny import make_scenes

    return make_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="session")
def scenes(tiny_scenes):
    from drive_leo.scenes import read_scenes

    return read_scenes(tiny_scenes)


@pytest.fixture(scope="session")
def model_on(tmp_path_factory):
    """The path of a one-encoder model file, for the name of a tiny base or a miniature."""
    from tests import tiny
    from tests.bases import make_base

    @cache
    def made(name):
        folder = tmp_path_factory.mktemp(name.replace(".", "_"))
        return tiny.write_yaml(folder / "model.yaml", base=make_base(folder / "base", name), max_new_tokens=6)

    return made


@pytest.fixture(scope="session")
def second_encoder(tmp_path_factory):
    from tests.tiny import make_encoder

    return make_encoder(tmp_path_factory.mktemp("dinov2"), "dinov2")


@pytest.fixture
def cli():
    from typer.testing import CliRunner

    from drive_leo.apps.cli import app

    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="session")
def judge_folder(tmp_path_factory):
    """A random one-logit classifier of Lingo-Judge's class, whose logits fall on both sides of zero."""
    import torch
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    from tests.tiny import VIT, save_random

    letters = [chr(code) for code in range(10, 127)]
    vocabulary = {token: index for index, token in enumerate(["[PAD]", "[CLS]", "[SEP]", "[UNK]", *letters])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, cls_token="[CLS]", sep_token="[SEP]", pad_token="[PAD]", unk_token="[UNK]"
    )
    config = hf.DebertaV2Config(**VIT, vocab_size=len(vocabulary), pooler_hidden_size=16, num_labels=1)
    model = hf.DebertaV2ForSequenceClassification(config).eval()
    folder = tmp_path_factory.mktemp("judge")
    save_random(model, folder, tokenizer)
    typical = tokenizer("[CLS]\nQuestion: Is there a car?\nAnswer: yes.\nStudent: no", return_tensors="pt")
    with torch.no_grad():
        model.classifier.bias -= model(**typical).logits[0]
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def chromium():
    """One for all tests, since a thread cannot start Playwright twice."""
    with started_chromium() as started:
        yield started


@pytest.fixture(autouse=True)
def seeded():
    """So that a test's random numbers do not depend on the tests before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def ordinary_scheduling():
    """As root, the AV1 encoder leaves its caller real-time. Later child processes would starve each other."""
    yield
    if hasattr(os, "sched_getscheduler") and os.sched_getscheduler(0) == os.SCHED_FIFO:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
