"""Times the tokenizer beside `tokenizers` on one long text, with DeepSeek-V4.1's vocabulary.

Both run on one thread, in turn, and must give the same ids. Times are the median CPU time.
"""

import argparse
import os
import random
import statistics
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import TypeVar

from tokenizers import Tokenizer

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "python"))

from real_vocabulary import write_real_vocabulary  # noqa: E402
from text_probe import Probe, open_probe  # noqa: E402

T = TypeVar("T")


def timed(function: Callable[..., T], *arguments: object) -> tuple[float, T]:
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


def built_in_texts(oracle: Tokenizer) -> dict[str, str]:
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    ids = random.Random(0).choices(range(1000, 128_000), k=128_000)
    return {
        "English (Python's help)": "".join(topics.values()),
        "code (Python's library)": "".join(path.read_text("utf-8") for path in library)[: 1 << 20],
        "all scripts (random tokens)": oracle.decode(ids),
        "one word (acgt...)": "acgt" * 100_000,
    }


def report(name: str, ours: list[float], theirs: list[float]) -> None:
    mine, other = statistics.median(ours), statistics.median(theirs)
    print(f"{name:54}{mine * 1e3:9.1f} ms{other * 1e3:9.1f} ms{other / mine:7.1f}x")


def compare(probe: Probe, oracle: Tokenizer, name: str, text: str, runs: int) -> None:
    ours, theirs = [], []
    for _ in range(runs):
        reply = probe.call("encode", text=text)
        # Their fastest call: it leaves out the offsets.
        seconds, (encoding,) = timed(oracle.encode_batch_fast, [text])
        if reply["ids"] != encoding.ids:
            sys.exit(f"{name}: the ids differ")
        ours.append(reply["seconds"])
        theirs.append(seconds)
    report(f"{name}, {len(text.encode()) // 1000} kB, {len(encoding.ids)} ids", ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="texts to use instead of the built-in")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    with (
        tempfile.TemporaryDirectory() as folder,
        open_probe(options.build, write_real_vocabulary(Path(folder))) as probe,
    ):
        path, runs = f"{folder}/tokenizer.json", range(options.runs)
        print(f"{'':54}{'finback':>12}{'tokenizers':>12}{'ratio':>8}")
        report(
            "opening tokenizer.json",
            [probe.call("open", folder=folder)["seconds"] for _ in runs],
            [timed(Tokenizer.from_file, path)[0] for _ in runs],
        )
        oracle = Tokenizer.from_file(path)
        texts = {file.name: file.read_text("utf-8") for file in options.files}
        for name, text in (texts or built_in_texts(oracle)).items():
            compare(probe, oracle, name, text, options.runs)


if __name__ == "__main__":
    main()
