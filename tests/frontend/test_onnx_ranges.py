"""An ONNX model that is imported for a range agrees, at each size, with one imported for that size alone."""

import itertools

import numpy as np
import pytest
import torch

from doccc.errors import InputError
from doccc.ir.interpreter import run
from tests.frontend.support import assert_same, draw, imported, parse
from tests.frontend.torch_support import Function, normal


def assert_agrees_at_every_size(nodes, constants, **ranges):
    """Each node is a model of x[1, 2, h, w]. Sizes at which it is not valid alone are left out."""
    for node in nodes:
        model = parse(f"(float[1,2,h,w] x) => (float[a,b,c,d] y) <{constants}> {{ {node} }}")
        ranged, compared = imported(model, dims=ranges), 0
        for point in itertools.product(*(range(low, high + 1) for low, high in ranges.values())):
            sizes = dict(zip(ranges, point, strict=True))
            inputs = draw(model, **sizes)
            try:
                wanted = run(imported(model, dims={name: (n, n) for name, n in sizes.items()}), inputs)
            except InputError:
                continue
            assert_same(run(ranged, inputs), wanted)
            compared += 1
        assert compared, node


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing(mode):
    transforms = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
    nodes = [
        f'y = Resize<mode="{mode}", coordinate_transformation_mode="{transform}">(x, , {operands})'
        for transform in transforms
        for operands in ("scales", ", sizes")
    ]
    constants = "float[4] scales = {1, 1, 1.25, 1.375}, int64[4] sizes = {1, 2, 3, 2}"
    assert_agrees_at_every_size(nodes, constants, h=(2, 4), w=(1, 3))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_copied_image_keeps_a_nan_to_itself(mode):
    node = f'y = Resize<mode="{mode}">(x, , , sizes)'
    program = imported(
        parse(f"(float[n] x) => (float[4] y) <int64[1] sizes = {{4}}> {{ {node} }}"), dims={"n": (2, 6)}
    )
    x = np.float32([1, 2, np.nan, 4])
    assert_same(run(program, [x]), [x])


def test_windows():
    windows = [
        "kernel_shape=[3,2], strides=[2,3], ceil_mode=1",
        "kernel_shape=[2,3], strides=[3,2], pads=[1,1,1,0], ceil_mode=1",
        'kernel_shape=[3,2], strides=[2,3], auto_pad="SAME_LOWER"',
    ]
    pools = ("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ")
    nodes = [f"y = {pool}{window}>(x)" for pool in pools for window in windows]
    nodes += [
        'y = Conv<strides=[2,1], auto_pad="SAME_UPPER">(x, k)',
        "y = Conv<dilations=[2,1]>(x, k)",
        "y = ConvTranspose<strides=[2,2], pads=[1,0,1,0], group=2>(x, t)",
    ]
    constants = "float[1,2,2,1] k = {1,2,3,4}, float[2,1,2,1] t = {1,2,3,4}"
    assert_agrees_at_every_size(nodes, constants, h=(1, 5), w=(2, 4))


def test_slices_pads_and_reductions_down_to_empty_axes():
    nodes = [
        "y = Slice(x, starts, ends, axes)",
        "y = Slice(x, ends, starts, axes, back)",
        "y = Slice(x, back, before, axes, back)",
        *(f'y = Pad<mode="{mode}">(x, pads, , axes)' for mode in ("constant", "edge", "reflect", "wrap")),
        "y, z, v = Split<axis=2, num_outputs=3>(x)",
        *(f"y = Reduce{name}(x, axes)" for name in ("Max", "Mean", "LogSumExp", "L2", "Prod")),
        "y = Softmax<axis=2>(x)",
        "y = CumSum<exclusive=1, reverse=1>(x, axis)",
        "y = Trilu(x, axis)",
    ]
    constants = """int64[2] starts = {1, -3}, int64[2] ends = {4, -1}, int64[2] axes = {2, 3},
        int64 axis = {2}, int64[2] back = {-1, -2}, int64[2] before = {-99, 0},
        int64[4] pads = {2, -1, 3, 2}"""
    assert_agrees_at_every_size(nodes, constants, h=(0, 4), w=(0, 3))


def test_shifted_windows_as_the_dynamo_exporter_writes_them():
    """Swin pads an image to whole windows, rolls it and cuts it up, and then undoes all three."""

    def in_windows(x):
        height, width = x.shape
        padded = torch.nn.functional.pad(x, (0, (4 - width % 4) % 4, 0, (4 - height % 4) % 4))
        down, across = (size // 4 for size in padded.shape)
        windows = padded.roll((-2, -2), (0, 1)).view(down, 4, across, 4).transpose(1, 2).reshape(-1, 16)
        image = windows.softmax(1).view(down, across, 4, 4).transpose(1, 2).reshape(padded.shape)
        return image.roll((2, 2), (0, 1))[:height, :width]

    shapes = {"inputs": ({0: "h", 1: "w"},)}
    exported = torch.onnx.export(
        Function(in_windows).eval(), (normal(9, 14),), dynamic_shapes=shapes, dynamo=True
    )
    program = imported(exported.model_proto, dims={"h": (5, 13), "w": (5, 20)})
    for height, width in zip(range(5, 14), range(20, 5, -1), strict=False):
        x = normal(height, width)
        assert_same(run(program, [x.numpy()]), [in_windows(x).numpy()])
