"""Students learn from traces and answer prompts. They import without Prefect, MLflow or polars.

There is one module for each kind: `table`, `transformer`, `huggingface` and `python`. The two neural
kinds share the rest, from the top down:

    neural           their base class: load a model, train one
    language_model   prompts in, text out
    codec            text to tokens and back
    network          tokens in, tokens or log-probabilities out
    decoding         the decoding loop
    training         the training loop
    checkpoint       its state on disk
    served           decoding on a vLLM server instead
    fast/            faster ways to compute the same, which a first reading can skip
"""
