"""The fast path: what plain transformers and peft compute, up to rounding, with less work.

    tree          computes the tokens that sequences share (a chat template, a prompt) only once
    attention     plugs that into a transformers model, and holds the attention kernels
    decoder       decodes on that, with rows that come and go
    cache         its key-value cache, which is written in place
    lora          a LoRA forward pass with fewer operations, for training
    onednn        a CPU's matrix products, for any architecture
    agreement     the check that decides whether a model may take the fast path
    private_api   every use of a library's private names

There is no option for it. `Network` runs the agreement check when it is given a model. If that passes,
the first five serve every sequence that fits in the model's attention window; otherwise plain transformers does.
"""
