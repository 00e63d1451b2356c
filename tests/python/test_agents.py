"""Tool loops as the SDKs' users write them, with nothing in them for Plimsoll's sake."""

import asyncio

import agents
import openai
import pytest
from responses_calls import COUNT, TOOLS, results

agents.set_tracing_disabled(True)
pytestmark = pytest.mark.parametrize("streamed", [False, True])


@pytest.mark.parametrize("stored", [False, True])
def test_openai_on_responses(agent, streamed, stored):
    def respond(**fields):
        fields |= {"model": "m", "tools": TOOLS, "store": stored}
        if not streamed:
            return agent.responses.create(**fields)
        with agent.responses.stream(**fields) as stream:
            list(stream)
            return stream.get_final_response()

    items = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = respond(input=items)
    assert [result["output"] for result in results(first)] == ['"weather"', '"time"']
    if stored:
        second = respond(input=results(first), previous_response_id=first.id)
    else:
        second = respond(input=[*items, *first.output, *results(first)])
    assert (second.output_text, results(second)) == (COUNT, [])


def test_openai_on_chat(agent, streamed):
    tools = [{"type": "function", "function": {"name": tool["name"]}} for tool in TOOLS]

    def respond(messages):
        fields = {"model": "m", "messages": messages, "tools": tools}
        if not streamed:
            return agent.chat.completions.create(**fields).choices[0].message
        with agent.chat.completions.stream(**fields) as stream:
            return stream.get_final_completion().choices[0].message

    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    first = respond(messages)
    assert [call.function.name for call in first.tool_calls] == ["weather", "time"]
    outputs = [{"role": "tool", "tool_call_id": c.id, "content": "Fine"} for c in first.tool_calls]
    assert respond([*messages, first, *outputs]).content == COUNT


@pytest.mark.parametrize("stored", [False, True])
def test_agents_sdk(agent, streamed, stored):
    called = []

    @agents.function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        called.append(city)
        return "Sunny"

    @agents.function_tool
    def time() -> str:
        """The time of day."""
        called.append("time")
        return "Noon"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=agent.base_url, api_key="unused", http_client=http
        ) as client:
            model = agents.OpenAIResponsesModel("m", client)
            helper = agents.Agent(
                "Helper", instructions="Help.", model=model, tools=[weather, time]
            )
            arguments = {"input": "What is the weather?", "auto_previous_response_id": stored}
            if not streamed:
                return await agents.Runner.run(helper, **arguments)
            result = agents.Runner.run_streamed(helper, **arguments)
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    assert (sorted(called), result.final_output) == (["Paris", "time"], COUNT)
    assert result.context_wrapper.usage.input_tokens_details.cached_tokens > 0
