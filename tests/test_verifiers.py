import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import cache
from pathlib import Path

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

import autotune
from autotune.config import VerifierConfig
from autotune.types import Prompt
from autotune.verifiers import build_verifier, fitting_kind
from autotune.verifiers.extract import extract
from autotune.verifiers.grader import Grader

NOT_CORRECT = ("wrong", "no_answer")
CHAT = " Let me know if you would like 2 or 3 more examples, since I am always happy to help." * 5


@cache
def verifier(kind):
    return build_verifier(
        VerifierConfig(kind=kind, timeout=2, function="toy:unruly" if kind == "python" else None), Path(__file__).parent
    )


def verdict(kind, gold, response):
    return Grader(verifier(kind))([Prompt(0, 0, "", gold)], [extract(response)])[0]


@pytest.mark.parametrize("kind", ["exact", "number", "math"])
@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ("31", "#### 31\n" + CHAT, ["correct"]),
        ("31", "#### 31" + CHAT, ["correct"]),
        ("31", "", ["no_answer"]),
        ("31", "Answer: 3", ["wrong"]),
        ("31", "Answer: 311", ["wrong"]),
        ("31", "Answer: 30\nWait, no.\nAnswer: 31", ["correct"]),
        ("31", "Answer: 31\nWait, no. The answer is 30.", ["wrong"]),
        ("31", "#### Step 1\nAdd them.\n\n#### Final Answer\n31", ["correct"]),
        ("8", r"<think>\boxed{8}</think>\boxed{6}", ["wrong"]),
        ("8", r"<think>so \boxed{8}", ["no_answer"]),
        ("8", r"So \boxed{8", ["no_answer"]),
        ("18", "The answer is not 18", NOT_CORRECT),
        ("18", "Either 17 or 18", NOT_CORRECT),
        ("18", "Answer: 18 or 17", NOT_CORRECT),
        ("18", r"It is \boxed{17} or \boxed{18}", NOT_CORRECT),
        ("18", "9*2 = 18 and then we", NOT_CORRECT),
        ("18", "Answer: -18", ["wrong"]),
        ("10", r"\boxed{10\%}", ["wrong"]),
    ],
)
def test_the_stated_answer_is_what_counts(kind, gold, response, expected):
    assert verdict(kind, gold, response) in expected


@pytest.mark.parametrize(
    ("kind", "gold", "response", "expected"),
    [
        *(
            (kind, "2,125", text, "correct")
            for kind in ("number", "math")
            for text in ("A: 2125", "**Final answer:** $2,125.00")
        ),
        ("number", "0.5", "Answer: 1/2", "correct"),
        ("number", "12", "The answer is 12 apples.", "correct"),
        ("number", "12345678901234567890", "Answer: 12345678901234567891", "wrong"),
        ("number", "5", "Answer: 5 million", "wrong"),
        ("number", "15", "Answer: 1,5", "wrong"),
        ("number", "4", "Answer: 1e999999999", "wrong"),
        ("math", r"2\sqrt{3}", r"\boxed{2}", "wrong"),
        ("math", r"2\sqrt{3}", r"\boxed{\sqrt{12}}", "correct"),
        ("math", r"\frac{1}{2^{80}}", r"\boxed{\frac{1}{2^{79}}}", "wrong"),
        ("math", "11:00", r"\boxed{1:00}", "wrong"),
        ("math", r"\pm 17", r"\boxed{17}", "wrong"),
        ("math", "abc", "Answer: cba", "wrong"),
        ("math", "Paris", r"\boxed{\text{Paris}}", "correct"),
        ("math", "x^2+2x+1", r"\boxed{(x+1)^2}", "correct"),
        ("math", "(1, 2)", r"\boxed{(2, 1)}", "wrong"),
        ("math", "0", r"\boxed{\frac{1}{2^{79}}}", "wrong"),
        ("exact", "abc", "Answer: cba", "wrong"),
        ("exact", "café", "Answer: CAFE\u0301.", "correct"),
        ("exact", "007", "Answer: 7", "wrong"),
        ("exact", "St. Louis", "Answer: St. Louis", "correct"),
        ("choice", "B", "The answer is (b).", "correct"),
        ("choice", "B", "Answer: B. Paris", "correct"),
        ("choice", "A", "Answer: A or B", "wrong"),
        ("choice", "A", "Answer: A cat would say C", "wrong"),
    ],
)
def test_verdicts(kind, gold, response, expected):
    assert verdict(kind, gold, response) == expected


def test_a_tower_of_powers_does_not_affect_the_next_row_on_any_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(verdict, "math", "4", r"\boxed{9^{9^{9^{9^{9}}}}}").result(120) != "correct"
        assert pool.submit(verdict, "math", "4", r"\boxed{\sqrt{16}}").result(120) == "correct"


@pytest.mark.parametrize("answer", ["hang", "die", "raise"])
def test_a_verifiers_fault_is_its_own_outcome(answer):
    assert verdict("python", None, f"Answer: {answer}") == "error"
    assert verdict("python", None, "Answer: fine") == "correct"


FORMS = [
    "Answer: {}",
    "#### {}",
    r"So it is \boxed{{{}}}.",
    "**Final answer:** {}",
    "The answer is {}.",
    "<answer>{}</answer>",
]


@given(
    st.lists(st.tuples(st.sampled_from(FORMS), st.integers()), min_size=1, max_size=4),
    st.text("ab c.,19\n", max_size=60),
)
def test_the_last_answer_stated_is_found_whatever_came_before(statements, chatter):
    text = "\n".join([chatter, *(form.format(value) for form, value in statements)])
    assert extract(text) == extract(text.replace("\n", "\r\n")) == str(statements[-1][1])
    assert extract(f"<think>{text}") is None


@given(st.fractions(), st.fractions())
def test_numbers_are_compared_exactly(one, other):
    assert (verdict("number", str(one), f"Answer: {other}") == "correct") == (one == other)
    assert verdict("number", str(one), f"Answer: {one + Fraction(1, 10**30)}") == "wrong"


@given(st.text(r"\{}boxed#answer:<>/think$*19 " + "\n", max_size=200))
def test_any_text_gets_a_verdict(text):
    assert verdict("number", "987654", text) in NOT_CORRECT


def test_the_fitting_verifier():
    golds = [["A", "c"], ["1", "2,125"], ["007"], [r"\frac12", "3"], ["kitchen"]]
    assert list(map(fitting_kind, golds)) == ["choice", "number", "exact", "math", "exact"]


GRADED = ROOT.parent / "shared" / "data" / "gsm8k" / "graded.jsonl"


@pytest.mark.skipif(not GRADED.exists(), reason="needs GSM8K's published solutions")
def test_number_agrees_with_gsm8ks_published_labels():
    labels = [json.loads(line)["correct"] for line in GRADED.read_text().split("\n") if line]
    assert [row["outcome"] == "correct" for row in autotune.grade(GRADED, "number")] == labels
