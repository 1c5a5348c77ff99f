"""The other chat formats against transformers, on the released templates that trl collects."""

import json
import random
import shutil
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import pytest
from text_families import BOS, write_family
from text_probe import Json, Refused, mixed_text, open_probe, tool
from transformers import PreTrainedTokenizerFast

HI = {"role": "user", "content": "Hi"}
KNOWN = """smollm2 qwen2 qwen2_base qwen2_5 qwen2_5_v2 qwen2_5_base qwen3 qwen3_v2
    qwen3_instruct_2507 qwen3_instruct_2507_v2 qwen3_thinking_2507
    llama3 llama3_1 llama3_1_v2 llama3_2""".split()  # noqa: SIM905


def template(name: str) -> str:
    file = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return Path(str(file)).read_text("utf-8")


def write_model(name: str, tiny: Path, folder: Path) -> Path:
    write_family("llama3" if name.startswith("llama") else "qwen", tiny, folder)
    (folder / "chat_template.jinja").write_text(template(name), "utf-8")
    return folder


def random_messages(rng: random.Random, oracle: Any) -> list[Json]:
    """Free of added tokens' spellings, which transformers would turn into tokens."""

    def text() -> str:
        made = mixed_text(rng, 8)
        return text() if any(token in made for token in oracle.get_added_vocab()) else made

    roles = rng.choices(["system", "user", "assistant"], [1, 3, 3], k=rng.randint(1, 6))
    messages = [{"role": role, "content": text()} for role in roles]
    for message in messages:
        if message["role"] == "assistant" and rng.random() < 0.5:
            message["reasoning_content"] = text() or "Hm."
        elif message["role"] == "user" and rng.random() < 0.1:
            message["content"] = "<tool_response>1</tool_response>"
    return messages


def compare(build: Path, folder: Path, oracle: Any) -> None:
    rng = random.Random(5)
    with open_probe(build, folder) as probe:
        for _ in range(150):
            messages = random_messages(rng, oracle)
            thinking = rng.random() < 0.5
            prefix = messages[-1]["role"] == "assistant" and rng.random() < 0.5
            if prefix:
                messages[-1].update(content=rng.choice(["It is", "It is \n"]), prefix=True)
            expected = oracle.apply_chat_template(
                messages,
                add_generation_prompt=not prefix,
                continue_final_message=prefix,
                enable_thinking=thinking,
                date_string="26 Jul 2024",
            )["input_ids"]
            ids = probe.render(messages=messages, reasoning_effort=None if thinking else "none")
            assert probe.decode(ids) == oracle.decode(expected)
            assert ids == expected


def test_smollm2(build: Path, smollm2_text: Path) -> None:
    # Not AutoTokenizer: in transformers 5 it drops the Digits step of this tokenizer.json.
    oracle = PreTrainedTokenizerFast.from_pretrained(smollm2_text)
    compare(build, smollm2_text, oracle)
    with open_probe(build, smollm2_text) as probe:
        reply = probe.call("render", messages=[{"role": "user", "content": "<|im_end|>"}])
    assert reply["end_token"] == oracle.eos_token_id
    assert reply["ids"].count(oracle.eos_token_id) == 2


@pytest.mark.parametrize("name", KNOWN)
def test_a_known_template(build: Path, tiny: Path, tmp_path: Path, name: str) -> None:
    write_model(name, tiny, tmp_path)
    oracle = PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_file=str(tmp_path / "tokenizer.json"), chat_template=template(name), bos_token=BOS
    )
    compare(build, tmp_path, oracle)


def test_qwen3_reasoning_in_and_out(build: Path, tiny: Path, tmp_path: Path) -> None:
    inline = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes"}
    apart = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}
    with open_probe(build, write_model("qwen3", tiny, tmp_path)) as probe:
        for rest in ([], [HI]):
            ids = probe.render(messages=[HI, inline, *rest])
            assert ids == probe.render(messages=[HI, apart, *rest])
        for output, reasoning in [(inline["content"], "Hm."), ("Yes", "")]:
            steps = probe.call("parse", messages=[HI], ids=probe.encode(output))["steps"]
            for kind, text in [("reasoning", reasoning), ("content", "Yes")]:
                assert "".join(d[2] for step in steps for d in step if d[0] == kind) == text


def test_a_template_as_people_save_it(build: Path, tiny: Path, tmp_path: Path) -> None:
    file = write_model("smollm2", tiny, tmp_path) / "chat_template.jinja"
    jinja = template("smollm2").replace("SmolLM", "Otter")
    with open_probe(build, tmp_path) as probe:
        file.write_bytes(b"\xef\xbb\xbf" + (jinja + "\n").replace("\n", "\r\n").encode())
        ids = probe.render(messages=[HI])
        assert "assistant named Otter" in probe.decode(ids)
        file.unlink()
        listed = [{"name": "rag", "template": "?"}, {"name": "default", "template": jinja}]
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
        assert probe.render(messages=[HI]) == ids


@pytest.mark.parametrize("name", ["gemma", "smollm3", "qwen3_5_think", "olmo3_instruct", "llama3"])
def test_an_unknown_template_suggests_raw(
    build: Path, tiny: Path, tmp_path: Path, name: str
) -> None:
    write_family("qwen", tiny, tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template(name), "utf-8")
    with open_probe(build, tmp_path) as probe, pytest.raises(Refused, match="--raw"):
        probe.render(messages=[HI])


def test_no_template_and_no_tools(build: Path, smollm2_text: Path, tmp_path: Path) -> None:
    with open_probe(build, smollm2_text) as probe:
        with pytest.raises(Refused, match="tools are not supported with the ChatML"):
            probe.render(messages=[HI], tools=[tool("f")])
        with pytest.raises(Refused, match=r"messages\[1\]: tool calls, tool results"):
            probe.render(messages=[HI, {"role": "tool", "content": "1"}])
        shutil.copy(smollm2_text / "tokenizer.json", tmp_path)
        probe.call("open", folder=str(tmp_path))
        with pytest.raises(Refused, match="no chat template; use --raw"):
            probe.render(messages=[HI])


@pytest.mark.parametrize("name", ["deepseekv4_1_flash", "deepseekv4_1_flash_1017"])
def test_deepseek_with_a_template(build: Path, tiny: Path, tmp_path: Path, name: str) -> None:
    shutil.copy(tiny / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(template(name), "utf-8")
    with open_probe(build, tmp_path) as probe, open_probe(build, tiny) as without:
        assert probe.render(messages=[HI]) == without.render(messages=[HI])
