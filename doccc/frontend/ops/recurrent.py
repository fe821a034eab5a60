"""Recurrent layers. The inputs of all steps are projected at once, so a step multiplies only its state."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from doccc.frontend.graph import Tensor, pointwise
from doccc.frontend.ops import contractions, control, scalar, views
from doccc.ir.expr import Expr, index_value, where
from doccc.ir.index import Index
from doccc.ir.types import DType

Activation: TypeAlias = Callable[[Expr], Expr]

Cell: TypeAlias = Callable[[Tensor, list[Tensor]], list[Tensor]]
"""Takes one step's projected input and the state, and gives the next state, which starts with the output."""


def run(
    cell: Cell, projected: Tensor, state: Sequence[Tensor], reverse: bool, lengths: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The outputs by time and batch, and the last state. Past its length, a sequence gives zeros."""
    graph, steps = projected.graph, projected.shape[0]
    limits = lengths and views.along(lengths.to(DType.I64), 0, 2)

    def body(counter: Index, old: list[Tensor]) -> control.Iteration:
        time = steps - 1 - counter if reverse else counter
        new = cell(views.select(projected, 0, time), old)
        if limits is None:
            return control.Iteration(new, new[:1])
        is_active = pointwise(lambda limit: scalar.less(index_value(time), limit), limits)
        kept = [pointwise(where, is_active, *pair) for pair in zip(new, old, strict=True)]
        return control.Iteration(kept, [pointwise(where, is_active, new[0], 0)])

    last, (outputs,) = control.loop(graph, steps, state, body)
    return views.flip(outputs, 0) if reverse else outputs, last


def project(x: Tensor, weight: Tensor, *biases: Tensor | None) -> Tensor:
    """`x @ weight.T` plus the biases, in the type that sums are made in."""
    result = contractions.matmul(x.to(weight.dtype), weight, transposed=True, dtype=x.dtype.value_type)
    given = [bias.widened() for bias in biases if bias]
    return result + sum(given[1:], given[0]) if given else result


def gates(x: Tensor, count: int, axis: int = -1) -> list[Tensor]:
    return views.split(x, axis, [x.shape[axis] // count] * count)


def plain_cell(weight: Tensor, activation: Activation) -> Cell:
    return lambda x, state: [pointwise(activation, project(state[0], weight) + x, dtype=state[0].dtype)]


def lstm_cell(
    weight: Tensor,
    order: str,
    activations: Sequence[Activation] = (scalar.sigmoid, scalar.tanh, scalar.tanh),
    peepholes: Sequence[Tensor] = (),
    is_coupled: bool = False,
    projection: Tensor | None = None,
) -> Cell:
    """`order` spells where the input, forget, cell and output gates lie in the weights, such as `ifco`.

    The peepholes are those of the input, output and forget gates. A coupled cell forgets what it lets in.
    """
    on_gate, on_input, on_output = activations

    def cell(x: Tensor, state: list[Tensor]) -> list[Tensor]:
        hidden, old = state[0], state[1].widened()
        sums = dict(zip(order, gates(project(hidden, weight) + x, 4), strict=True))
        looks = dict(zip("iof", peepholes, strict=False))

        def gate(name: str, memory: Tensor) -> Tensor:
            return pointwise(on_gate, sums[name] + looks[name].widened() * memory if looks else sums[name])

        admitted = gate("i", old)
        kept = pointwise(lambda share: 1 - share, admitted) if is_coupled else gate("f", old)
        new = kept * old + admitted * pointwise(on_input, sums["c"])
        output = gate("o", new) * pointwise(on_output, new)
        return [
            (project(output, projection) if projection else output).to(hidden.dtype),
            new.to(state[1].dtype),
        ]

    return cell


def gru_cell(
    weight: Tensor,
    bias: Tensor | None,
    order: str,
    activations: Sequence[Activation] = (scalar.sigmoid, scalar.tanh),
    resets_product: bool = True,
) -> Cell:
    """`order` spells where the reset and update gates lie, `rz` or `zr`; the candidate comes after them.

    The reset gate scales the candidate's product with the state, or else the state before that product.
    """
    on_gate, on_candidate = activations
    size = weight.shape[1]

    def part(x: Tensor, first: int, count: int) -> Tensor:
        return views.strided(x, 0, first * size, count * size)

    def cell(x: Tensor, state: list[Tensor]) -> list[Tensor]:
        (hidden,), inputs, count = state, gates(x, 3), 3 if resets_product else 2
        sums = gates(project(hidden, part(weight, 0, count), bias and part(bias, 0, count)), count)
        reset, update = (pointwise(on_gate, inputs[n] + sums[n]) for n in map(order.index, "rz"))
        old = hidden.widened()
        if resets_product:
            recalled = reset * sums[2]
        else:
            recalled = project(reset * old, part(weight, 2, 1), bias and part(bias, 2, 1))
        candidate = pointwise(on_candidate, inputs[2] + recalled)
        return [
            pointwise(lambda z, new, h: (1 - z) * new + z * h, update, candidate, old, dtype=hidden.dtype)
        ]

    return cell
