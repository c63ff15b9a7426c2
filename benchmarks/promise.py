"""Do Algorithms 1, 3 and 5 keep the paper's promise in 1 - delta of seeds, on prompts that no run has seen?"""

import numpy as np

from autotune.problems import Drawn
from autotune.rules import SPREAD_SAMPLES
from autotune.storage.run import Run
from autotune.tasks.panels import panel_of
from benchmarks.common import Settings, automaton, in_parallel, options, run, show

EPSILON, SEEDS, FRESH = 0.1, range(40), range(10**8, 10**8 + 4000)
ALGORITHMS = {
    "1": lambda seed: automaton("autotune", EPSILON, seed),
    "3": lambda seed: automaton(
        "autotune-stochastic", EPSILON, seed, states=6, symbols=12, length=8, slip=0.002, prompts=18_000
    ),
    "5": lambda seed: automaton("autotune", EPSILON, seed, coverage=64),
}


def failing_share(config: Settings) -> float:
    """The vote's error; for Algorithm 3, the share of prompts on which the mixture's accuracy is below 3/5."""
    opened = Run.open(run(config).path)
    panel = panel_of(opened, Drawn(opened.parts.problem, "certificate", FRESH.stop).take(FRESH))
    rule, members = opened.parts.curriculum.rule, opened.history.rounds[-1].members
    if (n_right := rule.spread(panel, members)) is not None:
        return float((n_right < 3 / 5 * SPREAD_SAMPLES).mean())
    return float(1 - panel.correct(panel.everyone, rule.vote(panel, members).answers).mean())


def main() -> None:
    arguments, rows = options(ALGORITHMS), []
    for name in arguments.only:
        shares = np.array(in_parallel(failing_share, list(map(ALGORITHMS[name], SEEDS)), arguments.jobs))
        rows.append(
            (name, f"{(shares <= EPSILON).sum()} of {len(shares)}", f"{np.median(shares):.1%}", f"{shares.max():.1%}")
        )
    show(f"epsilon = {EPSILON}, delta = 0.05", ["Algorithm", "seeds within ε", "median", "worst"], rows)


if __name__ == "__main__":
    main()
