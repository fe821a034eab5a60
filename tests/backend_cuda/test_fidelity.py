"""The emitter prints what the scheduled IR says, so the kernels are the ones that the interpreter checked."""

import re
from dataclasses import replace

import numpy as np
import pytest

import doccc
from doccc.backend_cuda.backend import CudaBackend
from doccc.ir.interpreter import run
from doccc.ir.parser import parse
from doccc.ir.printer import program_text
from doccc.options import Options
from tests.directives.support import drawn, named_model, planned

# Long enough for several steps along the depth. TMA reads the first as a box, and the second as windows.
PRODUCT = named_model("(float[70, 128] x) => (float[70, 32] y)", "y = MatMul(x, w)", w=(128, 32))
CONVOLUTION = named_model(
    "(float[1, 9, 9, 32] x) => (float[1, 32, 9, 9] y)",
    "t = Transpose<perm=[0, 3, 1, 2]>(x) y = Conv<pads=[1, 1, 1, 1]>(t, w)",
    w=(32, 32, 3, 3),
)
ONE_BLOCK_FOR_A_TILE = {"match": "y", "parameters": {"split": 1, "stages": 3}}


class _EmittedError(Exception):
    """Stops a build as soon as its sources are known."""


def plan_of(model, arch="sm_90a"):
    entries = [ONE_BLOCK_FOR_A_TILE] if arch == "sm_90a" else []
    return planned(model, *entries, target="cuda", arch=arch, precision="tf32")


def edited(plan, pattern, replacement):
    """The plan, with its IR changed as text."""
    text, count = re.subn(pattern, replacement, program_text(plan.program))
    assert count, f"{pattern!r} is not in the IR:\n{text}"
    return replace(plan, program=parse(text, plan.program.constants))


def cuda_of(plan):
    """The kernels and the host's tables, without the hashes in the kernels' names."""

    def stop(units):
        raise _EmittedError("\n".join(unit.source for unit in units))

    with pytest.raises(_EmittedError) as stopped:
        CudaBackend(Options("cuda", "tf32", (plan.arch,))).build([[plan]], stop)
    return re.sub(r"_[0-9a-f]{12}", "", str(stopped.value))


FIRST_VALUE = (r"(\[i, j\] = f32\()0\.0", r"\g<1>7.0")
ROW_STRIDE = (r"(left\[i, k\] = \w+\[i0 \* )128", r"\g<1>64")
FIRST_ROW = (r"(i0 = unravel\()", r"\g<1>3 + ")


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("model", "arch", "pattern", "replacement", "printed"),
    [
        (PRODUCT, "sm_90a", *FIRST_VALUE, "= 7.0f;"),
        (PRODUCT, "sm_80", *FIRST_VALUE, "= 7.0f;"),
        (PRODUCT, "sm_90a", *ROW_STRIDE, "{128, 70}, {1, 64}"),
        (PRODUCT, "sm_90a", *FIRST_ROW, "+ 3)"),
        (CONVOLUTION, "sm_90a", r"(r0, r1 = unravel\()step", r"\g<1>8 - step", "step + "),
        (PRODUCT, "sm_90a", "stages=3", "stages=2", "Ring<2>"),
        (PRODUCT, "sm_80", r"stages=\d", "stages=5", "wait_for_copies<3>"),
        (PRODUCT, "sm_90a", r"producers=32", "producers=128", "shrink_registers"),
    ],
    ids=["accumulator", "accumulator on sm_80", "stride", "corner", "taps", "ring", "stages", "layout"],
)
def test_a_change_to_the_ir_changes_the_cuda(model, arch, pattern, replacement, printed):
    plan = plan_of(model, arch)

    assert printed not in cuda_of(plan)
    assert printed in cuda_of(edited(plan, pattern, replacement))


def test_an_edited_kernel_computes_what_the_interpreter_does(cuda_device, monkeypatch):
    plan = original = plan_of(PRODUCT)
    for edit in (FIRST_VALUE, ROW_STRIDE, FIRST_ROW):
        plan = edited(plan, *edit)
    monkeypatch.setattr("doccc.schedule.packing.pack_constants", lambda _: plan)
    library = doccc.compile(PRODUCT, target="cuda", arch="sm_90a", precision="tf32", cache=False)
    x = drawn((70, 128))
    (expected,), (unedited,) = run(plan.program, [x]), run(original.program, [x])

    assert np.abs(expected - unedited).max() > 1
    np.testing.assert_allclose(library(x), expected, atol=1e-3)


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        (r"(left\[i, k\] = \w+)\[.*", r"\1[0]", "TMA cannot make the copy that fills left"),
        (r"sum\(left\[i, k\]", "sum(left[0, k]", "wgmma cannot compute"),
        (", accumulates=True", "", "wgmma cannot compute"),
    ],
    ids=["one element", "one row", "no accumulation"],
)
def test_what_the_hardware_cannot_do_is_refused(pattern, replacement, cause):
    with pytest.raises(doccc.CompileError, match=cause):
        cuda_of(edited(plan_of(PRODUCT), pattern, replacement))


@pytest.mark.nvcc
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_threads_are_bound_by_the_layout_and_not_by_the_names_of_axes(arch):
    plan = plan_of(PRODUCT, arch)
    renamed = edited(edited(plan, r"\bi\b", "h"), r"\bj\b", "jj")

    assert re.sub(r"\bjj\b", "j", re.sub(r"\bh\b(?!\")", "i", cuda_of(renamed))) == cuda_of(plan)
