"""Times loading a checkpoint from the page cache.

    python bench/load.py build/finback [--layers 20] [--folder DIR] [FLAGS FOR FINBACK]

Writes rank8's first layers with random weights, 1.1 GB each, and deletes them afterwards.
Engram's tables are left out, since they stay on the host.
"""

import argparse
import json
import math
import random
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Tensors = dict[str, tuple[str, list[int]]]
BLOCK_BYTES = 1 << 22
ITEM_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1}


def block_of(values: range) -> bytes:
    table = bytes(values[i % len(values)] for i in range(256))
    return random.Random(0).randbytes(BLOCK_BYTES).translate(table)


# Bytes that are small, finite numbers in each type.
BLOCKS = dict.fromkeys(["F32", "BF16", "F8_E4M3"], block_of(range(0x38, 0x3D))) | {
    "F8_E8M0": block_of(range(115, 119)),
    "I8": block_of(range(256)),
}


def layer_tensors(c: dict[str, Any], layer: int) -> Tensors:
    dim, hidden, q_rank = c["hidden_size"], c["moe_intermediate_size"], c["q_lora_rank"]
    heads, head, groups = c["num_attention_heads"], c["head_dim"], c["o_groups"]
    experts, low = c["n_routed_experts"], groups * c["o_lora_rank"]
    expert = {"w1": (hidden, dim), "w2": (dim, hidden), "w3": (hidden, dim)}
    fp8 = {f"ffn.shared_experts.{name}": shape for name, shape in expert.items()} | {
        "attn.wq_a": (q_rank, dim),
        "attn.wq_b": (heads * head, q_rank),
        "attn.wkv": (head, dim),
        "attn.wo_a": (low, heads * head // groups),
        "attn.wo_b": (dim, low),
    }
    bf16 = {"attn.kv_norm": [head], "attn.q_norm": [q_rank], "ffn.gate": [experts, dim]}
    f32 = {"attn.attn_sink": [heads], "ffn.gate.bias": [experts]}
    for part in ("attn", "ffn"):
        bf16[f"{part}_norm"] = [dim]
        f32 |= {f"hc_{part}_fn": [24, 4 * dim], f"hc_{part}_base": [24], f"hc_{part}_scale": [3]}
    if layer in c["kv_source_layer_ids"]:
        bf16 |= {f"attn.compressor.{name}": [head, dim] for name in ("wkv", "wgate")}
        bf16 |= {"attn.compressor.norm": [head], "attn.indexer.k_norm": [c["index_head_dim"]]}
        bf16["attn.indexer.wk"] = [c["index_head_dim"], head]
        bf16["attn.indexer.weights_proj"] = [c["index_n_heads"], dim]
        fp8["attn.indexer.wq_b"] = (c["index_n_heads"] * c["index_head_dim"], q_rank)

    tensors: Tensors = {name: ("F32", shape) for name, shape in f32.items()}
    tensors |= {f"{name}.weight": ("BF16", shape) for name, shape in bf16.items()}
    for name, (rows, cols) in fp8.items():
        tensors[f"{name}.weight"] = ("F8_E4M3", [rows, cols])
        tensors[f"{name}.scale"] = ("F8_E8M0", [rows // 32, cols // 32])
    for index in range(experts):
        for name, (rows, cols) in expert.items():
            tensors[f"ffn.experts.{index}.{name}.weight"] = ("I8", [rows, cols // 2])
            tensors[f"ffn.experts.{index}.{name}.scale"] = ("F8_E8M0", [rows, cols // 32])
    return {f"layers.{layer}.{name}": tensor for name, tensor in tensors.items()}


def write_shard(path: Path, tensors: Tensors) -> None:
    header: dict[str, Any] = {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + ITEM_BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for entry in header.values():
            start, end = entry["data_offsets"]
            for at in range(start, end, BLOCK_BYTES):
                file.write(memoryview(BLOCKS[entry["dtype"]])[: end - at])


def write_checkpoint(folder: Path, layers: int) -> None:
    config = json.loads((Path(__file__).parent / "rank8" / "config.json").read_text())
    c = config["text_config"]
    sources = [layer for layer in c["kv_source_layer_ids"] if layer < layers]
    c |= {
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": 0,
        "compress_ratios": c["compress_ratios"][:layers],
        "kv_source_layer_ids": sources,
        "index_source_layer_ids": sources,
        "candidate_source_layer_id": sources[-1],
        "engram_layer_ids": [],
        "engram_num_embeddings": [],
    }
    table = ("BF16", [c["vocab_size"], c["hidden_size"]])
    shards: list[Tensors] = [
        {"embed.weight": table},
        {"head.weight": table, "norm.weight": ("BF16", [c["hidden_size"]])},
        *(layer_tensors(c, layer) for layer in range(layers)),
    ]
    names = [f"model-{index}.safetensors" for index in range(len(shards))]
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_shard, [folder / name for name in names], shards))
    places = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Path(__file__).parents[1] / "tests" / "data" / "tiny" / "tokenizer.json"
    (folder / "tokenizer.json").write_bytes(tokenizer.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finback")
    parser.add_argument("--layers", type=int, default=20, choices=range(3, 21), metavar="3..20")
    parser.add_argument("--folder", help="where to write the checkpoint")
    args, flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        write_checkpoint(Path(folder), args.layers)
        command = [args.finback, "bench", "-m", folder, *flags, "--steps", "1", "decode"]
        for _ in range(2):
            subprocess.run([*command, "--batch", "1", "--context", "128"], check=True)


if __name__ == "__main__":
    main()
