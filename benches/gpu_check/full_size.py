"""The 8B shape against itself. Small models reach neither the matrix kernels that cuBLASLt picks
for it, nor the timing under which overlapped kernels could race."""

import statistics

from .harness import Json, Run, Server, require
from .timed import replica, scaled

PROMPT = [5, 6, 7]
# Logits spread by about 1, so a wrong result is off by about that, and rounding by far less.
ALLOWED_ERROR = 0.15


def generate(run: Run, server: Server, streams: int) -> list[Json]:
    """A request's choices start in one step, so every run has the same batches."""
    body = {"prompt": PROMPT, "n": streams, "max_tokens": scaled(run, 300), "seed": 1}
    choices: list[Json] = server.complete([body | {"logprobs": 0}])[0]["choices"]
    return choices


def error_against_prefill(server: Server, choice: Json) -> float:
    body = {"prompt": PROMPT + choice["token_ids"], "max_tokens": 1, "logprobs": 0, "echo": True}
    scored = server.complete([body])[0]["choices"][0]["logprobs"]["token_logprobs"]
    pairs = zip(choice["logprobs"]["token_logprobs"], scored[len(PROMPT) : -1], strict=True)
    return statistics.fmean(abs(decoded - prefilled) for decoded, prefilled in pairs)


def decoding(run: Run) -> None:
    # One for each way to do a projection.
    sizes = (1, 12, 20 if run.small else 64)
    with replica(run) as server:
        answers = {streams: generate(run, server, streams) for streams in sizes}
        errors = {n: round(error_against_prefill(server, answers[n][-1]), 4) for n in sizes}
    run.emit(f"  mean error of decoding against prefill, by batch: {errors}")
    require(all(e <= ALLOWED_ERROR for e in errors.values()), "decoding and prefill disagree")
    if overlap_off := run.switches & {"no-overlap", "sync"}:
        run.emit(f"  not compared without overlap, since {min(overlap_off)} is on already")
        return
    # Under this switch a start times no projection, and takes the methods of the start above.
    with replica(run, "no-overlap") as server:
        differing = [n for n in sizes if generate(run, server, n) != answers[n]]
    require(not differing, f"batches of {differing} differ without overlap, so kernels race")
    run.emit("  every batch has the same bits without overlap")


def follow_up(run: Run) -> None:
    """The second time, the prompt's last tokens are a tile of their own, split between blocks."""
    prompt = [5 + n // 100 for n in range(scaled(run, 12_800) + 12)]
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    with replica(run) as server:
        answers = [server.complete([body])[0] for _ in range(2)]
    cached = answers[1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    whole, split = (answer["choices"][0]["logprobs"]["token_logprobs"][0] for answer in answers)
    run.emit(f"  the likeliest token scores {whole:.4f}, and {split:.4f} after {cached} cached")
    require(cached > len(prompt) // 2, "the prompt did not come from the cache")
    require(abs(whole - split) <= ALLOWED_ERROR, "a cached prefix changes the answer")


def full_size(run: Run) -> None:
    run.each({"decoding": decoding, "follow-up": follow_up})
