"""Finds the syntax tree of a function, and makes sure that it is the one that Python runs."""

import ast
import dis
import linecache
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType

from doccc.errors import InputError

_CALL_PLUMBING = ("PUSH_NULL", "EXTENDED_ARG", "NOP")


@dataclass(frozen=True)
class Definition:
    node: ast.FunctionDef | ast.Lambda
    file: str
    lines: tuple[str, ...]

    def text_of(self, node: ast.expr | ast.stmt) -> str:
        """As much of the node as is on its first line."""
        line = self.lines[node.lineno - 1].encode()
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        return line[node.col_offset : end].decode().strip()


def definition_of(function: FunctionType) -> Definition:
    code = function.__code__
    for is_read_again in (False, True):
        if is_read_again:
            linecache.checkcache(code.co_filename)
        lines = tuple(linecache.getlines(code.co_filename, function.__globals__))
        if code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
            lines = lines or tuple(sys.orig_argv[-len(sys.argv)].splitlines(keepends=True))
        if node := _node_of(code, lines):
            return Definition(node, code.co_filename, lines)
    if not lines or code.co_filename == "<string>":
        raise InputError(
            f"Python has not kept the source of {function.__name__}: define it in a file or a notebook"
        )
    raise InputError(
        f"{code.co_filename} has changed since {function.__name__} was defined: import it again, or restart"
    )


@lru_cache(maxsize=64)
def _parsed(lines: tuple[str, ...]) -> tuple[ast.Module, CodeType] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse("".join(lines))
            return tree, compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return None


@lru_cache(maxsize=1024)
def _node_of(code: CodeType, lines: tuple[str, ...]) -> ast.FunctionDef | ast.Lambda | None:
    if not (parsed := _parsed(lines)):
        return None
    tree, module = parsed
    place = (code.co_name, code.co_firstlineno)
    twins = [each for each in _code_in(module) if (each.co_name, each.co_firstlineno) == place]
    is_instrumented = not all(name.replace(".", "_").isidentifier() for name in code.co_names)  # as by pytest
    if not any(is_instrumented or _meaning(twin) == _meaning(code) for twin in twins):
        return None
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    return next((node for node in reversed(nodes) if _defines(node, code)), None)


def _defines(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = node.decorator_list[0] if node.decorator_list else node
        return (node.name, first.lineno) == (code.co_name, code.co_firstlineno)
    body = node.body
    spans = [span for span in code.co_positions() if span[2:] != (0, 0) and span[2] is not None]
    whole = (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset)
    is_inside = all(whole[::2] <= span[::2] and span[1::2] <= whole[1::2] for span in spans)
    return (code.co_name, node.lineno) == ("<lambda>", code.co_firstlineno) and is_inside


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_in(constant)


def _meaning(code: CodeType) -> list[object]:
    """Its instructions, less the ways of calling a method, which depend on what was compiled beside it."""
    steps: list[object] = [code.co_varnames]
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            steps.append(_meaning(step.argval))
        elif step.opname not in _CALL_PLUMBING:
            operand = None if step.opcode in dis.hasjrel else step.argval
            steps.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), type(operand), operand))
    return steps
