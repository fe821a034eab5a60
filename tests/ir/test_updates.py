import pytest

from doccc.errors import CompileError
from doccc.ir.parser import parse
from doccc.ir.printer import program_text
from tests.support.programs import program_of

PORTS = """
x = input('x', f32[4, 2])
v = input('v', f32[3, 2])
p = input('p', i64[3])
y = output('y', f32[4, 2])
"""
ROW = "gather(x[0, j], p[i], dimension=0, step=1, limit=4)"


def storing(store):
    return program_of(f"{PORTS}for i, j in grid(3, 2):\n    {store}")


@pytest.mark.parametrize(
    "store",
    [
        "y[i + 1, j] = update(x[i + 1, j], v[i, j])",
        "y[i, j] = update(None, v[i, j])",
        f"y[0, j] = update({ROW}, v[i, j], mask=holds(i - 1 >= 0), combiner=maximum, collisions=adjacent)",
    ],
)
def test_the_text_reads_back(store):
    program = storing(store)
    assert store in program_text(program)
    assert parse(program_text(program)) == program


@pytest.mark.parametrize(
    ("store", "breach"),
    [
        ("y[i, j] = update(x[i + 1, j], v[i, j])", "does not store where it reads x"),
        ("y[i, j] = exp(update(x[i, j], v[i, j]))", "an update inside its value"),
        ("y[i, j] = update(x[i, j], v[i, j], combiner=add)", "is no scatter"),
        ("y[i + 2, j] = update(x[i + 2, j], v[i, j])", "goes outside"),
    ],
)
def test_the_verifier_refuses(store, breach):
    with pytest.raises(CompileError, match=breach):
        storing(store)
