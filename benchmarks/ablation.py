"""What each part of the default method is worth: traces to a certified 1%, with one part changed at a time."""

from contextlib import ExitStack
from unittest.mock import patch

from autotune.storage.result import Result
from benchmarks.common import Settings, addition, automaton, in_parallel, options, show, spread, tighten

_METHOD, _STUDENTS = "autotune.curricula.growing.Counterexample", "autotune.students"
VARIANTS: dict[str, dict[str, object]] = {
    "no retries": {f"{_STUDENTS}.transformer.TransformerStudent.retries": 0},
    "no training on": {f"{_METHOD}._worth_training_more": lambda *_: False},
    "double quotas": {f"{_METHOD}.quota": lambda _, history, n: max(history.configured.first_quota, n // 8)},
    "8 retries": {f"{_STUDENTS}.table.TableStudent.retries": 8},
}
PROBLEMS = {
    "automaton": (automaton, range(10, 15), ["double quotas", "8 retries"]),
    "addition": (addition, range(10, 11), ["no retries", "no training on", "double quotas"]),
}


def varied(config: Settings) -> Result:
    with ExitStack() as changes:
        for name, value in VARIANTS.get(config.pop("variant"), {}).items():
            changes.enter_context(patch(name, value))
        return tighten(config, [config["epsilon"]])[0]


def main() -> None:
    arguments = options(PROBLEMS)
    for problem in arguments.only:
        config_of, seeds, variants = PROBLEMS[problem]
        lines = []
        for variant in ("", *variants):
            configs = [config_of("counterexample", 0.01, seed) | {"variant": variant} for seed in seeds]
            named = [config | {"name": f"{config['name']} {variant}".strip()} for config in configs]
            runs = in_parallel(varied, named, arguments.jobs)
            costs = (spread(runs, cost) for cost in ("n_cot", "n_student", "seconds"))
            lines.append((variant or "the default", f"{sum(run.certified for run in runs)}/{len(runs)}", *costs))
        show(problem, ["variant", "certified", "traces", "screening rollouts", "seconds"], lines)


if __name__ == "__main__":
    main()
