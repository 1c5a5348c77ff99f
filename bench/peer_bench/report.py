"""Sets our time for each operation beside the best peers'."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from .step import Work

BEHIND = 1.1
REST = "the rest"


class Role(Enum):
    PEER = auto()
    FALLBACK = auto()  # Runs only where no peer did.
    CEILING = auto()  # Computes a cheaper function, so it has a column of its own.


@dataclass(frozen=True)
class Timing:
    peer: str
    role: Role
    work: Work
    us: float = math.nan
    failure: str = ""


@dataclass
class Line:
    """An operation's times. One that was not measured is NaN."""

    operation: str
    ours_ms: float
    peers_ms: float
    ceiling_ms: float
    peers: list[str]  # By their share of peers_ms.

    def __str__(self) -> str:
        ratio = self.ours_ms / self.peers_ms if self.peers_ms else math.nan
        times = "".join(f"{ms:10.3f}" for ms in (self.ours_ms, self.peers_ms, self.ceiling_ms))
        mark = "BEHIND" if ratio > BEHIND else ""
        figures = f"{times}{ratio:7.2f}".replace("nan", "  -")
        return f"{self.operation:12}{figures} {mark:7}{', '.join(self.peers)}".rstrip()


def fastest(timings: list[Timing], *roles: Role) -> dict[Work, Timing]:
    good = [timing for timing in timings if timing.role in roles and not timing.failure]
    return {timing.work: timing for timing in sorted(good, key=lambda timing: -timing.us)}


def compare(
    operations: dict[str, dict[Work, float]], ours_ms: dict[str, float], timings: list[Timing]
) -> list[Line]:
    """A line for each operation, then for what only we are charged for, then the sum."""
    best, ceilings = fastest(timings, Role.PEER, Role.FALLBACK), fastest(timings, *Role)
    absent = 0 if ours_ms else math.nan
    lines = []
    for operation, counts in {**operations, REST: {}}.items():
        shares: dict[str, float] = defaultdict(float)
        ceiling_ms = 0.0
        for work, count in counts.items():
            timing = best.get(work, Timing("none", Role.PEER, work))
            shares[timing.peer] += count * timing.us / 1000
            ceiling_ms += count * ceilings.get(work, timing).us / 1000
        peers = sorted(shares, key=lambda peer: -shares[peer])
        ours = ours_ms.get(operation, absent)
        lines.append(Line(operation, ours, sum(shares.values()), ceiling_ms, peers))
    columns = zip(*((line.ours_ms, line.peers_ms, line.ceiling_ms) for line in lines), strict=True)
    ours, peers_ms, ceiling_ms = map(sum, columns)
    return [*lines, Line("all", ours, peers_ms, ceiling_ms, [])]


def table(title: str, lines: list[Line]) -> str:
    header = f"{'ms':12}{'ours':>10}{'peers':>10}{'ceiling':>10}{'ratio':>7}"
    return "\n".join(map(str, [title, header, *lines]))


def failures(timings: list[Timing]) -> Iterator[str]:
    """Each peer's reasons for not running, once each."""
    tried = Counter((timing.peer, timing.work.kind) for timing in timings)
    failed = Counter((t.peer, t.work.kind, t.failure) for t in timings if t.failure)
    for (peer, kind, failure), count in failed.items():
        yield f"{peer} failed on {count} of {tried[peer, kind]} shapes of {kind}: {failure}"
