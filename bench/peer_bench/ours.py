"""Our own times: the profile of `finback bench`, gathered into the peers' operations."""

import json
import math
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .report import REST
from .step import CHUNK_ROWS, STREAMS, Case, Model


@dataclass
class Profile:
    wall_ms: float = math.nan  # Of other steps, which were not profiled.
    operations_ms: dict[str, float] = field(default_factory=dict)
    rest: list[str] = field(default_factory=list)  # The kernels that no peer stands beside.


def operation_of(m: Model, kernel: str) -> str:
    """A launch of several products is named by the shape of its first matrix."""
    dim, heads, low = m.hidden_size, m.num_attention_heads * m.head_dim, m.o_groups * m.o_lora_rank
    operations = {
        f"product {m.q_lora_rank} x {dim}": "wq_a, wkv",
        f"product {heads} x {m.q_lora_rank}": "wq_b",
        f"product {low} x {heads // m.o_groups}": "wo_a",
        f"product {dim} x {low}": "wo_b",
        f"product {m.moe_intermediate_size} x {dim}": "shared up",
        f"product {(STREAMS + 1) * dim} x": "Engram",
        f"product {m.vocab_size} x {dim}": "head",
        "shared down": "shared down",
        "route": "experts",
        "dispatch": "experts",
        "expert": "experts",
        "attend": "attention",
        "select": "indexer",
        "mix": "mHC",
        "latents": "norms",
        "norm": "norms",
        "engram gate": "Engram",
        "sample": "sampling",
    }
    return next((name for start, name in operations.items() if kernel.startswith(start)), REST)


def profiles(finback: Path, folder: Path, m: Model, cases: list[Case]) -> Iterator[Profile]:
    """Those of the cases in turn, until the program fails. It says why on standard error."""
    command = [str(finback), "bench", f"--model={folder}", "--load-format=dummy", "--device=cuda"]
    command += [f"--max-num-batched-tokens={CHUNK_ROWS}", "--profile", "--json"]
    for case in cases:
        command += ["decode", f"--batch={case.sequences}"] if case.sequences else ["prefill"]
        command.append(f"--context={case.context}")
    output = subprocess.run(command, stdout=subprocess.PIPE).stdout
    for record in map(json.loads, output.splitlines()):
        times: dict[str, float] = defaultdict(float)
        for kernel in record["profile"]:
            times[operation_of(m, kernel["name"])] += kernel["us"] / 1000
        rest = [k["name"] for k in record["profile"] if operation_of(m, k["name"]) == REST]
        yield Profile(record.get("step_ms") or record["ms"], dict(times), rest)
