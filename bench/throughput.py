"""What the layers above the engine cost. Needs only the standard library.

batch    `finback batch` on requests of mixed lengths, beside what `finback bench` predicts.
stream   Streaming clients of `finback serve`, beside `finback batch` on the same requests.
features Single requests to `finback serve`, with and without each of the dearer features.

Flags that are not listed here go to finback. Speculation is off, and start-up is not timed.
"""

import argparse
import json
import random
import re
import selectors
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "python"))

from serving import CHAT, COMPLETIONS, Server, ask, http_request  # noqa: E402

Json = dict[str, Any]
WORDS = re.findall(r"\b[a-z]+\b", (ROOT / "LICENSE").read_text())
STEP_ROWS = 8192


@dataclass
class Setup:
    program: Path
    model: Path
    flags: list[str]
    folder: Path
    seats: int

    def run(self, command: str, *words: object) -> subprocess.CompletedProcess[str]:
        line = [self.program, command, "-m", self.model, *self.flags, *words]
        done = subprocess.run([str(word) for word in line], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return done


def request(seed: int, words: int, max_tokens: int) -> Json:
    text = " ".join(random.Random(seed).choices(WORDS, k=words))
    sampling = {"seed": seed, "top_p": 0.95, "ignore_eos": True}  # As `bench` samples.
    body: Json = ask(CHAT, text, max_tokens, reasoning_effort="none", **sampling)
    return body


def run_batch(setup: Setup, bodies: list[Json]) -> tuple[float, list[Json]]:
    """Returns the seconds, and the replies in the order of the requests."""
    rows = [{"custom_id": str(i), "url": CHAT, "body": body} for i, body in enumerate(bodies)]
    source, target = setup.folder / "in.jsonl", setup.folder / "out.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    target.unlink(missing_ok=True)  # Or `batch` would resume.
    log = setup.run("batch", "-i", source, "-o", target).stderr
    summary = re.search(r" 0 failed.* generated in ([\d.]+) s", log)
    if not summary:
        sys.exit(log + target.read_text()[:1000])
    results = sorted(map(json.loads, target.open()), key=lambda result: int(result["custom_id"]))
    return float(summary[1]), [result["response"]["body"] for result in results]


def ideal_steps(usages: list[Json], seats: int) -> Iterator[int]:
    """The rows of each step, if a request takes a seat the moment that one is free."""
    waiting = deque([usage["prompt_tokens"], usage["completion_tokens"]] for usage in usages)
    seated: list[list[int]] = []
    while waiting or seated:
        while waiting and len(seated) < seats:
            seated.append(waiting.popleft())
        rows = sum(prompt == 0 for prompt, _ in seated)
        for left in seated:
            chunk = min(left[0], STEP_ROWS - rows)
            rows += chunk
            left[0] -= chunk
            left[1] -= left[0] == 0
        seated = [left for left in seated if left[1]]
        yield rows


def time_steps(setup: Setup, prompt: int, context: int, arrivals: int) -> list[tuple[int, float]]:
    """A step's milliseconds by its rows: decoding, decoding while prompts arrive, and prefill."""
    seats = setup.seats
    cases = f"--json decode --steps 8 --context {context} --batch 1,{seats // 16 + 1},"
    cases += f"{seats // 4},{seats} decode --steps 8 --context {context} --batch {seats - 1} "
    cases += f"--prompt {arrivals // 2},{arrivals},{arrivals * 2} prefill --steps 1 "
    cases += f"--context {prompt} --batch {min(STEP_ROWS // prompt, seats)}"
    *decodes, prefill = map(json.loads, setup.run("bench", *cases.split()).stdout.splitlines())
    points = {each["batch"] + each.get("prompt", 0): each["step_ms"] for each in decodes}
    return sorted((points | {prefill["batch"] * prompt: prefill["ms"]}).items())


def interpolate(points: list[tuple[int, float]], rows: int) -> float:
    above = min(max(bisect_left(points, (rows, 0.0)), 1), len(points) - 1)
    (low, low_ms), (high, high_ms) = points[above - 1 : above + 1]
    return low_ms + (high_ms - low_ms) * (rows - low) / (high - low)


def compare_batch(setup: Setup, requests: int, scale: float) -> None:
    draw = random.Random(1)

    def length(median: int, most: int) -> int:
        return max(1, round(scale * min(draw.lognormvariate(0, 0.7) * median, most)))

    bodies = [request(i, length(64, 640), length(24, 96)) for i in range(requests)]
    seconds, replies = run_batch(setup, bodies)
    usages = [reply["usage"] for reply in replies]
    prompts = [usage["prompt_tokens"] for usage in usages]
    answers = [usage["completion_tokens"] for usage in usages]
    print(f"{requests} requests: prompts of {min(prompts)} to {max(prompts)} tokens, ", end="")
    print(f"{sum(prompts)} in all; answers of {min(answers)} to {max(answers)}, {sum(answers)}")
    print(f"batch      {seconds:.3f} s", flush=True)

    prompt, answer = round(statistics.mean(prompts)), round(statistics.mean(answers))
    points = time_steps(setup, prompt, prompt + answer // 2, setup.seats * prompt // answer)
    steps = list(ideal_steps(usages, setup.seats))
    predicted = sum(interpolate(points, rows) for rows in steps) / 1000
    print(f"predicted  {predicted:.3f} s in {len(steps)} steps, from rows:ms", end=" ")
    print(*(f"{rows}:{ms:.2f}" for rows, ms in points))
    print(f"batch takes {100 * (seconds / predicted - 1):+.1f}% of the predicted time")


def run_clients(server: Server, bodies: list[Json], clients: int) -> tuple[float, list[bytes]]:
    """Each client sends a request when its last has ended. Replies are parsed after the clock."""
    streamed = [http_request(CHAT, body | {"stream": True}) for body in bodies]
    received = [bytearray() for _ in bodies]
    waiting = deque(range(len(bodies)))
    selector = selectors.DefaultSelector()

    def send_next(connection: socket.socket) -> None:
        if waiting:
            selector.register(connection, selectors.EVENT_READ, (connection, waiting[0]))
            connection.sendall(streamed[waiting.popleft()])
        else:
            connection.close()

    started = time.monotonic()
    for _ in range(clients):
        send_next(server.connect())
    while selector.get_map():
        for key, _ in selector.select():
            connection, index = key.data
            received[index] += (more := connection.recv(1 << 16))
            if not more or not b"HTTP/1.1 200".startswith(received[index][:12]):
                sys.exit(f"request {index} failed: {bytes(received[index][:1000])!r}")
            if received[index].endswith(b"\r\n0\r\n\r\n"):
                selector.unregister(connection)
                send_next(connection)
    return time.monotonic() - started, [bytes(reply) for reply in received]


def streamed_text(reply: bytes) -> str:
    chunks = map(json.loads, re.findall(rb"^data: (\{.*)$", reply, re.MULTILINE))
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


def compare_streams(setup: Setup, scale: float) -> None:
    answer = round(160 * scale)
    bodies = [request(i, round(32 * scale), answer) for i in range(2 * setup.seats)]
    tokens = len(bodies) * answer
    print(f"{setup.seats} clients, {len(bodies)} requests, answers of {answer} tokens")
    batch_seconds, replies = run_batch(setup, bodies)
    print(f"batch   {batch_seconds:.3f} s, {tokens / batch_seconds:.0f} tokens/s", flush=True)
    started = time.monotonic()
    with Server(setup.program, setup.model, *setup.flags) as server:
        print(f"the server started in {time.monotonic() - started:.1f} s", flush=True)
        seconds, streams = run_clients(server, bodies, setup.seats)
        print(f"stream  {seconds:.3f} s, {tokens / seconds:.0f} tokens/s", flush=True)

    texts = [reply["choices"][0]["message"]["content"] for reply in replies]
    same = sum(streamed_text(stream) == text for stream, text in zip(streams, texts, strict=True))
    print(f"streams get {100 * (batch_seconds / seconds - 1):+.1f}% of batch's throughput")
    print(f"{same} of {len(bodies)} answers are the same")


def time_features(setup: Setup) -> None:
    draw = random.Random(0)

    def tokens(count: int) -> list[int]:
        return draw.choices(range(1000, 120_000), k=count)

    cached = tokens(62 * 128 + 1)  # So that each sample runs only its last token.
    crowd = {"prompt": cached, "n": setup.seats, "max_tokens": 20}
    cases: dict[str, Json] = {
        "warming up": crowd | {"max_tokens": 2},
        "a sample in each seat": crowd,
        "  with 300 biases": crowd | {"logit_bias": dict.fromkeys(map(str, tokens(300)), 1)},
        "  with 20 log-probabilities, streamed": crowd | {"logprobs": 20, "stream": True},
        "  with a repetition penalty": crowd | {"repetition_penalty": 1.1},
        "  after a part of that prompt": crowd | {"prompt": cached[: 54 * 128 + 1]},
        "a prompt of 8,000": {"prompt": tokens(8000), "max_tokens": 1},
        "  scored": {"prompt": tokens(8000), "max_tokens": 1, "prompt_logprobs": 0},
        "1,024 samples after 129 tokens": {"prompt": tokens(129), "n": 1024, "max_tokens": 4},
        "  after 100": {"prompt": tokens(100), "n": 1024, "max_tokens": 4},
    }
    with Server(setup.program, setup.model, *setup.flags) as server:
        for name, body in cases.items():
            started = time.monotonic()
            with server.open(
                "POST", COMPLETIONS, body | {"top_p": 0.95, "ignore_eos": True}
            ) as reply:
                text = reply.read()
            if reply.status != 200:
                sys.exit(text.decode())
            print(f"{name:40} {1000 * (time.monotonic() - started):6.0f} ms", flush=True)


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--finback", type=Path, default=ROOT / "build" / "finback")
    parser.add_argument("--model", type=Path, default=ROOT / "bench" / "rank8", help="a folder")
    parser.add_argument("--tokenizer", type=Path, help="for dummy weights with the model's config")
    parser.add_argument("--seats", type=int, default=256, help="sequences at once")
    return parser


def settings_of(args: argparse.Namespace) -> Json:
    return {
        "max_num_seqs": args.seats,
        "max_num_batched_tokens": STEP_ROWS,
        "max_model_len": 8192,
        "num_speculative_tokens": 0,
        "host_cache_size": 256_000_000,  # Nothing is evicted.
        "data_parallel_size": 1,  # As `finback bench` has.
        "load_format": "dummy" if args.tokenizer else "auto",
    }


@contextmanager
def set_up(args: argparse.Namespace, *more_flags: str) -> Iterator[Setup]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings_of(args).items()]
    with tempfile.TemporaryDirectory() as name:
        setup = Setup(args.finback, args.model, [*flags, *more_flags], Path(name), args.seats)
        if args.tokenizer:
            shutil.copy(args.model / "config.json", setup.folder)
            shutil.copy(args.tokenizer, setup.folder / "tokenizer.json")
            setup.model = setup.folder
        yield setup


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("mode", choices=["batch", "stream", "features"])
    parser.add_argument("--requests", type=int, default=2000, help="for batch")
    parser.add_argument("--scale", type=float, default=1, help="of the requests' lengths")
    args, flags = parser.parse_known_args()

    with set_up(args, *flags) as setup:
        if args.mode == "batch":
            compare_batch(setup, args.requests, args.scale)
        elif args.mode == "stream":
            compare_streams(setup, args.scale)
        else:
            time_features(setup)


if __name__ == "__main__":
    main()
