"""Walking and rewriting expression DAGs. Each node is visited once, and nothing recurses."""

from collections.abc import Callable, Iterable, Mapping

from doccc.ir.expr import (
    Apply,
    Expr,
    Gather,
    Holds,
    IndexValue,
    Load,
    Primitive,
    Update,
    apply,
    cast,
    holds,
    index_value,
    load,
    update,
)
from doccc.ir.index import Axis, Index, axes_of, substitute
from doccc.ir.operations import Op


def postorder(*roots: Expr) -> list[Expr]:
    """Every node under `roots`, operands first and from left to right."""
    done: dict[Expr, None] = {}
    stack = list(reversed(roots))
    while stack:
        waiting = [operand for operand in stack[-1].operands if operand not in done]
        if waiting:
            stack.extend(reversed(waiting))
        else:
            done[stack.pop()] = None
    return list(done)


def accesses(*roots: Expr) -> tuple[Load | Gather, ...]:
    return tuple(node for node in postorder(*roots) if isinstance(node, Load | Gather))


def indices_in(node: Expr) -> tuple[Index, ...]:
    """The indices that this node itself holds."""
    match node:
        case Load():
            return node.indices + node.guard
        case Gather():
            return node.indices
        case Holds():
            return node.guard
        case IndexValue():
            return (node.index,)
    return ()


def axes_in(*roots: Expr) -> frozenset[Axis]:
    return axes_of(*(index for node in postorder(*roots) for index in indices_in(node)))


def dependence(root: Expr) -> dict[Expr, frozenset[Axis]]:
    """The axes that each node depends on, operands first."""
    axes: dict[Expr, frozenset[Axis]] = {}
    for node in postorder(root):
        axes[node] = axes_of(*indices_in(node)).union(*(axes[operand] for operand in node.operands))
    return axes


def with_operands(node: Expr, operands: Iterable[Expr]) -> Expr:
    operands = tuple(operands)
    if operands == node.operands:
        return node
    if isinstance(node, Gather):
        return Gather(node.buffer, node.indices, node.dimension, node.step, node.limit, operands[0])
    if isinstance(node, Update):
        new, mask, *old = operands
        return update(old[0] if old else None, new, mask, node.combiner, node.collisions)
    if isinstance(node, Primitive):
        row, place = operands
        assert isinstance(row, Gather), "a primitive's operand stays in memory"
        return Primitive(node.function, row, place)
    assert isinstance(node, Apply)
    return cast(operands[0], node.dtype) if node.op is Op.CAST else apply(node.op, *operands)


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Applies `rule` to each node, after its operands. What the rule returns is not rewritten again."""
    results: dict[Expr, Expr] = {}
    for node in postorder(root):
        operands = tuple(results[operand] for operand in node.operands)
        rebuilt = with_operands(node, operands)
        # A node that folds away leaves what is already rewritten, as x / 1 leaves x.
        results[node] = rule(rebuilt) if rebuilt.operands == operands else rebuilt
    return results[root]


def replace_nodes(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    results: dict[Expr, Expr] = {}
    for node in postorder(root):
        rebuilt = replacements.get(node)
        results[node] = rebuilt or with_operands(node, (results[operand] for operand in node.operands))
    return results[root]


def map_indices(root: Expr, change: Callable[[Index], Index]) -> Expr:
    def rule(node: Expr) -> Expr:
        match node:
            case Load():
                return load(node.buffer, map(change, node.indices), map(change, node.guard), node.fill.value)
            case Gather():
                indices = tuple(map(change, node.indices))
                return Gather(node.buffer, indices, node.dimension, node.step, node.limit, node.position)
            case Holds():
                return holds(map(change, node.guard))
            case IndexValue():
                return index_value(change(node.index))
        return node

    return rewrite(root, rule)


def substitute_axes(root: Expr, mapping: Mapping[Axis, Index]) -> Expr:
    return map_indices(root, lambda index: substitute(index, mapping))
