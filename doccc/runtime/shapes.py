"""Finds a call's named dimensions from the shapes of its inputs, and from them the outputs' shapes."""

from collections.abc import Callable, Sequence
from typing import Any

from doccc.errors import InputError
from doccc.runtime.formulas import dims_in, value_of
from doccc.runtime.library import Function, ffi
from doccc.runtime.metadata import SignatureRecord

Shape = tuple[int, ...]
Lengths = tuple[tuple[str, int], ...]
"""Those of a state's caches, by their dimensions. Any that is left out is zero."""
LengthOf = Callable[[int], int]
"""Gives the length of the cache at a position in the state."""

_FROM_THE_STATE = -1
_MOST_REMEMBERED = 256


def spell_shape(shape: Sequence[int | str]) -> str:
    return f"({', '.join(map(str, shape))})"


class Resolver:
    """Remembers what `resolve` gives for a function's recent shapes."""

    def __init__(self, function: Function) -> None:
        signature = function.signature
        self._function, self._caches = function, signature.lengths
        sizes = [
            n for tensor in signature.inputs + signature.outputs for n in tensor.shape if isinstance(n, str)
        ]
        self._shows_lengths = any(name in size for name in self._caches for size in sizes)
        self._known: dict[object, tuple[Any, list[Shape]]] = {}

    def __call__(self, shapes: tuple[Shape, ...], length_of: LengthOf | None) -> tuple[Any, list[Shape]]:
        """Where no shape follows the caches' lengths, one answer serves all, and the library checks them."""
        key = (shapes, self._lengths(length_of)) if self._shows_lengths else shapes
        if known := self._known.get(key):
            return known
        dims, outputs = resolve(self._function, *shapes, lengths=self._lengths(length_of))
        for position, dim in enumerate(self._function.signature.dims):
            if dim.name in self._caches:
                dims[position] = _FROM_THE_STATE
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[key] = dims, outputs
        return dims, outputs

    def _lengths(self, length_of: LengthOf | None) -> Lengths:
        return tuple((name, length_of(tensor)) for name, tensor in self._caches.items()) if length_of else ()


def resolve(function: Function, *shapes: Shape, lengths: Lengths = ()) -> tuple[Any, list[Shape]]:
    """The C array of dimensions, and the outputs' shapes, for inputs of these shapes."""
    dims = ffi.new("int64_t[]", read_dims(function.signature, shapes, lengths))
    return dims, [function.output_shape(dims, output) for output in range(len(function.signature.outputs))]


def read_dims(signature: SignatureRecord, shapes: Sequence[Shape], lengths: Lengths = ()) -> list[int]:
    declared = {dim.name: dim for dim in signature.dims}
    sizes = {dim.name: dim.min for dim in signature.dims if dim.min == dim.max}
    cached = dict.fromkeys(signature.lengths, 0) | dict(lengths)
    for cache, length in cached.items():
        if length > declared[cache].max:
            raise InputError(
                f"the state is full: {cache} is {length}, and a call must start from "
                f"{declared[cache].max} at most. Reset the state, or compile with a larger --dim or --context"
            )
        if length < declared[cache].min:
            raise InputError(
                f"the state has {length} for {cache}, and needs {declared[cache].min} at least. "
                "First call the function that fills it"
            )
    sizes |= cached
    sources = dict.fromkeys(cached, "the state")
    derived: list[tuple[str, int, str]] = []
    for tensor, shape in zip(signature.inputs, shapes, strict=True):
        has = f"input {tensor.name!r} has shape {spell_shape(shape)}"
        pairs = list(zip(tensor.shape, shape, strict=False))
        if len(shape) != len(tensor.shape) or any(isinstance(want, int) and want != n for want, n in pairs):
            raise InputError(f"{has}, but must have {spell_shape(tensor.shape)}")
        for name, size in pairs:
            if isinstance(name, int):
                continue
            if name not in declared:
                derived.append((name, size, has))
                continue
            dim = declared[name]
            if not dim.min <= size <= dim.max:
                raise InputError(f"{has}, but the library was built for {name} in {dim.min}..{dim.max}")
            sources.setdefault(name, f"input {tensor.name!r}")
            if sizes.setdefault(name, size) != size:
                raise InputError(f"{has}, but {name} is {sizes[name]} in {sources[name]}")
    for name, size, has in derived:
        _match_formula(signature, name, size, sizes, has)
    if unknown := [name for name in declared if name not in sizes]:
        raise InputError(f"no input's shape gives the size of dimension {unknown[0]!r}")
    return [sizes[name] for name in declared]


def _match_formula(signature: SignatureRecord, name: str, size: int, sizes: dict[str, int], has: str) -> None:
    """Checks a size such as `past + new`. A dimension that no other size has given is solved for."""
    formula = signature.formulas[name]
    unknown = [dim for dim in signature.dims if dim.name in dims_in(formula) and dim.name not in sizes]
    if not unknown:
        if (wanted := value_of(formula, sizes)) != size:
            raise InputError(f"{has}, but {name} is {wanted} by the other sizes")
        return
    dim, *others = unknown
    if others:
        raise InputError(f"{has}, which does not tell {dim.name} from {others[0].name}: fix one with --dim")
    fitting = (n for n in range(dim.min, dim.max + 1) if value_of(formula, sizes | {dim.name: n}) == size)
    if (found := next(fitting, None)) is None:
        raise InputError(f"{has}, but {name} is never {size} for {dim.name} in {dim.min}..{dim.max}")
    sizes[dim.name] = found
