"""Times the real-size vision encoder on a GPU, beside the same encoder in PyTorch.

    python bench/vision.py build/tests/time_vision

Both have random bf16 weights, and go from pixels on the host to embeddings on the GPU.
PyTorch runs eagerly, with each of its fused attention kernels.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

BLOCKS, DIM, HEADS, HIDDEN, MODEL_DIM, PATCH, CELL = 32, 1024, 16, 2816, 5120, 14, 3
CANVASES = [(546, 546), (1008, 756), (1512, 1134)]  # The smallest, and up to the largest.
FUSED = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(DIM, 1e-6), nn.RMSNorm(DIM, 1e-6)
        self.wqkv, self.wo = nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM)
        self.w1, self.w2 = nn.Linear(DIM, 2 * HIDDEN, False), nn.Linear(HIDDEN, DIM, False)

    def forward(self, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        qkv = self.wqkv(self.norm1(x)).view(1, len(x), 3 * HEADS, -1)
        qk, v = qkv[:, :, : 2 * HEADS], qkv[:, :, 2 * HEADS :]
        q, k = torch.addcmul(qk * cos, qk.roll(DIM // HEADS // 2, -1), signed_sin).chunk(2, 2)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        heads = functional.scaled_dot_product_attention(q, k, v)
        x = x + self.wo(heads.transpose(1, 2).reshape(x.shape))
        gate, value = self.w1(self.norm2(x)).chunk(2, -1)
        out: Tensor = x + self.w2(functional.silu(gate) * value)
        return out


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Linear(3 * PATCH**2, DIM), nn.RMSNorm(DIM, 1e-6)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.aligner = nn.Sequential(
            nn.Linear(CELL**2 * DIM, MODEL_DIM), nn.GELU(), nn.Linear(MODEL_DIM, MODEL_DIM)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        rows, cols, rates = len(pixels) // PATCH, pixels.shape[1] // PATCH, DIM // HEADS // 4
        patches = pixels.cuda().view(rows, PATCH, cols, PATCH, 3).permute(0, 2, 4, 1, 3)
        x = self.embed(((patches.reshape(rows * cols, -1) / 255 - 0.5) / 0.5).bfloat16())
        places = torch.cartesian_prod(torch.arange(rows), torch.arange(cols))
        angles = (places[..., None] * 10000 ** (-torch.arange(rates) / rates)).flatten(1)[:, None]
        cos = torch.cat([angles.cos(), angles.cos()], -1).bfloat16()
        signed_sin = torch.cat([-angles.sin(), angles.sin()], -1).bfloat16()
        for block in self.blocks:
            x = block(x, cos, signed_sin)
        grid = self.norm(x).view(rows // CELL, CELL, cols // CELL, CELL, DIM)
        out: Tensor = self.aligner(grid.permute(0, 2, 4, 1, 3).reshape(-1, CELL**2 * DIM))
        return out


def torch_ms(encoder: Encoder, attention: SDPBackend, width: int, height: int) -> float:
    pixels = torch.randint(256, (height, width, 3), dtype=torch.uint8, device="cpu").pin_memory()
    times = []
    with torch.inference_mode(), sdpa_kernel(attention):
        for _ in range(11):
            start = time.perf_counter()
            encoder(pixels)
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def write_config(folder: Path) -> None:
    """The release's encoder, before a small text model of the release's width."""
    config = json.loads((Path(__file__).parents[1] / "tests/data/tiny/config.json").read_text())
    config["text_config"]["hidden_size"] = MODEL_DIM
    config["vision_config"].update(
        num_hidden_layers=BLOCKS,
        hidden_size=DIM,
        num_attention_heads=HEADS,
        intermediate_size=HIDDEN,
        max_image_tokens=1024,
    )
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.set_default_device("cuda")
    encoder = Encoder().bfloat16()
    torch.cuda.synchronize()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder))
        for width, height in CANVASES:
            command = [sys.argv[1], folder, str(width), str(height)]
            ours, profile = subprocess.check_output(command, text=True).split("\n", 1)
            peers = [
                f"{name} {torch_ms(encoder, kernel, width, height):.2f} ms"
                for name, kernel in FUSED.items()
            ]
            print(f"{width} x {height}: Finback {ours} ms; PyTorch with {', '.join(peers)}")
            print(profile, flush=True)


if __name__ == "__main__":
    main()
