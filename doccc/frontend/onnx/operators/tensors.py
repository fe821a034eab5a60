"""Operators that make, reshape, cut and index tensors."""

import math
from collections.abc import Callable

import numpy as np

from doccc.errors import InputError
from doccc.frontend import limits
from doccc.frontend.found_sizes import known_or_scalars
from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.onnx.loading import element_type
from doccc.frontend.onnx.node import TRANSLATIONS, AnyRank, Node, Value, translates
from doccc.frontend.ops import bits, caches, indexing, scalar, slicing, updates, views
from doccc.frontend.sizes import axis_of, fixed, require, text
from doccc.ir.expr import Collisions, Expr, cast, holds, index_value, where
from doccc.ir.index import Index, ceil_div, is_nonnegative, maximum, minimum, product, upper
from doccc.ir.operations import Op
from doccc.ir.types import DType

TRANSLATIONS["Identity"] = lambda node, x: x
TRANSLATIONS["Size"] = lambda node, x: node.graph.size(product(x.shape))
TRANSLATIONS["Shape"] = lambda node, x: views.vector_of(
    node.graph, x.shape[node.get("start") : node.get("end")]
)
TRANSLATIONS["Expand"] = lambda node, x, shape: views.expand(x, node.found_sizes(shape))
TRANSLATIONS["Tile"] = lambda node, x, repeats: views.tile(x, node.found_sizes(repeats))
TRANSLATIONS["Concat"] = lambda node, *parts: caches.concat(parts, node.get("axis"))
TRANSLATIONS["Transpose"] = lambda node, x: views.permute(x, node.get("perm", range(x.rank)[::-1]))


@translates("Constant")
def _constant(node: Node) -> Tensor:
    (name,) = (attribute.name for attribute in node.proto.attribute)
    require("string" not in name, "strings are not supported")
    return node.graph.constant(
        node.get(name), DType.F32 if "float" in name else DType.I64 if "int" in name else None
    )


@translates("ConstantOfShape")
def _constant_of_shape(node: Node, shape: Tensor) -> Tensor:
    value = node.get("value", np.float32(0))
    return node.graph.full(node.found_sizes(shape), value.item(), node.graph.constant(value).dtype)


@translates("EyeLike")
def _eye_like(node: Node, x: Tensor) -> Tensor:
    dtype = element_type(node.get("dtype")) if node.get("dtype") else x.dtype
    offset = node.get("k")
    return node.graph.map(
        x.shape, lambda i: cast(holds([i[1] - i[0] - offset, i[0] + offset - i[1]]), dtype), dtype
    )


@translates("Range")
def _range(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    start, limit, delta = (views.reshape(x, ()) for x in (start, limit, delta))
    # In the operands' own type, the span could wrap around or the quotient round to a whole number.
    wide = DType.F64 if start.dtype.is_float else DType.I64
    step, span = node.array(delta).item(), limit.to(wide) - start.to(wide)
    require(step != 0, "its step is zero")
    count: Index
    if start.dtype.is_float and (known := node.graph.known(span)) is not None:
        count = math.ceil(known / step)
    elif step % 1 == 0 and (spans := node.graph.sizes(span)):
        count = ceil_div(spans[0] * (1 if step > 0 else -1), abs(int(step)))
    else:
        (count,) = node.found_sizes(pointwise(lambda span: scalar.steps_in(span, step), span))
    return node.graph.map(
        [maximum(count, 0)], lambda i: start[()] + scalar.number(i[0], start.dtype) * step, start.dtype
    )


@translates("Reshape")
def _reshape(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    keeps, given = not node.get("allowzero"), node.found_sizes(shape)
    sizes = [x.shape[axis] if n == 0 and keeps else n for axis, n in enumerate(given)]
    if isinstance(x, AnyRank):
        require(not keeps or 0 not in given, "it copies a size of a tensor whose rank may vary")
        x = Tensor(x.graph, x.buffer)
    return views.reshape(x, sizes)


@translates("Flatten")
def _flatten(node: Node, x: Tensor) -> Tensor:
    axis = x.rank if node.get("axis") == x.rank else axis_of(node.get("axis"), x.rank)
    return views.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@translates("Squeeze")
def _squeeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    given = node.integers(axes, "axes")
    return views.squeeze(x, given or [axis for axis, size in enumerate(x.shape) if views.is_unit(size)])


@translates("Unsqueeze")
def _unsqueeze(node: Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return views.unsqueeze(x, node.integers(axes, "axes") or [])


@translates("Slice")
def _slice(
    node: Node,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts = known_or_scalars(starts) if starts else node.get("starts")
    stops = known_or_scalars(ends) if ends else node.get("ends")
    numbers = node.integers(axes, "axes") or range(len(firsts))
    strides = node.integers(steps, "steps") or [1] * len(firsts)
    for axis, start, stop, step in zip(numbers, firsts, stops, strides, strict=True):
        x = slicing.sliced(x, axis, start, stop, step)
    return x


@translates("Split")
def _split(node: Node, x: Tensor, split: Tensor | None = None) -> tuple[Tensor, ...]:
    axis, parts = axis_of(node.get("axis"), x.rank), len(node.proto.output)
    sizes = node.found_sizes(split, upper(x.shape[axis])) if split else node.get("split")
    if not sizes:
        each = ceil_div(x.shape[axis], parts)
        sizes = [maximum(minimum(each, x.shape[axis] - part * each), 0) for part in range(parts)]
    return tuple(views.split(x, axis, sizes))


@translates("Pad")
def _pad(
    node: Node, x: Tensor, pads: Tensor | None = None, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    amounts: list[Index] = node.found_sizes(pads) if pads else node.get("pads")
    padded = [axis_of(axis, x.rank) for axis in node.integers(axes, "axes") or range(x.rank)]
    require(len(amounts) == 2 * len(padded), f"{text(amounts)} are not two amounts for each axis")
    before, after = (
        [amounts[half + padded.index(axis)] if axis in padded else 0 for axis in range(x.rank)]
        for half in (0, len(padded))
    )
    mode = node.choice("mode", "constant", "edge", "reflect", "wrap")
    if mode != "constant":
        return views.crop_and_pad(x, before, after, mode)
    if value is None or value.shape == (0,):
        return views.pad(x, before, after, node.get("value", 0))
    known = node.graph.known(value)
    return views.pad(x, before, after, views.reshape(value, ()) if known is None else known.item())


@translates("Trilu")
def _trilu(node: Node, x: Tensor, k: Tensor | None = None) -> Tensor:
    diagonal = node.graph.sizes(k) if k else [0]
    if diagonal is not None:
        return views.triangle(x, diagonal[0], node.get("upper"))
    assert k is not None
    offset, keeps = views.reshape(k, ())[()], scalar.greater_equal if node.get("upper") else scalar.less_equal
    return node.graph.map(
        x.shape, lambda i: where(keeps(index_value(i[-1] - i[-2]), offset), x[i], 0), x.dtype
    )


@translates("DepthToSpace")
def _depth_to_space(node: Node, x: Tensor) -> Tensor:
    return views.depth_to_space(x, node.get("blocksize"), node.choice("mode", "DCR", "CRD") == "CRD")


@translates("SpaceToDepth")
def _space_to_depth(node: Node, x: Tensor) -> Tensor:
    return views.space_to_depth(x, node.get("blocksize"), node.choice("mode", "DCR", "CRD") == "CRD")


@translates("Gather")
def _gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(node.get("axis"), x.rank)
    position = node.graph.sizes(indices) if indices.rank == 0 else None
    if position is not None and views.position_of(x, axis, position[0]) is not None:
        return views.select(x, axis, position[0])
    return indexing.take(x, indexing.wrapped(indices, x.shape[axis]), axis)


@translates("GatherElements")
def _gather_elements(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = axis_of(node.get("axis"), x.rank)
    return indexing.take_along(x, indexing.wrapped(indices, x.shape[axis]), axis)


def _coordinates(indices: Tensor) -> list[Tensor]:
    limits.check_rank(fixed(indices.shape[-1]))
    return [views.select(indices, -1, column) for column in range(fixed(indices.shape[-1]))]


@translates("GatherND")
def _gather_nd(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    batches = range(node.get("batch_dims", 0))
    own = [views.along(indexing.iota(x, x.shape[axis]), axis, indices.rank - 1) for axis in batches]
    return indexing.take_points(x, own + _coordinates(indices))


def _scattered(node: Node, x: Tensor, values: Tensor, put: Callable[..., Tensor]) -> Tensor:
    reduction = node.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if reduction == "mean":
        return updates.scattered_mean(x, values, lambda old, new: put(old, new, Op.ADD), counts_own=True)
    return put(x, values, None if reduction == "none" else Op[reduction.upper()])


@translates("Scatter", "ScatterElements")
def _scatter_elements(node: Node, x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    axis = axis_of(node.get("axis"), x.rank)
    return _scattered(
        node, x, values, lambda old, new, op: updates.scatter(old, indices, new, axis, op, wraps=True)
    )


@translates("ScatterND")
def _scatter_nd(node: Node, x: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    coordinates = dict(enumerate(_coordinates(indices)))
    return _scattered(node, x, values, lambda old, new, op: updates.put_points(old, coordinates, new, op))


@translates("OneHot")
def _one_hot(node: Node, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    (classes,) = node.found_sizes(depth)
    hot = indexing.one_hot(indexing.wrapped(indices, classes), classes, node.get("axis"))
    return pointwise(where, hot, views.select(values, 0, 1), views.select(values, 0, 0))


@translates("ReverseSequence")
def _reverse_sequence(node: Node, x: Tensor, lengths: Tensor) -> Tensor:
    time, batch = node.get("time_axis"), node.get("batch_axis")

    def value(i: Point) -> Expr:
        step, length = index_value(i[time]), lengths[i[batch]]
        return x.gather(i, time, where(scalar.less(step, length), length - 1 - step, step))

    return node.graph.map(x.shape, value, x.dtype)


@translates("Dropout")
def _dropout(
    node: Node, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None
) -> tuple[Value, ...]:
    if training and node.array(training).item() and (ratio is None or node.array(ratio).item() != 0):
        raise InputError("in training mode it is random; export the model for inference")
    return x, node.graph.full(x.shape, 1, DType.BOOL if node.opset >= 10 else x.dtype)


@translates("TensorScatter")
def _tensor_scatter(node: Node, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis = axis_of(node.get("axis"), cache.rank)
    require(
        update.rank == cache.rank, f"its update must have the cache's rank {cache.rank}, not {update.rank}"
    )
    if starts is None:
        return updates.place(cache, update, axis, 0)
    room, length = cache.shape[axis], update.shape[axis]
    is_circular = node.choice("mode", "linear", "circular") == "circular"

    def position(i: Point) -> Expr:
        unwrapped = cast(starts[i[0]], DType.I64) + index_value(i[axis])
        return scalar.modulo(unwrapped, index_value(room)) if is_circular else unwrapped

    shape = [size if number in (0, axis) else 1 for number, size in enumerate(update.shape)]
    collisions = Collisions.NONE if not is_circular or is_nonnegative(room - length) else Collisions.ANY
    return updates.scatter(cache, node.graph.map(shape, position, DType.I64), update, axis, None, collisions)


@translates("BitCast")
def _bit_cast(node: Node, x: Tensor) -> Tensor:
    dtype = element_type(node.get("to"))
    require(dtype.size == x.dtype.size, f"{x.dtype} and {dtype} differ in width")
    return bits.reinterpreted(x, dtype)
