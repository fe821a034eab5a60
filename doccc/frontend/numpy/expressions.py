"""Traces expressions. One that cannot be compiled is reported, and the trace goes on to find the others."""

from __future__ import annotations

import ast
import builtins
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import TypeVar

import numpy as np

from doccc.errors import InputError
from doccc.frontend.numpy import comprehensions, indexing, views
from doccc.frontend.numpy.assumptions import RetryError
from doccc.frontend.numpy.builder import Builder
from doccc.frontend.numpy.conditions import choose, short_circuit, truth
from doccc.frontend.numpy.elementwise import OPERATORS, apply_operator, as_python, negated, truth_of
from doccc.frontend.numpy.frames import Closure, Flow, Frame
from doccc.frontend.numpy.integers import fixed
from doccc.frontend.numpy.joins import settled
from doccc.frontend.numpy.library import attribute_of, item_of
from doccc.frontend.numpy.liveness import flag_of, locals_of
from doccc.frontend.numpy.overflow import is_python_int
from doccc.frontend.numpy.series import items_of
from doccc.frontend.numpy.surroundings import Surroundings
from doccc.frontend.numpy.values import (
    BOOL,
    INT,
    UNKNOWN,
    Array,
    Container,
    Entries,
    Items,
    Scalar,
    Selection,
    Value,
    dtype_of,
    is_constant,
    is_number,
    is_python_number,
    is_unknown,
    number_of,
)
from doccc.frontend.sizes import require
from doccc.ir.expr import Expr
from doccc.ir.nests import Source

_KINDS = {
    ast.JoinedStr: "a formatted string",
    ast.Set: "a set",
    ast.SetComp: "a set",
    ast.DictComp: "a dict comprehension",
    ast.Yield: "yield",
    ast.YieldFrom: "yield",
    ast.Await: "await",
}
C = TypeVar("C", bound=Container)
_LONGEST_NAME = 60


@dataclass(frozen=True, eq=False)
class ContainerMethod:
    """Of a list, a tuple or a dict."""

    owner: Value
    name: str


class Expressions(ABC):
    """`errors` has an entry for each place that cannot be compiled."""

    def __init__(self, b: Builder, surroundings: Surroundings) -> None:
        self.b, self.surroundings = b, surroundings
        self.flow = Flow(b)
        self.errors: list[str] = []

    @abstractmethod
    def call(self, function: Value, arguments: Sequence[Value], keywords: dict[str, Value]) -> Value: ...

    @property
    def frame(self) -> Frame:
        return self.flow.frame

    @contextmanager
    def reporting(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        """An error inside is listed with the node's place. Constants raise Python's own errors."""
        frame, place = self.frame, self.b.place
        try:
            yield
        except (InputError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            if frame.closure.is_library:
                raise
            definition = frame.closure.definition
            line = definition.lines[node.lineno - 1].strip()
            self.errors.append(f"{definition.file}:{node.lineno}: {error}\n    {line}")
            self.b.place = place

    @contextmanager
    def crediting(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        """The statements that are added inside come from this node."""
        graph, closure = self.b.graph, self.frame.closure
        outer = graph.source
        if not closure.is_library:
            name = closure.definition.text_of(node)[:_LONGEST_NAME].removesuffix(":")
            graph.source = Source(name, Path(closure.definition.file).name, node.lineno)
        try:
            yield
        finally:
            graph.source = outer

    def evaluate(self, node: ast.expr, may_be_either: bool = False) -> Value:
        with self.reporting(node):
            value = self._evaluate(node, may_be_either)
            return value if may_be_either else settled(self.b, value)
        return UNKNOWN

    def test(self, node: ast.expr) -> Expr:
        """The truth of an expression."""
        with self.reporting(node):
            if isinstance(node, ast.BoolOp):
                return short_circuit(
                    self.flow, isinstance(node.op, ast.And), [partial(self.test, x) for x in node.values]
                )
            return truth(self.b, self.evaluate(node))
        return truth(self.b, UNKNOWN)

    def combine(self, node: ast.BinOp | ast.AugAssign, left: Value, right: Value) -> Value:
        if node in self.frame.totals and is_python_int(left) and is_python_int(right):
            return self.frame.totals[node].add(node, left, right)
        return self.operate(node.op, left, right)

    def operate(self, op: ast.AST, *operands: Value) -> Value:
        if is_unknown(operands):
            return UNKNOWN
        function, ufunc = OPERATORS[type(op)]
        if isinstance(op, ast.MatMult):
            return self.call(np.matmul, operands, {})
        if is_constant(operands):
            with np.errstate(all="ignore"):
                return self._own(function(*operands))
        if any(isinstance(x, Array | Selection) for x in operands) or all(map(is_number, operands)):
            return apply_operator(self.b, ufunc, *operands)
        if any(x is None or isinstance(x, str) for x in operands) and isinstance(op, ast.Eq | ast.NotEq):
            return isinstance(op, ast.NotEq)
        if not isinstance(op, ast.Add | ast.Mult):
            return function(*fixed(self.b, operands, "what this operator takes"))
        return self._own(function(*(fixed(self.b, x, "a count") if is_number(x) else x for x in operands)))

    def new_list(self, items: Sequence[Value]) -> Items:
        return self._made_here(Items(items))

    def _made_here(self, container: C) -> C:
        container.home, container.created = self.b.place, self.b.now()
        return container

    def _own(self, value: Value) -> Value:
        """What Python has computed from constants, as the trace may change it."""
        if isinstance(value, np.ndarray):
            return self.b.constant(value)
        if type(value) is tuple:
            return tuple(map(self._own, value))
        return self.new_list(value) if type(value) is list else value

    def _evaluate(self, node: ast.expr, may_be_either: bool) -> Value:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._variable(name)
            case ast.Tuple(items):
                return tuple(self._unpacked(items, may_be_either))
            case ast.List(items):
                return self.new_list(self._unpacked(items))
            case ast.Dict(keys, values) if None not in keys:
                names = fixed(self.b, [self.evaluate(key) for key in keys if key], "a dict's key")
                return self._made_here(Entries(zip(names, map(self.evaluate, values), strict=True)))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.evaluate(part) for part in (lower, upper, step)))
            case ast.UnaryOp(ast.Not(), operand):
                return number_of(negated(self.test(operand)), BOOL, is_python=True)
            case ast.UnaryOp(op, operand):
                return self.operate(op, self.evaluate(operand))
            case ast.BinOp(left, _, right):
                return self.combine(node, self.evaluate(left), self.evaluate(right))
            case ast.BoolOp(op, values):
                return self._first_that_decides(isinstance(op, ast.And), values)
            case ast.Compare(left, ops, others):
                return self._compare_chain(self.evaluate(left), ops, others)
            case ast.IfExp(test, body, otherwise):
                arms = (partial(self.evaluate, arm, may_be_either=True) for arm in (body, otherwise))
                return choose(self.flow, self.test(test), *arms)
            case ast.NamedExpr(ast.Name(name), value):
                self.assign(name, self.evaluate(value))
                return self.frame.variables[name]
            case ast.Attribute(owner, name):
                return self._attribute(self.evaluate(owner), name)
            case ast.Subscript(owner, key):
                return self.item(node, self.evaluate(owner), self.key(key))
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return self.closure(node)
            case ast.ListComp() | ast.GeneratorExp():
                return self._comprehension(node, None)
        raise InputError(f"{_KINDS.get(type(node), 'this kind of expression')} is not supported")

    def _variable(self, name: str) -> Value:
        frame: Frame | None = self.frame
        while frame:
            if name in frame.variables:
                is_assigned = truth_of(self.b, frame.variables.get(flag_of(name), True))
                self.b.check(is_assigned, f"{name!r} has not been assigned")
                return frame.variables[name]
            require(name not in locals_of(frame.closure.definition.node), f"{name!r} has no value here")
            frame = frame.closure.parent
        closure = self.frame.closure
        if closure.is_library:
            return (vars(builtins) | closure.owner.__globals__)[name]
        return self.surroundings.variable(closure.owner, name)

    def _unpacked(self, nodes: Sequence[ast.expr], may_be_either: bool = False) -> list[Value]:
        values = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items = self.evaluate(node.value)
                values += [UNKNOWN] if items is UNKNOWN else items_of(self.b, items)
            else:
                values.append(self.evaluate(node, may_be_either))
        return values

    def _attribute(self, owner: Value, name: str) -> Value:
        if owner is UNKNOWN:
            return UNKNOWN
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
            return getattr(owner, name)
        if isinstance(owner, tuple) and isinstance(getattr(type(owner), name, None), FunctionType):
            return MethodType(self.surroundings.attribute(type(owner), name), owner)
        if isinstance(owner, list | tuple | dict):
            return ContainerMethod(owner, name)
        if isinstance(owner, Array | Selection | np.ufunc) or (
            is_number(owner) and not isinstance(owner, Enum)
        ):
            return attribute_of(self.b, owner, name)
        return self.surroundings.attribute(owner, name)

    def key(self, node: ast.expr) -> Value:
        """A mask that one statement spells twice is one mask, as in `x[x > 0] = x[x > 0] ** 2`."""
        key = self._index(node)
        if not (isinstance(key, Array) and key.dtype == BOOL):
            return key
        return self.b.once((ast.dump(node), self.frame.last_change, self.b.last_write), lambda: key)

    def _index(self, node: ast.expr) -> Value:
        """`x[int(f)]` needs no check of its conversion: one that fails gives an index out of range."""
        match node:
            case ast.Tuple(parts) if not any(isinstance(part, ast.Starred) for part in parts):
                return tuple(map(self._index, parts))
            case ast.Call(ast.Name("int") as function, [argument], []) if self.evaluate(function) is int:
                x = self.evaluate(argument)
                is_float = isinstance(x, Scalar) and x.dtype.kind == "f"
                return as_python(x, INT) if is_float else self.call(int, [x], {})
        return self.evaluate(node)

    def assign(self, name: str, value: Value) -> None:
        self.frame.variables[name] = self.b.computed(value)
        if name in self.frame.liveness.flagged:
            self.frame.variables[flag_of(name)] = True
        self.frame.last_change = self.b.now()

    def item(self, node: ast.Subscript, owner: Value, key: Value) -> Value:
        if owner is UNKNOWN or is_unknown(key):
            return UNKNOWN
        compacted = self.b.assumptions.compacted

        def on_compaction() -> Exception:
            compacted.add(node)
            return RetryError()

        with self.crediting(node):
            if isinstance(owner, Array | Selection) or (is_number(owner) and not is_python_number(owner)):
                x = views.as_array(self.b, owner)
                return indexing.get_item(self.b, x, key, None if node in compacted else on_compaction)
            found = item_of(self.b, owner, key)
            return self.new_list(found) if isinstance(owner, list) and isinstance(key, slice) else found

    def _call(self, node: ast.Call) -> Value:
        function = self.evaluate(node.func)
        match node.args:
            case [ast.GeneratorExp() | ast.ListComp() as items] if not node.keywords:
                if any(function is consumer for consumer in comprehensions.CONSUMERS):
                    return self._comprehension(items, function)
        arguments = self._unpacked(node.args)
        keywords: dict[str, Value] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            keywords |= {keyword.arg: value} if keyword.arg else {"": value} if value is UNKNOWN else value
        return UNKNOWN if function is UNKNOWN else self.call(function, arguments, keywords)

    def closure(self, node: ast.FunctionDef | ast.Lambda) -> Closure:
        positional = [*node.args.posonlyargs, *node.args.args]
        with_defaults = [
            *zip(reversed(positional), reversed(node.args.defaults), strict=False),
            *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True),
        ]
        defaults = {parameter.arg: self.evaluate(value) for parameter, value in with_defaults if value}
        outer = self.frame.closure
        return replace(
            outer, definition=replace(outer.definition, node=node), defaults=defaults, parent=self.frame
        )

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp, consumer: Value) -> Value:
        function = comprehensions.function_for(node, consumer)
        if consumer is None:
            self.b.assumptions.unrolled |= {each for each in ast.walk(function) if isinstance(each, ast.For)}
        return self.call(self.closure(function), [self.evaluate(node.generators[0].iter)], {})

    # Conditions

    def _first_that_decides(self, is_and: bool, nodes: Sequence[ast.expr]) -> Value:
        if all(isinstance(node, ast.Compare) for node in nodes) and len(nodes) > 1:
            test = short_circuit(self.flow, is_and, [partial(self.test, node) for node in nodes])
            return number_of(test, BOOL, is_python=True)
        first = self.evaluate(nodes[0])
        if len(nodes) == 1:
            return first
        arms = partial(self._first_that_decides, is_and, nodes[1:]), lambda: first
        return choose(self.flow, truth(self.b, first), *(arms if is_and else arms[::-1]))

    def _compare_chain(self, left: Value, ops: Sequence[ast.cmpop], nodes: Sequence[ast.expr]) -> Value:
        right = self.evaluate(nodes[0])
        first = self._compare(ops[0], left, right)
        if len(ops) == 1:
            return first
        tests = [
            lambda: truth(self.b, first),
            lambda: truth(self.b, self._compare_chain(right, ops[1:], nodes[1:])),
        ]
        return number_of(short_circuit(self.flow, True, tests), BOOL, is_python=True)

    def _compare(self, op: ast.cmpop, left: Value, right: Value) -> Value:
        if is_unknown((left, right)):
            return UNKNOWN
        if isinstance(op, ast.Is | ast.IsNot):
            is_open = all(is_number(x) and dtype_of(x) == BOOL for x in (left, right))
            require(not is_open or is_constant((left, right)), "test a bool by its truth, not with `is`")
            are_given = all(isinstance(x, Array) and x.storage.is_argument for x in (left, right))
            require(left is right or not are_given, "it cannot tell whether two arguments are one object")
            return (left is right) == isinstance(op, ast.Is)
        if not isinstance(op, ast.In | ast.NotIn):
            return self.operate(op, left, right)
        if is_constant(left) and (isinstance(right, dict) or is_constant(right)):
            return (left in right) == isinstance(op, ast.In)
        if isinstance(right, Array):
            found = truth(self.b, self.call(np.any, [self.operate(ast.Eq(), right, left)], {}))
        else:
            items = items_of(self.b, right)
            tests = [lambda item=item: truth(self.b, self.operate(ast.Eq(), left, item)) for item in items]
            found = short_circuit(self.flow, False, [*tests, lambda: truth(self.b, False)])
        return number_of(found if isinstance(op, ast.In) else negated(found), BOOL, is_python=True)
