"""Sums of products, and Fourier transforms."""

import itertools
import string
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from doccc.frontend.graph import Tensor, combine
from doccc.frontend.numpy import views
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.elementwise import apply_ufunc
from doccc.frontend.numpy.integers import axes_in, axis_in, fixed, fixed_size, size_of
from doccc.frontend.numpy.library.registry import translates
from doccc.frontend.numpy.library.ufuncs import delivered, outer
from doccc.frontend.numpy.values import BOOL, INT, Array, Value, is_number, promoted
from doccc.frontend.ops import contractions, fourier
from doccc.frontend.ops.fourier import Complex
from doccc.frontend.sizes import replaced, require, text
from doccc.ir.operations import Op


def _multiplied_out(b: Builder, contract: Callable[..., Tensor], factors: Sequence[Array]) -> Value:
    """`contract` takes real tensors, and is linear in each."""
    dtype = promoted(*factors)
    real = INT if dtype == BOOL else np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    planes = [b.tensors(x, dtype if x.dtype.kind == "c" else real) for x in factors]
    sums: dict[int, Tensor] = {}
    for choice in itertools.product(*map(enumerate, planes)):
        powers, tensors = zip(*choice, strict=True)
        half_turns, part = divmod(sum(powers), 2)
        term = combine(Op.NEG, contract(*tensors)) if half_turns % 2 else contract(*tensors)
        sums[part] = sums[part] + term if part in sums else term
    result = b.result(*(sums[part] for part in sorted(sums)))
    return b.unwrapped(b.copy(result, BOOL) if dtype == BOOL else result)


def _paired(b: Builder, x: Array, y: Array, pairs: Sequence[tuple[int, int]]) -> tuple[Array, Array]:
    """The two arrays, with one size for each pair of axes that are summed over."""
    complaint = f"cannot multiply {text(x.shape)} by {text(y.shape)}"
    for left, right in pairs:
        depth = b.same_size(x.shape[left], y.shape[right], complaint)
        x, y = (
            views.corner(x, replaced(x.shape, left, depth)),
            views.corner(y, replaced(y.shape, right, depth)),
        )
    return x, y


@translates(np.matmul)
def _matmul(b: Builder, x1: Value, x2: Value, /, out: Value = None) -> Value:
    x, y = views.as_array(b, x1), views.as_array(b, x2)
    require(x.rank and y.rank, "a matrix product needs arrays, not numbers")
    factors = _paired(b, x, y, [(x.rank - 1, max(y.rank - 2, 0))])
    return delivered(b, _multiplied_out(b, contractions.matmul, factors), out)


def _tensordot(builder: Builder, x: Array, y: Array, pairs: Sequence[tuple[int, int]]) -> Value:
    left, right = list(string.ascii_letters[: x.rank]), list(string.ascii_letters[x.rank :][: y.rank])
    for own, other in pairs:
        right[other] = left[own]
    kept = [label for label in left + right if (left + right).count(label) == 1]
    equation = f"{''.join(left)},{''.join(right)}->{''.join(kept)}"
    return _multiplied_out(
        builder, lambda *z: contractions.einsum(equation, z), _paired(builder, x, y, pairs)
    )


@translates(np.tensordot)
def _tensordot_by_axes(builder: Builder, a: Value, b: Value, axes: Value = 2) -> Value:
    x, y = views.as_array(builder, a), views.as_array(builder, b)
    axes = fixed(builder, axes, "the axes")
    left, right = (range(-axes, 0), range(axes)) if is_number(axes) else axes
    return _tensordot(
        builder, x, y, list(zip(axes_in(builder, left, x.rank), axes_in(builder, right, y.rank), strict=True))
    )


def _last_against(back: int, builder: Builder, a: Value, b: Value, out: Value = None) -> Value:
    """Sums along the last axis of `a`, and the one of `b` that lies so far from its end."""
    x, y = views.as_array(builder, a), views.as_array(builder, b)
    if not (x.rank and y.rank):
        return delivered(builder, apply_ufunc(builder, np.multiply, x, y), out)
    return delivered(builder, _tensordot(builder, x, y, [(x.rank - 1, max(y.rank - back, 0))]), out)


translates(np.dot)(partial(_last_against, 2))
translates(np.inner)(partial(_last_against, 1))


@translates(np.vdot)
def _vdot(b: Builder, x: Value, y: Value, /) -> Value:
    left, right = (views.flattened(b, views.as_array(b, each)) for each in (x, y))
    return _matmul(b, apply_ufunc(b, np.conjugate, left) if left.dtype.kind == "c" else left, right)


@translates(np.outer)
def _outer(builder: Builder, a: Value, b: Value, out: Value = None) -> Value:
    x, y = (views.as_array(builder, each) for each in (a, b))
    return outer(builder, np.multiply, *(views.reshaped(builder, z, [z.size]) for z in (x, y)), out=out)


@translates(np.einsum)
def _einsum(
    b: Builder, subscripts: Value, /, *operands: Value, out: Value = None, optimize: Value = False
) -> Value:
    require(isinstance(subscripts, str), "numpy.einsum is supported with its subscripts in a string")
    factors = [views.as_array(b, x) for x in operands]
    (labels, *others), wanted = contractions.einsum_labels(subscripts, [x.rank for x in factors])
    require(len(set(wanted)) == len(wanted), "a label repeats among those of the result")
    if not others and wanted and set(labels) == set(wanted):
        return delivered(b, _relabelled(factors[0], labels, wanted), out)
    return delivered(b, _multiplied_out(b, lambda *z: contractions.einsum(subscripts, z), factors), out)


def _relabelled(x: Array, labels: list[str], wanted: list[str]) -> Array:
    """An einsum that sums nothing is a view, as of a diagonal that is to be written."""
    sizes = dict(zip(labels, x.shape, strict=True))
    require(tuple(map(sizes.get, labels)) == x.shape, f"{text(x.shape)} has no such diagonal")
    return x.view([sizes[label] for label in wanted], lambda i: [i[wanted.index(label)] for label in labels])


# Fourier transforms

_SCALINGS = {
    None: 0,
    "backward": 0,
    "ortho": -0.5,
    "forward": -1,
}  # of a forward one, as powers of the length


def _transform(
    is_inverse: bool,
    is_real: bool,
    b: Builder,
    a: Value,
    n: Value = None,
    axis: Value = -1,
    norm: Value = None,
) -> Array:
    x = views.as_array(b, a)
    own, dtype = axis_in(b, axis, x.rank), np.result_type(promoted(x, 0.0), np.float32)
    require(norm in _SCALINGS, "norm must be 'backward', 'ortho' or 'forward'")
    given = fixed_size(b, x.shape[own])
    length = (
        fixed_size(b, size_of(b, n)) if n is not None else 2 * given - 2 if is_real and is_inverse else given
    )
    require(length > 0, "a transform needs at least one point")
    planes = b.tensors(x, np.result_type(dtype, np.complex64) if is_real and is_inverse else dtype)
    if is_real and is_inverse:
        parts = [fourier.real_inverse(Complex(*planes), own, length)]
    else:
        require(not is_real or len(planes) == 1, "a real transform needs real numbers")
        spectrum = fourier.transform(
            planes[0] if len(planes) == 1 else Complex(*planes), own, length, is_inverse, is_real
        )
        parts = [spectrum.real, spectrum.imag]
    exponent = -1 - _SCALINGS[norm] if is_inverse else _SCALINGS[norm]
    return b.result(*(fourier.scaled_by_length(part, length, exponent) for part in parts))


def _transform_along(
    is_inverse: bool,
    is_real: bool,
    usual_axes: Value,
    b: Builder,
    a: Value,
    s: Value = None,
    axes: Value = ...,
    norm: Value = None,
) -> Array:
    """Only the last of the axes has a real transform, which comes first forwards, and last backwards."""
    x = views.as_array(b, a)
    axes = usual_axes if axes is ... else axes
    chosen = axes_in(b, range(-len(s), 0) if axes is None and s is not None else axes, x.rank)
    steps = list(zip(chosen, [None] * len(chosen) if s is None else s, strict=True))
    for axis, length in steps if is_inverse else reversed(steps):
        x = _transform(is_inverse, is_real and axis == chosen[-1], b, x, length, axis, norm)
    return x


for _prefix, _kind in {
    "": (False, False),
    "i": (True, False),
    "r": (False, True),
    "ir": (True, True),
}.items():
    translates(getattr(np.fft, f"{_prefix}fft"))(partial(_transform, *_kind))
    translates(getattr(np.fft, f"{_prefix}fft2"))(partial(_transform_along, *_kind, (-2, -1)))
    translates(getattr(np.fft, f"{_prefix}fftn"))(partial(_transform_along, *_kind, None))
