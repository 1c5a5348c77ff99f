"""Tokenizers of the Llama 3 and Qwen kinds: their pipelines, over another model's vocabulary."""

import json
from pathlib import Path

from text_probe import Json
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BOS = "<|begin_of_text|>"


def write_family(family: str, source: Path, folder: Path) -> Path:
    """Writes the tokenizer.json of "llama3" or "qwen" into the folder, from the one in source."""
    file: Json = json.loads((source / "tokenizer.json").read_bytes())
    file["model"]["ignore_merges"] = family == "llama3"
    # Without some merges, a token is out of their reach, and ignore_merges matters.
    del file["model"]["merges"][2000::50]
    tokenizer = Tokenizer.from_str(json.dumps(file))
    pattern = LLAMA3_PATTERN if family == "llama3" else LLAMA3_PATTERN.replace("{1,3}", "")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    if family == "llama3":
        tokenizer.add_special_tokens(
            [BOS, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
        )
        framing = processors.TemplateProcessing(
            f"{BOS} $A", special_tokens=[(BOS, tokenizer.token_to_id(BOS))]
        )
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), framing])
    else:
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        tokenizer.add_tokens([AddedToken(t, normalized=False) for t in ("<think>", "</think>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
