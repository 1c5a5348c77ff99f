"""What one step of DeepSeek-V4.1 asks of a peer, as in src/model/v41/forward.c."""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path

CHUNK_ROWS = 8192
STREAMS = 4
MIX_COEFFICIENTS = 24

# Peers compile a kernel for each size, and exact prefill gives each decoder layer its own. So work
# that depends only on its rows is timed at these sizes, and interpolated between them.
TIMED_ROWS = (1, 16, 64, 256, 768, 1024, 2560, CHUNK_ROWS)


@dataclass(frozen=True)
class Model:
    """The fields of config.json that shape a step."""

    vocab_size: int
    hidden_size: int
    moe_intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    head_dim: int
    qk_rope_head_dim: int
    q_lora_rank: int
    o_lora_rank: int
    o_groups: int
    n_routed_experts: int
    num_experts_per_tok: int
    swiglu_limit: float
    sliding_window: int
    compress_ratios: list[int]
    kv_source_layer_ids: list[int]
    index_source_layer_ids: list[int]
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    candidate_source_layer_id: int
    candidate_topk_blocks: int
    candidate_block_size: int
    engram_layer_ids: list[int]
    engram_max_ngram_size: int
    engram_n_heads: int
    engram_head_dim: int


def read_model(folder: Path) -> Model:
    config = json.loads((folder / "config.json").read_bytes())["text_config"]
    return Model(**{field.name: config[field.name] for field in fields(Model)})


@dataclass(frozen=True)
class Case:
    """A decode step of `sequences`, or with none of them, the prefill of one prompt."""

    context: int
    sequences: int = 0

    def __str__(self) -> str:
        if self.sequences:
            return f"decode {self.sequences} at {self.context}"
        return f"prefill {self.context}"


@dataclass(frozen=True, order=True)
class Work:
    """One call of a peer. Its kind says what the sizes are."""

    kind: str
    rows: int
    sizes: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}, {self.rows} rows" + "".join(f", {size}" for size in self.sizes)


def interpolated(kind: str, rows: int, *sizes: int) -> dict[Work, float]:
    """The work as a weighted sum of work at TIMED_ROWS."""
    if rows == 0:
        return {}
    above = bisect_left(TIMED_ROWS, rows)
    low, high = TIMED_ROWS[above - 1], TIMED_ROWS[above]
    if rows == high:
        return {Work(kind, rows, sizes): 1}
    share = (rows - low) / (high - low)
    return {Work(kind, low, sizes): 1 - share, Work(kind, high, sizes): share}


Calls = Iterator[tuple[str, dict[Work, float]]]


def whole_rows(m: Model, case: Case, end: int, layer: int) -> int:
    """How many rows run all of the layer, in the step that ends at position `end`."""
    if case.sequences:
        return case.sequences
    start = (end - 1) // CHUNK_ROWS * CHUNK_ROWS
    if layer >= m.kv_source_layer_ids[-1]:
        reach = (m.sliding_window - 1) * (m.num_hidden_layers - 1 - layer) + 1
        start = max(start, case.context - reach)
    return max(end - start, 0)


def entering_calls(m: Model, layer: int, rows: int) -> Calls:
    dim = m.hidden_size
    yield "mHC", interpolated("mix experts" if layer else "mix", rows)
    if layer in m.engram_layer_ids:
        width = (m.engram_max_ngram_size - 1) * m.engram_n_heads * m.engram_head_dim
        yield "Engram", interpolated("FP8 product", rows, (STREAMS + 1) * dim, width, 1)
        yield "Engram", interpolated("Engram gate", rows)
    if layer in m.kv_source_layer_ids:
        outputs = m.head_dim * m.compress_ratios[layer]
        yield "wq_a, wkv", interpolated("bf16 product", rows, outputs, dim, 1)


def indexer_calls(m: Model, layer: int, rows: int, context: int, phase: str) -> Calls:
    ratio, pool = m.compress_ratios[layer], m.candidate_topk_blocks * m.candidate_block_size
    if layer > m.candidate_source_layer_id:
        context = min(context, pool * ratio)
    keys = context // ratio
    yield "wq_a, wkv", interpolated("bf16 product", rows, m.index_n_heads, m.hidden_size, 1)
    if keys > m.index_topk:
        yield "indexer", {Work(f"{phase} scores", rows, (context, ratio)): 1}
        yield "indexer", {Work("top-k", rows, (keys, 1, m.index_topk)): 1}
    if keys > pool and layer == m.candidate_source_layer_id:
        sizes = (keys, m.candidate_block_size, m.candidate_topk_blocks)
        yield "indexer", {Work("top-k", rows, sizes): 1}


def whole_calls(m: Model, layer: int, rows: int, context: int, phase: str) -> Calls:
    dim, inner, low = m.hidden_size, m.moe_intermediate_size, m.o_groups * m.o_lora_rank
    queries = heads = m.num_attention_heads * m.head_dim
    if layer in m.index_source_layer_ids:
        queries += m.index_n_heads * m.index_head_dim
        yield from indexer_calls(m, layer, rows, context, phase)
    attention = Work(f"{phase} attention", rows, (context, m.compress_ratios[layer]))

    yield "wq_a, wkv", interpolated("FP8 product", rows, m.q_lora_rank + m.head_dim, dim, 1)
    yield "wq_a, wkv", interpolated("mix projection", rows)
    yield "norms", interpolated("latents", rows)
    yield "wq_b", interpolated("FP8 product", rows, queries, m.q_lora_rank, 1)
    yield "attention", interpolated("rotate queries", rows)
    yield "attention", {attention: 1}
    yield "attention", interpolated("quantise heads", rows)
    yield "wo_a", interpolated("FP8 product", rows, m.o_lora_rank, heads // m.o_groups, m.o_groups)
    yield "norms", interpolated("quantise", rows, low)
    yield "wo_b", interpolated("FP8 product", rows, dim, low, 1)
    yield "mHC", interpolated("mix", rows)
    yield "shared up", interpolated("FP8 product", rows, 2 * inner, dim, 1)
    yield "shared up", interpolated("SwiGLU", rows)
    yield "shared up", interpolated("bf16 product", rows, m.n_routed_experts, dim, 1)
    yield "shared up", interpolated("mix projection", rows)
    yield "shared down", interpolated("FP8 product", rows, dim, inner, 1)
    yield "experts", interpolated("route", rows)
    yield "experts", interpolated("experts", rows)


def case_calls(m: Model, case: Case) -> Calls:
    phase = "decode" if case.sequences else "prefill"
    chunk_ends = [] if case.sequences else range(CHUNK_ROWS, case.context, CHUNK_ROWS)
    for end in [*chunk_ends, case.context]:
        for layer in range(m.num_hidden_layers):
            yield from entering_calls(m, layer, whole_rows(m, case, end, layer - 1))
            if rows := whole_rows(m, case, end, layer):
                yield from whole_calls(m, layer, rows, end, phase)
    rows = case.sequences or 1
    yield "mHC", interpolated("mix experts", rows)
    yield "head", interpolated("bf16 product", rows, m.vocab_size, m.hidden_size, 1)
    yield "sampling", interpolated("sample", rows)


def operations_of(m: Model, case: Case) -> dict[str, dict[Work, float]]:
    """For each operation, how many times the case does each piece of work."""
    operations: dict[str, dict[Work, float]] = defaultdict(lambda: defaultdict(float))
    for operation, calls in case_calls(m, case):
        for work, count in calls.items():
            operations[operation][work] += count
    return dict(operations)
