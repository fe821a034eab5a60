import pytest

from doccc.trace.steady import Iteration, steady_window

ITERATIONS = {
    "s": Iteration(100, 50.0, 8, None),
    "w": Iteration(100, 400.0, 8, None),  # slow
    "k": Iteration(150, 50.0, 8, None),  # more kernels
    "b": Iteration(100, 50.0, 3, None),  # a smaller batch
    "P": Iteration(90, 900.0, 8, "prefill"),
    "D": Iteration(100, 50.0, 8, "decode"),
    "W": Iteration(100, 400.0, 8, "decode"),  # slow
    "d": Iteration(100, 40.0, 2, "decode"),  # a smaller batch
}


@pytest.mark.parametrize(
    "marked",
    [
        "[s]",
        "k[s]",
        "ww[sss]b",
        "k[sswss]",
        "ssk[sss]",
        "[PP]",
        "[PDDPDD]",
        "[PWDDD]",
        "W[PDDD]",
        "Pd[PDDDPDP]dd",
    ],
)
def test_the_steady_window_is_the_bracketed_part(marked):
    iterations = [ITERATIONS[letter] for letter in marked if letter not in "[]"]
    assert steady_window(iterations) == range(marked.index("["), marked.index("]") - 1)
