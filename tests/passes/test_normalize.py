"""`simplify` and `inline`, alone and to their fixed point."""

import numpy as np
import pytest

from doccc.errors import InputError
from doccc.ir.expr import Gather, Load
from doccc.ir.interpreter import run
from doccc.passes.inline import inline
from doccc.passes.pipeline import normalize
from doccc.passes.simplify import simplify
from tests.support.programs import assert_equivalent, program_of

HEADER = """
x = input("x", f32[6, 4])
y = output("y", f32[6, 4])
c = constant(f32[4])
a = memory(f32[6, 4])
b = memory(f32[6, 4])
"""


def maps(**values):
    return HEADER + "".join(f"for i, j in grid(6, 4):\n  {name}[i, j] = {v}\n" for name, v in values.items())


def written(change, text):
    before = program_of(text)
    after = change(before)
    assert_equivalent(before, after)
    return [nest.buffer.name for nest in after.nests]


def test_dead_code_goes():
    assert written(simplify, maps(a="exp(x[i, j])", b="a[i, j] * c[j]", y="x[i, j]")) == ["y"]


def test_duplicates_merge():
    assert written(simplify, maps(a="exp(x[i, j])", b="exp(x[i, j])", y="a[i, j] * b[5 - i, j]")) == [
        "a",
        "y",
    ]


def test_constants_fold():
    assert written(simplify, maps(a="c[j] * c[i % 4]", b="exp(a[i, j])", y="x[i, j] + b[i, j]")) == ["y"]


def test_a_broadcast_constant_is_not_expanded():
    result = normalize(program_of(maps(a="c[j]", y="x[i, j] + a[i, j]")))
    assert [array.size for array in result.constants.values()] == [4]


def test_a_view_is_inlined_into_every_reader():
    view = "x[(j * 6 + i) // 4, (j * 6 + i) % 4]"
    assert written(inline, maps(a=view, y="a[i, j] * (a[i - 1, j] if i >= 1 else 2.0)")) == ["y"]


def test_a_map_that_is_read_once_is_inlined():
    assert written(inline, maps(a="exp(x[i, j])", b="a[5 - i, j] + c[j]", y="b[i, j] * b[i, j]")) == ["y"]


def test_work_is_not_repeated():
    assert written(inline, maps(a="exp(x[i, j])", y="a[i, j] + a[0, j]")) == ["a", "y"]


def test_padding_is_not_put_through_an_inlined_map():
    assert written(inline, maps(a="exp(x[i, j])", y="a[i - 1, j] if i >= 1 else 3.0")) == ["y"]


def test_a_division_is_not_made_in_the_padding():
    program = program_of("""
        x = input("x", i32[2])
        y = output("y", i32[2])
        a = memory(i32[2])
        for i in grid(2):
            a[i] = i32(6) / x[i]
        for i in grid(2):
            y[i] = a[i - 1] if i >= 1 else 0
    """)
    assert run(normalize(program), [np.array([2, 3], np.int32)])[0].tolist() == [0, 3]


@pytest.mark.parametrize("rows", ["6", 'dim("n")'])
def test_unit_and_repeating_axes_go(rows):
    before = program_of(f"""
        dim("n", 1, 6)
        x = input("x", f32[dim("n"), 6, 4])
        y = output("y", f32[3, {rows}])
        a = memory(f32[3, 1, {rows}])
        for r, u, i, j, k in grid(3, 1, {rows}, 4, 1):
            a[r, u, i] = sum(x[k, i + u, j], over=[j, k])
        for r, i in grid(3, {rows}):
            y[r, i] = a[r, 0, i]
    """)
    after = normalize(before)
    assert_equivalent(before, after)
    assert (len(after.nests[0].axes), len(after.nests[0].over)) == (1, 1)


def test_a_long_chain_of_shared_values_stays_shallow_enough():
    steps = "".join(
        f"t{n + 1} = memory(f32[4])\nfor i in grid(4):\n  t{n + 1}[i] = t{n}[i] - tanh(t{n}[i]) * f32(0.01)\n"
        for n in range(300)
    )
    text = f't0 = input("x", f32[4])\ny = output("y", f32[4])\n{steps}for i in grid(4):\n  y[i] = t300[i]'
    assert 1 < len(written(normalize, text)) < 10


def simplified_value(value, declarations="", **constants):
    before = program_of(maps(y=value).replace("a = ", f"{declarations}\na = ", 1), **constants)
    after = simplify(before)
    assert_equivalent(before, after)
    return after.nests[-1].value


@pytest.mark.parametrize(
    ("test", "is_decided"),
    [
        ("less_equal(i64(0), index(i))", True),
        ("less(index(i), i64(0))", True),
        ("less(index(j), i64(4))", True),
        ("less(index(j), i64(3))", False),
        ("less_equal(index(j), i64(0))", False),
        ("less(index(j), index(i))", False),
    ],
)
def test_bounds_decide_a_comparison_of_indices(test, is_decided):
    assert isinstance(simplified_value(f"where({test}, x[i, j], c[j])"), Load) == is_decided


def test_a_uniform_mask_goes_but_a_uniform_bias_stays():
    mask, uneven = "mask = constant(f32[6, 4])", np.zeros((6, 4))
    uneven[2, 2] = -np.inf
    assert isinstance(simplified_value("x[i, j] + mask[i, j]", mask, mask=0), Load)
    assert not isinstance(simplified_value("x[i, j] + mask[i, j]", mask, mask=uneven), Load)
    assert not isinstance(simplified_value("x[i, j] + c[j]", c=0), Load)


@pytest.mark.parametrize(
    ("position", "table", "kind"),
    [("index(3 - j)", 0, Load), ("at[j]", [1, 2, 3, 4], Load), ("at[j]", [1, 2, 4, 5], Gather)],
)
def test_a_gather_at_known_positions_is_a_load(position, table, kind):
    value = f"gather(x[0, j], {position}, dimension=0, step=1, limit=6)"
    assert isinstance(simplified_value(value, "at = constant(i64[4])", at=table), kind)


def test_a_known_position_outside_its_table_is_still_a_fault():
    program = simplify(program_of(maps(y="gather(x[i, 0], index(i), dimension=1, step=1, limit=4)")))
    with pytest.raises(InputError, match="outside"):
        run(program, [np.zeros((6, 4), np.float32)])
