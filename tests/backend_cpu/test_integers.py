"""Vectors of integers, against the interpreter."""

import numpy as np
import pytest

from doccc.ir.interpreter import run
from tests.backend_cpu.support import require_chip, run_on_arm
from tests.support.handwritten import any_inputs, compiled, joined, wrong_outputs

NARROW = ["i8", "u8", "i16", "u16", "i32", "u32"]
TYPES = [*NARROW, "i64", "u64"]
OPERATIONS = """
    a = input("a", {t}[3, 83])
    b = input("b", {t}[3, 83])
    sums = output("sums", {t}[3, 83])
    bits = output("bits", {t}[3, 83])
    below = output("below", bool[3, 83])
    least = output("least", {t}[3])
    total = output("total", {t}[83])
    for i, j in grid(3, 83):
        sums[i, j] = maximum(abs(a[i, j] * b[i, j] + a[i, j]), neg(a[i, j] - b[i, j]))
    for i, j in grid(3, 83):
        bits[i, j] = bit_xor(shift_left(a[i, j], {count}), shift_right(invert(a[i, j]), {count}))
    for i, j in grid(3, 83):
        below[i, j] = less(a[i, j], b[i, j - 1] if j >= 1 else 7)
    for i, j in grid(3, 83):
        least[i] = smallest(bit_xor(bit_and(a[i, j], b[i, j]), {t}(bool(b[i, j]))), over=[j])
    for j, i in grid(83, 3):
        total[j] = sum(a[i, j], over=[i])
"""
CASTS = """
    x = input("x", {source}[19, 21])
    y = output("y", {target}[21, 19])
    for i, j in grid(21, 19):
        y[i, j] = {target}(x[j, i])
"""
PAIRS = [("i8", "u8"), ("i8", "u16"), ("u16", "i8"), ("u32", "i16"), ("i16", "u32"), ("u32", "f32")]
PAIRS += [("i64", "u64"), ("u64", "f64")]
# Loads that are whole vectors only in part, or that take every other element.
PIECES = """
    x = input("x", f32[2, 83])
    reflected = output("reflected", f32[2, 121])
    wrapped = output("wrapped", f32[2, 83])
    clamped = output("clamped", f32[2, 101])
    odd = output("odd", f32[2, 41])
    for i, j in grid(2, 121):
        reflected[i, j] = abs(neg(x[i, min((j + 145) % 164, 164 - (j + 145) % 164)])) * f32(2.0)
    for i, j in grid(2, 83):
        wrapped[i, j] = abs(neg(x[i, (j + 30) % 83])) * f32(2.0)
    for i, j in grid(2, 101):
        clamped[i, j] = abs(neg(x[i, min(max(j - 9, 0), 82)])) * f32(2.0)
    for i, j in grid(2, 41):
        odd[i, j] = x[i, j * 2 + 2]
"""
WIDENED = """
    x = input("x", i32[83])
    y = output("y", i64[83])
    for i in grid(83):
        y[i] = i64(x[i]) * i64(x[i]) + i64(1)
"""
SHORTS = """
    a = input("a", u8[3, 83])
    b = input("b", i8[3, 83])
    y = output("y", i16[3, 83])
    for i, j in grid(3, 83):
        y[i, j] = shift_right(i16(a[i, j]) * i16(b[i, j - 1] if j >= 1 else -7) * i16(b[i, 0]), i16(3))
"""
PROGRAM = joined(
    {t: OPERATIONS.format(t=t, count=f"bit_and(b[i, j], {t}(63)) - {t}(2)") for t in TYPES}
    | {f"{a} to {b}": CASTS.format(source=a, target=b) for a, b in PAIRS}
    | {"pieces": PIECES, "widened": WIDENED, "shorts": SHORTS}
)

FLOATS = [0, -0.9, 127.9, 128, -129, 65537.5, 2**31, -(2**31), 3 * 2**30, 2**32 + 512, -(2**40) - 2**20, 1e30]
FROM_FLOATS = """
    x = input("x", f32[15])
    y = output("y", {t}[15])
    for i in grid(15):
        y[i] = {t}(x[i])
"""


@pytest.mark.parametrize("arch", ["x86-64-v4", "x86-64-v3", "aarch64"])
def test_integer_vectors_mean_what_the_interpreter_means(arch, tmp_path):
    inputs = any_inputs(PROGRAM)
    expected = run(PROGRAM, inputs)
    if arch == "aarch64":
        actual = run_on_arm(tmp_path, PROGRAM, arch, inputs, expected)
    else:
        require_chip(arch)
        library = compiled(PROGRAM, arch=arch)
        assert "scalar loop" not in str(library.report)
        actual = library(*inputs)
    assert not wrong_outputs(PROGRAM, actual, expected)


def test_a_float_wraps_to_each_integer_as_it_does_alone():
    outputs = compiled(joined({t: FROM_FLOATS.format(t=t) for t in NARROW}))(
        *[np.float32([*FLOATS, np.nan, np.inf, -np.inf])] * len(NARROW)
    )
    wholes = np.int64([int(x) if abs(x) < 2**63 else 0 for x in FLOATS] + [0, 0, 0])
    for output in outputs:
        np.testing.assert_array_equal(output, wholes.astype(output.dtype))
