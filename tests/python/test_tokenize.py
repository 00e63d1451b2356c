"""Tokenizers as checkpoints store them, and /tokenize."""

import json

import pytest
from calls import chat, complete, post, refusal, user
from scripted_model import ID, TOKENS

TOOLS = [{"type": "function", "function": {"name": "time"}}]
STARTED = [*user("Count"), {"role": "assistant", "content": "One, "}]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "none"},
        {"tools": TOOLS, "tool_choice": "required", "temperature": 1, "stream": False},
        {"reasoning_effort": "none", "chat_template_kwargs": {"go": "<go:count>"}},
        {"add_generation_prompt": False, "add_special_tokens": True},
        {"messages": STARTED, "continue_final_message": True},
        {"truncate_prompt_tokens": 5},
        {"truncate_prompt_tokens": 5, "truncation_side": "right"},
        {"truncate_prompt_tokens": -1, "messages": user("a " * 3000), "max_completion_tokens": 3},
    ],
    ids=range(9),
)
def test_tokenize_gives_the_prompt_that_chat_uses(fleet, fields):
    fields = {"messages": user("Hi é"), "max_tokens": 1} | fields
    smol = fleet("direct", "HuggingFaceTB/SmolLM2-135M-Instruct", "--max-model-len", "1024")
    for client in [fleet("direct", "hermes"), smol][
        : 1 if "max_completion_tokens" in fields else 2
    ]:
        used = chat(client, return_token_ids=True, **fields).prompt_token_ids
        assert post(client, "/tokenize", **fields)["tokens"] == used


@pytest.mark.parametrize("prompt", ["a b", ["a b"], [9, 8, 7]], ids=str)
@pytest.mark.parametrize(
    "fields", [{}, {"add_special_tokens": False}, {"truncate_prompt_tokens": 2}]
)
def test_tokenize_gives_the_prompt_that_completions_use(fleet, prompt, fields):
    client = fleet("direct", "llama")
    used = complete(client, prompt, return_token_ids=True, **fields).choices[0].prompt_token_ids
    assert post(client, "/tokenize", prompt=prompt, **fields)["tokens"] == used


def test_a_text_may_be_longer_than_the_context_but_not_without_limit(fleet):
    client = fleet("direct", "llama")
    assert post(client, "/tokenize", prompt="ab " * 400_000)["count"] == 1_200_001
    for text, reason in [
        ("a" * 31_000_000, "over 4MiB"),
        (("-" * 900_000 + "\u093e") * 34, "over 4MiB"),
        ("a " * 1_500_000, "2000000 tokens"),
    ]:
        assert reason in refusal(post, client, "/tokenize", prompt=text).message


def test_a_token_that_only_the_config_lists_is_one_token(llama):
    tokens = post(llama, "/tokenize", prompt="<|late|>")["tokens"]
    assert tokens == [ID["<s>"], len(TOKENS)]
    assert post(llama, "/detokenize", tokens=tokens)["prompt"] == "<s><|late|>"


# The ids are those that transformers 5.19 gave.
@pytest.mark.parametrize(
    ("config", "expected"),
    [({}, [2, 5, 7, 8, 4, 9, 1, 3]), ({"do_lower_case": False}, [2, 6, 7, 8, 4, 9, 1, 3])],
)
def test_a_bert_needs_only_its_vocab_txt(fleet, tmp_path, config, expected):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cafe", "Café", "##s", "!", "日"]
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 64)
    shape = {"model_type": "bert", "num_hidden_layers": 1, "num_attention_heads": 1, **sizes}
    (tmp_path / "vocab.txt").write_text("\n".join(words) + "\n", encoding="utf-8")
    (tmp_path / "config.json").write_text(json.dumps(shape))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    client = fleet("direct", str(tmp_path), "--random-weights")
    text = "Cafés! [MASK] 日本"
    assert post(client, "/tokenize", prompt=text)["tokens"] == expected
    assert client.embeddings.create(model="m", input=text).usage.prompt_tokens == len(expected)
