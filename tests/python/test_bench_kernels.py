"""`finback bench kernels`, on the CPU."""

import json
import subprocess

import pytest


def kernels(finback, *arguments):
    command = [finback, "bench", "kernels", "--device=cpu", "--threads=2", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_each_chosen_operation_is_checked_and_timed_at_each_size(finback):
    run = kernels(finback, "--json", "--rows=1,70", "compress*", "latents")
    assert run.returncode == 0, run.stderr
    results = [json.loads(line) for line in run.stdout.splitlines()]
    assert [(result["name"], result["rows"]) for result in results] == [
        (name, rows) for name in ("compressor", "latents", "compress") for rows in (1, 70)
    ]
    product = results[1]
    assert product["tflop_per_s"] * product["us"] == pytest.approx(
        2 * 70 * 1024 * 5120 / 1e6, rel=1e-4
    )


def test_the_list_has_every_operation(finback):
    names = kernels(finback, "--list").stdout.split()
    assert {"embed", "moe", "attend_8k", "select_8k", "head", "sample_flat"} <= set(names)


@pytest.mark.parametrize(
    ("argument", "words"),
    [("--rows=0", "--rows"), ("--rows=8193", "--rows"), ("nothing*", "matches no operation")],
)
def test_bad_arguments_are_named(finback, argument, words):
    run = kernels(finback, argument)
    assert run.returncode == 2
    assert words in run.stderr
