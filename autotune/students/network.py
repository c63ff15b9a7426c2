"""A causal language model at the level of tokens: generate, and score continuations."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from autotune.errors import InputError
from autotune.students.decoding import Decoded, Decoder, FastDecoder, StockDecoder, decode
from autotune.students.tree import Tokens, Tree, by_tokens, is_cpu_bfloat16, logits_at, tree_attention
from autotune.types import Ints, Seeds

Pair = tuple[Tokens, Tokens]  # a prompt and its continuation
SMALL = 1e9  # parameters, up to which a second copy of the weights is spent on speed


def pick_device(name: str) -> torch.device:
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f'device = "{name}", but torch finds no CUDA device here. Use "auto".')
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)


def pick_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it natively. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "avx512_bf16")))
    return torch.bfloat16 if native else torch.float32


class Network:
    def __init__(self, module: Any, fast: bool = True) -> None:
        self.module = module.eval()
        config = module.config.get_text_config()
        self.max_positions: int | None = getattr(config, "max_position_embeddings", None)
        heads = getattr(config, "num_attention_heads", 1)
        key_width = getattr(config, "num_key_value_heads", None) or heads
        key_width *= getattr(config, "head_dim", None) or config.hidden_size // heads
        # Batch sizes follow from the hardware's totals, never from what is free, so that results repeat.
        on_gpu = module.device.type == "cuda"
        memory = torch.cuda.get_device_properties(module.device).total_memory // 4 if on_gpu else 3 << 30
        self.cache_tokens = memory // (2 * config.num_hidden_layers * key_width * module.dtype.itemsize)
        self.chunk_tokens = 8192 if on_gpu else max(1024, (1 << 20) // config.hidden_size)
        # Prompts that are read at once. On a GPU, each block adds launches to every step.
        self.block_tokens = min(self.cache_tokens // 8, 1 << 15) if on_gpu else self.chunk_tokens
        # A processor's matrix products gain nothing from more rows, and each batch is padded to its longest.
        self.most_rows = 4096 if on_gpu or config.hidden_size < 256 else 96
        self.packed: dict[torch.nn.Linear, Tensor] = {}  # whoever changes the weights clears this
        windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
        self.fast_length = min(filter(None, windows), default=np.inf) if fast and self._fast_path_agrees() else 0

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[Tokens], limits: Ints, stops: Tokens, seeds: Seeds | None, temperature: float = 1.0
    ) -> list[Decoded]:
        """One continuation for each prompt; none for a prompt whose limit leaves no room."""
        results = [Decoded([], False, 0.0)] * len(prompts)
        order = sorted(np.flatnonzero(limits > 0).tolist(), key=lambda i: (len(prompts[i]), prompts[i]))
        sizes = [len(prompts[i]) + limits[i] for i in order]
        for batch in by_tokens([max(size, self.cache_tokens // self.most_rows) for size in sizes], self.cache_tokens):
            fast = max(sizes[batch]) <= self.fast_length
            decoder = FastDecoder(self.module, self.block_tokens) if fast else StockDecoder(self.module)
            rows = order[batch]
            own_seeds = None if seeds is None else seeds[rows]
            with self._packed_layers():
                decoded = decode(decoder, [prompts[i] for i in rows], limits[rows], stops, own_seeds, temperature)
            for i, result in zip(rows, decoded, strict=True):
                results[i] = result
        return results

    def attention_for(self, pairs: Sequence[Pair]) -> AbstractContextManager[None]:
        """Hold this around `log_probs`, and around its backward pass, which may run the layers again."""
        fast = max(len(prompt) + len(target) for prompt, target in pairs) <= self.fast_length
        return tree_attention(self.module) if fast else nullcontext()

    def log_probs(self, pairs: Sequence[Pair]) -> Tensor:
        """log p(continuation | prompt) for each pair, with gradients. Prompt tokens carry no loss."""
        device = self.module.device
        sequences = [prompt + target[:-1] for prompt, target in pairs]
        owners = torch.repeat_interleave(torch.tensor([len(target) for _, target in pairs], device=device))
        places = torch.tensor([len(p) - 1 + t for p, target in pairs for t in range(len(target))], device=device)
        if self.module.config._attn_implementation == "autotune":
            tree = Tree(sequences, device)
            logits = logits_at(self.module, tree, tree.tokens, tree.positions, tree.paths[owners, places])
        else:
            padded = pad_sequence([torch.tensor(sequence, device=device) for sequence in sequences], batch_first=True)
            logits = self.module(input_ids=padded, use_cache=False).logits[owners, places]
        labels = torch.tensor([token for _, target in pairs for token in target], device=device)
        losses = cross_entropy(logits.float(), labels, reduction="none")
        return -losses.new_zeros(len(pairs)).index_add(0, owners, losses)

    @contextmanager
    def _packed_layers(self) -> Iterator[None]:
        """oneDNN rearranges a bfloat16 weight for every product, unless it is given a rearranged copy."""
        module = self.module
        if not self.packed and is_cpu_bfloat16(module) and module.num_parameters() <= SMALL:
            layers = (layer for layer in module.modules() if type(layer) is torch.nn.Linear)
            self.packed = {layer: torch.ops.mkldnn._reorder_linear_weight(layer.weight, 96) for layer in layers}
        for layer, weight in self.packed.items():
            vars(layer)["forward"] = partial(_packed_forward, weight, layer.bias)
        try:
            yield
        finally:
            for layer in self.packed:
                del layer.forward

    @torch.no_grad()
    def _fast_path_agrees(self) -> bool:
        """Try both paths on a few tokens. State-space layers, ALiBi and attention sinks fail here."""
        prompts, device = [[5, 9, 3, 7, 11], [5, 9, 8], [6, 4, 10, 3]], self.module.device
        stock, fast = StockDecoder(self.module), FastDecoder(self.module, self.block_tokens)

        def logits(decoder: Decoder) -> Tensor:
            first, rows = decoder.start(prompts), decoder.keep(np.array([False, True, True]))
            return torch.cat([first, decoder.step(torch.tensor(11 + rows, device=device))[rows.argsort()]])

        try:
            with _in_float32(self.module):
                expected, found = logits(stock), logits(fast)
        except Exception:  # an architecture that does not pass the layout on can fail in any way
            return False
        return bool(fast.blocks[0].cache) and bool(((found - expected).abs().mean(1) <= 1e-3 * expected.std(1)).all())


def _packed_forward(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


@contextmanager
def _in_float32(module: Any) -> Iterator[None]:
    """bfloat16's rounding would hide a wrong path. A large model is widened a layer at a time, to spare memory."""
    originals = {parameter: parameter.data for parameter in module.parameters()}
    is_large = module.num_parameters() > SMALL

    def widen(layer: torch.nn.Module, *_: Any) -> None:
        for parameter in layer.parameters(recurse=False):
            parameter.data = parameter.data.float()

    def restore(layer: torch.nn.Module, *_: Any) -> None:
        for parameter in layer.parameters():
            parameter.data = originals[parameter]

    with ExitStack() as undo:
        undo.callback(restore, module)
        for layer in module.modules():
            undo.enter_context(layer.register_forward_pre_hook(widen))
            if is_large:
                undo.enter_context(layer.register_forward_hook(restore))
        yield
