"""Curricula decide which prompts to accept, how models combine, and when to stop."""

from autotune.config import Config, Method
from autotune.curricula.base import Curriculum, Move
from autotune.curricula.boosted import AutoTune, AutoTuneStochastic
from autotune.curricula.growing import Counterexample, FilterOnce, Uniform

__all__ = ["CURRICULA", "Curriculum", "Move", "build_curriculum"]

CURRICULA: dict[Method, type[Curriculum]] = {
    "counterexample": Counterexample,
    "uniform": Uniform,
    "filter-once": FilterOnce,
    "answer-only": Uniform,  # with gold answers as its source
    "autotune": AutoTune,
    "autotune-stochastic": AutoTuneStochastic,
}


def build_curriculum(config: Config, first_epsilon: float | None = None) -> Curriculum:
    return CURRICULA[config.method](config, first_epsilon or config.epsilon)
