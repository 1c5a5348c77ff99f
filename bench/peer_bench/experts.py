"""The routed experts, from the rows to each expert's output.

Routing is uniform, and the tables that sort the rows by expert are made before the clock starts.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .formulas import swiglu
from .humming_bank import bank_of
from .report import Role
from .step import Model, Work
from .trial import Peer, Trial, normal


def choose(m: Model, rows: int) -> Tensor:
    scores = normal(rows, m.n_routed_experts, dtype=torch.float32)
    return scores.topk(m.num_experts_per_tok).indices.int()


def humming(input_bits: int, layout: str, m: Model, work: Work) -> Trial:
    from humming.testing.data import generate_moe_tensors

    count, dim, inner = m.n_routed_experts, m.hidden_size, m.moe_intermediate_size
    up = bank_of(4, input_bits, count, 2 * inner, dim)
    down = bank_of(4, input_bits, count, dim, inner)
    x, chosen = normal(work.rows, dim), choose(m, work.rows)
    indexed = layout == "indexed"
    # Where each row's experts leave their outputs.
    slots = chosen.flatten().argsort(stable=True).argsort().view_as(chosen)

    def tables_for(tuning: dict[str, Any]) -> dict[str, Tensor | None]:
        tables = generate_moe_tensors(chosen, count, layout, tuning["block_shape"][0])
        names = ("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded")
        return dict(zip(names, tables[1:], strict=True))

    tuning = up.tuning(layout, chosen.numel())
    top = m.num_experts_per_tok if indexed else 1
    run_up = up.product(layout, tuning, top_k=top, **tables_for(tuning))
    tuning = down.tuning(layout, chosen.numel())
    run_down = down.product(layout, tuning, **tables_for(tuning))
    quantised = up.input_of(x) if indexed else None
    gate, limit = f"fminf(a, {m.swiglu_limit:f}f)", f"{m.swiglu_limit:f}f"
    activation = f"{gate} / (1.0f + __expf(-{gate})) * fmaxf(fminf(b, {limit}), -{limit})"

    def run(*weights: Tensor) -> Tensor:
        values, scales = quantised or up.input_of(x, layout="scatter", scatter_idx=slots)
        hidden = run_up(values, *weights[:2], input_scale=scales)
        values, scales = down.input_of(
            hidden, activation_type="binary_split", activation_impl=activation
        )
        return run_down(values, *weights[2:], input_scale=scales)

    def compared(out: Tensor) -> tuple[Tensor, Tensor]:
        expert = int(chosen[-1, -1])
        hidden = swiglu(up.matrix(expert) @ x[-1].float(), m.swiglu_limit)
        return out[-1 if indexed else int(slots[-1, -1])], down.matrix(expert) @ hidden

    return Trial(run, up.tensors + down.tensors, compared)


def torch_grouped(m: Model, work: Work) -> Trial:
    """The weights are widened to bf16 beforehand."""
    count, dim, inner = m.n_routed_experts, m.hidden_size, m.moe_intermediate_size
    x, chosen = normal(work.rows, dim), choose(m, work.rows).flatten()
    sources = chosen.argsort() // m.num_experts_per_tok
    ends = chosen.bincount(minlength=count).cumsum(0).int()

    def run(up: Tensor, down: Tensor) -> Tensor:
        hidden = swiglu(torch._grouped_mm(x[sources], up.mT, ends), m.swiglu_limit)
        return torch._grouped_mm(hidden, down.mT, ends)

    return Trial(run, (normal(count, 2 * inner, dim), normal(count, dim, inner)))


PEERS = [
    Peer("Humming W4A8", "experts", partial(humming, 8, "indexed"), threads=8),
    Peer("Humming W4A8 grouped", "experts", partial(humming, 8, "grouped_contiguous"), threads=8),
    Peer("Humming W4A16", "experts", partial(humming, 16, "indexed"), threads=8),
    Peer("PyTorch", "experts", torch_grouped, Role.FALLBACK),
]
