"""The library's sampler draws from the distribution that transformers' own warpers leave."""

import numpy as np
import pytest
import torch
import transformers

from doccc.frontend.language import sampling
from doccc.ir.interpreter import run

LOGITS = np.array([[0.5, 2.0, -np.inf, 1.0, 3.0, -1.0, 1.5, 9.0]], np.float32)
SUPPRESSED = 7
DRAWS = 150


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(2.0, 0, 1.0), (1.5, 4, 0.8)])
def test_tokens_are_as_likely_as_they_should_be(temperature, top_k, top_p):
    program = sampling.sample(LOGITS.shape, [SUPPRESSED])
    settings = np.array(temperature, np.float32), np.array(top_k), np.array(top_p, np.float32)
    tokens = [run(program, [LOGITS, *settings], seed=seed)[0].item() for seed in range(DRAWS)]

    warpers = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensLogitsProcessor([SUPPRESSED]),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or LOGITS.size),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
    chances = warpers(None, torch.tensor(LOGITS)).softmax(-1)[0].numpy()
    deviations = np.sqrt(DRAWS * chances * (1 - chances))
    assert (np.abs(np.bincount(tokens, minlength=LOGITS.size) - DRAWS * chances) <= 3.5 * deviations).all()


def test_a_top_p_above_one_keeps_every_token():
    program, others = sampling.sample(LOGITS.shape, []), (LOGITS, np.array(9, np.float32), np.array(0))

    def tokens(top_p):
        return [run(program, [*others, np.array(top_p, np.float32)], seed=n)[0].item() for n in range(8)]

    assert tokens(1.5) == tokens(1)


def test_the_greedy_choice_is_the_likeliest_that_is_not_suppressed():
    assert run(sampling.greedy(LOGITS.shape, [SUPPRESSED]), [LOGITS])[0].tolist() == [[4]]


def test_infinite_logits_share_all_of_the_chance():
    logits = np.array([[1, np.inf, -np.inf, np.inf]], np.float32)
    inputs = [logits, np.array(1, np.float32), np.array(0), np.array(1, np.float32)]
    program = sampling.sample(logits.shape, [])
    assert {run(program, inputs, seed=seed)[0].item() for seed in range(12)} == {1, 3}
