"""How sure a student is of its answers."""

import numpy as np
import pytest
import toy
from families import student_of
from helpers import automaton, run

from autotune.config.verifier import VerifierConfig
from autotune.method.batch import PromptBatch
from autotune.method.confidence import answer_with_confidence
from autotune.method.voting import GreedyRule
from autotune.steps.inputs import workbench_of
from autotune.storage.run import Run
from autotune.students.python import PythonModel
from autotune.types import Prompt
from autotune.verifiers import build_verifier


def scores(texts, models, members=(0,)):
    """Of prompts with no gold."""
    prompts = [Prompt(i, i, text) for i, text in enumerate(texts)]
    batch = PromptBatch(prompts, models.__getitem__, build_verifier(VerifierConfig(), None), seed=0)
    return answer_with_confidence(batch, GreedyRule(), members).confidence, batch


def test_greedy_decoding_gives_the_probability_of_its_reply(tiny_lm):
    model, inputs = student_of(tiny_lm).load(None), ["1+1", "a longer prompt"]
    network, prompts = model.get_network(), model.codec.prompts(inputs)
    decoded = network.generate(prompts, np.array([5, 7]), [], None)
    pairs = [(prompt, row.tokens) for prompt, row in zip(prompts, decoded, strict=True)]
    with network.scoring(pairs):
        assert [row.log_prob for row in decoded] == pytest.approx(network.log_probs(pairs).tolist(), abs=1e-3)
    assert (model.greedy(inputs).log_probs < 0).all()


def test_a_student_that_samples_is_as_sure_as_its_samples_agree():
    prompts = [f"kind {kind}" for kind in (1, 2)]  # it has a hunch about the second, which its greedy answer lacks
    confidence, batch = scores(prompts, [PythonModel(toy.Hesitant, "samples")])
    assert confidence[0] == 1 and 0 < confidence[1] < 1
    assert batch.n_rollouts.tolist() == [17, 17] and not batch.n_checks.any()


def test_a_vote_is_as_sure_as_its_members_agree_and_no_answer_has_no_confidence():
    models = [PythonModel(student, None) for student in (toy.Genius, toy.Genius, toy.Memory, toy.Blank)]
    assert scores(["kind 1"], models, (0, 1, 2, 3))[0].tolist() == [0.5]
    assert scores(["kind 1"], models, (0, 0, 2))[0].tolist() == [2 / 3]
    assert scores(["kind 1"], models, (3,))[0].tolist() == [0]


@pytest.mark.parametrize("method", ["counterexample", "autotune", "autotune-stochastic"])
def test_a_table_is_surer_of_its_right_answers(method):
    result = run(automaton(method=method, epsilon=0.1, weak_size=20, budget={"traces": 40}))
    workbench = workbench_of(Run.open("run"))
    batch = workbench.batch(workbench.prompts("pool").take(range(500)))
    replies, confidence = answer_with_confidence(batch, workbench.rule, result.model)
    correct = batch.correct(batch.all_rows, replies.answers)
    assert confidence[correct].mean() > confidence[~correct].mean() + 0.2
