"""A whole fleet behind the real router, against one engine."""

import os
import random
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import pytest
from prompts import PLAIN, chat, image_url, words
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Client, ask, events_of, wait_until

from fleet import ROUTER, STORE, Fleet, Router, listens

pytestmark = pytest.mark.skipif(not (ROUTER.exists() and STORE), reason="needs smg and Valkey")

PAGE_TOKENS = 128
SCHEMA = {"type": "object", "properties": {"z": {"type": "boolean"}, "a": {"enum": [1, 2]}}}
SCHEMA |= {"required": ["z", "a"], "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
VOLATILE = {"id", "call_id", "created", "created_at", "completed_at", "signature", "seed"}


def without(value, keys):
    if isinstance(value, dict):
        return {key: without(item, keys) for key, item in value.items() if key not in keys}
    return [without(item, keys) for item in value] if isinstance(value, list) else value


def total(workers, name):
    return sum(worker.metric(name) for worker in workers)


def prefilled(workers):
    hits = total(workers, "vllm:prefix_cache_hits_total")
    return total(workers, "vllm:prompt_tokens_total") - hits


@pytest.fixture(scope="module")
def fleet(serve):
    with Fleet(serve) as running:
        yield running


@pytest.fixture
def one_engine(serve):
    """Usage counts cache hits, so this one must have seen no other test's requests."""
    with serve("--served-model-name", "tiny") as running:
        yield running


def test_a_fleet_gives_the_bits_of_one_engine(fleet, one_engine):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    turn = [{"type": "input_text", "text": words(7, 200)}]
    turn += [{"type": "input_image", "image_url": image_url(1)}]
    requests = [
        (CHAT, chat(1, 700, max_tokens=40, temperature=0)),
        (CHAT, chat(1, 700, top_p=0.9, top_logprobs=3, min_tokens=8)),  # A hit.
        (CHAT, chat(2, 3)),
        (CHAT, chat(3, images=[1, 2, 3], thinking={"type": "enabled"})),
        (CHAT, chat(4, tools=[TOOL], tool_choice="required", max_tokens=90)),
        (CHAT, chat(5, response_format=form, max_tokens=40)),
        (CHAT, chat(6, images=[2], structured_outputs={"regex": "(ab|c){9}"})),
        (RESPONSES, ask(RESPONSES, [{"role": "user", "content": turn}], 16, temperature=0)),
        (MESSAGES, ask(MESSAGES, words(8, 300), 12, temperature=0, **PLAIN)),
        (COMPLETIONS, ask(COMPLETIONS, words(9, 300), 12, seed=9, logprobs=2)),
    ]
    for path, body in requests:
        body = body | {"model": "tiny"}
        before = prefilled(fleet.decode)
        reply = fleet.router.answer(path, body)
        assert without(reply, VOLATILE) == without(one_engine.answer(path, body), VOLATILE)
        wait_until(lambda least=before: prefilled(fleet.decode) > least)
        assert prefilled(fleet.decode) - before <= PAGE_TOKENS

    assert fleet.vision.metric("finback:images_encoded_total") == 3
    assert total(fleet.prefill + fleet.decode, "finback:images_encoded_total") == 0
    assert total(fleet.prefill, "finback:handovers_failed_total") == 0
    assert all(worker.metric("vllm:spec_decode_num_draft_tokens_total") for worker in fleet.decode)


def test_streams_and_several_samples(fleet, server):
    body = chat(10, images=[4])
    events = fleet.router.stream(CHAT, body)
    chunks = [event["choices"][0] for event in events[:-1]]
    tokens = [token for chunk in chunks for token in chunk.get("token_ids", [])]
    assert tokens == server.answer(CHAT, body)["choices"][0]["token_ids"]

    body = chat(11, images=[5], n=2)  # The router sends it straight to a decode worker.
    assert fleet.router.answer(CHAT, body)["choices"] == server.answer(CHAT, body)["choices"]


def hit_rate(client):
    """Agents share a system prompt and tools. Each turn adds an answer and a tool's result."""

    def run_agent(agent, turns):
        messages = [{"role": "system", "content": words(100, 400)}]
        for turn in range(turns):
            messages += [{"role": "user", "content": words(1000 + 10 * agent + turn, 100)}]
            body = chat(agent, messages=messages, tools=[TOOL], tool_choice="auto")
            reply = client.answer(CHAT, body)
            messages += [reply["choices"][0]["message"]]
            yield reply["usage"]

    usages = [*run_agent(5, 1), *run_agent(6, 1)]  # The second leaves a snapshot where they part.
    with ThreadPoolExecutor(4) as pool:
        for more in pool.map(lambda agent: list(run_agent(agent, 5)), range(1, 5)):
            usages += more
    prompt = sum(usage["prompt_tokens"] for usage in usages)
    return sum(usage["prompt_cache_hit_tokens"] for usage in usages) / prompt, prompt


def test_the_hit_rate_of_agents_is_that_of_one_engine(fleet, serve):
    roomy = ["--served-model-name=tiny", "--kv-cache-memory-bytes=1GB"]  # Nothing is evicted.
    with serve(*roomy) as single:
        alone, _ = hit_rate(single)
    before = prefilled(fleet.prefill)
    apart, prompt_tokens = hit_rate(fleet.router)
    assert apart == pytest.approx(1 - (prefilled(fleet.prefill) - before) / prompt_tokens, abs=0.02)

    with ExitStack() as stack:  # Whole engines with no store: the router alone finds the hits.
        urls = [stack.enter_context(serve(*roomy)).url for _ in range(2)]
        router = stack.enter_context(Router(2, "--policy=cache_aware", "--worker-urls", *urls))
        balanced, _ = hit_rate(router)
    print(f"hit rates: one engine {alone:.1%}, fleet {apart:.1%}, balanced {balanced:.1%}")
    assert alone > 0.7
    assert [apart, balanced] == pytest.approx([alone, alone], abs=0.05)


class Load(ExitStack):
    """Three clients, whose requests are all new. Every answer is kept, to be checked afterwards."""

    def __init__(self, router, first_seed):
        super().__init__()
        self.router, self.seeds = router, count(first_seed)
        self.answered, self.refused = [], []
        self.stop = threading.Event()
        pool = self.enter_context(ThreadPoolExecutor(3))
        self.clients = [pool.submit(self.run) for _ in range(3)]
        for client in self.clients:
            self.callback(client.result)
        self.callback(self.stop.set)

    def run(self):
        while not self.stop.is_set():
            seed = next(self.seeds)
            body = chat(seed, 130, images=[seed] * (seed % 2), max_tokens=4)
            status, reply = self.router.call(CHAT, body)
            (self.answered if status == 200 else self.refused).append((body, status, reply))

    def wait_for_answers(self, more):
        goal = len(self.answered) + more
        wait_until(lambda: len(self.answered) >= goal or any(each.done() for each in self.clients))


@pytest.mark.parametrize(
    ("name", "seed"), [("vision", 2000), ("prefill", 3000), ("decode", 4000), ("store", 5000)]
)
def test_any_part_may_be_killed_under_load(fleet, server, name, seed):
    victim = getattr(fleet, name)
    victim = victim[0] if isinstance(victim, list) else victim
    with Load(fleet.router, seed) as load:
        load.wait_for_answers(2)
        victim.kill()
        load.wait_for_answers(5)
        victim.start()

    for body, _, reply in load.answered:
        assert reply["choices"] == server.answer(CHAT, body)["choices"]
    for body, status, reply in load.refused:
        if name in ("prefill", "decode"):
            assert status in (502, 503), reply  # The router's own, until it has noticed.
        else:
            assert (status, body["seed"] % 2) == (503, 1), reply  # Only images are refused.

    def recovered():
        """A new image passes through all three roles, and the part that came back has work."""
        fresh, before = next(load.seeds), prefilled(fleet.decode)
        body = chat(fresh, 130, images=[fresh], max_tokens=4)
        status, reply = fleet.router.call(CHAT, body)
        if status != 200:
            return False
        assert reply["choices"] == server.answer(CHAT, body)["choices"]
        handed_over = prefilled(fleet.decode) - before <= PAGE_TOKENS
        return handed_over and (name in ("vision", "store") or prefilled([victim]) > 0)

    wait_until(fleet.router.has_all_workers)
    wait_until(recovered)


def test_a_stream_whose_worker_is_killed_does_not_look_finished(fleet):
    body = chat(13, max_tokens=5000, ignore_eos=True, stream=True)
    with fleet.router.open("POST", CHAT, body) as reply:
        events = events_of(reply)
        next(events)
        wait_until(lambda: total(fleet.decode, "vllm:num_requests_running"))
        (victim,) = (each for each in fleet.decode if each.metric("vllm:num_requests_running"))
        victim.kill()
        rest = list(events)
    victim.start()
    assert any("error" in event for event in rest)
    wait_until(fleet.router.has_all_workers)


def test_the_example_script(root, finback, server):
    client = Client()
    client.port = free_ports(8)
    path = f"{ROUTER.parent}:{os.environ['PATH']}"
    settings = os.environ | {"PORT": str(client.port), "FINBACK": str(finback), "PATH": path}
    with subprocess.Popen([root / "examples" / "fleet.sh"], env=settings) as script:
        try:
            wait_until(lambda: listens(client.port) or script.poll() is not None)
            wait_until(lambda: client.call("/readiness")[0] == 200)
            body = chat(12, images=[6])
            assert client.answer(CHAT, body)["choices"] == server.answer(CHAT, body)["choices"]
        finally:
            script.terminate()
    assert not any(map(listens, range(client.port, client.port + 8)))


def free_ports(length):
    """The first of a run, below those that the system gives to connections."""
    while True:
        first = random.SystemRandom().randrange(20000, 32000)
        try:
            with ExitStack() as held:
                for port in range(first, first + length):
                    held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
        except OSError:
            continue
