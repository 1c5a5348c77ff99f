"""Runs the peers in processes of their own, so that a crash or a hang costs only one of them.

All compile at once, on the many cores. Then each in turn has the GPU to itself, and is timed.
The workers are forked, so this process must never start CUDA.
"""

import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection

import torch
import torch._inductor.compile_fx  # Imported once here, for all the workers.

from . import attention, experts, formulas, indexer, products
from .report import Role, Timing
from .step import Model, Work
from .trial import Peer, time_us

PEERS = [peer for file in (products, experts, attention, indexer, formulas) for peer in file.PEERS]
HANG_SECONDS = 5
KEPT_BYTES = 8 << 30

Task = tuple[Peer, Work]


def failure_of(action: Callable[[Task], None], task: Task) -> str:
    try:
        action(task)
    except Exception as error:
        return " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return ""


@cache
def stream() -> torch.cuda.Stream:
    """One that a graph can capture."""
    return torch.cuda.Stream()


def free_memory(kept_bytes: int) -> None:
    with suppress(RuntimeError):  # After a fault on the GPU, every call fails.
        if torch.cuda.memory_reserved() > kept_bytes:
            torch.cuda.empty_cache()


def serve(model: Model, tasks: list[Task], deadline: float, pipe: Connection) -> None:
    """Sends the tasks' failures to compile, waits for its turn, and sends each one's timing."""

    def warm_up(task: Task) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError("the time to compile ran out")
        trial = task[0].prepare(model, task[1])
        trial.run(*trial.cold)
        torch.cuda.synchronize()
        free_memory(KEPT_BYTES // 4)

    def measure(task: Task) -> None:
        peer, work = task
        with torch.cuda.stream(stream()):
            us = time_us(peer.prepare(model, work))
        pipe.send(Timing(peer.name, peer.role, work, us))

    with ThreadPoolExecutor(tasks[0][0].threads) as pool:
        failures = list(pool.map(partial(failure_of, warm_up), tasks))
    free_memory(0)
    pipe.send("ready")
    pipe.recv()
    for (peer, work), failure in zip(tasks, failures, strict=True):
        if failure := failure or failure_of(measure, (peer, work)):
            pipe.send(Timing(peer.name, peer.role, work, failure=failure))
        free_memory(KEPT_BYTES)
    free_memory(0)
    pipe.recv()  # Closing its context now would disturb the next worker.


class Worker:
    def __init__(self, model: Model, tasks: list[Task], deadline: float) -> None:
        context = multiprocessing.get_context("fork")
        self.tasks, self.failure = tasks, ""
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(model, tasks, deadline, theirs))
        self.process.start()
        theirs.close()

    def receive(self, seconds: float, late: str) -> object:
        """The next message, or None once the worker has failed."""
        if not self.failure:
            try:
                if self.pipe.poll(max(seconds, 0)):
                    return self.pipe.recv()
                self.failure = late
            except (EOFError, ConnectionError):
                self.process.join()
                self.failure = f"its process ended with status {self.process.exitcode}"
            self.process.kill()
        return None

    def timings(self) -> Iterator[Timing]:
        with suppress(ConnectionError):
            self.pipe.send("go")
        for peer, work in self.tasks:
            timing = self.receive(HANG_SECONDS, f"it hung for {HANG_SECONDS} s")
            if not isinstance(timing, Timing):
                timing = Timing(peer.name, peer.role, work, failure=self.failure)
            yield timing


def run_round(model: Model, tasks: list[Task], compile_seconds: float) -> Iterator[Timing]:
    groups = defaultdict(list)
    # Most rows first: torch.compile tunes for the first size that it sees.
    for peer, work in sorted(tasks, key=lambda task: (-task[1].rows, task[1])):
        groups[peer.name, peer.kind if peer.compiles else ""].append((peer, work))
    deadline = time.monotonic() + compile_seconds
    workers = [Worker(model, group, deadline) for group in groups.values()]
    try:
        for worker in workers:
            worker.receive(deadline + HANG_SECONDS - time.monotonic(), "it compiled for too long")
        for worker in workers:
            yield from worker.timings()
    finally:
        for worker in workers:
            worker.process.kill()


def time_peers(model: Model, works: set[Work], compile_seconds: float) -> Iterator[Timing]:
    """Times each peer on all the work of its kind, and then fallbacks on what no peer did."""
    tasks = [(peer, work) for peer in PEERS for work in works if peer.kind == work.kind]
    first = [task for task in tasks if task[0].role != Role.FALLBACK]
    done = set()
    for timing in run_round(model, first, compile_seconds):
        if timing.role == Role.PEER and not timing.failure:
            done.add(timing.work)
        yield timing
    rest = [task for task in tasks if task[0].role == Role.FALLBACK and task[1] not in done]
    yield from run_round(model, rest, compile_seconds)
