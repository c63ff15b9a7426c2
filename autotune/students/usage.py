"""What makes an exported model decode as it did when it was certified."""

import torch
from transformers import GenerationConfig

from autotune.students.codec import Codec

_CODE = """\
import torch
{imports}from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

folder = "."  # where this file is
tokenizer = AutoTokenizer.from_pretrained(folder)
{loading}
model.generation_config = GenerationConfig.from_pretrained(folder)  # greedy, and with no penalty


def respond_with_confidence(prompt: str) -> tuple[str, float]:
    chat = [{{"role": "user", "content": {content}}}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    output = model.generate(**inputs, return_dict_in_generate=True, output_logits=True)
    written = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    reply = [token for token in written if token not in model.generation_config.eos_token_id]
    log_prob = sum(logits[0].float().log_softmax(0)[token] for logits, token in zip(output.logits, written))
    confidence = float(log_prob.exp()) if reply != written else 0.0  # a reply that is cut off has none
    return tokenizer.decode(reply, clean_up_tokenization_spaces=False), confidence


def respond(prompt: str) -> str:
    return respond_with_confidence(prompt)[0]
"""


def greedy_config(codec: Codec, max_new_tokens: int) -> GenerationConfig:
    """In place of the base model's, which may sample, or hold a penalty that greedy decoding applies too."""
    return GenerationConfig(
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=codec.stops,
        pad_token_id=codec.end_token,
        max_new_tokens=max_new_tokens,
    )


def usage_code(codec: Codec, dtype: torch.dtype, base: str | None = None, merges: bool = False) -> str:
    """`base` has the arguments that name an adapter's base model; without it, the folder holds a whole model."""
    loading = f"model = AutoModelForCausalLM.from_pretrained({base or 'folder'}, dtype={dtype}, device_map='auto')"
    if base:
        unwrapping = "merge_and_unload" if merges else "get_base_model"
        loading += f"\nmodel = PeftModel.from_pretrained(model, folder).{unwrapping}()"
    content = f'{codec.template!r}.replace("{{prompt}}", prompt)' if codec.template else "prompt"
    return _CODE.format(imports="from peft import PeftModel\n" if base else "", loading=loading, content=content)
