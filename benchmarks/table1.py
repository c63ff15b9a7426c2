"""The paper's Table 1, measured on the automaton: cost against 1/epsilon and against coverage."""

from itertools import groupby

import numpy as np

from autotune.commands import plots
from benchmarks.common import IMAGES, automaton, in_parallel, median, median_and_range, options, run, show

WIDE, NARROW, LOOSE = (0.1, 0.03, 0.01, 0.003, 0.001), (0.1, 0.03, 0.01), (0.3, 0.2)
# A boosted run screens about k^2/epsilon times a constant, which takes hours at the tightest targets.
TEACHER = {"uniform": WIDE, "counterexample": WIDE, "autotune": NARROW, "autotune-stochastic": LOOSE}
RL = {"uniform": NARROW, "counterexample": (*NARROW, 0.001), "autotune": NARROW, "autotune-stochastic": LOOSE}
COVERED = {"uniform": 0.1, "counterexample": 0.1, "autotune": 0.1, "autotune-stochastic": 0.3}

SWEEPS = {  # the axis, the costs, and for each point: its method, its x, and the run's epsilon and coverage
    "reference": ("1/ε", ["n_comp", "n_reference"], [(m, 1 / e, e, 64) for m, own in RL.items() for e in own]),
    "teacher": ("1/ε", ["n_cot"], [(m, 1 / e, e, 0) for m, own in TEACHER.items() for e in own]),
    "coverage": ("C_seq", ["n_comp", "n_reference"], [(m, c, e, c) for m, e in COVERED.items() for c in (4, 16, 64)]),
}


def main() -> None:
    arguments = options(SWEEPS)
    for name in arguments.only:
        axis, costs, points = SWEEPS[name]
        n_seeds = [
            3 if m.startswith("autotune") and (m, e, c) != ("autotune", 0.01, 64) else 5 for m, _, e, c in points
        ]
        configs = [
            automaton(m, e, seed, c) for (m, _, e, c), n in zip(points, n_seeds, strict=True) for seed in range(n)
        ]
        results = iter(in_parallel(run, configs, arguments.jobs))
        cells = [
            (method, x, [next(results) for _ in range(n)]) for (method, x, *_), n in zip(points, n_seeds, strict=True)
        ]
        rows = [
            (
                m,
                f"{x:.4g}",
                *(median_and_range(runs, c) for c in costs),
                f"{sum(r.certified for r in runs)}/{len(runs)}",
            )
            for m, x, runs in cells
        ]
        show(name, ["method", axis, *costs, "certified"], rows)

        axes, slopes = plots.canvas(axis, costs[0], (5.6, 4.0)), []
        for method, own in groupby(cells, key=lambda cell: cell[0]):
            _, xs, runs = zip(*own, strict=True)
            ys = [[median(point, cost) for point in runs] for cost in costs]
            fitted = [np.polyfit(np.log(xs), np.log(y), 1)[0] for y in ys]
            slopes.append((method, *(f"{slope:.2f}" for slope in fitted)))
            axes.plot(xs, ys[0], "o-", color=plots.COLOURS[method], label=f"{method}: slope {fitted[0]:.2f}")
        show(f"{name}: log-log slopes", ["method", *costs], slopes)
        plots.logarithmic(axes, "x")
        plots.logarithmic(axes, "y")
        axes.figure.legend(frameon=False, loc="outside upper center", ncols=2, fontsize="small")
        plots.save(axes, IMAGES / f"table1-{name}.png")


if __name__ == "__main__":
    main()
