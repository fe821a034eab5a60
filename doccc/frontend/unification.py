"""Dimension unification: finds the input sizes that follow from others.

Exporters often name sizes apart that the graph needs to be equal: the lengths of cached keys and values,
or a mask's length and the sum of theirs. Where an operator finds such a pair, the later input size is
bound to a formula of the earlier ones, and the import starts again. The signature shows the formula, so
calls are held to it. Sizes that the data decide are unified likewise, and checked as the model runs.
"""

from collections.abc import Callable, Mapping, Sequence

from doccc.frontend.graph import Graph
from doccc.frontend.sizes import SizeMismatchError, require_equal, text
from doccc.ir.addressing import atoms_of
from doccc.ir.index import Atom, Dim, Index, Symbolic, is_nonnegative, substitute, terms_of
from doccc.ir.program import Program


def with_unified_sizes(build: Callable[[Graph], Program]) -> Program:
    bindings: dict[Index, Index] = {}
    while True:
        graph = Graph(lambda size: _resolved(size, bindings))
        for size in bindings:
            value = _resolved(size, bindings)
            graph.remark(f"the size {text(size)} must equal {text(value)}, and is tied to it")
        try:
            return build(graph)
        except SizeMismatchError as error:
            is_found = any(atom in graph.inner_dims for atom in atoms_of(*error.sizes))
            binding = _solve(*error.sizes, graph.measured if is_found else _input_sizes(graph))
            if binding is None or binding[0] in bindings:
                raise
            bindings[binding[0]] = binding[1]


def unify_if_possible(graph: Graph, a: Index, b: Index) -> None:
    """Starts the import again with a binding that makes the two sizes equal, if there is one."""
    if _solve(a, b, _input_sizes(graph)):
        require_equal(a, b, f"the sizes {text(a)} and {text(b)} must be equal")


def _input_sizes(graph: Graph) -> list[Index]:
    return [size for port in graph.inputs for size in port.shape]


def _resolved(size: Index, bindings: Mapping[Index, Index]) -> Index:
    for old, new in bindings.items():
        mapping: dict[Atom, Index] = {old: new} if isinstance(old, Dim) else {}
        size = new if size == old else substitute(size, mapping)
    return size


def _solve(a: Index, b: Index, input_sizes: Sequence[Index]) -> tuple[Index, Index] | None:
    """An input size, and the value that makes `a` equal `b`. No dimension is ever pinned to a number."""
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
