"""Two rewrites for a CPU, which make loops of nests so that each core can keep sums of its own.

A large matrix that is summed both along its rows and down its columns, as in `(a @ x) @ a`, is read once, a
few rows at a time. A long scatter into a small array, such as a histogram, is shared out among the cores.
"""

from dataclasses import replace

from doccc.analysis.dependence import target_of
from doccc.analysis.liveness import fills, names_read, names_used, names_written
from doccc.ir.addressing import volume
from doccc.ir.expr import Load, const
from doccc.ir.imperative import Body, For, Statement
from doccc.ir.index import Axis, ceil_div, minimum, upper
from doccc.ir.nests import Nest
from doccc.ir.operations import identity
from doccc.ir.transform import may_fault, reindex
from doccc.passes.loops.reductions import spelled_out
from doccc.passes.loops.rewriting import Fresh

_LARGE_MATRIX = 1 << 21  # bytes, which a core's own cache does not hold
_LONGEST_ROW = 1 << 18  # bytes
_ROWS = 4
_MOST_BETWEEN = 3  # statements between the two reductions
_SMALLEST_SHARE = 256  # points of a scatter for each element of its destination


def scatter_as_loop(nest: Statement, fresh: Fresh) -> For | None:
    if not (isinstance(nest, Nest) and nest.scatter and nest.scatter.combiner and len(nest.axes) == 1):
        return None
    (axis,) = nest.axes
    if upper(axis.extent) < _SMALLEST_SHARE * upper(target_of(nest).buffer.size):
        return None
    counter = fresh.counter(axis.extent)
    return For(counter, axis.extent, (reindex(nest, {axis: counter}, (), ()),))


def in_one_sweep(body: Body, position: int, fresh: Fresh) -> tuple[range, Body, For, Body] | None:
    """The statements from `position` that give way, and the loop over the rows with what goes around it."""
    first = body[position]
    if not (isinstance(first, Nest) and (matrix := _matrix_of(first))):
        return None
    for stop in range(position + 2, min(position + 2 + _MOST_BETWEEN, len(body)) + 1):
        last = body[stop - 1]
        if not (isinstance(last, Nest) and (other := _matrix_of(last)) and other.buffer == matrix.buffer):
            continue
        rows = {first: matrix.indices[0], last: other.indices[0]}
        axes = {nest: axis for nest, axis in rows.items() if isinstance(axis, Axis)}
        if sum(axis in nest.over for nest, axis in axes.items()) == 1:
            found = _sorted_out(body[position:stop], axes)
            return found and (range(position, stop), *_swept(*found, fresh))
    return None


def _matrix_of(nest: Nest) -> Load | None:
    """The whole matrix that the nest reduces to a vector."""
    if len(nest.axes) != 1 or len(nest.over) != 1 or not fills(nest) or may_fault(nest):
        return None
    whole = (
        read
        for read in nest.reads
        if isinstance(read, Load) and read.indices in (nest.all_axes, nest.all_axes[::-1])
    )
    large = (
        read
        for read in whole
        if read.buffer.size == volume(nest.all_axes) and read.buffer.most_bytes >= _LARGE_MATRIX
    )
    return next(
        (read for read in large if upper(read.buffer.shape[1]) * read.dtype.size <= _LONGEST_ROW), None
    )


def _conflict(first: Body, second: Body) -> bool:
    return bool(names_written(first) & names_used(second) or names_read(first) & names_written(second))


def _sorted_out(body: Body, rows: dict[Nest, Axis]) -> tuple[Body, dict[Nest, Axis], Body] | None:
    """What can go before the loop, the nests in it with their rows' axes, and what must wait for its end."""
    before: Body = ()
    after: Body = ()
    inside: dict[Nest, Axis] = {}
    extent = next(iter(rows.values())).extent
    for statement in body:
        if not isinstance(statement, Nest):
            return None
        is_row_map = (
            len(statement.all_axes) == 1 and not statement.scatter and volume(statement.axes) == extent
        )
        axis = rows.get(statement) or (statement.axes[0] if is_row_map and statement.axes else None)
        if statement not in rows and not _conflict((*inside, *after), (statement,)):
            before += (statement,)
        elif axis and not _conflict(after, (statement,)) and _keeps_to_rows({**inside, statement: axis}):
            inside[statement] = axis
        elif statement in rows:
            return None
        else:
            after += (statement,)
    return before, inside, after


def _keeps_to_rows(nests: dict[Nest, Axis]) -> bool:
    """Whether each touches only its row's element of what they write, and none reads the columns' sums."""
    written = names_written(nests)
    for nest, axis in nests.items():
        accesses = nest.reads if axis in nest.over else (nest, *nest.reads)
        own = [access for access in accesses if access.buffer.name in written]
        sums = {other.buffer.name for other, row in nests.items() if row in other.over}
        if any(not isinstance(a, Nest | Load) or a.indices != (axis,) or a.buffer.name in sums for a in own):
            return False
    return True


def _swept(before: Body, inside: dict[Nest, Axis], after: Body, fresh: Fresh) -> tuple[Body, For, Body]:
    height = next(iter(inside.values())).extent
    block = fresh.counter(ceil_div(height, _ROWS))
    body: list[Statement] = []
    for nest, axis in inside.items():
        row = Axis(axis.name, minimum(_ROWS, height - block * _ROWS))
        axes, over = ([row if own is axis else own for own in each] for each in (nest.axes, nest.over))
        part = reindex(nest, {axis: block * _ROWS + row}, axes, over)
        if nest.combiner and axis in nest.over:
            start = const(identity(nest.combiner, nest.value.dtype), nest.value.dtype)
            before += (Nest(nest.axes, nest.buffer, nest.indices, start, sources=nest.sources),)
            part = replace(part, accumulates=True)
        body += spelled_out(part, fresh)
    return before, For(block, ceil_div(height, _ROWS), tuple(body)), after
