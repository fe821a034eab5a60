"""Comprehensions, as the functions with loops that they are short for."""

import ast
from functools import cache
from typing import Any

# What each starts with, does with an item, and returns at the end.
_TEMPLATES = {
    None: ("__result__ = []", "__result__ += [ITEM]", "return __result__"),
    sum: ("__result__ = 0", "__result__ = __result__ + ITEM", "return __result__"),
    any: ("pass", "if ITEM: return True", "return False"),
    all: ("pass", "if not ITEM: return False", "return True"),
}

CONSUMERS = (sum, any, all)
"""The functions that take a generator's items one at a time, so that its loops need not be unrolled."""


@cache
def function_for(node: ast.ListComp | ast.GeneratorExp, consumer: Any = None) -> ast.FunctionDef:
    """It takes the first of the things to run over."""
    start, step, end = (ast.parse(text).body[0] for text in _TEMPLATES[consumer])
    function = ast.parse("def comprehension(__items__): pass").body[0]
    assert isinstance(function, ast.FunctionDef)
    function.body = [start, step, end]
    for each in ast.walk(function):
        ast.copy_location(each, node)
    step = _Substitution(node.elt).visit(step)
    for generator in reversed(node.generators):
        for condition in reversed(generator.ifs):
            step = ast.copy_location(ast.If(condition, [step], []), node)
        given = ast.copy_location(ast.Name("__items__", ast.Load()), generator.iter)
        items = given if generator is node.generators[0] else generator.iter
        step = ast.copy_location(ast.For(generator.target, items, [step], [], None), node)
    function.body[1] = step
    return function


class _Substitution(ast.NodeTransformer):
    def __init__(self, item: ast.expr) -> None:
        self._item = item

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._item if node.id == "ITEM" else node
