import pytest

from doccc.errors import CompileError
from doccc.ir.parser import parse
from doccc.ir.phases import Phase
from doccc.ir.verifier import verify_phase

HEADER = """
x = input("x", f32[4])
table = input("table", f32[4, 4])
y = output("y", f32[4])
z = memory(f32[4])
with region():
    t = local(f32[4])
"""


def loop(statement, axes="i"):
    return [f"for {axes} in grid({', '.join('4' for _ in axes.split(','))}):", f"    {statement}"]


def inside(header, lines):
    return [header, *(f"    {line}" for line in lines)]


def program(lines):
    return parse(HEADER + "".join(f"    {line}\n" for line in lines))


COPY = loop("y[i] = x[i]")
THROUGH_A_LOCAL = [*loop("t[i] = x[i]"), *loop("y[i] = t[i]")]
KERNEL = inside("for block in parallel(1):", COPY)


@pytest.mark.parametrize(
    ("phase", "lines"),
    [
        (Phase.IMPORTED, COPY),
        (Phase.FUSED, THROUGH_A_LOCAL),
        (Phase.CANONICAL, THROUGH_A_LOCAL),
        (Phase.SCHEDULED, KERNEL),
    ],
)
def test_a_program_of_the_phase_passes(phase, lines):
    verify_phase(program(lines), phase)


@pytest.mark.parametrize(
    ("phase", "lines", "breach"),
    [
        (Phase.IMPORTED, THROUGH_A_LOCAL, "has 2 nests"),
        (Phase.IMPORTED, loop("y[3 - i] = x[i]"), "does not write all of y"),
        (Phase.IMPORTED, loop("y[i] = z[i]"), "reads z, which has no writer"),
        (Phase.FUSED, KERNEL, "has a loop"),
        (Phase.FUSED, [*loop("t[i] = x[i]"), *THROUGH_A_LOCAL], "updates t"),
        (Phase.FUSED, [*loop("t[i] = x[i]"), *loop("y[i] = t[3 - i]")], "another element of t"),
        (Phase.FUSED, [*loop("z[i] = x[i]"), *loop("y[i] = z[i]")], "its own output z"),
        (Phase.FUSED, loop("y[i] = sum(table[i, k], over=[k])", "i, k"), "reduces into y"),
        (Phase.CANONICAL, loop("y[i] = table[i, i]"), "table with several dimensions"),
        (Phase.SCHEDULED, COPY, "outside a parallel loop"),
        (Phase.SCHEDULED, inside("for k in parallel(1):", KERNEL), "inside another"),
        (Phase.SCHEDULED, inside("for k in parallel(2):", loop("y[i] = x[i + k]")), "goes outside x"),
    ],
)
def test_a_breach_of_the_phase_is_named(phase, lines, breach):
    with pytest.raises(CompileError, match=breach):
        verify_phase(program(lines), phase)
