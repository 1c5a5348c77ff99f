"""A checkpoint with the release's tensors, in sparse files that take almost no disk."""

import csv
import itertools
import json
import shutil
import struct
from collections import defaultdict
from pathlib import Path

ELEMENT_BYTES = {"F32": 4, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1}


def numbers(text: str) -> list[int | None]:
    """Reads "-", "1,14" or "0-39"."""
    if text == "-":
        return [None]
    spans = [part.split("-") for part in text.split(",")]
    return [n for span in spans for n in range(int(span[0]), int(span[-1]) + 1)]


def write_shard(path: Path, tensors: list[tuple[str, str, list[int], int]]) -> None:
    header, end = {}, 0
    for name, dtype, shape, size in sorted(tensors, key=lambda t: -ELEMENT_BYTES[t[1]]):
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def write_sparse_release(description: Path, folder: Path) -> None:
    """`description` is the folder that has the release's tensors.tsv and config.json."""
    shards = defaultdict(list)
    for row in csv.DictReader((description / "tensors.tsv").open(), delimiter="\t"):
        shape = [int(size) for size in row["shape"].split(",")]
        size = int(row["bytes"]) // int(row["count"])
        for n, e in itertools.product(numbers(row["n"]), numbers(row["e"])):
            tensor = row["name"].format(n=n, e=e), row["dtype"], shape, size
            shards[f"model-{n}.safetensors"].append(tensor)
    for shard, tensors in shards.items():
        write_shard(folder / shard, tensors)
    weight_map = {tensor[0]: shard for shard, tensors in shards.items() for tensor in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    shutil.copyfile(description / "config.json", folder / "config.json")
