"""Products of bytes with each instruction, against the interpreter."""

import pytest

from doccc.ir.interpreter import run
from doccc.ir.verifier import verify
from doccc.options import Options
from tests.backend_cpu.support import require_or_emulate, run_on_arm
from tests.support.byte_layers import LAYERS, MORE_LAYERS, OPEN_LAYERS, convolution
from tests.support.handwritten import any_inputs, compiled, joined, wrong_outputs
from tests.support.planning import plan_for

# Its rows end in a partial run of windows, and its filters are signed.
STRIDED = {"a strided depthwise layer in runs": convolution("u8", "i8", 37, 1, 1, 3, stride=2, groups=16)}


@pytest.mark.parametrize("arch", ["x86-64-v4+vnni", "x86-64-v3"])
def test_scheduled_layers_are_exact_and_keep_their_weights_in_bytes(arch):
    program = joined(LAYERS | MORE_LAYERS)
    plan = plan_for(program, Options(archs=(arch,)))
    scheduled, inputs = plan.program, any_inputs(program)

    verify(scheduled)
    assert not wrong_outputs(program, run(scheduled, inputs), run(program, inputs))
    before, after = (sum(array.nbytes for array in p.constants.values()) for p in (program, scheduled))
    assert after < 1.3 * before


@pytest.mark.parametrize(
    ("arch", "instruction", "layers"),
    [
        ("x86-64-v4+vnni", "dot_i8", LAYERS | MORE_LAYERS | OPEN_LAYERS),
        ("x86-64-v4", "dot_i16", LAYERS),
        ("x86-64-v3+vnni", "dot_i8", LAYERS | STRIDED),
        ("x86-64-v3", "dot_i16", LAYERS | STRIDED | OPEN_LAYERS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_kernels_are_exact(arch, instruction, layers, monkeypatch):
    require_or_emulate(arch, monkeypatch)
    program = joined(layers)
    library = compiled(program, arch=arch)

    assert f"multiplies with {instruction}" in str(library.report)
    for size in (lambda dim: dim.high, lambda dim: dim.high // 2, lambda dim: dim.low):
        inputs = any_inputs(program, size)
        assert not wrong_outputs(program, library(*inputs), run(program, inputs))


@pytest.mark.parametrize("arch", ["aarch64+dotprod", "aarch64"])
def test_neon_kernels_are_exact_under_emulation(arch, tmp_path):
    program = joined(LAYERS)
    inputs = any_inputs(program)
    expected = run(program, inputs)
    assert not wrong_outputs(program, run_on_arm(tmp_path, program, arch, inputs, expected), expected)
