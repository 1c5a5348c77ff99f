"""Several ranks, in one process and under mpirun: `batch`, `serve`, `plan`, and a lost machine."""

import base64
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from serving import CHAT, COMPLETIONS, Server, ask, wait_until

# Each process stands for a machine. They talk through shared memory, and start over loopback.
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
MPIRUN += ["--mca", "btl_vader_single_copy_mechanism", "none", "--mca", "plm", "isolated"]
LIMITS = ["--device=cpu", "--threads=1", "--max-model-len=2048", "--max-num-seqs=4"]
LIMITS += ["--kv-cache-memory-bytes=100MB"]
GB = 1e9
EXPERT = 3 * 5120 * 2304 * 17 // 32


@pytest.fixture(scope="module")
def mpirun(build):
    if not shutil.which("mpirun") or "FINBACK_MPI:BOOL=ON" not in (
        (build / "CMakeCache.txt").read_text()
    ):
        pytest.skip("no mpirun, or a build without MPI")
    return lambda machines: [*MPIRUN, "-n", str(machines)] if machines > 1 else []


def prompt(seed, length):
    return [(seed * 131 + i * i * 7 + i) % 490 + 3 for i in range(length)]


def varied_rows(tiny):
    """All that a request or an answer can carry to another machine, and load that moves experts."""
    png = base64.b64encode((tiny / "golden" / "image.png").read_bytes()).decode()
    picture = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}}]
    tool = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"enum": [1]}}}}
    bodies = [
        (COMPLETIONS, {"prompt": prompt(1, 1100), "logprobs": 2}),
        (COMPLETIONS, {"prompt": prompt(2, 9), "echo": True, "logprobs": 1, "n": 2}),
        (COMPLETIONS, {"prompt": "Pick", "structured_outputs": {"choice": ["yes", "never"]}}),
        (COMPLETIONS, {"prompt": "Go", "stop": ["e", "t"], "logit_bias": {"9": 3}}),
        (COMPLETIONS, {"prompt": "A", "structured_outputs": {"regex": "b"}}),
        (CHAT, {"messages": [{"role": "user", "content": picture}], "logprobs": True}),
        (CHAT, ask(CHAT, "Add", 6, tools=[{"type": "function", "function": tool}])),
    ]
    bodies[-1][1]["tool_choice"] = "required"
    bodies += [(path, {**body, "cache_salt": "again"}) for path, body in reversed(bodies[1:])]
    return [
        {"custom_id": str(n), "url": path, "body": {"max_tokens": 6, "seed": n, **body}}
        for n, (path, body) in enumerate(bodies)
    ]


def batch_command(finback, tiny, folder, rows):
    lines = [json.dumps({"method": "POST", **row}) + "\n" for row in rows]
    (folder / "in.jsonl").write_text("".join(lines))
    return [finback, "batch", "-m", tiny, "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"]


def lines_in(folder):
    output = folder / "out.jsonl"
    return output.read_bytes().splitlines() if output.exists() else []


def choices_in(folder):
    results = [json.loads(line) for line in lines_in(folder)]
    choices = {each["custom_id"]: each["response"]["body"]["choices"] for each in results}
    assert len(choices) == len(results)
    return choices


def run(command, status=0):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done


@pytest.fixture(scope="module")
def one_rank(finback, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_rank")
    run([*batch_command(finback, tiny, folder, varied_rows(tiny)), *LIMITS])
    return choices_in(folder)


def test_tensor_parallel_size_counts_ranks(finback, tiny, tmp_path, one_rank):
    command = batch_command(finback, tiny, tmp_path, varied_rows(tiny))
    done = run([*command, *LIMITS, "--tensor-parallel-size=3", "--enable-expert-parallel"])
    assert "--tensor-parallel-size gives 3 ranks" in done.stderr
    assert choices_in(tmp_path) == one_rank


@pytest.mark.parametrize(("machines", "ranks", "group"), [(2, 4, 4), (3, 3, 1)])
def test_machines_give_the_same_bits(
    finback, tiny, tmp_path, one_rank, mpirun, machines, ranks, group
):
    command = batch_command(finback, tiny, tmp_path, varied_rows(tiny))
    flags = [f"--data-parallel-size={ranks}", f"--context-parallel-size={group}"]
    run([*mpirun(machines), *command, *LIMITS, *flags, "--max-num-batched-tokens=256"])
    assert choices_in(tmp_path) == one_rank


def test_experts_move_between_machines(finback, tiny, tmp_path, mpirun):
    """Three ranks have 3, 3 and 4 experts. Only a server tells how many have moved."""
    body = {"prompt": [prompt(n, 1500) for n in range(3)], "max_tokens": 0}
    body |= {"echo": True, "logprobs": 0}
    flags = [*LIMITS, "--data-parallel-size=3", "--max-num-batched-tokens=256"]
    rows = [{"custom_id": "0", "url": COMPLETIONS, "body": body}]
    run([*batch_command(finback, tiny, tmp_path, rows), *LIMITS])
    server = Server(finback, tiny, *flags, launcher=mpirun(3))
    try:
        assert server.answer(COMPLETIONS, body)["choices"] == choices_in(tmp_path)["0"]
        assert server.metric("finback:expert_moves_total") > 0
    finally:
        os.kill(machine_of(server.process, 0), signal.SIGTERM)
        status = server.process.wait(60)
    assert status == 0, server.log


def test_serve(serve, server):
    body = ask(CHAT, "List six birds. " * 40, 8, seed=5, logprobs=True, n=2)
    with serve("--data-parallel-size=2") as ranks:
        for _ in range(2):
            answer = ranks.answer(CHAT, body)
            assert answer["choices"] == server.answer(CHAT, body)["choices"]
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        assert ranks.stream(CHAT, body)[-1] == "[DONE]"


def test_prefill_ranks_hand_over_to_decode_ranks(serve, server, tmp_path):
    body = {"prompt": prompt(4, 700), "max_tokens": 5, "seed": 1, "logprobs": 1}
    flags = ["--kv-store", tmp_path, "--max-num-batched-tokens=256", "--data-parallel-size=2"]
    with serve(*flags, "--role=prefill", "--context-parallel-size=2") as prefill:
        prefill.answer(COMPLETIONS, {**body, "max_tokens": 1})
    with serve(*flags, "--role=decode") as decode:
        answer = decode.answer(COMPLETIONS, body)
    assert answer["choices"] == server.answer(COMPLETIONS, body)["choices"]
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 640


def machine_of(launcher, index):
    """The process that this mpirun started as its index-th."""
    children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
    wanted = f"OMPI_COMM_WORLD_RANK={index}".encode()
    (pid,) = (p for p in children if wanted in Path(f"/proc/{p}/environ").read_bytes().split(b"\0"))
    return int(pid)


@pytest.mark.parametrize(
    ("fate", "words"),
    [(signal.SIGKILL, "process rank 1 "), (signal.SIGSTOP, "rank 1 has not answered for 2 s")],
    ids=["dies", "hangs"],
)
def test_a_lost_machine_ends_the_run_and_a_rerun_completes_it(
    finback, tiny, tmp_path, mpirun, fate, words
):
    bodies = [ask(COMPLETIONS, f"Row {n}", 2 if n < 6 else 200, ignore_eos=True) for n in range(8)]
    rows = [{"custom_id": str(n), "url": COMPLETIONS, "body": b} for n, b in enumerate(bodies)]
    command = [*batch_command(finback, tiny, tmp_path, rows), *LIMITS, "--num-speculative-tokens=0"]
    spread = [*mpirun(2), *command, "--data-parallel-size=2", "--rank-timeout=2"]
    with subprocess.Popen(spread, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as launcher:
        wait_until(lambda: len(lines_in(tmp_path)) >= 6 or launcher.poll() is not None)
        os.kill(machine_of(launcher, 1), fate)
        log = launcher.communicate(timeout=60)[0].decode()
    assert launcher.returncode != 0
    assert words in log
    kept = lines_in(tmp_path)
    assert len(kept) == 6

    assert "8 of 8 rows finished: 6 reused" in run(command).stderr
    assert lines_in(tmp_path)[:6] == kept


def test_a_suspended_run_goes_on(finback, tiny, tmp_path):
    bodies = [ask(COMPLETIONS, "Row", n, ignore_eos=True) for n in (1, 60)]
    rows = [{"custom_id": str(n), "url": COMPLETIONS, "body": b} for n, b in enumerate(bodies)]
    command = [*batch_command(finback, tiny, tmp_path, rows), *LIMITS, "--data-parallel-size=2"]
    with subprocess.Popen([*command, "--rank-timeout=1"]) as process:
        wait_until(lambda: lines_in(tmp_path))
        process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        process.send_signal(signal.SIGCONT)
    assert (process.returncode, len(lines_in(tmp_path))) == (0, 2)


def test_machines_must_agree(finback, tiny, mpirun):
    command = [finback, "generate", "-m", tiny, *LIMITS, "--data-parallel-size=2", "Hi"]
    other = [":", "-n", "1", *command, "--max-num-seqs=5"]
    done = run([*MPIRUN, "-n", "1", *command, *other], status=2)
    assert "rank 1: its model, device, version or limits differ" in done.stderr
    assert "a multiple of the 3 processes" in run([*mpirun(3), *command], status=2).stderr


@pytest.fixture(scope="module")
def plan(finback, release_config, tmp_path_factory):
    """Plans the release."""
    folder = tmp_path_factory.mktemp("release")
    (folder / "config.json").write_text(release_config)

    def make(gpu, ranks, *flags, status=0):
        command = [finback, "plan", folder, f"--gpu={gpu}", f"--data-parallel-size={ranks}"]
        return run([*command, *flags], status).stdout

    return make


@pytest.mark.parametrize(("gpu", "ranks"), [("h100", 8), ("h200", 4), ("h100", 64)])
def test_the_release_fits(plan, gpu, ranks):
    found = json.loads(plan(gpu, ranks, "--json"))
    assert (found["fits"], found["ranks"], found["max_model_len"]) == (True, ranks, 1 << 20)
    assert found["table_bytes"] == pytest.approx(203 * GB, rel=0.01)
    assert found["rank_weight_bytes"] == [found["weight_bytes"]] * ranks


def test_two_h100_offload_their_experts(plan):
    found = json.loads(plan("h100", 2, "--json", "--host-memory=1TB"))
    assert found["host_expert_bytes"] == found["expert_bytes"] == (40 * 192 + 3 * 64) * EXPERT
    assert 40 * GB < found["device_expert_bytes"] < found["expert_bytes"]
    assert not found["tables_on_disk"]


def test_one_gpu_and_a_disk_hold_it(plan):
    found = json.loads(plan("96GB", 1, "--json", "--host-memory=128GB"))
    on_device = ("weight_bytes", "activation_bytes", "cache_bytes", "device_expert_bytes")
    assert 0 <= found["device_bytes"] - sum(found[key] for key in on_device) < EXPERT
    assert 100 * GB < found["host_expert_bytes"] + found["host_cache_bytes"] < 124 * GB
    assert (found["tables_on_disk"], found["max_model_len"]) == (True, 1 << 20)
    more = json.loads(plan("96GB", 1, "--json", "--host-memory=512GB"))
    for rate in ("projected_decode_rate", "projected_prefill_rate"):
        assert 0 < found[rate] < more[rate]
    table = plan("96GB", 1, "--host-memory=128GB")
    assert "\nDisk " in table
    assert "not measured" in table


@pytest.mark.parametrize(
    ("gpu", "flag", "reason"),
    [
        ("8GB", "--host-memory=128GB", "GB of weights besides the routed experts"),
        ("h100", "--gpu-expert-memory=40MB", "room for 2 experts of 18.8 MB under --gpu-expert"),
        ("h100", "--host-memory=10MB", "no room for an expert"),
    ],
)
def test_what_offloading_cannot_help_is_refused(plan, gpu, flag, reason):
    assert reason in plan(gpu, 1, flag, status=1)


def test_dummy_tables_are_named_when_they_fill_the_host(plan):
    flags = ["--host-memory=128GB", "--load-format=dummy"]
    assert "dummy Engram tables cannot stay on disk" in plan("96GB", 1, *flags, status=1)


def test_each_rank_has_only_its_own_experts(plan):
    one = json.loads(plan("h200", 1, "--json"))
    whole = one["weight_bytes"] + one["expert_bytes"]
    shares = json.loads(plan("h200", 7, "--json", "--spare-experts=0"))["rank_weight_bytes"]
    routed = (40 * 384 + 3 * 128) * EXPERT
    assert sum(shares) == routed + 7 * (whole - routed)
    assert max(shares) - min(shares) <= 43 * EXPERT
    assert "on rank 0\n" in plan("h200", 7)


@pytest.mark.parametrize("ranks", [2, 4])
def test_nccl_gives_the_same_bits(finback, tiny, tmp_path, mpirun, ranks):
    """NCCL lets processes share a GPU if each claims to be a host of its own."""
    limits = [*LIMITS, "--device=cuda", "--max-num-batched-tokens=256"]
    if subprocess.run([finback, "plan", tiny, *limits], capture_output=True).returncode != 0:
        pytest.skip("no GPU, or a build without CUDA")
    bodies = [
        {"prompt": prompt(n, n), "max_tokens": 3, "seed": n, "logprobs": 2} for n in (300, 40, 3)
    ]
    rows = [{"custom_id": str(n), "url": COMPLETIONS, "body": b} for n, b in enumerate(bodies)]
    command = [*batch_command(finback, tiny, tmp_path, rows), *limits]
    run(command)
    expected = choices_in(tmp_path)
    (tmp_path / "out.jsonl").unlink()

    as_host = ["sh", "-c", 'NCCL_HOSTID=host$OMPI_COMM_WORLD_RANK exec "$@"', "sh"]
    loopback = ["-x", "NCCL_SOCKET_IFNAME=lo", "-x", "NCCL_IB_DISABLE=1"]
    flags = [f"--data-parallel-size={ranks}", "--context-parallel-size=2"]
    run([*mpirun(ranks), *loopback, *as_host, *command, *flags])
    assert choices_in(tmp_path) == expected
