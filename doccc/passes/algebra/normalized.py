"""Recognizes the result of a normalization, which has no large offset whatever the model's input is."""

from doccc.ir.addressing import volume
from doccc.ir.expr import Apply, Expr, Load, const
from doccc.ir.fourier import as_fourier
from doccc.ir.index import upper
from doccc.ir.kinds import as_contraction, is_constant
from doccc.ir.operations import Op
from doccc.ir.traversal import accesses, axes_in, postorder
from doccc.passes.algebra.affine import is_data
from doccc.passes.algebra.graph import Graph

_LARGEST_OFFSET = 8  # in deviations
_MOST_MAPS = 8  # between a sum and the statistic that is made of it


def is_normalized(graph: Graph, value: Expr) -> bool:
    """Whether `value` is `(x - mean) / deviation * scale + shift`, with no shift far above the scale."""
    value, shift = _without_constant(graph, value, Op.ADD, neutral=0)
    value, scale = _without_constant(graph, value, Op.MUL, neutral=1)
    match value:
        case Apply(op=Op.MUL | Op.DIV, arguments=(centred, spread)):
            if not (_is_centred(graph, centred) and _is_deviation(graph, spread)):
                return False
        case _:
            return False
    shifts, scales = graph.constants.magnitudes(shift), graph.constants.magnitudes(scale)
    return shifts is not None and scales is not None and bool(shifts.max() <= _LARGEST_OFFSET * scales.max())


def _defined(graph: Graph, value: Expr) -> Expr:
    """The arithmetic behind loads of maps and behind roundings, over the axes of whichever nest has it."""
    while True:
        if isinstance(value, Apply) and value.op in (Op.ROUND_F16, Op.ROUND_BF16):
            (value,) = value.arguments
        elif isinstance(value, Load) and (producer := graph.producer(value)) and not producer.combiner:
            value = producer.value
        else:
            return value


def _without_constant(graph: Graph, value: Expr, op: Op, neutral: float) -> tuple[Expr, Expr]:
    """The data and the constant that `op` joins in `value`. If it does not, the constant is `neutral`."""
    value = _defined(graph, value)
    if isinstance(value, Apply) and value.op is op:
        data, constant = sorted(value.arguments, key=is_constant)
        if is_constant(constant):
            return _defined(graph, data), constant
    return value, const(neutral, value.dtype)


def _is_centred(graph: Graph, value: Expr) -> bool:
    match _defined(graph, value):
        case Apply(op=Op.SUB, arguments=(_, mean)):
            return _statistic(graph, mean) is not None
    return False


def _is_deviation(graph: Graph, value: Expr) -> bool:
    """Whether `value` is a standard deviation or its inverse."""
    nodes = postorder(*_statistic(graph, value) or ())
    return any(isinstance(node, Apply) and node.op is Op.SQRT for node in nodes)


def _statistic(graph: Graph, value: Expr) -> list[Expr] | None:
    """The maps that make `value` of plain sums. None if it reads no such sum, or any other data.

    It may also read a sample of the sums' terms, such as the element that squares are taken about.
    """
    samples: set[str] = set()
    summed: set[str] = set()
    maps: list[Expr] = []
    waiting = [value]
    while waiting and len(maps) < _MOST_MAPS:
        maps.append(waiting.pop())
        for read in filter(is_data, accesses(maps[-1])):
            if upper(volume(axes_in(read))) < upper(read.buffer.size):
                samples.add(read.buffer.name)
                continue
            producer = graph.producer(read)
            if producer is None or producer.combiner not in (None, Op.ADD):
                return None
            if as_contraction(producer) or as_fourier(producer):
                return None
            if producer.combiner is None:
                waiting.append(producer.value)
            else:
                summed.update(term.buffer.name for term in producer.reads)
    return None if waiting or is_constant(value) or samples - summed else maps
