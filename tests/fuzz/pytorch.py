"""Patterns whose meaning is PyTorch's own: scalars, sizes, types, jumps, and writes through views."""

import torch

from tests.fuzz.builder import require
from tests.fuzz.data import Measurements
from tests.fuzz.graph import FLOATS, Rounding
from tests.fuzz.operators import along

_TYPE_NAMES = {dtype: name for name, dtype in FLOATS.items()}


def with_size(b, x):
    size = b.choice(f"{x}.shape[{b.axis(x)}]", f"{x}.numel()")
    return b.let(b.choice(f"{x} / {size}", f"{x} * {size}", f"{x} + {size}", f"{x} * (1 / {size})"))


def with_scalar(b, x):
    forms = (
        "2 - {0}",
        "{0} ** 2",
        "{0} ** 3",
        "torch.add({0}, 3, alpha=2)",
        "{0}.clamp(min=0)",
        "{0} * True",
    )
    if b.chance(0.7):
        return b.let(b.choice(*forms).format(x))
    # A tensor with no axes does not widen the type of one that has some.
    return b.let(f"{x} {b.choice('*', '+', '/')} {b.constant(torch.tensor(b.choice(0.3, 7)))}")


def cast(b, x):
    name = b.choice(*(name for name, dtype in FLOATS.items() if dtype is not x.dtype))
    return b.let(f"{x}.to({name})", Rounding.EAGER if x.is_exact else Rounding.RESULT)


def mixed_types(b, x):
    require(x.rank)
    other = b.input_like(x, Measurements(), b.some_axes(x))
    return b.let(f"{x} {b.choice('+', '*')} {cast(b, other)}")


_JUMPS = (
    *("({0} * 255).floor()", "({0} * 10).round()", "({0} / 3).ceil()", "({0} + 0.3).trunc()", "{0}.sign()"),
    *("{0} * 3 > 1", "{0} + 0.1 == {0}", "{0} >= 0.1", "{0}.isnan()", "({0} * 0.1).to(f32)"),
    *("({0} * 255).nan_to_num().clamp(0, 255).to(torch.uint8)", "({0} * 7 > 2).sum(-1)"),
    *("({0} * 9).nan_to_num().clamp(-99, 99).long() // 4", "({0} * 9).nan_to_num().clamp(-99, 99).int() % 5"),
    *("({0} * 0.3).argmax(-1)", "({0} + 8).argmin(0)", "({0} > 0.5).logical_not()"),
)


def jump(b, x):
    """A rounding, a comparison or an index, which shows the last bit of its operand."""
    require(x.rank)
    operand = x if x.is_exact else b.input_like(x)
    y = b.let(b.choice(*_JUMPS).format(operand), Rounding.EAGER)
    if y.dtype is torch.bool and b.chance(0.5):
        return b.view(f"torch.where({y}, {x}, {b.choice(0, 0.5, f'-{x}')})")
    if y.sizes == x.sizes and b.chance(0.5):
        return b.let(f"{x} {b.choice('*', '+')} {y}")
    return b.let(f"{y}.to({b.choice('f32', _TYPE_NAMES[x.dtype])})", Rounding.EAGER)


def strided_view(b, x):
    axis, other = b.axis(x), b.axis(x)
    forms = (
        f"unfold({axis}, 2, {b.choice(1, 2)})",
        f"movedim({axis}, {other}).contiguous()",
        f"unsqueeze({axis})",
        *(f"chunk(2, {axis})[-1]", f"unbind({axis})[0]") * bool(x.shape[axis]),
        *(f"diagonal({b.choice(0, 1, -1)}, {axis}, {other})",) * bool(x.shape[axis] and x.shape[other]),
        *("tril()", "triu(1)", "contiguous(memory_format=torch.channels_last)"),
    )
    return b.view(f"{x}.{b.choice(*forms)}")


def in_place(b, x):
    """Writes to a tensor that nothing else sees, which is imported without decomposing the program."""
    method = b.choice("relu_()", "mul_(3)", f"add_({x}, alpha=2)", "clamp_(-1, 1)", "sigmoid_()", "div_(7)")
    return b.let(f"{x}.clone().{method}")


def _alias(b, x):
    """The text of a view that keeps the rank."""
    # torch.export assumes that no open size becomes 1, so a short open axis is not cut.
    axes = [axis for axis in range(x.rank) if x.shape[axis] or min(x.sizes[axis]) > 4]
    require(axes)
    cuts = ("1:", ":-1", "::2", ":1", "-1:")
    parts = [along(b.choice(*axes), b.choice(*cuts)) for _ in range(b.choice(1, 1, 2))]
    if b.chance(0.4):
        parts.append(f".transpose({b.axis(x)}, {b.axis(x)})")
    return "".join(parts)


def write_through_views(b, x):
    """The result is a view that was taken before the writes, or else their base."""
    lines = [f"base = {x}.clone()", f"{{result}} = base{b.choice('', '', _alias(b, x))}"]
    for _ in range(b.choice(1, 2, 3)):
        view = _alias(b, x)
        writes = ("mul_(2)", "zero_()", "fill_(1.5)", "neg_()", "relu_()", f"copy_({x}{view}.flip(0))")
        lines.append(f"base{view}.{b.choice(*writes, f'add_({x}{view})')}")
    return b.define("\n".join(lines), Rounding.TERMS)


def assign(b, x):
    axis = b.axis(x)
    require(x.shape[axis] or min(x.sizes[axis]) > 2)
    rows = b.constant(torch.randperm(min(x.sizes[axis]), generator=b.generator)[:3])
    statement = b.choice(
        f"{{result}}{along(axis, '1:')} = {x}{along(axis, ':-1')}",
        f"{{result}}{along(axis, '0')} = 2",
        f"{{result}}{along(axis, '-1')} = {x}{along(axis, '0')}",
        f"{{result}}{along(axis, str(rows))} = 0",
        f"{{result}}.index_copy_({axis}, {rows}, {x}.flip({axis}).index_select({axis}, {rows}))",
    )
    return b.define(f"{{result}} = {x}.clone()\n{statement}", Rounding.NONE)


MEANINGS = [with_size, with_scalar, cast, mixed_types, jump, jump, strided_view, in_place]
WRITES = [write_through_views, write_through_views, assign] * 2
