"""Our own times: the profile of `finback bench`, gathered into the peers' operations."""

import json
import subprocess
from collections import defaultdict
from pathlib import Path

from .report import REST
from .step import CHUNK_ROWS, STREAMS, Case, Model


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


def profile_ms(finback: Path, folder: Path, m: Model, case: Case) -> dict[str, float]:
    """Raises RuntimeError, with the program's own message, if it fails."""
    work = ["decode", f"--batch={case.sequences}"] if case.sequences else ["prefill"]
    command = [str(finback), "bench", *work, f"--context={case.context}", f"--model={folder}"]
    command += ["--load-format=dummy", "--device=cuda", f"--max-num-batched-tokens={CHUNK_ROWS}"]
    ran = subprocess.run([*command, "--profile", "--json"], capture_output=True, text=True)
    if ran.returncode:
        raise RuntimeError(f"exit status {ran.returncode}: {ran.stderr.strip()}")
    times: dict[str, float] = defaultdict(float)
    for line in map(json.loads, ran.stdout.splitlines()):
        if "kernel" in line:
            times[operation_of(m, line["kernel"])] += line["ms"]
    return dict(times)
