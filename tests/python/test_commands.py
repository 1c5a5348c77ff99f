"""generate, chat, tokenize, pull and plan, as a user runs them."""

import json
import os
import pty
import re
import signal
import subprocess
import termios

import jsonschema
import pytest
from serving import CHAT, COMPLETIONS, ask
from tokenizers import Tokenizer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOM = b"\xef\xbb\xbf"
SMALL = ["--device=cpu", "--max-model-len=2048"]


@pytest.fixture
def run(finback):
    def command(*words, stdin=b"", status=0):
        done = subprocess.run([finback, *map(str, words)], input=stdin, capture_output=True)
        assert done.returncode == status, done.stderr.decode()
        return done.stdout.decode(), done.stderr.decode()

    return command


@pytest.fixture
def generate(run, tiny):
    return lambda *words, **more: run("generate", "-m", tiny, *SMALL, *words, **more)


def test_smollm2_answers_and_remembers(run):
    greedy = ["-m", SMOLLM2, "--temperature=0", "--max-tokens=12"]
    assert "Paris" in run("generate", *greedy, "What is the capital of France?")[0]
    said = b"My name is Ann.\r\n\r\nWhat is my name?\r\n"
    assert "Ann" in run("chat", *greedy, stdin=said)[0].splitlines()[-1]


def test_generate_gives_the_servers_answer(generate, server):
    sampling = {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 7}
    sampling |= {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": -0.2}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in sampling.items()]

    text = server.answer(COMPLETIONS, ask(COMPLETIONS, "Once", 20, **sampling))["choices"][0][
        "text"
    ]
    assert generate("--raw", "--max-tokens=20", *flags, "Once")[0] == text + "\n"
    assert generate("--raw", "--max-tokens=20", *flags, stdin=BOM + b"Once")[0] == text + "\n"

    body = ask(CHAT, "Hi", 20, reasoning_effort="low", **sampling)
    body["messages"].insert(0, {"role": "system", "content": "Be brief."})
    message = server.answer(CHAT, body)["choices"][0]["message"]
    out, log = generate(
        "--max-tokens=20", "--system=Be brief.", "--reasoning-effort=low", *flags, "Hi"
    )
    assert out == message["content"] + "\n"
    assert log.startswith(message["reasoning_content"])


def test_the_reported_seed_repeats_the_answer(generate):
    first, log = generate("--raw", "--ignore-eos", "--max-tokens=20", "Once")
    seed = re.search(r"cut off at the limit; seed (\d+)", log)[1]
    assert generate("--raw", "--ignore-eos", "--max-tokens=20", "--seed", seed, "Once")[0] == first


def test_constraints(generate, tmp_path):
    plain = ["--reasoning-effort=none", "--seed=1", "--max-tokens=200", "Go"]
    schema = {"type": "array", "items": {"enum": ["é", 1]}, "minItems": 2, "maxItems": 3}
    (tmp_path / "clean").write_text(json.dumps(schema))
    (tmp_path / "saved").write_bytes(
        BOM + json.dumps(schema, indent=2).replace("\n", "\r\n").encode()
    )
    (tmp_path / "grammar").write_bytes(
        BOM + b'root ::= "(" root ")"\r\n  | "x"\r\n'.replace(b"\r\n  ", b" ")
    )

    answer = generate("--json-schema", tmp_path / "clean", *plain)[0]
    jsonschema.validate(json.loads(answer), schema)
    assert generate("--json-schema", tmp_path / "saved", *plain)[0] == answer
    assert re.fullmatch(r"\d{3}-[a-c]\n", generate("--regex", r"[0-9]{3}-[a-c]", *plain)[0])
    assert re.fullmatch(r"\(*x\)*\n", generate("--ebnf", tmp_path / "grammar", *plain)[0])
    assert generate("--regex", "one two", "--stop", " t", *plain)[0] == "one\n"


def test_ctrl_c_ends_an_answer(finback, tiny):
    command = [finback, "generate", "-m", tiny, "--device=cpu", "--raw", "--ignore-eos", "Once"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert process.stdout.read().endswith(b"\n")
    assert process.returncode == 130


def test_chat_reads_lines_as_people_save_them(run, tiny):
    command = ["chat", "-m", tiny, "--device=cpu", "--max-model-len=256", "--max-tokens=8"]
    command += ["--reasoning-effort=none", "--seed=1"]
    clean = run(*command, stdin=b"Hi\nAgain\n")[0]
    assert run(*command, stdin=BOM + b"Hi\r\n\r\nAgain")[0] == clean
    assert run(*command, stdin=b"Hi\nAgain\0 and again\n")[0] != clean


def test_chat_in_a_terminal_survives_a_message_that_is_too_long(finback, tiny):
    ours, theirs = pty.openpty()
    command = [finback, "chat", "-m", tiny, "--device=cpu", "--max-model-len=64"]
    command += ["--reasoning-effort=none", "--regex=hello"]

    def read_until(text):
        seen = b""
        while text not in seen or not seen.endswith(b"> "):
            seen += os.read(ours, 4096)
        return seen

    modes = termios.tcgetattr(ours)
    terminal = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "start_new_session": True}
    with subprocess.Popen(command, **terminal) as process:
        os.close(theirs)
        read_until(b"Ctrl-D")
        os.write(ours, b"Hi\r")
        first = re.search(rb"\[(\d+) prompt", read_until(b"hello"))[1]
        os.write(ours, b"x y " * 60 + b"\r")
        read_until(b"maximum context length is 64")
        os.write(ours, b"/clear\r")
        read_until(b"clear")
        os.write(ours, b"Hi\r")
        assert re.search(rb"\[(\d+) prompt", read_until(b"hello"))[1] == first
        process.terminate()
    assert termios.tcgetattr(ours) == modes
    os.close(ours)


def test_tokenize(run, tiny):
    text = "Otter 🦦 <｜User｜>\r\n\0 12345"
    ids = Tokenizer.from_file(str(tiny / "tokenizer.json")).encode(text).ids
    assert json.loads(run("tokenize", "-m", tiny, stdin=text.encode())[0]) == ids
    assert run("tokenize", "-m", tiny, "--decode", json.dumps(ids))[0] == text
    assert run("tokenize", "-m", tiny, "")[0] == "[]\n"
    prompt = run("tokenize", "-m", tiny, "--chat", "Hi")[0]
    assert run("tokenize", "-m", tiny, "--decode", prompt)[0].endswith("Hi<｜Assistant｜><think>")


def test_pull_and_plan(run, tiny):
    folder = run("pull", SMOLLM2)[0].strip()
    size = os.path.getsize(f"{folder}/model.safetensors")
    plan = json.loads(run("plan", "--json", "--device=cpu", SMOLLM2)[0])
    assert (plan["fits"], plan["download_bytes"], plan["max_model_len"]) == (True, 0, 8192)
    assert plan["weight_bytes"] == pytest.approx(size, rel=0.01)
    table = run("plan", "-m", tiny, "--device=cpu", "--kv-cache-memory-bytes=900TB", status=1)[0]
    assert re.search(r"Fits +no: \w", table)


def test_the_host_tier_can_be_left_out(run, tiny):
    def planned(*flags):
        plan = run("plan", tiny, "--json", "--gpu=h100", *flags)[0]
        return json.loads(plan)["host_cache_bytes"]

    assert planned("--host-cache-size=0") == 0 < planned("--host-cache-size=9MB") < planned()


@pytest.mark.parametrize(
    ("words", "stdin", "message"),
    [
        (["generate"], b"", "the prompt is empty"),
        (["generate", "a", "b"], b"", "one argument"),
        (["generate"], b"caf\xe9", "not UTF-8"),
        (["generate"], "Hi".encode("utf-16"), "UTF-16"),
        (["generate", "--temperature=hot", "a"], b"", '--temperature: found "hot"'),
        (["generate", "--top-p=0", "a"], b"", "--top-p"),
        (["generate", "--max-tokens=-1", "a"], b"", "--max-tokens"),
        (["generate", "--stop=", "a"], b"", "--stop"),
        (["generate", "--reasoning-effort=lots", "a"], b"", '"lots"'),
        (["generate", "--raw", "--system=x", "a"], b"", "--raw"),
        (["generate", "--regex=(", "a"], b"", "regex: line 1, column 2"),
        (["generate", "--json-schema=/none", "a"], b"", "/none"),
        (["generate", "--device=tpu", "a"], b"", "auto, cpu or cuda"),
        (["generate", "--max-model-len=16", "a"], b"", "maximum context length is 16"),
        (["generate", "--colour", "a"], b"", "--colour"),
        (["chat", "extra"], b"", "Too many arguments"),
        (["tokenize", "--decode", "[1, x]"], b"", "item 1"),
        (["tokenize", "--decode", "[70000]"], b"", "70000"),
        (["plan", "another"], b"", "one model"),
        (["batch", "-i", "x"], b"", "-o FILE"),
        (["serve", "--port=70000"], b"", "--port"),
        (["serve", "--api-key="], b"", "--api-key"),
        (["frobnicate"], b"", "not a command"),
    ],
)
def test_bad_input_is_named(run, tiny, words, stdin, message):
    out, log = run(words[0], "-m", tiny, *words[1:], stdin=stdin, status=2)
    assert message in log
    assert out == ""
