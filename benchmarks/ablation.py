"""What each part of the default method is worth: traces to a certified 1%, with one part changed at a time."""

from functools import partial

from benchmarks.common import addition, automaton, in_parallel, median_and_range, options, show, tighten
from benchmarks.variants import varied

PROBLEMS = {
    "automaton": (automaton, range(10, 15), ["double quotas", "8 retries"]),
    "addition": (addition, range(10, 11), ["no retries"]),
}


def main() -> None:
    arguments = options(PROBLEMS)
    for problem in arguments.only:
        config_of, seeds, variants = PROBLEMS[problem]
        lines = []
        for variant in ("", *variants):
            configs = [varied(config_of("counterexample", 0.01, seed), variant) for seed in seeds]
            runs = [result for [result] in in_parallel(partial(tighten, epsilons=[0.01]), configs, arguments.jobs)]
            costs = (median_and_range(runs, cost) for cost in ("n_cot", "n_student", "seconds"))
            lines.append((variant or "the default", f"{sum(run.certified for run in runs)}/{len(runs)}", *costs))
        show(problem, ["variant", "certified", "traces", "screening rollouts", "seconds"], lines)


if __name__ == "__main__":
    main()
