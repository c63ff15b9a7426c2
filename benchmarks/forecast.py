"""How often the forecast covers what a run went on to need, with each run cut short after each of its rounds.

It takes the automaton's runs on seeds that the forecast's constants were not chosen on, and whatever other certified
one-model runs the benchmarks' home has.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from autotune.method.forecast import Forecast, forecast
from autotune.method.history import History
from autotune.method.records import Measured, Stop
from autotune.storage.run import Run, all_runs
from benchmarks.common import automaton, options, run, show

SEEDS = range(100, 110)
SHARES = (1 / 4, 0.9)  # of its final traces, between which a run is cut


def cut_short(whole: History) -> Iterator[tuple[Forecast | None, int]]:
    """Each forecast, with the traces that were really still to come before the first stop."""
    records = whole.records[: next(i for i, record in enumerate(whole.records) if isinstance(record, Stop))]
    n_needed, history = sum(getattr(record, "n_cot", 0) for record in records), History()
    for record in records:
        history.add(record)
        if isinstance(record, Measured) and SHARES[0] * n_needed <= history.total("n_cot") <= SHARES[1] * n_needed:
            yield forecast(history), n_needed - int(history.total("n_cot"))


def row(name: str, cuts: list[tuple[Forecast | None, int]]) -> list[str]:
    made = [(expected, n) for expected, n in cuts if expected]
    ranges = [(expected.traces_least, expected.traces_most, n) for expected, n in made if expected.traces_least]
    widths = [most / least for least, most, _ in ranges if most]
    n_covered = sum(least <= n <= (most or n) for least, most, n in ranges)
    counts = (len(cuts), len(made), n_covered, len(ranges) - len(widths), len(made) - len(ranges))
    return [name, *map(str, counts), f"{statistics.median(widths):.1f}×" if widths else "-"]


if __name__ == "__main__":
    options()
    for method in ("counterexample", "uniform"):
        for seed in SEEDS:
            run(automaton(method, 0.01, seed))
    groups = defaultdict(list)
    for opened in map(Run.open, all_runs()):
        config, stops = opened.config, opened.history.stops
        if (
            stops
            and stops[0].reason == "certified"
            and opened.components.curriculum.can_tighten
            and not config.reference
        ):
            name = config.problem.name if config.problem else config.prompts.path.parent.name
            groups[f"{name}, `{config.method}`"] += cut_short(opened.history)
    header = ["runs", "cuts", "forecasts", "covered", "with no upper end", "wrongly out of reach", "median width"]
    show("forecast", header, [row(name, cuts) for name, cuts in sorted(groups.items())])
