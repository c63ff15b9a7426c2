"""The real curricula and certificate policy on a made-up student, with no run folder."""

import json

import numpy as np

from autotune.config import Config
from autotune.curricula import build_curriculum
from autotune.method import certificate
from autotune.method.history import History
from autotune.method.moves import next_move
from autotune.method.records import Configured, Edition, Look, Measured, Plan, Queried, Ranked, Sampled, Scored, Trained

FILES = {"prompts": {"path": "p.jsonl"}, "teacher": {"kind": "recorded"}, "student": {"kind": "transformer"}}


class Simulated:
    """`failures(model, side)` is how many of today's held-out prompts a model fails."""

    def __init__(self, failures=None, **settings):
        self.history, self.failures, self.settings = History(), failures, {"name": "run", "epsilon": 0.1} | FILES
        self.configure(**settings)

    def configure(self, **changes):
        changed = tuple(f"{key}.traces" if key == "budget" else key for key in changes) if self.history.records else ()
        self.settings |= changes
        config = Config.model_validate(self.settings).model_dump_json()
        self.history.add(Configured(config, changed, "0", "{}", json.dumps({}), first_quota=32, shard_size=256))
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

    def run(self):
        while certificate.has_work(self.history):
            match move := self.next():
                case Plan():
                    self.round(move)
                case Look():
                    self.score(move, self.failures(move.members[-1], "certificate"))
                case _:
                    self.history.add(move)
        return self


class GrowingFile:
    """Each row has a chance of being failed. Models fail independently, which gives a false certificate most tries."""

    def __init__(self, seed):
        self.seed, self.chances = seed, {"validation": [], "certificate": []}

    def append(self, n_certificate, n_validation, error):
        self.chances["certificate"] += [error] * n_certificate
        self.chances["validation"] += [error] * n_validation
        return len(self.chances["certificate"]), len(self.chances["validation"])

    @property
    def error(self):
        return np.mean(self.chances["certificate"])

    def failed(self, model, side):
        draws = np.random.default_rng([self.seed, model + 1, len(side)]).random(len(self.chances[side]))
        return draws < self.chances[side]

    def failures(self, model, side):
        return int(self.failed(model, side).sum())


def fire(seed, errors, traces_a_firing=0, n_rows=500, **settings):
    """One firing for each error, which is that of the rows that it adds. Yields the history and the file."""
    file = GrowingFile(seed)
    simulated = Simulated(file.failures, **settings)
    for firing, error in enumerate(errors):
        simulated.configure(budget={"traces": traces_a_firing * (firing + 1)})
        yield simulated.prompts(*file.append(*[n_rows if firing else 500] * 2, error)).run().history, file
