"""Curricula decide which prompts to accept, how models combine, and when to stop."""

from pkgutil import resolve_name

from autotune.config import Config
from autotune.config.registry import METHODS
from autotune.curricula.base import Curriculum, Move

__all__ = ["Curriculum", "Move", "build_curriculum"]


def build_curriculum(config: Config, first_epsilon: float | None = None) -> Curriculum:
    return resolve_name(METHODS[config.method])(config, first_epsilon or config.epsilon)
