"""About how often the nests run in a region that holds the user's own loops. Recipes and reports ask."""

from collections.abc import Iterable, Iterator, Mapping

from doccc.ir.addressing import extents
from doccc.ir.index import Axis, Index, maximum, product, substitute
from doccc.ir.nests import Nest
from doccc.ir.program import Loop, LoopKind, Stmt, nests_in


def usual_points(body: Iterable[Stmt], outer: Mapping[Axis, Index]) -> Iterator[tuple[Nest, Index]]:
    """Each nest with its points over all the loops around it, of which those outside the body are at `outer`.

    An extent that follows a loop counts as it is halfway through that, and a loop that the data end as one
    step.
    """
    for statement in body:
        if not isinstance(statement, Loop):
            for nest in nests_in([statement]):
                yield nest, product(maximum(substitute(size, outer), 1) for size in extents(nest.all_axes))
            continue
        extent = maximum(substitute(statement.axis.extent, outer), 1)
        steps = 1 if statement.kind in (LoopKind.CONDITIONAL, LoopKind.CHOSEN) else extent
        inside = {**outer, statement.axis: 0 if statement.kind is LoopKind.CONDITIONAL else extent // 2}
        yield from ((nest, steps * points) for nest, points in usual_points(statement.body, inside))
