"""What each part of the default method is worth: traces to a certified error, with one part changed at a time."""

from functools import partial

from benchmarks.common import addition, automaton, in_parallel, median_and_range, options, show, tighten
from benchmarks.variants import varied

PROBLEMS = {
    "automaton": (automaton, 0.01, range(10, 15), ["double quotas", "8 retries"]),
    "mislabelled": (partial(automaton, mislabelled=0.05), 0.1, range(10, 15), ["trusting gold"]),
    "addition": (addition, 0.01, range(10, 11), ["no retries"]),
}


def main() -> None:
    arguments = options(PROBLEMS)
    for problem in arguments.only:
        config_of, epsilon, seeds, variants = PROBLEMS[problem]
        lines = []
        for variant in ("", *variants):
            configs = [varied(config_of("counterexample", epsilon, seed), variant) for seed in seeds]
            runs = [result for [result] in in_parallel(partial(tighten, epsilons=[epsilon]), configs, arguments.jobs)]
            costs = (median_and_range(runs, cost) for cost in ("n_cot", "n_student", "seconds"))
            lines.append((variant or "the default", f"{sum(run.certified for run in runs)}/{len(runs)}", *costs))
        show(problem, ["variant", "certified", "traces", "screening rollouts", "seconds"], lines)


if __name__ == "__main__":
    main()
