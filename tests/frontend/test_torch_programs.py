"""The ways in which a PyTorch model arrives, its inputs and outputs, mutation and dynamic shapes."""

import dataclasses

import pytest
import torch
from torch.export import Dim as Exported
from torch.utils import _pytree as pytree

from doccc.errors import InputError
from doccc.frontend import fingerprint
from doccc.ir.index import Dim
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_gives, assert_matches_eager, normal


class Nested(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)
        self.register_buffer("shift", normal(2), persistent=False)

    def forward(self, x, scale, pair):
        with torch.no_grad():
            y = self.layer(x) * scale + self.shift
        return {"logits": y, "states": (pair[0], None, pair[1] + torch.tensor([1.0, 2.0]))}


def test_keyword_arguments_and_nested_outputs():
    module, examples = Nested(), {"x": normal(4, 3), "scale": 2.5, "pair": (normal(1), normal(2))}
    program = imported(module, examples)
    assert [port.name for port in program.signature.inputs] == ["x", "pair_0", "pair_1"]
    assert [port.name for port in program.signature.outputs] == ["logits", "states_0", "states_2"]
    eager = module(**examples)
    assert_gives(program, (examples["x"], examples["pair"]), (eager["logits"], eager["states"][::2]))
    assert (program.nests[0].sources[0].name, program.nests[0].sources[0].file) == (
        "linear",
        "test_torch_programs.py",
    )


def test_ports_can_be_renamed():
    signature = imported(Function(torch.neg), normal(2), input_names=("a",), output_names=("b",)).signature
    assert (signature.inputs[0].name, signature.outputs[0].name) == ("a", "b")
    with pytest.raises(InputError, match="2 output names were given, but the model has 1"):
        imported(Function(torch.neg), normal(2), output_names=("a", "b"))


@dataclasses.dataclass
class Answer:
    low: torch.Tensor
    high: torch.Tensor


def test_a_file_whose_output_class_is_not_registered(tmp_path):
    x, path = normal(3), tmp_path / "model.pt2"
    torch.export.register_dataclass(Answer, serialized_type_name="elsewhere.Answer")
    torch.export.save(torch.export.export(Function(lambda x: Answer(x - 1, x + 1)), (x,)), path)
    pytree._deregister_pytree_node(Answer)
    program = imported(path)
    assert [port.name for port in program.signature.outputs] == ["output_0", "output_1"]
    assert_gives(program, x, (x - 1, x + 1))
    assert fingerprint(path) is not None
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut off"):
        imported(path)


def test_a_function_in_a_file(tmp_path):
    (tmp_path / "neighbour.py").write_text("SIZE = 3\n")
    (tmp_path / "net.py").write_text(
        "import torch, neighbour\n"
        "def build(): return torch.nn.Tanh(), (torch.ones(neighbour.SIZE),)\n"
        "def bare(): return torch.nn.Tanh()\n"
        "def broken(): raise KeyError('weights')\n"
    )
    assert_gives(imported(f"{tmp_path}/net.py:build"), normal(3), normal(3).tanh())
    for name, message in [
        ("bare", "must return"),
        ("broken", "KeyError: 'weights'"),
        ("absent", "no function"),
    ]:
        with pytest.raises(InputError, match=message):
            imported(f"{tmp_path}/net.py:{name}")


def test_a_state_dict_is_no_model(tmp_path):
    weights = Nested().state_dict()
    for path in (tmp_path / "a.pt", tmp_path / "a.pt2"):
        torch.save(weights, path)
    for model in (weights, *tmp_path.iterdir()):
        with pytest.raises(InputError, match="state dict"):
            imported(model)


def test_in_place_operators_on_fresh_values_are_not_traced_again(monkeypatch):
    monkeypatch.delattr(torch.export.ExportedProgram, "run_decompositions")
    assert_matches_eager(lambda x: (x * 2).add_(x).relu_(), normal(4))


def writes_through_a_view(x):
    y = x * 2
    y[1:, 0] += 5
    return y


def writes_under_a_view(x):
    y = x * 2
    row = y[0]
    y.relu_()
    return row


def writes_through_dropout(x):
    y = x * 2
    torch.nn.functional.dropout(y, training=False).add_(1)
    return y


@pytest.mark.parametrize("function", [writes_through_a_view, writes_under_a_view, writes_through_dropout])
def test_every_alias_sees_a_write(function):
    assert_matches_eager(function, normal(3, 4))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (torch.nn.Dropout(), r"eval\(\)"),
        (torch.nn.BatchNorm1d(4), r"eval\(\)"),
        (Function(torch.poisson), "does not support:\n  poisson"),
        (Function(lambda x: x.repeat_interleave(x[0].long(), 1)), "--bound repeat_interleave=N"),
        (Function(lambda x: x if x.sum() > 0 else -x), "could not trace"),
    ],
)
def test_what_cannot_be_compiled_is_refused(module, message):
    with pytest.raises(InputError, match=message):
        imported(module, normal(3, 4))


def export(function, inputs, *dims):
    return torch.export.export(Function(function), inputs, dynamic_shapes=(dims,))


def test_dynamic_shapes_become_dimensions():
    def forward(x):
        batch, _, length = x.shape
        scaled = x.reshape(batch * 2, -1) / length**0.5 + torch.arange(length)
        wide = torch.nn.functional.interpolate(x, scale_factor=2, mode="linear")
        return scaled, wide[..., ::3], x[..., -1], x.new_full((length // 2 + 1,), batch)

    program = export(forward, (normal(3, 2, 7),), {0: Exported("batch", max=8), 2: Exported.DYNAMIC})
    with pytest.raises(InputError, match="--dim inputs_0_2=1"):
        imported(program)
    with pytest.raises(InputError, match=r"exported for 0\.\.8, not 9\.\.12"):
        imported(program, dims={"inputs_0_0": (9, 12), "inputs_0_2": (4, 20)})
    result = imported(program, dims={"inputs_0_2": (4, 20)})
    assert result.signature.dims == (Dim("batch", 1, 8), Dim("inputs_0_2", 4, 20))
    for x in (normal(1, 2, 4), normal(8, 2, 19)):
        assert_gives(result, x, forward(x))


def test_a_size_may_be_zero_or_a_sum():
    def forward(past, new, mask):
        return torch.cat([past, new]) * mask

    sizes = {0: Exported("past")}, {0: Exported("new")}, {0: Exported.DYNAMIC}
    program = export(forward, (normal(3), normal(2), normal(5)), *sizes)
    result = imported(program, dims={"inputs_0_0": (0, 8), "inputs_1_0": (1, 4)})
    for past in (0, 6):
        inputs = (normal(past), normal(1), normal(past + 1))
        assert_gives(result, inputs, forward(*inputs))


def test_a_size_that_guards_hold_from_both_sides_is_tied():
    def forward(past, new, mask):
        total = past.shape[0] + new.shape[0]
        return mask + new.sum() if total <= mask.shape[0] <= total else mask

    program = export(forward, (normal(3), normal(2), normal(5)), *[{0: Exported.DYNAMIC}] * 3)
    result = imported(program, dims={"inputs_0_0": (0, 8), "inputs_1_0": (1, 4), "inputs_2_0": (1, 12)})
    past, new = result.signature.dims
    assert result.signature.inputs[2].shape == (past + new,)
