import numpy as np
import pytest

from models.benchmarks import npbench
from models.zoo.npbench import KERNELS


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_equals_numpy_at_ragged_sizes(name):
    kernel = KERNELS[name]
    inputs = kernel.draw_inputs(shrink=37)

    with kernel.compile(inputs, "cpu") as model:
        assert npbench.worst_error(model(*inputs), kernel.function(np, *inputs)) < npbench.TOLERANCE
