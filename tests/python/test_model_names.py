"""Public names, splits and fallbacks, with real replicas and the real clients."""

import signal
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from calls import user
from conftest import serving, wait_until
from killed_fleet import KilledFleet, comparable
from messages_calls import claude
from scripted_model import write_checkpoint

MODELS = """
[[model]]
name = "chat"
to = "stable"
fallback = ["canary"]

[[model]]
name = "split"
to = { stable = 1, canary = 1 }

[[model]]
name = "embed"
to = "m"
"""


@pytest.fixture(scope="module")
def named(fleet, tmp_path_factory):
    folder = tmp_path_factory.mktemp
    checkpoint = write_checkpoint(folder("model"), "agent")
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(
                serving(folder(name), "replica", "--model", checkpoint, "--served-model-name", name)
            )
            for name in ["stable", "canary"]
        ]
        replicas.append(fleet("direct", "sentence-transformers/all-MiniLM-L6-v2"))
        config = folder("proxy") / "plimsoll.toml"
        config.write_text(MODELS + "".join(f"[[upstream]]\nurl = '{r.root}'\n" for r in replicas))
        with serving(config.parent, "proxy", "--admin", "0", "--config", config) as client:
            yield SimpleNamespace(client=client, stable=replicas[0].process)


def names_in(value):
    value = comparable(value)
    if isinstance(value, dict):
        own = {value["model"]} if "model" in value else set()
        return own | names_in(list(value.values()))
    return set().union(*map(names_in, value)) if isinstance(value, list) else set()


def assert_every_api_answers(client, name, served):
    for api, fields in [
        (client.chat.completions, {"messages": user("Hi")}),
        (client.completions, {"prompt": "Hi"}),
        (client.responses, {"input": "Hi"}),
        (claude(client).messages, {"messages": user("Hi"), "max_tokens": 16}),
    ]:
        for stream in [False, True]:
            raw = api.with_raw_response.create(model=name, stream=stream, **fields)
            assert raw.headers["x-plimsoll-model"] == served
            assert names_in(list(raw.parse()) if stream else raw.parse()) == {name}


def test_clients_see_the_name_that_they_asked_for(named):
    client = named.client
    assert_every_api_answers(client, "chat", "stable")
    assert client.embeddings.create(model="embed", input="Hi").model == "embed"
    cards = {card.id: card for card in client.models.list()}
    assert cards["chat"].max_model_len == cards["stable"].max_model_len


def test_a_stored_conversation_stays_on_its_side(named):
    responses, sides = named.client.responses, set()
    for number in range(8):
        first = responses.with_raw_response.create(model="split", input=f"Hi {number}")
        side, made = first.headers["x-plimsoll-model"], first.parse()
        second = responses.with_raw_response.create(
            model="split", input="Again", previous_response_id=made.id
        )
        assert second.headers["x-plimsoll-model"] == side
        assert responses.retrieve(made.id).to_dict() == made.to_dict()
        sides.add(side)
    assert sides == {"stable", "canary"}


def test_the_fallback_answers_once_the_model_is_killed(named):
    named.stable.kill()
    assert_every_api_answers(named.client, "chat", "canary")


def test_a_stream_is_resumed_on_the_model_that_began_it_after_a_reload(tmp_path_factory):
    with ExitStack() as stack:
        fleet = KilledFleet(stack, tmp_path_factory, "[[model]]\nname = 'chat'\nto = 'm'\n")
        proxy, log = fleet.client.process, fleet.config.with_name("proxy.log")

        def start():
            return fleet.client.chat.completions.create(
                model="chat", messages=user("Hi"), stream=True
            )

        def start_and_reload():
            stream = start()
            fleet.config.write_text(fleet.config.read_text().replace("'m'", "'other'"))
            proxy.send_signal(signal.SIGHUP)
            wait_until(lambda: "configuration reloaded" in log.read_text(), proxy, log)
            return stream

        undisturbed = comparable(list(start()))
        assert comparable(fleet.read_through_kill(start_and_reload, 2)) == undisturbed
        assert names_in(undisturbed) == {"chat"}
