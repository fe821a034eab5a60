"""Updates cost their own points where the old values are dead, and a copy where they are not."""

import pytest
import torch

from doccc.backends import backend_for
from doccc.ir.addressing import volume
from doccc.ir.control import Repeat, blocks_in, walk
from doccc.ir.index import upper
from doccc.ir.traversal import axes_in
from doccc.options import Options
from doccc.passes.pipeline import optimize
from doccc.tuner.request import request_for
from doccc.tuner.workload import workload_of
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_gives, normal

TABLE = normal(100, 64)


def optimized(function, *inputs):
    backend = backend_for(Options("cpu"))
    program = optimize(imported(Function(function), inputs), backend.limits, backend.multiply)
    assert_gives(program, inputs, function(*inputs))
    return program


def stored(regions):
    """The number of elements that the regions write to memory."""
    nests = (nest for region in regions for nest in region.nests if not nest.buffer.is_private)
    return sum(upper(volume(nest.axes)) for nest in nests)


def copies(program):
    return [remark.message for remark in program.remarks if remark.message.startswith("copies")]


def rows(y, at):
    for n in range(8):
        y[3 * n + 1] = y[3 * n] * 2


def corners(y, at):
    for n in range(8):
        y[n : n + 2, 5:9] += 1


def swaps(y, at):
    for n in range(4):
        kept = y[n].clone()
        y[n] = y[n + 50]
        y[n + 50] = kept


def shifts(y, at):
    y[1:5] = y[0:4].clone()


def columns(y, at):
    y[:, 1:3] = y[:, 6:8]


def scatters(y, at):
    for n in range(4):
        y[at + n] = y[at].flip(0)
        y.view(50, 2, 64)[at, 1] = n


def diagonal(y, at):
    y.diagonal(-3).mul_(2)


@pytest.mark.parametrize("write", [rows, corners, swaps, shifts, columns, scatters, diagonal])
def test_writing_a_row_costs_a_row(write):
    def function(x, w, at):
        y = x @ w
        write(y, at)
        return y

    program = optimized(function, TABLE, normal(64, 64) / 8, torch.tensor([7, 2]))
    assert not copies(program)
    assert stored(program.regions) < 1.5 * TABLE.numel()


def old_values_are_read(x, at):
    y = x.softmax(0)
    return y.index_fill(0, at, 1) @ y.T


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda x, at: x.index_fill(0, at, 1), "belongs to the caller"), (old_values_are_read, "read later")],
)
def test_a_destination_that_lives_on_is_copied(function, reason):
    (message,) = copies(optimized(function, TABLE, torch.tensor([7, 2])))
    assert reason in message


def test_a_loop_updates_what_it_carries_in_place():
    def function(x):
        def body(n, y):
            return n + 1, y.index_copy(0, n[None] + 1, y.index_select(0, n[None]) * 0.5)

        return torch.while_loop(lambda n, y: n < 9, body, (torch.tensor(0), x))[1]

    program = optimized(function, TABLE)
    (loop,) = (step for step in walk(program.steps) if isinstance(step, Repeat))
    assert stored(program.regions[n] for block in blocks_in(loop.body) for n in block.regions) < 3 * 64


@pytest.mark.parametrize("count", [6, 40])
def test_the_producers_of_a_concatenation_write_their_own_parts(count):
    x = normal(count, 40, 64)
    program = optimized(lambda x, w: torch.cat([(part @ w).relu() for part in x], 1), x, normal(64, 64))
    assert len(program.regions) == count
    assert stored(program.regions) == x.numel()
    assert workload_of(request_for(program, "cpu", []).regions[0]).refusal is None


def test_an_index_that_is_expanded_along_its_row_moves_whole_rows():
    def function(x, at, rows):
        return x.scatter_add(0, at[:, None].expand_as(rows), rows)

    scatter = optimized(function, TABLE, torch.tensor([7, 2, 7]), normal(3, 64)).nests[-1]
    assert [axis.extent for axis in axes_in(scatter.scatter.old.position)] == [3]
