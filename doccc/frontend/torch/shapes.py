"""Turns the symbolic sizes of `torch.export` into indices over named dimensions."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch

from doccc.errors import InputError
from doccc.frontend import ports
from doccc.frontend.graph import Graph
from doccc.frontend.sizes import Shape, require, text
from doccc.ir.addressing import dims_in, evaluate
from doccc.ir.expr import holds
from doccc.ir.index import Dim, Index, bounds, maximum, minimum, product, total
from doccc.options import ImportOptions

_ARITHMETIC = ("Add", "Mul", "Max", "Min", "FloorDiv", "CleanDiv", "Mod", "PythonMod", "Pow", "PowByNatural")

# Tracing takes each size to be at least this, and records no guard for a branch such as `if size > 1`.
SMALLEST_TRACED = 2
_ALLOWING_LESS = "; if the model is the same for smaller sizes, export it with torch.export.Dim(NAME, min=1)"


class Symbols:
    """The program's symbols. With no `--dim`, a bounded one keeps the range that it was exported with.

    Each has the name of its `Dim`. One that has none, or that the user names by its first place, is called
    `INPUT_AXIS` after that place.
    """

    def __init__(self, inputs: Mapping[str, Any], ranges: Mapping[Any, Any], options: ImportOptions) -> None:
        names, own_names = _places(inputs), _dim_names(inputs)
        for symbol, place in names.items():
            if symbol in own_names and (options.range_of(own_names[symbol]) or not options.range_of(place)):
                names[symbol] = own_names[symbol]
        repeats = [place for place in _all_places(inputs) if options.range_of(place)]
        options = ports.known_options(options, [*names.values(), *repeats], list(inputs))
        wanted = {name: sizes[:2] for name in names.values() if (sizes := options.range_of(name))}
        for name, shape in options.shapes.items():
            for size, fixed in zip(inputs[name].shape, shape, strict=False):
                if isinstance(size, torch.SymInt) and size.node.expr in names:
                    wanted.setdefault(names[size.node.expr], (fixed, fixed))
        given = set(wanted)
        self._limits = {size: _limits(ranges[size]) for size in ranges if size.free_symbols <= names.keys()}
        for symbol, name in names.items():
            low, high = self._limits[symbol]
            if high is not None:
                wanted.setdefault(name, (max(low, 1), high))
        if missing := [name for name in names.values() if name not in wanted]:
            raise ports.open_dimensions(missing)
        self.names = names
        # Dim.DYNAMIC and Dim.AUTO start at two whatever the model allows, so there the user's range counts.
        self._vouched = {symbol for symbol, name in names.items() if name in given} - own_names.keys()
        self._asked = {symbol: ports.dimension(name, *wanted[name]) for symbol, name in names.items()}
        self._values = {symbol: self._narrowed(symbol) for symbol in names}
        for name, shape in options.shapes.items():
            own = list(inputs[name].shape)
            require(
                self.shape(own) == tuple(shape),
                f"{name!r} was exported as {own}, so it cannot be {list(shape)}",
            )

    def _narrowed(self, symbol: Any) -> Index:
        """The dimension without the sizes that it was not exported for, at which operators may be invalid.

        The least traced size is left to a condition, whose error can tell how to allow less.
        """
        name, (low, high) = self.names[symbol], self._limits[symbol]
        least, most = bounds(self._asked[symbol])
        complaint = f"{name!r} was exported for {low}..{high or ''}, not {least}..{most}"
        least = max(least, low) if low > SMALLEST_TRACED else least
        most = most if high is None else min(most, high)
        require(least <= most, complaint)
        return ports.dimension(name, least, most)

    def require_ranges(self, graph: Graph) -> None:
        """Holds each call to the sizes that the program was exported for."""
        for symbol, name in self.names.items():
            if self._values[symbol] != self._asked[symbol]:
                least, most = bounds(self._values[symbol])
                graph.remark(f"{name} is narrowed to {least}..{most}, since it was exported for no more")
        for formula, (low, high) in self._limits.items():
            size = graph.unified(self.index(formula))
            name = self.names.get(formula) or text(size)
            exported = f"torch.export assumed that {name} is"
            if high is not None:
                graph.require(holds([high - size]), f"{exported} at most {high}")
            is_waived = low == SMALLEST_TRACED and formula in self._vouched
            if not (is_waived or self._follows_from_tracing(low, formula, size)):
                remedy = _ALLOWING_LESS if low == SMALLEST_TRACED else ""
                graph.require(holds([size - low]), f"{exported} at least {low}{remedy}")

    def _follows_from_tracing(self, low: int, formula: Any, size: Index) -> bool:
        """Whether `low` bounds a size such as `past + new` only because its parts were traced from 2 up.

        The parts' own ranges then decide. `size` is the `formula`, or what that is unified with.
        """
        if not formula.is_Symbol:
            return bool(low <= formula.subs(dict.fromkeys(self.names, SMALLEST_TRACED)))
        if isinstance(size, int | Dim):
            return False
        return bool(low <= evaluate(size, dict.fromkeys(dims_in(size), SMALLEST_TRACED)))

    @property
    def sizes(self) -> list[Index]:
        return list(self._values.values())

    def shape(self, sizes: Any) -> Shape:
        return tuple(map(self.size, sizes))

    def size(self, size: Any) -> Index:
        return self.index(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def index(self, formula: Any) -> Index:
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
        operands = [self.index(argument) for argument in formula.args]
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


def _all_places(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Each open size of the inputs, by its `INPUT_AXIS`."""
    sizes = {f"{name}_{axis}": size for name, x in inputs.items() for axis, size in enumerate(x.shape)}
    return {place: size for place, size in sizes.items() if isinstance(size, torch.SymInt)}


def _places(inputs: Mapping[str, Any]) -> dict[Any, str]:
    """The first place of each symbol."""
    places: dict[Any, str] = {}
    for place, size in _all_places(inputs).items():
        for symbol in sorted(size.node.expr.free_symbols, key=str):
            places.setdefault(symbol, place)
    return places


def _dim_names(inputs: Mapping[str, Any]) -> dict[Any, str]:
    """The symbols that were exported with a named Dim, whose range is the user's. A saved file has none."""
    environments = {size.node.shape_env for size in _all_places(inputs).values()}
    names = ((each, *pair) for each in environments for pair in each.source_name_to_debug_name.items())
    return {each.source_to_var.get(source): name for each, source, name in names}


def _limits(exported: Any) -> tuple[int, int | None]:
    is_bounded = type(exported.upper).__name__ != "IntInfinity"
    return int(max(exported.lower, 0)), int(exported.upper) if is_bounded else None
