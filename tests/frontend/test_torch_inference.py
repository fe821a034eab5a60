"""Types and shapes are eager PyTorch's, even where a release infers others while it traces."""

import pytest
import torch

from doccc.errors import InputError
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_gives, assert_matches_eager, normal


def counting(x):
    _, inverse, counts = x.round().unique(return_inverse=True, return_counts=True)
    return inverse, counts, inverse + (2**24 + 1), counts.cumsum(0), counts / 2


class Classifier(torch.nn.Module):
    def __init__(self, head, dtype=torch.float32, **options):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = torch.nn.LSTM(4, 6, bidirectional=True, dtype=dtype, **options), head

    def forward(self, x):
        return self.head(*self.lstm(x)[1])


def joined(h, c):
    return torch.cat([h[-2], h[-1]], 1), c.sum(1)


def test_the_places_of_unique_values_are_integers():
    def forward(x):
        values, inverse, counts = x.round().unique(return_inverse=True, return_counts=True)
        return values[inverse], torch.ones(2, dtype=inverse.dtype), counts.float(), counts

    assert_matches_eager(forward, normal(3, 4))


@pytest.mark.parametrize("options", [{"proj_size": 2}, {"dtype": torch.float64}])
def test_a_model_sees_the_true_shape_of_an_lstm_state(options):
    model = Classifier(lambda h, c: (h.transpose(0, 1).reshape(h.size(1), -1), c / c.dim()), **options)
    inputs = (normal(5, 3, 4).to(options.get("dtype")),)
    torch.export.export(model, inputs)  # An earlier trace must leave nothing behind in PyTorch's caches.
    assert_gives(imported(model, inputs), inputs, model(*inputs))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_takes_any_length(kind):
    torch.manual_seed(0)
    layer = kind(4, 6, batch_first=True, bidirectional=True).requires_grad_(False)
    program = imported(layer, (normal(3, 5, 4),), dims={"input_1": (1, 9)})
    for x in (normal(3, 1, 4), normal(3, 9, 4)):
        assert_gives(program, (x,), layer(x))


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    "model", [Function(counting), Classifier(joined, proj_size=2)], ids=["unique", "lstm"]
)
def test_a_program_that_its_user_exported(model, is_saved, tmp_path):
    inputs = (normal(5, 3, 4),)
    program = torch.export.export(model, inputs)
    if is_saved:
        torch.export.save(program, tmp_path / "model.pt2")
    assert_gives(imported(tmp_path / "model.pt2" if is_saved else program), inputs, model(*inputs))


def with_float_places(function, inputs):
    """The program as PyTorch 2.11 exports it, whichever release is installed."""
    program = torch.export.export(Function(function), inputs)

    def as_float(x):
        return x.float() if torch.is_tensor(x) and x.dtype == torch.int64 else x

    for node in program.graph.nodes:
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            node.update_kwarg("dtype", torch.float32)
        elif node.op == "call_function" and "val" in node.meta:
            node.meta["val"] = torch.fx.node.map_aggregate(node.meta["val"], as_float)
    return program


def test_a_mistake_in_a_program_is_not_believed():
    inputs = (normal(3, 4),)
    assert_gives(imported(with_float_places(counting, inputs)), inputs, counting(*inputs))


def test_a_program_that_relies_on_a_mistake_is_refused():
    # The tracer takes this cast to return its operand, and puts it in the place of the counts from then on.
    program = with_float_places(lambda x: x.unique(return_counts=True)[1].float(), (normal(3, 4),))
    with pytest.raises(InputError, match=r"wrong type or shape .* '_unique2'; compile the module itself"):
        imported(program)


@pytest.mark.parametrize("shape", [(), (7,), (3, 4)])
def test_counts_without_an_inverse(shape):
    assert_matches_eager(lambda x: x.round().unique(return_counts=True), normal(*shape))
