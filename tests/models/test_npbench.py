import pytest

from models.benchmarks import npbench
from models.zoo.kernels import KERNELS
from tests.loops.support import optimized


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_equals_numpy_once_its_loops_are_raised_and_placed(name):
    kernel = KERNELS[name]
    function, arguments = kernel.function, kernel.arguments(5)

    actual = npbench.outcome(lambda *own: optimized(function, *own), arguments)

    assert npbench.excess_error(actual, npbench.outcome(function, arguments)) < 1
