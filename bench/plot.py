"""Draws the two Pareto plots from the lines of `finback bench sweep --json`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

Result = dict[str, Any]
Point = Callable[[Result, float], tuple[float, float]]  # From a result and a time in ms.


def prefill_point(result: Result, ms: float) -> tuple[float, float]:
    return ms, 1000 * result["batch"] * result["context"] / ms


def decode_point(result: Result, ms: float) -> tuple[float, float]:
    a_user = 1000 * result.get("expected_tokens_a_step", 1) / ms
    return a_user, a_user * result["batch"]


def draw(axes: Axes, results: list[Result], point: Point, time: str, size: str, name: str) -> None:
    """One curve with its points labelled by `size`, and its floor."""
    results = sorted(results, key=lambda result: result[size])
    measured = [point(result, result[time]) for result in results]
    floor = [point(result, result["floor_ms"]) for result in results]
    (line,) = axes.plot(*zip(*measured, strict=True), marker="o", markersize=4, label=name)
    drafts = "expected_tokens_a_step" in results[0]
    axes.plot(
        *zip(*floor, strict=True),
        linestyle=":",
        color=line.get_color(),
        label="Its floor, without the drafter" if drafts else "Its floor",
    )
    for result, place in zip(results, measured, strict=True):
        axes.annotate(f"{result[size]:,}", place, (-4, -12), textcoords="offset points", size=8)


def draw_prefill(axes: Axes, results: list[Result]) -> None:
    draw(axes, results, prefill_point, "ms", "context", "Exact prefill, by prompt length")
    axes.set(xscale="log", xlabel="Time to first token (ms)", ylabel="Prompt tokens/s a GPU")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def draw_decode(axes: Axes, results: list[Result]) -> None:
    curves: dict[str, list[Result]] = {}
    for result in results:
        acceptance = result.get("synthetic_acceptance")
        drafts = f"Drafts at synthetic acceptance ({acceptance})" if acceptance else "No drafts"
        curves.setdefault(f"{drafts}, context {result['context']:,}", []).append(result)
    for name, curve in curves.items():
        draw(axes, curve, decode_point, "step_ms", "batch", f"{name}, by users")
    axes.set(xlabel="Output tokens/s a user", ylabel="Output tokens/s a GPU")
    axes.set_xlim(left=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="a file of JSON lines")
    parser.add_argument("folder", type=Path, help="where prefill.svg and decode.svg go")
    parser.add_argument("--note", default="", help="a second line for the titles")
    parser.add_argument("--format", default="svg", choices=["svg", "png"])
    args = parser.parse_args()

    try:
        lines = args.sweep.read_text(encoding="utf-8-sig").splitlines()
        results = [json.loads(line) for line in lines if line.startswith("{")]
    except (OSError, ValueError) as error:
        parser.error(f"{args.sweep}: {error}")
    args.folder.mkdir(parents=True, exist_ok=True)
    for mode, draw_mode in ("prefill", draw_prefill), ("decode", draw_decode):
        chosen = [result for result in results if result["bench"] == mode and "floor_ms" in result]
        if not chosen:
            parser.error(f"{args.sweep}: no {mode} results; expected `finback bench sweep --json`")
        figure = Figure(figsize=(7, 4.5), layout="constrained")
        axes = figure.subplots()
        draw_mode(axes, chosen)
        title = f"{mode.capitalize()}: {chosen[0]['device']}, {chosen[0]['weights']} weights"
        axes.set_title(f"{title}\n{args.note}".strip(), size=10)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
        figure.savefig(args.folder / f"{mode}.{args.format}", metadata={"Date": None})


if __name__ == "__main__":
    main()
