"""The indexer. The sizes of its scores are the last row's context, and the compression ratio.

Queries and keys come rotated and in FP8, and a pool of candidates comes gathered.
"""

import torch
from torch import Tensor

from .report import Role
from .step import Model, Work
from .trial import FP8, Peer, Trial, count_up, normal

PAGE = 64
TILE_SCORES = 1 << 28


def inputs_of(m: Model, work: Work) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, their heads' weights, and each sequence's keys."""
    context, ratio = work.sizes
    sequences = work.rows if work.kind == "decode scores" else 1
    return (
        normal(work.rows, m.index_n_heads, m.index_head_dim, dtype=FP8),
        normal(work.rows, m.index_n_heads, dtype=torch.float32),
        normal(sequences, context // ratio, m.index_head_dim, dtype=FP8),
    )


def scores_of(queries: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    return weights.bfloat16().unsqueeze(-2) @ (queries.bfloat16() @ keys.bfloat16().mT).relu()


def deep_gemm_prefill(m: Model, work: Work) -> Trial:
    import deep_gemm

    context, ratio = work.sizes
    queries, weights, (keys,) = inputs_of(m, work)
    scales = weights.new_ones(len(keys))
    ends = count_up(context - work.rows + 1, context + 1) // ratio
    starts = torch.zeros_like(ends)
    return Trial(
        lambda cold: deep_gemm.fp8_mqa_logits(queries, (cold, scales), weights, starts, ends, True),
        (keys,),
        lambda out: (out[-1], scores_of(queries[-1], weights[-1], keys)),
    )


def deep_gemm_decode(m: Model, work: Work) -> Trial:
    import deep_gemm

    queries, weights, keys = inputs_of(m, work)
    count = keys.shape[1]
    # A page is its keys, then a float scale for each.
    values = keys.view(torch.uint8).view(-1, PAGE * m.index_head_dim)
    scales = weights.new_ones(len(values), PAGE).view(torch.uint8)
    pages = torch.cat([values, scales], 1).view(len(values), PAGE, 1, -1)
    table = count_up(len(pages)).view(work.rows, -1)
    lengths = table.new_full((work.rows, 1), count)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, deep_gemm.get_num_sms())
    return Trial(
        lambda cold: deep_gemm.fp8_paged_mqa_logits(
            queries[:, None], cold, weights, lengths, table, schedule, count
        ),
        (pages,),
        lambda out: (out[-1], scores_of(queries[-1], weights[-1], keys[-1])),
    )


def torch_scores(m: Model, work: Work) -> Trial:
    queries, weights, keys = inputs_of(m, work)
    rows = max(1, TILE_SCORES // (m.index_n_heads * keys.shape[1]))

    def run(cold: Tensor) -> None:
        for start in range(0, work.rows, rows):
            tile = slice(start, start + rows)
            scores_of(queries[tile], weights[tile], cold[tile] if len(cold) > 1 else cold[0])

    return Trial(run, (keys.bfloat16(),))


def torch_top(_: Model, work: Work) -> Trial:
    """Its sizes are the scores of a row, how many of them form a block, and the blocks wanted."""
    count, block, wanted = work.sizes
    scores = normal(work.rows, count // block, block)
    return Trial(
        lambda: (scores.amax(2) if block > 1 else scores[..., 0]).topk(wanted, sorted=False)
    )


PEERS = [
    Peer("DeepGEMM", "prefill scores", deep_gemm_prefill, compiles=True),
    Peer("DeepGEMM", "decode scores", deep_gemm_decode, compiles=True),
    Peer("torch.topk", "top-k", torch_top),
    Peer("PyTorch", "prefill scores", torch_scores, Role.FALLBACK),
    Peer("PyTorch", "decode scores", torch_scores, Role.FALLBACK),
]
