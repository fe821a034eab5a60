import pytest

from tests.numpy_frontend import random_programs
from tests.numpy_frontend.programs import CALLS
from tests.numpy_frontend.support import assert_like_numpy


@pytest.mark.parametrize(("function", "arguments"), CALLS, ids=lambda x: getattr(x, "__name__", ""))
def test_results_and_arguments_equal_numpys(function, arguments):
    assert_like_numpy(function, *arguments)


@pytest.mark.parametrize("seed", range(202, 210))
def test_a_random_program_with_aliases_equals_numpy(seed):
    assert random_programs.check(seed)
