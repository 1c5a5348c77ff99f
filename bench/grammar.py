"""Scores MaskBench's schemas, and times masks beside llguidance on DeepSeek-V4.1's vocabulary.

Each instance is fed token by token to a new matcher, with a mask before each token. A mask's time
includes accepting the token. The first mask's includes compiling the schema. Times come from the
schemas that both engines pass, on one thread, and each is the least of several runs from scratch.
"""

import argparse
import collections
import json
import sys
import tempfile
from collections.abc import Callable
from ctypes import byref, c_bool, c_void_p
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import llguidance
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "python"))

from grammar_probe import Grammar, Library, Matcher, Vocabulary, constraint  # noqa: E402
from real_vocabulary import write_real_vocabulary  # noqa: E402
from text_probe import Refused  # noqa: E402

Fill = Callable[[], object]
Accept = Callable[[int], bool]
Instance = tuple[list[int], bool]


class Finback:
    def __init__(self, library: Library, vocabulary: Vocabulary) -> None:
        self.library, self.vocabulary, self.mask = library, vocabulary, vocabulary.new_mask()

    def prepare(self, schema: str) -> Any:
        return constraint("schema", schema)

    def compile(self, prepared: Any) -> Any:
        return Grammar(self.library, prepared)

    def start(self, grammar: Any) -> tuple[Fill, Accept]:
        matcher = Matcher(grammar, self.vocabulary)
        fill, accept = self.library.c.fb_matcher_fill_mask, self.library.c.fb_matcher_accept
        mask, allowed = c_void_p(self.mask.ctypes.data), c_bool()
        verdict = byref(allowed)
        return (
            lambda: fill(matcher.handle, mask, None),
            lambda token: accept(matcher.handle, token, verdict, None) == 0 and allowed.value,
        )


class Llguidance:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.mask = vocabulary.new_mask()
        self.tokenizer = llguidance.LLTokenizer(
            vocabulary.tokenizer.to_str(), eos_token=vocabulary.end
        )

    def prepare(self, schema: str) -> Any:
        return llguidance.LLMatcher.grammar_from_json_schema(schema)

    def compile(self, prepared: Any) -> Any:
        matcher = llguidance.LLMatcher(self.tokenizer, prepared, log_level=0)
        if matcher.is_error():
            raise Refused(matcher.get_error())
        return matcher

    def start(self, grammar: Any) -> tuple[Fill, Accept]:
        matcher, pointer, size = grammar.deep_copy(), self.mask.ctypes.data, self.mask.nbytes
        return lambda: matcher.unsafe_compute_mask_ptr(pointer, size), matcher.consume_token


def run(
    engine: Finback | Llguidance, schema: str, instances: list[Instance]
) -> tuple[str, list[int]]:
    """The verdict, and nanoseconds: to the first mask, then for each mask."""
    prepared, verdict = engine.prepare(schema), "passed"
    began = perf_counter_ns()
    try:
        grammar = engine.compile(prepared)
    except Refused:
        return "refused", []
    fill, accept = engine.start(grammar)
    fill()
    times = [perf_counter_ns() - began]
    for tokens, valid in instances:
        fill, accept = engine.start(grammar)
        for token in tokens:
            began = perf_counter_ns()
            fill()
            allowed = bool(engine.mask[token // 32] >> token % 32 & 1) and accept(token)
            times.append(perf_counter_ns() - began)
            if not allowed:
                break
        if allowed and not valid:
            return "invalid accepted", []
        if valid and not allowed:
            verdict = "valid rejected"
    return verdict, times


def report(name: str, ours: list[int], theirs: list[int]) -> None:
    for label, share in [("mean", 0), ("median", 50), ("99th percentile", 99), ("worst", 100)]:
        mine, other = (
            (np.percentile(t, share) if share else np.mean(t)) / 1e3 for t in (ours, theirs)
        )
        print(f"{name + ', ' + label:30}{mine:11.1f} us{other:11.1f} us{mine / other:8.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=Path, help='lines of {"schema", "tests"}')
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()

    library = Library(options.build)
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = Vocabulary(library, write_real_vocabulary(Path(folder)))
    engines = Finback(library, vocabulary), Llguidance(vocabulary)
    verdicts: list[collections.Counter[str]] = [collections.Counter(), collections.Counter()]
    first_masks: list[list[int]] = [[], []]
    masks: list[list[int]] = [[], []]
    for line in options.records.read_text("utf-8-sig").splitlines():
        record = json.loads(line)
        texts = [(json.dumps(t["data"], ensure_ascii=False), t["valid"]) for t in record["tests"]]
        instances = [([*vocabulary.encode(text), vocabulary.end], valid) for text, valid in texts]
        schema = json.dumps(record["schema"])
        runs = [[run(each, schema, instances) for each in engines] for _ in range(options.runs)]
        for side, (verdict, _) in enumerate(runs[0]):
            verdicts[side][verdict] += 1
            if all(result[0] == "passed" for result in runs[0]):
                least = np.min([results[side][1] for results in runs], axis=0)
                first_masks[side].append(least[0])
                masks[side].extend(least[1:])

    print(f"{'':30}{'finback':>14}{'llguidance':>14}{'ratio':>8}")
    for verdict in ("passed", "refused", "valid rejected", "invalid accepted"):
        print(f"{verdict:30}{verdicts[0][verdict]:14}{verdicts[1][verdict]:14}")
    print(f"{'schemas timed':30}{len(first_masks[0]):14}{len(first_masks[1]):14}")
    print(f"{'masks timed':30}{len(masks[0]):14}{len(masks[1]):14}")
    report("mask", *masks)
    report("first mask", *first_masks)


if __name__ == "__main__":
    main()
