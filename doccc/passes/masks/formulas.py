"""Recovers formulas of positions from the buffers in which a model keeps them.

Libraries build a mask from tensors of positions, which they index, compare and sum up. With fixed sizes those
are constants by now. Neither form tells a recipe which keys are hidden, and a formula does.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from doccc.analysis.softmax_chains import logit_sources
from doccc.ir.addressing import dims_in, extents, volume, within
from doccc.ir.expr import Expr, Gather, IndexValue, Load, Primitive, Space, cast, const, index_value
from doccc.ir.index import Axis, Index, total, upper
from doccc.ir.interpreter import fold
from doccc.ir.nests import Nest
from doccc.ir.primitives import RowFunction
from doccc.ir.program import Program
from doccc.ir.transform import define, guarded, indices_of, inlined, may_fault
from doccc.ir.traversal import axes_in, postorder, rewrite, substitute_axes
from doccc.ir.types import Array
from doccc.passes.masks.positions import LARGEST_POSITION, restated

_LARGEST_FORMULA = 32  # operations
_MOST_TRIED_POSITIONS = 1 << 20


class Formulas:
    """Of the integers and booleans that reach a softmax."""

    def __init__(self, program: Program, constants: Mapping[str, Array]) -> None:
        self._constants = constants
        self._nests: dict[str, Nest] = {}
        sources = logit_sources(program)
        for nest in program.nests:
            if nest.buffer.name in sources and not (nest.combiner or nest.buffer.dtype.is_float):
                formula = replace(nest, value=self.applied(nest.value))
                is_pure = nest.indices == nest.axes and not (formula.reads or may_fault(formula))
                if is_pure and len(postorder(formula.value)) <= _LARGEST_FORMULA:
                    self._nests[nest.buffer.name] = replace(formula, value=_if_uniform(formula))

    def applied(self, value: Expr) -> Expr:
        """`value` with formulas in place of loads, and its arithmetic on positions in the index algebra."""
        return rewrite(value, self._rule)

    def _rule(self, node: Expr) -> Expr:
        match node:
            case Gather(position=IndexValue(position)) if not within([position], [node.limit]):
                indices = list(node.indices)
                indices[node.dimension] += position * node.step
                return self._rule(node.buffer[indices])
            case Primitive(RowFunction.CUMSUM, row) if terms := self._nests.get(row.buffer.name):
                return terms.value if terms.value is const(0, node.dtype) else node
            case Load(buffer) if buffer.name in self._nests and self._nests[buffer.name].buffer == buffer:
                return self.applied(inlined(self._nests[buffer.name], node))
            case Load(buffer) if buffer.space is Space.CONSTANT and buffer.dtype.is_integer:
                array = self._constants[buffer.name].reshape([upper(size) for size in buffer.shape])
                if (index := _formula_of(array, node.indices)) is not None:
                    return guarded(cast(index_value(index), node.dtype), node.guard, node.fill.value)
        return restated(node)


def _formula_of(array: Array, indices: tuple[Index, ...]) -> Index | None:
    """The array's element, if it rises evenly along each dimension, in steps of one or more positions."""
    if not array.size or max(int(array.max()), -int(array.min())) > LARGEST_POSITION:
        return None
    offsets = array.astype(np.int64) - int(array.flat[0])
    terms: list[Index] = [int(array.flat[0])]
    for dimension, index in enumerate(indices):
        lines = np.moveaxis(offsets, dimension, -1)  # a view
        first = lines[(0,) * (array.ndim - 1)]
        if run := int(np.argmax(first != 0)):
            slope = int(first[run])
            terms.append(index // run * slope)
            lines -= np.arange(len(first)) // run * slope
    return None if offsets.any() else total(terms)


def _if_uniform(formula: Nest) -> Expr:
    """A number in place of a formula of one position, if that is its value at every position."""
    axes, value = tuple(axes_in(formula.value)), formula.value
    if (
        len(axes) != 1
        or dims_in(*indices_of(formula))
        or not 0 < upper(volume(axes)) <= _MOST_TRIED_POSITIONS
    ):
        return value
    everywhere = Axis("position", upper(*extents(axes)))
    values = fold(define("values", [everywhere], substitute_axes(value, {axes[0]: everywhere})), {})
    return const(values[0].item(), value.dtype) if (values == values[0]).all() else value
