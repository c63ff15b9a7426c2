"""The plots of reports, comparisons and benchmarks."""

import io
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from autotune.method.thresholds import curve
from autotune.results.result import Result
from autotune.results.wording import percent

BLUE, RED, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#777777"
COLOURS = {  # any other method is grey
    "counterexample": BLUE,
    "uniform": RED,
    "autotune": GREEN,
    "autotune-stochastic": "#cc79a7",
    "filter-once": "#e69f00",
}
SPENDING = {"n_cot": "teacher traces", "n_reference": "reference rollouts", "usd_standalone": "dollars"}


def canvas(x: str, y: str, size: tuple[float, float] = (4.8, 3.2)) -> Any:
    axes = Figure(size, layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return axes


def logarithmic(axes: Any, which: str, show: Any = "{:,.10g}".format) -> None:
    """Call this after plotting. Ticks are plain numbers, at 1, 2 and 5 where there is room."""
    getattr(axes, f"set_{which}scale")("log")
    axis, (low, high) = getattr(axes, f"{which}axis"), getattr(axes, f"get_{which}lim")()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < (60 if which == "x" else 1000) else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: show(value)))
    axis.set_minor_formatter(NullFormatter())


def save(axes: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(path, dpi=130)


def as_svg(axes: Any) -> bytes:
    axes.figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()


def spending_of(results: Sequence[Result]) -> str:
    return "n_reference" if any(result.n_reference for result in results) else "n_cot"


def comparison(results: Sequence[Result], spending: str | None = None, size: tuple[float, float] = (6.4, 4.0)) -> Any:
    """Validation error after each phase. A star marks a certified end, and a cross any other."""
    spending = spending or spending_of(results)
    axes, labelled, floor = canvas(SPENDING[spending], "validation error", size), set(), results[0].epsilon / 10
    for result in results:
        spent = accumulate(phase[spending] for phase in result.phases)
        points = [
            (x, max(p["error"], floor))
            for x, p in zip(spent, result.phases, strict=True)
            if x and p["error"] is not None
        ]
        if points:
            colour, label = COLOURS.get(result.method, GREY), None if result.method in labelled else result.method
            axes.plot(
                *zip(*points, strict=True), ".-", color=colour, alpha=0.75, linewidth=1.2, markersize=3, label=label
            )
            axes.plot(*points[-1], "*" if result.certified else "x", color=colour, markersize=10)
            labelled.add(result.method)
    axes.axhline(results[0].epsilon, color="black", linestyle="--", linewidth=0.8, label="target")
    if labelled:
        logarithmic(axes, "x")
    logarithmic(axes, "y", percent)
    axes.legend(frameon=False)
    return axes


def by_phase(result: Result, err_star: float | None) -> Any:
    axes = canvas("phase", "share")
    for name, colour in (("err_j", BLUE), ("p_j", GREEN)):
        points = [(phase["phase"], phase[name]) for phase in result.phases if phase[name] is not None]
        axes.plot([x for x, _ in points], [y for _, y in points], ".-", color=colour, label=name)
    if err_star:
        axes.axhline(err_star, color=BLUE, linestyle="--", linewidth=0.8, label="err★")
    for i, phase in enumerate(phase["phase"] for phase in result.phases if phase["aborted"]):
        axes.axvspan(phase - 0.5, phase + 0.5, color=RED, alpha=0.12, linewidth=0, label=None if i else "ABORT")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    return axes


def error_by_share(result: Result, confidences: Mapping[str, pl.DataFrame]) -> Any:
    """The error among the prompts that the model is surest of, on each held-out side."""
    axes, highest = canvas("share of prompts answered, surest first", "error among them"), result.epsilon
    for side, rows in confidences.items():
        correct = rows["correct"].to_numpy()
        _, n, n_wrong = curve(rows["confidence"].to_numpy(), correct)
        shares, errors = [*n / len(rows), 1], [*n_wrong / n, (~correct).mean()]
        style = ".-" if len(shares) < 30 else "-"
        axes.plot(shares, errors, style, color=BLUE if side == "certificate" else GREY, linewidth=1.2, label=side)
        highest = max(highest, errors[-1])
    axes.axhline(result.epsilon, color="black", linestyle="--", linewidth=0.8, label="target")
    if result.confident_share is not None:
        point = result.confident_share, result.confident_error_bound
        axes.plot(*point, "*", color=GREEN, markersize=12, label="certified bound")
    axes.set(xlim=(0, 1.02), ylim=(-0.03 * highest, 1.25 * highest))  # the first few prompts' error is only noise
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: percent(value)))
    axes.legend(frameon=False, loc="upper left")
    return axes


def histogram(counts: Mapping[int, int]) -> Any:
    axes = canvas("rank: judges that were right", "validation prompts")
    axes.bar(list(counts), list(counts.values()), color=BLUE)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if counts and max(counts.values()) > 30 * min(counts.values()):
        axes.set_ylim(0.5, 2 * max(counts.values()))
        logarithmic(axes, "y")
    return axes
