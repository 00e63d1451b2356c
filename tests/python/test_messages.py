"""Anthropic's Messages API, through its own client: answers, tools, thinking and errors."""

import anthropic
import pydantic
import pytest
from calls import chat, user
from messages_calls import (
    THINK,
    TIME,
    TOOLS,
    WEATHER,
    blocks,
    claude,
    count,
    create,
    create_both_ways,
    prompt_tokens,
    refusal,
    results,
    streamed,
    text,
)
from scripted_model import ID

COUNT = " one two three four"
CALLS = ["Checking.", ("weather", {"city": "Paris"}), ("time", {})]


def test_a_real_model_answers_as_it_does_in_a_chat(smol):
    asked, system = user("What is the capital of France?"), "Be brief."
    message = create_both_ways(smol, system=[text(system)], messages=asked, max_tokens=8)
    same = chat(smol, messages=[{"role": "system", "content": system}, *asked], max_tokens=8)
    assert blocks(message) == [same.choices[0].message.content]
    assert prompt_tokens(message) == same.usage.prompt_tokens
    assert count(smol, system=system, messages=asked) == same.usage.prompt_tokens


def test_a_prefill_is_continued(smol):
    prefill = {"role": "assistant", "content": "The capital of France is"}
    message = create(
        smol, messages=[*user("What is the capital of France?"), prefill], max_tokens=1
    )
    assert blocks(message) == [" Paris"]


def test_the_stop_reason_is_the_true_one(agent):
    def end(**fields):
        message = create_both_ways(agent, **fields)
        return blocks(message), message.stop_reason, message.stop_sequence

    assert end() == ([COUNT], "end_turn", None)
    assert end(max_tokens=2) == ([" one two"], "max_tokens", None)
    assert end(max_tokens=0) == ([], "max_tokens", None)
    assert end(stop_sequences=["x", "o th"]) == ([" one tw"], "stop_sequence", "o th")
    assert end(tools=TOOLS) == (CALLS, "tool_use", None)


def test_an_answer_ends_with_the_context_and_a_longer_prompt_is_refused(agent):
    def prompt(tokens):
        return user("a" * (tokens - count(agent, messages=user(""))))

    message = create_both_ways(agent, messages=prompt(2046), max_tokens=32000)
    assert (blocks(message), message.stop_reason) == ([" one two"], "model_context_window_exceeded")
    assert refusal(agent, messages=prompt(3000)) == "prompt is too long: 3000 tokens > 2048 maximum"
    assert refusal(agent, messages=prompt(2048)).startswith(
        "prompt is too long: 2049 tokens > 2048"
    )
    assert count(agent, messages=prompt(3000)) == 3000


def test_a_stream_has_each_block_between_its_start_and_its_stop(agent):
    events = list(create(agent, tools=TOOLS, thinking=THINK, stream=True))
    schema = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
    for event in events:
        schema.validate_python(event.to_dict())
    first, *middle, delta, stop = events
    assert [first.type, delta.type, stop.type] == ["message_start", "message_delta", "message_stop"]
    steps = [(event.index, event.type.removeprefix("content_block_")) for event in middle]
    expected = [(index, step) for index in range(4) for step in ["start", "delta", "stop"]]
    assert list(dict.fromkeys(steps)) == expected and steps == sorted(steps, key=expected.index)
    assert middle[steps.index((0, "stop")) - 1].delta.type == "signature_delta"
    pieces = [e.delta.partial_json for e in middle if e.index == 2 and hasattr(e, "delta")]
    assert pieces == ['{"ci', 'ty": "Par', 'is"}']


def test_thinking_is_shown_omitted_or_off(agent):
    def answer(thinking, **fields):
        return blocks(create_both_ways(agent, tools=TOOLS, thinking=thinking, **fields))

    for thinking in [THINK, {"type": "enabled", "budget_tokens": 1024}]:
        assert answer(thinking) == [("thinking", "I need a tool."), *CALLS]
    assert answer(THINK | {"display": "omitted"}) == [("thinking", ""), *CALLS]
    assert answer({"type": "disabled"}) == CALLS
    assert answer({"type": "disabled"}, messages=user("go:plan")) == CALLS


def test_thinking_ends_at_its_budget(agent):
    thinking = {"type": "enabled", "budget_tokens": 1}
    message = create_both_ways(agent, messages=user("go:think"), thinking=thinking)
    assert blocks(message) == [("thinking", "Two and"), '{"sum": 4}']


def test_tool_choice_is_obeyed(agent):
    def answer(**choice):
        return blocks(
            create_both_ways(agent, tools=TOOLS, tool_choice=choice, messages=user("go:hermes"))
        )

    assert answer(type="auto", disable_parallel_tool_use=True) == CALLS[:2]
    assert answer(type="tool", name="time") == [("time", {})]
    assert answer(type="any", disable_parallel_tool_use=True)[0][0] in ["weather", "time"]
    assert "<tool_call>" in answer(type="none")[0]


def test_a_strict_tool_and_an_output_format_hold_the_model_to_a_schema(agent):
    single = {"type": "auto", "disable_parallel_tool_use": True}
    message = create(agent, tools=[WEATHER | {"strict": True}], tool_choice=single)
    assert message.content[1].input["city"] in ["Rome", "Oslo"]

    class Sum(pydantic.BaseModel):
        sum: int

    fields = {"model": "m", "max_tokens": 50, "messages": user("go:think"), "thinking": THINK}
    assert claude(agent).messages.parse(**fields, output_format=Sum).parsed_output == Sum(sum=4)


def test_arguments_that_are_not_an_object_are_never_mended(agent):
    cut = create(agent, tools=TOOLS, max_tokens=5)
    assert blocks(cut)[1] == ("weather", {"INVALID_JSON": '{"city": "Par'})
    assert cut.stop_reason == "max_tokens"
    ended = {"tools": TOOLS, "stop_token_ids": [ID['is"}}\n']]}
    for message in [create(agent, **ended), streamed(agent, **ended)]:
        assert message.stop_reason == "schema_enforcement_failed"


@pytest.mark.parametrize("ask", [create, streamed])
def test_a_tool_loop_runs(agent, ask):
    history = user("What is the weather?")
    while (message := ask(agent, messages=history, tools=TOOLS)).stop_reason == "tool_use":
        history += [{"role": "assistant", "content": message.content}, results(message)]
    assert (len(history), blocks(message)) == (3, [COUNT])


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_runner_runs(agent, stream):
    ran = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        ran.append(city)
        return "Sun"

    @anthropic.beta_tool
    def time() -> str:
        """Reads the clock."""
        ran.append("time")
        raise RuntimeError("It has stopped")

    fields = {"model": "m", "max_tokens": 100, "messages": user("Hi"), "thinking": THINK}
    runner = claude(agent).beta.messages.tool_runner(**fields, tools=[weather, time], stream=stream)
    assert (blocks(runner.until_done()), ran) == ([COUNT], ["Paris", "time"])


def test_a_chats_sampling_fields_apply(agent):
    def roll(**fields):
        return blocks(create(agent, messages=user("go:dice"), temperature=1, **fields))[0]

    assert roll(seed=1) == roll(seed=1) != roll(seed=2)
    assert set(roll(top_k=2, seed=1).split()) == {"red", "green"}


def test_fields_that_cannot_change_the_answer_are_accepted(agent):
    fields = {"metadata": {"user_id": "u"}, "service_tier": "auto", "mcp_servers": []}
    fields |= {"cache_control": {"type": "ephemeral"}, "output_config": {"effort": "high"}}
    fields["context_management"] = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    assert blocks(create(agent, **fields)) == [COUNT]


def test_what_cannot_be_honoured_is_refused_by_name(agent):
    image = {"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/a.png"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("See"), image]}
    call = {"type": "tool_use", "id": "a", "name": "time", "input": {}}
    shape = {"format": {"type": "json_schema", "schema": {}}}
    for fields, words in [
        ({"messages": user([image])}, "messages.0.content.0.image: This replica does not"),
        ({"messages": user([result])}, "messages.0.content.0.tool_result.content.1.image: "),
        ({"system": [{"type": "document"}]}, "blocks of type `document`"),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools of type `web_search_20250305`"),
        ({"mcp_servers": [{"name": "a"}]}, "`mcp_servers`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "`compact_20260112`"),
        ({"n": 2}, "`n`"),
        ({"messages": [{"role": "assistant", "content": "{"}], "output_config": shape}, "`output_"),
        ({"max_tokens": None}, "`max_tokens` is required"),
        ({"messages": []}, "`messages` must have"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "`messages[0].role` is not valid"),
        ({"messages": [{"role": "user"}]}, "`messages.0` needs a `content`"),
        ({"messages": user([{"type": "text"}])}, "content.0` is not valid: missing field `text`"),
        ({"messages": user([call])}, "that the user cannot send"),
        ({"messages": [{"role": "assistant", "content": [call]}]}, "no `tool_result`"),
        ({"tools": [TIME, TIME]}, "`tools.1` has the `name` of an earlier tool"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "x"}}, "`tool_choice` names `x`"),
        ({"stop_sequences": [""]}, "`stop_sequences`"),
    ]:
        assert words in refusal(agent, **fields)


def test_an_unknown_model_or_route_is_an_error_in_anthropics_shape(agent, way):
    batches = claude(agent).messages.batches
    for call in [lambda: create(agent, model="other"), batches.list]:
        with pytest.raises(anthropic.NotFoundError) as caught:
            call()
        assert caught.value.body["type"] == "error"
        assert caught.value.body["error"]["type"] == "not_found_error"
        assert way == "direct" or caught.value.request_id


def test_models_are_listed(agent):
    [model] = claude(agent).models.list()
    anthropic.types.ModelInfo.model_validate(model.to_dict())
    assert (model.id, model.max_input_tokens) == ("m", 2048)
