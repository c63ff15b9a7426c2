"""A run's next move: a round, a look at the certificate side, or a stop."""

from autotune.curricula import Curriculum, Move
from autotune.errors import AutoTuneError
from autotune.method import certificate
from autotune.method.history import History
from autotune.method.records import Plan, Stop


def next_move(history: History, curriculum: Curriculum) -> Move:
    """A look that changed prompts call for comes first. The record cannot be undone, so the move is checked."""
    move = certificate.due_look(history) or curriculum.next(history)
    name = type(curriculum).__name__
    if isinstance(move, Stop) and not 0 <= move.look < len(history.certificates):
        raise AutoTuneError(f"{name} stopped without a look. End a run with certificate.conclude.")
    if isinstance(move, Plan) and move.round != len(history.rounds):
        raise AutoTuneError(f"{name} planned round {move.round}, and the next is {len(history.rounds)}.")
    return move
