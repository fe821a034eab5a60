"""Makes what `torch.export` assumed of the sizes into conditions that each call is checked against.

A guard such as `size % 2 == 0` records which way a Python branch went, so the graph is wrong wherever the
guard fails. A program keeps its assumptions in three places:

- The guards of its export are Python text over the module's arguments. A saved program has only these.
- The guards of a later trace, which decomposing makes, are formulas over its symbols.
- The guards that the export deferred are assertions in the graph.
"""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from doccc.errors import InputError
from doccc.frontend.graph import Graph
from doccc.frontend.sizes import text
from doccc.frontend.torch.arguments import input_position, user_inputs
from doccc.frontend.torch.formulas import truth
from doccc.frontend.torch.shapes import Symbols
from doccc.frontend.unification import unify_if_possible
from doccc.ir.expr import Holds
from doccc.ir.index import Dim, Index

# An input, as in L['past'][0], and then what is asked of it.
_ACCESS = re.compile(
    r"""\bL (?P<path> (?: \[ (?: '[^']*' | "[^"]*" | [^\]]+ ) \] | \. (?! _base\b ) \w+\b (?! \( ) )+ )
        (?P<base> \._base )? (?: \. (?P<query> \w+ ) \(\) (?: \[ (?P<axis> \d+ ) \] )? )?""",
    re.VERBOSE,
)


def require_guards(graph: Graph, exported: Any, decomposed: Any, symbols: Symbols) -> None:
    """`exported` is the user's program. `decomposed` is the one that is imported, and has the `symbols`."""
    if not symbols.names:
        return  # The program has only the sizes that it was traced at.
    sizes = {str(symbol): graph.unified(symbols.index(symbol)) for symbol in symbols.names}
    formulas = _written_guards(exported)
    for program in (exported, decomposed):
        formulas += _traced_guards(program, symbols)
    for formula in dict.fromkeys(formulas):
        assumption = f"torch.export assumed that {_spelled(formula, sizes)}"
        try:
            graph.require(truth(ast.parse(formula, mode="eval").body, sizes), assumption)
        except InputError as error:
            raise InputError(f"{assumption}, and {error}; export it with fixed sizes") from error
    _unify_equal_sizes(graph)


def _spelled(formula: str, sizes: Mapping[str, Index]) -> str:
    """The formula over the names that the user knows, with no needless parentheses."""
    tree = ast.parse(formula, mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in sizes:
            size = sizes[node.id]
            node.id = text(size) if isinstance(size, int | Dim) else f"({text(size)})"
    return ast.unparse(tree)


def _unify_equal_sizes(graph: Graph) -> None:
    """Guards that bound a difference by zero from both sides say that two sizes are equal."""
    tests = (condition.test for condition in graph.conditions)
    margins = [margin for test in tests if isinstance(test, Holds) for margin in test.guard]
    for margin in margins:
        if -margin in margins:
            unify_if_possible(graph, margin, 0)


def _traced_guards(program: Any, symbols: Symbols) -> Iterator[str]:
    """Those of the program's traces in this process, and its assertions, as far as they are about inputs.

    The others are about data, which the graph's own assertions check, or about the strides of an example.
    """
    shape_env = next(x.fake_mode.shape_env for x in user_inputs(program) if torch.is_tensor(x))
    modules = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    asserted = (
        node.args[0].meta["val"]
        for module in modules
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
        if isinstance(node.args[0], torch.fx.Node)
    )
    formulas = [value.node.expr for value in asserted if isinstance(value, torch.SymBool)]
    for formula in [*formulas, *(guard.expr for guard in shape_env.guards)]:
        formula = shape_env.replace(formula)
        if formula.free_symbols and formula.free_symbols <= symbols.names.keys():
            yield _printed(formula)


def _printed(formula: Any) -> str:
    return str(PythonPrinter().doprint(formula))


def _written_guards(program: Any) -> list[str]:
    """The guards that are text, such as `L['x'].size()[0] % 2 == 0`, as formulas over the symbols.

    Those about how an example lay in memory are left out, since a library's inputs are always dense.
    """
    examples = user_inputs(program)

    def size_in(access: re.Match[str]) -> str | None:
        if access["base"] or access["query"] not in ("size", None):
            return None
        example = examples[input_position(program, access["path"])]
        size = example.shape[int(access["axis"])] if access["query"] else example
        return f"({_printed(size.node.expr) if isinstance(size, torch.SymInt) else size})"

    accesses = (access for guard in program._guards_code for access in _ACCESS.finditer(guard))
    sizes = {access[0]: size for access in accesses if (size := size_in(access))}
    # Once a stride is known to equal a size, later guards may name the size by that stride.
    for guard in program._guards_code:
        left, _, right = guard.partition(" == ")
        for known, other in ((left, right), (right, left)):
            if known in sizes and _ACCESS.fullmatch(other):
                sizes.setdefault(other, sizes[known])
    return [
        _ACCESS.sub(lambda access: sizes[access[0]], guard)
        for guard in program._guards_code
        if all(access[0] in sizes for access in _ACCESS.finditer(guard))
    ]
