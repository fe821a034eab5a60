"""A call of an ATen operator as its translation sees it, and the table of translations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from doccc.errors import InputError
from doccc.frontend.graph import Graph, Tensor
from doccc.ir.index import Symbolic
from doccc.ir.types import Array, DType

Scalar: TypeAlias = float | Symbolic

Translation: TypeAlias = Callable[..., Any]
"""Takes the call and the operator's arguments, with their defaults filled in. Those that the schema makes
keyword-only come by name, and only if they differ from their defaults."""

TRANSLATIONS: dict[str, Translation] = {}

_T = TypeVar("_T", bound=Translation)

DTYPES: dict[Any, DType] = {
    getattr(torch, dtype.numpy.name): dtype for dtype in DType if dtype is not DType.TF32
}
_TORCH_DTYPES = {dtype: theirs for theirs, dtype in DTYPES.items()}


def translates(operators: str, table: dict[str, Translation] = TRANSLATIONS) -> Callable[[_T], _T]:
    """Registers a translation for each `name.overload`; a bare name stands for the default overload."""

    def register(translation: _T) -> _T:
        table.update(dict.fromkeys(operators.split(), translation))
        return translation

    return register


def element_type(dtype: Any) -> DType:
    if dtype not in DTYPES:
        raise InputError(f"the element type {dtype} is not supported")
    return DTYPES[dtype]


def array_of(tensor: Any) -> Array:
    """The tensor's own memory, where it is dense and on the CPU."""
    dtype = element_type(tensor.dtype)
    if tensor.is_meta or tensor.layout != torch.strided:
        raise InputError("a weight is sparse, or on the meta device")
    data = tensor.detach().cpu().contiguous()
    array: Array = data.view(torch.int16).numpy().view(dtype.numpy) if dtype is DType.BF16 else data.numpy()
    return array


def promoted_type(a: Tensor | Scalar, b: Tensor | Scalar) -> DType:
    """PyTorch's rule, in which Python numbers and tensors of rank 0 yield to other tensors."""

    def stand_in(x: Tensor | Scalar) -> Any:
        if isinstance(x, Tensor):
            return torch.empty((0,) * min(x.rank, 1), dtype=_TORCH_DTYPES[x.dtype])
        return 0 if isinstance(x, Symbolic) else x

    return element_type(torch.result_type(stand_in(a), stand_in(b)))


@dataclass(frozen=True)
class Call:
    graph: Graph
    operator: str  # without its overload
    node: Any

    @property
    def result(self) -> Any:
        """What PyTorch inferred: a tensor with no data, or several."""
        return self.node.meta["val"]

    @property
    def dtype(self) -> DType:
        """The type of the first result, or of its parts. It settles promotion and any `dtype` argument."""
        first = self.result[0] if isinstance(self.result, tuple | list) else self.result
        return element_type(first.dtype.to_real())

    def tensor(self, value: Tensor | Scalar, dtype: DType | None = None) -> Tensor:
        """`value` in the result's type, or in `dtype`."""
        dtype = dtype or self.dtype
        if isinstance(value, Tensor):
            return value.to(dtype)
        return (
            self.graph.size(value, dtype)
            if isinstance(value, Symbolic)
            else self.graph.full((), value, dtype)
        )

    def operand(self, value: Tensor | Scalar, dtype: DType | None = None) -> Tensor | float:
        """Like `tensor`, but a Python number stays one, so that it is not rounded to a narrow float."""
        return value if isinstance(value, int | float) else self.tensor(value, dtype)
