"""The usual names of columns, folded. Each role has tiers: a later one is tried if no earlier one is there."""

import re

USUAL_NAMES = {
    "prompt": (
        ("question.stem",),
        ("question", "problem", "prompt", "messages"),
        ("conversations", "conversation"),
        ("query",),
        ("instruction",),
        ("input", "inputs"),
        ("text",),
        ("hypothesis", "sentence", "utterance", "goal", "ctx", "question_text", "problem_statement", "sql_prompt"),
    ),
    "answer": (
        ("answer",),
        ("label_text", "label_name"),
        ("final_answer", "gold", "ground_truth", "target", "label"),
        ("reward_model.ground_truth", "answers.text"),
        ("answerkey", "answer_key", "correct_answer", "gold_answer", "gold_label", "expected_answer", "short_answer"),
        ("answers", "targets", "labels", "expected", "expected_output"),
        ("intent", "class", "sentiment", "sql", "query"),
    ),
    "option's answer": (("correct", "correct_option", "answer_idx", "answer_index", "cop"),),  # only beside options
    "trace": (
        ("solution", "reasoning"),
        ("trace", "rationale", "cot"),
        ("solutions", "traces", "generations", "responses", "completions", "generated_solution"),
        ("output", "completion", "response"),
    ),
    "response": (("response",), ("completion", "output", "prediction")),
    "options": (("question.choices",), ("options", "choices", "endings", "answer_choices"), ("target_scores",)),
    "system": (("system", "system_prompt"),),
    "tools": (("tools", "functions"), ("function",)),
    "group": (),
}
PREDICTED = frozenset(("prompt", "answer", "response", "gold"))  # `predict` writes these: `answer` is the model's own
CHATS = ("messages", "conversations", "conversation")  # a list that is typed as text in one of these is a chat
SEVERAL_TRACES = ("solutions", "traces", "generations", "responses", "completions")

# The parts of a question that are joined to it, in this order.
BEFORE = (
    *("task_prefix", "instruction", "context", "contexts", "sql_context", "schema", "table", "background"),
    *("passage", "article", "document", "paragraph", "story", "body", "premise"),
)
AFTER = ("input",)

# The only ones that format 1 knew. A run that began with it finds no others.
FORMAT_1 = frozenset(
    [
        "question",
        "problem",
        "prompt",
        "messages",
        "input",
        "query",
        "instruction",
        "text",
        "answer",
        "final_answer",
        "gold",
        "ground_truth",
        "target",
        "label",
        "solution",
        "reasoning",
        "trace",
        "rationale",
        "cot",
    ]
)

ALL = frozenset(name for tiers in USUAL_NAMES.values() for tier in tiers for name in tier)
_ANSWERS = {
    name for role in ("answer", "option's answer", "trace", "response") for tier in USUAL_NAMES[role] for name in tier
}
_ABOUT_A_ROW = re.compile(
    r"""
      (?: .*_ )? (?: u?u?id|qid|idx|index|source|src|category|subject|subfield|topic|type|level|difficulty|task|split
                   | domain|grade|year|url|lang|language|license|dataset|ability|tags?|score|metadata|extra_info
                   | writer|reward_model|weight|date|created_at|timestamp )
    | column_\d+ | unnamed:_\d+ | __index_level_\d+__
    """,
    re.VERBOSE,
)


def may_be_asked(folded_name: str, is_prose: bool) -> bool:
    """Whether a column could be a part of the question. A `subject` is a label of the row, unless it is an email's."""
    return folded_name not in {*_ANSWERS, "explanation"} and (is_prose or not _ABOUT_A_ROW.fullmatch(folded_name))
