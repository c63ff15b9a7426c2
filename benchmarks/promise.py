"""Do Algorithms 1, 3 and 5 keep the paper's promise in 1 - delta of seeds, on prompts that no run has seen?"""

import numpy as np

from autotune.method.voting import ACCURACY_SAMPLES
from autotune.problems import Drawn
from autotune.steps.inputs import workbench_of
from autotune.storage.run import Run
from benchmarks.common import Settings, automaton, in_parallel, options, run, show

SEEDS, FRESH = range(40), range(10**8, 10**8 + 4000)
SMALL = {"states": 6, "symbols": 12, "length": 8, "prompts": 10_000}  # Algorithm 3 takes up to 40 rollouts a judge
ALGORITHMS = {
    "1": lambda seed: automaton("autotune", 0.1, seed),
    "3": lambda seed: automaton("autotune-stochastic", 0.2, seed, slip=0.002, **SMALL),
    "5": lambda seed: automaton("autotune", 0.1, seed, coverage=64),
}


def failing_share(config: Settings) -> float:
    """The vote's error; for Algorithm 3, the share of prompts on which the mixture's accuracy is below 3/5."""
    result = run(config)
    opened = Run.open(result.path)
    batch = workbench_of(opened).batch(Drawn(opened.components.problem, "certificate", FRESH.stop).take(FRESH))
    rule, members = opened.components.curriculum.rule, result.model
    if (n_right := rule.count_right_samples(batch, members)) is not None:
        return float((n_right < 3 / 5 * ACCURACY_SAMPLES).mean())
    return float(1 - batch.correct(batch.all_rows, rule.vote(batch, members).answers).mean())


def main() -> None:
    arguments, rows = options(ALGORITHMS), []
    for name in arguments.only:
        configs = list(map(ALGORITHMS[name], SEEDS))
        shares, epsilon = np.array(in_parallel(failing_share, configs, arguments.jobs)), configs[0]["epsilon"]
        kept = f"{(shares <= epsilon).sum()} of {len(shares)}"
        rows.append((name, epsilon, kept, f"{np.median(shares):.1%}", f"{shares.max():.1%}"))
    show("delta = 0.05", ["Algorithm", "ε", "seeds within ε", "median", "worst"], rows)


if __name__ == "__main__":
    main()
