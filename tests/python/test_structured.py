"""Structured output, and reasoning."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from calls import chat, chat_both_ways, complete, refusal, scripted, send, user


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)
    size: Literal["small", "large"]
    rank: int = pydantic.Field(ge=1, le=9)


class Trip(pydantic.BaseModel):
    places: list[Place] = pydantic.Field(min_length=1, max_length=2)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    barks: bool


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_the_real_model_fills_a_schema(smol):
    fields = {"messages": user("Describe Paris."), "response_format": Place, "temperature": 0}
    assert send(smol.chat.completions.parse, **fields).choices[0].message.parsed.city == "Paris"


def test_the_real_model_writes_a_json_object(smol):
    messages = user('Reply with {"ok": true} and nothing else.')
    answer = chat(smol, messages=messages, response_format={"type": "json_object"}, max_tokens=40)
    assert isinstance(json.loads(answer.choices[0].message.content), dict)


def test_output_is_valid_even_when_the_model_writes_noise(llama):
    fields = {"temperature": 2, "top_k": 0, "n": 32, "seed": 3, "ignore_eos": True}
    answer = chat(
        llama, messages=user("?"), response_format=as_format(Trip.model_json_schema()), **fields
    )
    trips = [Trip.model_validate_json(choice.message.content) for choice in answer.choices]
    assert len({trip.model_dump_json() for trip in trips}) > 16
    assert {choice.finish_reason for choice in answer.choices} == {"stop"}


def test_a_tagged_union_gives_each_of_its_members(llama):
    fields = {"temperature": 2, "top_k": 0, "n": 32, "seed": 3}
    schema = as_format(Home.model_json_schema())
    answer = chat(llama, messages=user("?"), response_format=schema, **fields)
    homes = [Home.model_validate_json(choice.message.content) for choice in answer.choices]
    assert {home.pet.kind for home in homes} == {"cat", "dog"}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]"}, r"\d{3}/[a-c]"),
        ({"choice": ['a "b"', "c\\d"]}, r'a "b"|c\\d'),
        ({"json": '{"enum": [1, null]}'}, "1|null"),
        ({"grammar": 'start: "x" /[0-9]/'}, "x[0-9]"),
    ],
    ids=str,
)
def test_vllms_structured_outputs(llama, constraint, pattern):
    answer = complete(
        llama, "<go:count>", structured_outputs=constraint, temperature=1, top_k=0, n=4
    )
    assert all(re.fullmatch(pattern, choice.text) for choice in answer.choices)


def test_a_slow_grammar_is_followed(smol):
    # Each character ends a terminal, so a mask runs the parser over the whole vocabulary.
    fields = {"structured_outputs": {"grammar": 'start: /[a-z ]/~30 "!"'}, "n": 3, "max_tokens": 31}
    texts = [choice.text for choice in complete(smol, "Once", **fields).choices]
    assert all(re.fullmatch("[a-z ]{30}!", text) for text in texts)


def with_properties(*names):
    return {"type": "object", "properties": {name: {} for name in names}, "required": names}


def doubling(depth):
    """A small schema whose expansion doubles at each level."""
    levels = {f"d{depth}": {"type": "object"}}
    for level in range(depth):
        options = [{"required": [f"{name}{level}"]} for name in "ab"]
        levels[f"d{level}"] = {"allOf": [{"$ref": f"#/$defs/d{level + 1}"}, {"anyOf": options}]}
    return {"$defs": levels, "$ref": "#/$defs/d0"}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "thing"},
        {"type": "array", "uniqueItems": True},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "other.json"},
        {"enum": list(range(100_000))},
        doubling(40),
        {"properties": {f"p{index}": {} for index in range(15_000)}},
        {"$ref": "#/x", "x": {"patternProperties": {f"^a{index}x": {} for index in range(800)}}},
        {"type": "string", "pattern": "a?" * 16_000},
        {"oneOf": [with_properties("a"), with_properties("a", "b")]},
    ],
    ids=range(11),
)
def test_a_schema_that_cannot_be_enforced_is_refused(llama, schema):
    error = refusal(chat, llama, messages=user("?"), response_format=as_format(schema))
    assert error.param == "response_format"


def test_a_long_chain_of_references_does_not_overflow_the_stack(llama):
    links = {f"{index}": {"$ref": f"#/$defs/{index + 1}"} for index in range(7000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"7000": {"type": "null"}}}
    answer = chat(llama, messages=user("?"), response_format=as_format(schema))
    assert answer.choices[0].message.content == "null"


def test_a_grammar_with_a_dead_end_is_an_error_whole_or_streamed(llama):
    endless = {"$ref": "#/$defs/endless"}
    schema = {"type": "array", "items": endless, "minItems": 1, "$defs": {"endless": endless}}
    fields = {"messages": user("?"), "response_format": as_format(schema)}
    assert "no token fits" in refusal(chat, llama, **fields).message
    with pytest.raises(openai.APIError, match="no token fits"):
        list(chat(llama, stream=True, **fields))


def test_reasoning_has_its_own_field(hermes):
    message = chat_both_ways(hermes, **scripted("think")).message
    assert (message.reasoning, message.content) == ("Two and two.", '{"sum": 4}')
    hidden = chat(hermes, **scripted("think"), include_reasoning=False).choices[0].message
    assert hidden.to_dict() == {"role": "assistant", "content": '{"sum": 4}'}


def test_reasoning_that_the_prompt_opened_and_the_limit_cut(hermes):
    fields = {"messages": user("Hi"), "chat_template_kwargs": {"go": "<think>"}, "max_tokens": 1}
    message = chat_both_ways(hermes, **fields).message
    assert (message.reasoning, message.content) == ("Two and", None)


def test_a_schema_binds_the_answer_and_not_the_reasoning(hermes):
    schema = as_format({"const": {"sum": 5}})
    message = chat_both_ways(hermes, **scripted("think"), response_format=schema).message
    assert (message.reasoning, message.content) == ("Two and two.", '{"sum": 5}')
    direct = chat(hermes, messages=user("Hi"), response_format=schema, reasoning_effort="none")
    assert direct.choices[0].message.to_dict() == {"role": "assistant", "content": '{"sum": 5}'}


@pytest.mark.parametrize(
    ("go", "budget", "reasoning"),
    [
        ("<go:think>", 0, None),
        ("<go:think>", 1, "Two and"),
        ("<go:think>", 3, "Two and two."),
        ("<go:think>", -1, "Two and two."),
        ("<think>", 0, None),
        ("<think>", 1, "Two and"),
    ],
)
def test_the_model_answers_once_it_has_used_its_budget(hermes, go, budget, reasoning):
    fields = {"messages": user("Hi"), "chat_template_kwargs": {"go": go}}
    for shape, answer in [({}, 4), ({"response_format": as_format({"const": {"sum": 5}})}, 5)]:
        message = chat_both_ways(hermes, thinking_token_budget=budget, **fields, **shape).message
        assert message.to_dict().get("reasoning") == reasoning
        assert json.loads(message.content) == {"sum": answer}


def test_a_budget_lets_the_reasoning_finish_its_character(hermes):
    opened = [*user("Hi"), {"role": "assistant", "content": "<think><go:crab>"}]
    fields = {"messages": opened, "continue_final_message": True, "thinking_token_budget": 2}
    message = chat_both_ways(hermes, **fields).message
    assert (message.reasoning, message.content) == (" crab🦀", '{"sum": 4}')


def test_a_template_that_names_only_the_end_of_reasoning(fleet):
    message = chat_both_ways(fleet("direct", "r1"), **scripted("think")).message
    assert (message.reasoning, message.content) == ("Two and two.", '{"sum": 4}')


def test_a_model_without_reasoning_keeps_its_text(llama):
    assert chat(llama, **scripted("think")).choices[0].message.content.startswith("<think>Two")
