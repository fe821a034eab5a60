"""Takes the error of a rounded mean out of a written-out variance, which is how ONNX files spell one.

sum((x - m)²)  ->  sum((x - m)²) - sum(x - m)² / n, where m is the mean of x

A mean that is a few bits off adds the square of that error, which is all that flat data would show.

It keeps the answer if nothing else reads the mean. In a written-out normalization the deviations have the
same error, and dividing them by a variance without it would magnify it.
"""

import numpy as np

from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Expr, apply, cast, index_value
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.transform import result_of
from doccc.passes.algebra.graph import Graph


def correct_variance(graph: Graph, nest: Nest) -> None:
    if nest.combiner is not Op.ADD or not (deviation := _squared_deviation(graph, nest)):
        return
    squares, missed = (
        graph.add(nest.axes, term, (nest,), over=nest.over)[nest.axes] for term in (nest.value, deviation)
    )
    # Where both overflow, their difference must be infinite and not NaN.
    excess = apply(Op.MIN, missed * (missed / _count(nest)), float(np.finfo(missed.dtype.numpy).max))
    graph.redefine(nest, apply(Op.MAX, squares - excess, 0))
    graph.remark(nest, "took the rounding error of the mean out of its variance")


def _squared_deviation(graph: Graph, nest: Nest) -> Expr | None:
    """The `x - m` whose squares the nest sums."""
    match nest.value:
        case Apply(Op.MUL, (Apply(Op.SUB, (x, mean)) as deviation, other)) if other is deviation:
            return deviation if x.dtype.is_float and _is_own_mean(graph, nest, x, mean) else None
    return None


def _is_own_mean(graph: Graph, nest: Nest, x: Expr, mean: Expr) -> bool:
    reader = nest
    if (stored := graph.producer(mean)) and not stored.combiner:
        if stored.axes != nest.axes or mean is not result_of(stored) or graph.readers(stored) != [nest]:
            return False
        reader, mean = stored, stored.value
    match mean:
        case Apply(Op.DIV, (read, count)) if count is _count(nest) and (total := graph.producer(read)):
            sums_x = total.combiner is Op.ADD and total.value is x
            has_same_axes = (total.axes, total.over) == (nest.axes, nest.over) and read is result_of(total)
            return sums_x and has_same_axes and graph.readers(total) == [reader]
    return False


def _count(nest: Nest) -> Expr:
    return cast(index_value(volume(nest.over)), nest.value.dtype)
