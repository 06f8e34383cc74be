"""`openai:` models against the ways in which other people's endpoints reason, give odds and refuse."""

import math

import pytest

from drive_leo.errors import DriveLeoError
from drive_leo.inference.interface import Decoding, Query
from drive_leo.inference.loading import load_engine
from drive_leo.scenes import Scene
from tests.mock_endpoint import completion, failure, mock_endpoint

THOUGHT = "The lamp is lit."


def answers(*queries, scene=(), decoding=None, **settings):
    model = load_engine("openai:big", settings=settings)
    return [model.answer(model.encode(scene), [query], decoding)[0] for query in queries]


def hidden(reply):
    reply[1]["usage"]["completion_tokens_details"] = {"reasoning_tokens": 64}
    return reply


@pytest.mark.parametrize(
    ("cut", "ended"),
    [
        (completion(None, "length", reasoning_content="The"), completion("Yes.", reasoning_content=THOUGHT)),
        (completion(None, "length", reasoning="The"), completion("\n\nYes.", reasoning=THOUGHT)),
        (completion("<think>The", "length"), completion(f"<think>\n{THOUGHT}\n</think>\n\nYes.")),
        (completion("The", "length"), completion(f"{THOUGHT}</think>Yes.")),
        (hidden(completion("", "length")), hidden(completion("Yes.", reasoning=THOUGHT))),
    ],
)
def test_reasoning_is_kept_apart_and_gets_room_to_end(cut, ended, monkeypatch):
    with mock_endpoint(
        monkeypatch, lambda request: ended if request["max_tokens"] > 999 else cut
    ) as requests:
        for answer in answers("Is it?", "And now?"):
            assert (answer.text, answer.reasoning, answer.cut_short) == ("Yes.", THOUGHT, False)
            assert THOUGHT in answer.written
        assert answers("Is it?", max_new_tokens=8)[0].cut_short
    assert [request["max_tokens"] for request in requests] == [64, 4160, 4160, 8]


def test_a_model_that_only_talks_at_length_keeps_its_limit(monkeypatch):
    def reply(request):
        return "A long one." if request["max_tokens"] > 999 else completion("A long", "length")

    with mock_endpoint(monkeypatch, reply) as requests:
        assert [(each.text, each.cut_short) for each in answers("A?", "B?")] == [("A long", True)] * 2
    assert len(requests) == 3


@pytest.mark.parametrize("thought", [[], ["<think>", "No", "</", "think>", "\n\n"]])
def test_odds_are_taken_where_the_answer_begins(thought, monkeypatch):
    def odds(token, **top):
        likeliest = [{"token": each, "logprob": math.log(chance)} for each, chance in top.items()]
        return {"token": token, "logprob": math.log(0.6), "top_logprobs": likeliest}

    status, body = completion("".join(thought) + "Yes.")
    tokens = [*(odds(each, No=0.6) for each in thought), odds("Yes", Yes=0.6, No=0.2), odds(".")]
    body["choices"][0]["logprobs"] = {"content": tokens}
    with mock_endpoint(monkeypatch, lambda _: (status, body)):
        (answer,) = answers("Is it?")
    assert (answer.yes_probability, answer.confidence) == pytest.approx((0.75, 0.6))


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("seed", failure(400, 'Invalid JSON payload received. Unknown name "seed": Cannot find field.')),
        ("seed", failure(400, "Request contains an invalid argument.")),
        ("logprobs", failure(403, "You are not allowed to request logprobs from this model")),
        ("logprobs", failure(422, "Extra inputs are not permitted")),
    ],
)
def test_it_goes_on_without_a_field_that_is_refused_and_says_so_once(field, refusal, monkeypatch, capsys):
    with mock_endpoint(monkeypatch, lambda request: refusal if field in request else "Fine") as requests:
        assert [each.text for each in answers("A?", "B?", "C?", temperature=1)] == ["Fine"] * 3
    assert not any(field in request for request in requests[-3:])
    told = capsys.readouterr().err
    assert told.count("refuses") == told.count(f"refuses `{field}`") == 1


def test_a_request_that_is_bad_in_itself_costs_no_field(monkeypatch):
    script = iter([*[failure(400, "too long")] * 2, "Fine"])
    with mock_endpoint(monkeypatch, lambda _: next(script)) as requests:
        model = load_engine("openai:big")
        with pytest.raises(DriveLeoError, match="too long"):
            model.answer(model.encode(()), ["A?"])
        model.answer(model.encode(()), ["B?"])
    assert requests[-1]["logprobs"]


def test_the_state_the_system_prompt_and_more_fields_are_sent(monkeypatch):
    scene = Scene("a", (), state={"speed_mps": 8.1}, system="Drive.")
    with mock_endpoint(monkeypatch, lambda _: "Fine") as requests:
        answers("Why?", scene=scene, think=True, extra_body='{"reasoning_effort": "low"}')
        for wrong in ("low", '{"model": "other"}'):
            with pytest.raises(DriveLeoError, match=r"extra.body"):
                answers("Why?", extra_body=wrong)
    (request,) = requests
    assert [each["content"] for each in request["messages"]] == [
        "Drive.",
        'The car\'s state: {"speed_mps": 8.1}\nWhy?',
    ]
    assert (request["reasoning_effort"], request["chat_template_kwargs"]) == (
        "low",
        {"enable_thinking": True},
    )


def test_draws_differ_unless_they_share_a_seed_and_a_number(monkeypatch):
    with mock_endpoint(monkeypatch, lambda request: str(request["seed"])):
        assert len({each.text for each in answers("A?", "A?", temperature=1)}) == 2
        one, same, other = answers("A?", "A?", Query("A?", draw=1), decoding=Decoding(temperature=1, seed=3))
    assert one.text == same.text != other.text
