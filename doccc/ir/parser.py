"""Reads the text that `printer` writes. The text is parsed as Python, and never run."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from doccc.errors import InputError
from doccc.ir.addressing import Guard, guard_of
from doccc.ir.conditions import Condition
from doccc.ir.control import Block, Branch, Define, Repeat, Step, Stream, Subview, joined_blocks
from doccc.ir.expr import (
    Buffer,
    Collisions,
    EveryPosition,
    Expr,
    Gather,
    Load,
    Primitive,
    Space,
    apply,
    cast,
    const,
    holds,
    index_value,
    load,
    update,
)
from doccc.ir.index import Axis, Dim, Index, axes_of, maximum, minimum, terms_of, upper
from doccc.ir.instructions import Fragment, MatrixInstruction
from doccc.ir.nests import Nest
from doccc.ir.operations import Op, arity
from doccc.ir.primitives import RowFunction
from doccc.ir.printer import REDUCTIONS
from doccc.ir.program import Coordinate, Loop, LoopKind, Program, Region, Stmt, Tile
from doccc.ir.signature import Growth, Port, Role, Signature
from doccc.ir.threads import ThreadLayout
from doccc.ir.types import Array, DType

_ARITHMETIC: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_ROW_FUNCTIONS = {function.value for function in RowFunction}
_COMBINERS = {name: op for op, name in REDUCTIONS.items()}
_DTYPES = {dtype.value: dtype for dtype in DType}
_MOST_TERMS = 256
_HIGHEST_DEGREE = 12


def parse(text: str, constants: Mapping[str, Array] | None = None) -> Program:
    reader = _Reader()
    try:
        steps = reader.steps(ast.parse(text).body)
    except (SyntaxError, KeyError, ValueError, TypeError, ArithmeticError) as error:
        line = getattr(error, "lineno", reader.line)
        raise InputError(f"line {line} of the IR text cannot be read: {error}") from error
    dims = tuple(dim for dim in reader.dims.values() if dim not in reader.inner_dims)
    inputs, outputs = map(tuple, reader.ports.values())
    written = (buffer.name for region in reader.regions for buffer in region.outputs)
    return Program(
        Signature(dims, inputs, outputs, tuple(reader.inner_dims), tuple(reader.conditions)),
        tuple(reader.regions),
        dict(constants or {}),
        control=() if all(isinstance(step, Block) for step in steps) else steps,
        subviews=tuple(reader.subviews),
        mutable=frozenset(written if reader.is_imperative else reader.mutable),
        is_imperative=reader.is_imperative,
    )


def _unexpected(node: ast.AST) -> ValueError:
    return ValueError(f"unexpected `{ast.unparse(node).splitlines()[0]}`")


def _items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple | ast.List) else [node]


def _number(node: ast.expr) -> float:
    text = ast.unparse(node)
    return float(text) if text.lstrip("-") in ("inf", "nan") else ast.literal_eval(node)


def _dim(role: str, name: object, low: object, high: object) -> Dim:
    """Only a dimension that the program sets may be negative."""
    is_range = type(low) is int and type(high) is int and low <= high and (low >= 0 or role == "inner_dim")
    if not (isinstance(name, str) and isinstance(low, int) and isinstance(high, int) and is_range):
        raise ValueError("a dimension needs a name, and its smallest and largest size")
    return Dim(name, low, high)


def _literals(keywords: list[ast.keyword]) -> dict[str, Any]:
    return {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}


def _instruction(keywords: list[ast.keyword]) -> MatrixInstruction:
    enums = {"left": DType, "right": DType, "accumulator": DType, "fragment": Fragment}
    fields = _literals([keyword for keyword in keywords if keyword.arg not in enums])
    for keyword in keywords:
        if keyword.arg in enums:
            fields[keyword.arg] = enums[keyword.arg](ast.unparse(keyword.value))
    return MatrixInstruction(**fields)


def _check_product(*factors: Index) -> None:
    """Products are multiplied out, so a short text could stand for a vast polynomial."""
    terms = [terms_of(factor) for factor in factors]
    degree = sum(max(map(len, own), default=0) for own in terms)
    if math.prod(map(len, terms)) > _MOST_TERMS or degree > _HIGHEST_DEGREE:
        raise ValueError(f"a product of indices is past {_MOST_TERMS} terms or degree {_HIGHEST_DEGREE}")


class _Reader:
    def __init__(self) -> None:
        self.line = 0
        self.dims: dict[str, Dim] = {}
        self.inner_dims: list[Dim] = []
        self.conditions: list[Condition] = []
        self.subviews: list[Subview] = []
        self.mutable: set[str] = set()
        self.is_imperative = False
        self.ports: dict[str, list[Port]] = {"input": [], "output": []}
        self.regions: list[Region] = []
        self.buffers: dict[str, Buffer] = {}
        self.axes: dict[str, Axis] = {}
        self.loop_axes: set[Axis] = set()  # of the loops around the statement at hand
        self.values: dict[str, Expr] = {}
        self.instructions: dict[str, MatrixInstruction] = {}

    def steps(self, body: list[ast.stmt]) -> tuple[Step, ...]:
        return joined_blocks(filter(None, map(self.step, body)))

    def step(self, node: ast.stmt) -> Step | None:
        self.line = node.lineno
        match node:
            case ast.With([ast.withitem(ast.Call(ast.Name("region")))], body):
                self.regions.append(Region(self.statements(body)))
                return Block(range(len(self.regions) - 1, len(self.regions)))
            case ast.With([ast.withitem(ast.Call(ast.Name("repeat"), [counter, count], keywords))], body):
                options = {keyword.arg: keyword.value for keyword in keywords}
                condition = (
                    self.buffers[ast.unparse(options["condition"])] if "condition" in options else None
                )
                trips = self.inner_dim(options["trips"]) if "trips" in options else None
                return Repeat(self.inner_dim(counter), self.index(count), self.steps(body), condition, trips)
            case ast.With([ast.withitem(ast.Call(ast.Name("stream"), [counter, count], keywords))], body):
                parts = tuple((self.buffers[str(part.arg)].name, self.index(part.value)) for part in keywords)
                return Stream(self.inner_dim(counter), self.index(count), self.steps(body), parts=parts)
            case ast.If(ast.Name(name), then, otherwise):
                return Branch(self.buffers[name], self.steps(then), self.steps(otherwise))
            case ast.Expr(ast.Call(ast.Name("define"), [dim, ast.Name(name)])):
                return Define(self.inner_dim(dim), self.buffers[name])
        self.declaration(node)
        return None

    def inner_dim(self, node: ast.expr) -> Dim:
        dim = self.index(node)
        if not isinstance(dim, Dim) or dim not in self.inner_dims:
            raise _unexpected(node)
        return dim

    def declaration(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Call(ast.Name("dim" | "inner_dim" as role), arguments)):
                dim = _dim(role, *map(ast.literal_eval, arguments))
                self.dims[dim.name] = dim
                self.inner_dims += [dim] * (role == "inner_dim")
            case ast.Expr(ast.Call(ast.Name("require"), [test, ast.Constant(str(text))])):
                self.conditions.append(Condition(self.expression(test), text))
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Name("input" | "output" as role), [label, kind], keywords)
            ):
                buffer = self.declare(name, Space.GLOBAL, kind)
                port = Port(ast.literal_eval(label), buffer.shape, buffer.dtype, name)
                self.ports[role].append(reduce(self.with_keyword, keywords, port))
            # Version 1 of the text form calls a subview a window.
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Name("subview" | "window"), [kind, ast.Name(base), offset])
            ):
                buffer = self.declare(name, Space.GLOBAL, kind)
                self.subviews.append(Subview(buffer, self.buffers[base], self.index(offset)))
            case ast.Expr(ast.Call(ast.Name("mutable"), names)):
                self.mutable.update(map(ast.unparse, names))
            case ast.Expr(ast.Call(ast.Name("imperative"), [])):
                self.is_imperative = True
            case ast.Pass():
                pass
            case _:
                if self.statements([node]):
                    raise _unexpected(node)

    def with_keyword(self, port: Port, keyword: ast.keyword) -> Port:
        match keyword.arg, keyword.value:
            case "role", ast.Name(role):
                return replace(port, role=Role(role))
            case "replaces", ast.Name(storage):
                return replace(port, replaces=storage)
            case "growth", ast.Tuple([ast.Constant(int(axis)), ast.Constant(None), following]):
                return replace(port, growth=Growth(axis, None, self.index(following)))
            case "growth", ast.Tuple([ast.Constant(int(axis)), length, following]):
                if isinstance(dim := self.index(length), Dim):
                    return replace(port, growth=Growth(axis, dim, self.index(following)))
        raise ValueError(f"a port cannot have {ast.unparse(keyword)}")

    def declare(self, name: str, space: Space, kind: ast.expr) -> Buffer:
        match kind:
            case ast.Subscript(ast.Name(dtype), shape):
                self.buffers[name] = Buffer(name, self.indices(shape), DType(dtype), space)
                return self.buffers[name]
        raise _unexpected(kind)

    def statements(self, body: list[ast.stmt]) -> tuple[Stmt, ...]:
        result: list[Stmt] = []
        for node in body:
            self.line = node.lineno
            match node:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Name(space), [kind])):
                    self.declare(name, Space(space), kind)
                case ast.Assign([ast.Name(name)], ast.Call(ast.Name("instruction"), [], keywords)):
                    self.instructions[name] = _instruction(keywords)
                case ast.For(names, ast.Call(ast.Name("grid"), sizes), inner):
                    result.append(self.nest(self.bind(names, sizes), inner, ()))
                case ast.For(names, ast.Call(ast.Name(loop_kind), [size], keywords), inner):
                    options = {str(keyword.arg): self.loop_option(keyword) for keyword in keywords}
                    (axis,) = self.bind(names, [size])
                    self.loop_axes.add(axis)
                    result.append(Loop(axis, LoopKind(loop_kind), self.statements(inner), **options))
                    self.loop_axes.discard(axis)
                case ast.With([ast.withitem(ast.Call(ast.Name("tile"), [instruction], keywords))], inner):
                    result.append(self.tile(instruction, keywords, inner))
                case _:
                    raise _unexpected(node)
        return tuple(result)

    def loop_option(self, keyword: ast.keyword) -> Any:
        match keyword:
            case ast.keyword("only_if", node) if isinstance(flag := self.expression(node), Load):
                return flag
            case ast.keyword("layout", ast.Call(ast.Name("thread_layout"), [], keywords)):
                return ThreadLayout(**_literals(keywords))
            case ast.keyword("stages" | "unrolled", ast.Constant(int(value))):
                return value
        raise _unexpected(keyword)

    def tile(self, label: ast.expr, keywords: list[ast.keyword], body: list[ast.stmt]) -> Tile:
        instruction = self.instructions[label.id] if isinstance(label, ast.Name) else ast.literal_eval(label)
        options = {str(keyword.arg): keyword.value for keyword in keywords}
        scratch = tuple(
            self.buffers[ast.unparse(name)] for name in _items(options.pop("scratch", ast.List([])))
        )
        arguments = tuple((name, self.indices(value)) for name, value in options.items())
        *declarations, loops = body
        for declaration in declarations:
            self.declaration(declaration)
        match loops:
            case ast.For(names, ast.Call(ast.Name("grid"), sizes), inner):
                axes = self.bind(names, sizes)
                coordinates = tuple(filter(None, map(self.coordinate, inner)))
                nest = self.nest(axes, inner[len(coordinates) :], ())
                return Tile(instruction, nest, arguments, coordinates, scratch)
        raise _unexpected(loops)

    def coordinate(self, node: ast.stmt) -> Coordinate | None:
        match node:
            case ast.Assign([names], ast.Call(ast.Name("unravel"), [position, *sizes])):
                at = self.index(position)
                return Coordinate(self.bind(names, sizes), at)
        return None

    def bind(self, names: ast.expr, sizes: list[ast.expr]) -> tuple[Axis, ...]:
        axes = tuple(Axis(ast.unparse(n), self.index(s)) for n, s in zip(_items(names), sizes, strict=True))
        self.axes.update((axis.name, axis) for axis in axes)
        return axes

    def nest(self, axes: tuple[Axis, ...], body: list[ast.stmt], guard: Guard) -> Nest:
        for node in body:
            self.line = node.lineno
            match node:
                case ast.If(test, inner):
                    return self.nest(axes, inner, self.guard(test))
                case ast.Assign([ast.Name(name)], value):
                    self.values[name] = self.expression(value)
                case ast.Assign([target], ast.Call(ast.Name(name), [value], keywords)) if name in _COMBINERS:
                    options = {keyword.arg: keyword.value for keyword in keywords}
                    over = tuple(self.axes[ast.unparse(axis)] for axis in _items(options["over"]))
                    multiply = DType(ast.unparse(options["multiply"])) if "multiply" in options else None
                    own = tuple(axis for axis in axes if axis not in over)
                    buffer, indices = self.access(target)
                    plain = Nest(own, buffer, indices, self.expression(value), over, _COMBINERS[name])
                    return replace(
                        plain,
                        accumulates="accumulates" in options,
                        multiply=multiply,
                        guard=guard,
                        allows_tf32="allows_tf32" in options,
                        allows_int8="allows_int8" in options,
                    )
                case ast.Assign([target], value):
                    return Nest(axes, *self.access(target), self.expression(value), guard=guard)
        raise ValueError("a nest must end with its store")

    def access(self, node: ast.expr) -> tuple[Buffer, tuple[Index, ...]]:
        match node:
            case ast.Subscript(ast.Name(name), indices):
                return self.buffers[name], self.indices(indices)
        raise _unexpected(node)

    def expression(self, node: ast.expr) -> Expr:
        match node:
            case ast.Name(name):
                return self.values[name]
            case ast.Subscript():
                return load(*self.access(node))
            case ast.IfExp(test, access, fill):
                return load(*self.access(access), self.guard(test), _number(fill))
            case ast.BinOp(left, op, right):
                result: Expr = _ARITHMETIC[type(op)](self.expression(left), self.expression(right))
                return result
            case ast.Call(ast.Name("index"), [index]):
                return index_value(self.index(index))
            case ast.Call(ast.Name("holds"), [test]):
                return holds(self.guard(test))
            case ast.Call(ast.Name("update"), [old, new], keywords):
                return self.update(old, new, {keyword.arg: keyword.value for keyword in keywords})
            case ast.Call(ast.Name("every"), []):
                return EveryPosition()
            case ast.Call(ast.Name(name), [row, place]) if name in _ROW_FUNCTIONS:
                if isinstance(operand := self.expression(row), Gather):
                    return Primitive(RowFunction(name), operand, self.expression(place))
            case ast.Call(ast.Name("gather"), [access, position], [dimension, step, limit]):
                table, indices = self.access(access)
                steps = self.index(step.value), self.index(limit.value)
                along = ast.literal_eval(dimension.value)
                return Gather(table, indices, along, *steps, self.expression(position))
            case ast.Call(
                ast.Name(name), [ast.Constant() | ast.UnaryOp() | ast.Name("inf" | "nan") as number]
            ):
                return const(_number(number), DType(name))
            case ast.Call(ast.Name(name), [operand]) if name in _DTYPES:
                return cast(self.expression(operand), _DTYPES[name])
            case ast.Call(ast.Name(name), operands):
                if len(operands) != arity(Op(name)):
                    raise _unexpected(node)
                return apply(Op(name), *map(self.expression, operands))
        raise _unexpected(node)

    def update(self, old: ast.expr, new: ast.expr, options: Mapping[str | None, ast.expr]) -> Expr:
        return update(
            None if ast.unparse(old) == "None" else self.expression(old),
            self.expression(new),
            self.expression(options["mask"]) if "mask" in options else None,
            Op(ast.unparse(options["combiner"])) if "combiner" in options else None,
            Collisions(ast.unparse(options["collisions"])) if "collisions" in options else Collisions.ANY,
        )

    def guard(self, node: ast.expr) -> Guard:
        match node:
            case ast.BoolOp(ast.And(), parts):
                return guard_of(condition for part in parts for condition in self.guard(part))
            case ast.Compare(left, [ast.GtE()], [right]):
                return guard_of([self.index(left) - self.index(right)])
            case ast.Compare(left, [ast.Lt()], [right]):
                return guard_of([self.index(right) - self.index(left) - 1])
        raise _unexpected(node)

    def indices(self, node: ast.expr) -> tuple[Index, ...]:
        return tuple(map(self.index, _items(node)))

    def index(self, node: ast.expr) -> Index:
        match node:
            case ast.Constant(int(value)):
                return value
            case ast.Name(name):
                return self.axes[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -self.index(operand)
            case ast.BinOp(left, op, right) if not isinstance(op, ast.Div):
                first, second = self.index(left), self.index(right)
                if isinstance(op, ast.Mult):
                    _check_product(first, second)
                if isinstance(op, ast.FloorDiv | ast.Mod) and (
                    axes_of(second) - self.loop_axes or upper(second) < 1
                ):
                    raise ValueError(f"the divisor {second} is not a positive size")
                result: Index = _ARITHMETIC[type(op)](first, second)
                return result
            case ast.Call(ast.Name("dim"), [name_node]):
                return self.dims[ast.literal_eval(name_node)]
            case ast.Call(ast.Name("min" | "max" as name), [left, right]):
                return (minimum if name == "min" else maximum)(self.index(left), self.index(right))
        raise _unexpected(node)
