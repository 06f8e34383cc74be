"""The client of an OpenAI-compatible endpoint: backing off, and what it tells the user."""

import os
import socket

import pytest

from drive_leo.endpoint import RETRIES, Endpoint, EndpointError, Reply, spot_check
from drive_leo.errors import DriveLeoError
from tests.mock_endpoint import KEY, completion, failure, mock_endpoint

HELLO = [{"role": "user", "content": "Hello"}]


def test_it_names_the_host_once_and_backs_off_aloud(monkeypatch, capsys):
    script = [
        None,
        failure(429),
        failure(503),
        "Hi",
        completion("Cu", "length"),
        completion(None, refusal="No"),
    ]
    with mock_endpoint(monkeypatch, lambda _: script.pop(0)) as requests:
        endpoint = Endpoint("openai:big", "questions")
        replies = [endpoint.complete(HELLO, max_tokens=2) for _ in range(3)]
    assert replies == [
        Reply("Hi", False, False, 7, 2),
        Reply("Cu", True, False, 7, 2),
        Reply("", False, True, 7, 2),
    ]
    assert requests == [{"model": "big", "messages": HELLO, "max_tokens": 2}] * 6
    sending, silent, too_many, unavailable = capsys.readouterr().err.splitlines()
    assert sending == f"Sending questions to {endpoint.host}, for openai:big."
    assert "gave no reply" in silent and "429" in too_many and "503" in unavailable


@pytest.mark.parametrize(
    ("given", "kind", "message", "tries"),
    [
        (failure(400, f"too\nlong for {KEY}."), DriveLeoError, r"\(400: too long for \[key\]\)", 1),
        (failure(404), EndpointError, "check the name 'big'", 1),
        (failure(307), EndpointError, "answered 307", 1),
        (failure(500, KEY), EndpointError, "answered 500", 1 + RETRIES),
        ((200, {"choices": []}), EndpointError, "not reply with a chat completion", 1),
        ((200, "<html>"), EndpointError, "not reply with a chat completion", 1),
    ],
)
def test_a_failure_is_one_line_without_the_key(monkeypatch, given, kind, message, tries):
    with (
        mock_endpoint(monkeypatch, lambda _: given) as requests,
        pytest.raises(kind, match=message) as raised,
    ):
        Endpoint("big", "questions").complete(HELLO)
    assert (raised.type, len(requests)) == (kind, tries)
    assert KEY not in str(raised.value) and "\n" not in str(raised.value)


def test_a_wrong_key_or_address_is_named_without_its_secrets(monkeypatch):
    with mock_endpoint(monkeypatch, lambda _: "Hi"):
        url = os.environ["OPENAI_BASE_URL"]
        monkeypatch.setenv("OPENAI_API_KEY", "another-secret")
        with pytest.raises(
            EndpointError, match=r"^\S+ wants another key \(401\); set OPENAI_API_KEY to it.$"
        ):
            Endpoint("big", "questions").complete(HELLO)
        monkeypatch.setenv("OPENAI_BASE_URL", url.replace("//", "//me:secret@") + "/?key=secret")
        assert Endpoint("big", "questions").url == url
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}/v1")
        with pytest.raises(EndpointError, match="cannot be reached"):
            Endpoint("big", "questions").complete(HELLO)
    monkeypatch.setenv("OPENAI_BASE_URL", "127.0.0.1:8000")
    with pytest.raises(DriveLeoError, match="not a URL"):
        Endpoint("big", "questions")
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("OPENAI_BASE_URL")
    with pytest.raises(DriveLeoError, match="set OPENAI_BASE_URL"):
        Endpoint("big", "questions")


@pytest.mark.parametrize(
    ("give", "trusted"),
    [
        (lambda stored, key: stored[key], True),
        (lambda stored, key: stored[key] + 0.005, True),
        (lambda stored, key: 0.01, False),
        (lambda stored, key: stored[key] + 0.1, False),
    ],
)
def test_a_spot_check_asks_a_few_and_finds_the_rare_result(give, trusted):
    stored, asked = dict.fromkeys(range(1000), 0.01) | {777: 0.9}, []

    def ask_again(keys):
        asked.extend(keys)
        return [give(stored, key) for key in keys]

    assert spot_check(stored, ask_again) is trusted
    assert 777 in asked and len(asked) <= 12


def test_an_endpoint_that_never_repeats_itself_is_named_and_not_called_changed(capsys):
    wordings = map(str, range(100))
    assert spot_check({"a": "Yes", "b": "No"}, lambda keys: [next(wordings) for _ in keys])
    assert "never repeats" in capsys.readouterr().err
