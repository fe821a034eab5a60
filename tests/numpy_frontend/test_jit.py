"""`doccc.jit` and `doccc.compile`, through real libraries."""

import linecache
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import doccc
from doccc import compiler
from doccc.dispatch.matching import Matcher
from tests.numpy_frontend import stand_in_cupy
from tests.numpy_frontend.support import assert_like_numpy, assert_same, traced, uniform


def through(jitted):
    return lambda _, *arguments, **keywords: jitted(*arguments, **keywords)


def relax(sweeps, count, x, z, rate=0.5, *, turn=1j):
    for _ in range(sweeps):
        for i in range(1, count):
            x[i] += rate * x[i - 1]
    z *= turn
    return x, x[::-2], z[x > 1] + 1, x.sum(), {"twice": 2 * sweeps, "turn": None}


@pytest.fixture(scope="module")
def jitted(target):
    return doccc.jit(target=target)(relax)


def test_other_bounds_and_floats_need_no_other_library(jitted):
    for sweeps, count, rate in (2, 6, 0.25), (0, 3, -1.0), (9, 0, 2.0), (3, 5, 0.1):
        arguments = sweeps, count, uniform(6), uniform(6, dtype=complex), rate
        assert_like_numpy(relax, *arguments, turn=rate + 1j, through=through(jitted))
    assert len(jitted.models) == 1


def test_an_argument_comes_back_as_itself_or_as_a_view(jitted):
    x = uniform(6)
    same, backwards, *_ = jitted(1, 6, x, uniform(6, dtype=complex), 0.5, turn=1j)
    backwards[0] = 7
    assert same is x
    assert x[-1] == 7


def test_a_call_matches_only_if_all_that_was_traced_is_the_same():
    def f(x, pair, mode, where, owner, *, table):
        return x[where] * pair[0] + pair[1] + table["a"]

    x, owner = uniform(4, 4), object()
    arguments, keywords = [x, (2.0, x), "') or True #", slice(None), owner], {"table": {"a": 1j}}
    match = Matcher(traced(f, *arguments, **keywords), arguments, keywords).match
    y = x + 1
    leaves = match([y, (3.0, x), *arguments[2:]], {"table": {"a": 2j}}, True)
    assert_same(leaves, (y, 3.0, x, 2j))
    others = (
        [x.T, x[:3], x.view(np.int64), x.view(np.matrix), 1.0],
        [[2.0, x], (2.0,), (2, x), (np.float64(2), x), (2.0, x[::-1])],
        ["other", None],
        [slice(0, 4)],
        [object()],
    )
    for position, values in enumerate(others):
        for value in values:
            assert match([*arguments[:position], value, *arguments[position + 1 :]], keywords, True) is None
    for other in {}, {"table": {"b": 1j}}, {"chair": {"a": 1j}}, {**keywords, "more": 1}:
        assert match(arguments, other, True) is None
    assert match(arguments[:-1], keywords, True) is None


def test_a_read_only_array_is_not_written(jitted):
    x = uniform(6)
    x.flags.writeable = False
    with pytest.raises(doccc.InputError, match="writes to 'x', which is read-only"):
        jitted(1, 6, x, uniform(6, dtype=complex), 0.5, turn=1j)


def test_threads_may_call_at_once(jitted):
    def check(sweeps):
        arguments = sweeps, 6, uniform(6), uniform(6, dtype=complex), 0.5
        assert_like_numpy(relax, *arguments, turn=1j, through=through(jitted))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, range(12)))


def test_another_process_takes_the_library_from_the_cache(jitted, monkeypatch):
    arguments = 2, 6, uniform(6), uniform(6, dtype=complex), 0.5
    assert_like_numpy(relax, *arguments, turn=1j, through=through(jitted))
    monkeypatch.setattr(compiler, "_build", None)
    assert_like_numpy(relax, *arguments, turn=1j, through=through(pickle.loads(pickle.dumps(jitted))))


def test_numbers_of_every_width_reach_the_library():
    def unchanged(*numbers):
        return [number + number.dtype.type(0) for number in numbers]

    numbers = np.int8(-128), np.float64(0.1), np.float16(1.5), np.complex64(2 - 3j), np.uint8(255)
    numbers += (
        np.complex128(0.3j),
        np.float32(0.7),
        np.uint64(2**64 - 1),
        np.uint16(65535),
        np.int32(-(2**31)),
    )
    assert doccc.jit(unchanged)(*numbers) == list(numbers)


def add_into(a, b):
    for i in range(len(a)):
        a[i] += b[i]


def test_arguments_that_start_to_overlap_get_another_library():
    jitted = doccc.jit(add_into)
    for first, second in (slice(0, 4), slice(5, 9)), (slice(1, 5), slice(0, 4)), (slice(0, 4), slice(5, 9)):
        ours, theirs = uniform(9), uniform(9)
        jitted(ours[first], ours[second])
        add_into(theirs[first], theirs[second])
        assert_same(ours, theirs)
    assert len(jitted.models) == 2


def count_until(x, places, counts):
    for place in places:
        counts[place] += 1
    i = 0
    while x[i] > 0:
        i += 1
    counts[i + 1 :][0] += 1
    return i


def test_an_index_out_of_range_is_an_error_and_no_stray_write(target):
    jitted, memory, line = (
        doccc.jit(count_until, target=target),
        np.zeros(9),
        count_until.__code__.co_firstlineno,
    )
    assert jitted(np.array([1.0, 0, 0]), np.array([-3, 2]), memory[3:6]) == 1
    faults = (
        ([1.0, 0, 0], [0, 3], 2),
        ([1.0, 0, 0], [-4, 0], 2),
        ([1.0, 1, 1], [0, 0], 4),
        ([1.0, 1, 0], [0, 0], 6),
    )
    for x, places, offset in faults:
        with pytest.raises(IndexError, match=rf"out of range.*test_jit.py:{line + offset}") as caught:
            jitted(np.array(x), np.array(places), memory[3:6])
        assert isinstance(caught.value, doccc.InputError)
    assert not memory[:3].any()
    assert not memory[6:].any()


def test_a_function_in_a_notebook_follows_its_globals(monkeypatch):
    """A notebook keeps each cell's text in `linecache`, under a name that is no file."""
    scope = {"np": np, "doccc": doccc}

    def run_cell(text):
        name = f"<cell {len(linecache.cache)}>"
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
        exec(compile(text, name, "exec"), scope)

    run_cell("scale, table = 2.0, np.ones(3)\ndef helper(x): return x + 1\n")
    run_cell("@doccc.jit\ndef f(x):\n    return helper(x) * scale + table\n")
    x = np.arange(3.0)
    for change, builds in ("", 1), ("table[1] = 5", 1), ("def helper(x): return x - 1\n", 2):
        run_cell(change)
        assert_same(scope["f"](x), scope["f"].python_function(x))
        assert len(scope["f"].models) == builds
    run_cell("del scale")
    with pytest.raises(doccc.InputError, match="'scale' is not defined"):
        scope["f"](x)


def scale_and_sum(n, x, z, factor):
    for i in range(n):
        x[i] *= factor
    return x.sum(), z * z


def test_compile_gives_a_library_and_a_header(tmp_path):
    x, z = uniform(5), uniform(2, dtype=complex)
    doccc.compile(
        doccc.jit(scale_and_sum), (5, x, z, 2.0), output=tmp_path / "f.so", output_names=["total", "square"]
    )
    model, before = doccc.load(tmp_path / "f.so"), x.copy()
    total, square = model(3, x, z, 10)
    assert_same((total[()], square.view(complex)[:, 0]), scale_and_sum(3, before, z, 10.0))
    assert_same(x, before)
    assert re.search(r"(?s)\bn\b.*\bx\b.*\bfactor\b.*\btotal\b", (tmp_path / "f.h").read_text())
    with pytest.raises(doccc.InputError, match=r"built for n in 0\.\.5"):
        model(6, x, z, 3.0)
    assert_same(x, before)


def test_the_command_compiles_what_a_file_returns(cli, tmp_path):
    lines = ["import numpy as np", "def f(x): return np.sort(x)", "def make(): return f, (np.ones(3),)"]
    (tmp_path / "m.py").write_text("\n".join(lines))
    assert cli("compile", "m.py:make").status == 0
    assert_same(doccc.load("make.so")(np.array([2.0, 3, 1])), np.array([1.0, 2, 3]))


@pytest.fixture
def cupy(cuda_device, monkeypatch):
    if cuda_device is None:
        return pytest.importorskip("cupy")
    monkeypatch.setitem(sys.modules, "cupy", stand_in_cupy)
    return stand_in_cupy


TABLE = uniform(7)[::-1]


def adds_rows(steps, x, places, rate):
    for _ in range(steps):
        x += rate * TABLE[places]
    return x[::-2], x[x > 1], x.sum(), steps + 1


def test_cupy_arrays_stay_on_the_gpu(cupy):
    jitted, places = doccc.jit(adds_rows), np.array([6, 0, -2, 1, 1, 3])
    for steps, rate in (2, 0.25), (3, 0.25), (1, 0.5):
        x = uniform(12)
        ours = cupy.asarray(x)
        *arrays, count = jitted(steps, ours[::2], cupy.asarray(places), rate)
        *expected, expected_count = adds_rows(steps, x[::2], places, rate)
        assert_same([*(each.get() for each in (*arrays, ours)), count], [*expected, x, expected_count])
    assert [model.target for model in jitted.models] == ["cuda"]
    with pytest.raises(IndexError):
        jitted(1, ours[::2], cupy.asarray(places + 1), 0.5)
    with pytest.raises(doccc.InputError, match="compiled for the CPU"):
        doccc.jit(adds_rows, target="cpu")(1, ours[::2], places, 0.5)


def test_a_wrong_keyword_or_function_is_refused_at_once():
    with pytest.raises(doccc.InputError, match="no keyword 'nopython'"):
        doccc.jit(nopython=True)
    with pytest.raises(doccc.InputError, match="written in Python"):
        doccc.jit(np.sin)
