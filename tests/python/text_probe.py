"""The Python end of tests/text/probe.c, and what the tests of src/text share."""

import json
import random
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Json = dict[str, Any]

MODEL = "DeepSeek-V4.1-Flash"

# Text that sits on the edges of the split patterns and of the chat formats.
WORDS = (
    "the The THE otter don't I'M we'Re they'll 'ſ naïve e\u0301\u0323 \u0301 Straße "
    "привет مرحبا שלום नमस्ते สวัสดี 你好，世界 こんにちは カタカナー 한국어 "
    "\u1112\u1161 \uac00\u11a7 1 42 12345 3.14 ٣٤٥٦ ² Ⅻ ① 🦦 👩\u200d👧 🇯🇵 𠮷 € ± … — "
    'x=f(a,b); #include .method @user __init__ -> // /* ``` {"a":[1]} \\n " \' < </ > '
    "<think> </think> ｜DSML｜ <｜User｜> <｜Assistant｜> <｜ref｜> <｜/box｜> <|im_end|>"
)
FRAGMENTS = [
    *WORDS.split(),
    *[" ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", " \n "],
    *"\0\x1f\x7f\x85\xa0\u180e\u200b\u2028\u3000\ufeff\ufffd",
]


def mixed_text(rng: random.Random, most: int) -> str:
    """Up to `most` fragments."""
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(0, most)))


def tool(name: str, **function: Any) -> Json:
    return {"type": "function", "function": {"name": name, **function}}


class Refused(Exception):
    """The library returned an error."""


class Probe:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.process = process

    def call(self, command: str, **request: Any) -> Json:
        assert self.process.stdin
        assert self.process.stdout
        self.process.stdin.write(json.dumps({"command": command, **request}).encode() + b"\n")
        self.process.stdin.flush()
        reply: Json = json.loads(self.process.stdout.readline())
        if "error" in reply:
            raise Refused(reply["error"])
        return reply

    def encode(self, text: str, plain: bool = False) -> list[int]:
        return list(self.call("encode", text=text, plain=plain)["ids"])

    def decode(self, ids: list[int], keep_special: bool = True) -> str:
        return str(self.call("decode", ids=ids, keep_special=keep_special)["text"])

    def render(self, **body: Any) -> list[int]:
        return list(self.call("render", **body)["ids"])


@contextmanager
def open_probe(build: Path, folder: Path) -> Iterator[Probe]:
    """Runs the probe on the tokenizer and chat template in the folder."""
    program = build / "tests" / "text_probe"
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        probe = Probe(process)
        probe.call("open", folder=str(folder))
        yield probe
    assert process.returncode == 0
