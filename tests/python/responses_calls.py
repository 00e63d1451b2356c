"""Calls the Responses API with the official client, and holds what comes back to its types."""

import json

from calls import send
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

EVENT = TypeAdapter(ResponseStreamEvent)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "name": "weather", "description": "The weather.", "parameters": CITY},
    {"type": "function", "name": "time"},
]
COUNT = " one two three four"


def create(client, **fields):
    raw = send(client.responses.with_raw_response.create, **{"temperature": 0, **fields})
    return Response.model_validate_json(raw.http_response.read(), strict=True)


def read_events(lines):
    """The events of a stream, after checking each one's type, and that together they add up."""
    lines = [line for line in lines if line]
    names = [line.removeprefix("event: ") for line in lines[::2]]
    data = [line.removeprefix("data: ") for line in lines[1::2]]
    events = [EVENT.validate_json(each, strict=True) for each in data]
    assert [event.type for event in events] == names
    assert [event.sequence_number for event in events] == list(range(len(events)))
    created, started, *inner, last = events
    assert names[:2] == ["response.created", "response.in_progress"]
    assert created.response.id == started.response.id == last.response.id
    assert last.type == f"response.{last.response.status}"
    assert [event.output_index for event in inner] == sorted(e.output_index for e in inner)
    for index, item in enumerate(last.response.output):
        check_item(item, [event for event in inner if event.output_index == index])
    return events


def check_item(item, events):
    added, *inner, done = events
    assert (added.type, added.item.id) == ("response.output_item.added", item.id)
    assert (done.type, done.item) == ("response.output_item.done", item)
    assert {event.item_id for event in inner} == {item.id}
    if item.type in ("message", "reasoning"):
        opened, *inner, closed = inner
        assert (opened.type, opened.part.text) == ("response.content_part.added", "")
        assert closed.type == "response.content_part.done"
        assert closed.part.to_dict() == item.content[0].to_dict()
    *deltas, whole = inner
    assert "".join(event.delta for event in deltas) == content(item) == content(whole)
    if item.type == "message":
        logprobs = [each.to_dict() for event in deltas for each in event.logprobs]
        assert logprobs == whole.to_dict()["logprobs"] == closed.part.to_dict()["logprobs"]


def content(item):
    item = item.content[0] if hasattr(item, "content") else item
    return next(getattr(item, key) for key in ["text", "arguments", "input"] if hasattr(item, key))


def create_streamed(client, **fields):
    method = client.responses.with_streaming_response.create
    with send(method, stream=True, **{"temperature": 0, **fields}) as stream:
        return read_events(stream.iter_lines())[-1].response


def outline(response):
    """Each item's type, or its tool's name, and its content."""
    return [(getattr(item, "name", item.type), content(item)) for item in response.output]


def create_both_ways(client, **fields):
    whole, streamed = create(client, **fields), create_streamed(client, **fields)
    assert (outline(whole), whole.status) == (outline(streamed), streamed.status)
    assert whole.usage.output_tokens_details == streamed.usage.output_tokens_details
    return whole


def results(response):
    """An output for each call of a response."""
    calls = [item for item in response.output if hasattr(item, "call_id")]
    return [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": json.dumps(call.name)}
        for call in calls
    ]
