"""Tool calls, whole and streamed."""

import json

import pytest
from calls import chat, chat_both_ways, refusal, rendered, scripted, user

CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
CITY["$defs"] = {"city": {"enum": ["Rome", "Oslo"]}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "time"}}]
VALID = [("weather", {"city": "Rome"}), ("weather", {"city": "Oslo"}), ("time", {})]


def calls(choice):
    found = choice.message.tool_calls or []
    assert len({call.id for call in found}) == len(found)
    assert all(call.id.isalnum() and len(call.id) == 9 for call in found)
    return [(call.function.name, json.loads(call.function.arguments)) for call in found]


def test_hermes_calls_are_parsed(hermes):
    choice = chat_both_ways(hermes, **scripted("hermes"), tools=TOOLS)
    assert calls(choice) == [("weather", {"city": "Paris"}), ("time", {})]
    assert (choice.message.content, choice.finish_reason) == ("Checking.", "tool_calls")
    single = chat_both_ways(hermes, **scripted("hermes"), tools=TOOLS, parallel_tool_calls=False)
    assert calls(single) == [("weather", {"city": "Paris"})]


def test_arguments_stream_as_they_are_written(hermes):
    chunks = chat(hermes, **scripted("hermes"), tools=TOOLS, stream=True)
    pieces = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert [piece.function.arguments for piece in pieces] == ['{"ci', 'ty": "Par', 'is"}', "{}"]


def test_llama_calls_are_parsed(llama):
    choice = chat_both_ways(llama, **scripted("llama"), tools=TOOLS)
    assert calls(choice) == [("weather", {"city": "Oslo"})]
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")


@pytest.mark.parametrize("strict", [False, True])
def test_the_model_may_answer_instead(hermes, llama, strict):
    tools = [{"type": "function", "function": {"name": "time", "strict": strict}}]
    for client in [hermes, llama]:
        choice = chat_both_ways(client, **scripted("count"), tools=tools)
        assert (choice.message.content, choice.finish_reason) == (" one two three four", "stop")


def test_a_strict_tool_is_held_to_its_schema(hermes):
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}]
    choice = chat(hermes, **scripted("hermes"), tools=tools, parallel_tool_calls=False).choices[0]
    assert choice.message.content == "Checking." and calls(choice)[0] in VALID[:2]


@pytest.mark.parametrize(
    "parameters",
    [CITY, {"properties": {"city": {"uniqueItems": True}}}, {"description": "x" * 300_000}],
    ids=["unmet", "unenforceable", "huge"],
)
def test_a_strict_tool_does_not_make_the_others_strict(fleet, tmp_path, parameters):
    template = tmp_path / "template"
    template.write_text("{# <tool_call> #}{{ tools | length }}{{ go }}")
    client = fleet("direct", "hermes", "--chat-template", str(template))
    tools = [{"name": "weather", "parameters": parameters}, {"name": "time", "strict": True}]
    tools = [{"type": "function", "function": function} for function in tools]
    choice = chat(client, **scripted("hermes"), tools=tools, parallel_tool_calls=False).choices[0]
    assert calls(choice) == [("weather", {"city": "Paris"})]


def test_beside_a_response_format_a_tool_is_held_to_its_schema_if_it_can_be(llama):
    unique = {"name": "set", "parameters": {"properties": {"all": {"uniqueItems": True}}}}
    tools = [WEATHER, {"type": "function", "function": unique}]
    shape = {"type": "json_object", "schema": {"const": 1}}
    fields = {"response_format": shape, "parallel_tool_calls": False, "max_tokens": 60}
    answer = chat(
        llama, messages=user("?"), tools=tools, temperature=2, top_k=0, n=24, seed=1, **fields
    )
    found = [call for choice in answer.choices for call in choice.message.tool_calls or []]
    weather = [call.function.arguments for call in found if call.function.name == "weather"]
    assert set(weather) == {'{"city": "Rome"}', '{"city": "Oslo"}'}


def test_none_leaves_the_text_alone(hermes):
    choice = chat(hermes, **scripted("hermes"), tools=TOOLS, tool_choice="none").choices[0]
    assert calls(choice) == [] and "<tool_call>" in choice.message.content


def test_required_makes_any_model_call(hermes, llama, mistral):
    fields = {"tool_choice": "required", "temperature": 1, "top_k": 0, "n": 12, "seed": 1}
    for client in [hermes, llama, mistral]:
        answer = chat(client, messages=user("Hi"), tools=TOOLS, reasoning_effort="none", **fields)
        for choice in answer.choices:
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            assert calls(choice) and all(call in VALID for call in calls(choice))


def test_a_call_may_follow_reasoning(hermes):
    named = {"type": "function", "function": {"name": "time"}}
    choice = chat_both_ways(hermes, **scripted("think"), tools=TOOLS, tool_choice=named)
    assert (choice.message.reasoning, calls(choice)) == ("Two and two.", [("time", {})])


def test_a_model_that_knows_no_tools_is_told_of_them_and_calls_the_named_one(smol):
    messages = user("What is the weather in Rome?")
    named = {"type": "function", "function": {"name": "weather"}}
    choice = chat_both_ways(smol, messages=messages, tools=TOOLS, tool_choice=named)
    assert (calls(choice), choice.finish_reason) == ([("weather", {"city": "Rome"})], "stop")

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Sun"}
    prompt = rendered(smol, messages=[*messages, choice.message.model_dump(), result], tools=TOOLS)
    system, _, call, response, _ = prompt.split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system") and json.dumps(WEATHER["function"]) in system
    assert '{"name": "weather", "arguments": {"city": "Rome"}}' in call
    assert response == "<|im_start|>user\n<tool_response>\nSun\n</tool_response>"


def test_a_template_gets_tools_and_earlier_arguments_as_objects(llama):
    earlier = chat(llama, **scripted("llama"), tools=TOOLS).choices[0].message.model_dump()
    plain = {"role": "assistant", "content": "Hm", "tool_calls": None}
    prompt = rendered(llama, messages=[earlier, plain], tools=TOOLS[1:])
    assert prompt.startswith('<s>TOOLS [{"name": "time"}]\nassistant: CALLS {"city": "Oslo"}</s>')


def test_a_template_that_takes_one_call_at_a_time_gets_them_so(fleet, tmp_path):
    template = tmp_path / "template"
    template.write_text(
        "{% if tools %}{% endif %}{% for m in messages %}[{{ m.role }} {{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name }}"
        "{{ raise_exception('One call at a time') if not loop.first }}{% endfor %}]{% endfor %}"
    )
    client = fleet("direct", "llama", "--chat-template", str(template))
    made = [{"id": name, "type": "function", "function": {"name": name}} for name in "abc"]
    results = [{"role": "tool", "tool_call_id": name, "content": name * 2} for name in "ca"]
    messages = [{"role": "assistant", "content": "So ", "tool_calls": made}, *results, *user("?")]
    expected = "[assistant So a][tool aa][assistant b][assistant c][tool cc][user ?]"
    assert rendered(client, messages=messages, tools=TOOLS) == expected


def test_a_template_without_a_system_role_tells_of_tools_as_the_user(fleet, tmp_path):
    template = tmp_path / "template"
    template.write_text(
        "{% for m in messages %}{{ raise_exception('No system') if m.role == 'system' }}"
        "[{{ m.role }} {{ m.content }}]{% endfor %}"
    )
    client = fleet("direct", "llama", "--chat-template", str(template))
    prompt = rendered(client, messages=user("Hi"), tools=TOOLS)
    assert prompt.startswith("[user You can call these tools") and prompt.endswith("\n\nHi]")


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[]", "", None])
def test_a_broken_call_in_the_history_does_not_end_the_conversation(llama, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": arguments}}
    assert "CALLS {}</s>" in rendered(llama, messages=[{"role": "assistant", "tool_calls": [call]}])


def test_choices_that_cannot_be_honoured_are_refused(mistral):
    unknown = {"type": "function", "function": {"name": "other"}}
    for tools, choice in [(TOOLS, "auto"), (TOOLS, unknown), (TOOLS, "any"), ([], "required")]:
        error = refusal(chat, mistral, messages=user("Hi"), tools=tools, tool_choice=choice)
        assert error.param == "tool_choice"
