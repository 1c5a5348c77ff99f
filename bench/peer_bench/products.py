"""Dense products. Their sizes are a matrix's outputs and inputs, and the number of matrices."""

from functools import partial

import torch
from torch import Tensor

from .humming_bank import bank_of
from .report import Role
from .step import MIX_COEFFICIENTS, STREAMS, Model, Work
from .trial import FP8, Peer, Trial, count_up, normal


def cublas(_: Model, work: Work) -> Trial:
    """FP8 weights are exact in bf16, at twice the bytes."""
    outputs, inputs, groups = work.sizes
    x = normal(groups, work.rows, inputs).squeeze(0)
    return Trial(lambda weight: x @ weight.mT, (normal(groups, outputs, inputs).squeeze(0),))


def cublas_unscaled(_: Model, work: Work) -> Trial:
    """One scale for the whole matrix, and one input for all groups."""
    outputs, inputs, groups = work.sizes
    x, scale = normal(work.rows, inputs, dtype=FP8), normal(1, dtype=torch.float32)
    return Trial(
        lambda weight: torch._scaled_mm(x, weight.T, scale, scale, out_dtype=torch.bfloat16),
        (normal(groups * outputs, inputs, dtype=FP8),),
    )


def humming(input_bits: int, _: Model, work: Work) -> Trial:
    outputs, inputs, groups = work.sizes
    bank, x = bank_of(8, input_bits, groups, outputs, inputs), normal(groups * work.rows, inputs)
    values, scales = bank.input_of(x)
    layout = "dense" if groups == 1 else "grouped_contiguous"
    starts = None if groups == 1 else work.rows * count_up(groups + 1).long()
    product = bank.product(layout, bank.tuning(layout, len(x)), expert_layout=starts)
    return Trial(
        partial(product, values, input_scale=scales),
        bank.tensors,
        lambda out: (out[-1], bank.matrix(-1) @ x[-1].float()),
    )


def deep_gemm_projection(m: Model, work: Work) -> Trial:
    """mHC's product of the streams. Adding up the splits is left to whatever reads them."""
    import deep_gemm

    streams = normal(work.rows, STREAMS * m.hidden_size)
    fn = normal(MIX_COEFFICIENTS, STREAMS * m.hidden_size, dtype=torch.float32)
    tiles = -(-work.rows // 64)
    splits = max(1, min(80, deep_gemm.get_num_sms() // tiles))
    out = fn.new_empty(splits, work.rows, MIX_COEFFICIENTS)
    squares = fn.new_empty(splits, work.rows)
    return Trial(
        lambda weight: deep_gemm.tf32_hc_prenorm_gemm(streams, weight, out, squares, splits),
        (fn,),
        lambda _: (out[:, -1].sum(0), fn @ streams[-1].float()),
    )


def torch_projection(m: Model, work: Work) -> Trial:
    def project(weight: Tensor) -> Tensor:
        return streams.float() @ weight.T

    streams = normal(work.rows, STREAMS * m.hidden_size)
    return Trial(project, (normal(MIX_COEFFICIENTS, streams.shape[1], dtype=torch.float32),))


PEERS = [
    Peer("cuBLAS bf16", "bf16 product", cublas),
    Peer("cuBLAS bf16", "FP8 product", cublas),
    Peer("cuBLASLt FP8", "FP8 product", cublas_unscaled, Role.CEILING),
    Peer("Humming W8A8", "FP8 product", partial(humming, 8), threads=6),
    Peer("Humming W8A16", "FP8 product", partial(humming, 16), threads=6),
    Peer("DeepGEMM", "mix projection", deep_gemm_projection, compiles=True),
    Peer("PyTorch", "mix projection", torch_projection, Role.FALLBACK),
]
