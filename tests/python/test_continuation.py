"""Each kind of stream, read by an official client, outlives `kill -9` of its replica."""

import json
from contextlib import ExitStack
from functools import partial

import pytest
from calls import chat, complete, send, user
from killed_fleet import KilledFleet
from messages_calls import THINK, TOOLS, blocks, claude
from openai.lib.streaming.chat import ChatCompletionStreamState

FUNCTIONS = [{"name": tool["name"], "parameters": tool["input_schema"]} for tool in TOOLS]
CALLS = [("weather", {"city": "Paris"}), ("time", {})]
DICE = {"messages": user("go:dice"), "temperature": 1, "max_tokens": 12}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def doomed(tmp_path_factory):
    with ExitStack() as stack:
        yield KilledFleet(stack, tmp_path_factory)


def completion_of(chunks):
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    state = ChatCompletionStreamState()
    for chunk in chunks:
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def surviving_chat(doomed, point=2, **fields):
    start = partial(chat, doomed.client, **WITH_USAGE, **fields)
    return completion_of(doomed.survives(start, point)).choices


def test_chat_text_in_the_middle_of_a_character(doomed):
    (choice,) = surviving_chat(doomed, 3, messages=user("go:crab"))
    assert choice.message.content == " crab🦀 café"


def test_a_stop_string_that_is_held_back(doomed):
    (choice,) = surviving_chat(doomed, messages=user("go:count"), stop=" two three f")
    assert (choice.message.content, choice.finish_reason) == (" one", "stop")


def test_seeded_sampling_with_penalties(doomed):
    (choice,) = surviving_chat(doomed, 5, **DICE, seed=5, frequency_penalty=0.5)
    assert len(set(choice.message.content.split())) > 1


def test_sampling_without_a_seed(doomed):
    chunks = doomed.read_through_kill(partial(chat, doomed.client, **WITH_USAGE, **DICE), 5)
    completion = completion_of(chunks)
    assert len(completion.choices[0].message.content.split()) == 12
    assert completion.usage.completion_tokens == 12


def test_several_choices_with_log_probabilities(doomed):
    choices = surviving_chat(doomed, 7, **DICE, seed=5, n=3, logprobs=True, top_logprobs=2)
    assert [len(choice.logprobs.content) for choice in choices] == [12] * 3


def test_a_schema(doomed):
    schema = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 4, "maxItems": 4}
    shape = {"type": "json_schema", "json_schema": {"name": "colours", "schema": schema}}
    (choice,) = surviving_chat(doomed, 9, messages=user("Hi"), response_format=shape)
    assert len(json.loads(choice.message.content)) == 4


def test_reasoning(doomed):
    (choice,) = surviving_chat(doomed, messages=user("go:think"))
    assert (choice.message.reasoning, choice.message.content) == ("Two and two.", '{"sum": 4}')


def test_the_middle_of_a_tool_call(doomed):
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    (choice,) = surviving_chat(doomed, 4, messages=user("go:hermes"), tools=tools)
    calls = [call.function for call in choice.message.tool_calls]
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS


def test_completions(doomed):
    prompts = ["<go:count>", "<go:crab>"]
    start = partial(complete, doomed.client, prompts, echo=True, logprobs=1, **WITH_USAGE)
    assert doomed.survives(start, 3)[-1].usage.completion_tokens == 12


def responding(doomed, **fields):
    return partial(send, doomed.client.responses.create, stream=True, temperature=0, **fields)


def final_response(events):
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == "response.completed"
    response = events[-1].response
    assert response.id == events[0].response.id
    added = [event.item.id for event in events if event.type == "response.output_item.added"]
    assert added == [item.id for item in response.output]
    return response


def test_responses_with_reasoning_and_calls(doomed):
    tools = [{"type": "function", "strict": False, **function} for function in FUNCTIONS]
    output = final_response(doomed.survives(responding(doomed, input="Hi", tools=tools), 4)).output
    assert [item.type for item in output[:2]] == ["reasoning", "message"]
    assert [(call.name, json.loads(call.arguments)) for call in output[2:]] == CALLS


def test_responses_after_a_stored_response_and_before_a_further_turn(doomed):
    create = partial(send, doomed.client.responses.create, temperature=0)
    first = create(input="Remember this.")
    start = responding(doomed, input="Go on.", previous_response_id=first.id, top_logprobs=1)
    second = final_response(doomed.survives(start))
    third = create(input="Again.", previous_response_id=second.id)

    answer = {"role": "assistant", "content": " one two three four"}
    turns = [*user("Remember this."), answer, *user("Go on."), answer, *user("Again.")]
    assert third.usage.input_tokens == create(input=turns).usage.input_tokens
    assert doomed.client.responses.retrieve(second.id).output_text == answer["content"]


def test_messages_with_thinking_and_tools(doomed):
    fields = {"messages": user("Hi"), "max_tokens": 100, "tools": TOOLS, "thinking": THINK}
    with ExitStack() as stack:
        streams = []

        def start():
            opened = send(claude(doomed.client).messages.stream, temperature=0, **fields)
            streams.append(stack.enter_context(opened))
            # The helper's own events hold a snapshot that it goes on changing.
            return (event for event in streams[-1] if event.type == "content_block_delta")

        doomed.survives(start, 4)
        undisturbed, message = (stream.get_final_message() for stream in streams)
    assert blocks(message) == [("thinking", "I need a tool."), "Checking.", *CALLS]
    assert (message.stop_reason, message.usage) == ("tool_use", undisturbed.usage)
