"""Times each operation of a rank8 step beside the best peer for it, on one Hopper GPU.

A peer that is missing or fails is reported, and PyTorch stands in for it. See docs/peers.md.
"""

import argparse
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

from peer_bench import report
from peer_bench.ours import Profile, profiles
from peer_bench.step import Case, Model, operations_of, read_model

ROOT = Path(__file__).resolve().parents[1]
RANK8 = ROOT / "bench" / "rank8"
PACKAGES = {"torch", "triton", "humming-kernels", "sgl-flash-mla", "sgl-deep-gemm"}
CASES = [
    *(Case(8192, sequences) for sequences in (1, 16, 64, 256, 768)),
    Case(131_072, 64),
    *(Case(tokens) for tokens in (1024, 8192, 131_072)),
]
STARTED = time.monotonic()


def log(message: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {message}", file=sys.stderr, flush=True)


def time_ours(finback: Path, model: Model, cases: list[Case]) -> dict[Case, Profile]:
    try:
        times = dict(zip(cases, profiles(finback, RANK8, model, cases), strict=False))
    except OSError as error:
        log(f"finback failed: {error}")
        return {}
    log(f"finback ran {len(times)} of {len(cases)} cases")
    return times


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--finback", type=Path, default=ROOT / "build" / "finback")
    parser.add_argument(
        "--case", action="append", choices=list(map(str, CASES)), help="by default, all"
    )
    parser.add_argument(
        "--compile-seconds", type=float, default=600, help="give up on peers that take longer"
    )
    parser.add_argument("--verbose", action="store_true", help="log every peer's every time")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    cases = [case for case in CASES if not options.case or str(case) in options.case]
    model = read_model(RANK8)
    operations = {case: operations_of(model, case) for case in cases}
    works = {work for case in cases for counts in operations[case].values() for work in counts}

    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Importing must not start CUDA.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The workers already fill the cores.
    with ThreadPoolExecutor() as pool:  # PyTorch takes seconds to import.
        running = pool.submit(time_ours, options.finback, model, cases)
        from peer_bench.workers import time_peers
    ours = running.result()

    log(f"compiling and timing the peers on {len(works)} shapes")
    timings = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for timing in time_peers(model, works, options.compile_seconds):
            timings.append(timing)
            if options.verbose:
                log(f"{timing.peer}: {timing.work}: {timing.failure or f'{timing.us:.1f} us'}")
        complete = len(ours) == len(cases)
    except KeyboardInterrupt:
        print("Interrupted: a better peer may be missing from any line.")
        complete = False

    found = (package for package in distributions() if package.name in PACKAGES)
    print(", ".join(sorted({f"{package.name} {package.version}" for package in found})))
    for failure in report.failures(timings):
        print(failure)
    rest = sorted({kernel for profile in ours.values() for kernel in profile.rest})
    print(f"Our kernels in {report.REST}: {', '.join(rest)}")
    for case in cases:
        profile = ours.get(case, Profile())
        lines = report.compare(operations[case], profile.operations_ms, timings)
        print("\n" + report.table(f"{case}: {profile.wall_ms:.2f} ms by the wall clock", lines))
    sys.exit(0 if complete else 1)


if __name__ == "__main__":
    main()
