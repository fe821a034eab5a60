"""Recurrent layers whose time loop is inside one kernel."""

import pytest
import torch
from torch import nn

import doccc
from doccc.directives.entries import Entry
from doccc.ir.interpreter import run
from doccc.ir.parser import parse
from doccc.ir.printer import program_text
from doccc.options import Options
from doccc.tuner.request import request_for
from doccc.tuner.workload import workload_of
from tests.frontend import support
from tests.frontend.support import assert_same, draw, imported, onnx_runtime
from tests.support.planning import canonical, plan_for


def layer(operator, gates, hidden, batch, attributes=""):
    """Its weights are inputs."""
    weights = f"float[1, {gates * hidden}, 2] w, float[1, {gates * hidden}, {hidden}] r"
    node = f"y, h = {operator}<hidden_size={hidden}{attributes}>(x, w, r)"
    return support.parse(f"(float[3, {batch}, 2] x, {weights}) => (y, h) {{ {node} }}")


def optimized(model, *archs, entries=()):
    return canonical(imported(model), Options("cuda", archs=archs, directives=entries))


def has_recurrence(program):
    return any(region.recurrence for region in program.regions)


@pytest.mark.parametrize(
    "model",
    [
        layer("LSTM", 4, 5, 3, ', direction="reverse"'),
        layer("GRU", 3, 6, 1, ", linear_before_reset=1"),
        layer("RNN", 1, 7, 2),
    ],
    ids=["lstm", "gru", "rnn"],
)
def test_a_recurrence_keeps_its_meaning(model):
    program = optimized(model, "sm_80")
    assert has_recurrence(program)
    assert parse(program_text(program)).regions == program.regions
    inputs = draw(model)
    plan = plan_for(imported(model), Options("cuda", archs=("sm_80",)))
    for each in (program, plan.program):
        assert_same(run(each, inputs), onnx_runtime(model, inputs))
    refusals = [workload_of(text).refusal for text in request_for(program, "cuda", []).regions]
    assert sum("recurrence" in (refusal or "") for refusal in refusals) == 1


@pytest.mark.parametrize(
    ("model", "archs", "entries", "reason"),
    [
        (layer("LSTM", 4, 256, 2), ("sm_90a", "sm_80"), (), "too many"),
        (layer("LSTM", 4, 64, 4096), ("sm_90a",), (), "too many"),
        (layer("GRU", 3, 8, 2), ("sm_90a",), (), "more than one product"),
        (layer("LSTM", 4, 8, 2), ("sm_90a",), (Entry(1, "", "*", part=3, recipe="warp"),), "a directive"),
    ],
)
def test_a_loop_that_stays_on_the_host_says_why(model, archs, entries, reason):
    program = optimized(model, *archs, entries=entries)
    assert not has_recurrence(program)
    assert any(reason in remark.message for remark in program.remarks)


def test_rows_that_read_each_other_stay_on_the_host():
    model = support.parse("""(float[4, 4] h, float[3, 4, 4] x, float[4, 4] w) => (last) {
        last = Scan<num_scan_inputs=1, body = step (float[4, 4] old, float[4, 4] given) => (float[4, 4] new) {
            turned = Transpose(old)
            product = MatMul(turned, w)
            new = Add(product, given)
        }>(h, x)
    }""")
    program = optimized(model, "sm_90a")
    assert any("depend on each other" in remark.message for remark in program.remarks)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.LSTM(4, 150), nn.GRU(150, 12)

    def forward(self, x):
        y, (_, memory) = self.wide(x)
        return self.narrow(y)[0], memory


def test_a_cluster_takes_rows_through_all_steps(cuda_device):
    torch.manual_seed(0)
    module, batch = Layers().eval().requires_grad_(False), torch.export.Dim("batch", min=1, max=16)
    exported = torch.export.export(module, (torch.randn(3, 2, 4),), dynamic_shapes=({1: batch},))
    library = doccc.compile(exported, target="cuda", arch="sm_90a")
    regions = [region for region in library.report["regions"] if region["kind"] == "recurrence"]
    assert [region["variants"][-1]["parameters"]["blocks"] > 1 for region in regions] == [True, False]
    for rows in (1, 15):
        x = torch.randn(3, rows, 4)
        for result, wanted in zip(library(x), module(x), strict=True):
            torch.testing.assert_close(result, wanted, atol=2e-6, rtol=1e-5)
