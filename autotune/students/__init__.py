"""Students learn from traces and answer prompts. They import without Prefect, MLflow or polars.

There is one module for each kind: `table`, `transformer`, `huggingface` and `python`. The two neural
kinds share the rest, from the top down:

    neural           their base class: load a model, train one, export one
    adapters         which layers LoRA adapts, and changing adapters
    trial            the example for a trial step of training
    usage            the code and settings that go with an exported model
    language_model   prompts in, text out
    codec            text to tokens and back, with `chat_template` and `thoughts`
    network          tokens in, tokens or log-probabilities out
    traits           what an architecture needs and allows
    decoding         the decoding loop, which drives `stock_decoder` or the fast one
    training         the training loop, and `checkpoint` its state on disk
    output_layer     the loss, in chunks
    memory           what a model takes, and gradient checkpointing
    hardware         what differs between devices
    served           decoding on a vLLM server instead
    fast/            faster ways to compute the same, which a first reading can skip
"""
