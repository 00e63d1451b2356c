#!/usr/bin/env python3
"""Times how streams leave a CPU replica for another: by `drain --move`, SIGTERM and kill -9 (Linux).

    benches/moving.py target/release/plimsoll --streams 1 8

A client's pause cannot be shorter than the new replica's prefill. So beside the longest pause is the
time that this replica takes, asked directly, to prefill as many tokens for as many streams at once.
"""

import http.client
import itertools
import json
import random
import subprocess
import threading
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from statistics import median

from servers import Server, command_line, fetch, free_address, proxy, replica

WAYS = ["--move", "SIGTERM", "kill -9"]
COLUMNS = ["empty, ms", "longest pause, ms", "prefill, ms", "pause - prefill"]
# Events that each stream must have after its old replica is empty.
EVENTS_AFTER = 8
CONTEXT_TOKENS = 4096
TIMEOUT_SECONDS = 300


def completion(prompt_tokens: int, max_tokens: int, stream: bool) -> bytes:
    """The prompt is random, so that no cache has it."""
    prompt = random.choices(range(100, 256), k=prompt_tokens)
    body = {"prompt": prompt, "max_tokens": max_tokens, "stream": stream, "ignore_eos": True}
    return json.dumps(body).encode()


def read_stream(address: str, body: bytes, arrivals: list[float], stop: threading.Event) -> None:
    with closing(http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)) as connection:
        connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
        for line in connection.getresponse():
            if stop.is_set():
                return
            if line.startswith(b'data: {"error"'):
                raise SystemExit(line.decode())
            if line.startswith(b"data:"):
                arrivals.append(time.monotonic())
    raise SystemExit("a stream ended before it was moved")


def wait_until(condition: Callable[[], bool]) -> float:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("gave up waiting for the streams")
        time.sleep(0.005)
    return time.monotonic()


def prefill_seconds(server: Server, lengths: list[int]) -> float:
    bodies = [completion(length, 1, stream=False) for length in lengths]
    with ThreadPoolExecutor(len(bodies)) as pool:
        began = time.monotonic()
        list(pool.map(lambda body: fetch(server.address, "/v1/completions", body), bodies))
        return time.monotonic() - began


def measure(args: Namespace, way: str, count: int) -> list[float]:
    with ExitStack() as running:
        flags = ["--threads", args.threads, "--max-model-len", CONTEXT_TOKENS]
        old, new = (running.enter_context(replica(args.binary, args.model, *flags)) for _ in "ab")
        admin = free_address()
        upstreams = [f"--upstream=http://{server.address}" for server in (old, new)]
        front = running.enter_context(proxy(args.binary, *upstreams, admin=admin))

        def command(*words: str) -> None:
            subprocess.check_output([args.binary, *words, f"--admin={admin}"])

        def is_empty() -> bool:
            if way == "SIGTERM":
                return old.process.poll() is not None
            return bool(json.loads(fetch(admin, "/status"))["upstreams"][0]["in_flight"] == 0)

        def have_events(counts: list[int]) -> bool:
            for reader in readers:
                if reader.done():
                    reader.result()
            return all(len(stream) >= least for stream, least in zip(streams, counts, strict=True))

        old.settle()
        new.settle()
        prefill_seconds(new, [args.input_tokens])
        command("resume", old.address, "--wait")
        command("drain", new.address)
        streams: list[list[float]] = [[] for _ in range(count)]
        pool, stop = running.enter_context(ThreadPoolExecutor(count)), threading.Event()
        running.callback(stop.set)
        bodies = [completion(args.input_tokens, CONTEXT_TOKENS // 2, stream=True) for _ in streams]
        readers = [
            pool.submit(read_stream, front.address, body, stream, stop)
            for body, stream in zip(bodies, streams, strict=True)
        ]
        wait_until(lambda: have_events([args.output_tokens] * count))
        command("resume", new.address, "--wait")

        before, began = [len(stream) for stream in streams], time.monotonic()
        if way == "--move":
            fetch(admin, "/drain", json.dumps({"upstream": old.address, "move": True}).encode())
        elif way == "SIGTERM":
            old.process.terminate()
        else:
            old.process.kill()
        emptied = wait_until(is_empty) - began
        moved = [len(stream) for stream in streams]
        wait_until(lambda: have_events([events + EVENTS_AFTER for events in moved]))
        stop.set()

        since = [stream[events - 1 :] for stream, events in zip(streams, before, strict=True)]
        pause = max(b - a for stream in since for a, b in itertools.pairwise(stream))
        new.settle()
        prefill = prefill_seconds(new, [args.input_tokens + events for events in moved])
        return [seconds * 1e3 for seconds in (emptied, pause, prefill, pause - prefill)]


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--input-tokens", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=32, help="before the streams move")
    parser.add_argument("--threads", type=int, default=1, help="for each replica")
    parser.add_argument("--rounds", type=int, default=3, help="to take the median of")
    args = parser.parse_args()
    print(f"{'':10}{'streams':>8}" + "".join(f"{name:>19}" for name in COLUMNS))
    for count, way in itertools.product(args.streams, WAYS):
        rounds = [measure(args, way, count) for _ in range(args.rounds)]
        figures = "".join(f"{median(column):19.0f}" for column in zip(*rounds, strict=True))
        print(f"{way:10}{count:8}{figures}", flush=True)


if __name__ == "__main__":
    main()
