"""The real curricula and certificate policy on a made-up student, with no run folder."""

import json

import numpy as np

from autotune.config import Config
from autotune.curricula import build_curriculum
from autotune.method import certificate, thresholds
from autotune.method.history import History
from autotune.method.moves import next_move
from autotune.method.records import (
    Calibrated,
    Calibration,
    Configured,
    Edition,
    Look,
    Measured,
    Plan,
    Queried,
    Ranked,
    Sampled,
    Scored,
    ThresholdLook,
    ThresholdScored,
    Trained,
)

FILES = {"prompts": {"path": "p.jsonl"}, "teacher": {"kind": "recorded"}, "student": {"kind": "transformer"}}


class Simulated:
    """`failures(model, side)` is how many of today's held-out prompts a model fails.

    `scores(model, side)` is its confidence in each, and whether it is right. Without it, the student has no confidence.
    """

    def __init__(self, failures=None, scores=None, **settings):
        self.scores = scores
        self.history, self.failures, self.settings = History(), failures, {"name": "run", "epsilon": 0.1} | FILES
        self.configure(**settings)

    def configure(self, **changes):
        changed = tuple(f"{key}.traces" if key == "budget" else key for key in changes) if self.history.records else ()
        self.settings |= changes
        config = Config.model_validate(self.settings).model_dump_json()
        habits = {"first_quota": 32, "shard_size": 256, "has_confidence": self.scores is not None}
        self.history.add(Configured(config, changed, "0", "{}", json.dumps({}), **habits))
        return self

    def prompts(self, n_certificate=500, n_validation=500):
        number = len(self.history.editions)
        self.history.add(Edition(number, str(number), str(number), 10**6, 10**5, n_validation, n_certificate))
        return self

    def next(self):
        history = self.history
        return next_move(history, build_curriculum(history.config, history.first_config.epsilon))

    def round(self, plan, n_wrong=None, n_served=None, fitted=True, err_j=0.1):
        """Carry out a plan. Every prompt that it selects gets a trace."""
        history, n = self.history, plan.quota if n_served is None else n_served
        model = plan.round if n or (plan.train_more and history.total("n_kept")) else plan.fallback
        n_wrong = self.failures(model, "validation") if n_wrong is None else n_wrong
        n_scored = history.edition.n_validation
        for record in (
            plan,
            Ranked(n, 0, 0, 0, 0),
            Sampled(n, aborted=n < plan.quota, cursor=plan.start + n),
            Queried(n, plan.start + n, n, n, 0, n, 0, 0, 0, 0.0, 0.0, 0),
            Trained(model, fitted=fitted),
            Measured(n_scored, n_wrong, n_wrong / n_scored, err_j, 1.0, n_scored, 0, 0, 0),
        ):
            history.add(record)
        return self

    def score(self, look, n_wrong):
        self.history.add(look)
        self.history.add(Scored(n_wrong, certificate.bound_of(look, n_wrong), 0, 0, 0, 0))
        return self

    def calibrate(self, move):
        scores = self.scores(move.members[-1], move.side)
        self.history.add(move)
        if isinstance(move, Calibration):
            self.history.add(Calibrated(thresholds.choose(move, *scores), 0, 0, 0))
        else:
            self.history.add(ThresholdScored(*thresholds.tally(move, *scores), 0, 0, 0))

    def run(self):
        while certificate.has_work(self.history):
            match move := self.next():
                case Plan():
                    self.round(move)
                case Look():
                    self.score(move, self.failures(move.members[-1], "certificate"))
                case Calibration() | ThresholdLook():
                    self.calibrate(move)
                case _:
                    self.history.add(move)
        return self


# How a row's chance of being failed varies with the confidence in it, which is uniform. Each has a mean of 1.
RISKS = {
    "useless": np.ones_like,
    "good": lambda confidence: 2 * (1 - confidence),
    "two levels": lambda confidence: np.where(confidence < 1 / 3, 2, 0.5),
}


class GrowingFile:
    """Each row has a chance of being failed. Models fail independently, which gives a false certificate most tries."""

    def __init__(self, seed, confidence="useless", flattery=1):
        """Validation's error is `flattery` times too low, which tempts the run to look."""
        self.risk, self.flattery = RISKS[confidence], flattery
        self.seed, self.chances = seed, {"validation": [], "certificate": []}

    def append(self, n_certificate, n_validation, error):
        self.chances["certificate"] += [error] * n_certificate
        self.chances["validation"] += [error / self.flattery] * n_validation
        return len(self.chances["certificate"]), len(self.chances["validation"])

    @property
    def error(self):
        return np.mean(self.chances["certificate"])

    def error_above(self, threshold):
        return self.error * self.risk(np.linspace(threshold, 1, 10_001)).mean()

    def confidence(self, model, side):
        return np.random.default_rng([self.seed, model + 1, len(side), 1]).random(len(self.chances[side]))

    def scores(self, model, side):
        return self.confidence(model, side), ~self.failed(model, side)

    def failed(self, model, side):
        draws = np.random.default_rng([self.seed, model + 1, len(side)]).random(len(self.chances[side]))
        return draws < self.chances[side] * self.risk(self.confidence(model, side))

    def failures(self, model, side):
        return int(self.failed(model, side).sum())


def fire(seed, errors, traces_a_firing=0, n_rows=500, confidence=None, flattery=1, **settings):
    """One firing for each error, which is that of the rows that it adds. Yields the history and the file."""
    file = GrowingFile(seed, confidence or "useless", flattery)
    simulated = Simulated(file.failures, file.scores if confidence else None, **settings)
    for firing, error in enumerate(errors):
        simulated.configure(budget={"traces": traces_a_firing * (firing + 1)})
        yield simulated.prompts(*file.append(*[n_rows if firing else 500] * 2, error)).run().history, file


def is_false(history, file):
    """The run claims epsilon, for the whole model or for a share, and the true error there is higher."""
    share = thresholds.certified_share(history)
    return bool(share and file.error_above(share.threshold) > history.config.epsilon)
