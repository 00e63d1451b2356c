"""The prompts that agents' conversations become, and that each turn finds the last one cached."""

import pytest
from calls import chat, rendered, user
from messages_calls import (
    THINK,
    TIME,
    TOOLS,
    WEATHER,
    blocks,
    count,
    create,
    prompt_tokens,
    refusal,
    results,
    streamed,
    text,
)
from scripted_model import AGENT

MARKER = {"cache_control": {"type": "ephemeral"}}
BLOCK_TOKENS = 16
TURN = "[{{ m.role }} {{ m.content }}]"
REFUSE = "{{ raise_exception('No') if m.role == 'system' %s }}"


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def templated(fleet, tmp_path):
    def start(source):
        (tmp_path / "template").write_text(source)
        return fleet("direct", "agent", "--chat-template", str(tmp_path / "template"))

    return start


@pytest.fixture(scope="module")
def prompt_of(fleet, tmp_path_factory):
    """Gives the prompt of a Messages request, from a template that refuses with it as the reason."""
    template = tmp_path_factory.mktemp("template") / "template"
    ending = "{{ raise_exception(prompt ~ reasoning_effort) if tell else prompt }}"
    template.write_text("{% set prompt %}" + AGENT + "{% endset %}" + ending)
    server = fleet("direct", "agent", "--chat-template", str(template))

    def prompt(**fields):
        reason = refusal(server, chat_template_kwargs={"tell": True}, **fields)
        return reason.removeprefix("The chat template refused: <s>").replace("</s>\n", "|")

    return prompt


@pytest.mark.parametrize(
    ("lead", "turn", "expected"),
    [
        ("", TURN, "[system a][system b][user c][system d][assistant e][system f][user g]"),
        ("", REFUSE % "and not loop.first" + TURN, "[system a+b][user c+d][assistant e][user f+g]"),
        ("", REFUSE % "" + TURN, "[user a+b+c+d][assistant e][user f+g]"),
        (
            "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join }}",
            "{% if m.role != 'system' %}" + TURN + "{% endif %}",
            "a+b[user c+d][assistant e][user f+g]",
        ),
    ],
    ids=["anywhere", "only first", "nowhere", "moved to the front"],
)
def test_system_messages_stay_where_they_are_with_any_template(templated, lead, turn, expected):
    server = templated(lead + "{% for m in messages %}" + turn + "{% endfor %}")
    roles = ["system", "developer", "user", "system", "assistant", "developer", "user"]
    messages = list(map(said, roles, "abcdefg"))
    whole = rendered(server, messages=messages)
    assert whole == expected.replace("+", "\n\n")
    assert whole.startswith(rendered(server, messages=messages[:4]))


def test_a_template_that_writes_the_system_message_last_keeps_it_after_a_result(templated):
    system = "{{ messages[0].content ~ '\n\n' if loop.last and m.role == 'user' and has_system }}"
    server = templated(
        "{{ tools or '' }}{% set has_system = messages[0].role == 'system' %}"
        "{% for m in messages if m.role != 'system' %}[" + system + "{{ m.content }}]{% endfor %}"
    )
    roles = ["system", "user", "assistant", "user", "assistant", "tool"]
    messages = list(map(said, roles, "abcdef"))
    assert rendered(server, messages=messages[:4]) == "[b][c][a\n\nd]"
    assert rendered(server, messages=messages) == "[b][c][a\n\nd][e][f]"


def test_a_template_without_tools_still_gets_turns_that_alternate(templated):
    server = templated("{% for m in messages %}" + TURN + "{% endfor %}")
    prompt = rendered(server, messages=[said("tool", "a"), said("user", "b")])
    assert prompt == "[user <tool_response>\na\n</tool_response>\nb]"


def test_blocks_become_the_turns_of_a_chat(prompt_of):
    thought = [{"type": "redacted_thinking", "data": "x"}]
    thought += [{"type": "thinking", "thinking": "Hm", "signature": "from elsewhere"}]
    call = {"type": "tool_use", "id": "a", "name": "time", "input": {"z": 1, "a": "é"}}
    result = {"type": "tool_result", "tool_use_id": "a"}
    answers = [result | {"content": [text("x"), text("y")], "is_error": True}, result, text("Go")]
    messages = [*user("a"), *user("b"), said("assistant", [*thought, text("So"), call])]
    messages += [said("user", answers), said("system", [text("Note", **MARKER)])]
    assert prompt_of(system=[text("One"), text("Two")], messages=messages) == (
        "system:One\n\nTwo|user:a\n\nb|assistant:<think>Hm</think>\n\nSo\n"
        '<tool_call>\n{"name": "time", "arguments": {"z": 1, "a": "é"}}\n</tool_call>|'
        "tool:Error: x\n\ny|tool:|user:Go\n\nNote|assistant:<go:count>"
    )


def test_a_conversation_may_clear_its_notes_and_its_thinking_and_change_its_effort(prompt_of):
    def thought(words):
        return said("assistant", [{"type": "thinking", "thinking": words, "signature": ""}])

    def note(words):
        return said("system", words) | {"clear_at": "next_user_message"}

    messages = [*user("a"), note("old"), thought("1"), *user("b"), thought("2"), *user("c")]
    messages += [note("new"), {"role": "system", "output_config": {"effort": "low"}}]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    fields = {"context_management": {"edits": [edit]}, "output_config": {"effort": "max"}}
    assert prompt_of(messages=messages, thinking=THINK, **fields) == (
        "user:a|assistant:|user:b|assistant:<think>2</think>\n\n|user:c\n\nnew|assistant:<go:count>low"
    )


def test_a_deferred_tool_is_described_once_where_it_is_loaded(prompt_of, fleet):
    tools = [TIME, WEATHER | {"defer_loading": True}]
    reference = {"type": "tool_reference", "tool_name": "weather"}
    found = user([{"type": "tool_result", "tool_use_id": "a", "content": [reference] * 2}])
    listed, turns = prompt_of(tools=tools, messages=found).split("\n", 1)
    assert "weather" not in listed and turns.count("Looks outside.") == 1

    def change(kind):
        return [
            said("system", [{"type": kind, "tool": {"type": "tool_reference", "name": "weather"}}])
        ]

    server, fields = fleet("direct", "agent"), {"tools": tools}
    fields["tool_choice"] = {"type": "tool", "name": "weather"}
    for messages in [found, user("Hi") + change("tool_addition")]:
        assert blocks(create(server, messages=messages, **fields))[0][0] == "weather"
    for messages in [user("Hi"), found + change("tool_removal")]:
        assert "`tool_choice` names `weather`" in refusal(server, messages=messages, **fields)


def test_omitted_thinking_comes_back_in_its_signature(prompt_of, fleet):
    fields = {"tools": TOOLS, "thinking": THINK | {"display": "omitted"}}
    first = streamed(fleet("direct", "agent"), **fields)
    prompt = prompt_of(messages=[*user("Hi"), first.to_param(), results(first)], **fields)
    written = chat(fleet("direct", "agent"), messages=user("go:plan")).choices[0].message
    assert f"assistant:<think>{written.reasoning}</think>\n\n{written.content}|" in prompt


def test_claude_codes_next_turn_and_next_conversation_are_cached(agent, way):
    def ask(billing, messages):
        header = text(f"x-anthropic-billing-header: cc_version=2.1.358.{billing};")
        fields = {"system": [header, text(f"Rules {way}. " * 20, **MARKER)], "tools": TOOLS}
        message = streamed(agent, messages=messages, thinking=THINK, **fields)
        assert prompt_tokens(message) == count(agent, messages=messages, thinking=THINK, **fields)
        return message

    notes = "Notes. " * 20
    first = ask("c21", [*user("Hi"), said("system", [text(notes, **MARKER)])])
    history = [*user("Hi"), said("system", notes), first.to_param(), results(first, **MARKER)]
    second = ask("c21", [*history, said("system", "More notes.")])
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) - BLOCK_TOKENS
    other = ask("9f0", user("Bye"))
    assert other.usage.input_tokens < 2 * BLOCK_TOKENS + len("user:Bye assistant:")


def test_a_real_models_own_call_is_cached_for_its_next_turn(smol, way):
    fields = {"tools": [WEATHER], "system": way}
    asked = user("What is the weather in Rome?")
    first = create(smol, messages=asked, tool_choice={"type": "tool", "name": "weather"}, **fields)
    second = create(
        smol, messages=[*asked, first.to_param(), results(first)], max_tokens=1, **fields
    )
    cached = second.usage.cache_read_input_tokens
    assert cached >= prompt_tokens(first) + first.usage.output_tokens - BLOCK_TOKENS
