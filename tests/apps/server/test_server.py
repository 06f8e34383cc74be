"""`serve`, through OpenAI's own client: its answers, its refusals, its queue and its end."""

import base64
import http.client
import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import openai
import pytest
import uvicorn
from PIL import Image, PngImagePlugin

from drive_leo.apps.server import listening, room
from drive_leo.apps.server.access import made_secret
from drive_leo.apps.server.limits import Limits
from drive_leo.apps.server.listening import listen, serve, web_server
from drive_leo.checkpoints.loading import load_model, resolve_model
from drive_leo.checkpoints.saving import save_model
from drive_leo.errors import DriveLeoError
from drive_leo.inference import loading
from drive_leo.inference.interface import Decoding, Query
from drive_leo.inference.loading import load_engine
from drive_leo.scenes import read_scenes
from drive_leo.workflows.ask import ask
from tests import tiny
from tests.inference.test_hf import make_llava
from tests.model.helpers import TINY_ROSE, stir

TOOL = {"type": "function", "function": {"name": "get_time", "parameters": {"type": "object"}}}


def picture(content):
    url = (
        content if isinstance(content, str) else f"data:image/png;base64,{base64.b64encode(content).decode()}"
    )
    return {"type": "image_url", "image_url": {"url": url}}


def drawn(size=(8, 8), kind="PNG", **options):
    Image.new("RGB", size).save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def user(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts],
    }


def chat(client, *messages, **options):
    return client.chat.completions.create(
        **{"model": "tiny", "messages": messages or [user("Why?")]} | options
    )


def text(completion):
    return completion.choices[0].message.content


def request(client, method, path, body=None, **options):
    """For what OpenAI's client will not send."""
    with closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        connection.request(method, path, body, **options)
        response = connection.getresponse()
        return response.status, json.load(response)


def wait_for_load(client, running, waiting):
    while request(client, "GET", "/health")[1] != {"status": "ok", "running": running, "waiting": waiting}:
        time.sleep(0.01)


class Held:
    """A real engine that repeats its first token until it is let go, and lists the questions it began."""

    def __init__(self, engine):
        self.engine, self.go, self.begun = engine, threading.Event(), []

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def generate(self, scene, query, decoding):
        self.begun.append(query.question)
        first, *rest = self.engine.generate(scene, query, decoding)
        yield first
        while not self.go.wait(0.01):
            yield first
        if query.question == "Fail":
            raise RuntimeError("an inner secret")
        yield from rest


@pytest.fixture
def held(engine):
    held = Held(engine)
    yield held
    held.go.set()


@pytest.fixture(scope="module")
def frames(tiny_scenes):
    return read_scenes(tiny_scenes)[0].frames


@pytest.fixture(scope="module")
def pictures(frames):
    return [picture(Path(frame.path).read_bytes()) for frame in frames]


def test_it_answers_as_ask_does_with_every_picture(start, engine, tiny_model, frames, pictures):
    client, paths = start(), [frame.path for frame in frames]
    (expected,) = ask(paths, "What colour is it?", tiny_model, settings={"frames": 3})
    assert expected.text != ask(paths, "What colour is it?", engine)[0].text
    for message in (user(*pictures, "What colour is it?"), user("What colour is it?", *pictures)):
        said = chat(client, message)
        assert text(said) == expected.text
    prompt = engine.view(frames, settings={"frames": 3}).tokens + engine.count_tokens("What colour is it?")
    assert (said.usage.prompt_tokens, said.usage.completion_tokens) == (prompt, 8)
    assert (said.usage.total_tokens, said.choices[0].finish_reason) == (prompt + 8, "length")
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]


@pytest.mark.parametrize("kind", ["rose", "qwen", "hf"])
def test_other_kinds_of_model_are_served_too(start, tmp_path, frames, pictures, kind):
    if kind == "hf":
        name = f"hf:{make_llava(tmp_path)}"
    elif kind == "qwen":
        name = tiny.write_yaml(tmp_path / "model.yaml", base=tiny.make_qwen(tmp_path / "base", "qwen3_5"))
    else:
        blind = tiny.write_yaml(tmp_path / "model.yaml", base=tiny.make_internvl(tmp_path / "b"), **TINY_ROSE)
        seeing = load_model(resolve_model(blind))
        stir(seeing.model.bridge)
        save_model(seeing, name := tmp_path / "run")
    client, paths = start(load_engine(name)), [frame.path for frame in frames]
    (expected,) = ask(paths, "Why?", name, settings={"frames": 3, "max_new_tokens": 6})
    said = chat(client, user(*pictures, "Why?"), max_tokens=6)
    assert (text(said), said.usage.prompt_tokens) == (expected.text, expected.prompt_tokens)
    assert text(said) != text(chat(client, max_tokens=6))


def test_a_conversation_goes_on_from_its_system_message(start, tiny_model, frames, pictures):
    client = start()
    model = load_engine(tiny_model, settings={"system_prompt": "Drive well."})
    opening = [{"role": "system", "content": "Drive well."}, user(*pictures[:2], "Is it red?")]
    first = chat(client, *opening).choices[0].message
    second = chat(client, *opening, first.model_dump(), {"role": "user", "content": "Why?"})
    queries = ["Is it red?", Query("Why?", (("Is it red?", first.content),))]
    assert [first.content, text(second)] == [a.text for a in model.answer(model.encode(frames[:2]), queries)]
    assert first.content != text(chat(client, opening[1]))


def test_labels_name_cameras_and_other_text_is_kept(start, engine, frames, pictures):
    client = start()
    cameras = [replace(frames[0], camera="LEFT"), replace(frames[1], time=0.0, camera="RIGHT")]
    timed = [frames[0], replace(frames[1], time=0.25)]
    for parts, shown, question in (
        (("LEFT: ", pictures[0], "RIGHT: ", pictures[1], "Why?"), cameras, "Why?"),
        (("Frame1 (0.0 s): ", pictures[0], "Frame2 (0.25 s): ", pictures[1], "Why?"), timed, "Why?"),
        (("Look: ", *pictures[:2], "Why?"), frames[:2], "Look: \nWhy?"),
        (("Frame2: ", pictures[0], "Frame1: ", pictures[1]), frames[:2], "Frame2: \nFrame1: "),
    ):
        (expected,) = engine.answer(
            engine.encode(shown, settings={"frame_times": shown is timed}), [question]
        )
        said = chat(client, user(*parts))
        assert (text(said), said.usage.prompt_tokens) == (expected.text, expected.prompt_tokens)


def test_decoding_goes_with_each_request_streamed_or_not(start, engine):
    client, blind = start(), engine.encode(())
    greedy = text(chat(client))
    for options, decoding in (
        ({"max_completion_tokens": 3, "n": 1, "presence_penalty": 0, "top_p": None}, Decoding(3)),
        ({"temperature": 2, "top_p": 0.9, "seed": 5, "max_tokens": 20}, Decoding(20, 2, 0.9, 5)),
        ({"stop": greedy[3:5]}, Decoding(stop=(greedy[3:5],))),
    ):
        (expected,) = engine.answer(blind, ["Why?"], decoding)
        whole = chat(client, **options)
        *chunks, usage = chat(client, stream=True, stream_options={"include_usage": True}, **options)
        assert (
            text(whole)
            == "".join(c.choices[0].delta.content or "" for c in chunks)
            == expected.text
            != greedy
        )
        assert chunks[-1].choices[0].finish_reason == ("stop" if decoding.stop else "length")
        assert usage.usage == whole.usage
    assert len({text(chat(client, temperature=2)) for _ in range(4)}) > 1


def test_several_choices_come_from_one_encoding_with_their_logprobs(
    start, engine, frames, pictures, monkeypatch
):
    client, encodings = start(), []
    queries = [Query("Why?", draw=draw) for draw in range(3)]
    expected = engine.answer(
        engine.encode(frames[:2]), queries, Decoding(temperature=1.5, seed=3, logprobs=2)
    )
    encode = engine.encode
    monkeypatch.setattr(engine, "encode", lambda *a, **k: encodings.append(1) or encode(*a, **k))
    options = {"n": 3, "temperature": 1.5, "seed": 3, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, user(*pictures[:2], "Why?"), **options)
    assert (len(encodings), len({choice.message.content for choice in whole.choices})) == (1, 3)
    assert whole.usage.total_tokens == expected[0].prompt_tokens + sum(answer.tokens for answer in expected)
    chunks = [chunk.choices[0] for chunk in chat(client, user(*pictures[:2], "Why?"), stream=True, **options)]
    for index, (choice, answer) in enumerate(zip(whole.choices, expected, strict=True)):
        own = [chunk for chunk in chunks if chunk.index == index]
        assert choice.message.content == "".join(chunk.delta.content or "" for chunk in own) == answer.text
        streamed = [token for chunk in own if chunk.logprobs for token in chunk.logprobs.content]
        for tokens in (choice.logprobs.content, streamed):
            assert [t.logprob for t in tokens] == pytest.approx(
                [t.log_prob for t in answer.logprobs], abs=1e-4
            )
            assert [top.token for top in tokens[0].top_logprobs] == [top[0] for top in answer.logprobs[0].top]
        assert own[-1].finish_reason == choice.finish_reason
    assert chat(client).choices[0].logprobs is None


def test_reasoning_comes_apart_from_the_answer(start, tmp_path):
    model = load_engine(
        tiny.write_yaml(tmp_path / "m.yaml", base=tiny.make_qwen(tmp_path / "base", "qwen3_5"))
    )
    (expected,) = model.answer(model.encode((), settings={"think": True}), ["Why?"], Decoding(6))
    client, options = (
        start(model),
        {"max_tokens": 6, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}},
    )
    (choice,) = chat(client, **options).choices
    deltas = [chunk.choices[0].delta for chunk in chat(client, stream=True, **options)]
    streamed = [delta.reasoning_content for delta in deltas if hasattr(delta, "reasoning_content")]
    assert choice.message.reasoning_content == "".join(streamed) == expected.reasoning and len(streamed) > 1
    assert (choice.message.content, choice.finish_reason) == ("", "length")
    assert not hasattr(chat(client, max_tokens=6).choices[0].message, "reasoning_content")


def test_clients_at_once_share_one_encoding(start, tiny_model, engine, frames, pictures):
    served, encoded = load_engine(tiny_model), []
    served.model.encoders[1].register_forward_hook(lambda *_: encoded.append(1))
    client, questions = start(served), [f"Is there a car {n} ahead?" for n in range(15)]
    with ThreadPoolExecutor(15) as pool:
        said = list(pool.map(lambda question: text(chat(client, user(*pictures[:2], question))), questions))
    assert said == [answer.text for answer in engine.answer(engine.encode(frames[:2]), questions)]
    for_fifteen, encoded[:] = len(encoded), []
    chat(client, user(picture(drawn((64, 36))), pictures[2], "Why?"))
    assert 0 < for_fifteen == len(encoded)


def test_what_cannot_be_honoured_is_refused_in_openais_shape(start, held, frames):
    client = start(held, Limits(megabytes=0.5, megapixels=0.01, images=2))
    small, answer = picture(drawn()), {"role": "assistant", "content": "Yes"}
    animated = drawn(kind="GIF", save_all=True, append_images=[Image.new("RGB", (8, 8), "red")])
    comments = PngImagePlugin.PngInfo()
    for key in "ab":
        comments.add_text(key, "a" * 2**20, zip=True)
    for options, status, reason in (
        ({"messages": [user(picture(drawn(pnginfo=comments)), "Why?")]}, 400, "text chunks"),
        ({"model": "other"}, 404, "ask for 'tiny'"),
        ({"n": 33}, 400, "n: "),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 20, "n": 32, "max_tokens": 400}, 400, "200,000 logprobs"),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}, 400, "think"),
        ({"tools": [TOOL], "tool_choice": "required"}, 400, "cannot honour 'tool_choice'"),
        ({"extra_body": {"reasoning": {"effort": "high"}}}, 400, "cannot honour 'reasoning'"),
        ({"messages": [user("Why?") | {"audio": {"id": "a"}}]}, 400, "cannot honour 'messages.0.audio'"),
        ({"messages": [user(picture(drawn((2010, 4))), "Why?")]}, 400, "Picture 1 is 2,010 × 4 px"),
        ({"metadata": {"many": "," * 260_000}}, 400, "over 50,000 values"),
        ({"extra_body": {"top_k": 3}}, 400, "cannot honour 'top_k'"),
        ({"temperature": -1}, 400, "temperature: "),
        ({"max_tokens": 0}, 400, "max_tokens: "),
        ({"max_tokens": 2, "max_completion_tokens": 3}, 400, "differ"),
        ({"max_tokens": 9000, "stream": True}, 400, "context of 8,192"),
        ({"messages": []}, 400, "messages: "),
        ({"messages": [user("z " * 9000)]}, 400, "context of 8,192"),
        ({"messages": [user("z" * 200_001)]}, 400, "200,000 characters"),
        ({"messages": [user("z" * 500_001)]}, 413, "0.5 MB"),
        ({"messages": [user("Why?"), answer]}, 400, "first and last"),
        ({"messages": [{"role": "tool", "content": "1"}]}, 400, "messages.0.role"),
        ({"messages": [user({"type": "input_audio", "input_audio": {}})]}, 400, "0.input_audio'; leave"),
        ({"messages": [user({"type": "image_url"}, "Why?")]}, 400, "holds the key image_url"),
        ({"messages": [user(small)]}, 400, "no text"),
        ({"messages": [user(small, "Why?"), answer, user(small, "Why?")]}, 400, "one user message"),
        ({"messages": [user(small, small, small, "Why?")]}, 400, "limit is 2"),
        ({"messages": [user(*[picture(drawn((80, 80)))] * 2, "Why?")]}, 400, "0.01 megapixels"),
        ({"messages": [user(picture(f"{client.base_url}models"), "Why?")]}, 400, "fetches nothing"),
        ({"messages": [user(picture(f"file://{frames[0].path}"), "Why?")]}, 400, "fetches nothing"),
        ({"messages": [user(small, picture(b"text"), "Why?")]}, 400, "Picture 2 is not a JPEG"),
        ({"messages": [user(picture(Path(frames[0].path).read_bytes()[:999]), "Why?")]}, 400, "readable"),
        ({"messages": [user(picture(animated), "Why?")]}, 400, "animated"),
        ({"extra_headers": {"Origin": "null"}}, 403, "only with a key"),
    ):
        with pytest.raises(openai.APIStatusError) as raised:
            chat(client, **options)
        assert (raised.value.status_code, reason in raised.value.body["message"]) == (status, True), options
        assert raised.value.body.keys() == {"message", "type", "param", "code"}
    for method, path, body, status in (
        ("POST", "/v1/chat/completions", b"{", 400),
        ("POST", "/v1/chat/completions", b"[" * 9999, 400),
        ("POST", "/v1/chat/completions", iter([b" " * 300_000] * 2), 413),
        ("GET", "/v1/chat/completions", None, 405),
        ("POST", "/v1/embeddings", b"{}", 404),
    ):
        found, said = request(client, method, path, body)
        assert (found, list(said)) == (status, ["error"])
    assert held.begun == []
    wait_for_load(client, 0, 0)


def test_what_clients_add_unasked_changes_no_answer(start, pictures):
    client, said = start(), {"role": "assistant", "content": "Yes"}
    plain = chat(client, user(pictures[0], "Is it red?"), said, user("Why?"))
    low = {"type": "image_url", "image_url": pictures[0]["image_url"] | {"detail": "low"}}
    messages = user(low, "Is it red?") | {"name": "ann"}, said | {"reasoning_content": "Hm."}, user("Why?")
    added = {"tools": [TOOL], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {"chat": "1"}}
    assert text(chat(client, *messages, **added)) == text(plain)


def upload(client, length, sent):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port, timeout=30)
    connection.request("POST", "/v1/chat/completions", b" " * sent, {"Content-Length": str(length)})
    return closing(connection)


def test_stalled_uploads_hold_no_place_and_the_oldest_gives_way(start, monkeypatch):
    client = start(limits=Limits(megabytes=0.01, running=1, queue=0))
    with ExitStack() as stack:
        stalled = []
        for _ in range(16):
            stalled.append(stack.enter_context(upload(client, 10_000, 9_999)))
            wait_for_load(client, 0, 0)
        assert text(chat(client))
        assert stalled[0].getresponse().status == 429
        stalled[1].send(b" ")
        assert stalled[1].getresponse().status == 400
    monkeypatch.setattr(room, "SECONDS_TO_TRANSFER", 0.05)
    with upload(client, 10, 1) as slow:
        assert slow.getresponse().status == 408


def test_large_pictures_are_decoded_in_turn_and_keep_no_small_one_waiting(start, held):
    sizes, go, encode = [], threading.Event(), held.engine.encode

    def slowly(frames, **options):
        sizes.append(frames[0].image.width)
        assert frames[0].image.width < 80 or go.wait(30)
        return encode(frames, **options)

    held.encode = slowly
    held.go.set()
    client = start(held, Limits(megapixels=0.01, running=2))
    with ThreadPoolExecutor(3) as pool:
        large = [pool.submit(chat, client, user(picture(drawn((80, 80))), "Why?")) for _ in range(3)]
        wait_for_load(client, 1, 2)
        assert text(chat(client, user(picture(drawn()), "Why?")))
        with pytest.raises(openai.BadRequestError, match="overrun the context"):
            chat(client, user(picture(drawn((80, 80))), "Why?"), max_tokens=9000)
        assert sorted(sizes) == [8, 80]
        go.set()
        assert all(text(each.result()) for each in large)


@pytest.mark.parametrize(("host", "no_auth", "closed"), [("0.0.0.0", False, True), ("0.0.0.0", True, False)])
def test_off_loopback_it_makes_a_key(cli, engine, monkeypatch, host, no_auth, closed):
    keys = []
    monkeypatch.delenv("DRIVE_LEO_API_KEY", raising=False)
    monkeypatch.setattr(loading, "load_engine", lambda *_, **__: engine)
    monkeypatch.setattr(listening, "create_app", lambda *given: keys.append(given[-1]))
    monkeypatch.setattr(uvicorn.Server, "run", lambda *_: None)
    ran = cli("serve", "--host", host, "--port", 0, *["--no-auth"] * no_auth)
    assert (len(keys[0]) >= 32, f"give the key {keys[0]}" in ran.stderr) == (closed, closed)
    assert [made_secret(name, False) for name in ("localhost", "127.0.0.2", "[::1]")] == [None] * 3
    assert made_secret("::", False) != made_secret("::", False)


def test_a_key_guards_all_but_health(start):
    client = start(key="the-secret")
    assert text(chat(client))
    for call in (chat, lambda stranger: stranger.models.list()):
        with pytest.raises(openai.AuthenticationError):
            call(client.with_options(api_key="the-secre"))
    assert [request(client, "GET", path)[0] for path in ("/health", "/v1/models")] == [200, 401]


def test_the_queue_is_bounded_and_who_leaves_frees_a_place(start, held):
    client, leaving = start(held, Limits(running=1, queue=1)), []
    for waiting, question in enumerate(["Running", "Waiting"]):
        leaving.append(http.client.HTTPConnection(client.base_url.host, client.base_url.port))
        body = json.dumps({"model": "tiny", "messages": [user(question)]})
        leaving[-1].request("POST", "/v1/chat/completions", body)
        wait_for_load(client, 1, waiting)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        chat(client)
    for running in (1, 0):
        leaving.pop().close()
        wait_for_load(client, running, 0)
    with chat(client, user("Streaming"), stream=True) as chunks:
        next(chunks)
    wait_for_load(client, 0, 0)
    assert held.begun == ["Running", "Streaming"]


def test_a_failure_reaches_the_client_and_the_server_goes_on(start, held, capsys):
    client = start(held)
    held.go.set()
    for stream in (False, True):
        with pytest.raises(openai.APIError, match="The model failed") as raised:
            list(chat(client, user("Fail"), stream=stream))
        assert "secret" not in str(raised.value)
    assert "an inner secret" in capsys.readouterr().err
    assert text(chat(client))


def test_sigterm_lets_a_running_answer_end(start, held, engine):
    start(held)
    command = [
        sys.executable,
        "-m",
        "drive_leo.apps.cli",
        "serve",
        "--model",
        "openai:tiny",
        "--name",
        "tiny",
    ]
    with subprocess.Popen(
        [*command, "--port", "0", "--max-new-tokens", "8"],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"DRIVE_LEO_API_KEY": "the-secret"},
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            client = openai.OpenAI(base_url=url, api_key="the-secret", max_retries=0)
            assert request(client, "GET", "/v1/models")[0] == 401
            chunks = chat(client, stream=True)
            server.send_signal(signal.SIGTERM)
            with pytest.raises(ConnectionError):
                wait_for_load(client, 0, 0)
            held.go.set()
            said = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            assert (said, server.wait()) == (engine.answer(engine.encode(()), ["Why?"])[0].text, 0)
        finally:
            server.kill()


def test_an_idle_connection_outlasts_the_clients_pool():
    assert web_server(None).config.timeout_keep_alive > 2 * openai.DEFAULT_CONNECTION_LIMITS.keepalive_expiry


def test_a_port_in_use_is_refused_before_the_model_loads():
    with listen("127.0.0.1", 0) as taken, pytest.raises(DriveLeoError, match="give another --port"):
        serve("no-such-model", "127.0.0.1", taken.getsockname()[1], None, Limits())
