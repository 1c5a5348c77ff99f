"""The Python package: vLLM's shapes, and the bits of the server and the command line."""

import gc
import importlib
import json
import math
import pickle
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mock_hub import MODEL, MockHub, address
from PIL import Image
from safetensors.torch import load_file, save
from serving import CHAT, COMPLETIONS, wait_until

SMALL = {"device": "cpu", "threads": 1, "max_model_len": 1024, "kv_cache_memory_bytes": 60_000_000}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def fb(build):
    sys.path.insert(0, str(build / "python"))
    yield importlib.import_module("finback")
    sys.path.remove(str(build / "python"))


@pytest.fixture(scope="module")
def llm(fb, tiny):
    with fb.LLM(tiny, **SMALL) as llm:
        yield llm


@pytest.fixture
def script(build, tmp_path):
    def start(*words, **variables):
        env = {"PYTHONPATH": str(build / "python"), "HOME": str(tmp_path), **variables}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        return subprocess.Popen([sys.executable, *words], env=env, **pipes)

    return start


def printed(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return out


def first(outputs):
    return outputs[0].outputs[0]


def floats(values):
    return np.array(values, np.float32).tobytes()


def test_tokens_and_logprobs_are_the_servers(fb, llm, server):
    sampling = {"n": 2, "seed": 7, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "max_tokens": 12}
    sampling |= {"repetition_penalty": 1.2, "presence_penalty": 0.5, "logit_bias": {300: 4}}
    sampling |= {"logprobs": 3, "prompt_logprobs": 2}
    (output,) = llm.generate("Hello there", fb.SamplingParams(**sampling))
    extra = {"prompt": "Hello there", "return_token_ids": True, "return_tokens_as_token_ids": True}
    choices = server.answer(COMPLETIONS, sampling | extra)["choices"]

    assert (output.prompt, output.seed, output.finished) == ("Hello there", 7, True)
    assert output.prompt_token_ids == choices[0]["prompt_token_ids"]
    for sample, choice in zip(output.outputs, choices, strict=True):
        assert (sample.text, sample.token_ids) == (choice["text"], choice["token_ids"])
        own = [at[id].logprob for id, at in zip(sample.token_ids, sample.logprobs, strict=True)]
        assert floats(own) == floats(choice["logprobs"]["token_logprobs"])
        assert sample.cumulative_logprob == pytest.approx(math.fsum(own))
        for at, theirs in zip(sample.logprobs, choice["logprobs"]["top_logprobs"], strict=True):
            ranked = sorted((each.rank, id) for id, each in at.items() if each.rank)
            assert [rank for rank, _ in ranked] == [1, 2, 3]
            ours = floats([at[id].logprob for _, id in ranked])
            assert ours == floats([theirs[f"token_id:{id}"] for _, id in ranked])
    assert output.prompt_logprobs[0] is None
    for at, theirs in zip(
        output.prompt_logprobs[1:], choices[0]["prompt_logprobs"][1:], strict=True
    ):
        ours = floats([at[int(id)].logprob for id in theirs])
        assert ours == floats([each["logprob"] for each in theirs.values()])
    assert pickle.loads(pickle.dumps(output)) == output


def test_chat_is_the_command_lines(fb, llm, finback, tiny):
    flags = ["--device=cpu", "--seed=5", "--max-tokens=24", "--reasoning-effort=none"]
    expected = subprocess.check_output([finback, "generate", "-m", tiny, *flags, "Hello"])
    params = fb.SamplingParams(seed=5, max_tokens=24)
    sample = first(llm.chat(HELLO, params, chat_template_kwargs={"enable_thinking": False}))
    assert sample.content.encode() + b"\n" == expected
    assert sample.text == sample.content


def test_text_holds_the_reasoning_as_in_vllm(fb, llm):
    tokenizer = llm.get_tokenizer()
    end = tokenizer.convert_tokens_to_ids("</think>")
    params = fb.SamplingParams(seed=1, max_tokens=40, logit_bias={end: 7}, frequency_penalty=2)
    sample = first(llm.chat(HELLO, params))
    assert sample.reasoning
    assert sample.content
    reasoning, *rest = sample.text.split("</think>")
    assert (reasoning, "".join(rest)) == (sample.reasoning, sample.content)

    prompt = tokenizer.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert first(llm.generate(prompt, params)).text == sample.text


def test_each_form_of_a_prompt(fb, llm):
    ids = llm.get_tokenizer()("Hello there").input_ids
    forms = ["Hello there", {"prompt": "Hello there"}, ids, np.array(ids)]
    forms += [fb.TokensPrompt(prompt_token_ids=ids, cache_salt="mine")]
    params = fb.SamplingParams(temperature=0, max_tokens=4)
    outputs = llm.generate(forms, params) + [llm.generate(form, params)[0] for form in forms]
    assert all(each.outputs == outputs[0].outputs for each in outputs)
    assert len({each.request_id for each in outputs}) == 10
    assert llm.generate([]) == llm.chat([]) == []


def test_how_an_answer_ends(fb, llm):
    def run(**more):
        return first(llm.generate("Hello", fb.SamplingParams(seed=2, **more)))

    whole = run()
    assert (len(whole.token_ids), whole.finish_reason, whole.stop_reason) == (16, "length", None)
    token = whole.token_ids[5]
    assert (run(stop_token_ids=[token]).stop_reason, run(detokenize=False).text) == (token, "")
    word = re.findall("[a-z]{2,}", whole.text)[1]
    cut = run(stop=word)
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (
        whole.text.split(word)[0],
        "stop",
        word,
    )
    for limit in None, 4096:
        params = fb.SamplingParams(max_tokens=limit, ignore_eos=True)
        assert len(first(llm.generate([7] * 1020, params)).token_ids) == 4


def test_an_image_in_a_message_or_a_prompt(fb, llm, tiny, server):
    path = tiny / "golden" / "image.png"
    params = fb.SamplingParams(seed=1, max_tokens=4, logprobs=0)
    url = fb.inputs.image_part(path.read_bytes())
    body = {"messages": [{"role": "user", "content": [url]}], "seed": 1, "max_tokens": 4}
    expected = server.answer(CHAT, body | {"return_token_ids": True})["choices"][0]["token_ids"]

    part = {"type": "image_pil", "image_pil": Image.open(path)}
    (chat,) = llm.chat([{"role": "user", "content": [part]}], params)
    assert chat.outputs[0].token_ids == expected
    prompt = re.sub(r"(<[^<]*image[^>]*>)\1+", r"\1", chat.prompt)
    raw = {"prompt": prompt, "multi_modal_data": {"image": Image.open(path)}}
    assert first(llm.generate(raw, params)).logprobs == chat.outputs[0].logprobs
    with pytest.raises(ValueError, match="0 times, expected once for each of 1 images"):
        llm.generate(raw | {"prompt": "Hello"})

    raw["multi_modal_data"] = {"image": path.as_uri()}
    with pytest.raises(ValueError, match="only with allowed_local_media_path"):
        llm.generate(raw)
    with fb.LLM(tiny, **SMALL, allowed_local_media_path=path.parent) as allowing:
        assert first(allowing.generate(raw, params)).token_ids == expected


@pytest.mark.parametrize("kind", ["CUMULATIVE", "DELTA", "FINAL_ONLY"])
def test_stepping(fb, llm, kind):
    params = fb.SamplingParams(n=2, seed=3, max_tokens=30, logprobs=1)
    expected = llm.generate("Hello", params)[0].outputs
    params.output_kind = fb.RequestOutputKind[kind]
    engine, outputs = llm.llm_engine, []
    engine.add_request("kept", "Hello", params)
    engine.add_request("dropped", "Hello", fb.SamplingParams(max_tokens=900))
    with pytest.raises(ValueError, match="still in use"):
        engine.add_request("kept", "Again", params)
    engine.abort_request(["dropped", "unknown"])
    while engine.has_unfinished_requests():
        outputs += engine.step()

    assert {each.request_id for each in outputs} == {"kept"}
    assert [each.finished for each in outputs] == [False] * (len(outputs) - 1) + [True]
    assert engine.step() == []
    for whole in expected:
        seen = [s for each in outputs for s in each.outputs if s.index == whole.index]
        if kind == "DELTA":
            assert "".join(each.text for each in seen) == whole.text
            assert [at for each in seen for at in each.logprobs] == whole.logprobs
        else:
            assert seen[-1] == whole
            assert all(whole.text.startswith(each.text) for each in seen)


def test_threads_share_an_engine(fb, llm):
    def run(seed):
        return first(llm.generate("Hello", fb.SamplingParams(seed=seed), use_tqdm=False))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == [run(seed) for seed in range(8)]


def test_the_engines_seed_and_the_models_defaults(fb, tiny, tmp_path):
    for path in tiny.iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "generation_config.json").write_text('\ufeff{"max_new_tokens": 6, "top_k": null}')

    def run(**keywords):
        outputs = fb.LLM(tmp_path, **SMALL, **keywords).generate(["Hello"] * 2)
        return [each.outputs[0].token_ids for each in outputs]

    gc.collect()
    threads = threading.active_count()
    usual = run(
        trust_remote_code=True, dtype="bfloat16", tensor_parallel_size=1, enforce_eager=True
    )
    assert [len(ids) for ids in usual] == [6, 6]
    assert usual[0] != usual[1]
    assert run(seed=0, tensor_parallel_size=2, host_cache_size=0) == usual != run(seed=1)
    assert len(run(generation_config="vllm")[0]) == 16
    assert threading.active_count() <= threads + 1  # Each was closed. The one is tqdm's.


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dtype": "float16"}, "dtype: found 'float16', but Finback supports only 'auto' or"),
        ({"quantization": "awq"}, "quantization: found 'awq'"),
        ({"hf_overrides": {"rope_theta": 1}}, "hf_overrides: this argument is not supported"),
        ({"max_num_seqs": "many"}, 'max_num_seqs: found "many", expected an integer'),
        ({"model": "/no/such/folder"}, "no such folder"),
    ],
)
def test_refused_settings(fb, tiny, keywords, message):
    with pytest.raises(fb.InvalidInputError, match=message):
        fb.LLM(**{"model": tiny, **keywords})


def test_refused_requests_leave_the_engine_usable(fb, llm, caplog):
    params, form = fb.SamplingParams, fb.StructuredOutputsParams
    cases = {
        "prompt 1: top_p: found 3": lambda: llm.generate(["a", "b"], [params(), params(top_p=3)]),
        "found 1, expected one for each of 2": lambda: llm.generate(["a", "b"], [params()]),
        "maximum context length is 1024": lambda: llm.generate([7] * 1024),
        'min_p: found "nan"': lambda: llm.generate("a", params(min_p=math.nan)),
        "expected SamplingParams": lambda: llm.generate("a", {"max_tokens": 1}),
        "found a bytes": lambda: llm.generate(b"a"),
        "prompt: empty": lambda: llm.generate({"prompt_token_ids": []}),
        "bad_words: this param": lambda: llm.generate("a", params(bad_words=["b"])),
        "regex": lambda: llm.generate("a", params(structured_outputs=form(regex="("))),
        "lora_request: this": lambda: llm.generate("a", lora_request=object()),
        "data.audio: this": lambda: llm.generate({"prompt": "a", "multi_modal_data": {"audio": 1}}),
        "chat_template: this": lambda: llm.chat(HELLO, chat_template="{{ messages }}"),
        "kwargs.date: this": lambda: llm.chat(HELLO, chat_template_kwargs={"date": "today"}),
        r"messages\[0\].role": lambda: llm.chat([{"role": "pilot", "content": "a"}]),
        "add_generation_prompt": lambda: llm.get_tokenizer().apply_chat_template(HELLO),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert first(llm.generate("Hello")).finished()
    assert not caplog.records


def test_a_failed_request_costs_the_others_nothing(fb, tiny, tmp_path, caplog):
    model = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("golden"))
    index = json.loads((model / "model.safetensors.index.json").read_text())
    shard = model / index["weight_map"]["embed.weight"]
    tensors = load_file(shard)
    tensors["embed.weight"][9] = math.nan
    shard.write_bytes(save(tensors))

    with fb.LLM(model, **SMALL) as llm:
        failed, fine = llm.generate([[9], [7]], fb.SamplingParams(max_tokens=2))
    assert (failed.outputs[0].finish_reason, fine.outputs[0].finish_reason) == ("error", "length")
    assert "not finite" in failed.outputs[0].stop_reason
    assert "request 0 failed" in caplog.text


def test_a_closed_engine_says_so(fb, tiny):
    with fb.LLM(tiny, **SMALL) as llm:
        tokenizer = llm.get_tokenizer()
        llm.llm_engine.add_request("unfinished", "Hello", fb.SamplingParams(max_tokens=900))
    for call in lambda: llm.generate("Hello"), lambda: tokenizer.encode("Hello"):
        with pytest.raises(fb.FinbackError, match="the engine is closed"):
            call()


@pytest.fixture
def interruptible():
    """A shell's background jobs ignore SIGINT, and so would their children."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_drops_the_calls_requests(fb, tiny, interruptible):
    def interrupt():
        time.sleep(0.2)  # This thread runs only because the call has released the GIL.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    endless = fb.SamplingParams(max_tokens=None, ignore_eos=True)
    with fb.LLM(tiny, **SMALL, max_num_seqs=2) as llm:
        before = llm.generate("Hello", fb.SamplingParams(seed=1))
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["Hello"] * 5000, endless)  # Hours, which the next call would wait for.
        assert first(llm.generate("Hello", fb.SamplingParams(seed=1))) == first(before)


def test_ctrl_c_stops_a_download(script, tiny, interruptible):
    def stall(handler, content, _):
        handler.reply(200, content[:1000], Content_Length=len(content))
        stalled.append(True)
        release.wait()

    files = {path.name: path.read_bytes() for path in tiny.iterdir() if path.is_file()}
    hub, release, stalled = MockHub(), threading.Event(), []
    hub.publish(files)
    hub.faults = {name: stall for name in files if name.endswith(".safetensors")}
    code = f"import finback\ntry: finback.LLM({MODEL!r}, device='cpu')\n"
    code += f"except KeyboardInterrupt: print(finback.LLM({str(tiny)!r}, **{SMALL}).generate('a'))"
    try:
        with script("-c", code, HF_ENDPOINT=address(hub.front)) as process:
            wait_until(lambda: stalled)
            process.send_signal(signal.SIGINT)
            assert "finished=True" in printed(process)
    finally:
        release.set()
        hub.close()


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("offline_inference", r"(.* -> .*\n){3}[\s\S]+"),
        (
            "structured_output",
            r"(yes|no)\n\d{4}-\d\d-\d\d\n\{'name': .*'coastal': (True|False)\}\n",
        ),
        ("tool_loop", r'(temperature\(\{"city": "\w+"\}\) -> \d+\n)+[\s\S]+'),
    ],
)
def test_examples(script, root, tiny, name, pattern):
    out = printed(script(root / "examples" / f"{name}.py", tiny))
    assert re.fullmatch(pattern, out), out


def test_the_example_batch_file(finback, root, tiny, tmp_path):
    files = ["-i", root / "examples/batch.jsonl", "-o", tmp_path / "out.jsonl"]
    subprocess.run([finback, "batch", "-m", tiny, *files], check=True)
    results = map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())
    assert [each["response"]["status_code"] for each in results] == [200] * 3
