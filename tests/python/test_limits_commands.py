"""The commands refuse what passes a stated limit, in a process with little memory and CPU time."""

import json
import struct
import subprocess

import pytest

MIB = 1 << 20
SMALL = "--device=cpu", "--threads=1", "--kv-cache-memory-bytes=50MB"


@pytest.fixture
def run(finback, caps, tmp_path):
    def start(*words, **options):
        limits = caps(mebibytes=640, cpu_seconds=5)
        command = [finback, *map(str, words)]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, preexec_fn=limits, **options
        )

    return start


@pytest.fixture
def model(tiny, tmp_path):
    """The tiny checkpoint as links, which a test may replace."""
    for file in tiny.iterdir():
        (tmp_path / file.name).symlink_to(file)
    return tmp_path


def write_endless(path, start=b""):
    """A terabyte, of which the disk holds only the start."""
    with path.open("wb") as file:
        file.write(start)
        file.truncate(1 << 40)


def assert_refused(done, words):
    assert done.returncode == 2, done.stderr
    assert words in done.stderr


CONSTRAINTS = [
    ("--ebnf", "#" * (4 * MIB + 1), "limit of 4194304 bytes"),
    ("--json-schema", "[" * MIB, "limit of 256 levels"),
    ("--ebnf", "root ::= " + "(" * MIB, "limit of 256 levels"),
    ("--json-schema", {"$ref": "#"}, "limit of 256 levels"),
    ("--ebnf", 'root ::= "a"{1000001}', "limit of 1000000"),
    ("--json-schema", {"minItems": 1000001}, "limit of 1000000"),
    ("--json-schema", {"pattern": "a.{30}$"}, "too complex"),
    ("--json-schema", {"pattern": "^ba{50000}"}, "limit of 50000 states"),
    ("--json-schema", {"multipleOf": 50001}, "limit of 50000"),
    ("--json-schema", {"dependentRequired": {k: [k * 2] for k in "abcdefghijklmn"}}, "of 4096"),
    ("--json-schema", {"allOf": [{"contains": {"const": n}} for n in range(5)]}, "limit of 4 "),
    ("--json-schema", '{"maximum": 1e401}', "limit of 400 digits"),
    ("--json-schema", {"items": {"enum": [*range(33)]}, "uniqueItems": True}, "up to 32"),
    ("--json-schema", {"pattern": "((a{1000}){1000}){1000}"}, "limit of 67108864 steps"),
]


@pytest.mark.parametrize(("flag", "source", "words"), CONSTRAINTS, ids=range(len(CONSTRAINTS)))
def test_compiling(run, tmp_path, flag, source, words):
    (tmp_path / "source").write_text(source if isinstance(source, str) else json.dumps(source))
    assert_refused(run("grammar", flag, "source"), words)


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ("root ::= root root | .", "limit of 4194304 steps"),
        ('root ::= "a" root "b" | ""', "limit of 64 MiB"),
    ],
)
def test_matching(run, tmp_path, grammar, words):
    (tmp_path / "source").write_text(grammar)
    assert_refused(run("grammar", "--ebnf", "source", "--check", "-", input="a" * 4 * MIB), words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--data-parallel-size=65"], "from 1 to 64"),
        (["--data-parallel-size=16", "--tensor-parallel-size=8"], "found 128, expected 1 to 64"),
        (["--num-speculative-tokens=8"], "from 0 to 7"),
        (["--image=/dev/null"] * 65, "--image: more than 64"),
        (["--image=/dev/zero"], "limit of 536870912 bytes"),
        (["--stop=a"] * 17, "--stop: more than 16"),
        (["--max-model-len=16", "--max-tokens=16"], "maximum context length is 16"),
    ],
)
def test_flags(run, tiny, flags, words):
    assert_refused(run("generate", "-m", tiny, *SMALL, *flags, "Hi"), words)


def test_an_image_is_refused_before_the_model_is_read(run, tmp_path):
    write_endless(tmp_path / "huge.png")
    done = run("generate", "-m", tmp_path, "--image=huge.png", "Hi")
    assert_refused(done, "huge.png: longer than the limit of 536870912 bytes")


@pytest.mark.parametrize(
    ("words", "limit_bytes"),
    [(["tokenize"], 256 * MIB), (["generate", *SMALL], 256 * MIB), (["chat", *SMALL], 32 * MIB)],
)
def test_a_text(run, tiny, words, limit_bytes):
    with open("/dev/zero") as endless:
        assert_refused(run(*words, "-m", tiny, stdin=endless), f"limit of {limit_bytes} bytes")


def test_one_long_word_takes_no_quadratic_time(run, tiny):
    done = run("tokenize", "-m", tiny, input="the" * MIB)
    assert MIB <= len(json.loads(done.stdout)) < 3 * MIB


@pytest.mark.parametrize(
    ("name", "start", "words"),
    [
        ("config.json", b"", "limit of 268435456 bytes"),
        ("tokenizer.json", b"", "limit of 268435456 bytes"),
        ("chat_template.jinja", b"", "limit of 1048576 bytes"),
        ("model-00001-of-00007.safetensors", struct.pack("<Q", 10**8 + 1), "header would take"),
    ],
)
def test_a_models_file(run, model, name, start, words):
    (model / name).unlink(missing_ok=True)
    write_endless(model / name, start)
    assert_refused(run("generate", "-m", model, *SMALL, "Hi"), words)


@pytest.mark.parametrize("name", ["config.json", "model-00001-of-00007.safetensors"])
def test_json_that_would_fill_the_memory(run, model, name):
    text = b"[" + b"{}," * (10 * MIB) + b"{}]"
    (model / name).unlink()
    (model / name).write_bytes(
        text if name == "config.json" else struct.pack("<Q", len(text)) + text
    )
    assert_refused(run("generate", "-m", model, *SMALL, "Hi"), "over the limit of 1048576")


def test_a_batchs_line(run, tiny, tmp_path):
    row = {"custom_id": "next", "url": "/tokenize", "body": {"prompt": "Hi"}}
    with (tmp_path / "in").open("wb") as file:
        file.write(b'{"custom_id": ')
        file.seek(700 * MIB)
        file.write(b"\n" + json.dumps(row).encode())
    done = run("batch", "-m", tiny, *SMALL, "-i", "in", "-o", "-")
    refused, answered = map(json.loads, done.stdout.splitlines())
    assert "line 1: longer than the limit of 33554432 bytes" in refused["error"]["message"]
    assert answered["error"] is None


@pytest.mark.parametrize("capacity_bytes", [1, MIB // 2])
def test_a_stores_capacity(run, tiny, tmp_path, capacity_bytes):
    def generate(store, *flags):
        flags += f"--kv-store={store}", "--host-cache-size=20MB", "--max-model-len=1024"
        flags += "--raw", "--seed=1", "--max-tokens=4"
        done = run("generate", "-m", tiny, *SMALL, *flags, "a b " * 300)
        assert done.returncode == 0, done.stderr
        return done.stdout, sum(entry.stat().st_size for entry in tmp_path.glob(f"{store}/??/*"))

    expected, all_bytes = generate("roomy")
    answer, kept_bytes = generate("small", f"--kv-store-size={capacity_bytes}")
    assert answer == expected
    assert capacity_bytes // 2 <= kept_bytes <= capacity_bytes < all_bytes
