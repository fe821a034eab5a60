import pytest

from doccc.errors import CompileError
from tests.support.programs import program_of

HEADER = """
dim("n", 1, 4096)
x = input("x", f32[4])
long = input("long", f32[dim("n"), 4096])
y = output("y", f32[4])
t = memory(f32[4])
"""


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("for i in grid(4):\n  y[i] = x[i + 1]", "goes outside x"),
        ("for i in grid(4):\n  y[i] = x[i - 2] if i >= 1 else 0.0", "goes outside x"),
        ("for i in grid(5):\n  y[i] = f32(0)", "goes outside y"),
        ("for i in grid(4):\n  y[i] = long[i, 0]", "goes outside long"),
        (
            'for i, j, k in grid(4, dim("n"), 4096):\n  y[i] = sum(long[j, (j + k) // 2 + 1], over=[j, k])',
            "goes outside long",
        ),
        ("for i in grid(4):\n  y[i] = t[i]", "reads t, which has no writer"),
        ("for i in grid(4):\n  y[i] = x[i, 0]", "gives x 2 indices"),
        ("for i in grid(4):\n  y[i] = index(i)", "stores i64 as f32"),
        ("for i in grid(4):\n  t[i] = x[i]", "'y' is never written"),
        ("for i in grid(4):\n  x[i] = f32(0)", "x is written twice"),
        ("for i in grid(4):\n  y[i] = x[i]\nfor i in grid(4):\n  y[i] = x[i]", "y is written twice"),
        ("for j in grid(4):\n  t[j] = x[j]\nfor i in grid(4):\n  y[i] = t[j]", "unbound axis j"),
        ("for i, k in grid(4, 4):\n  y[k] = sum(x[i], over=[k])", "not a reduction"),
        ("for i in serial(4):\n  for i in grid(4):\n    y[i] = x[i]", "binds one name twice"),
        ("x = memory(f32[8])\nfor i in grid(4):\n  y[i] = x[i]", "another type or size"),
        (
            "u = local(f32[4])\nfor i in grid(4):\n  u[i] = x[i]\nfor i in grid(4):\n  y[i] = u[i]",
            "reads u, which has no writer",
        ),
    ],
)
def test_a_malformed_program_is_refused(body, fault):
    with pytest.raises(CompileError, match=fault):
        program_of(HEADER + body)


@pytest.mark.parametrize(
    "value",
    [
        "x[i + 1] if i < 3 else 0.0",
        "x[(i - 1) // 2] if i >= 1 else 0.0",
        'long[min(i, dim("n") - 1), 0]',
        'long[i, 0] if i < dim("n") else 0.0',
    ],
)
def test_a_guard_or_a_clamp_keeps_an_access_inside(value):
    assert len(program_of(HEADER + f"for i in grid(4):\n  y[i] = {value}").nests) == 1


CACHE = """
dim("new", 1, 8)
dim("past", 0, 7)
require(holds({limit} - dim("new") - dim("past") >= 0), "it is full")
cache = input("cache", f32[8], role=state, growth=(0, dim("past"), dim("past") + dim("new")))
other = input("other", f32[9])
y = output("y", f32[dim("past") + dim("new")])
for i in grid(dim("past") + dim("new")):
  y[i] = {value}
"""


def test_a_cache_needs_room_only_for_the_sizes_that_pass():
    assert len(program_of(CACHE.format(limit=8, value="cache[i]")).nests) == 1


@pytest.mark.parametrize(
    ("limit", "value", "fault"),
    [
        (9, "cache[i]", "may fill the cache 'cache' past its capacity"),
        (8, "cache[i + 1]", "goes outside cache"),
        (8, 'cache[dim("new")]', "goes outside cache"),
        (8, 'cache[dim("past") + 1]', "goes outside cache"),
        (8, "other[i]", "goes outside other"),
    ],
)
def test_a_condition_excuses_nothing_else(limit, value, fault):
    with pytest.raises(CompileError, match=fault):
        program_of(CACHE.format(limit=limit, value=value))
