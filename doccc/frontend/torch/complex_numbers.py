"""Complex tensors, each as a pair of real ones. An operator that takes or gives one is translated here."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from doccc.frontend.graph import Graph, Tensor, combine, pointwise
from doccc.frontend.ops import fourier, scalar, views
from doccc.frontend.ops.fourier import Complex
from doccc.frontend.torch.call import TRANSLATIONS, Call, Translation, array_of, translates
from doccc.ir.index import Index
from doccc.ir.operations import Op
from doccc.ir.types import DType

COMPLEX_TRANSLATIONS: dict[str, Translation] = {}

_translates = partial(translates, table=COMPLEX_TRANSLATIONS)

# These do the same to both parts. The key has the positions of the arguments that hold values.
_PART_BY_PART = {
    (): "empty.memory_format empty_like new_empty new_zeros zeros zeros_like",
    (0,): """alias cat chunk clone concat contiguous cumsum detach diagonal expand expand_as
        flatten.using_ints flip gather index.Tensor index_select lift_fresh_copy mean mean.dim neg permute
        repeat reshape reshape_as select.int slice.Tensor split.Tensor split_with_sizes squeeze squeeze.dim
        squeeze.dims stack sum sum.dim_IntList t to.device to.dtype to.dtype_layout to.other _to_copy
        transpose.int tril triu type_as unbind.int unflatten.int unfold unsqueeze _unsafe_view view
        view_as""",
    (1,): "fill.Scalar fill.Tensor full full_like",
    (0, 1): "add.Tensor copy select_scatter slice_scatter sub.Tensor",
    (0, 2): "constant_pad_nd index_put",
    (0, 3): "pad",
    (1, 2): "where.self",
}


def is_complex(node: Any) -> bool:
    """Whether the node takes or gives a complex tensor."""
    examples = pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return any(torch.is_tensor(example) and example.is_complex() for example in examples)


def constant(graph: Graph, weight: Any) -> Tensor | Complex:
    if not weight.is_complex():
        return graph.constant(array_of(weight))
    weight = weight.resolve_conj()
    return Complex(graph.constant(array_of(weight.real)), graph.constant(array_of(weight.imag)))


def _parts(value: Any) -> Sequence[Any]:
    """Of a tensor, a number, or a list of tensors."""
    if isinstance(value, list | tuple):
        return list(zip(*map(_parts, value), strict=True))
    if isinstance(value, Complex | complex):
        return value.real, value.imag
    return value, value.graph.full(value.shape, 0, value.dtype) if isinstance(value, Tensor) else 0


def _joined(real: Any, imag: Any) -> Any:
    return Complex(real, imag) if isinstance(real, Tensor) else list(map(Complex, real, imag))


def _part_by_part(name: str, positions: Sequence[int], call: Call, *arguments: Any, **options: Any) -> Any:
    pairs = [_parts(each) if n in positions else (each, each) for n, each in enumerate(arguments)]
    real, imag = (TRANSLATIONS[name](call, *(pair[part] for pair in pairs), **options) for part in (0, 1))
    if pytree.tree_leaves(call.result)[0].is_complex():
        return _joined(real, imag)
    return pointwise(scalar.either, real, imag) if call.dtype is DType.BOOL else real


def _product(name: str, call: Call, *arguments: Any, **options: Any) -> Complex:
    """Multiplies out an operator that is linear in each of its operands."""
    leaves, structure = pytree.tree_flatten(list(arguments))

    def terms(leaf: Any) -> Iterator[tuple[int, Any]]:
        """Each part, after its power of i."""
        return enumerate(_parts(leaf) if isinstance(leaf, Complex | complex) else [leaf])

    sums: dict[int, Tensor] = {}
    for choice in itertools.product(*map(terms, leaves)):
        powers, factors = zip(*choice, strict=True)
        term = TRANSLATIONS[name](call, *pytree.tree_unflatten(factors, structure), **options)
        half_turns, part = divmod(sum(powers), 2)
        term = combine(Op.NEG, term) if half_turns % 2 else term
        sums[part] = sums[part] + term if part in sums else term
    return Complex(sums[0], sums[1])


for _positions, _names in _PART_BY_PART.items():
    for _name in _names.split():
        _translates(_name)(partial(_part_by_part, _name, _positions))
for _name in ("mul.Tensor", "mul.Scalar", "matmul", "mm", "bmm", "mv", "dot", "einsum"):
    _translates(_name)(partial(_product, _name))

_translates("complex")(lambda call, a, b: Complex(views.expand(a, b.shape), views.expand(b, a.shape)))
_translates("real")(lambda call, z: z.real)
_translates("imag")(lambda call, z: z.imag)
_translates("_conj _conj_physical conj_physical")(lambda call, z: Complex(z.real, combine(Op.NEG, z.imag)))
_translates("resolve_conj")(lambda call, z: z)
_translates("abs")(lambda call, z: pointwise(scalar.hypot, z.real, z.imag))
_translates("angle")(lambda call, z: combine(Op.ATAN2, z.imag, z.real))


@_translates("polar")
def _polar(call: Call, length: Tensor, angle: Tensor) -> Complex:
    return Complex(length * combine(Op.COS, angle), length * combine(Op.SIN, angle))


@_translates("exp")
def _exp(call: Call, z: Complex) -> Complex:
    return _polar(call, combine(Op.EXP, z.real), z.imag)


@_translates("div.Tensor div.Scalar")
def _divide(call: Call, a: Any, b: Any) -> Complex:
    """The divisor is brought to a length of 1 first, since its square may overflow."""
    x, y = map(call.tensor, _parts(a))
    if not isinstance(b, Complex | complex):
        return Complex(x / call.tensor(b), y / call.tensor(b))
    length = pointwise(scalar.hypot, *map(call.tensor, _parts(b)))
    u, v = (call.tensor(part) / length for part in _parts(b))
    return Complex((x * u + y * v) / length, (y * u - x * v) / length)


@_translates("view_as_real")
def _packed(call: Call, z: Complex) -> Tensor:
    return views.stack([z.real, z.imag], -1)


@_translates("view_as_complex")
def _unpacked(call: Call, x: Tensor) -> Complex:
    return Complex(views.select(x, -1, 0), views.select(x, -1, 1))


def _transformed(
    x: Tensor | Complex, axis: int, scaling: int, inverse: bool, onesided: bool = False
) -> Complex:
    """ATen divides by the length to the power of half its `scaling`, in either direction."""
    length = x.shape[axis]
    z = fourier.transform(x, axis, length, inverse, onesided)
    return Complex(*(fourier.scaled_by_length(part, length, -scaling / 2) for part in (z.real, z.imag)))


@_translates("_fft_c2c")
def _complex_transform(call: Call, z: Complex, axes: Sequence[int], scaling: int, forward: bool) -> Complex:
    for axis in axes:
        z = _transformed(z, axis, scaling, inverse=not forward)
    return z


@_translates("_fft_r2c")
def _from_real(call: Call, x: Tensor, axes: Sequence[int], scaling: int, onesided: bool) -> Complex:
    *others, last = axes
    z = _transformed(x, last, scaling, inverse=False, onesided=onesided)
    return _complex_transform(call, z, others, scaling, forward=True)


@_translates("_fft_c2r")
def _to_real(call: Call, z: Complex, axes: Sequence[int], scaling: int, length: Index) -> Tensor:
    *others, last = axes
    z = _complex_transform(call, z, others, scaling, forward=False)
    return fourier.scaled_by_length(fourier.real_inverse(z, last, length), length, -scaling / 2)
