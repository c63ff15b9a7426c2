"""Built-in problems, which need no file, no download and no teacher."""

from autotune.config import run as config
from autotune.problems.addition import Addition
from autotune.problems.automaton import Automaton
from autotune.problems.base import Drawn, Problem

__all__ = ["Addition", "Automaton", "Drawn", "Problem", "build_problem"]


def build_problem(settings: config.ProblemConfig, seed: int) -> Problem:
    return (
        Automaton(settings, seed)
        if isinstance(settings, config.AutomatonConfig)
        else Addition(seed, settings.mislabelled)
    )
