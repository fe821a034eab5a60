"""torch.compile with the option `freeze`."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import doccc
from doccc.torch_backend import libraries


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 3), nn.BatchNorm1d(3)
        self.norm.running_mean.normal_()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.norm(self.layer(x)) * self.calls


@torch.no_grad()
def test_frozen_weights_are_constants_of_their_own_module_and_values(backend, monkeypatch):
    built = []

    def counted(*arguments, **options):
        model = doccc.compile(*arguments, **options)
        built.append((len(model.inputs), weakref.ref(model)))
        return model

    def check(module, fast):
        x, twin = torch.randn(2, 4), copy.deepcopy(module)
        torch.testing.assert_close((fast(x), module.calls), (twin(x), twin.calls))

    monkeypatch.setattr(libraries, "compile", counted)
    modules = [Counting().eval() for _ in range(2)]
    compiled = [torch.compile(each, backend=backend, options={"freeze": True}) for each in modules]
    for turn in (0, 1, 0, 1):
        check(modules[turn], compiled[turn])
    assert [inputs for inputs, _ in built] == [3, 3]  # the anchor, x and the written buffer

    modules[0].load_state_dict(Counting().state_dict())
    check(modules[0], compiled[0])
    del modules[1], compiled[1]
    gc.collect()
    gc.collect()  # The first frees the weights, and so discards the library.
    assert [model() is not None for _, model in built] == [False, False, True]


def test_frozen_weights_follow_each_way_of_changing_them(backend):
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    compiled = torch.compile(module, backend=backend, options={"freeze": True})

    def check():
        for _ in range(2):  # The second call takes a shorter path.
            torch.testing.assert_close(compiled(x), module(x))

    def step_a_fused_optimizer():
        module.weight.grad = torch.ones(3, 4)
        torch.optim.SGD(module.parameters(), lr=1, fused=True).step()

    def move():
        module.weight.data = module.weight.data * 2

    with torch.no_grad():
        check()
        for change in (module.weight[0].neg_, step_a_fused_optimizer, move):
            change()
            check()
    with torch.inference_mode():
        module.bias = nn.Parameter(torch.randn(3))  # It has no version counter.
        with pytest.warns(UserWarning, match="made in inference mode"):
            check()
        module.bias += 1
        check()


@torch.no_grad()
def test_frozen_attention_in_16_bits_has_the_regions_that_doccc_compile_gives(backend, monkeypatch):
    built = []

    def recorded(*arguments, **options):
        built.append(doccc.compile(*arguments, **options))
        return built[-1]

    monkeypatch.setattr(libraries, "compile", recorded)
    layer, x = nn.TransformerEncoderLayer(32, 2, 48).eval().half(), torch.randn(24, 2, 32).half()
    frozen = torch.compile(layer, backend=backend, options={"freeze": True})

    torch.testing.assert_close(frozen(x), recorded(layer, (x,))(x))
    ours, theirs = ([(r["kind"], r["precision"], r["bytes"]) for r in m.report["regions"]] for m in built)
    assert ours == theirs
