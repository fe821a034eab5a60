"""Each function of NumPy's that the front end has, against NumPy's own."""

import inspect
import math
import re
from pathlib import Path

import numpy as np
import pytest

from doccc import InputError
from doccc.frontend.numpy import complex_numbers, real_numbers
from doccc.frontend.numpy.library.registry import PYTHON_VERSIONS, TRANSLATIONS
from tests.numpy_frontend.support import assert_like_numpy, integers, interpreted, uniform

OPERANDS = {
    "v": uniform(7) - 0.3,
    "w": uniform(7, seed=1),
    "m": uniform(4, 7) - 0.5,
    "t": uniform(2, 3, 4),
    "s": uniform(5, 5) - 0.5,
    "f": uniform(4, 7, dtype=np.float32),
    "n": integers(5, 7, dtype=np.int32),
    "u": integers(256, 4, 7, dtype=np.uint8),
    "z": uniform(5, 5, dtype=complex) - 0.5,
    "c": uniform(2, 6, dtype=np.complex64),
    "holes": np.array([1.0, np.nan, -np.inf, 0.0, np.inf]),
    "x": 0.25,
    "k": 3,
}

USES = [
    lambda holes: (max(holes[:3]), min(holes[1:]), np.unique(np.tile(holes, 2), True, True, True)),
    lambda holes: [np.searchsorted(np.sort(np.tile(holes, 5)), holes, side) for side in ("left", "right")],
    lambda u, k, v: (np.clip(u, -k, 100 * k), np.median(np.full(k, 1e308)), np.pad(v, 9, "symmetric")),
    lambda k: (
        np.logspace(0, 2, k),
        np.fromfunction(lambda i, j: i * j, (2, k)),
        np.hanning(5),
        np.hamming(k),
    ),
    lambda s, k: (np.tri(k), s[np.triu_indices(5, 1)], s[np.tril_indices(k)], s[np.diag_indices(k)]),
    lambda m, v: (
        m[np.ix_([0, 2], v > 0)],
        np.dstack((v, v)),
        np.rot90(m, 3),
        np.array_split(v, 3),
        m.flat[::5],
    ),
    lambda m, n, v: (
        np.delete(m, n[0], 1),
        np.delete(v, [0, 2]),
        np.r_[0, n, 1:3],
        np.c_[v, n],
        np.isin(n, (1, 2)),
    ),
    lambda v, w: (np.select([v > 0.3, v > 0], [v, w], -1), np.partition(v, 2)[2], np.argpartition(v, 2)[2]),
    lambda v, w: (
        np.correlate(v, w[:3]),
        np.correlate(v[:4], w, "same"),
        np.histogram2d(v, w, (2, [0, 0.5, 1])),
    ),
    lambda holes, n: (np.nanmax(holes[:4]), np.nanmin(holes[:2]), np.nanmin(n), np.nanstd(holes[[0, 1, 3]])),
    lambda k, x: (
        math.gcd(k, -12),
        math.isqrt(k + 5),
        math.isclose(x, 0.25),
        list(map(abs, (k, -x))),
        math.gcd(4, 6),
    ),
    lambda k: (np.zeros((k, 2)), np.ones(k, bool), np.full((2, k), 7), np.eye(k, 4, 1), np.identity(2, int)),
    lambda f, x: (np.zeros_like(f), np.ones_like(f, int), np.full_like(f, x, shape=3), np.full(2, x)),
    lambda k, x: (np.arange(k), np.arange(9, 0, -k), np.arange(0, 1, x), np.arange(k, dtype=np.float32)),
    lambda k, x: (np.linspace(x, 2, k), np.linspace(0, 1, 4, False, True), np.linspace(x, 9, 1, dtype=int)),
    lambda v, k: (np.mgrid[0:k, 1:3], np.ogrid[:2, 0:1:3j], np.meshgrid(v, v[:2]), np.indices((2, k))),
    lambda v, x: (np.array([[x, 1], [v[0], 2]]), np.array([v, -v]), np.asarray([1, 2], "f4"), np.array(x)),
    lambda m, z: (m.astype(int), m.astype(bool), np.float32(m), z.astype(np.complex64), np.int8(m[0, 0] * 9)),
    lambda t: (t.T, t.transpose(1, 0, 2), t.swapaxes(0, -1), np.moveaxis(t, 0, 2), t.mT, t.flatten("F")),
    lambda t: (t.reshape(4, -1), np.reshape(t, (6, 4), "F"), t[:, :1].squeeze(), np.expand_dims(t, (0, 2))),
    lambda m: (
        np.flip(m),
        np.fliplr(m),
        np.roll(m, 3),
        np.roll(m, (1, -2), (0, 1)),
        np.triu(m, 1),
        np.tril(m),
    ),
    lambda m, k, n: (
        np.roll(m, k, 1),
        np.roll(m, n[0], 0),
        np.tile(n, (2, k)),
        np.repeat(m, k, 0),
        m.repeat(2),
    ),
    lambda m, v: (np.diag(m, 1), np.diag(v, -1), m.trace(), np.broadcast_to(v, (2, 7)), np.atleast_2d(v)),
    lambda m, v, n: (np.vstack([m, v]), np.hstack((v, n, 1)), np.stack([v, n], 1), np.column_stack((m.T, v))),
    lambda m, v: (np.concatenate([m, m], None), np.append(v, 2), np.split(m, 2), np.split(v, [1, 4])),
    lambda m, z: (
        np.pad(m, 1),
        np.pad(m, ((1, 0), (2, 3)), "reflect"),
        np.pad(z, (1, 2), constant_values=1j),
    ),
    lambda m: (np.pad(m, 2, "edge"), np.pad(m, 2, "wrap"), np.diff(m), np.diff(m, 2, 0), np.gradient(m, 0.5)),
    lambda m, u: (
        m.sum(),
        m.sum(0),
        np.sum(m, (0, 1), keepdims=True),
        u.sum(1),
        u.prod(0),
        m.sum(where=m > 0),
    ),
    lambda m, u: (m.max(1), u.min(), np.max(m, initial=2), np.ptp(m, 0), (m > 0).any(0), np.all(u, 1)),
    lambda m, u, f, z: (m.mean(), u.mean(0), f.mean(1, keepdims=True), z.mean(), np.count_nonzero(m > 0, 1)),
    lambda m, u, f, z: (m.var(), m.std(0, ddof=1), u.std(), f.var(1, keepdims=True), z.std(0)),
    lambda m, u: (m.argmax(), m.argmin(0), np.argmax(u, 1, keepdims=True), (m > 0).argmax()),
    lambda m, u, z: (m.cumsum(), u.cumsum(0), m.cumprod(1), z.cumsum(1), np.maximum.accumulate(m)),
    lambda m, v, w: (np.average(m), np.average(m, 1, w), np.trapezoid(v, w), np.trapezoid(m, dx=2, axis=0)),
    lambda v, n: (
        np.add.outer(v, n),
        np.minimum.reduce(v),
        np.add.reduce(n, dtype=float),
        np.maximum.at(v, n, 0.1),
    ),
    lambda v, w: (
        np.add(v, w, out=v),
        np.multiply(v, 2, w),
        np.sqrt(v, out=w, where=v > 0),
        np.copyto(v, 1, where=w > 1),
    ),
    lambda m, u, n: (
        np.where(m > 0, m, 0),
        np.where(n, 1, 2.5),
        m.clip(0, 0.2),
        np.clip(u, -5, 99),
        np.clip(n, None, 2),
    ),
    lambda m, n, z: (
        np.round(m, 2),
        np.round(n * 37, -1),
        m.round(),
        np.angle(z),
        np.real(z),
        np.imag(m),
        z.conj(),
    ),
    lambda holes: (
        np.nan_to_num(holes),
        np.nansum(holes[:2]),
        np.nanmean(holes[:2]),
        np.isclose(holes, holes),
    ),
    lambda v, w: (
        np.allclose(v, w),
        np.array_equal(v, v),
        np.sinc(v),
        np.polyval(w, v),
        np.polyval([1, 2], v[0]),
    ),
    lambda m, v, t: (
        m @ v,
        v @ v,
        m @ m.T,
        v[:4] @ m,
        t @ m,
        np.dot(t, m),
        np.dot(2, v),
        np.inner(m, m),
        m.dot(v),
    ),
    lambda u, n, f, m: (
        u @ n,
        f @ f.T,
        f @ m.T,
        (u > 99) @ (n > 1),
        np.outer(f, n),
        np.kron(m, n),
        np.cross(m[:, :3], n[:3]),
    ),
    lambda z, s, c: (z @ z, s @ z, z @ s[0], np.vdot(z, z), c @ c.T, np.einsum("ij,jk,k", z, s, z[0])),
    lambda t, m, s: (
        np.einsum("abc,cd->dab", t, m),
        np.einsum("ii", s),
        np.tensordot(t, m, 1),
        np.tensordot(t, t, ([0, 2], [0, 2])),
    ),
    lambda v, w: (np.convolve(v, w[:4]), np.convolve(v[:4], w, "same"), np.convolve(v, w[:3], "valid")),
    lambda m, n: (np.sort(m), np.sort(m, None), np.argsort(n, stable=True), m.argsort(0), m[1:].sort(0)),
    lambda m, v: (
        np.median(m),
        np.median(m, 1),
        np.percentile(m, 30),
        np.quantile(m, [0.1, 1], 0),
        np.median(v),
    ),
    lambda v, w, x: (
        np.searchsorted(np.sort(v), w),
        np.sort(v).searchsorted(x, "right"),
        np.digitize(v, np.sort(w)[::-1]),
    ),
    lambda v, w, x: (
        np.interp(v, np.sort(w), v),
        np.interp(x, [0, 1], [2, 5]),
        np.digitize(v, [0, 0.2], True),
    ),
    lambda m, n: (
        np.nonzero(m > 0),
        np.where(n),
        np.flatnonzero(m > 0),
        np.argwhere(m > 0),
        np.unique(n, True, True, True),
    ),
    lambda m, n: (
        m.take(n),
        np.take(m, 1, 1),
        np.take_along_axis(m, m.argsort(1), 1),
        np.unravel_index(m.argmax(), m.shape),
    ),
    lambda n, v, k: (
        np.bincount(n),
        np.bincount(n, v, minlength=9),
        np.histogram(n, k),
        np.histogram(v, [0, 0.1, 0.5]),
    ),
    lambda m, f, k: (
        np.histogram(m),
        np.histogram(m, k, (0, 0.3), True),
        np.histogram(f, 5, weights=f),
        np.histogram(f * 0),
    ),
    lambda m, v, w, f: (
        np.cov(m),
        np.cov(m, rowvar=False),
        np.cov(v, w, bias=True),
        np.cov(v),
        np.corrcoef(f),
    ),
    lambda v, m, z, c: (
        np.fft.fft(v),
        np.fft.ifft(z, 8, 0),
        np.fft.rfft(m, norm="ortho"),
        np.fft.irfft(z),
        np.fft.fft(c),
    ),
    lambda m, z, n: (
        np.fft.fft2(m),
        np.fft.ifftn(z),
        np.fft.rfft2(m),
        np.fft.irfft2(z, (4, 7)),
        np.fft.fft(n),
    ),
    lambda m, k, x: (np.fft.fftshift(m), np.fft.ifftshift(m, 1), np.fft.fftfreq(k, x), np.fft.rfftfreq(8)),
    lambda v, m, z, n: (
        np.linalg.norm(v),
        np.linalg.norm(m, axis=1),
        np.linalg.norm(z),
        np.linalg.norm(n, 3),
    ),
    lambda v, m: [np.linalg.norm(each, order) for each in (v, m) for order in (1, -1, np.inf, -np.inf)],
    lambda s, v, z: (np.linalg.solve(s, v[:5]), np.linalg.solve(s, z), np.linalg.inv(z), np.linalg.det(s)),
    lambda t, f: (np.linalg.inv(t[..., :3]), np.linalg.det(t[..., 1:]), np.linalg.solve(f[:, :4], f)),
    lambda s, z: (
        np.linalg.cholesky(s @ s.T + np.eye(5)),
        np.linalg.cholesky(z @ z.T.conj() + np.eye(5), upper=True),
    ),
    lambda s, k: (np.linalg.matrix_power(s, k), np.linalg.matrix_power(s, -2), np.linalg.matrix_power(s, 0)),
    lambda v, u: (
        max(v),
        min(u[0]),
        sum(v),
        sum(u),
        any(v > 0),
        all(u[0]),
        len(u),
        abs(v),
        float(v[0]),
        u[0, 0].item(),
    ),
    lambda x, v: (
        math.sin(x),
        math.pow(x, 2),
        math.atan2(v[0], x),
        math.ceil(v[1]),
        math.isnan(x),
        math.lgamma(x),
    ),
    lambda f, k: (
        np.finfo(f.dtype).eps,
        f.ndim,
        f.size,
        f.itemsize,
        isinstance(k, int),
        np.result_type(f, k) == "f4",
    ),
]


@pytest.mark.parametrize("use", USES, ids=lambda use: f"line {use.__code__.co_firstlineno}")
def test_a_function_equals_numpys(use):
    assert_like_numpy(use, *(OPERANDS[name] for name in inspect.signature(use).parameters))


def _apply(ufunc, operands):
    return [ufunc(x, x[::-1]) if ufunc.nin == 2 else ufunc(x) for x in operands]


@pytest.mark.parametrize("ufunc", real_numbers.FUNCTIONS, ids=lambda ufunc: ufunc.__name__)
def test_a_ufunc_equals_numpys_in_each_type_that_it_takes(ufunc):
    floats = np.array([0.0, 0.5, -2.5, 1.5, np.inf, -0.3, np.nan, 3.0, 0.0, -np.inf, 1.0, -7.0])
    whole = np.array([0, 3, 1, 7, 2, 100, 5, 0])
    operands = [floats.astype(dtype) for dtype in "efd"] + [whole.astype(dtype) for dtype in "?bBqQ"]
    operands += [
        whole - 4,
        *[uniform(6, dtype=complex) * 4 - (2 + 2j)] * (ufunc in complex_numbers.FUNCTIONS),
    ]

    def is_taken(x):
        try:
            with np.errstate(all="ignore"):
                return _apply(ufunc, [x])
        except (TypeError, ValueError):
            return False

    if ufunc is np.reciprocal:  # whose result for an integer zero depends on the processor
        operands = [x if x.dtype.kind in "fc" else x[x != 0] for x in operands]
    assert_like_numpy(_apply, ufunc, list(filter(is_taken, operands)))


def test_a_matrix_of_several_panels_is_factored():
    a = uniform(70, 70)
    got = interpreted(lambda a: (np.linalg.solve(a, a[:, :3]), np.linalg.cholesky(a @ a.T)), a)
    np.testing.assert_allclose(got[0], np.eye(70, 3), atol=1e-11)
    np.testing.assert_allclose(got[1], np.linalg.cholesky(a @ a.T), atol=1e-9)


def test_signed_and_unsigned_words_compare_by_their_values():
    signed, unsigned = np.array([-1, 5, 2**62 + 1]), np.array([2**64 - 1, 5, 2**62], np.uint64)
    assert_like_numpy(lambda a, b: (a < b, b < a, a == b, b >= -1), signed, unsigned)


@pytest.mark.parametrize(
    ("use", "matrix"),
    [(lambda a: np.linalg.inv(a), np.ones((3, 3))), (lambda a: np.linalg.cholesky(a), -np.eye(3))],
)
def test_a_matrix_that_cannot_be_factored_is_an_error(use, matrix):
    with pytest.raises(InputError, match="check"):
        interpreted(use, matrix)


def test_the_manual_names_only_functions_that_are_there():
    page = (Path(__file__).parents[2] / "docs/numpy.md").read_text()
    table = page.partition("## NumPy's functions")[2].partition("\n## ")[0]
    others = "_like out dtype reduce accumulate at flat mgrid ogrid r_ c_ linalg fft"
    modules = (np, np.linalg, np.fft, np.lib.stride_tricks)
    for name in set(re.findall(r"`(\w+)`", table)) - set(others.split()):
        function = next(getattr(module, name) for module in modules if hasattr(module, name))
        assert function in TRANSLATIONS or function in PYTHON_VERSIONS, name


def test_powers_of_bools_have_numpys_types():
    mask = np.array([True, False, True])
    assert_like_numpy(lambda x: (x**2, x[x] ** 2, x**3, x**2.0, np.power(x, 2)), mask)


def test_half_powers_keep_numpys_infinities():
    assert_like_numpy(lambda x: (x**1.5, x**-1.5, 1 / x**2.5), np.array([-np.inf, -0.0, -1, 4, np.inf]))
