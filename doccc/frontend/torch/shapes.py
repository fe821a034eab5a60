"""Turns the symbolic sizes of `torch.export` into indices over named dimensions."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch

from doccc.errors import InputError
from doccc.frontend import ports
from doccc.frontend.sizes import Shape, require
from doccc.ir.index import Index, maximum, minimum, product, total
from doccc.options import ImportOptions


class Symbols:
    """The program's symbols. `torch.export` keeps no names, so each is `INPUT_AXIS`, after its first place.

    With no `--dim`, a bounded one keeps the range that it was exported with.
    """

    def __init__(self, inputs: Mapping[str, Any], ranges: Mapping[Any, Any], options: ImportOptions) -> None:
        names: dict[Any, str] = {}
        for name, tensor in inputs.items():
            for axis, size in enumerate(tensor.shape):
                for symbol in (
                    sorted(size.node.expr.free_symbols, key=str) if isinstance(size, torch.SymInt) else ()
                ):
                    names.setdefault(symbol, f"{name}_{axis}")
        ports.check_known(options, list(names.values()), list(inputs))
        wanted = dict(options.dims)
        for name, shape in options.shapes.items():
            for size, given in zip(inputs[name].shape, shape, strict=False):
                if isinstance(size, torch.SymInt) and size.node.expr in names:
                    wanted.setdefault(names[size.node.expr], (given, given))
        limits = {name: _limits(ranges[symbol]) for symbol, name in names.items()}
        if missing := [name for name, (_, high) in limits.items() if high is None and name not in wanted]:
            raise ports.open_dimensions(missing)
        self._values = {
            symbol: _dimension(name, limits[name], wanted.get(name)) for symbol, name in names.items()
        }
        for name, shape in options.shapes.items():
            own = list(inputs[name].shape)
            require(
                self.shape(own) == tuple(shape),
                f"{name!r} was exported as {own}, so it cannot be {list(shape)}",
            )

    def shape(self, sizes: Any) -> Shape:
        return tuple(map(self.size, sizes))

    def size(self, size: Any) -> Index:
        return self._index(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def _index(self, formula: Any) -> Index:
        if formula.is_Integer:
            return int(formula)
        if formula in self._values:
            return self._values[formula]
        if formula.is_Symbol:
            raise InputError("a size depends on the data")
        kind = type(formula).__name__
        if kind not in (
            "Add",
            "Mul",
            "Max",
            "Min",
            "FloorDiv",
            "CleanDiv",
            "Mod",
            "PythonMod",
            "Pow",
            "PowByNatural",
        ):
            raise InputError(
                f"the size {formula} is not integer arithmetic; fix its dimensions with --dim NAME=N"
            )
        operands = [self._index(argument) for argument in formula.args]
        match kind, operands:
            case "Add", _:
                return total(operands)
            case "Max" | "Min", _:
                return reduce(maximum if kind == "Max" else minimum, operands)
            case "FloorDiv" | "CleanDiv", [a, b]:
                return a // b
            case "Mod" | "PythonMod", [a, b]:
                return a % b
            case "Pow" | "PowByNatural", [a, int(exponent)] if exponent >= 0:
                return product([a] * exponent)
        require(kind == "Mul", f"the size {formula} is not a polynomial")
        return product(operands)


def _limits(bounds: Any) -> tuple[int, int | None]:
    return int(bounds.lower), int(bounds.upper) if type(bounds.upper).__name__ != "IntInfinity" else None


def _dimension(name: str, limits: tuple[int, int | None], wanted: tuple[int, int] | None) -> Index:
    # Tracing assumes that a size is at least 2, but its result holds for 0 and 1 as well.
    low, high = limits[0] if limits[0] > 2 else 0, limits[1]
    if wanted is None:
        assert high is not None
        return ports.dimension(name, max(low, 1), high)
    inside = low <= wanted[0] and (high is None or wanted[1] <= high)
    require(
        inside,
        f"{name!r} was exported for {low}..{high or ''}, which does not cover {wanted[0]}..{wanted[1]}",
    )
    return ports.dimension(name, *wanted)
