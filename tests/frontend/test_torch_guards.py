"""What `torch.export` assumed of the sizes is checked at each call."""

import contextlib
import math

import numpy as np
import pytest
import torch
from torch.export import Dim

import doccc
from doccc.errors import InputError
from doccc.ir.parser import parse
from doccc.ir.printer import program_text
from doccc.runtime.library import Context, Library, ffi
from doccc.runtime.metadata import read_metadata
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_gives, normal

OPEN = {0: Dim.DYNAMIC}


def export(function, inputs, *sizes, **options):
    return torch.export.export(Function(function), inputs, dynamic_shapes=(sizes,), **options)


def saved(program, folder):
    torch.export.save(program, folder / "model.pt2")
    return str(folder / "model.pt2")


def passes(program, *sizes):
    """Whether the program's conditions hold at these sizes of its dimensions."""
    point = dict(zip(program.signature.dims, sizes, strict=True))
    return all(condition.holds_at(point) for condition in program.signature.conditions)


def is_ordinary(n):
    """Branches on a size in every way that Python has."""
    return (
        n % 64 != 0
        and round(n / 3) != 9
        and math.ceil(n / 7) != 6
        and math.trunc(n * 0.7) != 35
        and 2**n != 1024
        and n & 12 != 12
        and abs(n - 70) > 1
        and 200 // (n - 1) != 9
        and torch.sym_max(n, 7) ** 2 != 289
        and torch.sym_not((n > 80) & (n < 84))
    )


def test_a_library_refuses_just_the_sizes_at_which_a_guard_fails(target, tmp_path):
    program = export(lambda x: x + 1 if is_ordinary(x.shape[0]) else x, (normal(5),), OPEN)
    source, dims = saved(program, tmp_path), {"inputs_0_0": (2, 3_000_000)}
    library, interpreted = doccc.compile(source, target=target, dims=dims), imported(program, dims=dims)
    wanted = [n for n in range(2, 130) if is_ordinary(n)]
    for n in range(2, 130):
        with (
            contextlib.nullcontext() if n in wanted else pytest.raises(InputError, match="a condition fails")
        ):
            assert library(np.zeros(n, np.float32)).tolist() == [1] * n
    assert [n for n in range(2, 130) if passes(interpreted, n)] == wanted
    with pytest.raises(InputError, match=r"at inputs_0_0=2097152: .* assumed that inputs_0_0 % 64 != 0$"):
        library(np.zeros(1 << 21, np.float32))
    assert "inputs_0_0 % 64 != 0" in library.path.with_suffix(".h").read_text()
    assert parse(program_text(interpreted)).signature == interpreted.signature


def test_the_c_entry_point_checks_before_it_runs():
    program = export(lambda x: x + 1 if x.shape[0] % 4 else x, (normal(5),), OPEN)
    model = doccc.compile(program, dims={"inputs_0_0": (2, 9)})
    context = Context(Library(read_metadata(model.path)), threads=1, device=-1)
    x, y = np.zeros(8, np.float32), np.zeros(8, np.float32)
    with pytest.raises(InputError, match="a condition fails at inputs_0_0=8"):
        context.run([x.ctypes.data], [y.ctypes.data], ffi.new("int64_t[]", [8]), stream=0, host=True)
    assert not y.any()


def test_made_up_inputs_pass_the_conditions(cli, tmp_path):
    def forward(x, y):
        return x.sum() + y if x.shape[0] % 7 == 3 and y.shape[0] > 2 * x.shape[0] else y

    source = saved(export(forward, (normal(10), normal(30)), OPEN, OPEN), tmp_path)
    dims = {"inputs_0_0": (1, 40), "inputs_1_0": (1, 90)}
    library = doccc.compile(source, dims=dims, output=tmp_path / "model.so")
    with pytest.raises(InputError, match=r"inputs_1_0=20.*inputs_1_0 > 2 \* inputs_0_0"):
        library(normal(10), normal(20))
    assert "inputs_0_0=3, inputs_1_0=7" in cli("bench", "model.so").out
    assert cli("check", "model.so", source).status == 0


@pytest.mark.parametrize(
    ("size", "least"), [(Dim.DYNAMIC, 0), (Dim("n", min=2, max=7), 2), (Dim("n", min=1), 1)]
)
def test_a_size_below_two_needs_a_range_that_has_it(size, least):
    program = imported(export(torch.neg, (normal(5),), {0: size}), dims={"inputs_0_0": (0, 7)})
    assert [passes(program, n) for n in range(3)] == [n >= least for n in range(3)]


def test_a_range_is_narrowed_to_the_exported_one():
    program = export(lambda x: x[1:4] + x[5], (normal(9),), {0: Dim("n", min=6, max=20)})
    for dims in ({}, {"inputs_0_0": (1, 32)}):
        (dim,) = imported(program, dims=dims).signature.dims
        assert (dim.low, dim.high) == (6, 20)


def test_ranges_in_which_no_size_passes_are_refused():
    def forward(x, y):
        return y + 1 if x.shape[0] % 4 == 0 and x.shape[0] < y.shape[0] else y

    program = export(forward, (normal(8), normal(9)), OPEN, OPEN)
    inputs = normal(12), normal(13)
    assert_gives(imported(program, shapes={"inputs_0": (12,), "inputs_1": (13,)}), inputs, forward(*inputs))
    for first, second in (((6, 6), (9, 9)), ((5, 7), (9, 20)), ((5, 9), (3, 8))):
        with pytest.raises(InputError, match="no call could pass"):
            imported(program, dims={"inputs_0_0": first, "inputs_1_0": second})


def test_assertions_in_the_graph_are_conditions(tmp_path):
    def forward(x):
        torch._check(x.shape[0] % 3 == 0)
        return x + 1

    program = export(
        forward, (normal(6),), {0: Dim("n", max=9)}, prefer_deferred_runtime_asserts_over_guards=True
    )
    for source in (program, saved(program, tmp_path)):
        result = imported(source)
        assert [n for n in range(1, 10) if passes(result, n)] == [3, 6, 9]


class Keywords(torch.nn.Module):
    def forward(self, x, X, table, *, z):
        sizes = X.shape[0], table["a.b"][0].shape[0], z.shape[0]
        return x + 1 if all(size % (n + 2) for n, size in enumerate(sizes)) else x


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_guard_finds_its_input_however_that_was_passed(strict, tmp_path):
    keywords = {"table": {"a.b": [normal(7)]}, "X": normal(5), "z": normal(9)}
    by_name = {"x": OPEN, "X": OPEN, "table": {"a.b": [OPEN]}, "z": OPEN}
    program = torch.export.export(Keywords(), (normal(3),), keywords, dynamic_shapes=by_name, strict=strict)
    names = [f"{name}_0" for name in program.graph_signature.user_inputs]
    result = imported(saved(program, tmp_path), dims=dict.fromkeys(names, (2, 20)))
    points = [(12, 7, 5, 9), (3, 6, 5, 9), (3, 7, 4, 9), (3, 7, 5, 8), (3, 4, 3, 6)]
    assert [passes(result, *point) for point in points] == [True, False, False, False, True]


def test_a_guard_on_an_example_that_is_a_view_is_kept(tmp_path):
    def forward(x):
        flat = x.reshape(-1)
        return flat + 1 if x.shape[1] % 2 else flat

    program = export(forward, (normal(4, 5)[1:],), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC})
    result = imported(saved(program, tmp_path), dims={"inputs_0_0": (2, 9), "inputs_0_1": (2, 9)})
    assert [passes(result, 4, n) for n in (3, 4)] == [True, False]
