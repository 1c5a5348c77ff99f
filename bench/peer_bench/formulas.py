"""Work on single rows, written in PyTorch for torch.compile to fuse.

Each formula comes with its inputs, all of which have the rows first.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .report import Role
from .step import STREAMS, Model, Work
from .trial import FP8, Peer, Trial, normal

Formula = tuple[Callable[..., object], list[Tensor]]

EPS = 1e-20
TOP_P = 0.95
floats = partial(normal, dtype=torch.float32)


def inverse_rms(x: Tensor) -> Tensor:
    return (x.float().square().mean(-1, keepdim=True) + EPS).rsqrt()


def norm(weight: Tensor, x: Tensor) -> Tensor:
    return (weight * x * inverse_rms(x)).bfloat16()


def q8(x: Tensor) -> tuple[Tensor, Tensor]:
    """One power-of-two scale along the last dimension."""
    scale = (x.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
    return (x / scale).to(FP8), scale


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns adjacent pairs. cos and sin hold each angle twice, and sin holds the signs."""
    return (x * cos + torch.unflatten(x, -1, (-1, 2)).flip(-1).flatten(-2) * sin).bfloat16()


def rope_last(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned = cos.shape[-1]
    return torch.cat([x[..., :-turned], rope(x[..., -turned:], cos, sin)], -1)


def swiglu(x: Tensor, limit: float) -> Tensor:
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def angles(m: Model, rows: int) -> list[Tensor]:
    return [floats(rows, 1, m.qk_rope_head_dim) for _ in ("cos", "sin")]


def mix(m: Model, work: Work) -> Formula:
    """The coefficients come ready, with Sinkhorn's rounds done."""
    rows, dim = work.rows, m.hidden_size
    terms = m.num_experts_per_tok + 1 if work.kind == "mix experts" else 1

    def run(
        y: Tensor, old: Tensor, post: Tensor, comb: Tensor, pre: Tensor, weight: Tensor
    ) -> object:
        new = (post * y.sum(1, keepdim=True) + (comb * old.unsqueeze(2)).sum(1)).bfloat16()
        x = norm(weight, (pre * new).sum(1).bfloat16())
        return new, x, q8(x)

    post, pre = floats(rows, STREAMS, 1), floats(rows, STREAMS, 1)
    comb = floats(rows, STREAMS, STREAMS, 1)
    inputs = [normal(rows, terms, dim), normal(rows, STREAMS, dim), post, comb, pre, floats(1, dim)]
    return run, inputs


def latents(m: Model, work: Work) -> Formula:
    def run(q: Tensor, kv: Tensor, q_norm: Tensor, kv_norm: Tensor, *turn: Tensor) -> object:
        entry = rope_last(norm(kv_norm, kv), *turn)
        return q8(norm(q_norm, q)), q8(entry.unflatten(-1, (-1, 32)))

    rows = [normal(work.rows, m.q_lora_rank), normal(work.rows, 1, m.head_dim)]
    return run, [*rows, floats(1, m.q_lora_rank), floats(1, m.head_dim), *angles(m, work.rows)]


def rotate_queries(m: Model, work: Work) -> Formula:
    turned = normal(work.rows, m.num_attention_heads, m.qk_rope_head_dim)
    return rope, [turned, *angles(m, work.rows)]


def quantise_heads(m: Model, work: Work) -> Formula:
    def run(heads: Tensor, cos: Tensor, sin: Tensor) -> object:
        return q8(rope_last(heads, cos, sin))

    return run, [normal(work.rows, m.num_attention_heads, m.head_dim), *angles(m, work.rows)]


def quantise(_: Model, work: Work) -> Formula:
    return q8, [normal(work.rows, *work.sizes)]


def shared_swiglu(m: Model, work: Work) -> Formula:
    return lambda x: q8(swiglu(x, m.swiglu_limit)), [normal(work.rows, 2 * m.moe_intermediate_size)]


def route(m: Model, work: Work) -> Formula:
    def run(logits: Tensor, bias: Tensor) -> object:
        scores = torch.nn.functional.softplus(logits).sqrt()
        chosen = (scores + bias).topk(m.num_experts_per_tok, sorted=False).indices
        weights = scores.gather(1, chosen)
        return chosen, weights / (weights.sum(1, keepdim=True) + EPS)

    return run, [floats(work.rows, m.n_routed_experts), floats(1, m.n_routed_experts)]


def engram_gate(m: Model, work: Work) -> Formula:
    def run(streams: Tensor, keys_value: Tensor, weight: Tensor) -> object:
        keys, value = keys_value[:, :STREAMS], keys_value[:, STREAMS:]
        dot = (weight * streams * keys).sum(-1, keepdim=True) * m.hidden_size**-0.5
        dot = dot * inverse_rms(streams) * inverse_rms(keys)
        return (
            streams + dot.abs().clamp(min=1e-6).sqrt().copysign(dot).sigmoid() * value
        ).bfloat16()

    rows = [normal(work.rows, count, m.hidden_size) for count in (STREAMS, STREAMS + 1)]
    return run, [*rows, floats(1, STREAMS, m.hidden_size)]


def sample(m: Model, work: Work) -> Formula:
    def run(logits: Tensor) -> object:
        chances, tokens = logits.softmax(1).sort(descending=True)
        kept = chances.masked_fill(chances.cumsum(1) - chances >= TOP_P, 0)
        return tokens.gather(1, (kept / -torch.rand_like(kept).log()).argmax(1, keepdim=True))

    return run, [floats(work.rows, m.vocab_size)]


FUSED = {
    "mix": mix,
    "mix experts": mix,
    "latents": latents,
    "rotate queries": rotate_queries,
    "quantise heads": quantise_heads,
    "quantise": quantise,
    "SwiGLU": shared_swiglu,
    "route": route,
    "Engram gate": engram_gate,
}


def eager(formula: Callable[[Model, Work], Formula], m: Model, work: Work) -> Trial:
    run, inputs = formula(m, work)
    return Trial(partial(run, *inputs))


def compiled(formula: Callable[[Model, Work], Formula], m: Model, work: Work) -> Trial:
    """Compiles for one row, and once for any other number."""
    run, inputs = formula(m, work)
    for tensor in inputs:
        if len(tensor) > 1:
            torch._dynamo.mark_dynamic(tensor, 0)
    return Trial(partial(torch.compile(run, fullgraph=True, dynamic=False), *inputs))


PEERS = [
    *(
        Peer("torch.compile", kind, partial(compiled, f), compiles=True)
        for kind, f in FUSED.items()
    ),
    *(Peer("PyTorch", kind, partial(eager, f), Role.FALLBACK) for kind, f in FUSED.items()),
    Peer("PyTorch", "sample", partial(eager, sample)),  # torch.compile fails on one row of it.
]
