"""The fast path: what plain transformers and peft compute, up to rounding, with less work.

    tree          computes the tokens that sequences share (a chat template, a prompt) only once
    attention     plugs that into a transformers model, and holds the attention kernels
    decoder       decodes with a key-value cache that is written in place and drops finished rows
    lora          a LoRA forward pass with fewer operations, for training
    prepacked     linear weights in oneDNN's layout, for decoding
    agreement     the check that decides whether a model may take the fast path
    private_api   every use of a library's private names

There is no option for it. `Network` runs the agreement check when it is given a model. If that passes,
the first four serve every batch that fits in the model's attention window; otherwise plain transformers
does. Prepacked weights serve any model of up to a billion parameters in bfloat16 on a CPU.
"""
