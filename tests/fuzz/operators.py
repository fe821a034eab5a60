"""Patterns of one operator or a few: views, maps and reductions. Each takes a builder and a value."""

import torch

from tests.fuzz.builder import divisors, require, with_size
from tests.fuzz.graph import Rounding


def along(axis, index):
    """The text of a subscript that applies `index` to one axis."""
    return "[" + ":, " * axis + index + "]"


def permute(b, x):
    require(x.rank > 1)
    return b.view(f"{x}.permute({b.draw.sample(range(x.rank), x.rank)})")


def reshape(b, x):
    axis = b.axis(x)
    if axis + 1 < x.rank and b.chance(0.5):
        return b.view(f"{x}.flatten({axis}, {axis + 1})")
    size = x.fixed(axis)
    factor = b.choice(*divisors(size))
    return b.view(f"{x}.reshape(*{x}.shape[:{axis}], {factor}, {size // factor}, *{x}.shape[{axis + 1}:])")


def cut(b, x):
    return b.view(f"{x}{along(b.axis(x), b.choice('1:', ':-1', '::2', '1::3', '1:-1', '0', '-1', '-1:'))}")


def reorder(b, x):
    axis = b.axis(x)
    if b.chance(0.5):
        return b.view(f"{x}.flip({axis})")
    return b.view(f"{x}.roll({b.choice(1, -1)}, {axis})")


def repeat(b, x):
    axis, count = b.axis(x), b.choice(2, 3, 4)
    if x.shape[axis] == 1:
        return b.view(f"{x}.expand({with_size([-1] * x.rank, axis, count)})")
    return b.view(f"{x}.repeat({with_size([1] * x.rank, axis, count)})")


def pad(b, x):
    require(x.rank)
    mode = b.choice("constant", "constant", "replicate", "reflect")
    axes = b.draw.randint(1, x.rank) if mode == "constant" else x.rank - 2
    require(axes > 0)
    fill = f", {b.choice(0.0, 0.0, 1.5)}" if mode == "constant" else ""
    return b.view(f"F.pad({x}, {b.draw.choices([0, 1, 2], k=2 * axes)}, {mode!r}{fill})")


def concatenate(b, x, axis=None):
    axis = b.axis(x) if axis is None else axis

    def fits(y):
        alike = (y.rank, y.dtype) == (x.rank, x.dtype)
        return alike and with_size(y.sizes, axis, None) == with_size(x.sizes, axis, None)

    others = list(filter(fits, [*b.results, b.input_like(x)]))
    parts = [x, *b.draw.choices(others or [x], k=b.choice(1, 1, 2))]
    b.draw.shuffle(parts)
    return b.view(f"torch.cat([{', '.join(map(str, parts))}], {axis})")


def gather(b, x):
    axis = b.axis(x)
    positions = b.constant(torch.randint(min(x.sizes[axis]), [b.size()], generator=b.generator))
    return b.view(f"{x}.index_select({axis}, {positions})")


# None has an unbounded slope, which would let the luck of one element decide an output's error.
_ACTIVATIONS = (
    *("{0}.relu()", "{0}.relu()", "{0}.tanh()", "{0}.sigmoid()", "-{0}", "{0}.abs()", "F.gelu({0})"),
    *("F.silu({0})", "F.leaky_relu({0}, 0.1)", "F.softplus({0})", "F.elu({0})", "F.hardswish({0})"),
    *(
        "{0}.clamp(-1, 2)",
        "{0} * {0}",
        "({0}.abs() + 0.1).sqrt()",
        "({0}.abs() + 1).log()",
        "(-{0}.abs()).exp()",
    ),
    *("torch.where({0} > 0, {0}, 0.25 * {0})", "F.gelu({0}, approximate='tanh')", "1 / ({0}.abs() + 1)"),
)


def activation(b, x):
    return b.let(b.choice(*_ACTIVATIONS).format(x))


def binary(b, x):
    def broadcasts(y):
        pairs = zip(y.sizes, x.sizes, strict=False)
        return (y.rank, y.dtype) == (x.rank, x.dtype) and all(a == c or set(a) == {1} for a, c in pairs)

    require(x.rank)
    other = b.choice(*filter(broadcasts, b.results), b.input_like(x, ones=b.some_axes(x)))
    form = b.choice("{} + {}", "{} + {}", "{} - {}", "{} * {}", "torch.maximum({}, {})")
    return b.let(form.format(*b.draw.sample([x, other], 2)))


def affine(b, x):
    """A scale or a shift by a constant: a number, or one for each channel."""
    operator = b.choice("+", "-", "*", "*", "/")
    size = b.choice(1, 1, 1, 1e-3, 255) if operator in "*/" else b.choice(1, 1, 1, 1e4)
    if not x.rank or b.chance(0.3):
        return b.let(f"{x} {operator} {size * b.choice(0.17, 0.5, 3)}")
    axis = b.choice(-1, min(1, x.rank - 1), b.axis(x))
    constants = b.uniform(x, with_size([1] * x.rank, axis, x.fixed(axis)), size / 2, size * 1.5)
    return b.let(f"{x} {operator} {constants}")


def centre(b, x):
    """Takes their mean off raw measurements, which is exact."""
    require(mean := getattr(b.data.get(x.name), "mean", 0))
    return b.let(f"{x} - {float(torch.tensor(mean, dtype=x.dtype))}")


def _reduced_axes(b, x):
    longest = max(range(x.rank), key=lambda axis: x.sizes[axis][0], default=0)
    return sorted(b.choice({b.axis(x)}, {longest}, {b.axis(x), b.axis(x)}, {longest, b.axis(x)}))


def reduce(b, x):
    axes, keep = _reduced_axes(b, x), b.chance(0.6)
    name = b.choice("sum", "mean", "mean", "var", "std", "amax", "amin", "logsumexp", "norm")
    if name in ("amax", "amin"):
        return b.view(f"{x}.{name}({axes}, keepdim={keep})")
    if name == "norm":
        return b.sum(f"torch.linalg.vector_norm({x}, 2, {axes}, keepdim={keep})")
    return b.sum(f"{x}.{name}({axes}, keepdim={keep}{', unbiased=False' * (name in ('var', 'std'))})")


def running_total(b, x):
    return b.sum(f"{x}.cumsum({b.axis(x)})")


def softmax(b, x):
    return b.sum(f"{x}.{b.choice('softmax', 'softmax', 'log_softmax')}({b.choice(-1, b.axis(x))})")


def largest(b, x):
    axis = b.axis(x)
    require(x.fixed(axis) <= 32)
    return b.view(f"{x}.topk({b.draw.randint(1, min(x.fixed(axis), 3))}, {axis})[0]")


def standardize(b, x):
    """A normalization that is written out."""
    axes = _reduced_axes(b, x)
    mean = b.sum(f"{x}.mean({axes}, keepdim=True)")
    centred = b.let(f"{x} - {mean}")
    variance = b.sum(f"({centred} ** 2).mean({axes}, keepdim=True)")
    return b.let(f"{centred} / ({variance} + 1e-3).sqrt()")


def normalize(b, x):
    name = b.choice("layer", "layer", "group", "instance", "batch", "batch", "rms")
    if name == "rms":
        require(x.rank)
        return b.sum(f"{x} * torch.rsqrt({x}.pow(2).mean(-1, keepdim=True) + 1e-3)")
    channels = x.fixed(-1 if name == "layer" else 1)
    scale, shift = b.uniform(x, [channels]), b.normal(x, [channels])
    if name == "layer":
        return b.sum(f"F.layer_norm({x}, [{channels}], {scale}, {shift})")
    if name == "batch":
        # The statistics are the data's own, as after training, so a large mean cancels.
        rows = x.samples[0].transpose(0, 1).reshape(channels, -1).float()
        mean, variance = (b.constant(v.to(x.dtype)) for v in (rows.mean(1), rows.var(1, correction=0) + 0.1))
        return b.sum(f"F.batch_norm({x}, {mean}, {variance}, {scale}, {shift})")
    require(x.rank > 2)
    if name == "group":
        return b.sum(f"F.group_norm({x}, {b.choice(*divisors(channels))}, {scale}, {shift})")
    return b.sum(f"F.instance_norm({x}, weight={scale}, bias={shift})")


def pool(b, x):
    require(x.rank in (3, 4))
    if b.chance(0.2):
        return b.sum(f"F.adaptive_avg_pool{x.rank - 2}d({x}, 1)")
    kernel = b.choice(2, 3, 3)
    window = f"{x}, {kernel}, {b.choice(1, 2)}, {b.draw.randint(0, kernel // 2)}"
    require(min(map(min, x.sizes[2:])) >= kernel)
    if b.chance(0.5):
        # torch.export fixes the length of a pool over one axis at its example's.
        require(x.rank == 4 or x.shape[2] or b.kind.route != "torch")
        return b.view(f"F.max_pool{x.rank - 2}d({window})")
    return b.sum(f"F.avg_pool{x.rank - 2}d({window}, count_include_pad={b.chance(0.5)})")


def resize(b, x):
    require(x.rank == 4 and x.most_elements < 30_000)
    mode, factor = b.choice("nearest", "bilinear", "bilinear", "bicubic"), b.choice(2.0, 2.0, 4.0, 0.5)
    rounding = Rounding.NONE if mode == "nearest" else Rounding.TERMS
    return b.let(f"F.interpolate({x}, scale_factor={factor}, mode={mode!r})", rounding)


VIEWS = [permute, permute, reshape, reshape, cut, reorder, repeat, pad, concatenate, gather]
MAPS = [activation, activation, activation, binary, binary, affine, affine, centre]
REDUCTIONS = [
    reduce,
    reduce,
    running_total,
    softmax,
    largest,
    standardize,
    normalize,
    normalize,
    pool,
    resize,
]
