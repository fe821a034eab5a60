"""Generated CPU code and its engine, under gcc's sanitizers and between pages that may not be touched."""

import ctypes
import mmap

import numpy as np
import pytest

import doccc
from doccc.api import build
from doccc.options import ImportOptions, Options
from tests.backend_cpu.cases import FILTERS, SAMPLE
from tests.backend_cpu.support import build_client, on_x86, outputs_of, run_client
from tests.runtime import faults
from tests.runtime.programs import assert_server_works
from tests.support.cases import combined, errors_over
from tests.support.layers import DIMS, layers_model

pytestmark = on_x86

MEMORY, THREADS = "address,undefined -fno-sanitize-address-use-after-scope", "thread"
ARCH = "x86-64-v3"  # the sanitizers cannot see into AVX-512's masked accesses


@pytest.fixture
def flags(sanitizers, monkeypatch):
    flags = f"-fsanitize={sanitizers} -fno-sanitize-recover=all"
    monkeypatch.setenv("CXX", f"g++ {flags}")
    return flags.split()


@pytest.mark.parametrize(
    ("sanitizers", "cases"), [(MEMORY, SAMPLE), (THREADS, FILTERS)], ids=["memory", "threads"]
)
def test_each_recipe_is_clean(tmp_path, flags, cases):
    model, inputs, answers = combined(cases)
    client = build_client(tmp_path, model, ["gcc", *flags], archs=(ARCH,))
    assert not errors_over(1e-5, outputs_of(run_client([client, "4", "2", "7"], inputs), answers), answers)


@pytest.mark.parametrize("sanitizers", [MEMORY, THREADS], ids=["memory", "threads"])
def test_many_callers_of_two_libraries_are_clean(tmp_path, flags):
    options = Options(archs=(ARCH,), importing=ImportOptions(dims=DIMS))
    for name in ("first", "second"):  # not by doccc.compile, which would load the sanitizer into Python
        build(layers_model(), None, options, tmp_path / f"{name}.so")
    assert_server_works(tmp_path, *flags)


@pytest.mark.parametrize("sanitizers", [MEMORY], ids=["memory"])
def test_faults_are_clean(tmp_path, flags):
    sizes = ImportOptions(dims={"rows": (faults.ROWS,) * 2, "n": (faults.COUNT,) * 2})
    client = build_client(tmp_path, faults.MODEL, ["gcc", *flags], archs=(ARCH,), importing=sizes)

    def outcome(name, value):
        result = run_client([client, "3"], faults.spoiled(name, value).values())
        return result.returncode, result.stderr.decode()

    for name in faults.INDICES:
        limits = np.iinfo(faults.good_inputs()[name].dtype)
        for value in (faults.WIDTH, limits.min, limits.max):
            assert outcome(name, value) == (2, f"{faults.message_for(name)}\n")
    for name in faults.DIVISORS:
        assert outcome(name, 0) == (2, f"{faults.message_for(name)}\n")
    assert outcome("dividend", -(1 << 63)) == (0, "")


def fenced(array, at_end):
    """A copy that starts just after, or ends just before, a page that faults."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (memory, memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(page), 0) == 0
    start = page + (room - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def test_this_cpus_widest_vectors_stay_inside_the_callers_arrays():
    graph, inputs, answers = combined(SAMPLE)
    with doccc.compile(graph) as model:
        for at_end in (False, True):
            out = [fenced(np.zeros_like(answer), at_end) for answer in answers.values()]
            model(*(fenced(x, at_end) for x in inputs), out=out)
            assert not errors_over(1e-5, out, answers)
