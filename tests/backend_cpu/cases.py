"""The cases that both targets share, and those that reach what only the CPU's recipes do."""

import numpy as np

from tests.support import cases
from tests.support.cases import Case, attention, convolution, linear

_SAME = "pads=[1, 1, 1, 1]"

CONTRACTIONS = cases.CONTRACTIONS | {
    "a depth of several chunks": linear(13, 2311, 70),
    "a deep window": convolution((1, 300, 5, 5), 20, (3, 3), f"strides=[2, 2], {_SAME}"),
    "a dilated window over a signal": Case(
        "y = Conv<dilations=[3], pads=[4, 2]>(x, w)", {"x": (2, 3, 41)}, {"w": (5, 3, 3)}
    ),
    "a strided deconvolution": Case(
        "y = ConvTranspose<group=2, strides=[2, 3], pads=[3, 1, 0, 2], output_padding=[1, 0]>(x, w, b)",
        {"x": (2, 6, 5, 4)},
        {"w": (6, 5, 5, 4), "b": (10,)},
    ),
    "weights on the left": Case("y = MatMul(w, x)", {"x": (21, 45)}, {"w": (35, 21)}),
    "a left factor that lies across its depth": Case(
        "y = Gemm<transA=1>(a, b)", {"a": (67, 37), "b": (67, 131)}
    ),
    "a triangle of a product": Case(
        "m = MatMul(a, b) t = Tanh(m) y = Trilu<upper=0>(t, k)",
        {"a": (2, 53, 9), "b": (2, 9, 150)},
        {"k": np.int64(31)},
    ),
    "a band of a transposed product": Case(
        "m = MatMul(a, w) t = Transpose(m) u = Trilu(t, low) y = Trilu<upper=0>(u, high)",
        {"a": (101, 7)},
        {"w": (7, 139), "low": np.int64(-20), "high": np.int64(3)},
    ),
    "a residual that lies across the tile": Case(
        "c = Conv(x, w) y = Add(c, x)", {"x": (1, 35, 6, 7)}, {"w": (35, 35, 1, 1)}
    ),
}

FILTERS = {
    "ragged patches": convolution((2, 19, 9, 7), 37, (3, 3), _SAME),
    "no padding, and a residual": convolution(
        (1, 32, 10, 14), 32, (3, 3), "", "r = Add(c, side) y = Relu(r)", side=(1, 32, 8, 12)
    ),
    "a reflected border": Case(
        'a = Conv(x, first) t = Tanh(a) p = Pad<mode="reflect">(t, pads) y = Conv(p, w)',
        {"x": (1, 16, 6, 7)},
        {"first": (16, 16, 1, 1), "pads": [0, 0, 1, 1, 0, 0, 1, 1], "w": (9, 16, 3, 3)},
    ),
    "narrow groups": convolution((1, 24, 5, 6), 30, (3, 3), f"group=6, {_SAME}"),
    "groups": convolution((1, 20, 6, 5), 36, (3, 3), f"group=2, {_SAME}"),
    "channels first": Case("y = Conv<pads=[2, 0, 0, 1]>(x, w)", {"x": (1, 3, 5, 6)}, {"w": (5, 3, 3, 3)}),
}

WINDOWS = {
    "a strided stem": Case(
        "y = Conv<strides=[2, 2], pads=[3, 3, 3, 3]>(x, w)", {"x": (2, 3, 23, 18)}, {"w": (20, 3, 7, 7)}
    ),
    "a stride of four": Case("y = Conv<strides=[4, 4]>(x, w)", {"x": (1, 2, 41, 14)}, {"w": (5, 2, 11, 11)}),
    "five taps, and a residual": convolution(
        (1, 9, 13, 8), 33, (5, 5), "", "r = Add(c, side) y = Relu(r)", side=(1, 33, 9, 4)
    ),
    "along the rows only": convolution((2, 8, 3, 17), 19, (1, 7), "pads=[0, 3, 0, 2]"),
    "dilated groups": convolution((1, 12, 19, 9), 34, (3, 3), "group=2, dilations=[3, 2], pads=[3, 0, 1, 2]"),
    "a long filter over a signal": Case(
        "y = Conv<dilations=[2], pads=[20, 0]>(x, w)", {"x": (2, 3, 53)}, {"w": (17, 3, 11)}
    ),
    "a volume": Case(
        "y = Conv<pads=[1, 1, 1, 1, 1, 1]>(x, w)", {"x": (1, 4, 7, 4, 5)}, {"w": (6, 4, 3, 3, 3)}
    ),
}

_LATE_KEYS = np.where(np.arange(1201) < 700, -np.inf, 0).astype(np.float32)
_CAUSAL = np.triu(np.full((37, 37), -np.inf, np.float32), 1)

ATTENTION = cases.ATTENTION | {
    "several chunks of keys, the first all masked": attention(1, 29, 1201, 20, _LATE_KEYS),
    "causal, with an odd head": attention(2, 37, 37, 7, _CAUSAL),
}

OTHERS = cases.OTHERS | {
    "a window far larger than the image": Case(
        "y = MaxPool<kernel_shape=[900, 900], strides=[900, 900], pads=[2, 0, 893, 895]>(x)",
        {"x": (1, 3, 5, 5)},
    ),
    "windows left over from their runs": convolution(
        (1, 20, 4, 19), 20, (5, 5), "group=20, strides=[1, 2], pads=[2, 1, 2, 7]"
    ),
    "windows in runs, with rows normalized": convolution(
        (1, 16, 3, 9),
        16,
        (2, 3),
        "group=16",
        "r = Transpose<perm=[0, 2, 3, 1]>(c) y = LayerNormalization(r, b)",
    ),
    "pooling in runs, larger than the cache": convolution(
        (1, 3, 67, 131), 32, (1, 1), then=f"y = MaxPool<kernel_shape=[3, 4], strides=[2, 2], {_SAME}>(c)"
    ),
    "a transpose": Case("t = Transpose<perm=[0, 2, 1]>(x) y = Exp(t)", {"x": (2, 131, 75)}),
    "a sum with a transpose": Case("t = Transpose(x) y = Add(t, z)", {"x": (33, 70), "z": (70, 33)}),
    "vector times matrix": Case("y = MatMul(v, a)", {"v": (301,), "a": (301, 150)}),
    "softmax down columns": Case("y = Softmax<axis=1>(x)", {"x": (2, 77, 35)}),
    "a sum of everything": Case("y = ReduceL1<keepdims=0>(x)", {"x": (7, 11, 13)}),
    "a concatenation": Case("y = Concat<axis=1>(a, b, a)", {"a": (3, 21), "b": (3, 5)}),
    "padding with a value": Case(
        "y = Pad(x, pads, fill)", {"x": (4, 19)}, {"pads": [1, 3, 2, 20], "fill": np.float32(2.5)}
    ),
    "a choice by a mask": Case(
        "n = Less(x, z) c = Xor(n, m) s = Sin(x) y = Where(c, s, z)",
        {"x": (3, 37), "z": (37,), "m": np.arange(37) % 3 == 0},
    ),
    "integers among floats": Case(
        "q = Div(n, d) f = Cast<to=1>(q) y = Mul(f, x)", {"x": (45,), "n": np.arange(-20, 25)}, {"d": [3]}
    ),
    "bytes among floats": Case(
        """w = Mul(x, scale) b = Cast<to=3>(w) u = Cast<to=2>(b) s = Add(u, n) f = Cast<to=1>(s)
        p = Pad(n, pads, fill) g = Cast<to=1>(p) y = Add(f, g)""",
        {"x": (3, 37), "n": np.arange(200, 237, dtype=np.uint8)},
        {"scale": np.float32(16), "pads": [2, -2], "fill": np.uint8(7)},
    ),
    "roundings and waves": Case(
        """a = Floor(n) b = Ceil(n) c = Round(n) s = Sin(x) k = Cos(x) e = Exp(x) p = Pow(e, x)
        y = Sum(a, b, c, s, k, p)""",
        {"x": (37,), "n": np.arange(-18, 19, dtype=np.float32) / 4},
    ),
    "products of doubles": Case(
        """p = Cast<to=11>(a) q = Cast<to=11>(b) m = Gemm<transB=1>(p, q) t = Transpose(m)
        s = Softmax(t) y = Cast<to=1>(s)""",
        {"a": (23, 9), "b": (41, 9)},
    ),
}

FAMILIES = {"contractions": CONTRACTIONS | FILTERS, "attention": ATTENTION, "others": OTHERS}
EVERYTHING = CONTRACTIONS | FILTERS | ATTENTION | OTHERS

# For builds that are slow to make or to run.
SAMPLE = {
    name: EVERYTHING[name]
    for name in (
        "three channels",
        "ragged rows normalized in the epilogue",
        "a depth of several chunks",
        "ragged patches",
        "several chunks of keys, the first all masked",
        "depthwise with GELU",
        "a transpose",
        "bytes among floats",
        "roundings and waves",
        "a choice by a mask",
        "products of doubles",
    )
}

# Two or three layers, so well inside what whole models are allowed.
TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1.5e-2}
