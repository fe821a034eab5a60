"""Seeded random ONNX graphs that stress views, fusion and layouts, with ONNX Runtime's answers.

graph = random_graph(seed)
assert_matches(graph, run(graph.model, graph.inputs))
"""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tests.support.accuracy import error_between

_LARGEST_VALUE = 20_000  # elements


@dataclass(frozen=True)
class RandomGraph:
    model: onnx.ModelProto
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


def random_graph(seed, steps=8):
    builder = _Builder(seed)
    builder.grow(steps)
    model = builder.model()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return RandomGraph(model, list(builder.feeds.values()), session.run(None, builder.feeds))


def assert_matches(graph, outputs, tolerance=1e-4):
    """Values are of the order of one, so a result near zero by cancellation is not held to its own size."""
    for actual, expected in zip(outputs, graph.outputs, strict=True):
        assert actual.shape == expected.shape
        error = error_between(actual, expected, least_size=0.25)
        assert error <= tolerance, (
            f"an error of {error} in\n{onnx.printer.to_text(graph.model.graph)[-3000:]}"
        )


class _Value(NamedTuple):
    name: str
    shape: tuple[int, ...]


class _Builder:
    """Each step takes a value and returns a new one, or None if it does not apply to that shape."""

    def __init__(self, seed):
        self.draw, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.initializers, self.feeds, self.values = [], [], {}, []

    def grow(self, steps):
        views = [self.transpose, self.reshape, self.reshape, self.slice, self.expand, self.pad, self.concat]
        maps = [self.unary, self.binary, self.binary, self.affine, self.batch_norm, self.gather, self.resize]
        reductions = [self.reduce, self.softmax, self.layer_norm, self.pool]
        contractions = [
            self.linear,
            self.linear,
            self.conv,
            self.conv,
            self.gram,
            self.attention,
            self.pyramid,
        ]
        self.values.append(self.input([self.size() for _ in range(self.draw.choice([2, 3, 4, 4]))]))
        while len(self.values) <= steps:
            x = self.values[-1] if self.draw.random() < 0.8 else self.draw.choice(self.values)
            count = len(self.nodes)
            y = self.draw.choice(views + maps + reductions + contractions)(x)
            if y and math.prod(y.shape) <= _LARGEST_VALUE:
                self.values.append(y)
            else:
                del self.nodes[count:]

    def model(self):
        used = {name for node in self.nodes for name in node.input}
        self.feeds = {name: array for name, array in self.feeds.items() if name in used}
        outputs = [v for v in self.values[1:] if v.name not in used or self.draw.random() < 0.1]
        ports = [(name, array.shape) for name, array in self.feeds.items()], outputs
        inputs, outputs = (
            [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in p] for p in ports
        )
        constants = [tensor for tensor in self.initializers if tensor.name in used]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)

    def size(self):
        return self.draw.choice([1, 2, 3, 4, 4, 5, 6, 8, 8, 12, 17])

    def axis(self, x):
        return self.draw.randrange(len(x.shape))

    def input(self, shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.numbers.normal(size=shape).astype(np.float32)
        return _Value(name, tuple(shape))

    def constant(self, array, dtype=np.int64):
        name = f"c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array, dtype), name))
        return _Value(name, np.shape(array))

    def weights(self, shape, depth=1):
        return self.constant(self.numbers.normal(size=shape) / math.sqrt(depth), np.float32)

    def scales(self, shape):
        return self.constant(self.numbers.uniform(0.5, 1.5, shape), np.float32)

    def node(self, op, operands, shape, **attributes):
        name = f"v{len(self.nodes)}"
        names = [operand.name if operand else "" for operand in operands]
        self.nodes.append(helper.make_node(op, names, [name], name=f"{op}_{name}", **attributes))
        return _Value(name, tuple(shape))

    def transpose(self, x, order=None):
        order = order or self.draw.sample(range(len(x.shape)), len(x.shape))
        return self.node("Transpose", [x], [x.shape[d] for d in order], perm=order)

    def reshape(self, x, shape=None):
        if shape is None:
            d, shape = self.axis(x), list(x.shape)
            taken = self.draw.choice([1, 2, 2])
            size = math.prod(shape[d : d + taken])
            factor = self.draw.choice([n for n in range(1, size + 1) if size % n == 0])
            merges = len(shape) > 4 or (taken == 2 and self.draw.random() < 0.6)
            shape[d : d + taken] = [size] if merges else [factor, size // factor]
        return self.node("Reshape", [x, self.constant(shape)], shape)

    def slice(self, x):
        d, step = self.axis(x), self.draw.choice([1, 1, 2, -1])
        start = self.draw.randrange(x.shape[d])
        end = -1000 if step < 0 else self.draw.randint(start + 1, x.shape[d])
        shape = _with(x.shape, d, len(range(x.shape[d])[start:end:step]))
        return self.node("Slice", [x, *(self.constant([n]) for n in (start, end, d, step))], shape)

    def expand(self, x):
        if 1 not in x.shape:
            return None
        shape = _with(x.shape, x.shape.index(1), self.size())
        return self.node("Expand", [x, self.constant(shape)], shape)

    def pad(self, x):
        rank, d = len(x.shape), self.axis(x)
        pads = [self.draw.randint(0, 2) * (n % rank == d) for n in range(2 * rank)]
        fill = self.constant(self.draw.choice([0, 0, 1.5]), np.float32)
        mode = self.draw.choice(["constant", "constant", "edge"])
        shape = _with(x.shape, d, x.shape[d] + sum(pads))
        return self.node("Pad", [x, self.constant(pads), fill], shape, mode=mode)

    def concat(self, x):
        d = self.draw.choice([self.axis(x), len(x.shape) - 1, min(1, len(x.shape) - 1)])
        alike = [
            v
            for v in self.values
            if len(v.shape) == len(x.shape) and _with(v.shape, d, x.shape[d]) == x.shape
        ]
        others = [*alike, self.input(_with(x.shape, d, self.size()))]
        parts = [x, *self.draw.choices(others, k=self.draw.randint(1, 2))]
        self.draw.shuffle(parts)
        return self.node("Concat", parts, _with(x.shape, d, sum(part.shape[d] for part in parts)), axis=d)

    def unary(self, x):
        return self.node(self.draw.choice(["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Gelu"]), [x], x.shape)

    def broadcast_shape(self, x):
        return [size if self.draw.random() < 0.5 else 1 for size in x.shape]

    def binary(self, x):
        def fits(v):
            return len(v.shape) == len(x.shape) and all(
                a in (1, b) for a, b in zip(v.shape, x.shape, strict=True)
            )

        other = self.draw.choice([*filter(fits, self.values), self.input(self.broadcast_shape(x))])
        op = self.draw.choice(["Add", "Add", "Sub", "Mul", "Max"])
        return self.node(op, self.draw.sample([x, other], 2), x.shape)

    def affine(self, x):
        shape = self.draw.choice([(), x.shape[-1:], self.broadcast_shape(x)])
        return self.node(self.draw.choice(["Add", "Sub", "Mul", "Div"]), [x, self.scales(shape)], x.shape)

    def batch_norm(self, x):
        if len(x.shape) < 2:
            return None
        statistics = [make(x.shape[1:2]) for make in (self.scales, self.weights, self.weights, self.scales)]
        return self.node("BatchNormalization", [x, *statistics], x.shape)

    def gather(self, x):
        d, count = self.axis(x), self.size()
        positions = self.constant(self.numbers.integers(-x.shape[d], x.shape[d], count))
        return self.node("Gather", [x, positions], _with(x.shape, d, count), axis=d)

    def resize(self, x, sizes=None):
        if len(x.shape) != 4:
            return None
        factor = self.draw.choice([2, 4])
        shape = (*x.shape[:2], *(sizes or [size * factor for size in x.shape[2:]]))
        mode = self.draw.choice(["nearest", "linear", "linear", "cubic"])
        return self.node("Resize", [x, None, None, self.constant(shape)], shape, mode=mode)

    def reduce(self, x):
        axes = sorted({self.axis(x), self.axis(x)})
        keep = len(axes) == len(x.shape) or self.draw.random() < 0.7
        shape = [1 if d in axes else size for d, size in enumerate(x.shape) if keep or d not in axes]
        op = self.draw.choice(["ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin"])
        return self.node(op, [x, self.constant(axes)], shape, keepdims=int(keep))

    def softmax(self, x):
        return self.node("Softmax", [x], x.shape, axis=self.draw.choice([-1, self.axis(x)]))

    def layer_norm(self, x):
        # A large epsilon, since a row of equal values would otherwise amplify rounding.
        operands = [x, self.scales(x.shape[-1:]), self.weights(x.shape[-1:])]
        return self.node("LayerNormalization", operands, x.shape, epsilon=0.1)

    def window(self, x):
        """A window's attributes, and the spatial shape that it leaves."""
        kernel, stride = self.draw.choice([1, 2, 3, 3]), self.draw.choice([1, 1, 2])
        pad = self.draw.randint(0, kernel // 2)
        sizes = [(size + 2 * pad - kernel) // stride + 1 for size in x.shape[2:]]
        if len(sizes) not in (1, 2) or min(sizes) < 1:
            return None, None
        rank = len(sizes)
        return {"kernel_shape": [kernel] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}, sizes

    def pool(self, x):
        window, sizes = self.window(x)
        op = self.draw.choice(["MaxPool", "AveragePool"])
        return window and self.node(op, [x], (*x.shape[:2], *sizes), **window)

    def conv(self, x):
        window, sizes = self.window(x)
        if not window:
            return None
        channels = x.shape[1]
        groups = self.draw.choice([1, 1, channels, 2 - channels % 2])
        filters = groups * (self.size() if groups < 3 else self.draw.choice([1, 1, 2]))
        shape = (filters, channels // groups, *window["kernel_shape"])
        operands = [x, self.weights(shape, math.prod(shape[1:])), self.weights([filters])]
        kept = operands[: self.draw.randint(2, 3)]
        return self.node("Conv", kept, (x.shape[0], filters, *sizes), group=groups, **window)

    def linear(self, x, columns=None):
        columns = columns or self.size()
        y = self.node(
            "MatMul", [x, self.weights([x.shape[-1], columns], x.shape[-1])], (*x.shape[:-1], columns)
        )
        return self.node("Add", [y, self.weights([columns])], y.shape) if self.draw.random() < 0.7 else y

    def gram(self, x, y=None):
        """x times y transposed, scaled to keep its size."""
        rank, y = len(x.shape), y or x
        if rank < 2:
            return None
        turned = self.transpose(y, [*range(rank - 2), rank - 1, rank - 2])
        operands = [x, turned, None]
        scale, side = self.constant(x.shape[-1] ** -0.5, np.float32), self.draw.randrange(3)
        if operands[side]:
            operands[side] = self.node("Mul", [operands[side], scale], operands[side].shape)
        product = self.node("MatMul", operands[:2], (*x.shape[:-1], y.shape[-2]))
        return self.node("Mul", [product, scale], product.shape) if side == 2 else product

    def attention(self, x):
        if len(x.shape) != 3:
            return None
        heads, width = self.draw.randint(1, 3), self.draw.choice([3, 8, 16, 32])
        split = (*x.shape[:2], heads, width)
        q, k, v = (
            self.transpose(self.reshape(self.linear(x, heads * width), split), [0, 2, 1, 3]) for _ in "qkv"
        )
        logits = self.gram(q, k)
        if self.draw.random() < 0.5:
            logits = self.node("Add", [logits, self.input(self.broadcast_shape(logits))], logits.shape)
        mixed = self.node("MatMul", [self.node("Softmax", [logits], logits.shape), v], v.shape)
        return self.reshape(self.transpose(mixed, [0, 2, 1, 3]), (*x.shape[:2], heads * width))

    def pyramid(self, x):
        """Mixes the channels of x with those of a coarser projection, enlarged."""
        if len(x.shape) != 4:
            return None
        coarse = self.input([x.shape[0], *((size + 1) // 2 for size in x.shape[2:]), self.size()])
        enlarged = self.resize(self.transpose(self.linear(coarse), [0, 3, 1, 2]), x.shape[2:])
        channels, filters = x.shape[1] + enlarged.shape[1], self.size()
        joined = self.node("Concat", [enlarged, x], _with(x.shape, 1, channels), axis=1)
        weights = self.weights([filters, channels, 1, 1], channels)
        return self.node("Conv", [joined, weights], _with(x.shape, 1, filters))


def _with(shape, dimension, size):
    return (*shape[:dimension], size, *shape[dimension + 1 :])
