"""Tool rounds by four SDKs, which know only a URL, a key and the model's name.

processes/sdks.rs starts the cluster, and sets ADDRESS, KEY and MODEL. Every response and event that
an SDK gets is validated against the types of the API's own package.
"""

import asyncio
import json
import os

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from recorder import recording

MODEL = os.environ["MODEL"]
QUESTION = "When is high tide in Oban? Use the tool."
TIME = "14:35"

TYPES = {
    ("/v1/responses", False): Response,
    ("/v1/responses", True): ResponseStreamEvent,
    ("/v1/messages", False): anthropic.types.Message,
    ("/v1/messages", True): anthropic.types.RawMessageStreamEvent,
    ("/v1/messages/count_tokens", False): anthropic.types.MessageTokensCount,
}


def validate(exchange):
    texts = [exchange.text]
    if exchange.is_stream:
        lines = exchange.text.split("\n")
        texts = [line[6:] for line in lines if line.startswith("data: ")]
    adapter = pydantic.TypeAdapter(TYPES[exchange.path, exchange.is_stream])
    for text in texts:
        # Anthropic's package drops pings, and has no type for them.
        if json.loads(text) != {"type": "ping"}:
            adapter.validate_json(text, strict=True)
            assert "unused_parameters" not in text


@pytest.fixture(autouse=True)
def exchanges(monkeypatch):
    with recording(os.environ["ADDRESS"]) as (url, exchanges):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        for name in ["OPENAI_API_KEY", "ANTHROPIC_API_KEY"]:
            monkeypatch.setenv(name, os.environ["KEY"])
        yield exchanges
    assert exchanges
    for exchange in exchanges:
        if exchange.status == 200:
            validate(exchange)


@pytest.fixture
def ports():
    """Those that the tool was asked about. It has to be called once."""
    ports = []
    yield ports
    assert ports == ["Oban"]


@pytest.fixture
def tide(ports):
    def tide(port: str) -> str:
        """Gives the time of high tide in a port."""
        ports.append(port)
        return f"High tide is at {TIME}."

    return tide


class Tide(pydantic.BaseModel):
    """Gives the time of high tide in a port."""

    port: str


def test_openai_streams_a_tool_round(tide):
    client = openai.OpenAI()
    request = {
        "model": MODEL,
        "tools": [openai.pydantic_function_tool(Tide, name="tide")],
    }
    items = [{"role": "user", "content": QUESTION}]
    with client.responses.stream(input=items, **request) as stream:
        first = stream.get_final_response()
    [call] = [item for item in first.output if item.type == "function_call"]
    result = tide(call.parsed_arguments.port)
    items += first.output
    items += [
        {"type": "function_call_output", "call_id": call.call_id, "output": result}
    ]
    request["reasoning"] = {"summary": "auto"}
    with client.responses.stream(input=items, **request) as stream:
        deltas = [e.delta for e in stream if e.type == "response.output_text.delta"]
        second = stream.get_final_response()
    assert TIME in second.output_text and second.output_text == "".join(deltas)
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_openai_parses_a_format_and_streams_a_custom_tool():
    client = openai.OpenAI()
    question = "Which port has the tide: Oban. Answer in JSON."
    parsed = client.responses.parse(model=MODEL, input=question, text_format=Tide)
    assert parsed.output_parsed == Tide(port="Oban")

    pattern = {"type": "grammar", "syntax": "regex", "definition": r"\d\d:\d\d"}
    with client.responses.stream(
        model=MODEL,
        input=f"Set the alarm to {TIME}.",
        tools=[{"type": "custom", "name": "alarm", "format": pattern}],
        tool_choice={"type": "custom", "name": "alarm"},
    ) as stream:
        assert stream.get_final_response().output[-1].input == TIME

    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model=MODEL, input="Hi", previous_response_id=parsed.id)
    assert refusal.value.param == "previous_response_id"
    cut = client.responses.create(
        model=MODEL, input=QUESTION, max_output_tokens=2, top_logprobs=2
    )
    assert cut.status == "incomplete"


def test_anthropic_streams_a_tool_round(tide):
    client = anthropic.Anthropic()
    request = {"model": MODEL, "tools": [anthropic.beta_tool(tide).to_dict()]}
    messages = [{"role": "user", "content": QUESTION}]
    count = client.messages.count_tokens(messages=messages, **request).input_tokens
    with client.messages.stream(
        messages=messages, max_tokens=1024, **request
    ) as stream:
        first = stream.get_final_message()
    assert first.stop_reason == "tool_use"
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == count
    call = first.content[-1]
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": tide(**call.input),
    }
    messages += [{"role": "assistant", "content": first.content}]
    messages += [{"role": "user", "content": [result]}]
    with client.messages.stream(
        messages=messages, max_tokens=1024, **request
    ) as stream:
        text = "".join(stream.text_stream)
        second = stream.get_final_message()
    assert TIME in text and second.stop_reason == "end_turn"
    assert second.usage.cache_read_input_tokens > 0


def test_anthropics_runner_runs_the_tool_and_its_errors_have_their_classes(
    tide, exchanges
):
    request = {"model": MODEL, "max_tokens": 1024}
    request["messages"] = [{"role": "user", "content": QUESTION}]
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        tools=[anthropic.beta_tool(tide)], **request
    )
    assert TIME in runner.until_done().content[-1].text
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(api_key="other").messages.create(**request)
    with pytest.raises(anthropic.NotFoundError):
        anthropic.Anthropic().messages.create(**request | {"model": "other"})
    for exchange in exchanges[-2:]:
        anthropic.types.ErrorResponse.model_validate_json(exchange.text, strict=True)


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_finishes_a_tool_round(tide, streams, exchanges):
    # It reads what comes before a slash as the name of a provider.
    model = f"openai/{MODEL}"
    agent = agents.Agent(name="Pilot", model=model, tools=[agents.function_tool(tide)])

    async def run():
        if not streams:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    assert TIME in asyncio.run(run()).final_output
    assert [(e.path, e.is_stream) for e in exchanges] == [
        ("/v1/responses", streams)
    ] * 2


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("provider", "path"), [("openai", "/v1/responses"), ("anthropic", "/v1/messages")]
)
def test_pydantic_ai_finishes_a_tool_round(tide, provider, path, streams, exchanges):
    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[tide])

    async def follow(_, events):
        async for _ in events:
            pass

    run = agent.run(QUESTION, event_stream_handler=follow if streams else None)
    assert TIME in asyncio.run(run).output
    assert [exchange.path for exchange in exchanges] == [path] * 2
    assert all(exchange.is_stream for exchange in exchanges) or not streams
