"""The nest that defines each tensor of a graph, and the values that follow from those at build time."""

from collections.abc import Callable, Iterable

import numpy as np

from doccc.frontend import limits, symbolic
from doccc.ir import folding, interpreter
from doccc.ir.expr import Const, Expr
from doccc.ir.index import upper
from doccc.ir.nests import Nest
from doccc.ir.types import Array


class Definitions:
    """Everything goes by its buffer's name.

    `arrays` are the constants and what has been folded so far. `elements` are those of the small tensors
    that have been found to be functions of the named dimensions.
    """

    def __init__(self, arrays: dict[str, Array]) -> None:
        self.nests: dict[str, Nest] = {}
        self.arrays = arrays
        self.elements: dict[str, list[Expr]] = {}
        self._foldable: set[str] = set()  # the constants, and the nests that the passes will turn into more
        self._weight_elements = 0

    def add_constant(self, name: str, array: Array) -> None:
        self.arrays[name] = array
        self._foldable.add(name)
        self._weight_elements += array.size

    def add_nest(self, nest: Nest) -> None:
        self.nests[nest.buffer.name] = nest
        self._limit_folding(nest)

    def forget(self, name: str) -> bool:
        """For a buffer that may be overwritten from now on. Says whether a nest had defined it."""
        if self.nests.pop(name, None) is None:
            return False
        self.arrays.pop(name, None)
        self.elements.pop(name, None)
        self._foldable.discard(name)
        return True

    def known(self, name: str) -> Array | None:
        """The buffer's values, if neither an input nor a named dimension changes them."""
        if name not in self.arrays:
            self._evaluate(name, symbolically=False)
        if name not in self.arrays:
            self._evaluate(name, symbolically=True)
        return self.arrays.get(name)

    def cone(self, names: Iterable[str], settled: Callable[[str], bool] = lambda _: False) -> list[Nest]:
        """The nests that `names` depend on, each after those that it reads."""
        done: dict[str, Nest] = {}
        stack = [name for name in names if name in self.nests]
        while stack:
            nest = self.nests[stack[-1]]
            reads = (read.buffer.name for read in nest.reads)
            waiting = [n for n in reads if n in self.nests and n not in done and not settled(n)]
            if waiting:
                stack += waiting
            else:
                done[stack.pop()] = nest
        return list(done.values())

    def _evaluate(self, name: str, symbolically: bool) -> None:
        """Works out the nests behind `name`, to arrays where it can, up to the first that it cannot."""
        cone = self.cone([name], lambda n: n in self.arrays or (symbolically and n in self.elements))
        reads = (read.buffer.name for nest in cone for read in nest.reads)
        if any(read not in self.nests and read not in self.arrays for read in reads):
            return
        for nest in cone:
            target = nest.buffer
            if folding.is_static(nest) and all(read.buffer.name in self.arrays for read in nest.reads):
                if not folding.is_affordable(nest):
                    raise limits.too_much_folding()
                self.arrays[target.name] = interpreter.fold(nest, self.arrays)
            elif symbolically and (found := symbolic.elements(nest, self.arrays, self.elements)):
                self.elements[target.name] = found
                values = [element.value for element in found if isinstance(element, Const)]
                if len(values) == len(found):
                    shape = tuple(map(upper, target.shape))
                    self.arrays[target.name] = np.array(values, target.dtype.numpy).reshape(shape)
            else:
                return

    def _limit_folding(self, nest: Nest) -> None:
        """Constants that are joined with each other again and again outgrow any memory."""
        if any(read.buffer.name not in self._foldable for read in nest.reads) or not folding.is_static(nest):
            return
        if nest.update and not nest.destination:
            return
        size = upper(nest.buffer.size)
        if size <= folding.LARGEST_GROWN_CONSTANT or not folding.grows(nest):
            self._foldable.add(nest.buffer.name)
            if size > self._weight_elements:
                limits.check_folded(size)
