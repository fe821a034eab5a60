"""No zero among an operator's weights carries a NaN to an output that never reads it."""

from dataclasses import replace

import numpy as np
import torch

import doccc
from doccc.frontend import import_model
from doccc.ir.interpreter import run
from doccc.options import ImportOptions
from tests.support.missing_data import Layer, Layers


def transposed(image, filters, **attributes):
    return Layer(image, filters, attributes, operator="ConvTranspose")


TRANSPOSED = Layers(
    transposed((1, 9, 6, 7), (9, 8, 3, 3), strides=[2, 2], pads=[1, 1, 0, 0]),
    transposed((2, 6, 13), (6, 9, 7), strides=[3], pads=[2, 4], group=2),
    transposed((1, 5, 4, 6), (5, 3, 5, 3), strides=[2, 2], pads=[2, 0, 1, 1]),
)


def test_transposed_convolutions_keep_missing_data_to_its_windows(target):
    TRANSPOSED.check_all(doccc.compile(TRANSPOSED.model, target=target, precision="fp32"))


def test_every_overlap_of_a_transposed_window_keeps_a_nan_to_its_outputs():
    layers = Layers(
        *(
            transposed((1, 2, length), (2, filters, size), strides=[stride], pads=[before, size // 3])
            for length, filters in ((1, 8), (5, 8), (5, 2))
            for size in range(1, 8)
            for stride in (2, 3, 5)
            for before in {0, (size - 1) // 2}
        ),
        transposed((1, 2, 4, 3, 4), (2, 8, 3, 4, 1), strides=[2, 3, 2]),
    )
    inputs = layers.marked(np.nan)

    layers.check(inputs, run(import_model(layers.model, None, ImportOptions()), inputs))


def test_a_transposed_convolution_keeps_missing_data_to_its_windows_at_every_size():
    layer = TRANSPOSED.layers[0]
    library = doccc.compile(
        Layers(replace(layer, image=(1, 9, "h", "w"))).model, dims=dict.fromkeys("hw", (1, 12))
    )

    for sides in [(1, 1), (2, 12), (7, 5)]:
        layers = Layers(replace(layer, image=(1, 9, *sides)))
        inputs = layers.marked(np.inf)
        layers.check(inputs, [library(*inputs)])


def test_an_antialiased_resize_spreads_an_infinity_no_further_than_eager():
    class Resizes(torch.nn.Module):
        def forward(self, x):
            ways = ((size, mode) for size in ((7, 9), (57, 40)) for mode in ("bilinear", "bicubic"))
            return [torch.nn.functional.interpolate(x, size, mode=m, antialias=True) for size, m in ways]

    x = torch.ones(23, 1, 19, 23)
    for column in range(23):
        x[column, 0, column % 19, column] = torch.inf

    for got, want in zip(doccc.compile(Resizes().eval(), (x,))(x), Resizes()(x), strict=True):
        torch.testing.assert_close(got[want.isfinite()], want[want.isfinite()])
        assert not got[want.isinf()].isnan().any()
