"""Schemas as libraries write them. The model writes noise, so only the grammar keeps it valid."""

import datetime
import ipaddress
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from calls import complete, refusal
from scripted_model import ID

# A logit bias that makes strings and containers end soon.
CLOSING = {ID[f"<0x{ord(character):02X}>"]: 3 for character in '"}],'}


@pytest.fixture
def answers(fleet):
    def sample(schema):
        fields = {"temperature": 2, "top_k": 0, "n": 32, "seed": 1, "logit_bias": CLOSING}
        shape = {"type": "json_object", "schema": schema}
        client = fleet("direct", "llama")
        answer = complete(client, "?", response_format=shape, max_tokens=200, **fields)
        whole = [choice.text for choice in answer.choices if choice.finish_reason == "stop"]
        assert len(whole) >= 8
        return whole

    return sample


class Leaf(pydantic.BaseModel):
    kind: Literal[0, 1] = 0


class Not(pydantic.BaseModel):
    kind: Literal[2] = 2
    inner: "Leaf | Not" = pydantic.Field(discriminator="kind")


@pytest.mark.parametrize(
    "kind",
    [
        Path,
        pydantic.SecretStr,
        pydantic.UUID4,
        pydantic.Base64Bytes,
        pydantic.IPvAnyAddress,
        pydantic.IPvAnyNetwork,
        ipaddress.IPv6Interface,
        datetime.datetime,
        re.Pattern,
        set[Literal["a", "b", "c"]],
        dict[Literal["a", "b"], bool],
        dict[datetime.date, bool],
        dict[Annotated[str, pydantic.Field(pattern="^a[0-9]$")], bool],
        dict[Annotated[str, pydantic.Field(min_length=2, max_length=3)], bool],
        Not,
    ],
    ids=range(15),
)
def test_pydantic_reads_what_its_schema_allowed(answers, kind):
    adapter = pydantic.TypeAdapter(kind)
    texts = answers(adapter.json_schema())
    assert len(set(texts)) > 2
    for text in texts:
        adapter.validate_json(text)


def keyed(name):
    return {"properties": {name: {"const": 1}}, "required": [name]}


NOTHING = {"not": {}}
ONES = {"type": "object", "additionalProperties": {"const": 1}}
FLATTENED = {"type": "object", **keyed("id"), "oneOf": [keyed("a"), keyed("b")]}
ALL_BUT_OBJECTS = {"type": ["string", "number", "integer", "boolean", "array", "null"]}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"anyOf": [NOTHING, {"type": "boolean"}]}, [True, False]),
        ({"anyOf": [{"not": ALL_BUT_OBJECTS}, {"const": 1}]}, [1]),
        ({"type": "object", "properties": {"a": NOTHING}}, [{}]),
        ({"type": "integer", "minimum": -1, "maximum": 1, "not": {"const": 0}}, [-1, 1]),
        ({"type": "integer", "format": "uint8", "minimum": 254}, [254, 255]),
        ({"enum": [1.5], "minimum": -3.4e38, "maximum": 3.4e38}, [1.5]),
        ({"const": [1, 1], "uniqueItems": False, "deprecated": True, "x-order": 1}, [[1, 1]]),
        (
            {"items": {"type": "boolean"}, "minItems": 2, "uniqueItems": True, "type": "array"},
            [[True, False], [False, True]],
        ),
        ({"const": {"a": 1}, "propertyNames": {"type": "string"}}, [{"a": 1}]),
        (ONES | {"propertyNames": {"type": "string", "enum": ["a"]}}, [{}, {"a": 1}]),
        (ONES | {"properties": {"b": {}}, "propertyNames": {"const": "a"}}, [{}, {"a": 1}]),
        ({"not": ALL_BUT_OBJECTS, "enum": [1, {}]}, [{}]),
        (FLATTENED | {"unevaluatedProperties": False}, [{"id": 1, "a": 1}, {"id": 1, "b": 1}]),
        ({"enum": ["../a?b", "a b", "%zz"], "format": "uri-reference"}, ["../a?b"]),
        ({"enum": ["2023-02-29", "2024-02-29"], "format": "date"}, ["2024-02-29"]),
        ({"enum": ["any text"], "format": "made-up"}, ["any text"]),
        ({"type": "string", "pattern": r"^(?!a)(?=.b)[ab[]{2}$"}, ["bb", "[b"]),
    ],
    ids=range(17),
)
def test_the_answers_are_exactly_the_valid_values(answers, schema, expected):
    assert set(answers(schema)) == {json.dumps(value) for value in expected}


def test_keys_of_a_bounded_length_and_the_bounds_of_64_bits(answers):
    names = {"minLength": 1, "maxLength": 255}
    for text in answers(ONES | {"propertyNames": names, "minProperties": 1, "maxProperties": 1}):
        assert all(1 <= len(name) <= 255 for name in json.loads(text))
    for text in answers({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}):
        assert -(2**63) <= json.loads(text) < 2**63


def test_a_decimal_as_pydantic_2_12_describes_it(answers):
    pattern = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
    texts = answers({"type": "string", "pattern": pattern})
    assert len({Decimal(json.loads(text)) for text in texts}) > 8


def test_an_enum_with_hundreds_of_variants_as_schemars_describes_it(answers):
    closed = {"type": "object", "additionalProperties": False}
    names = [f"Variant{index}" for index in range(400)]
    texts = answers({"oneOf": [keyed(name) | closed for name in names]})
    assert set(texts) <= {json.dumps({name: 1}) for name in names}


def test_one_of_never_gives_an_answer_that_fits_two_branches(answers):
    listed = {name: {"const": 1} for name in "ab"}
    schema = {"type": "object", "properties": listed, "additionalProperties": False}
    schema["oneOf"] = [{"required": [name]} for name in "ab"]
    assert set(answers(schema)) == {'{"a": 1}', '{"b": 1}'}


@pytest.mark.parametrize(
    "schema",
    [
        {"not": {"type": "string"}},
        {"propertyNames": {"not": {"const": "a"}}},
        {"propertyNames": {"format": "email"}},
        {"items": {"enum": list("abcdef")}, "uniqueItems": True},
        {"if": {"type": "string"}, "then": {"minLength": 1}},
        {"dependentRequired": {"a": ["b"]}},
        {"pattern": "(?<!a)b(?=c)"},
        {"pattern": "^(?!.*a.{40}$)"},
    ],
    ids=range(8),
)
def test_a_demand_that_cannot_be_enforced_is_never_dropped(answers, schema):
    assert refusal(answers, schema).param == "response_format"
