"""Short ways to call the Messages API with Anthropic's client."""

from functools import cache

import anthropic
import pytest
from calls import post, send, user

CITY = {"type": "object", "properties": {"city": {"enum": ["Rome", "Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
TIME = {"name": "time", "input_schema": {"type": "object"}}
TOOLS = [WEATHER, TIME]
THINK = {"type": "adaptive"}


@cache
def client_at(root):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    options = {"api_key": "unused", "max_retries": 0, "timeout": 120, "http_client": http}
    return anthropic.Anthropic(base_url=root, **options)


def claude(server):
    return client_at(server.root)


def create(server, **fields):
    fields = {"messages": user("Hi"), "max_tokens": 100, "temperature": 0, **fields}
    return send(claude(server).messages.create, **fields)


def streamed(server, **fields):
    fields = {"messages": user("Hi"), "max_tokens": 100, "temperature": 0, **fields}
    with send(claude(server).messages.stream, **fields) as stream:
        return stream.get_final_message()


def blocks(message):
    """What each block says, less the ids."""
    says = {
        "text": lambda block: block.text,
        "thinking": lambda block: ("thinking", block.thinking),
        "tool_use": lambda block: (block.name, block.input),
    }
    return [says[block.type](block) for block in message.content]


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def create_both_ways(server, **fields):
    """The whole message, after checking that the client puts the same together from a stream."""

    def summary(message):
        counts = prompt_tokens(message), message.usage.output_tokens
        return blocks(message), message.stop_reason, message.stop_sequence, counts

    whole = create(server, **fields)
    anthropic.types.Message.model_validate(whole.to_dict())
    assert summary(streamed(server, **fields)) == summary(whole)
    return whole


def refusal(server, **fields):
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(server, **fields)
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    return caught.value.body["error"]["message"]


def count(server, **fields):
    return post(server, "/v1/messages/count_tokens", **fields)["input_tokens"]


def text(words, **more):
    return {"type": "text", "text": words, **more}


def results(message, content="Sun", **more):
    """The user's turn that answers each call in `message`."""
    calls = [block for block in message.content if block.type == "tool_use"]
    made = [{"type": "tool_result", "tool_use_id": c.id, "content": content, **more} for c in calls]
    return {"role": "user", "content": made}
