"""What a program is built for: ranges of integers, layouts of arrays, and the function's surroundings."""

import functools
import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest

import doccc
from doccc import InputError
from doccc.ir.imperative import For, statements_of, walk
from doccc.ir.transform import may_fault
from tests.numpy_frontend import programs
from tests.numpy_frontend.support import assert_like_numpy, assert_same, interpreted, traced, uniform


def fill(steps, n, size, x):
    for _ in range(steps):
        for i in range(1, n - 1):
            x[i + 1] = x[i - 1]
    return np.zeros(size)


def test_an_integer_gets_the_widest_range_that_needs_no_check():
    found = traced(fill, 3, 4, 2, uniform(9))
    assert found.inputs.ranges == {0: (0, 2**31 - 1), 1: (0, 9)}
    assert found.fixed == [2]
    assert not any(map(may_fault, found.program.nests))


def test_an_integer_past_that_range_is_checked_as_it_runs():
    assert interpreted(fill, 0, 10, 2, uniform(9)).shape == (2,)
    with pytest.raises(InputError, match="out of range"):
        interpreted(fill, 1, 10, 2, uniform(9))


def test_buffers_that_swap_are_not_copied():
    found = traced(programs.swaps_buffers, 4, uniform(6), uniform(6, seed=1))
    (loop,) = (
        each for each in walk(statements_of(found.program)) if isinstance(each, For) and each.count != 1
    )
    assert [nest.buffer.name for nest in loop.body if nest.buffer.name.startswith("in")] == ["in1", "in0"]
    assert len(loop.body) == 4


def test_a_masked_update_moves_no_elements():
    def update(x, y):
        x[x > 0.5] = x[x > 0.5] * y[x > 0.5]
        return y[x > 0.2].mean()

    assert not any(nest.primitive for nest in traced(update, uniform(5), uniform(5, seed=1)).program.nests)


def mix(a, b):
    a += b
    for i in range(len(a)):
        b[i] = a[i - 1] * 2
    return b[::2]


@pytest.mark.parametrize(
    "views",
    [
        lambda m: (m, m),
        lambda m: (m, m.T),
        lambda m: (m[1:], m[:-1]),
        lambda m: (m[::-1, ::2], m[:, 1::2]),
        lambda m: (m[0], m[:, 0]),
        lambda m: (m.T[:2], m[2:].copy(order="F")),
        lambda m: (m.view(complex), m[:, 1:3] * 1j),
        lambda m: (m.view(complex).real, m[:, 1:3]),
        lambda m: (m[:0], m[:0]),
    ],
)
def test_arguments_may_be_strided_and_may_overlap(views):
    ours, theirs = uniform(4, 4), uniform(4, 4)
    assert_same(interpreted(mix, *views(ours)), mix(*views(theirs)))
    assert_same(ours, theirs)


SOURCE = """
import types
RATE, SIZES, NAMES = 2.0, [1, 2], {"a": 1}
ALLOWED = {1, 2}
settings = types.SimpleNamespace(shift=1)
def helper(x, by=3): return x * by
def other(x, by=3): return x / by
def make(depth):
    def f(x): return helper(x) * RATE + SIZES[1] + NAMES["a"] + settings.shift + abs(x) * (depth in ALLOWED)
    return f
f = make(1)
"""


@pytest.fixture
def module(tmp_path):
    (tmp_path / "m.py").write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("m", tmp_path / "m.py")
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


@pytest.mark.parametrize(
    "change",
    [
        "RATE = 3.0",
        "RATE = 2",
        "SIZES[1] = 5",
        "NAMES['a'] = 2",
        "settings.shift = 2",
        "ALLOWED.remove(1)",
        "helper = other",
        "helper.__code__ = other.__code__",
        "helper.__defaults__ = (4,)",
        "f.__closure__[0].cell_contents = 2",
        "abs = other",
    ],
)
def test_any_change_to_the_surroundings_fails_a_guard(module, change):
    guards = traced(module.f, uniform(2)).guards
    module.RATE = float("2")
    assert all(guard() for guard in guards)
    exec(change, vars(module))
    assert not all(guard() for guard in guards)
    assert_same(interpreted(module.f, uniform(2)), module.f(uniform(2)))


def test_a_file_that_has_been_edited_since_its_import_is_not_trusted(module, tmp_path):
    (tmp_path / "m.py").write_text(SOURCE.replace("x * by", "x + by"))
    with pytest.raises(InputError, match="has changed since helper was defined"):
        traced(module.f, uniform(2))


def test_a_wrapper_around_a_compiled_function_is_traced_too():
    inner = doccc.jit(lambda x: x + 1)
    doubled = functools.wraps(inner)(lambda x: 2 * inner(x))
    assert_same(interpreted(lambda x: doubled(x), np.ones(2)), np.full(2, 4.0))


def test_an_argument_may_have_the_name_of_a_counter():
    def counts(step0, found1, x):
        for i in range(step0):
            x[int(x[0])] += i + found1

    assert_like_numpy(counts, 3, 2, np.ones(3))


class Body(SimpleNamespace):
    @doccc.jit
    def move(self, dt):
        self.places += dt * self.speeds


def test_an_objects_arrays_are_read_and_written_where_they_lie():
    body = Body(places=np.zeros(2), speeds=np.ones(2))
    interpreted(lambda each: each.move(0.5), body)
    body.move(0.25)
    assert_same(body.places, np.full(2, 0.75))
