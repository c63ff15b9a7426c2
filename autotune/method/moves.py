"""A run's next move: a round, a look at the certificate side, a step toward a certified share, or a stop."""

from autotune.curricula import Curriculum, Move
from autotune.errors import AutoTuneError
from autotune.method import certificate, thresholds
from autotune.method.history import History
from autotune.method.records import Calibration, Plan, Stop, ThresholdLook


def next_move(history: History, curriculum: Curriculum) -> Move | Calibration | ThresholdLook:
    """A look that changed prompts call for comes first. The record cannot be undone, so the move is checked."""
    move = certificate.due_look(history) or curriculum.next(history)
    name = type(curriculum).__name__
    if isinstance(move, Stop) and not 0 <= move.look < len(history.certificates):
        raise AutoTuneError(f"{name} stopped without a look. End a run with certificate.conclude.")
    if isinstance(move, Plan) and move.round != len(history.rounds):
        raise AutoTuneError(f"{name} planned round {move.round}, and the next is {len(history.rounds)}.")
    if isinstance(move, Stop):
        return thresholds.due_move(history) or move
    return move
