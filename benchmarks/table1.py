"""The paper's Table 1, measured on the automaton: cost against 1/epsilon and against coverage."""

from itertools import groupby

import numpy as np

from autotune.commands import plots
from benchmarks.boosted import SEEDS, contender, n_certified
from benchmarks.common import IMAGES, in_parallel, median, median_and_range, options, run, show

CARRIED, STOCHASTIC = "autotune, carry_over", "autotune-stochastic"
SLOW = ("autotune", STOCHASTIC)  # these get three seeds
WIDE, NARROW, LOOSE = (0.1, 0.03, 0.01, 0.003, 0.001), (0.1, 0.03, 0.01), (0.4, 0.3, 0.2)
# A boosted run screens about k^2/epsilon times a constant, so the tightest targets are left out.
TEACHER = {"uniform": WIDE, "counterexample": WIDE, "autotune": NARROW, CARRIED: NARROW, STOCHASTIC: LOOSE}
RL = TEACHER | {"uniform": NARROW, "counterexample": (*NARROW, 0.001)}
COVERED = dict.fromkeys(TEACHER, 0.1) | {STOCHASTIC: 0.3}

SWEEPS = {  # the axis, the costs, and for each point: its method, its x, and the run's epsilon and coverage
    "reference": ("1/ε", ["n_comp", "n_reference"], [(m, 1 / e, e, 64) for m, own in RL.items() for e in own]),
    "teacher": ("1/ε", ["n_cot"], [(m, 1 / e, e, 0) for m, own in TEACHER.items() for e in own]),
    "coverage": ("C_seq", ["n_comp", "n_reference"], [(m, c, e, c) for m, e in COVERED.items() for c in (4, 16, 64)]),
}


def main() -> None:
    arguments = options(SWEEPS)
    for name in arguments.only:
        axis, costs, points = SWEEPS[name]
        configs = [[contender(m, e, seed, c) for seed in SEEDS[: 3 if m in SLOW else 5]] for m, _, e, c in points]
        results = iter(in_parallel(run, [config for own in configs for config in own], arguments.jobs))
        cells = [(m, x, [next(results) for _ in own]) for (m, x, *_), own in zip(points, configs, strict=True)]
        rows = [(m, f"{x:.4g}", *(median_and_range(runs, c) for c in costs), n_certified(runs)) for m, x, runs in cells]
        show(name, ["method", axis, *costs, "certified"], rows)

        axes, slopes = plots.canvas(axis, costs[0], (5.6, 4.0)), []
        for method, own in groupby(cells, key=lambda cell: cell[0]):
            _, xs, runs = zip(*own, strict=True)
            ys = [[median(point, cost) for point in runs] for cost in costs]
            fitted = [np.polyfit(np.log(xs), np.log(y), 1)[0] for y in ys]
            slopes.append((method, *(f"{slope:.2f}" for slope in fitted)))
            line, colour = "o--" if method == CARRIED else "o-", plots.COLOURS[method.partition(",")[0]]
            axes.plot(xs, ys[0], line, color=colour, label=f"{method}: slope {fitted[0]:.2f}")
        show(f"{name}: log-log slopes", ["method", *costs], slopes)
        plots.logarithmic(axes, "x")
        plots.logarithmic(axes, "y")
        axes.figure.legend(frameon=False, loc="outside upper center", ncols=2, fontsize="small")
        plots.save(axes, IMAGES / f"table1-{name}.png")


if __name__ == "__main__":
    main()
