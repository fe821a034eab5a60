"""Expressions and stores, one element at a time."""

from doccc.backend_cpu.emit.scope import Scope
from doccc.codegen.c_text import C_TYPES, c_const
from doccc.ir.addressing import ravel
from doccc.ir.expr import Apply, Buffer, Const, Expr, Gather, Holds, IndexValue, Load
from doccc.ir.index import Index, is_nonnegative, product
from doccc.ir.traversal import dependence
from doccc.ir.types import DType


def scalar(scope: Scope, root: Expr) -> str:
    names: dict[Expr, str] = {}
    for node, axes in dependence(root).items():
        home = scope.home(axes)
        if isinstance(node, Const):
            home.known[node] = c_const(node)
        elif node not in home.known:
            text = _computed(home, node, [names[operand] for operand in node.operands])
            home.known[node] = home.define(text, f"const {C_TYPES[node.dtype]}")
        names[node] = home.known[node]
    return names[root]


def element(scope: Scope, buffer: Buffer, indices: tuple[Index, ...]) -> str:
    return f"{buffer.name}[{scope.index(ravel(indices, buffer.shape))}]"


def widened(text: str, stored: DType) -> str:
    return text if stored is stored.value_type and stored is not DType.BOOL else f"doccc::widen({text})"


def narrowed(text: str, stored: DType) -> str:
    return text if stored is stored.value_type else f"doccc::to_{stored}({text})"


def gather_offset(scope: Scope, node: Gather, position: str) -> str:
    step = node.step * product(node.buffer.shape[node.dimension + 1 :])
    checked = f"doccc::checked({position}, {scope.index(node.limit)}, {scope.fault_words.address(node)})"
    return f"{scope.index(ravel(node.indices, node.buffer.shape))} + {checked} * ({scope.index(step)})"


def _computed(scope: Scope, node: Expr, operands: list[str]) -> str:
    match node:
        case IndexValue():
            return scope.index(node.index)
        case Holds():
            return scope.guard(node.guard)
        case Load():
            value = widened(element(scope, node.buffer, node.indices), node.buffer.dtype)
            return f"{scope.guard(node.guard)} ? {value} : {c_const(node.fill)}" if node.guard else value
        case Gather():
            value = widened(
                f"{node.buffer.name}[{gather_offset(scope, node, operands[0])}]", node.buffer.dtype
            )
            if not _may_be_empty(node):
                return value
            # An empty table has no element to stand in for a bad index.
            refusal = f"doccc::checked(0, 0, {scope.fault_words.address(node)})"
            return f"{scope.index(node.limit)} > 0 ? {value} : {refusal}"
    assert isinstance(node, Apply)
    return scope.fault_words.call(node, operands)


def _may_be_empty(node: Gather) -> bool:
    return not is_nonnegative(node.limit - 1)
