"""Sparse attention. Its sizes are the last row's context, and the layer's compression ratio."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .report import Role
from .step import Model, Work
from .trial import FP8, Peer, Trial, count_up, normal

PAGE = 64
TILE_ROWS = 512


@dataclass
class Inputs:
    queries: Tensor  # [rows, heads, channels]
    sinks: Tensor
    entries: Tensor  # [entries, channels], exact in FP8
    indices: Tensor  # [rows, most seen]: first those that the row sees, then -1
    lengths: Tensor

    @property
    def scale(self) -> float:
        return float(self.queries.shape[-1] ** -0.5)

    def attend(self, entries: Tensor, rows: slice) -> Tensor:
        indices = self.indices[rows]
        seen = entries[indices]
        scores = (self.queries[rows] @ seen.mT).float() * self.scale
        scores = scores.masked_fill(indices[:, None] < 0, -torch.inf)
        sinks = self.sinks[:, None].expand(len(indices), -1, 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1].bfloat16() @ seen

    def compared(self, out: Tensor) -> tuple[Tensor, Tensor]:
        return out[-1], self.attend(self.entries, slice(-1, None))


def prefill_indices(m: Model, work: Work) -> tuple[Tensor, int]:
    """Each row sees its window, and entries spread evenly over those before it."""
    context, ratio = work.sizes
    rows = count_up(work.rows)[:, None]
    positions = rows + context - work.rows
    back = count_up(m.sliding_window)
    indices = torch.where(back <= positions, rows + m.sliding_window - back, -1)
    stored = work.rows + m.sliding_window
    if ratio:
        visible, slots = (positions + 1) // ratio, count_up(m.index_topk)
        gaps = (visible // m.index_topk).clamp(min=1)
        selected = slots * gaps + rows % gaps
        indices = torch.cat([indices, torch.where(slots < visible, stored + selected, -1)], 1)
        stored += context // ratio
    return indices.gather(1, (indices < 0).byte().argsort(dim=1, stable=True)), stored


def decode_indices(m: Model, work: Work) -> tuple[Tensor, int]:
    """Only the entries that are seen are stored, in a random order."""
    context, ratio = work.sizes
    seen = min(m.sliding_window, context) + (min(m.index_topk, context // ratio) if ratio else 0)
    order = normal(work.rows, seen, dtype=torch.float32).argsort(1).int()
    return order + seen * count_up(work.rows)[:, None], work.rows * seen


def inputs_of(m: Model, work: Work) -> Inputs:
    decoding = work.kind == "decode attention"
    indices, stored = (decode_indices if decoding else prefill_indices)(m, work)
    return Inputs(
        normal(work.rows, m.num_attention_heads, m.head_dim),
        normal(m.num_attention_heads, dtype=torch.float32),
        normal(-(-stored // PAGE) * PAGE, m.head_dim, dtype=FP8).bfloat16(),
        indices,
        (indices >= 0).sum(1).int(),
    )


def flash_mla_bf16(m: Model, work: Work) -> Trial:
    """The prefill kernel, on entries that were decoded beforehand."""
    import flash_mla

    x = inputs_of(m, work)
    indices = x.indices[:, None]

    def run(entries: Tensor) -> Tensor:
        out: Tensor = flash_mla.flash_mla_sparse_fwd(
            x.queries,
            entries[:, None],
            indices,
            x.scale,
            attn_sink=x.sinks,
            topk_length=x.lengths,
            use_legacy=True,
            return_log2_lse=False,
        )[0]
        return out

    return Trial(run, (x.entries,), x.compared)


def flash_mla_fp8(m: Model, work: Work) -> Trial:
    """The decode kernel. On Hopper it reads only V4's entries, whose rotated channels are bf16."""
    import flash_mla

    x = inputs_of(m, work)
    plain, rotated = x.entries.split([m.head_dim - m.qk_rope_head_dim, m.qk_rope_head_dim], 1)
    values = torch.cat([plain.to(FP8).view(torch.uint8), rotated.view(torch.uint8)], 1)
    entry_bytes = values.shape[1] + 8
    # A page is its values, then eight E8M0 scales for each entry, padded to whole values' rows.
    values = values.view(-1, PAGE * values.shape[1])
    pages = torch.cat([values, values.new_full((len(values), values.shape[1] // PAGE), 127)], 1)
    schedule, _ = flash_mla.get_mla_metadata()

    def run(cache: Tensor) -> Tensor:
        out: Tensor = flash_mla.flash_mla_with_kvcache(
            x.queries[:, None],
            cache[:, : PAGE * entry_bytes].view(-1, PAGE, 1, entry_bytes),
            None,
            None,
            m.head_dim,
            schedule,
            softmax_scale=x.scale,
            indices=x.indices[:, None],
            attn_sink=x.sinks,
            use_legacy=True,
        )[0]
        return out

    return Trial(run, (pages,), x.compared)


def torch_gathered(m: Model, work: Work) -> Trial:
    x = inputs_of(m, work)
    tiles = [slice(start, start + TILE_ROWS) for start in range(0, work.rows, TILE_ROWS)]
    return Trial(lambda entries: [x.attend(entries, tile) for tile in tiles], (x.entries,))


PEERS = [
    Peer("FlashMLA FP8", "decode attention", flash_mla_fp8),
    Peer("FlashMLA bf16", "decode attention", flash_mla_bf16),
    Peer("FlashMLA bf16", "prefill attention", flash_mla_bf16),
    Peer("PyTorch", "decode attention", torch_gathered, Role.FALLBACK),
    Peer("PyTorch", "prefill attention", torch_gathered, Role.FALLBACK),
]
