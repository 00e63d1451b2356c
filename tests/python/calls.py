"""Short ways to call the API with the official client."""

import inspect

import openai
import pytest


def send(method, **fields):
    """Passes vLLM's own fields in `extra_body`, as its users do."""
    known = inspect.signature(method).parameters
    extra = {name: fields.pop(name) for name in list(fields) if name not in known}
    return method(**{"model": "m", **fields}, extra_body=extra)


def user(content):
    return [{"role": "user", "content": content}]


def scripted(name):
    """The fields that make a scripted model answer a chat with the named script."""
    return {"messages": user("Hi"), "chat_template_kwargs": {"go": f"<go:{name}>"}}


def chat(client, **fields):
    return send(client.chat.completions.create, **{"temperature": 0, **fields})


def complete(client, prompt, **fields):
    return send(client.completions.create, **{"prompt": prompt, "temperature": 0, **fields})


def chat_both_ways(client, **fields):
    """The first choice, after checking that the client puts the same together from a stream."""
    whole = chat(client, **fields).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in chat(client, stream=True, **fields):
        state.handle_chunk(chunk)

    def summary(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
        reasoning = getattr(choice.message, "reasoning", None)
        return choice.message.content or "", reasoning, calls, choice.finish_reason

    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
    return whole


def complete_both_ways(client, prompt, **fields):
    whole = complete(client, prompt, **fields)
    pieces = [chunk.choices[0] for chunk in complete(client, prompt, stream=True, **fields)]
    assert "".join(piece.text for piece in pieces) == whole.choices[0].text
    assert pieces[-1].finish_reason == whole.choices[0].finish_reason
    return whole


def post(client, path, **body):
    return client.post(client.root + path, body={"model": "m", **body}, cast_to=object)


def rendered(client, **fields):
    """The prompt that a chat request becomes."""
    return post(client, "/detokenize", tokens=post(client, "/tokenize", **fields)["tokens"])[
        "prompt"
    ]


def refusal(call, *arguments, **fields):
    with pytest.raises(openai.BadRequestError) as caught:
        call(*arguments, **fields)
    return caught.value
