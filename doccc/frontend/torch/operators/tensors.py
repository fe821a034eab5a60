"""Operators that make, reshape and cut tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from doccc.frontend.found_sizes import sizes_in
from doccc.frontend.graph import Point, Tensor, pointwise
from doccc.frontend.ops import bits, scalar, slicing, views
from doccc.frontend.sizes import axis_of, fixed, replaced, require
from doccc.frontend.torch.call import Call, Scalar, translates
from doccc.frontend.torch.operators.numbers import most_of
from doccc.ir.addressing import within
from doccc.ir.expr import Expr, cast, holds, where
from doccc.ir.index import Index, Symbolic, ceil_div, maximum, minimum, total
from doccc.ir.types import DType

translates(
    "alias clone contiguous detach lift_fresh_copy _to_copy to.device to.dtype "
    "to.dtype_layout to.other type_as prims::convert_element_type"
)(lambda call, x, *_, copy=False: call.tensor(x))
translates("view view_copy reshape _unsafe_view")(lambda call, x, shape: views.reshape(x, shape))
translates("view.dtype")(lambda call, x, dtype: bits.reinterpreted(x, call.dtype))
translates("view_as reshape_as")(lambda call, x, like: views.reshape(x, like.shape))
translates("flatten.using_ints")(lambda call, x, first, last: views.flatten(x, first, last))
translates("unsqueeze")(lambda call, x, dim: views.unsqueeze(x, [dim]))
translates("permute permute_copy")(lambda call, x, order: views.permute(x, order))
translates("transpose.int")(lambda call, x, a, b: views.swap(x, a, b) if x.rank else x)
translates("t numpy_T")(lambda call, x: views.permute(x, range(x.rank)[::-1]))
translates("expand_as")(lambda call, x, like: views.expand(x, like.shape))
translates("stack")(lambda call, parts, dim: views.stack([call.tensor(part) for part in parts], dim))
translates("split_with_sizes")(lambda call, x, sizes, dim: views.split(x, dim, sizes))
translates("unbind.int unbind_copy.int")(
    lambda call, x, dim: [views.select(x, dim, n) for n in range(fixed(x.shape[dim]))]
)
translates("tril triu")(lambda call, x, diagonal: views.triangle(x, diagonal, call.operator == "triu"))
translates("unfold")(lambda call, x, dim, size, step: views.unfold(x, dim, size, step))
translates("diagonal")(lambda call, x, offset, rows, columns: views.diagonal(x, offset, rows, columns))
translates("pixel_shuffle")(lambda call, x, block: views.depth_to_space(x, block, channels_first=True))
translates("pixel_unshuffle")(lambda call, x, block: views.space_to_depth(x, block, channels_first=True))


@translates("dropout feature_dropout alpha_dropout")
def _dropout(call: Call, x: Tensor, probability: float, training: bool) -> Tensor:
    require(not training or probability == 0, "in training mode it is random; call eval() on the module")
    return x


@translates("native_dropout")
def _native_dropout(
    call: Call, x: Tensor, probability: float, training: bool | None
) -> tuple[Tensor, Tensor]:
    return _dropout(call, x, probability, training is not False), call.graph.full(x.shape, True, DType.BOOL)


@translates("as_strided")
def _as_strided(
    call: Call, x: Tensor, shape: Sequence[Index], strides: Sequence[Index], offset: Index | None
) -> Tensor:
    example, flat = call.node.args[0].meta["val"], views.flatten(x)
    require(example.is_contiguous() and example.storage_offset() == 0, "its operand must be contiguous")

    def value(i: Point) -> Expr:
        position = total(j * stride for j, stride in zip(i, strides, strict=True)) + (offset or 0)
        require(not within([position], flat.shape), "it may reach outside its operand")
        return flat[position]

    return call.graph.map(shape, value, x.dtype)


def _filled(call: Call, shape: Sequence[Index], value: Tensor | Scalar) -> Tensor:
    return views.expand(call.tensor(value), shape)


def _initial(call: Call) -> int:
    """What `ones` and its like hold. What `empty` holds is left open, so zeros will do."""
    return int("ones" in call.operator)


translates("full")(_filled)
translates("scalar_tensor")(lambda call, value: call.tensor(value))
translates("new_full")(lambda call, x, shape, value: _filled(call, shape, value))
translates("full_like fill.Scalar fill.Tensor")(lambda call, x, value: _filled(call, x.shape, value))
translates("copy")(lambda call, x, source, _: _filled(call, x.shape, source))
translates("zeros ones empty.memory_format empty_strided empty_permuted")(
    lambda call, shape, *_: _filled(call, shape, _initial(call))
)
translates("new_zeros new_ones new_empty")(lambda call, x, shape: _filled(call, shape, _initial(call)))
translates("zeros_like ones_like empty_like")(lambda call, x: _filled(call, x.shape, _initial(call)))


@translates("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor")
def _linspace(call: Call, start: Tensor | Scalar, end: Tensor | Scalar, steps: Index) -> Tensor:
    """The bounds are converted to the result's type first, and each half counts from its own end."""
    exact = call.dtype.value_type if call.dtype.is_float else DType.F64
    first, last = (call.tensor(bound).to(exact)[()] for bound in (start, end))
    step = (last - first) / scalar.number(maximum(steps - 1, 1), exact)

    def value(i: Point) -> Expr:
        rising = first + step * scalar.number(i[0], exact)
        falling = last - step * scalar.number(steps - 1 - i[0], exact)
        return cast(where(holds([maximum(steps // 2, 1) - 1 - i[0]]), rising, falling), call.dtype)

    return call.graph.map([steps], value, call.dtype)


@translates("arange arange.start arange.start_step")
def _arange(call: Call, *bounds: Any) -> Tensor:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count: Index
    if all(isinstance(bound, int | float) for bound in bounds) and any(isinstance(b, float) for b in bounds):
        count, exact = int(call.result.shape[0]), DType.F64
        if call.dtype.is_integer:
            start, step = int(start), int(step)  # PyTorch truncates these, and not each element.
    elif isinstance(start, Tensor) or isinstance(stop, Tensor):
        require(isinstance(step, int | float), "its step comes from the data; scale a range of step 1")
        is_whole = all(isinstance(x, int | Symbolic) or _is_integer(x) for x in (start, stop, step))
        exact = DType.I64 if is_whole else DType.F64
        span = call.tensor(stop, exact) - call.tensor(start, exact)
        (count,) = sizes_in(
            pointwise(lambda span: scalar.steps_in(span, step), span), most_of(call.result.shape[0])
        )
    else:
        require(not isinstance(step, float) or step % 1 == 0, "a fractional step needs bounds that are fixed")
        start, stop, step = (
            int(x) if isinstance(x, float) and x % 1 == 0 else x for x in (start, stop, step)
        )
        count, exact = ceil_div((stop - start) * (1 if fixed(step) > 0 else -1), abs(step)), DType.I64
    first = call.tensor(start, exact)
    return call.graph.map(
        [maximum(count, 0)],
        lambda i: cast(first[()] + scalar.number(i[0], exact) * step, call.dtype),
        call.dtype,
    )


def _is_integer(number: Tensor | float) -> bool:
    return isinstance(number, Tensor) and number.dtype.is_integer


@translates("expand")
def _expand(call: Call, x: Tensor, shape: Sequence[Index]) -> Tensor:
    return views.expand(x, [1 if size == -1 else size for size in shape])


@translates("squeeze squeeze.dim squeeze.dims")
def _squeeze(call: Call, x: Tensor, dims: int | Sequence[int] | None = None) -> Tensor:
    axes = range(x.rank) if dims is None or not x.rank else [dims] if isinstance(dims, int) else dims
    return views.squeeze(x, [axis for axis in axes if views.is_unit(x.shape[axis])])


@translates("unflatten.int")
def _unflatten(call: Call, x: Tensor, dim: int, sizes: Sequence[Index]) -> Tensor:
    return views.reshape(x, replaced(x.shape, axis_of(dim, x.rank), *sizes))


@translates("slice.Tensor")
def _slice(
    call: Call, x: Tensor, dim: int, start: Index | Tensor | None, stop: Index | Tensor | None, step: int
) -> Tensor:
    return slicing.sliced(x, dim, start or 0, x.shape[dim] if stop is None else stop, step)


@translates("split.Tensor chunk")
def _split(call: Call, x: Tensor, amount: Index, dim: int) -> list[Tensor]:
    each = ceil_div(x.shape[dim], amount) if call.operator == "chunk" else amount
    return views.split(
        x, dim, [minimum(each, x.shape[dim] - part * each) for part in range(len(call.result))]
    )


@translates("cat concat")
def _cat(call: Call, parts: Sequence[Tensor], dim: int) -> Tensor:
    # An empty vector joins tensors of any shape.
    return views.concat(
        [call.tensor(part) for part in parts if part.shape != (0,)] or parts,
        dim if call.result.dim() > 1 else 0,
    )


@translates("flip")
def _flip(call: Call, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.rank else ():
        x = views.flip(x, dim)
    return x


@translates("repeat")
def _repeat(call: Call, x: Tensor, repeats: Sequence[Index]) -> Tensor:
    return views.tile(views.unsqueeze(x, range(len(repeats) - x.rank)), repeats)


def _amounts(x: Tensor, pads: Sequence[Index]) -> tuple[list[Index], list[Index]]:
    """PyTorch lists the last axis first."""
    everything = [*pads, *[0] * (2 * x.rank - len(pads))]
    return everything[-2::-2], everything[::-2]


@translates("constant_pad_nd")
def _constant_pad(call: Call, x: Tensor, pads: Sequence[Index], value: float) -> Tensor:
    return views.pad(x, *_amounts(x, pads), value)


@translates(" ".join(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)))
def _edge_pad(call: Call, x: Tensor, pads: Sequence[Index]) -> Tensor:
    return views.pad_from_edges(x, *_amounts(x, pads), "reflect" if "reflection" in call.operator else "edge")


@translates("pad")
def _pad(call: Call, x: Tensor, pads: Sequence[Index], mode: str, value: float | None) -> Tensor:
    if mode == "constant":
        return _constant_pad(call, x, pads, value or 0)
    before, after = _amounts(x, pads)
    if mode == "circular":
        return views.crop_and_pad(x, before, after, "wrap")
    return views.pad_from_edges(x, before, after, "edge" if mode == "replicate" else mode)
