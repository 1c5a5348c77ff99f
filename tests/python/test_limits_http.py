"""The server refuses what passes a stated limit, in a process with little memory and CPU time."""

import base64
import json
import os
import select
import socket
import struct
import zlib
from contextlib import ExitStack, suppress
from threading import Thread

import pytest
from pictures import picture, saved
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ask, reply_on, wait_until

MIB = 1 << 20
CHUNKED = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def capped(serve, caps, tmp_path_factory):
    """One server has these few seconds for all the refusals together."""
    folder = tmp_path_factory.mktemp("media")
    with (folder / "huge.png").open("wb") as file:
        file.truncate(1 << 40)
    flags = "--max-model-len=40000", f"--allowed-local-media-path={folder}"
    with serve(*flags, preexec_fn=caps(mebibytes=768, cpu_seconds=10)) as server:
        server.huge_file = (folder / "huge.png").as_uri()
        yield server
        assert server.answer(CHAT, ask(CHAT, "Hi", 1))["usage"]["completion_tokens"] == 1


def head(path, length, more=""):
    return f"POST {path} HTTP/1.1\r\n{more}Content-Length: {length}\r\n\r\n".encode()


def test_a_long_body_gets_its_apis_error(capped):
    status, reply = capped.call(CHAT, b" " * (32 * MIB + 1))
    assert (status, reply["error"]["code"]) == (413, "request_too_large")
    status, reply = capped.call(MESSAGES + "?beta=true", b" " * (32 * MIB + 1))
    assert (status, reply["type"], reply["error"]["type"]) == (413, "error", "request_too_large")
    assert capped.answer("/tokenize", b'{"prompt": ""}'.ljust(32 * MIB))["count"] == 0


SENT = {
    "a length, before its body": (lambda: head(CHAT, 10**30), 413, "limit of 32 MiB"),
    "no leave to send": (lambda: head(CHAT, 1 << 30, "Expect: 100-continue\r\n"), 413, "32 MiB"),
    "chunks": (lambda: CHUNKED + (b"100000\r\n" + bytes(MIB) + b"\r\n") * 33, 413, "32 MiB"),
    "one header": (lambda: b"GET /health HTTP/1.1\r\nA: " + b"a" * MIB, 431, "limit of 64 KiB"),
    "many headers": (lambda: b"GET /health HTTP/1.1\r\n" + b"A: a\r\n" * MIB, 431, "64 KiB"),
    "trailers": (lambda: CHUNKED + b"0\r\n" + b"A: a\r\n" * MIB, 431, "64 KiB"),
    "an endless chunk size": (lambda: CHUNKED + b"0" * (30 * MIB), 400, "does not end"),
    "a negative length": (lambda: head(CHAT, -1), 400, "not a plain number"),
    "two lengths": (lambda: head(CHAT, 1, "Content-Length: 2\r\n"), 400, "expected one"),
    "another coding": (lambda: CHUNKED.replace(b"chunked", b"gzip"), 400, "is chunked"),
}


@pytest.mark.parametrize("case", SENT)
def test_http_past_a_limit(capped, case):
    make, status, words = SENT[case]
    with capped.connect() as client:
        client.sendall(make())
        reply = reply_on(client)
        assert reply.status == status
        assert words in json.load(reply)["error"]["message"]
        assert client.recv(1) == b""


def test_uploads_are_limited_in_total(serve, caps):
    unfinished = head(CHAT, 32 * MIB) + bytes(31 * MIB)
    with serve(preexec_fn=caps(mebibytes=2048)) as server:
        with ExitStack() as stack:
            clients = [stack.enter_context(server.connect()) for _ in range(70)]
            for client in clients:
                client.sendall(unfinished)
            wait_until(lambda: len(select.select(clients, [], [], 0)[0]) >= 70 - 1024 // 31)
            reply = reply_on(select.select(clients, [], [], 0)[0][0])
            assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
            assert "limit of 1024 MiB" in json.load(reply)["error"]["message"]
            assert server.call(CHAT, ask(CHAT, "A small one passes", 1))[0] == 200
        wait_until(lambda: server.call("/tokenize", b'{"prompt": ""}'.ljust(32 * MIB))[0] == 200)


def test_large_requests_memory_is_given_back(serve, sanitized):
    if sanitized:
        pytest.skip("a sanitizer has its own malloc")
    with serve() as server:
        server.answer(RESPONSES, ask(RESPONSES, "Hi", 1))
        before = server.resident_megabytes()
        for _ in range(8):
            server.answer(RESPONSES, ask(RESPONSES, "Hi", 1, metadata={"a": "x" * (10 * MIB)}))
        # Each request holds several copies of its 10 MiB.
        wait_until(lambda: server.resident_megabytes() < before + 40)


def png(width, height):
    """Only its header says that it is this large."""
    file = bytearray(saved(picture(8, 8)))
    file[16:24] = struct.pack(">II", width, height)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    return bytes(file)


def jpeg_of_many_scans():
    file = saved(picture(8, 8), "JPEG", progressive=True)
    return file[:-2] + file[file.rindex(b"\xff\xda") : -2] * 100 + file[-2:]


def showing(*files):
    urls = (
        f if isinstance(f, str) else "data:;base64," + base64.b64encode(f).decode() for f in files
    )
    parts = [{"type": "image_url", "image_url": url} for url in urls]
    return {"messages": [{"role": "user", "content": parts}]}


def repeated(item, count):
    return b'{"prompt": [' + b",".join([item] * count) + b"]}"


def namespace(description, members):
    tools = [{"type": "function", "name": f"f{i}", "description": "d"} for i in range(members)]
    space = {"type": "namespace", "name": "n", "description": description, "tools": tools}
    return {"input": "Hi", "tools": [space]}


def chat(**more):
    return lambda: ask(CHAT, "Hi", 1, **more)


def named(name):
    return chat(tools=[{"type": "function", "function": {"name": name}}])


BODIES = [
    (COMPLETIONS, lambda: repeated(b"{}", 10 * MIB), "objects are over the limit of 1048576"),
    (COMPLETIONS, lambda: repeated(b"1", 15 * MIB), "values are over the limit of 4194304"),
    (COMPLETIONS, lambda: b"[" * MIB, "maximum parsing depth"),
    (COMPLETIONS, lambda: {"prompt": "a b " * MIB}, "maximum context length is 40000"),
    (COMPLETIONS, lambda: {"prompt": ["a"] * 513, "n": 2}, "more than 1024 samples"),
    (COMPLETIONS, lambda: {"prompt": [7] * 32769, "n": 1024}, "over the limit of 33554432"),
    (COMPLETIONS, lambda: {"prompt": [7] * 1026, "n": 1024, "echo": True}, "limit of 1048576"),
    (COMPLETIONS, lambda: {"prompt": "a", "logprobs": 21}, "logprobs: found 21"),
    (COMPLETIONS, lambda: {"prompt": "a", "prompt_logprobs": 21}, "from 0 to 20"),
    (RESPONSES, lambda: namespace("a" * MIB, 100_000), "tools: their text is over the limit"),
    (CHAT, named("f" * 129), "expected 1 to 128 letters"),
    (CHAT, chat(n=1025), "n: found 1025, expected an integer from 1 to 1024"),
    (CHAT, chat(logprobs=True, top_logprobs=21), "top_logprobs: found 21"),
    (CHAT, chat(stop=["a"] * 65), "expected at most 64"),
    (CHAT, chat(stop="a" * 4097), "expected 1 to 4096"),
    (CHAT, chat(stop=["a" * 4096] * 5), "over the limit of 16384"),
    (CHAT, chat(stop_token_ids=[1] * 257), "stop_token_ids: more than 256"),
    (CHAT, chat(temperature=2.1), "from 0 to 2"),
    (CHAT, chat(top_p=1.1), "top_p: found 1.1"),
    (CHAT, chat(min_p=1.1), "min_p: found 1.1"),
    (CHAT, chat(presence_penalty=-2.1), "from -2 to 2"),
    (CHAT, chat(frequency_penalty=2.1), "from -2 to 2"),
    (CHAT, chat(repetition_penalty=101), "from 0 to 100"),
    (CHAT, chat(logit_bias={"1": 101}), "from -100 to 100"),
    (CHAT, chat(seed=1 << 63), "to 9223372036854775807"),
    (CHAT, chat(reasoning_effort=101), "from 1 to 100"),
    (CHAT, lambda: ask(CHAT, "Hi", 1, guided_choice=["a" * MIB] * 4), "limit of 4194304"),
    (CHAT, lambda: showing(png(8193, 8192)), "the limit is 67108864 in all"),
    (CHAT, lambda: showing(png(65536, 1)), "65535 a side"),
    (CHAT, lambda: showing(jpeg_of_many_scans()), "more than 100 scans"),
    (CHAT, lambda: showing(*[saved(picture(8, 8))] * 257), "at most 256 images"),
]


@pytest.mark.parametrize(("path", "make", "words"), BODIES, ids=[case[2] for case in BODIES])
def test_a_request_past_a_limit(capped, path, make, words):
    status, reply = capped.call(path, make())
    assert status == 400
    assert words in reply["error"]["message"]


def test_a_file_that_a_url_names_is_limited(capped):
    status, reply = capped.call(CHAT, showing(capped.huge_file))
    assert (status, "limit of 33554432 bytes" in reply["error"]["message"]) == (400, True)


def test_an_endless_download_is_cut_off(serve, caps):
    def pour(site):
        with suppress(OSError), site.accept()[0] as client:
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            while True:
                client.sendall(bytes(MIB))

    with socket.create_server(("127.0.0.1", 0)) as site:
        Thread(target=pour, args=[site], daemon=True).start()
        host = f"127.0.0.1:{site.getsockname()[1]}"
        process = {"preexec_fn": caps(768, 5), "env": os.environ | {"no_proxy": "*"}}
        with serve(f"--allowed-media-domains={host}", **process) as server:
            status, reply = server.call(CHAT, showing(f"http://{host}/a.png"))
    assert (status, "over 32 MiB" in reply["error"]["message"]) == (400, True)
