"""Branches, loops and recurrent layers."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from doccc.errors import InputError
from doccc.frontend.found_sizes import within_bound
from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.onnx.node import AnyRank, Node, Value, translates
from doccc.frontend.ops import caches, control, recurrent, scalar, views
from doccc.frontend.sizes import axis_of, require, require_equal, same_shape, text
from doccc.ir.expr import Expr, where
from doccc.ir.index import Index, Symbolic, bounds, minimum, upper
from doccc.ir.types import DType


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    require(
        len(tensors) == len(values), "a sequence cannot pass through a loop, or a branch that data decide"
    )
    return tensors


@translates("If")
def _if(node: Node, condition: Tensor) -> tuple[Value, ...]:
    if (known := node.graph.known(condition)) is not None:
        return tuple(node.run(node.get("then_branch" if known.item() else "else_branch"), []))

    if squeezed := _squeezed_if_unit(node):
        return (squeezed,)

    def arm(name: str, view: caches.View | None = None) -> list[Tensor]:
        return _tensors(node.run(node.get(name), [], view))

    return tuple(caches.branch(condition, partial(arm, "then_branch"), partial(arm, "else_branch")))


def _squeezed_if_unit(node: Node) -> AnyRank | None:
    """TorchScript writes `squeeze(axis)` of an open size as a choice between Squeeze and Identity."""
    arms = [node.get(name) for name in ("then_branch", "else_branch")]
    squeezing, keeping = ([inner for inner in arm.node if inner.op_type != "Constant"] for arm in arms)
    if [[inner.op_type for inner in nodes] for nodes in (squeezing, keeping)] != [["Squeeze"], ["Identity"]]:
        return None
    if squeezing[0].input[0] != keeping[0].input[0] or any(len(arm.output) != 1 for arm in arms):
        return None
    (x,) = _tensors(node.run(arms[1], []))
    unit = next((size for size in x.shape if isinstance(size, Symbolic) and bounds(size)[0] <= 1), None)
    return None if unit is None else AnyRank(x.graph, x.buffer, unit)


@translates("Loop")
def _loop(
    node: Node, limit: Tensor | None = None, starts: Tensor | None = None, *state: Value
) -> tuple[Value, ...]:
    graph, proto, carried = node.graph, node.get("body"), len(state)
    require(len(proto.input) == carried + 2, f"its body must take {carried + 2} inputs")
    stacks = len(proto.output) > carried + 1
    bound = graph.given_bound() if stacks else None

    def declared(x: Tensor, position: int) -> Tensor:
        """Some exporters give the counter and the condition one axis."""
        return views.reshape(x, [1] * len(proto.input[position].type.tensor_type.shape.dim))

    def body(counter: Index, old: list[Tensor]) -> control.Iteration:
        given = [declared(graph.size(counter), 0), declared(graph.full((), True, DType.BOOL), 1), *old]
        goes_on, *results = _tensors(node.run(proto, given))
        return control.Iteration(results[:carried], results[carried:], goes_on)

    count: Index = control.UNBOUNDED
    if limit and stacks and bound is None:
        (count,) = node.found_sizes(pointwise(scalar.larger, limit, 0))
    elif limit:
        count = control.size_from(limit, control.UNBOUNDED)
    # One iteration more than the bound allows shows that the loop would not have ended there.
    count = count if bound is None else minimum(count, bound + 1)
    last, stacked = control.loop(graph, count, _tensors(state), body, starts)
    if bound is not None and upper(count) > bound:
        graph.scopes.current.checks.append(within_bound(graph.size(stacked[0].shape[0]), bound).buffer.name)
    return (*last, *stacked)


@translates("Scan")
def _scan(node: Node, *inputs: Tensor) -> tuple[Tensor, ...]:
    if "sequence_lens" not in (formal.name for formal in node.schema.inputs):
        return _scan_once(node, inputs)
    lengths, *batched = inputs
    require(lengths is None, "its sequence_lens is not supported; convert the model to opset 9 or later")
    return tuple(
        control.scan([], batched, lambda _, items: control.Iteration([], _scan_once(node, items)))[1]
    )


def _scan_once(node: Node, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    carried = len(inputs) - node.get("num_scan_inputs")
    require(0 <= carried < len(inputs), "num_scan_inputs does not fit its inputs")

    def each(tensors: Sequence[Tensor], *names: str) -> Iterator[tuple[Tensor, int, int]]:
        axes, directions = (node.get(name) or [0] * len(tensors) for name in names)
        return zip(tensors, axes, directions, strict=True)

    def body(old: list[Tensor], items: list[Tensor]) -> control.Iteration:
        results = _tensors(node.run(node.get("body"), [*old, *items]))
        return control.Iteration(results[:carried], results[carried:])

    directions = "directions" if "directions" in node.schema.attributes else "scan_input_directions"
    sequences = [
        _directed(_moved(x, axis, 0), is_reversed)
        for x, axis, is_reversed in each(inputs[carried:], "scan_input_axes", directions)
    ]
    last, stacked = control.scan(inputs[:carried], sequences, body)
    outputs = each(stacked, "scan_output_axes", "scan_output_directions")
    return (*last, *(_moved(_directed(y, is_reversed), 0, axis) for y, axis, is_reversed in outputs))


def _directed(x: Tensor, is_reversed: int) -> Tensor:
    return views.flip(x, 0) if is_reversed else x


def _moved(x: Tensor, source: int, target: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(axis_of(target, x.rank), order.pop(axis_of(source, x.rank)))
    return views.permute(x, order)


# Each takes its operand, and then as many of alpha and beta as it has defaults for.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "elu": (scalar.elu, (1,)),
    "hardsigmoid": (scalar.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (scalar.leaky_relu, (0.01,)),
    "relu": (scalar.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: scalar.tanh(x * beta) * alpha, (1, 1)),
    "sigmoid": (scalar.sigmoid, ()),
    "softplus": (scalar.softplus, ()),
    "softsign": (scalar.softsign, ()),
    "tanh": (scalar.tanh, ()),
    "thresholdedrelu": (scalar.thresholded_relu, (1,)),
}
_USUAL_ACTIVATIONS = {"RNN": [b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _activations(node: Node, directions: int) -> list[list[recurrent.Activation]]:
    """Those of each direction. `clip` bounds what goes into the gates, but not an LSTM's memory."""
    usual = _USUAL_ACTIVATIONS[node.operator]
    names = (node.get("activations") or usual * directions)[: len(usual) * directions]
    require(len(names) == len(usual) * directions, f"it needs {len(usual)} activations for each direction")
    parameters = [iter(node.get(name, ())) for name in ("activation_alpha", "activation_beta")]

    def activation(position: int, name: str) -> recurrent.Activation:
        if name.lower() not in _ACTIVATIONS:
            raise InputError(f"there is no activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        values = [next(given, default) for given, default in zip(parameters, defaults, strict=False)]
        is_of_memory = position % len(usual) == 2
        clip = math.inf if is_of_memory else node.get("clip", math.inf)
        return lambda x: function(x if clip == math.inf else scalar.clamp(x, -clip, clip), *values)

    functions = [activation(position, name.decode()) for position, name in enumerate(names)]
    return [functions[start : start + len(usual)] for start in range(0, len(functions), len(usual))]


@translates("RNN", "GRU", "LSTM")
def _recurrent(
    node: Node,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    first_hidden: Tensor | None = None,
    first_memory: Tensor | None = None,
    peepholes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    reversals = [False, True] if direction == "bidirectional" else [direction == "reverse"]

    def by_time(y: Tensor) -> Tensor:
        return views.swap(y, 0, 1) if node.get("layout") else y

    x, size = by_time(x), r.shape[-1]
    shape, rows = (len(reversals), x.shape[1], size), (len(reversals), _GATES[node.operator] * size)
    require_equal(node.get("hidden_size", size), size, f"its hidden_size is not that of R, {text(size)}")
    require(
        same_shape(w.shape[:2], rows) and same_shape(r.shape[:2], rows), f"W and R must start {text(rows)}"
    )
    firsts = [first_hidden, first_memory][: 1 + (node.operator == "LSTM")]
    state = [by_time(first) if first else node.graph.full(shape, 0, x.dtype) for first in firsts]
    for first in state:
        for own, wanted in zip(first.shape, shape, strict=True):
            require_equal(own, wanted, f"its first state is {text(first.shape)}, not {text(shape)}")

    outputs, lasts = [], []
    for side, activations in enumerate(_activations(node, len(reversals))):
        own_w, own_r, *own_state = (views.select(y, 0, side) for y in (w, r, *state))
        biases = recurrent.gates(views.select(bias, 0, side), 2) if bias else []
        if node.operator == "GRU":
            inner = biases.pop() if biases else None
            cell = recurrent.gru_cell(own_r, inner, "zr", activations, bool(node.get("linear_before_reset")))
        elif node.operator == "LSTM":
            looks = recurrent.gates(views.select(peepholes, 0, side), 3) if peepholes else []
            cell = recurrent.lstm_cell(own_r, "iofc", activations, looks, bool(node.get("input_forget")))
        else:
            cell = recurrent.plain_cell(own_r, activations[0])
        output, last = recurrent.run(
            cell, recurrent.project(x, own_w, *biases), own_state, reversals[side], lengths
        )
        outputs.append(output)
        lasts.append([_unless_empty(y, lengths) for y in last] if lengths else last)
    sequence = views.stack(outputs, 1)
    sequence = views.permute(sequence, [2, 0, 1, 3]) if node.get("layout") else sequence
    return (sequence, *(by_time(views.stack(sides, 0)) for sides in zip(*lasts, strict=True)))


def _unless_empty(state: Tensor, lengths: Tensor) -> Tensor:
    """A sequence of no steps ends in zeros, as in ONNX Runtime. The standard does not say."""
    return pointwise(lambda n, value: where(scalar.less(0, n), value, 0), views.along(lengths, 0, 2), state)
