"""Traces statements and calls."""

from __future__ import annotations

import ast
import importlib
import inspect
import sys
from collections.abc import Sequence
from functools import partial
from types import FunctionType, MethodType

import numpy as np

from doccc.errors import InputError
from doccc.frontend import limits
from doccc.frontend.numpy import indexing, library, views
from doccc.frontend.numpy.builder import PathEndsError
from doccc.frontend.numpy.definitions import definition_of
from doccc.frontend.numpy.elementwise import store_result
from doccc.frontend.numpy.expressions import ContainerMethod, Expressions
from doccc.frontend.numpy.frames import Block, Closure, Frame
from doccc.frontend.numpy.integers import fixed
from doccc.frontend.numpy.joins import eithers_in, settled
from doccc.frontend.numpy.liveness import RESULT, body_of, flag_of, liveness_of, names_assigned, names_read
from doccc.frontend.numpy.loops import Loop, Parts
from doccc.frontend.numpy.series import Series, items_of, series_of
from doccc.frontend.numpy.totals import Total, totals_in
from doccc.frontend.numpy.values import (
    UNKNOWN,
    Array,
    Container,
    Selection,
    Value,
    described,
    dtype_of,
    is_unknown,
    leaves,
)
from doccc.frontend.sizes import require
from doccc.ir.expr import const
from doccc.ir.types import DType
from doccc.wrapped import unwrapped

_KINDS = {
    ast.Try: "try",
    ast.With: "with",
    ast.Match: "match",
    ast.ClassDef: "a class",
    ast.Nonlocal: "nonlocal",
    ast.AsyncFunctionDef: "async",
}
_PYTHONS_FILES = (inspect.__file__.removesuffix("inspect.py"), "<frozen")
_LIST_CHANGES = ("append", "extend", "insert", "pop", "reverse")
_PLAIN_METHODS = ("keys", "values", "items", "get", "index", "count", "copy")


class TooLongError(Exception):
    """It ends the whole trace, where an `InputError` would be listed once for each statement."""


class Tracer(Expressions):
    _executed = 0

    def call(self, function: Value, arguments: Sequence[Value], keywords: dict[str, Value]) -> Value:
        function = unwrapped(function)
        if isinstance(function, partial):
            given = [self.surroundings.attribute(function, name) for name in ("args", "keywords")]
            return self.call(function.func, [*given[0], *arguments], given[1] | keywords)
        if isinstance(function, library.Method):
            return self.call(function.function, [function.owner, *arguments], keywords)
        if isinstance(function, ContainerMethod):
            require(not keywords, f"the method {function.name} is not supported with keywords")
            return self._container_method(function.owner, function.name, arguments)
        if isinstance(function, MethodType) and _is_users(unwrapped(function.__func__)):
            return self.call(function.__func__, [function.__self__, *arguments], keywords)
        if isinstance(function, Closure):
            return self._inline(function, arguments, keywords)
        if written := library.python_version(function, (arguments, keywords)):
            if is_unknown((arguments, keywords)):
                return UNKNOWN
            defaults = {name: own.default for name, own in inspect.signature(written).parameters.items()}
            closure = Closure(definition_of(written), written, defaults, is_library=True)
            return self._inline(closure, arguments, keywords, library.name_of(function))
        if _is_users(function) and not library.supports(function):
            closure = Closure(definition_of(function), function, self.surroundings.defaults(function))
            return self._inline(closure, arguments, keywords)
        if _is_users(unwrapped(inspect.getattr_static(type(function), "__call__", None))):
            return self.call(self.surroundings.attribute(function, "__call__"), arguments, keywords)
        return self._own(library.call(self.b, function, arguments, keywords))

    def _inline(
        self, closure: Closure, arguments: Sequence[Value], keywords: dict[str, Value], name: str = ""
    ) -> Value:
        node, frames = closure.definition.node, self.flow.frames
        name = name or getattr(node, "name", "the lambda")
        for outer in (frame for frame in frames if frame.closure.definition.node is node):
            is_straight = outer.start.statements is self.b.place.statements or closure.is_library
            require(is_straight, f"{name} calls itself to a depth that the data decide: write it as a loop")
        limits.check_nesting(len(frames))
        try:
            bound = _signature(closure).bind(*map(self.b.computed, arguments), **keywords)
        except TypeError as error:
            if is_unknown((arguments, keywords)):
                return UNKNOWN
            raise InputError(f"{name} cannot be called like this: {error}") from error
        bound.apply_defaults()
        returned = Block(liveness_of(node).captured | {RESULT})
        flags = dict.fromkeys(map(flag_of, sorted(liveness_of(node).flagged)), False)
        frames.append(frame := Frame(closure, flags | bound.arguments, self.b.place, returned))
        try:
            with self.flow.inside(returned, comes_out=len(frames) == 1):
                self._execute_all(body_of(node))
                frame.variables[RESULT] = None
        finally:
            frames.pop()
        return frame.variables.get(RESULT, UNKNOWN)

    def _container_method(self, owner: Value, name: str, arguments: Sequence[Value]) -> Value:
        if is_unknown(arguments) and name != "append":
            return UNKNOWN
        if isinstance(owner, list) and name in _LIST_CHANGES:
            self._allow_change(owner)
            arguments = [items_of(self.b, *arguments)] if name == "extend" else arguments
        else:
            is_plain = name in _PLAIN_METHODS and hasattr(owner, name)
            require(is_plain, f"the method {name} of {described(owner)} is not supported")
            compared = (owner, arguments) if name in ("index", "count") else arguments[:1]
            fixed(self.b, compared, f"what {name} compares")
        result = getattr(owner, name)(*map(self.b.computed, arguments))
        return tuple(result) if name in ("keys", "values", "items") else self._own(result)

    def _allow_change(self, items: Value) -> None:
        """A list or a dict exists only in the trace, so the code that changes it must run exactly once."""
        require(
            isinstance(items, Container),
            f"it cannot change {described(items)} that it has not made: use an array",
        )
        place = self.b.place
        if loops := place.loops[len(items.home.loops) :]:
            self.b.assumptions.make_known(cause for counter in loops for cause in self.b.causes[counter])
        kind = "list" if isinstance(items, list) else "dict"
        is_bypassed = any(jump.time > items.created for block in self.flow.blocks for jump in block.jumps)
        require(
            place.statements is items.home.statements and not is_bypassed,
            f"the data decide whether this {kind} changes: fill an array, and count its items",
        )
        self.b.last_write = self.b.now()

    # Statements

    def _execute_all(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            self._execute(statement)

    def _execute(self, node: ast.stmt) -> None:
        frame = self.frame
        self._executed += 1
        if self._executed > limits.MOST_NODES:
            raise TooLongError
        variables = frame.variables
        used = names_read(node.test if isinstance(node, ast.If) else node) | frame.liveness.captured
        with self.crediting(node), self.reporting(node):
            if eithers := [either for name in sorted(used) for either in eithers_in(variables.get(name))]:
                self.flow.split(eithers[0], partial(self._execute, node), frame.liveness.after[node])
            else:
                frame.last_change = self.b.now()
                self._execute_plainly(node)
            return
        frame.variables = variables | dict.fromkeys(names_assigned(node), UNKNOWN)

    def _execute_plainly(self, node: ast.stmt) -> None:
        b, frame = self.b, self.frame
        match node:
            case ast.Expr(value):
                self.evaluate(value, may_be_either=True)
            case ast.Assign(targets, value):
                result = self.evaluate(value, may_be_either=True)
                for target in targets:
                    self._bind(target, result)
            case ast.AnnAssign(target, _, value):
                if value:
                    self._bind(target, self.evaluate(value, may_be_either=True))
            case ast.AugAssign():
                self._update(node)
            case ast.If(test, body, otherwise):
                arms = partial(self._execute_all, body), partial(self._execute_all, otherwise)
                self.flow.branch(self.test(test), *arms, frame.liveness.after[node])
            case ast.For() | ast.While():
                self._execute_loop(node)
            case ast.Break() | ast.Continue():
                self.flow.jump(frame.loops[-1][isinstance(node, ast.Continue)])
            case ast.Return(value):
                result = value and self.evaluate(value, may_be_either=True)
                frame.variables[RESULT] = result
                self.flow.jump(frame.returned)
            case ast.Assert(test):
                b.check(self.test(test), "the assertion failed")
            case ast.Raise(error):
                words = (x.value for x in ast.walk(error or node) if isinstance(x, ast.Constant))
                b.check(
                    const(False, DType.BOOL), next((x for x in words if isinstance(x, str)), "it was reached")
                )
                raise PathEndsError
            case ast.FunctionDef(name, decorator_list=[]):
                self.assign(name, self.closure(node))
            case ast.Delete(targets) if all(isinstance(target, ast.Name) for target in targets):
                for name in names_assigned(*targets):
                    frame.variables.pop(name, None)
            case ast.Import() | ast.ImportFrom(level=0):
                self._import(node)
            case ast.Global(names):
                assigned = names_assigned(*body_of(frame.closure.definition.node))
                require(assigned.isdisjoint(names), "it cannot assign to a global: return the value")
            case ast.With([ast.withitem(ast.Call(function), None)], body) if (
                self.evaluate(function) is np.errstate
            ):
                self._execute_all(body)
            case ast.Pass():
                pass
            case ast.Try(body) | ast.With(_, body):
                with self.reporting(node):
                    raise InputError(f"{_KINDS[type(node)]} is not supported")
                frame.variables = dict.fromkeys(names_assigned(node), UNKNOWN) | frame.variables
                self._execute_all(body)  # for the errors in it
            case _:
                raise InputError(f"{_KINDS.get(type(node), 'this kind of statement')} is not supported")

    def _execute_loop(self, node: ast.For | ast.While) -> None:
        frame, outer = self.frame, self.frame.totals
        totals: dict[str, Total] = {}
        for name, additions in totals_in(node, frame.variables).items():
            if outer.keys().isdisjoint(additions) and name not in frame.liveness.captured:
                totals[name] = Total(self.b, frame.variables[name], additions)
                frame.totals = frame.totals | dict.fromkeys(additions, totals[name])
        try:
            Loop(self.flow, node, self._parts_of(node), self.errors).trace()
        finally:
            frame.totals = outer
        for name, total in totals.items():
            total.check(frame.variables.get(name))

    def _parts_of(self, node: ast.For | ast.While) -> Parts:
        body, otherwise = (partial(self._execute_all, part) for part in (node.body, node.orelse))
        if isinstance(node, ast.While):
            return Parts(body, otherwise, test=partial(self._test_again, node.test))
        series: Series = series_of(self.b, UNKNOWN)
        with self.reporting(node.iter):
            series = series_of(self.b, self.evaluate(node.iter))
        return Parts(body, otherwise, series=series, bind=partial(self._bind, node.target))

    def _test_again(self, node: ast.expr) -> Value:
        self.frame.last_change = self.b.now()
        return self.test(node)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                value = self.surroundings.attribute(importlib.import_module(node.module or ""), alias.name)
            else:
                value = importlib.import_module(alias.name) if alias.asname else __import__(alias.name)
            self.assign(alias.asname or alias.name.partition(".")[0], value)

    def _bind(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self.assign(name, value)
            case ast.Tuple(targets) | ast.List(targets):
                for each, item in zip(targets, self._spread(targets, value), strict=True):
                    self._bind(each.value if isinstance(each, ast.Starred) else each, item)
            case ast.Subscript(owner, key):
                self._set_item(target, self.evaluate(owner), self.key(key), settled(self.b, value))
            case ast.Attribute(owner, "real" | "imag"):
                self._set_item(
                    target, self._attribute(self.evaluate(owner), target.attr), ..., settled(self.b, value)
                )
            case ast.Attribute(ast.Name(name) as owner, "shape"):
                self.frame.variables[name] = self._reshaped_in_place(self.evaluate(owner), value)
            case _:
                raise InputError(
                    "it cannot assign to an attribute: return the value, or store it in an array"
                )

    def _spread(self, targets: Sequence[ast.expr], value: Value) -> list[Value]:
        if value is UNKNOWN:
            return [UNKNOWN] * len(targets)
        items = items_of(self.b, value if isinstance(value, tuple) else settled(self.b, value))
        for first, target in enumerate(targets):
            if isinstance(target, ast.Starred) and (stop := len(items) - len(targets) + first + 1) >= first:
                items[first:stop] = [self.new_list(items[first:stop])]
        require(len(items) == len(targets), f"it unpacks {len(items)} values into {len(targets)} places")
        return items

    def _reshaped_in_place(self, x: Value, shape: Value) -> Value:
        held = [leaf for frame in self.flow.frames for leaf in leaves(frame.variables) if leaf is x]
        is_own = x is UNKNOWN or (isinstance(x, Array) and not x.storage.is_argument and len(held) == 1)
        require(is_own, "it cannot set the shape of an array that has another name: use reshape")
        return self.call(np.reshape, [x, shape], {})

    def _set_item(self, node: ast.expr, owner: Value, key: Value, value: Value) -> None:
        if is_unknown((owner, key, value)):
            return
        if isinstance(owner, Array | Selection):
            with self.crediting(node):
                indexing.set_item(self.b, views.as_array(self.b, owner), key, value)
            return
        require(isinstance(owner, list | dict), f"it cannot assign to an item of {described(owner)}")
        self._allow_change(owner)
        owner[fixed(self.b, key, "a position in a list, or a dict's key,")] = self.b.computed(value)

    def _update(self, node: ast.AugAssign) -> None:
        """`+=` and its like store into an array, and rebind anything else."""
        target = node.target
        if isinstance(target, ast.Subscript):
            owner, key = self.evaluate(target.value), self.key(target.slice)
            old = self.item(target, owner, key)
        else:
            old = self.evaluate(target)
        operand = self.evaluate(node.value)
        if isinstance(old, list) and isinstance(node.op, ast.Add):
            self._container_method(old, "extend", [operand])
            return
        new = self.combine(node, old, operand)
        if isinstance(old, list) and isinstance(new, list):
            self._allow_change(old)
            old[:] = new
            return
        if isinstance(old, Array | Selection) and new is not UNKNOWN:
            complaint = f"a result of {dtype_of(new)} cannot be stored in {old.dtype}"
            require(np.can_cast(dtype_of(new), old.dtype, "same_kind"), complaint)
        is_in_place = not (isinstance(target, ast.Subscript) and isinstance(owner, Array))
        if is_in_place and isinstance(old, Array | Selection):
            if new is not UNKNOWN:
                store_result(self.b, old, new)
        elif isinstance(target, ast.Subscript):
            self._set_item(target, owner, key, new)
        else:
            self._bind(target, new)


def _is_users(function: object) -> bool:
    """Whether it is Python code to trace, and not a part of NumPy, SciPy or Python's own library."""
    if not isinstance(function, FunctionType):
        return False
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and function.__code__.co_filename.startswith(
        _PYTHONS_FILES
    )
    return not is_standard and package not in ("numpy", "scipy", "cupy", "torch")


def _signature(closure: Closure) -> inspect.Signature:
    declared, kind = closure.definition.node.args, inspect.Parameter
    groups: list[tuple[Sequence[ast.arg | None], Value]] = [
        (declared.posonlyargs, kind.POSITIONAL_ONLY),
        (declared.args, kind.POSITIONAL_OR_KEYWORD),
        ([declared.vararg], kind.VAR_POSITIONAL),
        (declared.kwonlyargs, kind.KEYWORD_ONLY),
        ([declared.kwarg], kind.VAR_KEYWORD),
    ]
    return inspect.Signature(
        [
            inspect.Parameter(each.arg, how, default=closure.defaults.get(each.arg, kind.empty))
            for group, how in groups
            for each in group
            if each
        ]
    )
