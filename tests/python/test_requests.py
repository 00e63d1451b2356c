"""The forms that requests and answers take, on the real model and on a scripted one."""

import openai
import pytest
from calls import (
    chat,
    chat_both_ways,
    complete,
    complete_both_ways,
    post,
    refusal,
    rendered,
    scripted,
    user,
)
from scripted_model import ID

FRANCE = "What is the capital of France?"


def test_the_real_model_streams_a_right_answer(smol):
    stream = chat(smol, messages=user(FRANCE), stream=True, stream_options={"include_usage": True})
    first, *middle, last = stream
    assert first.choices[0].delta.role == "assistant"
    text = "".join(chunk.choices[0].delta.content for chunk in middle)
    assert text == "The capital of France is Paris."
    assert middle[-1].choices[0].finish_reason == "stop"
    assert last.choices == [] and last.id == first.id
    assert last.usage.completion_tokens == len(middle) == 8
    assert last.usage.prompt_tokens == post(smol, "/tokenize", messages=user(FRANCE))["count"] == 37


def test_the_requests_of_vllms_benchmark_client(smol):
    common = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    parts = [{"type": "text", "text": FRANCE}]
    *_, last = chat(smol, messages=user(parts), max_completion_tokens=10, max_tokens=1, **common)
    assert last.usage.completion_tokens == 10
    *_, last = complete(smol, [100, 200], max_tokens=3, logprobs=None, **common)
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (2, 3)


def test_text_survives_tokenize_and_detokenize(smol):
    text = "<|im_start|> naïve 🦀\r\n\t日本語  "
    answer = post(smol, "/tokenize", prompt=text, return_token_strs=True)
    assert answer["max_model_len"] == 1024 and answer["token_strs"][0] == "<|im_start|>"
    assert post(smol, "/detokenize", tokens=answer["tokens"])["prompt"] == text
    forced = complete(smol, "a", max_tokens=40, structured_outputs={"choice": [text[12:]]})
    assert forced.choices[0].text == text[12:]


def test_a_continued_message_goes_on_as_the_whole_one_did(smol):
    messages = user("What is 12 times 12?")
    whole = chat(smol, messages=messages, max_tokens=10).choices[0].message.content
    start = whole[: whole.index(" 1") + 1]
    used = post(smol, "/tokenize", prompt=start)["count"]
    rest = chat(
        smol,
        messages=[*messages, {"role": "assistant", "content": start}],
        max_tokens=10 - used,
        continue_final_message=True,
        add_generation_prompt=False,
    )
    assert start.endswith(" ") and start + rest.choices[0].message.content == whole


def test_a_template_that_trims_keeps_the_spaces_of_a_continued_message(llama):
    messages = [*user("Hi "), {"role": "assistant", "content": "Well,  "}]
    prompt = rendered(llama, messages=messages, continue_final_message=True)
    assert prompt == "<s>user: Hi</s>\nassistant: Well,  "


def test_the_template_file_renders_parts_and_variables(llama):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "{{ b }}"}]
    messages = [{"role": "developer", "content": parts}]
    prompt = rendered(llama, messages=messages, chat_template_kwargs={"go": "!"})
    assert prompt == "<s>system: a\n{{ b }}</s>\nassistant:!"


def test_a_prompt_starts_with_one_bos_token(llama):
    chatted = chat(llama, **scripted("count"), return_token_ids=True).prompt_token_ids
    completed = complete(llama, "<go:count>", return_token_ids=True).choices[0].prompt_token_ids
    for tokens in [chatted, completed]:
        assert tokens[0] == ID["<s>"] and tokens.count(ID["<s>"]) == 1


def test_a_character_split_over_tokens_and_a_second_eos_token(llama):
    choice = chat_both_ways(llama, **scripted("crab"))
    assert (choice.message.content, choice.finish_reason) == (" crab🦀 café", "stop")


def test_special_tokens_are_hidden_unless_asked_for(llama):
    assert complete(llama, "<go:special>").choices[0].text == "beforeafter"
    shown = complete(llama, "<go:special>", skip_special_tokens=False)
    assert shown.choices[0].text == "before<|note|>after"


@pytest.mark.parametrize("spaces", [True, False])
def test_no_space_comes_between_special_tokens(llama, spaces):
    # As in vLLM with a tokenizer.json, where this field never adds one.
    fields = {"skip_special_tokens": False, "spaces_between_special_tokens": spaces}
    answer = complete(llama, "a", allowed_token_ids=[ID["<|note|>"]], max_tokens=2, **fields)
    assert answer.choices[0].text == "<|note|><|note|>"


@pytest.mark.parametrize(
    "prompts", [["<go:count>", "<go:crab>"], [[1, ID["<go:count>"]], [1, ID["<go:crab>"]]]]
)
def test_a_batch_of_prompts_gives_n_choices_each_in_order(llama, prompts):
    expected = [" one", " one", " crab", " crab"]
    answer = complete(llama, prompts, n=2, max_tokens=1)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4, 4)
    chunks = complete(llama, prompts, n=2, max_tokens=1, stream=True)
    assert sorted((c.choices[0].index, c.choices[0].text) for c in chunks) == list(
        enumerate(expected)
    )


def test_usage_can_come_with_every_chunk(llama):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = complete(llama, "<go:count>", stream=True, stream_options=options)
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 2, 3, 4, 5, 5]


def test_cached_tokens_are_reported_within_one_salt(llama, way):
    def cached(salt):
        answer = complete(llama, "x" * 40, max_tokens=1, cache_salt=way + salt)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


def test_the_model_is_served_under_its_given_name(llama):
    assert [model.id for model in llama.models.list()] == ["m"]
    with pytest.raises(openai.NotFoundError):
        complete(llama, "a", model="other")


def test_a_prompt_that_is_too_long_is_told_both_numbers(smol):
    error = refusal(complete, smol, [5] * 1030)
    assert error.code == "context_length_exceeded"
    assert "1024" in error.message and "1030" in error.message
    error = refusal(complete, smol, [5] * 1000, max_tokens=25)
    assert all(number in error.message for number in ["1024", "1000", "25"])
    error = refusal(chat, smol, messages=user("word " * 2_000_000))
    assert "1024" in error.message and "at least" in error.message


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_prompt_is_cut_to_the_tokens_that_all_of_it_would_give(smol, side):
    # The runs of spaces make the first excerpt too short.
    text = "".join(f"Café 日本 {n}{' ' * (n % 200)}🦀<|im_end|>" for n in range(9000))
    assert len(text.encode()) > 1 << 20
    tokens = post(smol, "/tokenize", prompt=text)["tokens"]
    fields = {"truncate_prompt_tokens": 100, "truncation_side": side, "return_token_ids": True}
    kept = complete(smol, text, max_tokens=1, **fields).choices[0].prompt_token_ids
    assert kept == (tokens[-100:] if side == "left" else tokens[:100])


def test_a_huge_text_with_few_tokens_is_taken_whole(embedder):
    answer = post(embedder, "/v1/embeddings", input="one" + " " * 3_000_000 + "two")
    assert answer["usage"]["prompt_tokens"] == 4


def test_a_long_prompt_can_be_truncated(llama):
    answer = complete_both_ways(llama, "x" * 3000 + "<go:count>", truncate_prompt_tokens=5)
    assert (answer.usage.prompt_tokens, answer.choices[0].text) == (5, " one two three four")


@pytest.mark.parametrize(
    "fields",
    [
        {"use_beam_search": True},
        {"bad_words": ["one"]},
        {"prompt_logprobs": 0},
        {"guided_json": {"type": "object"}},
        {"functions": [{"name": "f"}]},
        {"chat_template": "{{ 1 }}"},
        {"priority": "soon"},
        {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])},
        {"messages": []},
        {"messages": [{"content": "no role"}]},
        {"top_p": 0},
        {"truncate_prompt_tokens": 0},
        {"top_logprobs": 2},
        {"min_tokens": 5, "max_tokens": 4},
        {"stop": [""]},
        {"n": 10**9},
        {"continue_final_message": True, "add_generation_prompt": True},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_be_honoured_is_refused_by_name(llama, fields):
    assert refusal(chat, llama, **scripted("count") | fields).param == next(iter(fields))


def test_fields_that_ask_for_nothing_are_accepted(llama):
    fields = {"use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "best_of": 1}
    fields |= {"tools": [], "stop": None, "user": "u", "a_field_of_next_year": 1, "max_tokens": 9.0}
    assert chat(llama, **scripted("count"), **fields).choices[0].finish_reason == "stop"


def test_an_answer_too_large_to_hold_is_refused(llama):
    fields = {"prompt": [[5] * 490] * 8, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 1}
    assert "10000000" in refusal(complete, llama, **fields).message


def test_json_may_nest_up_to_the_depth_limit(fleet):
    client = fleet("direct", "llama")

    def nested(depth):
        return {"items": nested(depth - 1)} if depth > 1 else {"type": "null"}

    # The body is one level, and each field below adds some more before the nested part.
    def fields(depth):
        tool = {"name": "f", "parameters": nested(depth - 4)}
        shape = {"type": "json_object", "schema": nested(depth - 2)}
        return [{"tools": [{"type": "function", "function": tool}]}, {"response_format": shape}]

    deep_tools, deep_schema = fields(128)
    assert chat(client, **scripted("count"), **deep_tools).choices[0].finish_reason == "stop"
    assert chat(client, **scripted("count"), **deep_schema, max_tokens=1).choices
    for too_deep in fields(129):
        assert "128" in refusal(chat, client, **scripted("count"), **too_deep).message
