"""One wrong element among many must show, though it hardly moves a norm."""

import math

import numpy as np
import pytest

from doccc.ir.accuracy import error_of
from doccc.ir.types import DType
from tests.support.accuracy import error_between
from tests.support.cases import CONTRACTIONS, combined, errors_over

COMPARISONS = pytest.mark.parametrize("error", [error_of, error_between])
REFERENCE = np.append(np.random.default_rng(0).standard_normal(1_000_000, np.float32), np.float32(1))


def with_last(value):
    return np.append(REFERENCE[:-1], np.float32(value))


@COMPARISONS
@pytest.mark.parametrize(("value", "tolerance"), [(0, 4e-2), (1.1, 1e-2), (1.001, 1e-4)])
def test_one_wrong_element_is_over_the_tolerance(error, value, tolerance):
    result = with_last(value)
    assert np.linalg.norm(result - REFERENCE) < tolerance / 10 * np.linalg.norm(REFERENCE)
    assert error(result, REFERENCE) > tolerance


@COMPARISONS
def test_rounding_every_element_gives_the_ratio_of_norms(error):
    result = DType.BF16.round(REFERENCE).astype(np.float32)
    ratio = np.linalg.norm(result - REFERENCE) / np.linalg.norm(REFERENCE)
    assert error(result, REFERENCE) == pytest.approx(ratio, rel=1e-3)


@COMPARISONS
def test_an_outlier_is_held_to_its_own_size(error):
    assert error(with_last(1000.01), with_last(1000)) < 1e-5


@COMPARISONS
def test_what_is_not_finite_must_be_equal(error):
    assert error(with_last(np.nan), with_last(np.nan)) == 0
    for result, reference in [(np.nan, 1), (1, np.nan), (np.inf, 1), (-np.inf, np.inf)]:
        assert error(with_last(result), with_last(reference)) == math.inf


def test_each_recipe_case_fails_in_bf16_with_one_element_zeroed():
    _, _, answers = combined(CONTRACTIONS)
    outputs = [answer.copy() for answer in answers.values()]
    for output in outputs:
        # An element that is nearly zero already is as good as zero in 16 bits.
        output.flat[np.flatnonzero(abs(output) > 0.1 * abs(output).max())[-1]] = 0
    assert list(errors_over(1.5e-2, outputs, answers)) == list(answers)
