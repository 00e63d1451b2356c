#!/usr/bin/env python3
"""Measures what writing resume points costs a replica (Linux).

    benches/resume_points.py target/release/plimsoll

The model is so small that the stream is much of the work. Streams with and without points take
turns on one replica, so that drift in the machine cancels.
"""

import http.client
import json
from collections import defaultdict
from contextlib import ExitStack, closing
from statistics import median

from servers import TINY_MODEL, Server, command_line, replica

TOKENS = 128
STREAMS = 16
BODY = json.dumps({"prompt": [1], "max_tokens": TOKENS, "stream": True, "ignore_eos": True})
FLAGS = ["--random-weights", "--threads", 1]


def microseconds_per_token(server: Server, with_points: bool) -> float:
    headers = {"content-type": "application/json"}
    if with_points:
        headers["x-plimsoll-resumable"] = "1"
    before = server.cpu_seconds()
    with ExitStack() as stack:
        connections = [http.client.HTTPConnection(server.address) for _ in range(STREAMS)]
        for connection in connections:
            stack.enter_context(closing(connection))
            connection.request("POST", "/v1/completions", BODY, headers)
        for connection in connections:
            events = connection.getresponse().read()
            if b"[DONE]" not in events or (b"\n:r " in events) != with_points:
                raise SystemExit(f"an unexpected stream: {events[:200]!r}")
    return (server.cpu_seconds() - before) / (STREAMS * TOKENS) * 1e6


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--other", help="another build, to run beside it without points")
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    with ExitStack() as running:
        server = running.enter_context(replica(args.binary, TINY_MODEL, *FLAGS))
        cases = [("without points", server, False), ("with points", server, True)]
        if args.other:
            other = running.enter_context(replica(args.other, TINY_MODEL, *FLAGS))
            cases.append((args.other, other, False))
        costs = defaultdict(list)
        for _ in range(args.rounds):
            cases.append(cases.pop(0))
            for name, subject, with_points in cases:
                costs[name].append(microseconds_per_token(subject, with_points))
    for name, rounds in costs.items():
        ratio = median(a / b for a, b in zip(rounds, costs["without points"], strict=True))
        print(f"{median(rounds):7.2f} us of CPU a token, {ratio:.3f} times  {name}")


if __name__ == "__main__":
    main()
