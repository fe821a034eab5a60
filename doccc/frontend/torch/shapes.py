"""Turns the symbolic sizes of `torch.export` into indices over named dimensions."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch

from doccc.errors import InputError
from doccc.frontend import ports
from doccc.frontend.sizes import Shape, require
from doccc.frontend.torch.guards import SMALLEST_TRACED
from doccc.ir.index import Dim, Index, bounds, maximum, minimum, product, total
from doccc.options import ImportOptions

_ARITHMETIC = ("Add", "Mul", "Max", "Min", "FloorDiv", "CleanDiv", "Mod", "PythonMod", "Pow", "PowByNatural")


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
        self._limits = {symbol: _limits(ranges[symbol]) for symbol in names}
        for symbol, (low, high) in self._limits.items():
            if high is not None:
                wanted.setdefault(names[symbol], (max(low, 1), high))
        if missing := [name for name in names.values() if name not in wanted]:
            raise ports.open_dimensions(missing)
        self._names = names
        self._values = {symbol: ports.dimension(name, *wanted[name]) for symbol, name in names.items()}
        for name, shape in options.shapes.items():
            own = list(inputs[name].shape)
            require(
                self.shape(own) == tuple(shape),
                f"{name!r} was exported as {own}, so it cannot be {list(shape)}",
            )

    def check_ranges(self, tied: Callable[[Index], Index]) -> None:
        """Refuses sizes that the program was not exported for."""
        for symbol, (low, high) in self._limits.items():
            size = tied(self._values[symbol])
            least, most = bounds(size)
            # The least of a sum was worked out from the least traced size of each part.
            is_sum = not isinstance(size, int | Dim)
            if (least < low and not is_sum) or (high is not None and most > high):
                raise InputError(
                    f"{self._names[symbol]!r} was exported for {low}..{high or ''}, not {least}..{most}"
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
        if kind not in _ARITHMETIC:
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


def _limits(exported: Any) -> tuple[int, int | None]:
    low = int(exported.lower) if exported.lower > SMALLEST_TRACED else 0
    return low, None if type(exported.upper).__name__ == "IntInfinity" else int(exported.upper)
