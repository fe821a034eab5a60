"""Random loop programs against NumPy itself.

`python -m tests.loops.test_random_programs FIRST_SEED LAST_SEED cpu|cuda` compiles and runs more of them.
"""

import copy
import runpy
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import doccc
from tests.loops import random_programs
from tests.loops.support import as_if_large, optimized


def check(seed, folder, size, compiler):
    """The seed also decides how much work is worth a launch, and so what runs inside a kernel."""
    path = folder / f"random{seed}.py"
    path.write_text(random_programs.source(seed, size))
    function, theirs = runpy.run_path(str(path))["function"], random_programs.arguments(seed, size)
    ours = copy.deepcopy(theirs)
    with np.errstate(all="ignore"):
        expected = function(*theirs)

    with as_if_large([1 << 15, 1, 12, 60][seed // 2 % 4]):
        actual = compiler(function)(*ours)

    for got, wanted in zip([actual, *ours], [expected, *theirs], strict=True):
        if seed % 2:
            np.testing.assert_array_equal(got, wanted, err_msg=path.read_text())
        else:
            np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-9, err_msg=path.read_text())


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_equals_numpy(seed, tmp_path):
    check(seed, tmp_path, 6, lambda function: partial(optimized, function))


if __name__ == "__main__":
    first, last, target = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(first, last):
            check(number, Path(scratch), 21, doccc.jit(target=target))
