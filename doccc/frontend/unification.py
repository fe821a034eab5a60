"""Dimension unification: finds the input sizes that follow from others.

Exporters often name sizes apart that the graph needs to be equal: the lengths of cached keys and values,
or a mask's length and the sum of theirs. Where an operator finds such a pair, the later input size is
bound to a formula of the earlier ones, and the import starts again. The signature shows the formula, so
calls are held to it. Sizes that the data decide are unified likewise, and checked as the model runs.

Where no formula makes two sizes agree, the import starts again with only the sizes at which they do.
"""

from collections.abc import Callable, Iterable, Sequence

from doccc.errors import InputError
from doccc.frontend.graph import Graph
from doccc.frontend.ports import unused_keys
from doccc.frontend.size_rules import SizeRules
from doccc.frontend.sizes import SizeMismatchError, require, require_equal, text
from doccc.frontend.valid_sizes import ValidSizes, where_equal
from doccc.ir.addressing import atoms_of, dims_in
from doccc.ir.expr import holds
from doccc.ir.index import Dim, Index, Symbolic, is_nonnegative, terms_of
from doccc.ir.program import Program
from doccc.options import ImportOptions


def with_unified_sizes(
    build: Callable[[Graph], Program], input_sizes: Iterable[Index], options: ImportOptions
) -> Program:
    rules = SizeRules(options)
    for dim in dims_in(*input_sizes):
        if (given := options.range_of(dim.name)) and given.step > 1:
            _take_steps(rules, dim, range(given.low, given.high + 1, given.step))
    while True:
        graph = Graph(rules)
        _state_rules(graph)
        try:
            program = build(graph)
        except SizeMismatchError as error:
            if not _settle(graph, error):
                raise
        else:
            if unused := unused_keys(options, "bounds", rules.used_bounds):
                raise InputError(f"no node whose size the data decide is {unused[0]!r}")
            return program


def unify_if_possible(graph: Graph, a: Index, b: Index) -> None:
    """Starts the import again with a binding that makes the two sizes equal, if there is one."""
    if _solve(a, b, _input_sizes(graph), graph.rules):
        require_equal(a, b, f"the sizes {text(a)} and {text(b)} must be equal")


def _take_steps(rules: SizeRules, dim: Dim, asked: range) -> None:
    """An export may have narrowed the dimension, so that its ends are not among the sizes asked for."""
    low, high = (
        dim.low + (asked.start - dim.low) % asked.step,
        dim.high - (dim.high - asked.start) % asked.step,
    )
    require(low <= high, f"none of the sizes given for {dim.name!r} lies in {dim.low}..{dim.high}")
    rules.restrict(dim, ValidSizes(Dim(dim.name, low, high), asked.step, (low % asked.step,)))


def _state_rules(graph: Graph) -> None:
    rules = graph.rules
    for size, bound_to in rules.bindings.items():
        value = rules.declared(size)
        if not (isinstance(size, Dim) and isinstance(bound_to, Dim) and size.name == bound_to.name):
            graph.remark(f"the size {text(size)} must equal {text(value)}, and is tied to it")
        elif value is bound_to:
            graph.remark(
                f"{size.name} is narrowed to {bound_to.low}..{bound_to.high}, the ends of its valid sizes"
            )
    for dim, valid in rules.valid.items():
        graph.require(holds([valid.rounded - dim]), valid.requirement)


def _settle(graph: Graph, error: SizeMismatchError) -> bool:
    """Adds a rule that makes the two sizes agree, or brings them closer to it. False if there is none."""
    rules = graph.rules
    is_found = any(atom in graph.inner_dims for atom in atoms_of(*error.sizes))
    binding = _solve(*error.sizes, graph.measured if is_found else _input_sizes(graph), rules)
    if binding and binding[0] not in rules.bindings:
        rules.valid = {dim: valid for dim, valid in rules.valid.items() if dim != binding[0]}
        rules.bindings[binding[0]] = binding[1]
        return True
    restricted = {} if is_found or error.is_conditional else where_equal(*error.sizes, rules.roundings)
    for dim, valid in restricted.items():
        rules.restrict(dim, valid)
    return bool(restricted)


def _input_sizes(graph: Graph) -> list[Index]:
    return [size for port in graph.inputs for size in port.sizes]


def _solve(a: Index, b: Index, input_sizes: Sequence[Index], rules: SizeRules) -> tuple[Index, Index] | None:
    """An input size, and the value that makes `a` equal `b`. No dimension is ever pinned to a number."""
    declared = {rules.unified(size): size for size in reversed(input_sizes)}
    a, b = declared.get(a, a), declared.get(b, b)
    for size in reversed(dict.fromkeys(input_sizes)):
        if not isinstance(size, Dim):
            # A formula, which exporters write for one use, such as `past + 1`.
            if size in (a, b) and isinstance(a, Symbolic) and isinstance(b, Symbolic):
                return size, a + b - size
        elif (sign := terms_of(a - b).get((size,))) in (1, -1):
            value = size - (a - b) * (sign or 0)
            if isinstance(value, Symbolic) and size not in atoms_of(value) and is_nonnegative(value):
                return size, value
    return None
