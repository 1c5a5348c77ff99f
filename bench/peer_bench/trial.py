"""A peer's call at one shape: its inputs, its check and its time."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .report import Role
from .step import Model, Work

DEVICE = "cuda"
FP8 = torch.float8_e4m3fn

# Rounding to FP8 costs 0.03 each time, and an expert does it twice. A wrong layout costs about 1.
TOLERANCE = 0.1
MOST_CALLS = 16
GRAPH_US = 1500
REPLAYS = 3


@dataclass
class Trial:
    run: Callable[..., Any]  # Takes the cold tensors.
    cold: tuple[Tensor, ...] = ()  # Weights and caches, which a step finds outside L2.
    compared: Callable[[Any], tuple[Tensor, Tensor]] | None = None  # Some output, and its truth.


@dataclass(frozen=True)
class Peer:
    name: str
    kind: str
    prepare: Callable[[Model, Work], Trial]
    role: Role = Role.PEER
    compiles: bool = False  # Slow to compile, so it gets a process for each kind of work.
    threads: int = 1  # How many shapes it can compile at once.


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    drawn = torch.bfloat16 if dtype == FP8 else dtype
    return torch.randn(shape, dtype=drawn, device=DEVICE).to(dtype)


def integers(low: int, high: int, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    return torch.randint(low, high, shape, dtype=dtype, device=DEVICE)


def count_up(*bounds: int) -> Tensor:
    return torch.arange(*bounds, dtype=torch.int32, device=DEVICE)


def check(trial: Trial) -> None:
    output = trial.run(*trial.cold)
    if trial.compared:
        got, truth = (tensor.float().flatten() for tensor in trial.compared(output))
        error = float((got - truth).norm() / truth.norm())
        if not error < TOLERANCE:
            raise ArithmeticError(f"its result is off by {error:.3g} of the reference's norm")


@cache
def l2_bytes() -> int:
    return int(torch.cuda.get_device_properties().L2_cache_size)


@cache
def sweeper() -> Tensor:
    return normal(2 * l2_bytes(), dtype=torch.float32)


def cold_us(launch: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    sweeper().sum()  # Leaves no dirty lines in L2, and runs while the host queues the rest.
    start.record()
    launch()
    end.record()
    end.synchronize()
    return 1000 * float(start.elapsed_time(end))


def time_us(trial: Trial) -> float:
    """The time of a call among others in a CUDA graph, each on its own copy of the cold tensors."""
    check(trial)
    calls = max(1, min(MOST_CALLS, int(GRAPH_US / cold_us(lambda: trial.run(*trial.cold)))))
    cold_bytes = sum(tensor.nbytes for tensor in trial.cold)
    copies = [trial.cold]
    while len(copies) < calls and len(copies) * cold_bytes < 3 * l2_bytes():
        copies.append(tuple(tensor.clone() for tensor in trial.cold))

    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        for call in range(calls):
            trial.run(*copies[call % len(copies)])
    finally:
        graph.capture_end()
    graph.replay()
    return statistics.median(cold_us(graph.replay) for _ in range(REPLAYS)) / calls
