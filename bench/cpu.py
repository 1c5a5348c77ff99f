"""Times the CPU back end beside llama.cpp, in turns, on one dense model in bf16.

llama.cpp comes from `llama-cpp-python`, which builds it for this machine. Each of its figures is
the better of flash attention on and off, and leaves out sampling, which Finback's include. A turn
gives a median step, and the table has each engine's best turn.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp as llama

ROOT = Path(__file__).resolve().parents[1]
WARMUP = 2


class Case(NamedTuple):
    mode: str
    batch: int
    context: int
    steps: int


CASES = [
    Case("decode", 1, 128, 24),
    Case("decode", 1, 1024, 24),
    Case("decode", 16, 256, 6),
    Case("decode", 64, 256, 4),
    Case("prefill", 1, 512, 2),
]


def finback_rates(arguments: argparse.Namespace) -> list[float]:
    command = [arguments.finback, "bench", "--json", "--device", "cpu", "-m", arguments.model]
    command += ["--threads", arguments.threads, "--load-format", arguments.load_format]
    for case in CASES:
        command += [case.mode, "--batch", case.batch, "--context", case.context]
        command += ["--steps", case.steps, "--warmup", WARMUP]
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout
    return [json.loads(line)["tokens_per_s"] for line in output.splitlines()]


def llama_step(context: Any, places: list[tuple[int, int]], outputs: int) -> float:
    """Runs a token at each (sequence, position), with logits for the last few. Returns seconds."""
    batch = llama.llama_batch_init(len(places), 0, 1)
    batch.n_tokens = len(places)
    for index, (sequence, position) in enumerate(places):
        batch.token[index] = random.randrange(1000)
        batch.pos[index] = position
        batch.n_seq_id[index] = 1
        batch.seq_id[index][0] = sequence
        batch.logits[index] = index >= len(places) - outputs
    start = time.perf_counter()
    if llama.llama_decode(context, batch):
        raise SystemExit("llama_decode failed")
    llama.llama_synchronize(context)
    seconds = time.perf_counter() - start
    llama.llama_batch_free(batch)
    return seconds


def llama_rate(model: Any, case: Case, threads: int, flash_attention: int) -> float:
    options = llama.llama_context_default_params()
    options.n_ctx = case.batch * (case.context + 256)
    options.n_seq_max = case.batch
    options.n_threads = options.n_threads_batch = threads
    options.flash_attn_type = flash_attention
    context = llama.llama_init_from_model(model, options)
    memory = llama.llama_get_memory(context)
    prompt = [(0, position) for position in range(case.context)]

    times = []
    if case.mode == "decode":
        llama_step(context, prompt, 1)
        for sequence in range(1, case.batch):
            llama.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
    for step in range(WARMUP + case.steps):
        if case.mode == "decode":
            places = [(sequence, case.context + step) for sequence in range(case.batch)]
        else:
            llama.llama_memory_clear(memory, False)
            places = prompt
        times.append(llama_step(context, places, case.batch))
    llama.llama_free(context)
    return len(places) / statistics.median(times[WARMUP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", help="the model, from convert_hf_to_gguf.py --outtype bf16")
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load-format", default="auto", help="Finback's")
    parser.add_argument("--finback", default=ROOT / "build" / "finback")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()

    silence = llama.llama_log_callback(lambda level, text, data: None)
    llama.llama_log_set(silence, None)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(
        os.fsencode(arguments.gguf), llama.llama_model_default_params()
    )
    if not model:
        raise SystemExit(f"{arguments.gguf}: llama.cpp cannot load it")
    modes = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, llama.LLAMA_FLASH_ATTN_TYPE_DISABLED

    ours, theirs = [], []
    for _ in range(arguments.turns):
        ours.append(finback_rates(arguments))
        for mode in modes:
            theirs.append([llama_rate(model, case, arguments.threads, mode) for case in CASES])

    print(f"llama-cpp-python {llama.__version__}, {llama.llama_print_system_info().decode()}")
    print(f"{arguments.threads} threads, tokens/s")
    print(f"{'':8}{'batch':>6}{'context':>8}{'Finback':>9}{'llama.cpp':>10}{'ratio':>7}")
    for index, case in enumerate(CASES):
        a, b = (max(turn[index] for turn in turns) for turns in (ours, theirs))
        print(f"{case.mode:8}{case.batch:6}{case.context:8}{a:9.0f}{b:10.0f}{a / b:7.2f}")


if __name__ == "__main__":
    main()
