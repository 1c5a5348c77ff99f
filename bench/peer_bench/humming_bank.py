"""Seeded matrices with a power-of-two scale for every 32 values, as Humming runs them."""

import json
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .trial import FP8, integers, normal

E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
BLOCK = 32
INPUT_TYPES = {8: "float8e4m3", 16: "bfloat16"}


class Bank:
    """`count` FP8 or MXFP4 matrices, for inputs of `input_bits`."""

    def __init__(self, weight_bits: int, input_bits: int, count: int, outputs: int, inputs: int):
        from humming.layer import HummingLayer

        if weight_bits == 8:
            self.values = normal(count, outputs, inputs, dtype=FP8)
        else:
            self.values = integers(0, 256, count, outputs, inputs // 2)
        self.exponents = integers(117, 121, count, outputs, inputs // BLOCK)
        with self.values.device:
            self.layer = HummingLayer(
                outputs,
                inputs,
                weight_config={
                    "dtype": "float8e4m3" if weight_bits == 8 else "float4e2m1",
                    "group_size": BLOCK,
                    "scale_dtype": "float8e8m0",
                },
                input_config={"dtype": INPUT_TYPES[input_bits]},
                num_experts=count if count > 1 else None,
                torch_dtype=torch.bfloat16,
            )
        self.layer.weight.data.view(torch.uint8).copy_(self.values.view(torch.uint8).squeeze(0))
        self.layer.weight_scale.data.view(torch.uint8).copy_(self.exponents.squeeze(0))
        self.layer.transform()
        self.tensors = (self.layer.weight.data, self.layer.weight_scale.data)

    def matrix(self, index: int) -> Tensor:
        """One of the matrices, decoded by PyTorch."""
        values = self.values[index]
        if values.dtype == torch.uint8:
            codes = torch.stack([values & 15, values >> 4], -1).flatten(1)
            values = torch.tensor(E2M1, device=values.device)[codes.int()]
        scales = torch.exp2(self.exponents[index].float() - 127)
        return values.float() * scales.repeat_interleave(BLOCK, -1)

    def input_of(self, x: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
        """x as the product takes it, and its scale for each row."""
        from humming.forward import may_process_input

        values, _, scales = may_process_input(self.layer.humming_config, x, **options)
        return values, scales

    def tuning(self, layout: str, rows: int) -> dict[str, Any]:
        from humming.tune import get_heuristics_config

        return dict(get_heuristics_config(self.layer.humming_config, rows, gemm_type=layout))

    def product(self, layout: str, tuning: dict[str, Any], **routing: Any) -> Callable[..., Tensor]:
        """A function of the input, the weight, the weight's scales, and `input_scale`."""
        from humming.forward import humming_forward

        return partial(
            humming_forward,
            self.layer.humming_config,
            weight_scale_2=getattr(self.layer, "weight_scale_2", None),
            locks=self.layer.locks,
            compute_config=json.dumps({"gemm_type": layout}),
            tuning_config=json.dumps(tuning),
            **routing,
        )


made_banks = cache(Bank)
making_bank = threading.Lock()


def bank_of(*sizes: int) -> Bank:
    with making_bank:
        return made_banks(*sizes)
