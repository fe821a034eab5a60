"""Scatters, slice assignments and concatenations, on both targets."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import doccc
from doccc.errors import InputError
from tests.directives.support import directed
from tests.frontend.torch_support import Function, normal
from tests.support.side_by_side import SideBySide, recipes_of


def positions(limit, *shape):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(limit))


def with_rows_written(x, rows, w):
    y = x.cumsum(0)
    for n in range(6):
        y[n * 9 + 1] = torch.tanh(y[n * 9] @ w) + rows[n]
    y[50:53, 2:70:3] += 1
    return y


def with_planes_written(x, first, last, values):
    return torch.ops.aten.index_put(x, [first, None, last], values, True)


def joined_convolutions(x, a, b, c):
    parts = functional.conv2d(x, a).relu(), functional.conv2d(x, b, padding=1).relu()
    return functional.max_pool2d(functional.conv2d(torch.cat(parts, 1), c, padding=1), 2)


def bags(table, indices, offsets):
    return functional.embedding_bag(indices, table, offsets, mode="mean")


SPECIAL = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf, -1.0, 1.0, -2.0])
SKEWED = torch.where(positions(3, 700) > 0, 5, positions(40, 700))
CASES = {
    "rows added": (lambda x, at, v: x.index_add(0, at, v), (40, 132), SKEWED, (700, 132)),
    "columns added": (lambda x, at, v: x.index_add(1, at, v.exp()), (3, 300), positions(300, 50), (3, 50)),
    "bags of many vectors": (lambda x, at: x[at].mean(1), (50, 160), positions(50, 11, 43)),
    "weighted bags": (lambda x, at, w: (x[at] * w).sum(1), (50, 48), positions(50, 5, 7), (5, 7, 1)),
    "largest in bags": (lambda x, at: x[at].amax(1), (50, 64), positions(50, 5, 7)),
    "a few rows added": (lambda x, at, v: x.index_add(0, at, v), (2, 7), positions(2, 3), (3, 7)),
    "products": (lambda x, at, v: x.scatter_reduce(1, at, v, "prod"), (3, 9), positions(9, 2, 19), (3, 20)),
    "maxima": (lambda x, at, v: x.scatter_reduce(0, at, v, "amax"), (30,), positions(30, 200), (200,)),
    "special minima": (
        lambda x, at, v: x.scatter_reduce(0, at, v, "amin").nan_to_num(7, 8, 9),
        SPECIAL.repeat(8),
        torch.arange(64),
        SPECIAL.repeat_interleave(8),
    ),
    "single floats added": (lambda x, at, v: x.scatter_add(0, at, v), (40,), SKEWED, (700,)),
    "counts": (lambda at: at.new_zeros(9).scatter_add(0, at, torch.ones_like(at)), positions(9, 300)),
    "the last row wins": (lambda x, at, v: x.index_copy(0, at, v), (6, 20), positions(6, 33), (33, 20)),
    "indexed axes apart": (with_planes_written, (4, 3, 5), positions(4, 9), positions(5, 9) - 5, (9, 3)),
    "rows written in turn": (with_rows_written, (60, 72), (6, 72), normal(72, 72) / 9),
    "joined convolutions": (joined_convolutions, (1, 8, 6, 6), (8, 8, 1, 1), (5, 8, 3, 3), (4, 13, 3, 3)),
    "ragged bags": (bags, (11, 24), positions(11, 50), torch.tensor([0, 0, 3, 40, 40, 49])),
}


def test_updates_are_right_and_repeat_their_bits(target):
    model = SideBySide(CASES)
    library = doccc.compile(model, model.inputs, target=target, precision="fp32")
    before = [x.clone() for x in model.inputs]

    assert model.errors_over(2e-6, library) == {}
    torch.testing.assert_close(library(*model.inputs), library(*model.inputs), rtol=0, atol=0)
    torch.testing.assert_close(model.inputs, tuple(before), rtol=0, atol=0, equal_nan=True)


def test_a_sum_of_floats_keeps_each_term_to_its_own_element(target):
    terms = torch.cat([SPECIAL, torch.tensor([3e38, 1e-40, 3.0, 2.0**-20])])
    pairs = torch.cartesian_prod(terms, terms)
    x, at, v = torch.zeros(len(pairs)), torch.arange(len(pairs)).repeat_interleave(2), pairs.flatten()
    library = doccc.compile(Function(lambda x, at, v: x.index_add(0, at, v)), (x, at, v), target=target)

    torch.testing.assert_close(library(x, at, v), pairs.sum(1), rtol=0, atol=0, equal_nan=True)


def test_any_number_of_positions_and_a_bad_one(target):
    def add_rows(x, at, v):
        return x.index_add(0, at, v)

    count = torch.export.Dim("count", max=300)
    x = normal(5, 12).half()
    examples = x, positions(5, 9), normal(9, 12).half()
    sizes = None, {0: count}, {0: count}
    exported = torch.export.export(Function(add_rows), examples, dynamic_shapes=(sizes,))
    library = doccc.compile(exported, target=target)

    for n in (1, 17, 300):
        at, v = positions(5, n), normal(n, 12).half()
        torch.testing.assert_close(library(x, at, v), add_rows(x.float(), at, v.float()).half())
    with pytest.raises(InputError, match="index"):
        np.asarray(library(x, torch.tensor([1, 5, 2]), normal(3, 12).half()))


def test_owners_keep_the_order_of_each_row():
    model = SideBySide({name: CASES[name] for name in ("rows added", "ragged bags")})
    plain = doccc.compile(model, model.inputs)
    scatters = [n for n, recipe in enumerate(recipes_of(plain)) if recipe == "scatter"]
    entries = ({"match": "*", "part": n, "parameters": {"owners": 7}} for n in scatters)
    shared = doccc.compile(model, model.inputs, schedule=directed(*entries))

    assert len(scatters) == 3
    torch.testing.assert_close(shared(*model.inputs), plain(*model.inputs), rtol=0, atol=0)
