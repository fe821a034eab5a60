"""Single convolutions whose inputs have missing data, and a bound on each output from what it reads alone."""

from dataclasses import dataclass, field

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

MARKERS = (np.nan, np.inf, -3.4e38, 9.97e36, 1e9, 1e6, -9999)
# Of what an output would be if all that it reads were positive, and each filter's taps were its largest.
_TOLERANCES = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 2e-3, "bf16": 3e-2}


@dataclass(frozen=True)
class Layer:
    image: tuple
    filters: tuple
    attributes: dict = field(default_factory=dict)
    channels_last: bool = False
    operator: str = "Conv"

    def answer(self, x, weights):
        """In float64, with a term for each tap and for no other."""
        rank, get = len(self.image) - 2, self.attributes.get
        x, weights = (torch.from_numpy(array).double() for array in (x, weights))
        x = x.movedim(-1, 1) if self.channels_last else x
        pads, ones, is_transposed = get("pads", [0] * 2 * rank), [1] * rank, self.operator == "ConvTranspose"
        sides = [pads[axis + end] for axis in reversed(range(rank)) for end in (0, rank)]
        steps = get("strides", ones), [0] * rank, get("dilations", ones)
        if is_transposed:
            whole = torch.convolution(x, weights, None, *steps, True, [0] * rank, get("group", 1))
            return torch.nn.functional.pad(whole, [-side for side in sides]).numpy()
        padded = torch.nn.functional.pad(x, sides)
        return torch.convolution(padded, weights, None, *steps, False, [0] * rank, get("group", 1)).numpy()

    @property
    def input_shape(self):
        batch, channels, *rest = self.image
        return (batch, *rest, channels) if self.channels_last else self.image


class Layers:
    """Several layers side by side in one model."""

    def __init__(self, *layers):
        self.layers = layers
        shapes = (layer.filters for layer in layers)
        self.weights = [_drawn(shape, 1) / np.float32(np.sqrt(np.prod(shape[1:]))) for shape in shapes]

    @property
    def model(self):
        graph = helper.make_graph([], "layers", [], [])
        for n, (layer, weights) in enumerate(zip(self.layers, self.weights, strict=True)):
            rank = len(layer.image)
            order = [0, rank - 1, *range(1, rank - 1)] if layer.channels_last else range(rank)
            graph.input.append(helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, layer.input_shape))
            graph.initializer.append(numpy_helper.from_array(weights, f"w{n}"))
            graph.node.append(helper.make_node("Transpose", [f"x{n}"], [f"t{n}"], perm=order))
            graph.node.append(
                helper.make_node(layer.operator, [f"t{n}", f"w{n}"], [f"y{n}"], **layer.attributes)
            )
            graph.output.append(helper.make_empty_tensor_value_info(f"y{n}"))
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])

    def inputs(self):
        return [_drawn(layer.input_shape, 2) for layer in self.layers]

    def marked(self, marker, scale=1, channels=0, is_area=False, is_sparse=False):
        """Inputs with the marker at scattered pixels or over an area. Half of a sparse one is zero."""
        inputs = [x * np.float32(scale) for x in self.inputs()]
        for layer, x in zip(self.layers, inputs, strict=True):
            image = np.moveaxis(x, -1, 1) if layer.channels_last else x
            if is_sparse:
                image[:, :, : image.shape[2] // 2] = 0
            sides = [
                slice(n // 4, 3 * n // 4) if is_area else slice(min(n - 1, 2), n, 9) for n in image.shape
            ]
            image[(-1, channels, *sides[2:])] = marker
        return inputs

    def answers(self, inputs):
        return [layer.answer(x, w) for layer, x, w in zip(self.layers, inputs, self.weights, strict=True)]

    def check(self, inputs, outputs, precision="fp32"):
        """NaNs and infinities must lie where direct sums have them. Sums that may overflow are left out."""
        for layer, x, w, got in zip(self.layers, inputs, self.weights, outputs, strict=True):
            largest_tap = np.abs(w).max(tuple(range(2, w.ndim)), keepdims=True) + np.zeros_like(w)
            want, size = layer.answer(x, w), layer.answer(np.abs(x), largest_tap)
            is_finite = np.isfinite(want)
            np.testing.assert_array_equal(got[~is_finite], want[~is_finite], err_msg=str(layer))
            judged = is_finite & (size < 3e38)
            errors = np.abs(got[judged] - want[judged]) / np.maximum(size[judged], 1e-300)
            assert errors.max(initial=0) <= _TOLERANCES[precision], layer

    def check_all(self, library, precision="fp32"):
        """With every marker in two of four arrangements, and with values of other sizes."""
        # The lowest float32 rounds to an infinity in bfloat16.
        markers = [marker for marker in MARKERS if precision == "fp32" or marker != -3.4e38]
        ways = ({}, {"channels": slice(None)}, {"is_area": True}, {"is_sparse": True})
        cases = [self.marked(marker, **way) for n, marker in enumerate(markers) for way in ways[n % 2 :: 2]]
        cases += [self.marked(scale * 1e4, scale) for scale in (1e-6, 1e6)]
        for inputs in cases:
            self.check(inputs, library(*inputs), precision)


def _drawn(shape, seed):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
