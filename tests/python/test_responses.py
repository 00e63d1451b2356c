"""The Responses API: its items, tools and events."""

import openai
import pydantic
import pytest
from calls import chat, refusal, user
from responses_calls import COUNT, TOOLS, create, create_both_ways, outline, results

CALLS = [("weather", '{"city": "Paris"}'), ("time", "{}")]
NO_REASONING = {"effort": "none"}


def custom(syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    tool = {"type": "custom", "name": "patch", "format": grammar}
    return {"input": "go:dice", "tools": [tool], "tool_choice": {"type": "custom", "name": "patch"}}


def test_text_and_what_the_response_repeats(agent):
    fields = {"instructions": "Be\nbrief.", "metadata": {"a": "b"}, "top_p": 0.9}
    response = create_both_ways(agent, input="go:crab", **fields)
    assert (response.output_text, response.status) == (" crab🦀 café", "completed")
    assert response.to_dict().items() >= fields.items()
    messages = [{"role": "system", "content": "Be\nbrief."}, *user("go:crab")]
    usage, expected = response.usage, chat(agent, messages=messages).usage
    assert (usage.input_tokens, usage.output_tokens) == (expected.prompt_tokens, 7)
    assert usage.total_tokens == expected.total_tokens


def test_reasoning_text_and_calls_are_items(agent):
    response = create_both_ways(agent, input="Hi", tools=TOOLS)
    assert outline(response) == [("reasoning", "I need a tool."), ("message", "Checking."), *CALLS]
    assert response.usage.output_tokens_details.reasoning_tokens == 2
    assert len({item.id for item in response.output}) == 4
    single = {"parallel_tool_calls": False, "reasoning": NO_REASONING}
    response = create_both_ways(agent, input="Hi", tools=TOOLS, **single)
    assert outline(response) == [("message", "Checking."), CALLS[0]]


@pytest.mark.parametrize("limit", [1, 3, 7])
def test_the_token_limit_leaves_the_last_item_incomplete(agent, limit):
    response = create_both_ways(agent, input="Hi", tools=TOOLS, max_output_tokens=limit)
    assert (response.status, response.usage.output_tokens) == ("incomplete", limit)
    assert response.incomplete_details.reason == "max_output_tokens"
    *earlier, last = [item.status for item in response.output]
    assert (set(earlier) - {"completed"}, last) == (set(), "incomplete")


def thought(words):
    return {"type": "reasoning", "summary": [{"type": "summary_text", "text": words}]}


def test_input_that_makes_no_message_is_refused(smol):
    with pytest.raises(openai.BadRequestError, match="`input` has only empty reasoning"):
        create(smol, input=[thought("")], tools=TOOLS)


def test_the_context_of_the_current_turn_has_no_earlier_reasoning(agent):
    def prompt_tokens(earlier, **fields):
        answer = {"role": "assistant", "content": "a"}
        items = [*user("a"), thought(earlier), answer, *user("b"), thought("New"), answer]
        return create(agent, input=items, **fields).usage.input_tokens

    cleared = prompt_tokens("Old", reasoning={"context": "current_turn"})
    assert cleared == prompt_tokens("") < prompt_tokens("Old")


def test_an_empty_answer_is_still_a_message(agent):
    assert outline(create_both_ways(agent, input="Hi", stop=" one")) == [("message", "")]


def test_a_transcript_gives_the_prompt_of_the_same_chat(agent):
    first = create(
        agent, input="Hi", tools=TOOLS, store=False, include=["reasoning.encrypted_content"]
    )
    calls = [
        {"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in first.output[2:]
    ]
    messages = [
        *user("Hi"),
        {"role": "assistant", "reasoning": "I need a tool.", "content": "Checking."}
        | {"tool_calls": calls},
        *({"role": "tool", "content": result["output"]} for result in results(first)),
    ]
    tools = [{"function": {k: v for k, v in tool.items() if k != "type"}} for tool in TOOLS]
    expected = chat(agent, messages=messages, tools=tools).usage.prompt_tokens
    for dropped in ["content", "encrypted_content"]:
        reasoning, *rest = [item.to_dict() for item in first.output]
        del reasoning[dropped]
        second = create(agent, input=[*user("Hi"), reasoning, *rest, *results(first)], tools=TOOLS)
        assert (second.output_text, second.usage.input_tokens) == (COUNT, expected)
        assert second.usage.input_tokens_details.cached_tokens > expected - 17


def test_a_request_like_codexs_hits_the_cache_on_its_next_turn(agent):
    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "role": role, "content": parts}

    namespace = {"type": "namespace", "name": "goals", "description": "Goals.", "tools": TOOLS}
    fields = {
        "tools": [*TOOLS, namespace, {"type": "web_search", "external_web_access": False}],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "session",
        "client_metadata": {"turn_id": "1"},
    }
    items = [message("developer", "You code."), message("developer", "Skills.", "Permissions.")]
    items += [message("user", "Context."), message("user", "Hi")]
    first = create_both_ways(agent, input=items, **fields)
    assert [tool.type for tool in first.tools] == ["function", "function", "namespace"]
    items += [*first.output, *results(first), message("developer", "Changed."), *user("go:count")]
    second = create(agent, input=items, **fields)
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 17


def test_tool_choice(agent):
    def names(choice, tools=TOOLS):
        fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        response = create_both_ways(agent, input="go:hermes", max_output_tokens=60, **fields)
        calls = [item for item in response.output if item.type == "function_call"]
        return [(call.namespace, call.name) for call in calls]

    time = {"type": "function", "name": "time"}
    assert names("none") == []
    assert names(time) == [(None, "time")]
    for mode in ["auto", "required"]:
        assert names({"type": "allowed_tools", "mode": mode, "tools": [time]}) == [(None, "time")]
    clock = {"type": "namespace", "name": "clock", "description": "Clocks.", "tools": [time]}
    assert names("required", [clock]) == [("clock", "time")]


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [
        ("regex", r'\*\*\* "a\\b"\n\+é'),
        ("regex", r'^\*{3} "a\\b"\n\+é$'),
        ("lark", 'start: head LF "+" /é/\nhead: "*"~3 " \\"a\\\\b\\""\n%import common.LF'),
    ],
)
def test_a_custom_tools_input_is_text_that_fits_its_grammar(agent, syntax, definition):
    fields = custom(syntax, definition)
    first = create_both_ways(agent, **fields)
    assert outline(first) == [("patch", '*** "a\\b"\n+é')]
    assert first.output[0].type == "custom_tool_call"
    items = [*user("Hi"), *first.output, *results(first)]
    assert create(agent, input=items, tools=fields["tools"]).output_text == COUNT


def test_structured_text(agent):
    class Sum(pydantic.BaseModel):
        sum: int

    fields = {"model": "m", "input": "go:think", "temperature": 0, "text_format": Sum}
    assert agent.responses.parse(**fields).output_parsed == Sum(sum=4)
    with agent.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed == Sum(sum=4)
    shaped = {"type": "json_schema", "name": "one", "schema": {"const": [1]}}
    assert create_both_ways(agent, input="Hi", text={"format": shaped}).output_text == "[1]"


def test_logprobs_cover_the_text_and_nothing_else(agent):
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    for script in ["think", "crab"]:
        response = create_both_ways(agent, input=f"go:{script}", **fields)
        logprobs = response.output[-1].content[0].logprobs
        assert bytes(b for each in logprobs for b in each.bytes).decode() == response.output_text
        assert {len(each.top_logprobs) for each in logprobs} == {2}


def test_a_seed_gives_the_chat_routes_answer(agent):
    fields = {"seed": 5, "temperature": 1, "top_k": 0}
    response = create_both_ways(agent, input="go:dice", max_output_tokens=30, **fields)
    expected = chat(agent, messages=user("go:dice"), max_tokens=30, **fields)
    assert response.output_text == expected.choices[0].message.content


IMAGE = [{"type": "input_image", "image_url": "data:image/png;base64,"}]
RESULT = {"type": "function_call_output", "call_id": "gone", "output": ""}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": user(IMAGE)}, "input", "`input_image` content, as in `input[0].content[0]`"),
        ({"input": [RESULT | {"output": IMAGE}]}, "input", "`input[0].output[0]`"),
        ({"input": user([{"type": "input_file", "file_id": "f"}])}, "input", "`input_file`"),
        ({"input": [{"type": "computer_call"}]}, "input", "`computer_call` items"),
        ({"input": [{"role": "tool", "content": ""}]}, "input", "`input[0].role`"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAA"}]}, "input", "encrypted"),
        ({"input": [RESULT]}, "input", "call `gone`"),
        ({"input": []}, "input", "empty"),
        ({"input": "a" * 3000}, "input", "maximum context length"),
        ({"background": True}, "background", "`background`"),
        ({"conversation": "conv_1"}, "conversation", "`conversation`"),
        ({"prompt": {"id": "p"}}, "prompt", "`prompt`"),
        ({"n": 2}, "n", "`n`"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"metadata": {"a": 1}}, "metadata", "`metadata.a`"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "`text.format.schema`"),
        ({"tools": [{"type": "web_search"}]}, "tools", "`web_search` tools, as in `tools[0]`"),
        ({"tools": TOOLS * 2}, "tools", "second tool named `weather`"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "`f`"),
        ({"tool_choice": "any"}, "tool_choice", '"required"'),
        (custom("lark", 'start: "(" start? ")"'), "tools", "`start` is recursive"),
        (custom("regex", "a)|(b"), "tools", "`tools[0].format`"),
    ],
)
def test_a_refusal_names_the_field(fleet, fields, param, words):
    error = refusal(create, fleet("direct", "agent"), **{"input": "Hi", **fields})
    assert error.param == param and words in error.body["message"]


def test_a_grammar_that_fails_in_a_stream_ends_it_with_an_error(agent):
    endless = {"$ref": "#/$defs/endless"}
    schema = {"type": "array", "items": endless, "minItems": 1, "$defs": {"endless": endless}}
    text = {"format": {"type": "json_schema", "name": "endless", "schema": schema}}
    with pytest.raises(openai.APIError, match="no token fits"):
        list(agent.responses.create(model="m", input="Hi", stream=True, text=text))
