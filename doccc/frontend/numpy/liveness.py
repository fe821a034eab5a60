"""Which variables a statement assigns, and which are needed after it."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

Names = frozenset[str]

RESULT = "(result)"
"""The variable that holds what a function returns."""

_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.GeneratorExp)


def flag_of(name: str) -> str:
    """The variable that says whether another has been assigned."""
    return f"(has {name})"


def names_read(*nodes: ast.AST | None) -> Names:
    """By these nodes or by the functions that they define."""
    found: set[str] = set()
    for node in (each for root in nodes if root for each in ast.walk(root)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
    return frozenset(found)


def names_assigned(*nodes: ast.AST) -> Names:
    return frozenset(name for node in nodes for name in _assigned(node))


def _assigned(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)


def names_reshaped(node: ast.AST) -> Names:
    """By an assignment to their `shape`."""
    stores = (each for each in ast.walk(node) if isinstance(each, ast.Attribute) and each.attr == "shape")
    return names_read(*(each.value for each in stores if isinstance(each.ctx, ast.Store)))


@dataclass(frozen=True)
class _Exits:
    """What is needed after a `break` and after a `continue`."""

    broken: Names = frozenset()
    continued: Names = frozenset()


class Liveness:
    """For one function's body. What its inner functions read is `captured`, and always needed.

    The variables that some path may read before it assigns them are `flagged`. A flag is needed wherever its
    variable is.
    """

    def __init__(self, body: Sequence[ast.stmt], parameters: Names) -> None:
        inner = (node for statement in body for node in ast.walk(statement))
        self.captured = frozenset[str]().union(
            *(_free_names(node) for node in inner if isinstance(node, ast.FunctionDef | ast.Lambda))
        )
        self.after: dict[ast.stmt, Names] = {}
        self.at_head: dict[ast.stmt, Names] = {}  # of a loop, before it decides whether to go on
        self.flagged = (self._before(body, self.captured, _Exits()) & names_assigned(*body)) - parameters
        for table in (self.after, self.at_head):
            table.update(
                {node: live.union(map(flag_of, live & self.flagged)) for node, live in table.items()}
            )

    def _before(self, body: Iterable[ast.stmt], live: Names, exits: _Exits) -> Names:
        for statement in reversed(list(body)):
            self.after[statement] = live
            live = self._before_one(statement, live, exits) | self.captured
        return live

    def _before_one(self, node: ast.stmt, live: Names, exits: _Exits) -> Names:
        match node:
            case ast.Break():
                return exits.broken
            case ast.Continue():
                return exits.continued
            case ast.Return() | ast.Raise():
                return names_read(node)
            case ast.If():
                arms = self._before(node.body, live, exits) | self._before(node.orelse, live, exits)
                return arms | names_read(node.test)
            case ast.For() | ast.While():
                return self._before_loop(node, live, exits)
            case ast.With() | ast.Try():
                return self._before(node.body, live, exits) | names_read(node)
            case ast.Assign():
                return (live - names_assigned(*node.targets)) | names_read(node)
        return live | names_read(node)

    def _before_loop(self, loop: ast.For | ast.While, live: Names, exits: _Exits) -> Names:
        if isinstance(loop, ast.For):
            read_first, read_each_time = names_read(loop.iter), names_read(loop.target)
            set_each_time = names_assigned(loop.target)
        else:
            read_first, read_each_time, set_each_time = Names(), names_read(loop.test), Names()
        head = self._before(loop.orelse, live, exits) | read_each_time | self.at_head.get(loop, Names())
        while new := self._before(loop.body, head, _Exits(live, head)) - set_each_time - head:
            head |= new
        self.at_head[loop] = head
        return head | read_first


def _free_names(function: ast.FunctionDef | ast.Lambda) -> Names:
    return names_read(function) - locals_of(function)


@cache
def locals_of(function: ast.FunctionDef | ast.Lambda) -> Names:
    return names_assigned(*body_of(function)) | _parameters(function)


def _parameters(function: ast.FunctionDef | ast.Lambda) -> Names:
    return frozenset(node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg))


@cache
def body_of(function: ast.FunctionDef | ast.Lambda) -> list[ast.stmt]:
    if isinstance(function, ast.FunctionDef):
        return function.body
    return [ast.copy_location(ast.Return(function.body), function.body)]


@cache
def liveness_of(function: ast.FunctionDef | ast.Lambda) -> Liveness:
    return Liveness(body_of(function), _parameters(function))
