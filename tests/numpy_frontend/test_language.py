import pytest

from tests.numpy_frontend.programs import CALLS
from tests.numpy_frontend.support import assert_like_numpy


@pytest.mark.parametrize(("function", "arguments"), CALLS, ids=lambda x: getattr(x, "__name__", ""))
def test_results_and_arguments_equal_numpys(function, arguments):
    assert_like_numpy(function, *arguments)
