"""Log-probabilities, which stay packed until they are read."""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

PAIR = struct.Struct("if")  # A token and its log-probability.


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None  # From 1. None for a token that is not among the likeliest asked for.
    decoded_token: str | None = None


def own_logprobs(packed: bytes, top: int) -> list[float]:
    return array("f", packed)[1 :: 2 * (1 + top)].tolist()


class Logprobs(Sequence[Any]):
    """Reads like a list with a dict from token to Logprob for each position, and pickles as one.

    As objects they would take over ten times the memory, and making them cannot keep up with a GPU.
    """

    def __init__(
        self, packed: bytes | bytearray, top: int, spellings: Sequence[str], unscored: int = 0
    ) -> None:
        """Whatever `packed` gains later is left out. The first `unscored` positions are None."""
        self._packed = packed
        self._width = PAIR.size * (1 + top)
        self._starts = range(-unscored * self._width, len(packed), self._width)
        self._spellings = spellings

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self._unpack(start) for start in self._starts[index]]
        return self._unpack(self._starts[index])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Logprobs | list) and self[:] == other[:]

    def __repr__(self) -> str:
        return repr(self[:])

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

    def _unpack(self, start: int) -> dict[int, Logprob] | None:
        """The position's own token comes first. Among the likeliest it gains a rank."""
        if start < 0:
            return None
        position = self._packed[start : start + self._width]
        return {
            token: Logprob(logprob, rank or None, self._spellings[token])
            for rank, (token, logprob) in enumerate(PAIR.iter_unpack(position))
            if token >= 0
        }
