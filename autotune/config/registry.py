"""The curricula and verifiers that a config can name. To register one, add its line."""

METHODS = {
    "counterexample": "autotune.curricula.growing:Counterexample",
    "uniform": "autotune.curricula.growing:Uniform",
    "autotune": "autotune.curricula.boosted:AutoTune",
    "autotune-stochastic": "autotune.curricula.boosted:AutoTuneStochastic",
    "filter-once": "autotune.curricula.growing:FilterOnce",
    "answer-only": "autotune.curricula.growing:Uniform",  # short for `uniform` with the gold answers as its source
}

VERIFIERS = {
    "exact": "autotune.verifiers.simple:Exact",
    "number": "autotune.verifiers.simple:Number",
    "math": "autotune.verifiers.maths:Math",
    "choice": "autotune.verifiers.simple:Choice",
    "text": "autotune.verifiers.simple:Text",
    "json": "autotune.verifiers.json_answers:Json",
    "sql": "autotune.verifiers.sql:Sql",
    "python": "autotune.verifiers.function:FunctionVerifier",
}
BOOSTED = ("autotune", "autotune-stochastic")
