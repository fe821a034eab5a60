"""Keeps quantized embedding tables small: only the rows that a gather fetches are dequantized."""

from dataclasses import replace

from doccc.ir.addressing import stride
from doccc.ir.expr import EveryPosition, Expr, Gather, Load, Space
from doccc.ir.folding import dequantizes, is_static
from doccc.ir.index import Axis, Quotient, axes_of, substitute
from doccc.ir.interpreter import fold
from doccc.ir.nests import Nest, merged_sources
from doccc.ir.program import Program
from doccc.ir.transform import Names
from doccc.ir.traversal import accesses, axes_in, replace_nodes, rewrite, substitute_axes


def gather_before_dequantizing(program: Program) -> Program:
    """A gather from a dequantized table becomes the dequantization of gathers from its codes and scales."""
    gathered = program.tables - program.updated
    nests = (nest for nest in program.nests if nest.buffer.name in gathered)
    tables = {nest.buffer.name: nest for nest in nests if dequantizes(nest, is_table=True)}
    if not tables:
        return program
    names, constants = Names(program), dict(program.constants)

    def rule(node: Expr) -> Expr:
        if not isinstance(node, Gather) or not (table := tables.get(node.buffer.name)):
            return node
        if not isinstance(node.position, EveryPosition) and (element := _from_parts(node, table)):
            return element
        if not is_static(table):
            return node
        # A larger library is better than dequantizing the whole table in every call.
        whole = replace(node.buffer, name=names.fresh("c"), space=Space.CONSTANT)
        constants[whole.name] = fold(table, constants)
        return Gather(whole, node.indices, node.dimension, node.step, node.limit, node.position)

    def with_parts(nest: Nest) -> Nest:
        used = [tables[read.buffer.name] for read in nest.reads if read.buffer.name in tables]
        return replace(nest, value=rewrite(nest.value, rule), sources=merged_sources((*used, nest)))

    return program.with_nests(list(map(with_parts, program.nests)), constants)


def _from_parts(gather: Gather, table: Nest) -> Expr | None:
    """What the gather fetches, if each part that differs from row to row can be gathered itself."""
    if gather.step != 1 or gather.indices[gather.dimension] != 0 or gather.buffer != table.buffer:
        return None
    row = Axis("gathered_row", gather.limit)
    point = dict(zip(table.axes, gather.indices, strict=True)) | {table.axes[gather.dimension]: row}
    element = substitute_axes(table.value, point)
    parts: dict[Expr, Expr] = {}
    for part in accesses(element):
        if isinstance(part, Load) and (fetched := _gathered(part, row, gather.position)):
            parts[part] = fetched
    element = replace_nodes(element, parts)
    return element if parts and row not in axes_in(element) else None


def _gathered(part: Load, row: Axis, position: Expr) -> Gather | None:
    dimensions = [dimension for dimension, index in enumerate(part.indices) if row in axes_of(index)]
    if len(dimensions) != 1 or part.guard:
        return None
    (dimension,) = dimensions
    index = part.indices[dimension]
    first = tuple(substitute(each, {row: 0}) for each in part.indices)
    if isinstance(step := stride(index, row), int) and step > 0:
        return Gather(part.buffer, first, dimension, step, row.extent, position)
    if isinstance(index, Quotient) and index.left is row and isinstance(index.right, int):
        return Gather(part.buffer, first, dimension, 1, part.buffer.shape[dimension], position / index.right)
    return None
