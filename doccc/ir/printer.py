"""The IR as text. It is Python's syntax, so editors colour it and `parser` reads it back with `ast`.

    x = memory(f32[8, 16])
    w = constant(f32[16, 4])
    y = memory(f32[8, 4])
    with region():
        for i, j, k in grid(8, 4, 16):
            y[i, j] = sum(x[i, k] * w[k, j], over=[k])

A buffer is declared before its first use, and again wherever it is viewed in another shape. Regions may
stand under `with repeat(counter, count):`, `with stream(counter, count):` and `if scalar:`, and beside
`define(dimension, scalar)`. `require(test, text)` is a condition on the caller's dimensions.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from doccc.ir.addressing import Guard, extents
from doccc.ir.conditions import Condition
from doccc.ir.control import Block, Branch, Define, Repeat, Step, Stream, scalar_of
from doccc.ir.expr import Apply, Buffer, Const, Expr, Gather, Holds, IndexValue, Load
from doccc.ir.index import Dim, Index
from doccc.ir.operations import Op
from doccc.ir.program import Loop, Nest, Program, Region, Stmt, Tile
from doccc.ir.traversal import postorder

IR_VERSION = 1
"""Of the text form. Tuning stores keep such text, so every later parser must still read it."""

INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}
REDUCTIONS = {Op.ADD: "sum", Op.MUL: "product", Op.MAX: "largest", Op.MIN: "smallest"}
_LONGEST_OPERAND = 70


def program_text(program: Program) -> str:
    signature = program.signature
    lines = dim_declarations(signature.dims, signature.inner_dims)
    lines.extend(map(_condition, signature.conditions))
    declared: dict[str, Buffer] = {}
    for role, ports in (("input", signature.inputs), ("output", signature.outputs)):
        for port in ports:
            lines.append(f"{port.storage} = {role}({port.name!r}, {_type(port.buffer)})")
            declared[port.storage] = port.buffer
    for subview in program.subviews:
        lines.extend(_declarations([subview.base], declared))
        lines.append(
            f"{subview.buffer.name} = subview({_type(subview.buffer)}, {subview.base.name}, {subview.offset})"
        )
        declared[subview.buffer.name] = subview.buffer
    lines.extend(_steps(program.steps, program, declared))
    return "\n".join(lines) + "\n"


def dim_declarations(dims: Iterable[Dim], inner_dims: Iterable[Dim] = ()) -> list[str]:
    roles = (("dim", dims), ("inner_dim", inner_dims))
    return [f"{role}({dim.name!r}, {dim.low}, {dim.high})" for role, own in roles for dim in own]


def _condition(condition: Condition) -> str:
    texts: dict[Expr, str] = {}
    for node in postorder(condition.test):
        texts[node] = _expression(node, texts)
    return f"require({texts[condition.test]}, {condition.text!r})"


def _steps(steps: Iterable[Step], program: Program, declared: dict[str, Buffer]) -> Iterator[str]:
    def indented(body: tuple[Step, ...]) -> Iterator[str]:
        return _indented(_steps(body, program, declared) if body else ["pass"])

    for step in steps:
        yield from _declarations(filter(None, [scalar_of(step)]), declared)
        match step:
            case Block(regions):
                for region in (program.regions[position] for position in regions):
                    yield ""
                    if region.sources:
                        yield "# " + ", ".join(repr(source.name) for source in region.sources)
                    yield from _region(region, declared)
            case Stream(counter, count, body, parts=parts):
                yield f"with stream({counter}, {count}{''.join(f', {name}={n}' for name, n in parts)}):"
                yield from indented(body)
            case Repeat(counter, count, body, condition, trips):
                options = f", condition={condition.name}" if condition else ""
                options += f", trips={trips}" if trips else ""
                yield f"with repeat({counter}, {count}{options}):"
                yield from indented(body)
            case Branch(condition, then, otherwise):
                yield f"if {condition.name}:"
                yield from indented(then)
                yield "else:"
                yield from indented(otherwise)
            case Define(dim, scalar):
                yield f"define({dim}, {scalar.name})"


def region_text(region: Region) -> str:
    return "\n".join(_region(region, {})) + "\n"


def _region(region: Region, declared: dict[str, Buffer]) -> Iterator[str]:
    yield from _declarations(region.parameters, declared)
    yield "with region():"
    yield from _indented(_declarations((b for b in region.buffers if b.is_private), declared))
    yield from _indented(_statements(region.body, declared))


def _declarations(buffers: Iterable[Buffer], declared: dict[str, Buffer]) -> Iterator[str]:
    for buffer in buffers:
        if declared.get(buffer.name) != buffer:
            declared[buffer.name] = buffer
            yield f"{buffer.name} = {buffer.space.value}({_type(buffer)})"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (line and "    " + line for line in lines)


def _statements(body: Iterable[Stmt], declared: dict[str, Buffer]) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, Loop):
            flag = ""
            if statement.only_if:
                yield from _declarations([statement.only_if.buffer], declared)
                flag = f", only_if={_expression(statement.only_if, {})}"
            yield f"for {statement.axis} in {statement.kind.value}({statement.axis.extent}{flag}):"
            yield from _indented(_statements(statement.body, declared))
        elif isinstance(statement, Tile):
            arguments = "".join(f", {name}={list(indices)}" for name, indices in statement.arguments)
            yield f"with tile({statement.instruction!r}{arguments}):"
            yield from _indented(_statements([statement.nest], declared))
        else:
            yield from _declarations((access.buffer for access in (*statement.reads, statement)), declared)
            sizes = ", ".join(map(str, extents(statement.all_axes)))
            yield f"for {_list(statement.all_axes)} in grid({sizes}):"
            if statement.guard:
                yield f"    if {_guard(statement.guard)}:"
            yield from _indented(_indented(_store(statement)) if statement.guard else _store(statement))


def _store(nest: Nest) -> Iterator[str]:
    nodes = postorder(nest.value)
    uses = Counter(operand for node in nodes for operand in node.operands)
    texts: dict[Expr, str] = {}
    named = 0
    for node in nodes:
        text = _expression(node, texts)
        is_shared = uses[node] > 1 and not isinstance(node, Const)
        if is_shared or (uses[node] and len(text) > _LONGEST_OPERAND):
            yield f"_{named} = {text}"
            text, named = f"_{named}", named + 1
        texts[node] = text
    value = texts[nest.value]
    if nest.combiner:
        options = f", multiply={nest.multiply}" if nest.multiply else ""
        options += ", allows_tf32=True" if nest.allows_tf32 else ""
        options += ", accumulates=True" if nest.accumulates else ""
        value = f"{REDUCTIONS[nest.combiner]}({value}, over=[{', '.join(map(str, nest.over))}]{options})"
    yield f"{nest.buffer.name}[{_list(nest.indices)}] = {value}"


def _expression(node: Expr, texts: dict[Expr, str]) -> str:
    match node:
        case Const(value=value):
            return f"{node.dtype}({value!r})"
        case IndexValue(index=index):
            return f"index({index})"
        case Holds(guard=guard):
            return f"holds({_guard(guard)})"
        case Load():
            access = f"{node.buffer.name}[{_list(node.indices)}]"
            return f"({access} if {_guard(node.guard)} else {node.fill.value!r})" if node.guard else access
        case Gather():
            options = f"dimension={node.dimension}, step={node.step}, limit={node.limit}"
            return f"gather({node.buffer.name}[{_list(node.indices)}], {texts[node.position]}, {options})"
        case Apply(op=op) if op in INFIX:
            return f" {INFIX[op]} ".join(_grouped(operand, texts) for operand in node.operands)
    assert isinstance(node, Apply)
    function = node.dtype.value if node.op is Op.CAST else node.op.value
    return f"{function}({', '.join(texts[operand] for operand in node.operands)})"


def _grouped(node: Expr, texts: dict[Expr, str]) -> str:
    is_infix = isinstance(node, Apply) and node.op in INFIX and not texts[node].isidentifier()
    return f"({texts[node]})" if is_infix else texts[node]


def _guard(guard: Guard) -> str:
    return " and ".join(f"{condition} >= 0" for condition in guard)


def _list(indices: Iterable[Index]) -> str:
    return ", ".join(map(str, indices)) or "()"


def _type(buffer: Buffer) -> str:
    return f"{buffer.dtype}[{_list(buffer.shape)}]"
