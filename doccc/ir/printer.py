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

`y[i + 3] = update(x[i + 3], v[i])` says that y is x, but for those elements. With a gather in the place of
`x[i + 3]` it is a scatter. `mutable(y)` lets several regions write y, once the updates are done in place.
After `imperative()`, any nest may store to any part of any buffer.

`cumsum(gather(x[i, 0, j], every(), ...), index(k))` is element k of a primitive of a whole row.

A scheduled region also declares its matrix instructions, which `with tile(...):` then names. In a copy by
TMA, `y, x = unravel(position, 56, 56)` gives a coordinate: axes of those extents, at a flat position.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields
from enum import Enum

from doccc.ir.addressing import Guard, extents
from doccc.ir.conditions import Condition
from doccc.ir.control import Block, Branch, Define, Repeat, Step, Stream, scalar_of
from doccc.ir.expr import (
    Apply,
    Buffer,
    Collisions,
    Const,
    EveryPosition,
    Expr,
    Gather,
    Holds,
    IndexValue,
    Load,
    Primitive,
    Update,
)
from doccc.ir.index import Dim, Index
from doccc.ir.instructions import MatrixInstruction
from doccc.ir.nests import Nest
from doccc.ir.operations import Op
from doccc.ir.program import Coordinate, Loop, Program, Region, Stmt, Tile
from doccc.ir.signature import Port, Role
from doccc.ir.threads import ThreadLayout
from doccc.ir.traversal import postorder

IR_VERSION = 1
"""Of the text form. Tuning stores keep such text, so every later parser must still read it."""

INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}
REDUCTIONS = {Op.ADD: "sum", Op.MUL: "product", Op.MAX: "largest", Op.MIN: "smallest"}
_LONGEST_OPERAND = 70


def _port_keywords(port: Port) -> str:
    keywords = [f"role={port.role.value}"] * (port.role is not Role.READ)
    if growth := port.growth:
        keywords.append(f"growth=({growth.axis}, {growth.length}, {growth.next})")
    if port.replaces:
        keywords.append(f"replaces={port.replaces}")
    return "".join(f", {keyword}" for keyword in keywords)


def program_text(program: Program) -> str:
    signature = program.signature
    lines = dim_declarations(signature.dims, signature.inner_dims)
    lines.extend(map(_condition, signature.conditions))
    declared: dict[str, Buffer] = {}
    for role, ports in (("input", signature.inputs), ("output", signature.outputs)):
        for port in ports:
            lines.append(
                f"{port.storage} = {role}({port.name!r}, {_type(port.buffer)}{_port_keywords(port)})"
            )
            declared[port.storage] = port.buffer
    for subview in program.subviews:
        lines.extend(_declarations([subview.base], declared))
        lines.append(
            f"{subview.buffer.name} = subview({_type(subview.buffer)}, {subview.base.name}, {subview.offset})"
        )
        declared[subview.buffer.name] = subview.buffer
    if program.is_imperative:
        lines.append("imperative()")
    elif program.mutable:
        lines.append(f"mutable({', '.join(sorted(program.mutable))})")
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
    for instruction in dict.fromkeys(_instructions_in(region.body)):
        yield f"    {instruction.label} = instruction({_record(instruction)})"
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
            yield from _loop(statement, declared)
        elif isinstance(statement, Tile):
            yield from _tile(statement, declared)
        else:
            yield from _nest(statement, declared)


def _loop(loop: Loop, declared: dict[str, Buffer]) -> Iterator[str]:
    arguments = [str(loop.axis.extent)]
    if loop.only_if:
        yield from _declarations([loop.only_if.buffer], declared)
        arguments.append(f"only_if={_expression(loop.only_if, {})}")
    if loop.layout:
        arguments.append(f"layout=thread_layout({_record(loop.layout)})")
    if loop.stages != 1:
        arguments.append(f"stages={loop.stages}")
    if loop.unrolled:
        arguments.append("unrolled=True")
    yield f"for {loop.axis} in {loop.kind.value}({', '.join(arguments)}):"
    yield from _indented(_statements(loop.body, declared))


def _tile(tile: Tile, declared: dict[str, Buffer]) -> Iterator[str]:
    instruction = tile.instruction
    label = instruction.label if isinstance(instruction, MatrixInstruction) else repr(instruction)
    arguments = "".join(f", {name}={list(indices)}" for name, indices in tile.arguments)
    if tile.scratch:
        arguments += f", scratch=[{', '.join(buffer.name for buffer in tile.scratch)}]"
    yield f"with tile({label}{arguments}):"
    yield from _indented(_nest(tile.body, declared, tile.coordinates))


def _nest(nest: Nest, declared: dict[str, Buffer], coordinates: Iterable[Coordinate] = ()) -> Iterator[str]:
    yield from _declarations((access.buffer for access in (*nest.reads, nest)), declared)
    sizes = ", ".join(map(str, extents(nest.all_axes)))
    yield f"for {_list(nest.all_axes)} in grid({sizes}):"
    for each in coordinates:
        yield f"    {_list(each.axes)} = unravel({_list((each.position, *extents(each.axes)))})"
    if nest.guard:
        yield f"    if {_guard(nest.guard)}:"
    yield from _indented(_indented(_store(nest)) if nest.guard else _store(nest))


def _instructions_in(body: Iterable[Stmt]) -> Iterator[MatrixInstruction]:
    for statement in body:
        if isinstance(statement, Loop):
            yield from _instructions_in(statement.body)
        elif isinstance(statement, Tile) and isinstance(statement.instruction, MatrixInstruction):
            yield statement.instruction


def _record(record: MatrixInstruction | ThreadLayout) -> str:
    """The fields that differ from their defaults, as keyword arguments."""
    values = ((field, getattr(record, field.name)) for field in fields(record))
    return ", ".join(
        f"{field.name}={value.value if isinstance(value, Enum) else repr(value)}"
        for field, value in values
        if value != field.default
    )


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
        options += ", allows_int8=True" if nest.allows_int8 else ""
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
        case EveryPosition():
            return "every()"
        case Primitive():
            return f"{node.function.value}({texts[node.row]}, {texts[node.place]})"
        case Update():
            return _update(node, texts)
        case Apply(op=op) if op in INFIX:
            return f" {INFIX[op]} ".join(_grouped(operand, texts) for operand in node.operands)
    assert isinstance(node, Apply)
    function = node.dtype.value if node.op is Op.CAST else node.op.value
    return f"{function}({', '.join(texts[operand] for operand in node.operands)})"


def _update(node: Update, texts: dict[Expr, str]) -> str:
    arguments = [texts[node.old] if node.old else "None", texts[node.new]]
    if not (isinstance(node.mask, Const) and node.mask.value):
        arguments.append(f"mask={texts[node.mask]}")
    if node.combiner:
        arguments.append(f"combiner={node.combiner.value}")
    if node.collisions is not Collisions.ANY:
        arguments.append(f"collisions={node.collisions.value}")
    return f"update({', '.join(arguments)})"


def _grouped(node: Expr, texts: dict[Expr, str]) -> str:
    is_infix = isinstance(node, Apply) and node.op in INFIX and not texts[node].isidentifier()
    return f"({texts[node]})" if is_infix else texts[node]


def _guard(guard: Guard) -> str:
    return " and ".join(f"{condition} >= 0" for condition in guard)


def _list(indices: Iterable[Index]) -> str:
    return ", ".join(map(str, indices)) or "()"


def _type(buffer: Buffer) -> str:
    return f"{buffer.dtype}[{_list(buffer.shape)}]"
