"""The targets for an 8B Llama, measured through HTTP beside the card's own limits."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .harness import Json, Run, Server, require
from .timed import card_limits, record, record_against_card, replica, scaled, shape


def ask_peer(run: Run, measurement: str, *arguments: object) -> Json:
    """Whatever figures peer.py gives in the time that is left."""
    command = [sys.executable, str(Path(__file__).with_name("peer.py")), measurement]
    output = run.scratch / f"{measurement}.log"
    with output.open("w") as sink, suppress(subprocess.TimeoutExpired):
        command.append(json.dumps(arguments))
        subprocess.run(command, stdout=sink, stderr=sink, check=False, timeout=run.seconds_left())
    run.log(" ".join(command), output.read_text())
    lines = re.findall(r'\{"[\w ,]+": [^{}]+\}$', output.read_text(), re.MULTILINE)
    return {name: value for line in lines for name, value in json.loads(line).items()}


def card(run: Run) -> None:
    figures = ask_peer(run, "card", *((1 << 24, 256) if run.small else (1 << 32, 8192)))
    require("operations_per_s" in figures, "torch could not measure the card: see log.txt")
    run.figures |= figures
    copy, multiply = figures["bytes_per_s"] / 1e9, figures["operations_per_s"] / 1e12
    run.emit(
        f"  {figures['card']}: copies {copy:.0f} GB/s, multiplies bf16 at {multiply:.1f} TFLOP/s"
    )


def time_start(run: Run) -> None:
    """From an empty cache, and again until tuning has left nothing for the next start."""
    run.environment["XDG_CACHE_HOME"] = str(run.scratch / "cold-cache")
    for number in range(1, 6):
        with replica(run) as server:
            taken, output = server.seconds_to_ready, server.output.read_text()
        record(run, f"start {number}, made-up weights", taken, "s", "for 5 s", taken <= 5)
        for line in re.findall(r'(?:the driver took|timed \d+ shapes) [^"\n]*', output):
            run.emit(f"    {line}")
        if not re.search(r"timed \d+ shapes", output):
            return


def step_alone(
    run: Run, server: Server, requests: int, prefix: int = 0, **sampling: float
) -> float:
    """The seconds of one stream's decode step."""
    report = server.bench(1, requests, scaled(run, 128), scaled(run, 256), prefix, sampling)
    # A tiny model's tokens can all arrive at once.
    return max(float(report["tpot_ms"]["median"]), 1e-3) / 1e3


def time_one_stream(run: Run) -> None:
    with replica(run) as server:
        step = step_alone(run, server, 3)
        share = shape(run).decode_bytes(1, scaled(run, 256)) / step / card_limits(run)[0]
        target = f"{share:.0%} of bandwidth, for 80%"
        record_against_card(run, "decode, 1 stream", 1 / step, "tokens/s", target, share >= 0.8)
        step = step_alone(run, server, 2, temperature=1, top_p=0.9)
        record(run, "decode, 1 stream, top_p", 1 / step, "tokens/s")
        step = step_alone(
            run, server, 2, temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.05
        )
        record(run, "decode, 1 stream, with a penalty", 1 / step, "tokens/s")


def time_batches(run: Run) -> None:
    # The median gap between tokens falls after the last prompt is in, near 1,000 tokens.
    sent, received = scaled(run, 900), scaled(run, 200)
    context, (bandwidth, rate) = sent + received // 2, card_limits(run)
    with replica(run) as server:
        for streams in (scaled(run, count) for count in (16, 64, 256)):
            step_ms = server.bench(streams, streams, sent, received)["itl_ms"]["median"]
            reading = shape(run).decode_bytes(streams, context) / bandwidth
            floor = max(reading, shape(run).operations(streams, context, streams) / rate)
            ratio = step_ms / 1e3 / floor
            # Far under the floor, the gaps are those of events that arrived together, not of steps.
            met, target = 0.8 < ratio <= 1.3, f"{ratio:.2f} times the floor, for 1.3"
            record_against_card(
                run, f"decode, {streams} streams", step_ms, "ms a step", target, met
            )


def time_prefill(run: Run) -> None:
    with replica(run) as server:
        for tokens, wanted in ((scaled(run, 2048), 0.7), (scaled(run, 16384), 0.55)):
            ms = server.bench(1, 5, tokens, 1)["end_to_end_ms"]["median"]
            share = shape(run).operations(tokens, tokens / 2, 1) / (ms / 1e3) / card_limits(run)[1]
            target = f"{share:.0%} of the matrix rate, for {wanted:.0%}"
            record_against_card(run, f"prefill, {tokens} tokens", ms, "ms", target, share >= wanted)


def follow_up_ms(run: Run, server: Server) -> float:
    """A whole request for one token. Only the first of them computes the prefix."""
    requests, prefix = 9, scaled(run, 16_000)
    report = server.bench(1, requests, 20, 1, prefix)
    cached = (report["cached_tokens"] or 0) // (requests - 1)
    require(cached >= prefix // 16 * 16, f"only {cached} of {prefix} tokens came from the cache")
    return float(report["end_to_end_ms"]["median"])


def time_long_context(run: Run) -> None:
    prefix = scaled(run, 16_000)
    with replica(run) as server:
        ms = follow_up_ms(run, server)
        # Against a step at a short context, which is the stricter reading of the target.
        ratio = ms / 1e3 / step_alone(run, server, 1)
        target = f"{ratio:.2f} decode steps, for 2"
        record(run, f"20 tokens after {prefix} cached", ms, "ms", target, ratio <= 2)
        step = step_alone(run, server, 1, prefix)
        record(run, f"decode, 1 stream, after {prefix}", 1 / step, "tokens/s")


def time_serving(run: Run) -> None:
    clients, sent, received = (scaled(run, count) for count in (256, 1000, 200))
    with replica(run) as server:
        served = server.bench(clients, 2 * clients, sent, received)["output_tokens_per_s"]
    record(run, "serving", served, f"tokens/s to {clients} clients")


# Each starts its own replica, so that a fault loses only its own figures. The plain model's come
# first, and so have the most time.
MEASUREMENTS: dict[str, Callable[[Run], None]] = {
    "start": time_start,
    "one stream": time_one_stream,
    "batches": time_batches,
    "prefill": time_prefill,
    "serving": time_serving,
    "long context": time_long_context,
}


def speed(run: Run) -> None:
    measured = "card" in run.figures["passed"]
    run.each(MEASUREMENTS if measured else {"card": card} | MEASUREMENTS)
