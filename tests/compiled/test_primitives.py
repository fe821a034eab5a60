"""Sorts, scans, compactions and argmax give what the interpreter gives, by each method of each target."""

import numpy as np
import pytest

from doccc.frontend.graph import Graph
from doccc.frontend.ops import prefix, reductions, selection, sorting
from doccc.ir.addressing import evaluate
from doccc.ir.index import Dim, minimum
from doccc.ir.interpreter import run
from doccc.ir.operations import Op
from doccc.ir.primitives import RowFunction
from doccc.ir.types import DType
from tests.support.handwritten import any_values, compiled

N = Dim("n", 0, 17_000)


def sort(count=None, descending=False, axis=-1):
    return lambda x: sorting.sort(x, axis, descending, count)


def scan(function, axis=-1):
    return lambda x: [prefix.scan(function, x, axis)]


def arg_extreme(combiner, axis, last=False):
    return lambda x: [reductions.arg_extreme(combiner, x, axis, last=last)]


def positions(x):
    return [selection.positions_of(x)]


CASES = {
    "short rows": (sort(), (70, 5), DType.F32),
    "columns of halves": (sort(descending=True, axis=0), (100, 3), DType.F16),
    "rows that fill a block": (sort(), (2, 1500), DType.F64),
    "bytes": (sort(descending=True), (3, 300), DType.I8),
    "bools": (sort(9), (2, 2100), DType.BOOL),
    "a few of short rows": (sort(8, descending=True), (37, 128), DType.F32),
    "a few of wide integers": (sort(40), (9001,), DType.I64),
    "a few of a long row": (sort(minimum(N, 50), descending=True), (N,), DType.F32),
    "a long row": (sort(), (N,), DType.BF16),
    "sums of short rows": (scan(RowFunction.CUMSUM), (70, 7), DType.F16),
    "sums of a long row": (scan(RowFunction.CUMSUM), (4 * N,), DType.F32),
    "sums that wrap": (scan(RowFunction.CUMSUM), (2, 4099), DType.I16),
    "sums of columns": (scan(RowFunction.CUMSUM, 0), (7000, 11), DType.F64),
    "products": (scan(RowFunction.CUMPROD), (3, 200), DType.F32),
    "maxima": (scan(RowFunction.CUMMAX), (2, 5000), DType.F32),
    "minima of columns": (scan(RowFunction.CUMMIN, 1), (2, 30, 5), DType.U8),
    "logarithms": (scan(RowFunction.LOGCUMSUMEXP), (2, 2100), DType.F32),
    "positions": (positions, (4 * N + 3,), DType.BOOL),
    "a few positions": (positions, (3, 7), DType.F32),
    "argmax across results": (arg_extreme(Op.MAX, 0), (23, 2 * N), DType.F32),
    "last argmin across results": (arg_extreme(Op.MIN, 0, last=True), (minimum(N, 30) + 1, 5000), DType.I8),
    "argmax of long rows": (arg_extreme(Op.MAX, 1), (2, 20_000), DType.F16),
}


def program_of(cases):
    graph = Graph()
    results = {name: function(graph.input(name, *port)) for name, (function, *port) in cases.items()}
    return graph.finish((f"{name} {n}", y) for name, own in results.items() for n, y in enumerate(own))


def drawn(random, shape, dtype, is_awkward):
    """Awkward values are mostly ties, with zeros of both signs and a few that are not finite."""
    values = any_values(random, shape, dtype)
    if not (is_awkward and dtype.is_float):
        return values
    ties = random.choice([-2, -1, -0.0, 0.0, 1, 2], shape)
    special = random.choice([np.nan, -np.nan, np.inf, -np.inf], shape)
    return dtype.round(np.where(random.random(shape) < 0.002, special, ties))


def assert_like_the_interpreter(program, library, length, is_awkward):
    random = np.random.default_rng(length)
    ports = program.signature.inputs
    shapes = ([evaluate(size, {N: length}) for size in port.shape] for port in ports)
    inputs = [drawn(random, shape, p.dtype, is_awkward) for shape, p in zip(shapes, ports, strict=True)]
    results = library.run({port.name: x for port, x in zip(ports, inputs, strict=True)})
    for port, expected in zip(program.signature.outputs, run(program, inputs), strict=True):
        actual = np.asarray(results[port.name])
        if port.dtype.is_float:
            # Totals are float64, so their order shows in no more than the last bit of a narrower result.
            last_bit = 2.0**-10 if port.dtype is DType.F16 else 2.0**-23
            actual, expected = actual.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(actual, expected, last_bit, err_msg=port.name, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, port.name, strict=True)


@pytest.fixture(scope="module")
def built(target):
    program = program_of(CASES)
    with compiled(program, target=target) as library:
        yield program, library


@pytest.mark.parametrize(("length", "is_awkward"), [(N.high, False), (8193, True), (33, True), (0, False)])
def test_primitives_give_what_the_interpreter_gives(built, length, is_awkward):
    assert_like_the_interpreter(*built, length, is_awkward)
