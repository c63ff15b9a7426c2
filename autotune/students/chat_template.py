"""A tokenizer's chat template, made to show every part of a prompt and to give the same text on every day.

Each repair is a few lines of Jinja in front of the model's own template. They are saved with the tokenizer, so
whatever loads an exported model, be it transformers or vLLM, writes the prompts that it was certified on.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

import jinja2

from autotune.errors import InputError
from autotune.types import Messages, split_tools

PLAIN_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"

_SYSTEM_AS_USER = r"""
{%- if messages | length > 1 and messages[0].role == 'system' and messages[1].role == 'user' -%}
  {%- set joined = messages[0].content ~ '\n\n' ~ messages[1].content -%}
  {%- set messages = [{'role': 'user', 'content': joined}] + messages[2:] -%}
{%- endif -%}
"""

_TOOLS_AS_SYSTEM = r"""
{%- if tools -%}
  {%- set offer = 'You may call these tools:\n' ~ tools | map('tojson') | join('\n') ~ '\nTo call one, write\n'
      ~ '<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>' -%}
  {%- if messages[0].role == 'system' -%}
    {%- set messages = [{'role': 'system', 'content': messages[0].content ~ '\n\n' ~ offer}] + messages[1:] -%}
  {%- else -%}
    {%- set messages = [{'role': 'system', 'content': offer}] + messages -%}
  {%- endif -%}
  {%- set tools = none -%}
{%- endif -%}
"""

_CALLS_AS_TEXT = r"""
{%- set rewritten = namespace(turns=[], text='') -%}
{%- for turn in messages -%}
  {%- set rewritten.text = turn.content or '' -%}
  {%- for call in turn.tool_calls or [] -%}
    {%- set rewritten.text = rewritten.text ~ ('\n' if rewritten.text else '') ~ '<tool_call>\n'
        ~ {'name': call.function.name, 'arguments': call.function.arguments} | tojson ~ '\n</tool_call>' -%}
  {%- endfor -%}
  {%- set rewritten.turns = rewritten.turns
      + [{'role': turn.role, 'content': rewritten.text} if turn.tool_calls else turn] -%}
{%- endfor -%}
{%- set messages = rewritten.turns -%}
"""

# Templates that know no tool turn mostly want the roles to alternate, so results in a row share one user's turn.
_RESULTS_AS_USER = r"""
{%- set rewritten = namespace(turns=[]) -%}
{%- for turn in messages -%}
  {%- set text = '<tool_response>\n' ~ turn.content ~ '\n</tool_response>' if turn.role == 'tool' else turn.content -%}
  {%- if turn.role in ['tool', 'user'] and not loop.first and loop.previtem.role == 'tool' -%}
    {%- set rewritten.turns = rewritten.turns[:-1]
        + [{'role': 'user', 'content': rewritten.turns[-1].content ~ '\n' ~ text}] -%}
  {%- else -%}
    {%- set rewritten.turns = rewritten.turns + [{'role': 'user', 'content': text} if turn.role == 'tool' else turn] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = rewritten.turns -%}
"""

# Chats to try a template on. It shows one if every word that begins with "probe" comes out.
_USER = {"role": "user", "content": "probe_question"}
_WITH_SYSTEM: Messages = [{"role": "system", "content": "probe_system"}, _USER]
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": "probe_tool", "description": "probe_description", "parameters": _PARAMETERS}
_WITH_TOOLS: Messages = [{**_USER, "tools": [{"type": "function", "function": _FUNCTION}]}]
_CALLS = [
    {"id": f"call_{i}", "type": "function", "function": {"name": "look_up", "arguments": f'{{"key": "probe_{i}"}}'}}
    for i in range(2)
]
_WITH_CALLS: Messages = [
    _USER,
    {"role": "assistant", "content": "", "tool_calls": _CALLS},
    *({"role": "tool", "tool_call_id": f"call_{i}", "content": f"probe_result_{i}"} for i in range(2)),
]


def render(tokenizer: Any, chat: Messages, add_generation_prompt: bool = True, template: str | None = None) -> str:
    """`chat` as text, by the tokenizer's template or by another."""
    turns, tools = split_tools(chat)
    try:
        return tokenizer.apply_chat_template(
            [_with_parsed_arguments(turn) for turn in turns],
            tools=tools,
            chat_template=template,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise InputError(
            f"The model's chat template refuses a prompt whose turns are {', '.join(turn['role'] for turn in turns)}: "
            f"{error} Change such prompts, or choose another model."
        ) from error


def _with_parsed_arguments(turn: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's form has a call's arguments as JSON text, and templates want a dict."""
    if not turn.get("tool_calls"):
        return turn
    calls = []
    for call in turn["tool_calls"]:
        arguments = call["function"].get("arguments") or {}
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        calls.append({**call, "function": {**call["function"], "arguments": parsed}})
    return {**turn, "tool_calls": calls}


def repaired_template(tokenizer: Any, today: date, arguments: Mapping[str, Any]) -> str:
    """The tokenizer's template with its date and `arguments` fixed, and with what it would refuse or drop rewritten."""
    own = tokenizer.get_chat_template() if tokenizer.chat_template else _plain_template(tokenizer)
    if unknown := [name for name in arguments if not re.search(rf"\b{re.escape(name)}\b", own)]:
        raise InputError(f"The model's chat template has no {', '.join(unknown)}. Take it out of template_arguments.")
    settings = "".join(f"{{%- set {name} = {json.dumps(value)} -%}}" for name, value in arguments.items())
    template = _joined(settings + _frozen_clock(own, today), own)
    if _USER["content"] not in render(tokenizer, [_USER], template=template):
        raise InputError("The model's chat template leaves out a turn that is plain text. Choose another model.")

    # A repair runs before those that were added earlier, so it may write a system turn.
    for chat, repairs in (
        (_WITH_SYSTEM, [_SYSTEM_AS_USER]),
        (_WITH_TOOLS, [_TOOLS_AS_SYSTEM]),
        (_WITH_CALLS, [_CALLS_AS_TEXT, _CALLS_AS_TEXT + _RESULTS_AS_USER]),
    ):
        template = _first_that_shows(tokenizer, chat, template, repairs)
    return template


def _plain_template(tokenizer: Any) -> str:
    """For a base model. Those that were trained with a beginning-of-text token do badly without it."""
    wants_bos = tokenizer.bos_token_id is not None and tokenizer.encode("a")[0] == tokenizer.bos_token_id
    return "{{ bos_token }}" + PLAIN_TEMPLATE if wants_bos else PLAIN_TEMPLATE


def _frozen_clock(template: str, today: date) -> str:
    """A macro that hides transformers' `strftime_now`."""
    if "strftime_now" not in template:
        return ""
    directives = sorted(set(re.findall(r"%-?[aAbBcdDeFHIjmMpSTuwxXyYzZ]", template)))
    filters = "".join(f" | replace({json.dumps(one)}, {json.dumps(today.strftime(one))})" for one in directives)
    return "{%- macro strftime_now(format) -%}{{ format" + filters + " }}{%- endmacro -%}"


def _first_that_shows(tokenizer: Any, chat: Messages, template: str, repairs: Sequence[str]) -> str:
    """The template with the first repair that it needs, if any. The last is taken on trust."""
    words = re.findall(r"probe_\w+", json.dumps(chat))
    for repair in ("", *repairs[:-1]):
        candidate = _joined(repair, template)
        try:
            text = render(tokenizer, chat, template=candidate)
        except InputError:
            continue
        if all(word in text for word in words):
            return candidate
    return _joined(repairs[-1], template)


def _joined(repair: str, template: str) -> str:
    """The empty text between them keeps the repair from trimming white space with which the template begins."""
    return repair.strip() + "{{- '' }}" + template if repair else template
