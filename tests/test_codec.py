"""Prompts and traces as each family's real chat template wants them."""

import json
from datetime import date

import pytest
import transformers
from families import FAMILIES, Family, tokenizer_of

from autotune.errors import InputError
from autotune.students.codec import Codec, Format1Codec

TEMPLATES = FAMILIES | {"SmolLM2": Family("llama", {}, "smollm2", "<|im_end|>", "fast")}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": PARAMETERS}}]
CALLS = [
    {"id": f"call_{city}", "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
    for city in ("Oslo", "Lima")
]
CHAT = [
    {"role": "system", "content": "Be brief.", "tools": TOOLS},
    {"role": "user", "content": "Where is it warm?"},
    {"role": "assistant", "content": "", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_Oslo", "content": "sleet"},
    {"role": "tool", "tool_call_id": "call_Lima", "content": "sunshine"},
]
CALL_TEXT = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def codec_of(name, **options):
    return Codec(tokenizer_of(TEMPLATES[name]), **options)


def prompt_text(codec, prompt):
    return codec.tokenizer.decode(codec.prompts([prompt])[0])


def target_text(codec, trace):
    return codec.tokenizer.decode(codec.targets([trace])[0])


@pytest.mark.parametrize("name", TEMPLATES)
def test_system_turns_tools_calls_and_results_reach_every_model(name):
    text = prompt_text(codec_of(name), CHAT)
    for part in ("Be brief.", "Forecasts.", "Its name.", "Where is it warm?", "Oslo", "Lima", "sleet", "sunshine"):
        assert part in text
    assert '\\"city' not in text  # arguments that were encoded twice


def test_a_template_that_knows_tools_is_left_to_write_them():
    own = tokenizer_of(TEMPLATES["Qwen2.5"])
    calls = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in ("Oslo", "Lima")]
    turns = [CHAT[0], CHAT[1], CHAT[2] | {"tool_calls": calls}, *CHAT[3:]]
    expected = own.apply_chat_template(turns, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert prompt_text(codec_of("Qwen2.5"), CHAT) == expected


@pytest.mark.parametrize(
    ("name", "first_turn"), [("SmolLM2", "<|im_start|>system"), ("Gemma 2", "<start_of_turn>user")]
)
def test_a_template_that_does_not_gets_them_as_text(name, first_turn):
    text = prompt_text(codec_of(name), CHAT)
    assert f"{first_turn}\nBe brief.\n\nYou may call these tools:\n{json.dumps(TOOLS[0])}\n" in text
    assert CALL_TEXT in text


@pytest.mark.parametrize("name", [name for name, family in TEMPLATES.items() if family.template])
def test_an_ordinary_prompt_is_what_the_models_own_template_writes(name):
    chat = [{"role": "user", "content": "hi"}]
    expected = tokenizer_of(TEMPLATES[name]).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert codec_of(name, today=date.today()).prompts(["hi"]) == [expected]


@pytest.mark.parametrize(
    ("name", "stated"), [("Llama 3.2", "03 Feb 2001"), ("SmolLM3", "03 February 2001"), ("gpt-oss", "2001-02-03")]
)
def test_the_date_is_frozen_also_in_the_saved_tokenizer(name, stated, tmp_path):
    codec = codec_of(name, today=date(2001, 2, 3))
    codec.tokenizer.save_pretrained(tmp_path)
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = saved.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True, tokenize=False)
    assert stated in text and text == prompt_text(codec, "hi")


def test_a_base_model_gets_its_bos_token_unless_its_run_began_without():
    assert prompt_text(codec_of("Llama, base"), "hi") == "<bos>hi\n"
    assert prompt_text(Format1Codec(tokenizer_of(TEMPLATES["Llama, base"])), "hi") == "hi\n"


def test_what_a_template_refuses_or_does_not_know_is_an_input_error():
    with pytest.raises(InputError, match=r"user, user.*alternate"):
        codec_of("Gemma 2").prompts([[CHAT[1], CHAT[1]]])
    with pytest.raises(InputError, match="leaves out"):  # it wants a list of images and texts
        Codec(tokenizer_of(Family("llama", {}, "idefics3", "<eos>", "fast")))
    with pytest.raises(InputError, match="no enable_thinkng"):
        codec_of("Qwen3", template_arguments={"enable_thinkng": False})


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("Qwen3", "<think>so</think>42<|im_end|>"),
        ("Qwen3.5", "so</think>42<|im_end|>"),
        ("Gemma 4", "<|channel>thought\nso<channel|>42<turn|>"),
        ("gpt-oss", "<|channel|>analysis<|message|>so<|end|><|start|>assistant<|channel|>final<|message|>42<|return|>"),
    ],
)
def test_a_thought_is_learned_in_the_models_own_tokens_and_read_back(name, written):
    codec, trace = codec_of(name), "<think>so</think>42"
    [target] = codec.targets([trace])
    assert target == codec.tokenizer.encode(written, add_special_tokens=False)
    assert codec.texts([target[:-1]]) == [trace] and codec.thoughts.are_expected
    assert codec.texts([codec.targets(["42"])[0][:-1]])[0].endswith("42")


def test_a_trace_cannot_end_its_turn_and_keeps_its_other_special_tokens():
    codec = codec_of("Qwen3")
    trace = f"<think>a<|im_end|><|im_start|></think>{CALL_TEXT}"
    [target] = codec.targets([trace])
    tokens = codec.tokenizer.convert_ids_to_tokens(target)
    assert [token for token in tokens if len(token) > 1] == [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<|im_end|>",
    ]
    assert codec.texts([target[:-1]]) == [trace]


def test_with_thinking_turned_off_the_reasoning_is_part_of_the_reply():
    codec = codec_of("Qwen3", template_arguments={"enable_thinking": False})
    assert prompt_text(codec, "hi").endswith("<think>\n\n</think>\n\n") and not codec.thoughts.are_expected
    assert target_text(codec, "<think>so</think>42") == "so\n\n42<|im_end|>"
