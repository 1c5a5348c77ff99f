"""The dense family against transformers.

The measure is the mean distance of tokens' log-probabilities from those of transformers in fp32.
Ours may be 1.5 times that of transformers in bf16.
"""

import json
import random
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about rain.",
    "What is 17 * 23? Show your steps.",
    "Fix this:\n```python\ndef add(a, b):\n\treturn a - b\n```",
    "Translate to English: Où est la gare, s'il vous plaît ?",
    "请用一句话介绍北京。",
    "Привет! Как дела?",
    "مرحبا، ما اسمك؟",
    "🙂🙃 What do these mean? 👩‍👩‍👧",
    'Give JSON like {"name": "Ada", "born": 1815} for Alan Turing.',
    "   spaces before,\r\n\r\nblank lines, and after   ",
    "SELECT name FROM users WHERE id = 7; -- explain",
    "Simplify $\\frac{x^2 - 1}{x + 1}$.",
    "?",
    "I'VE SAID IT'S URGENT!!! Call +1 (555) 010-0199 by 09:30.",
    "Sum up: " + " ".join(f"On day {n} the river rose {n * 7 % 11} cm." for n in range(12)),
]
CONVERSATIONS = [[("user", question)] for question in QUESTIONS] + [
    [("system", "You are a pirate."), ("user", "How is the weather?")],
    [("system", ""), ("user", "Name three fruits.")],
    [("user", "My name is Sam."), ("assistant", "Hello, Sam!"), ("user", "What is my name?")],
    [("system", "Be brief."), ("user", "1 + 1?"), ("assistant", "2"), ("user", "And doubled?")],
]

SIZES = {
    "vocab_size": 512,
    "hidden_size": 192,
    "intermediate_size": 352,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
FAMILIES = {
    "llama": {"head_dim": 64, "attention_bias": True, "rope_parameters": LLAMA3_ROPE},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 128, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
}


def run_batch(finback, model, device, url, bodies, folder):
    requests, results = folder / "requests.jsonl", folder / "results.jsonl"
    common = {"seed": 1, "return_token_ids": True, "ignore_eos": True}
    lines = [
        {"custom_id": str(i), "method": "POST", "url": url, "body": common | body}
        for i, body in enumerate(bodies)
    ]
    requests.write_text("".join(json.dumps(line) + "\n" for line in lines))
    results.unlink(missing_ok=True)
    command = [finback, "batch", "-m", model, "--device", device, "-i", requests, "-o", results]
    subprocess.run([*command, "--max-model-len", "2048"], check=True)
    answers = {int(line["custom_id"]): line for line in map(json.loads, results.open())}
    return [answers[i]["response"]["body"] for i in range(len(bodies))]


def their_logprobs(folder, dtype, sequences):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    parts = []
    with torch.inference_mode():
        for ids in map(torch.tensor, sequences):
            logprobs = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
            parts.append(logprobs.gather(1, ids[1:, None])[:, 0])
    return torch.cat(parts)


def assert_as_close_as_bf16(finback, model, device, prompts, folder):
    """Over each prompt's tokens, and those that we sample after it."""
    bodies = [{"prompt": ids, "max_tokens": 12, "echo": True, "logprobs": 0} for ids in prompts]
    replies = run_batch(finback, model, device, "/v1/completions", bodies, folder)
    choices = [reply["choices"][0] for reply in replies]
    sequences = [ids + choice["token_ids"] for ids, choice in zip(prompts, choices, strict=True)]
    ours = torch.tensor([x for choice in choices for x in choice["logprobs"]["token_logprobs"][1:]])
    exact = their_logprobs(model, torch.float32, sequences)
    our_error = (ours - exact).abs().mean()
    their_error = (their_logprobs(model, torch.bfloat16, sequences) - exact).abs().mean()
    print(f"{len(ours)} tokens: ours {our_error:.4f}, transformers in bf16 {their_error:.4f}")
    assert our_error <= 1.5 * their_error


def write_seeded(family, tiny, folder):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 1:  # Norms and biases start as ones and zeros, which would hide faults.
            weight.data += 0.3 * torch.randn_like(weight)
    model.bfloat16().save_pretrained(folder)
    shutil.copy(tiny / "tokenizer.json", folder)
    return folder


def seeded_prompts():
    """To both sides of a page's end, and past that of attention's first segment."""
    rng = random.Random(0)
    return [rng.choices(range(512), k=count) for count in [1, 9, 120, 129, 300, 1020]]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("family", FAMILIES)
def test_seeded_checkpoints(finback, tiny, tmp_path, family, device):
    if device == "cuda" and not any(Path("/dev").glob("nvidia[0-9]*")):
        pytest.skip("no GPU")
    model = write_seeded(family, tiny, tmp_path / family)
    assert_as_close_as_bf16(finback, model, device, seeded_prompts(), tmp_path)


def test_smollm2(finback, tmp_path):
    model = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(model)
    chats = [[{"role": role, "content": text} for role, text in turns] for turns in CONVERSATIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    bodies = [{"messages": chat, "max_tokens": 8, "temperature": 0} for chat in chats]
    replies = run_batch(finback, model, "cpu", "/v1/chat/completions", bodies, tmp_path)
    assert [reply["prompt_token_ids"] for reply in replies] == prompts
    assert "Paris" in replies[0]["choices"][0]["message"]["content"]
    for question in QUESTIONS:
        ids = subprocess.check_output([finback, "tokenize", "-m", model], input=question.encode())
        assert json.loads(ids) == tokenizer.encode(question)
    assert_as_close_as_bf16(finback, model, "cpu", prompts, tmp_path)
