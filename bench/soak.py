"""Soaks `finback serve` on loopback with overload, hang-ups, stalled readers and bad requests.

Fails if an accepted request is lost or gets another answer than it does alone, or if memory grows.
"""

import argparse
import copy
import json
import random
import socket
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "python"))

from serving import (  # noqa: E402
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    Server,
    ask,
    events_of,
    http_request,
    wait_until,
)

APIS = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
FLAGS = ["--device=cpu", "--threads=1", "--max-model-len=8192", "--kv-cache-memory-bytes=24MB"]
FLAGS += ["--max-num-seqs=8", "--max-waiting-requests=8", "--client-timeout=3", "--quiet"]
FLAGS += ["--heartbeat-interval=0.2"]
GROWTH_LIMIT = 0.05

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOL = {"name": "f", "description": "Does", "parameters": SCHEMA, "input_schema": SCHEMA}
CALL = {"id": "1", "call_id": "1", "name": "f", "arguments": "{}", "input": {}}
USER = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
RICH: dict[str, dict[str, Any]] = {
    CHAT: {
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "messages": [
            USER,
            {"role": "assistant", "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
        ],
    },
    COMPLETIONS: {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 2, "stop": ["a"], "n": 2},
    RESPONSES: {
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", **TOOL}]}],
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "input": [
            {"type": "tool_search_call", **CALL},
            {"type": "tool_search_output", "call_id": "1", "tools": [TOOL]},
        ],
    },
    MESSAGES: {
        "tools": [TOOL],
        "logit_bias": {"7": 1},
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", **CALL}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1"}]},
        ],
    },
}
WRONG: list[Any] = [None, True, -1, 0, 0.5, 10**30, "", "\0", "x" * 200, [], [[]], [None], {}]


def token_ids(value: Any) -> list[int]:
    """The generated ids in a reply or in a list of events, wherever the API puts them."""
    if isinstance(value, dict):
        return value.get("token_ids") or token_ids(list(value.values()))
    return [token for item in value for token in token_ids(item)] if isinstance(value, list) else []


def spoil(body: Any, draw: random.Random) -> Any:
    """Replaces one value, at any depth, with one that does not belong there."""
    if not isinstance(body, dict | list) or not body or draw.random() < 0.15:
        return draw.choice(WRONG)
    body = copy.copy(body)
    key = draw.choice(list(body) if isinstance(body, dict) else range(len(body)))
    body[key] = spoil(body[key], draw)
    return body


class Clients:
    """Each method is one visit, and returns what came of it."""

    def __init__(self, server: Server):
        self.server = server
        self.known = []
        for seed in range(32):
            path = APIS[seed % len(APIS)]
            text = f"Question {seed}. " * (1 + seed)
            body = ask(path, text, 2 + seed % 13, seed=seed, return_token_ids=True)
            self.known.append((path, body, token_ids(server.answer(path, body))))

    def honest(self, draw: random.Random) -> str:
        path, body, expected = draw.choice(self.known)
        stream = draw.random() < 0.5
        body = body | {"stream": stream, "cache_salt": str(draw.randrange(20))}
        with self.server.open("POST", path, body) as reply:
            if reply.status == 429:
                return "refused"
            got = token_ids(list(events_of(reply)) if stream else json.load(reply))
            return "answered" if reply.status == 200 and got == expected else "WRONG"

    def hasty(self, draw: random.Random) -> str:
        path = draw.choice(APIS)
        body = ask(
            path, f"{draw.random()} " * 20, 4000, ignore_eos=True, stream=draw.random() < 0.5
        )
        sent = http_request(path, body)
        with self.server.connect() as connection:
            connection.sendall(sent[: draw.choice([len(sent), draw.randrange(len(sent))])])
            time.sleep(draw.choice([0, 0.002, 0.3]))
        return "left"

    def stalled(self, draw: random.Random) -> str:
        """A response repeats its metadata, which makes it too long for the sockets' buffers."""
        body = ask(RESPONSES, "Hi", 2, metadata={"a": "x" * (5 << 20)}, stream=draw.random() < 0.5)
        with self.server.connect() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.sendall(http_request(RESPONSES, body))
            time.sleep(6)
        return "stalled"

    def malformed(self, draw: random.Random) -> str:
        path = draw.choice(APIS)
        body = json.dumps(spoil(RICH[path], draw)).encode()
        body = body.replace(b"{", b'{"max_tokens": 1, "max_output_tokens": 1, ', 1)
        if draw.random() < 0.2:
            body = body[: draw.randrange(len(body))] + draw.randbytes(3)
        status, _ = self.server.call(path, body)
        return "WRONG" if status >= 500 else "refused" if status == 429 else f"got {status}"

    def garbled(self, draw: random.Random) -> str:
        with self.server.connect() as connection:
            connection.sendall(draw.randbytes(100) + b"\r\n\r\n")
            connection.recv(4096)
        return "got an answer"


def soak(server: Server, seconds: float) -> tuple[Counter[str], list[float]]:
    clients = Clients(server)
    crowd = [clients.honest] * 14 + [clients.hasty, clients.stalled, clients.malformed] * 2
    deadline = time.monotonic() + seconds

    def visit(seed: int, behave: Callable[[random.Random], str]) -> Counter[str]:
        draw, outcomes = random.Random(seed), Counter[str]()
        while time.monotonic() < deadline:
            outcomes[f"{behave.__name__}: {behave(draw)}"] += 1
            time.sleep(draw.random() * 0.2)
        return outcomes

    memory = []
    with ThreadPoolExecutor(len(crowd) + 1) as pool:
        visits = [pool.submit(visit, *each) for each in enumerate([*crowd, clients.garbled])]
        while time.monotonic() < deadline:
            memory.append(server.resident_megabytes())
            time.sleep(0.25)
    return sum((each.result() for each in visits), Counter()), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--finback", type=Path, default=ROOT / "build" / "finback")
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()

    with Server(args.finback, ROOT / "tests" / "data" / "tiny", *FLAGS) as server:
        outcomes, memory = soak(server, args.seconds)
        wait_until(lambda: server.metric("finback:requests_open") == 0)
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
        dropped = server.metric("finback:requests_abandoned_total")

    for outcome, count in sorted(outcomes.items()):
        print(f"{count:8} {outcome}")
    print(f"{dropped:8.0f} accepted requests whose client left or stalled")
    fifth = len(memory) // 5
    medians = [statistics.median(memory[i * fifth : (i + 1) * fifth]) for i in range(5)]
    print("Median resident MB in each fifth:", *(f"{median:.1f}" for median in medians))
    if any("WRONG" in outcome for outcome in outcomes):
        sys.exit("Some answers were wrong.")
    if medians[-1] > medians[1] * (1 + GROWTH_LIMIT):  # The first fills caches and arenas.
        sys.exit("Memory grew.")


if __name__ == "__main__":
    main()
