"""A limited key on a real replica, through OpenAI's and Anthropic's own clients."""

from datetime import UTC, datetime

import anthropic
import openai
import pytest
from calls import user
from conftest import serving
from messages_calls import claude

KEYS = {
    "openai": "tokens_per_minute = 6000",
    "anthropic": "tokens_per_minute = 6000",
    "counted": "tokens_per_minute = 600\nrequests_per_minute = 5",
    "serial": "max_in_flight = 1",
    "narrow": "models = 'other'",
}


@pytest.fixture(scope="module")
def proxy(fleet, tmp_path_factory):
    replica, folder = fleet("direct", "agent"), tmp_path_factory.mktemp("keys")
    keys = [f"[[key]]\nname = '{name}'\nsecret = 'sk-{name}'\n{KEYS[name]}\n" for name in KEYS]
    config = folder / "plimsoll.toml"
    config.write_text(f"{''.join(keys)}[[upstream]]\nurl = '{replica.root}'\n")
    with serving(folder, "proxy", "--config", config, "--admin", "0") as client:
        yield client


def chat(client, **fields):
    fields = {"model": "m", "messages": user("Hi"), "max_tokens": 20, **fields}
    return client.chat.completions.with_raw_response.create(**fields)


def message(client, **fields):
    fields = {"model": "m", "messages": user("Hi"), "max_tokens": 20, **fields}
    return client.messages.with_raw_response.create(**fields)


@pytest.mark.parametrize("sdk", [openai, anthropic])
def test_a_refused_request_succeeds_on_the_clients_own_retry(proxy, sdk):
    client, ask = (proxy, chat) if sdk is openai else (claude(proxy), message)
    client = client.with_options(api_key=f"sk-{sdk.__name__}")
    with pytest.raises(sdk.RateLimitError, match="tokens_per_minute of 6000") as refusal:
        for _ in range(500):
            ask(client, messages=user("one two " * 25))
    headers = refusal.value.response.headers
    assert headers["x-ratelimit-remaining-tokens"] == "0"
    if sdk is anthropic:
        reset = datetime.fromisoformat(headers["anthropic-ratelimit-tokens-reset"])
        assert 50 < (reset - datetime.now(UTC)).total_seconds() < 70
    retried = [ask(client.with_options(max_retries=1)).retries_taken for _ in range(2)]
    assert 1 in retried


def test_the_headers_give_what_the_real_usage_leaves(proxy):
    response = chat(proxy.with_options(api_key="sk-counted"), max_tokens=500)
    used = 600 - int(response.headers["x-ratelimit-remaining-tokens"])
    assert 0 < used <= response.parse().usage.total_tokens
    assert response.headers["x-ratelimit-remaining-requests"] == "4"


def test_a_request_that_can_never_fit_is_not_retried(proxy):
    options = {"api_key": "sk-counted", "max_retries": 2}
    with pytest.raises(openai.BadRequestError, match="Lower `max_tokens`") as refusal:
        chat(proxy.with_options(**options), max_tokens=601)
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"
    with pytest.raises(anthropic.BadRequestError, match=r"too long: \d+ tokens > 600 maximum"):
        message(claude(proxy).with_options(**options), messages=user("word " * 700))


def test_a_client_that_waits_for_each_answer_needs_one_place(proxy):
    client = proxy.with_options(api_key="sk-serial")
    for stream in [True, False] * 10:
        assert list(chat(client, stream=stream).parse())
        assert list(message(claude(proxy).with_options(api_key="sk-serial"), stream=stream).parse())


def test_a_key_sees_only_its_models(proxy):
    client = proxy.with_options(api_key="sk-narrow")
    assert list(client.models.list()) == []
    with pytest.raises(openai.PermissionDeniedError, match="may use: other"):
        chat(client)
