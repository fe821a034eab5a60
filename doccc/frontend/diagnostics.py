"""Saying where in the user's model something is, and what is wrong there."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from doccc.errors import InputError
from doccc.frontend.graph import Graph, Tensor
from doccc.frontend.sizes import text
from doccc.ir.addressing import dims_in, extents
from doccc.ir.nests import Source
from doccc.ir.program import Program
from doccc.ir.transform import indices_of
from doccc.ir.verifier import bounds_breach

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')
_LIBRARY = re.compile(r".*/(?:site|dist)-packages/")
_MOST_NAMES = 5


def source_of(name: str, stack_trace: str | None, module: str | None = None) -> Source:
    """The node, at the innermost frame outside PyTorch. No folder of the exporter's machine is kept."""
    for path, line in reversed(_FRAME.findall(stack_trace or "")):
        path = path.replace("\\", "/")
        file = _LIBRARY.sub("", path) if _LIBRARY.match(path) else path.rpartition("/")[2]
        if not file.startswith(("torch/", "<")):
            return Source(name, file, int(line), module)
    return Source(name, module=module)


@contextmanager
def importing(graph: Graph, source: Source, operator: str, operands: Iterable[object] = ()) -> Iterator[None]:
    """Credits the nests built inside to `source`, and names it in any error.

    Operators unpack and pair up their shapes and attributes freely, so a node whose ranks or lengths
    disagree surfaces as one of Python's own errors.
    """
    outer, graph.source = graph.source, source
    node = f"node {source.name!r} ({operator}){_place(source)}"
    try:
        yield
    except InputError as error:
        error.args = (f"{node}: {error}",)
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        given = ", ".join(f"{x.dtype}{text(x.shape)}" for x in operands if isinstance(x, Tensor))
        raise InputError(
            f"{node}: its operands ({given}) and attributes are not of a form that doccc takes. "
            "If the model runs in its own framework, spell this step with other operators"
        ) from error
    finally:
        graph.source = outer


def check_reads(program: Program) -> Program:
    """Refuses a node whose operands' shapes disagree so that it would read outside one of them.

    Open sizes are tried at the ends of their ranges, unless a loop or a branch may rule those out.
    """
    for nest in program.nests:
        is_conditional = program.control and dims_in(*indices_of(nest), *extents(nest.all_axes))
        if nest.source and not is_conditional and bounds_breach(nest, program.signature):
            shapes = ", ".join(dict.fromkeys(text(read.buffer.shape) for read in nest.reads))
            raise InputError(
                f"node {nest.source.name!r}{_place(nest.source)}: the shapes of its operands do not fit, "
                f"so it would read outside one of {shapes}"
            )
    return program


def _place(source: Source) -> str:
    return f" at {source.file}:{source.line}" if source.file else ""


def unsupported(nodes: Mapping[str, Sequence[str]], reasons: Mapping[str, str]) -> InputError:
    """One error for all the operators that cannot be imported, given the names of the nodes of each."""
    lines = ["the model uses operators that doccc does not support:"]
    for operator, names in sorted(nodes.items()):
        reason = f" ({reasons[operator]})" if operator in reasons else ""
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        lines.append(f"  {operator}{reason}: {', '.join(map(repr, names[:_MOST_NAMES]))}{more}")
    lines.append("Define one as a NumPy function with @doccc.operator, and give its file with --operators")
    return InputError("\n".join(lines))
