"""The peers of the speed benchmark, as their own docs would have one use them."""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from autotune.students.hardware import pick_device, pick_dtype

DEVICE = pick_device("auto")


def load(model: str, attention: str, dtype: str = "auto") -> tuple[Any, Any]:
    module = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=pick_dtype(DEVICE, dtype), attn_implementation=attention
    )
    return module.to(DEVICE), transformers.AutoTokenizer.from_pretrained(model, padding_side="left")


def generate(loaded: tuple[Any, Any], prompts: Sequence[str], limit: int, batch: int, samples: int = 0) -> list[str]:
    """Sorted by length, `batch` sequences at a time."""
    (module, tokenizer), copies = loaded, samples or 1
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    tokens = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    order, texts = sorted(range(len(prompts)), key=lambda i: len(tokens[i])), {}
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": samples} if samples else {"do_sample": False}
    for start in range(0, len(order), step := max(1, batch // copies)):
        rows = order[start : start + step]
        inputs = tokenizer.pad({"input_ids": [tokens[i] for i in rows]}, return_tensors="pt").to(DEVICE)
        with torch.inference_mode():
            written = module.generate(**inputs, max_new_tokens=limit, **sampling)[:, inputs["input_ids"].shape[1] :]
        places = [(i, copy) for i in rows for copy in range(copies)]
        texts |= zip(places, tokenizer.batch_decode(written, skip_special_tokens=True), strict=True)
    return [texts[place] for place in sorted(texts)]


def train(
    model: str,
    dtype: str,
    attention: str,
    autocast: bool,
    pairs: Sequence[tuple[list[int], list[int]]],
    steps: int,
    folder: Path,
) -> None:
    """Our recipe, on the very tokens that we train on."""
    import datasets
    import peft
    import trl

    rows = [{"input_ids": p + t, "completion_mask": [0] * len(p) + [1] * len(t)} for p, t in pairs]
    recipe = {
        "per_device_train_batch_size": 8,
        "max_steps": steps,
        "learning_rate": 1e-3,
        "warmup_steps": 4,
        "adam_beta2": 0.98,
    }
    quiet = {"report_to": [], "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    fast = {
        "use_cpu": DEVICE.type == "cpu",
        "gradient_checkpointing": False,
        "bf16": autocast and pick_dtype(DEVICE, dtype) == torch.bfloat16,
    }
    settings = trl.SFTConfig(str(folder), completion_only_loss=True, **recipe, **quiet, **fast)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    module, tokenizer = load(model, attention, dtype)
    trainer = trl.SFTTrainer(
        module, settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer, peft_config=lora
    )
    trainer.train()
    trainer.model.save_pretrained(folder)


def write_gguf(model: str, path: Path) -> None:
    """A Llama-shaped model in f16. llama.cpp interleaves the two halves of each rotary head."""
    import gguf

    module, tokenizer = load(model, "sdpa")
    config, writer = module.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    writer.add_token_types([3 if i in tokenizer.added_tokens_decoder else 1 for i in range(config.vocab_size)])
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in module.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        values = weight.detach().cpu().to(torch.float16 if weight.ndim > 1 else torch.float32).numpy()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(model: str, slots: int) -> Iterator[Any]:
    """Yields a function from tokenized prompts and a limit to texts."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def complete(tokens: list[int], limit: int) -> str:
        body = json.dumps(
            {"prompt": tokens, "n_predict": limit, "temperature": 0, "top_k": 1, "cache_prompt": True}
        ).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", body) as response:
            return json.load(response)["content"]

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(slots) as pool:
        write_gguf(model, path := Path(folder, "model.gguf"))
        options = [
            "--offline",
            "--cache-ram",
            0,
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "-m",
            path,
            "-np",
            slots,
            "-c",
            512 * slots,
            "-t",
            torch.get_num_threads(),
        ]
        with subprocess.Popen(
            ["llama-server", *map(str, options)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server:
            try:
                while server.poll() is None:
                    with suppress(OSError):
                        complete([1], 1)
                        break
                    time.sleep(0.2)
                yield lambda prompts, limit: list(pool.map(complete, prompts, [limit] * len(prompts)))
            finally:
                server.kill()


if __name__ == "__main__":  # the command-line peer of `autotune predict`
    model, file, attention, batch, limit = sys.argv[1:]
    questions = [json.loads(line)["question"] for line in Path(file).read_text().splitlines()]
    print(json.dumps(generate(load(model, attention), questions, int(limit), int(batch))))
