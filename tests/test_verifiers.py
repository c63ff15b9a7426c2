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
from autotune.config.verifier import VerifierConfig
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
    return Grader(verifier(kind)).of_replies([Prompt(0, 0, "", gold)], [response])[0]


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
    assert verdict("python", None, f"Answer: {answer}") == ("raised" if answer == "raise" else "error")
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
    golds = [["A", "c"], ["1", "2,125"], ["007"], [r"\sqrt2", "3"], ["kitchen"]]
    assert list(map(fitting_kind, golds)) == ["choice", "number", "exact", "math", "exact"]


DATA = ROOT / "examples/data" if (ROOT / "examples/data").exists() else ROOT.parent / "shared/data"
GRADED = DATA / "gsm8k" / "graded.jsonl"


@pytest.mark.skipif(not GRADED.exists(), reason="needs GSM8K's published solutions")
def test_number_agrees_with_gsm8ks_published_labels():
    labels = [json.loads(line)["correct"] for line in GRADED.read_text().split("\n") if line]
    assert [row["outcome"] == "correct" for row in autotune.grade(GRADED, "number")] == labels


REPLIES = {  # for a verifier and a gold answer: replies that are right, and replies that are not
    ("number", "18"): (
        [
            "Answer: 18\nThis answer is consistent with the problem.",
            "\\boxed{18}\n\nThe answer is an integer, as required.",
            "\\boxed{18}\n\nLet's double-check the answer:\n9*2 = 18",
            "\\boxed{18}\n\n#### Done",
            "We get $\\boxed{18}$. (Note the answer is unique.)",
            "The answer is 18 because 9*2=18.",
            "The answer is 18, since she sells 9 eggs.",
            "The answer is 18. Hope this helps!",
            "<answer>The answer is 18</answer>",
            *(f"Answer: {text}" for text in ("18 (9 eggs x $2)", "$18/day", "18 m^2", r"18^\circ", "18 months")),
        ],
        [
            "I don't think the answer is 18.",
            "It is not true that the answer is 18.",
            "The answer is 18. Wait, no, it's 20.",
            "The answer is 18. Or maybe 20.",
            r"\boxed{17} or maybe \boxed{18}",
            r"x=\boxed{2} or x=\boxed{18}",
            *(f"Answer: 18 {text}" for text in ("millions", "M", "tenths", "times two", "is too high", "(or twenty)")),
        ],
    ),
    ("number", "1"): ([], ["The answer is:\n1. Add 3 and 4\n2. Get 7"]),
    ("number", "-0.5"): (["Answer: –0.5", r"\boxed{-\frac12}"], []),
    ("number", "$5"): (["Answer: 5 dollars"], ["Answer: €5"]),
    ("number", "12 inches"): (["Answer: 12 inch"], ["Answer: 12 feet"]),
    ("math", "2"): (
        [r"\boxed{2\text{ m}}", r"\boxed{2 \text{ apples}}", r"\boxed{x=2}"],
        [rf"\boxed{{2{text}}}" for text in (" ab", " sin x", "m", r"\mathrm{e}", r"\text{i}", r"\text{ or more}")],
    ),
    ("math", "1,2,3"): ([r"\boxed{1}, \boxed{2}, and \boxed{3}."], [r"\boxed{2}, \boxed{3}"]),
    ("math", "R-r"): ([r"\boxed{-r+R}"], [r"\boxed{r-R}"]),
    ("math", "1010_2"): ([r"\boxed{1010_{2}}"], [r"\boxed{1010_3}"]),
    ("math", "x=3"): ([r"\boxed{3}"], [r"\boxed{y=3}"]),
    ("math", r"\sqrt{2}\text{ cm}"): ([r"\boxed{\sqrt2}"], [r"\boxed{\sqrt{2}\text{ km}}"]),
    ("choice", "B"): (
        [
            "The answer is B because Paris is the capital.",
            "Answer: B\nA: is wrong",
            r"\boxed{\textbf{(B)}\ 12}",
            *(f"Answer: {text}" for text in ("B, Paris.", "(B) O(n)", "B) f(x) = 2x", "B. Both A and C")),
        ],
        ["Answer: B. No wait, A", "Answer: B, C", "Answer: B) Paris or C) Rome"],
    ),
    ("exact", "Paris"): (['The answer is "Paris".'], ["Answer: Paris\nWait. The answer is New York."]),
    ("exact", "Prof. Smith"): (["Answer: Prof. Smith"], ["Answer: Prof. Jones"]),
    ("exact", "221B St. James"): (["Answer: 221B St. James"], []),
}


@pytest.mark.parametrize(("kind", "gold"), REPLIES)
def test_replies_as_models_write_them(kind, gold):
    right, wrong = REPLIES[kind, gold]
    assert [reply for reply in right + wrong if verdict(kind, gold, reply) == "correct"] == right
