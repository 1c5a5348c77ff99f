"""A fleet's workers one by one, with no router."""

import json
import socket
import struct
import subprocess
from contextlib import ExitStack

import pytest
from prompts import chat
from serving import CHAT, wait_until

from fleet import STORE, Store, free_port

pytestmark = pytest.mark.skipif(not STORE, reason="needs Valkey or Redis")

ENCODE = "/finback/encode"


@pytest.fixture
def store():
    with Store() as running:
        yield running


@pytest.fixture
def worker(serve, store):
    with ExitStack() as started:

        def start(role, *flags):
            common = [f"--role={role}", f"--kv-store={store.url}", "--served-model-name=tiny"]
            return started.enter_context(serve(*common, *flags))

        yield start


def uncached(reply):
    return reply["usage"]["prompt_cache_miss_tokens"]


def unavailable(server, body):
    with server.open("POST", CHAT, body) as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        return json.load(reply)["error"]["message"]


def test_each_role_loads_only_its_weights(finback, tiny):
    def plan(*flags):
        command = [finback, "plan", tiny, "--json", "--device=cpu", *flags]
        return json.loads(subprocess.check_output(command))

    whole, plain = plan(), plan("--num-speculative-tokens=0")
    vision, prefill, decode = (plan("--role", role) for role in ("vision", "prefill", "decode"))
    assert vision["weight_bytes"] + decode["weight_bytes"] == pytest.approx(
        whole["weight_bytes"], abs=1024
    )
    assert vision["cache_bytes"] == vision["table_bytes"] == 0
    drafter_bytes = whole["weight_bytes"] - plain["weight_bytes"]
    assert decode["weight_bytes"] - prefill["weight_bytes"] > 0.8 * drafter_bytes


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--role=router", "vision"),
        ("--role=decode", "needs kv_store"),
        ("--vision-workers=http://127.0.0.1:1", "needs the role prefill or decode"),
        ("--role=decode --kv-store=kv --vision-workers=host:1", "expected http://HOST:PORT"),
        ("--role=vision --kv-store=kv --load-format=dummy -m {root}/bench/rank8", "no vision"),
    ],
)
def test_flags_that_contradict_a_role(finback, root, tiny, tmp_path, flags, cause):
    command = [finback, "serve", "--port=0", "--device=cpu", "-m", tiny]
    command += [flag.format(root=root) for flag in flags.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert cause in result.stderr


@pytest.mark.parametrize("host_cache", ["100MB", "0"])
def test_prefill_writes_again_what_the_store_has_lost(worker, store, server, host_cache):
    prefill = worker("prefill", f"--host-cache-size={host_cache}")
    body = chat(20, 900)
    pages = (prefill.answer(CHAT, body | {"max_tokens": 1})["usage"]["prompt_tokens"] - 1) // 128
    assert store.command("DBSIZE") == f":{pages + 1}"
    store.command("FLUSHALL")
    assert uncached(prefill.answer(CHAT, body | {"max_tokens": 1})) <= 128
    assert store.command("DBSIZE") == f":{pages + 1}"

    decode = worker("decode")
    reply = decode.answer(CHAT, body)
    assert uncached(reply) <= 128
    assert reply["choices"] == server.answer(CHAT, body)["choices"]
    assert prefill.metric("finback:handovers_failed_total") == 0
    assert prefill.answer("/version")["store_id"] == decode.answer("/version")["store_id"]


def test_decode_computes_what_a_full_store_refused(worker, store, server):
    prefill, decode, body = worker("prefill"), worker("decode"), chat(21, 300)
    store.command("CONFIG SET maxmemory 1")
    prefill.answer(CHAT, body | {"max_tokens": 1})
    assert prefill.metric("finback:handovers_failed_total") == 1
    reply = decode.answer(CHAT, body)
    assert uncached(reply) == reply["usage"]["prompt_tokens"]
    assert reply["choices"] == server.answer(CHAT, body)["choices"]
    vision = worker("vision")
    asker = worker("decode", f"--vision-workers={vision.url}")
    assert "did not take" in unavailable(asker, chat(21, images=[21]))


def test_decode_needs_only_the_images_in_its_last_page(worker, server):
    vision = worker("vision")
    prefill, decode = worker("prefill", f"--vision-workers={vision.url}"), worker("decode")
    body = chat(22, 10, images=[22])
    assert "no --vision-workers" in unavailable(decode, body)

    body["messages"][0]["content"] += chat(23, 400)["messages"][0]["content"]
    prefill.answer(CHAT, body | {"max_tokens": 1})
    vision.kill()
    assert decode.answer(CHAT, body)["choices"] == server.answer(CHAT, body)["choices"]
    vision.start()


def test_vision_workers_are_tried_in_turn(worker, server):
    absent = f"http://127.0.0.1:{free_port()}"
    other, right = worker("vision", "--load-format=dummy"), worker("vision", "--api-key=k")
    body = chat(24, 10, images=range(30, 36))
    assert "other weights" in unavailable(worker("decode", f"--vision-workers={other.url}"), body)
    assert "API key" in unavailable(worker("decode", f"--vision-workers={right.url}"), body)

    decode = worker("decode", "--api-key=k", f"--vision-workers={absent},{other.url},{right.url}")
    _, reply = decode.call(CHAT, body, headers={"Authorization": "Bearer k"})
    assert reply["choices"] == server.answer(CHAT, body)["choices"]
    assert right.metric("finback:images_encoded_total") == 6


def test_a_silent_vision_worker_holds_up_only_its_request(worker):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        decode = worker("decode", f"--vision-workers=http://127.0.0.1:{silent.getsockname()[1]}")
        with decode.begin(CHAT, chat(25, images=range(40, 52))), silent.accept()[0] as call:
            decode.answer(CHAT, chat(26))
            assert call.recv(20) == f"POST {ENCODE}".encode()
    wait_until(lambda: decode.metric("finback:requests_open") == 0)


def test_a_client_may_leave_while_its_images_are_on_their_way(worker):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        decode = worker("decode", f"--vision-workers=http://127.0.0.1:{silent.getsockname()[1]}")
        with decode.begin(CHAT, chat(27, images=range(60, 72))):
            call, _ = silent.accept()
        wait_until(lambda: decode.metric("finback:requests_open") == 0)
        decode.answer(CHAT, chat(28))
        with call:
            wait_until(lambda: not call.recv(1 << 20))


def test_a_vision_worker_refuses_all_else(worker, server):
    vision = worker("vision")

    def refusal(path, body):
        status, reply = vision.call(path, body)
        assert status == 400
        return reply["error"]["message"]

    def canvas(width, height, size):
        return bytes(32) + struct.pack("<ii", width, height) + bytes(size)

    assert "generates no text" in refusal(CHAT, chat(29))
    assert "expected a key" in refusal(ENCODE, b"{}")
    for width, height in (0, 14), (-14, -14), (15, 14), (14 * 27, 14 * 27), (14 << 27, 14 << 27):
        assert "whole patches" in refusal(ENCODE, canvas(width, height, 588))
    assert "expected 588" in refusal(ENCODE, canvas(14, 14, 587))
    assert "other weights" in refusal(ENCODE, canvas(14, 14, 588))
    assert server.call(ENCODE, canvas(14, 14, 588))[0] == 404
