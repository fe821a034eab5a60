"""Patterns around products, as the rules of algebra and the special recipes match them."""

import math

import torch

from tests.fuzz import operators
from tests.fuzz.builder import divisors, require
from tests.fuzz.data import Mask, Measurements
from tests.fuzz.graph import Rounding

_MOST_WORK = 60_000_000  # multiplications, which the float64 reference has to do several times


def linear(b, x, columns=None):
    depth, columns = x.fixed(-1), columns or b.choice(b.size(), b.size(), 24, 64)
    require(x.most_elements * columns < _MOST_WORK and depth * columns < 1_000_000)
    if b.chance(0.3):
        return b.sum(f"{x} @ {b.normal(x, [depth, columns], depth)}")
    return b.sum(f"F.linear({x}, {b.normal(x, [columns, depth], depth)}, {b.normal(x, [columns])})")


def _convolve(b, x, kernel, filters, groups=1, arguments=""):
    require(x.rank == len(kernel) + 2)
    shape = [filters, x.fixed(1) // groups, *kernel]
    require(
        x.most_elements * filters * math.prod(kernel) // groups < _MOST_WORK and math.prod(shape) < 300_000
    )
    weights, bias = b.normal(x, shape, math.prod(shape[1:])), b.choice(None, b.normal(x, [filters]))
    call = f"F.conv{len(kernel)}d({x}, {weights}, {bias}, {arguments}groups={groups})"
    return b.let(call, Rounding.CONVOLUTION)


def pointwise(b, x):
    require(x.rank in (3, 4))
    return _convolve(b, x, [1] * (x.rank - 2), b.choice(b.size(), 16))


def convolution(b, x):
    require(x.rank in (3, 4))
    kernel = b.choice(2, 3, 3, 5, 7) if x.rank == 3 else b.choice(2, 3, 3, 3, 5)
    channels = x.fixed(1)
    groups = b.choice(1, 1, channels, b.choice(*divisors(channels)))
    filters = groups * (b.size() if groups < 3 else b.choice(1, 2, channels // groups))
    stride, dilation, padding = b.choice(1, 1, 2), b.choice(1, 1, 1, 2), b.draw.randint(0, kernel // 2)
    return _convolve(b, x, [kernel] * (x.rank - 2), filters, groups, f"{stride}, {padding}, {dilation}, ")


def wide_convolution(b, x):
    """Wide enough for Winograd, in either form, or for narrow groups to be joined."""
    require(x.rank in (3, 4) and x.fixed(1) >= 16)
    channels = x.fixed(1)
    groups = b.choice(1, 1, 1, *(channels // width for width in (4, 8) if channels % width == 0))
    if x.rank == 4:
        return _convolve(b, x, [3, 3], channels, groups, f"padding={b.choice(1, 1, 0)}, ")
    kernel = b.choice(3, 5, 7)
    causal = b.view(f"F.pad({x}, [{kernel - 1}, 0])") if b.chance(0.5) else x
    return _convolve(b, causal, [kernel], channels, groups, f"dilation={b.choice(1, 1, 2)}, ")


def channels_last_convolution(b, x):
    """Narrow groups are joined only where their channels lie together."""
    require(x.rank == 4)
    return wide_convolution(b, b.view(f"{x}.permute(0, 3, 1, 2)"))


def transposed_convolution(b, x):
    require(x.rank in (3, 4))
    channels, kernel, stride = x.fixed(1), b.choice(2, 3, 3, 4, 5), b.choice(1, 2, 2, 3)
    groups = b.choice(1, 1, b.choice(*divisors(channels)))
    shape = [channels, b.choice(b.size(), 16) if groups == 1 else b.choice(1, 2), *[kernel] * (x.rank - 2)]
    require(x.most_elements * math.prod(shape[1:]) < _MOST_WORK / 4)
    weights, bias = b.normal(x, shape, channels // groups * kernel), b.normal(x, [shape[1] * groups])
    window = f"{stride}, {b.draw.randint(0, kernel // 2)}, {b.draw.randrange(stride)}, {groups}"
    return b.let(f"F.conv_transpose{x.rank - 2}d({x}, {weights}, {bias}, {window})", Rounding.CONVOLUTION)


def product(b, x):
    return b.choice(linear, linear, pointwise, convolution, wide_convolution)(b, x)


def _perhaps(b, x, *patterns):
    for pattern in patterns:
        x = pattern(b, x) if b.chance(0.4) else x
    return x


def _centred(b, x):
    """Raw measurements, as a model would prepare them, or else x as it is."""
    has_mean = getattr(b.data.get(x.name), "mean", 0)
    return operators.centre(b, x) if has_mean and b.chance(0.7) else x


def scaled_product(b, x):
    y = product(b, _perhaps(b, _centred(b, x), operators.affine))
    return _perhaps(b, y, operators.affine, b.choice(operators.affine, operators.normalize))


def chain_of_products(b, x):
    layer = b.choice(linear, linear, pointwise)
    first = layer(b, _centred(b, x))
    return b.choice(layer, product)(b, _perhaps(b, first, operators.affine))


def differences(b, x):
    """A layer whose weights take exact differences, and so remove any mean, before another."""
    identity = torch.eye(min(x.fixed(-1), 64), dtype=x.dtype)
    return linear(b, b.let(f"F.linear({x}, {b.constant(identity - identity.roll(1, 1))})"))


def sibling_products(b, x):
    columns = b.choice(b.size(), 32)
    first, second = (_perhaps(b, linear(b, x, columns), operators.affine) for _ in range(2))
    return b.let(f"{_perhaps(b, first, operators.activation)} {b.choice('+', '-', '*')} {second}")


def resampled_product(b, x):
    y = operators.resize(b, _perhaps(b, _centred(b, x), operators.affine))
    return pointwise(b, _perhaps(b, y, operators.affine))


def concatenated_product(b, x):
    if x.rank == 4 and b.chance(0.5):  # as in the head of a pyramid
        parts = [b.sum(f"F.interpolate({pointwise(b, x)}, scale_factor=2.0, mode='bilinear')") for _ in "ab"]
        return pointwise(b, b.view(f"torch.cat([{parts[0]}, {parts[1]}], 1)"))
    require(x.rank)
    if x.rank > 2 and b.chance(0.5):
        return b.choice(pointwise, convolution)(b, operators.concatenate(b, _centred(b, x), 1))
    return linear(b, operators.concatenate(b, _centred(b, x), x.rank - 1))


def pooled_product(b, x):
    return operators.pool(b, operators.activation(b, _perhaps(b, product(b, x), operators.affine)))


def gram(b, x):
    """Both factors are computed at run time. Over the rows, the sum is as long as the data."""
    require(x.rank > 1)
    y, over_rows = _perhaps(b, x, operators.activation), max(x.sizes[-2]) > max(x.sizes[-1])
    require(x.most_elements * min(map(max, x.sizes[-2:])) < _MOST_WORK)
    form = "{}.transpose(-1, -2) @ {}" if over_rows else "{} @ {}.transpose(-1, -2)"
    return b.let(f"{b.sum(form.format(x, y))} * {1 / x.sizes[-2 if over_rows else -1][0]}")


def _masked(b, logits):
    require(logits.rank)
    shared = [axis for axis in b.some_axes(logits) if axis < logits.rank - 1]
    mask = b.input_like(logits, Mask(), ones=b.choice(shared, []))
    large = 1e4 if logits.dtype is torch.float16 else b.choice(1e4, 1e9, 1e9)
    large = float(torch.tensor(large, dtype=logits.dtype))  # so that it cancels exactly in 16 bits too
    lowest = torch.finfo(logits.dtype).min
    if b.chance(0.25):
        return b.view(f"{logits}.masked_fill({mask} == 0, {b.choice('-inf', -large, lowest)})")
    addend = b.choice(f"{mask} * {large} - {large}", f"(1 - {mask}) * {-large}")
    return b.let(f"{logits} + {b.let(addend, Rounding.EAGER)}")


def masked_softmax(b, x):
    return b.sum(f"{_masked(b, _perhaps(b, linear(b, x), operators.affine))}.softmax(-1)")


def attention(b, x):
    require(x.rank == 3 and max(x.sizes[1]) <= 200)
    heads, width = b.choice(1, 2, 3), b.choice(3, 8, 16, 32, 64)
    split = "{0}.reshape({0}.shape[0], {0}.shape[1], {1}, {2}).transpose(1, 2)"
    q, k, v = (b.view(split.format(linear(b, x, heads * width), heads, width)) for _ in "qkv")
    if b.chance(0.3):
        mixed = b.sum(f"F.scaled_dot_product_attention({q}, {k}, {v}, is_causal={b.chance(0.5)})")
    else:
        form = b.choice("({0} * {2}) @ {1}.transpose(2, 3)", "{0} @ {1}.transpose(2, 3) * {2}")
        logits = b.sum(form.format(q, k, width**-0.5))
        if b.chance(0.3):
            logits = b.let(f"{logits} + {b.input_like(logits, Measurements(), b.some_axes(logits))}")
        weights = b.sum(f"{_perhaps(b, logits, _masked)}.softmax(-1)")
        mixed = b.sum(f"{weights} @ {v}")
    return b.view(f"{mixed}.transpose(1, 2).flatten(2)")


PRODUCTS = [
    *(linear, convolution, wide_convolution, transposed_convolution, gram, attention, attention),
    *(scaled_product, scaled_product, chain_of_products, differences, sibling_products, resampled_product),
    *(concatenated_product, pooled_product, masked_softmax),
]
