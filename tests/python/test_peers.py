"""What bench/peers.py does without a GPU: counting a step's work, comparing, and failing."""

import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from peer_bench.report import REST, Role, Timing, compare
from peer_bench.step import Case, Model, Work, operations_of, read_model


@pytest.fixture(scope="module")
def model(root: Path) -> Model:
    return read_model(root / "bench" / "rank8")


@pytest.mark.parametrize(
    ("case", "rows"),
    [
        (Case(8192, 37), 40 * 37),
        (Case(8192), 20 * 8192 + 24_150),
        (Case(131_072), 20 * 131_072 + 24_150),
        (Case(8200), 20 * 8200 + 24_150),
    ],
)
def test_peers_get_the_rows_of_exact_prefill(model: Model, case: Case, rows: int) -> None:
    counts = operations_of(model, case)["wo_b"]
    assert sum(work.rows * count for work, count in counts.items()) == pytest.approx(rows)


def test_reindex_layers_score_only_the_pool(model: Model) -> None:
    counts = operations_of(model, Case(131_072, 64))["indexer"]
    scores = {work.sizes: count for work, count in counts.items() if work.kind != "top-k"}
    assert scores == {(131_072, 2): 3, (131_072, 1): 1, (16_384, 1): 4}


def test_each_piece_of_work_goes_to_its_best_peer() -> None:
    small, large, undone = (Work("product", rows) for rows in (1, 2, 3))
    timings = [
        Timing("A", Role.PEER, small, 10),
        Timing("B", Role.PEER, small, 20),
        Timing("A", Role.PEER, large, failure="it broke"),
        Timing("B", Role.PEER, large, 100),
        Timing("C", Role.CEILING, large, 50),
    ]
    operations = {"up": {small: 100.0, large: 20.0}, "down": {small: 100.0}}
    up, down, rest, total = compare(operations, {"up": 3.2, "down": 1.2, REST: 0.1}, timings)
    assert (up.peers_ms, up.ceiling_ms, up.peers) == (3, 2, ["B", "A"])
    assert ["BEHIND" in str(line) for line in (up, down, rest, total)] == [False, True, False, True]
    assert (total.ours_ms, total.peers_ms) == pytest.approx((4.5, 4))
    assert math.isnan(compare({"up": {small: 1, undone: 1}}, {}, timings)[-1].peers_ms)


def test_a_crash_costs_only_its_peer(model: Model) -> None:
    from peer_bench.trial import Peer
    from peer_bench.workers import run_round

    peers = [
        Peer("killed", "product", lambda *_: os.kill(os.getpid(), signal.SIGKILL)),
        Peer("raises", "product", lambda *_: 1 / 0),
    ]
    timings = run_round(model, [(peer, Work("product", 1)) for peer in peers], 60)
    assert [timing.failure for timing in timings] == [
        "its process ended with status -9",
        "ZeroDivisionError: division by zero",
    ]


def test_without_a_gpu_everything_says_why(root: Path, tmp_path: Path) -> None:
    command = [sys.executable, root / "bench" / "peers.py", "--case", "decode 1 at 8192"]
    ran = subprocess.run(
        [*command, "--finback", tmp_path / "absent"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 1
    assert "finback failed" in ran.stderr
    assert "Humming W4A8 failed on 1 of 1 shapes of experts: " in ran.stdout
    assert "PyTorch failed on 1 of 1 shapes of experts: " in ran.stdout
    assert ran.stdout.splitlines()[-1].split() == ["all", "-", "-", "-", "-"]
