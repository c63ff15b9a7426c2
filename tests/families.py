"""A tiny random model of each family that people use, with the family's real chat template, which TRL ships."""

import json
import re
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from tokenizers import AddedToken, processors

from autotune.config.students import HuggingFaceConfig
from autotune.students.huggingface import HuggingFaceStudent
from autotune.students.transformer import byte_tokenizer
from autotune.types import Example, TrainingRun

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
WINDOW = 48  # tokens: short prompts begin inside it, and their replies leave it
EXAMPLES = [Example(f"{i}+1" * (1 + i), (f"<think>one more</think>Answer: {i + 1}",)) for i in range(4)]

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2, "max_position_embeddings": 4096}
DENSE = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SLIDING = DENSE | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA_4 = SLIDING | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 320,
    "final_logit_softcapping": 3.0,
}
HYBRID = DENSE | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LONGROPE = {
    "original_max_position_embeddings": WINDOW,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4},
}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}


class Family(NamedTuple):
    model_type: str
    shape: dict
    template: str | None
    end: str  # the token that ends a reply
    path: str  # "fast", "fast inside the window" or "plain"
    vision: dict | None = None


FAMILIES = {
    "Llama 3.2": Family("llama", DENSE, "llama3_2", "<|eot_id|>", "fast"),
    "Llama, base": Family("llama", DENSE, None, "<eos>", "fast"),
    "Qwen2.5": Family("qwen2", DENSE, "qwen2_5", "<|im_end|>", "fast"),
    "Qwen3": Family("qwen3", DENSE, "qwen3", "<|im_end|>", "fast"),
    "Qwen3 MoE": Family("qwen3_moe", DENSE | EXPERTS, "qwen3_thinking_2507", "<|im_end|>", "fast"),
    "Qwen2 MoE": Family(
        "qwen2_moe", DENSE | EXPERTS | {"shared_expert_intermediate_size": 16}, "qwen2", "<|im_end|>", "fast"
    ),
    "Qwen3.5": Family("qwen3_5", HYBRID, "qwen3_5_think", "<|im_end|>", "plain", QWEN_VISION),
    "SmolLM3": Family("smollm3", DENSE | {"no_rope_layers": [1, 0]}, "smollm3", "<|im_end|>", "fast"),
    "Mistral": Family(
        "mistral", DENSE | {"sliding_window": WINDOW}, "mistral_7b_v0_3", "</s>", "fast inside the window"
    ),
    "Phi-4-mini": Family("phi3", DENSE | LONGROPE, "phi4_mini", "<|end|>", "fast"),
    "Gemma 2": Family("gemma2", SLIDING, "gemma", "<end_of_turn>", "plain"),
    "Gemma 3": Family("gemma3", SLIDING, "gemma3", "<end_of_turn>", "fast inside the window", SIGLIP),
    "Gemma 4": Family("gemma4", GEMMA_4, "gemma4", "<turn|>", "fast inside the window", DENSE | SIGLIP),
    "gpt-oss": Family(
        "gpt_oss", SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}, "gptoss", "<|return|>", "plain"
    ),
    "Mamba": Family("mamba", {"state_size": 4}, None, "<eos>", "plain"),
}


def tokenizer_of(family):
    """Bytes, and the template's special tokens. Like Llama's and Gemma's, it begins a text with `<bos>`."""
    tokenizer = byte_tokenizer()
    template = (TEMPLATES / f"{family.template}.jinja").read_text() if family.template else ""
    special = re.findall(r"<\|[a-z_]+\|?>|<[a-z_]+\|>|<[a-z]+_of_turn>|</?think>|</?tool_call>|\[/?INST]", template)
    tokenizer.add_tokens([AddedToken(token, special=True) for token in sorted(set(special))], special_tokens=True)
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": family.end})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = template or None
    return tokenizer


def save(family, folder):
    """Its generation config samples and has a penalty, as Qwen2.5's does."""
    tokenizer = tokenizer_of(family)
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    text = SHAPE | family.shape | ids | {"vocab_size": 320}
    torch.manual_seed(0)
    if family.vision:
        config = transformers.AutoConfig.for_model(family.model_type, text_config=text, vision_config=family.vision)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(family.model_type, **text)
        )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    settings = ids | {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.3}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def student_of(model, **settings):
    settings = {"dtype": "float32", "max_new_tokens": 8, "passes": 1, "batch_size": 2, "learning_rate": 0.05} | settings
    return HuggingFaceStudent(HuggingFaceConfig(kind="huggingface", model=str(model), **settings))


def train(student, folder, start=None, **training_run):
    folder.mkdir(exist_ok=True)
    student.train(TrainingRun(EXAMPLES, start, 1, folder.parent, **training_run), folder)
    return folder
