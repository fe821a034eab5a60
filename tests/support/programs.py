"""Programs for tests: written as text, given seeded data, and compared through the interpreter."""

import re
import textwrap

import numpy as np

from doccc.frontend.graph import Graph
from doccc.ir.addressing import evaluate
from doccc.ir.expr import Space
from doccc.ir.interpreter import run
from doccc.ir.parser import parse
from doccc.ir.verifier import verify


def draw(random, shape, dtype):
    if dtype.is_float:
        return dtype.round(random.uniform(-1, 1, shape))
    return random.integers(0, 2, shape).astype(dtype.numpy)


def program_of(text, **constants):
    """Each outermost loop becomes a region. Constants that are not given are drawn."""
    lines = []
    for line in textwrap.dedent(text).strip().splitlines():
        if line.startswith("for "):
            lines.append("with region():")
        lines.append(f"    {line}" if re.match(r"for | ", line) else line)
    program = parse("\n".join(lines))
    random = np.random.default_rng(0)
    for buffer in (b for region in program.regions for b in region.buffers if b.space is Space.CONSTANT):
        drawn = draw(random, buffer.shape, buffer.dtype)
        drawn[...] = constants.get(buffer.name, drawn)
        program.constants.setdefault(buffer.name, drawn)
    verify(program)
    return program


def traced(function, *ports):
    """The program of a function of the front end's tensors. Each port is a shape and a type."""
    graph = Graph()
    results = function(*(graph.input(f"x{n}", *port) for n, port in enumerate(ports)))
    return graph.finish((f"y{n}", y) for n, y in enumerate(results))


def inputs_for(program, dims=None, seed=1):
    """Named dimensions that are not given take their largest size."""
    sizes = {dim: (dims or {}).get(dim.name, dim.high) for dim in program.signature.dims}
    random = np.random.default_rng(seed)
    ports = program.signature.inputs
    return [draw(random, [evaluate(size, sizes) for size in port.shape], port.dtype) for port in ports]


def assert_close(actual, expected, tolerance=1e-5):
    """The same elements are finite, and those are within `tolerance` of the largest."""
    assert actual.shape == expected.shape
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(actual), finite)
    scale = np.abs(expected[finite]).max(initial=0)
    np.testing.assert_allclose(actual[finite], expected[finite], rtol=0, atol=tolerance * scale)


def assert_equivalent(before, after, tolerance=1e-5):
    """`after` is well formed and computes the same, at the smallest and the largest sizes."""
    verify(after)
    dims = before.signature.dims
    for sizes in [{}, {dim.name: dim.low for dim in dims}][: 2 if dims else 1]:
        inputs = inputs_for(before, sizes)
        for actual, expected in zip(run(after, inputs), run(before, inputs), strict=True):
            assert_close(actual, expected, tolerance)
