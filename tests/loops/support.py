"""Takes NumPy functions through the passes for loops, with no C++ compiler."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from doccc.ir.interpreter import run
from doccc.ir.verifier import verify
from doccc.options import Options
from doccc.passes.loops import costs, hoisting, lanes, partial_results, sweeps
from tests.numpy_frontend import support as frontend
from tests.support.planning import canonical


def lowered(program):
    return canonical(program, Options())


def regions_of(function, *arguments):
    """The canonical program."""
    return lowered(frontend.traced(function, *arguments).program)


def optimized(function, *arguments):
    """Calls the function by interpreting its canonical program."""

    def run_lowered(program, *inputs):
        program = lowered(program)
        verify(program)
        return run(program, *inputs)

    with mock.patch.object(frontend, "run", run_lowered):
        return frontend.interpreted(function, *arguments)


@contextmanager
def as_if_large(worth_a_launch):
    """Has tiny arrays take the paths of large ones."""
    limits = (
        (costs, "WORTH_A_LAUNCH", worth_a_launch),
        (lanes, "_FEWEST_LANES", 2),
        (hoisting, "_LEAST_PRODUCT", 1),
        (partial_results, "_FEWEST_WORKERS", 2),
        (partial_results, "_WORK_PER_ELEMENT", 1),
        (sweeps, "_LARGE_MATRIX", 1),
    )
    with ExitStack() as patches:
        for module, name, value in limits:
            patches.enter_context(mock.patch.object(module, name, value))
        yield
