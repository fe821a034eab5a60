"""LSTM, GRU and RNN, with all their layers and directions."""

from collections.abc import Sequence

from doccc.frontend.graph import Tensor
from doccc.frontend.ops import recurrent, scalar, views
from doccc.frontend.sizes import require
from doccc.frontend.torch.call import Call, translates


@translates("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def _layers(
    call: Call, x: Tensor, first: Tensor | Sequence[Tensor], parameters: Sequence[Tensor], *options: float
) -> list[Tensor]:
    has_biases, layers, dropout, is_training, is_bidirectional, is_batch_first = options
    require(not (is_training and dropout), "its dropout is random; call eval() on the module")
    firsts = [first] if isinstance(first, Tensor) else first
    sides = 2 if is_bidirectional else 1
    each = len(parameters) // (int(layers) * sides)
    x = views.swap(x, 0, 1) if is_batch_first else x
    lasts: list[list[Tensor]] = []
    for _ in range(int(layers)):
        outputs = []
        for side in range(sides):
            w, r, *others = parameters[len(lasts) * each :][:each]
            biases, projections = (others[:2], others[2:]) if has_biases else ([], others)
            if call.operator == "lstm":
                cell = recurrent.lstm_cell(r, "ifco", projection=next(iter(projections), None))
            elif call.operator == "gru":
                cell = recurrent.gru_cell(r, biases.pop() if biases else None, "rz")
            else:
                cell = recurrent.plain_cell(r, scalar.tanh if call.operator == "rnn_tanh" else scalar.relu)
            state = [views.select(part, 0, len(lasts)) for part in firsts]
            output, last = recurrent.run(cell, recurrent.project(x, w, *biases), state, reverse=side == 1)
            outputs.append(output)
            lasts.append(last)
        x = views.concat(outputs, 2)
    x = views.swap(x, 0, 1) if is_batch_first else x
    return [x, *(views.stack(parts, 0) for parts in zip(*lasts, strict=True))]
