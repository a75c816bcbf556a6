"""The official openai package against running clusters, which processes/clients.rs starts.

REAL_URL serves SmolLM2-135M-Instruct as "smol". RANDOM_URL serves a tiny random model, which takes
every wrong turn that a grammar leaves open.
"""

import json
import os
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest


def connect(variable):
    url = os.environ[variable]
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="-", max_retries=0, http_client=http)


real, random = connect("REAL_URL"), connect("RANDOM_URL")


def ask(content, **more):
    messages = [{"role": "user", "content": content}]
    return {"model": "smol", "messages": messages, "temperature": 0, **more}


class Tide(pydantic.BaseModel):
    """Looks up the tide in a port."""

    port: Literal["Oban", "Cádiz"]
    hour: int = pydantic.Field(ge=0, le=23)


def test_models_are_listed_under_each_name():
    assert [model.id for model in real.models.list()] == ["also/smol", "smol"]
    assert real.models.retrieve("also/smol").max_model_len == 600


def test_a_chat_streamed_or_whole():
    request = ask("What is the capital of France?", max_completion_tokens=30)
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = real.chat.completions.create(**request)
    choice = whole.choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    spelt = bytes(byte for token in choice.logprobs.content for byte in token.bytes)
    assert spelt.decode() == choice.message.content + "<|im_end|>"
    type(whole).model_validate(whole.to_dict())

    options = {"include_usage": True}
    with real.chat.completions.stream(**request, stream_options=options) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == choice.message.content
    assert streamed.choices[0].logprobs == choice.logprobs
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0


def test_the_reported_seed_repeats_sampled_answers():
    request = ask("Tell a story.", temperature=1, n=2, max_tokens=12)
    first = real.chat.completions.create(**request, extra_body={"min_tokens": 12})
    again = real.chat.completions.create(
        **request, seed=first.seed, extra_body={"min_tokens": 12}
    )
    assert [c.message for c in first.choices] == [c.message for c in again.choices]


def test_completions_with_echo_and_a_stop():
    prompts = ["1, 2, 3,", "a, b, c,"]
    request = {"model": "also/smol", "prompt": prompts, "temperature": 0}
    request |= {"echo": True, "logprobs": 1, "stop": [", 6", ", f"]}
    whole = real.completions.create(**request)
    assert [c.text for c in whole.choices] == ["1, 2, 3, 4, 5", "a, b, c, d, e"]
    assert whole.choices[0].logprobs.token_logprobs[0] is None
    chunks = [c.choices[0] for c in real.completions.create(**request, stream=True)]
    assert "".join(c.text for c in chunks if c.index == 1) == whole.choices[1].text


def test_a_pydantic_model_is_parsed():
    request = ask("The tide at Oban at 9 o'clock, as JSON.", response_format=Tide)
    assert isinstance(
        real.chat.completions.parse(**request).choices[0].message.parsed, Tide
    )


def test_a_streamed_call_and_its_result():
    request = ask("The tide at Oban at 9?", tools=[openai.pydantic_function_tool(Tide)])
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with real.chat.completions.stream(**request, **forced) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert isinstance(call.function.parsed_arguments, Tide)

    result = {"role": "tool", "tool_call_id": call.id, "content": "high"}
    request["messages"] += [choice.message, result]
    assert real.chat.completions.create(**request, max_tokens=4).usage.completion_tokens


def test_errors_are_the_packages_own():
    with pytest.raises(openai.BadRequestError) as caught:
        real.chat.completions.create(**ask("word " * 700), stream=True)
    error = caught.value
    assert (error.param, error.code) == ("messages", "context_length_exceeded")
    assert error.body["message"].startswith(
        "This model's maximum context length is 600"
    )
    with pytest.raises(openai.NotFoundError):
        real.chat.completions.create(**ask("Hi", model="gpt"))


def test_a_stream_that_fails_raises():
    # The random model has no token for the last character.
    extra = {"guided_regex": "abcdefgh🦀"}
    stream = random.completions.create(
        model="", prompt="?", stream=True, extra_body=extra
    )
    with pytest.raises(openai.APIError, match="cannot be held"):
        list(stream)


SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 9},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
        "day": {"type": "string", "format": "date"},
        "depth": {"type": "integer", "minimum": -40, "exclusiveMaximum": 12},
        "kind": {"enum": ["spring", "néap", None, 3]},
        "next": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 3},
    },
    "required": ["name", "code", "depth", "next"],
    "additionalProperties": False,
    "$defs": {
        "stop": {
            "anyOf": [
                {"type": "boolean"},
                {"type": "array", "prefixItems": [{"const": 'a"b'}], "items": False},
            ]
        }
    },
}


def test_200_sampled_answers_all_satisfy_their_schema():
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
    request = ask("?", model="", temperature=1.5, n=100, response_format=form)
    create = random.chat.completions.create
    choices = [c for seed in (1, 2) for c in create(**request, seed=seed).choices]
    assert [choice.finish_reason for choice in choices] == ["stop"] * 200
    answers = [json.loads(choice.message.content) for choice in choices]
    for answer in answers:
        jsonschema.validate(answer, SCHEMA)
        assert re.fullmatch(r"\d{4}-\d\d-\d\d", answer.get("day", "2000-01-01"))
    assert len({json.dumps(answer) for answer in answers}) == 200
    assert {key for answer in answers for key in answer} == set(SCHEMA["properties"])
    assert all(choice.tandem["accepted_tokens"] > 0 for choice in choices)
