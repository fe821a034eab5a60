"""However a computation is spelled, it becomes the same regions, and so has the same schedules and tuning."""

import itertools
import runpy
import textwrap

import pytest

from doccc.passes.canonical import region_hash
from tests.loops.support import optimized, regions_of
from tests.numpy_frontend.support import assert_like_numpy, uniform

SIZES = {"i": 9, "j": 10, "k": 11}


def in_every_order(counters, statement, start):
    for order in itertools.permutations(counters):
        heads = [f"{'    ' * depth}for {name} in range({SIZES[name]}):" for depth, name in enumerate(order)]
        yield "\n".join([start, *heads, "    " * len(order) + statement, "return c"])


PRODUCTS = [
    "return a @ b",
    "return np.einsum('ik,kj->ij', a, b)",
    "return (a[:, :, None] * b).sum(axis=1)",
    *in_every_order("ijk", "c[i, j] += a[i, k] * b[k, j]", "c = np.zeros((9, 10))"),
    """
    c = np.empty((9, 10))
    for j in range(10):
        for i in range(9):
            c[i, j] = 0.0
        for k in range(11):
            for i in range(9):
                c[i, j] = b[k, j] * a[i, k] + c[i, j]
    return c
    """,
    """
    c = np.empty((9, 10))
    for i in range(9):
        for j in range(10):
            total = 0.0
            for left, right in zip(a[i], b[:, j]):
                total += left * right
            c[i, j] = total
    return c
    """,
    """
    c = np.empty((9, 10))
    for j in range(10):
        for i in range(9):
            c[i, j] = np.dot(a[i], b[:, j])
    return c
    """,
    """
    c = np.zeros((9, 10))
    for i, row in enumerate(a):
        c[i] = row @ b
    return c
    """,
    """
    c = np.zeros((9, 10))
    for k in range(11):
        c += np.outer(a[:, k], b[k])
    return c
    """,
    """
    c = np.zeros((9, 10))
    for i in range(9):
        for k in range(11):
            scale = a[i, k]
            c[i] += scale * b[k]
    return c
    """,
    """
    c = np.zeros((9, 10))
    for i in reversed(range(9)):
        for j in range(9, -1, -1):
            for k in range(10, -1, -1):
                c[i, j] += a[i, k] * b[k, j]
    return c
    """,
]
MATRIX_TIMES_VECTOR = [
    "return a @ b[:, 0]",
    *in_every_order("ik", "c[i] += a[i, k] * b[k, 0]", "c = np.zeros(9)"),
    """
    c = np.zeros(9)
    for k in range(11):
        c += a[:, k] * b[k, 0]
    return c
    """,
]
COLUMN_MAXIMA = [
    "return a.max(axis=0)",
    *in_every_order("ik", "c[k] = np.maximum(c[k], a[i, k])", "c = np.full(11, -np.inf)"),
    """
    c = np.empty(11)
    for k in range(11):
        c[k] = np.max(a[:, k])
    return c
    """,
]
STENCILS = [
    "b[1:-1, 1:-1] = 0.5 * (a[:, :8] + a[:, 2:10])",
    """
    for j in range(1, 9):
        for i in range(1, 10):
            b[i, j] = 0.5 * (a[i - 1, j - 1] + a[i - 1, j + 1])
    """,
    """
    for i in range(9):
        neighbours = a[i, 2:10] + a[i, :8]
        b[i + 1, 1:9] = neighbours * 0.5
    """,
]
CHOICES = [
    "return np.where(a > 0.5, a, 2 * a)",
    """
    c = np.empty_like(a)
    for k in range(11):
        for i in range(9):
            if a[i, k] > 0.5:
                c[i, k] = a[i, k]
            else:
                c[i, k] = 2 * a[i, k]
    return c
    """,
]


def function_of(body, path):
    path.write_text(
        f"import numpy as np\ndef spelled(a, b):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    )
    return runpy.run_path(str(path))["spelled"]


@pytest.mark.parametrize(
    ("spellings", "kind"),
    [
        (PRODUCTS, "contraction"),
        (MATRIX_TIMES_VECTOR, "contraction"),
        (COLUMN_MAXIMA, "reduction"),
        (STENCILS, "map"),
        (CHOICES, "map"),
    ],
)
def test_all_spellings_become_one_region(spellings, kind, tmp_path):
    arguments, hashes = (uniform(9, 11), uniform(11, 10)), {}
    for number, body in enumerate(spellings):
        function = function_of(body, tmp_path / f"spelling{number}.py")
        program = regions_of(function, *arguments)

        assert [region.kind.value for region in program.regions] == [kind], body
        hashes.setdefault(region_hash(program.regions[0]), body)
        assert_like_numpy(function, *arguments, through=optimized)
    assert len(hashes) == 1, "\n\n".join(hashes.values())
