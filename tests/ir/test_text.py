import pytest

from doccc.errors import InputError
from doccc.ir.parser import parse
from doccc.ir.printer import program_text

EVERY_KIND_OF_NODE = """\
dim('batch "size"', 1, 8)
x = input('x\\n# 0', f16[dim('batch "size"'), 6])
ids = input('ids', i64[4])
y = output('y', f32[dim('batch "size"')])
z = output('z', bool[()])

w = constant(bf16[5, 6])
t = memory(f32[dim('batch "size"'), 4])
with region():
    for i, j, k in grid(dim('batch "size"'), 4, 6):
        _0 = gather(w[0, k], ids[j], dimension=0, step=1, limit=5)
        t[i, j] = sum((x[i, k - 1] if k - 1 >= 0 else -inf) * exp(_0 - _0), over=[k], multiply=f16)

t = memory(f32[dim('batch "size"') * 4])
with region():
    u = local(f32[()])
    for i in parallel(dim('batch "size"')):
        for () in grid():
            u[()] = f32(nan)
        with tile('dot'):
            for k in grid(5):
                if -k + 3 >= 0:
                    u[()] = largest(t[dim('batch "size"') * (k // 2) + i], over=[k], accumulates=True)
        for () in grid():
            y[i] = where(holds(i - 2 >= 0), u[()] / f32(-0.0), f32(index((i % 3) * 2 + min(3, i))))

with region():
    for () in grid():
        z[()] = bit_xor(less(ids[0], i64(-9223372036854775808)), bool(True))
"""


def test_text_survives_a_round_trip():
    assert program_text(parse(EVERY_KIND_OF_NODE)) == EVERY_KIND_OF_NODE


def test_a_deep_shared_expression_prints_in_linear_space():
    steps = "".join(f"        _{n + 1} = _{n} * tanh(_{n})\n" for n in range(2000))
    program = parse(
        "x = input('x', f32[2])\ny = output('y', f32[2])\nwith region():\n    for i in grid(2):\n"
        f"        _0 = x[i]\n{steps}        y[i] = _2000\n"
    )
    text = program_text(program)
    assert len(text) < 100_000
    assert parse(text) == program


@pytest.mark.parametrize(
    "store",
    [
        "y[i] = missing[i]",
        "y[j] = x[i]",
        "y[i] = frobnicate(x[i])",
        "y[i] = x[i] + i64(1)",
        "y[i] = x[i] ** x[i]",
        "y[i] = x[i // 0]",
        "y[i] = x[2 % (i + 1)]",
        "y[i] = exp(x[i], x[i])",
        "y[i] = __import__('os')",
        "y[i] = sum(x[i])",
        "y[i] = = 1",
    ],
)
def test_bad_text_is_refused_with_its_line(store):
    text = (
        f"x = input('x', f32[2])\ny = output('y', f32[2])\nwith region():\n  for i in grid(2):\n    {store}"
    )
    with pytest.raises(InputError, match="line 5"):
        parse(text)
