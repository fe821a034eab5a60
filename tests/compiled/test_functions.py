"""Several functions in one library, which share their weights and their state."""

import copy
import json
import pickle
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from torch import nn

import doccc
from doccc.errors import InputError
from doccc.tuner.budget import shares_of
from tests.backend_cuda.host import has_real_gpu
from tests.frontend.support import imported
from tests.frontend.torch_support import normal
from tests.runtime.programs import build_program
from tests.support.accuracy import error_between

W = normal(32, 32) / 6
GRAPHS = {
    "encode": """(float[source, 32] x) => (float[source, 32] "present.memory") {
        "present.memory" = MatMul(x, w)
    }""",
    "decode": """(float[1, 32] x, float[source, 32] "past.memory", float[past, 32] "past.seen")
        => (float[1, 32] y, float[total, 32] "present.seen") {
        "present.seen" = Concat<axis=0>("past.seen", x)
        both = Concat<axis=0>("past.memory", "present.seen")
        first = Constant<value_ints=[0]>()
        all = ReduceSum(both, first)
        y = MatMul(all, w)
    }""",
    "project": "(float[rows, 32] x) => (float[rows, 32] y) { y = MatMul(x, w) }",
}
RANGES = {"source": (1, 9), "past": (0, 7), "project:rows": (1, 6)}


def graph(name):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {name} {GRAPHS[name]}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(W.numpy(), "w"))
    return model


def translating(**options):
    models = {name: graph(name) for name in GRAPHS}
    return doccc.compile(models, **{"dims": RANGES, "state": {"present.*": "past.*"}} | options)


@pytest.fixture(scope="module")
def translator(target, tmp_path_factory):
    path = tmp_path_factory.mktemp("functions") / "libtranslator.so"
    return translating(target=target, output=path, name="translator")


def test_one_function_fills_a_cache_that_another_reads(translator):
    encode, decode, project = translator.functions.values()
    state, tokens = translator.new_state(), normal(3, 32)
    with pytest.raises(InputError, match="First call the function that fills it"):
        decode(tokens[:1], state=state)
    for step, source in enumerate((normal(9, 32), normal(2, 32), normal(4, 32))):
        assert encode(source, state=state) == ()
        wanted = torch.cat([source @ W, tokens[: step + 1]]).sum(0, keepdim=True) @ W
        torch.testing.assert_close(decode(tokens[step : step + 1], state=state), wanted)
        torch.testing.assert_close(project(source[:6]), source[:6] @ W)

    assert state.dims == {"source": 4, "past": 3}
    assert (encode.dims, project.dims) == ({"source": (1, 9)}, {"rows": (1, 6)})


def test_functions_share_the_models_state_and_end_with_it(translator):
    model = copy.copy(translator)
    decode = model.functions["decode"]
    model(normal(2, 32))
    decode(normal(1, 32))
    assert (model.state.dims, translator.state.dims) == ({"source": 2, "past": 1}, {"source": 0, "past": 0})

    project, x = pickle.loads(pickle.dumps(model.functions["project"])), normal(3, 32)
    model.close()
    torch.testing.assert_close(project(x), x @ W)
    with pytest.raises(InputError, match="is closed"):
        decode(normal(1, 32))


def test_functions_from_c(translator):
    if translator.target == "cuda" and not has_real_gpu():
        pytest.skip("the emulator serves only this process")
    subprocess.run([build_program("functions_client", translator.path.parent, translator.path)], check=True)


class Memory(nn.Module):
    """It notes its input in a buffer, or else recalls rows of that."""

    def __init__(self, recalls, first=1.0, rows=4):
        super().__init__()
        self.recalls = recalls
        self.register_buffer("notes", torch.full((rows, 3), first))

    def forward(self, x):
        if self.recalls:
            return self.notes.index_fill(1, x[:1], 0)[x]
        self.notes += x
        return x.sum()


def test_a_buffer_that_one_module_writes_is_state_in_one_that_reads_it():
    rows, x = torch.tensor([2, 0]), normal(4, 3)
    model = doccc.compile(
        {"recall": (Memory(True), (rows,)), "note": (Memory(False), (x,))},
        dynamic_shapes={"recall": ({0: torch.export.Dim("count", min=1, max=5)},)},
        input_names={"recall": ["rows"]},
    )
    model.functions["note"](x)

    torch.testing.assert_close(model(rows=rows), (x + 1).index_fill(1, rows[:1], 0)[rows])
    np.testing.assert_array_equal(model.state.tensors["notes"], x + 1)
    with pytest.raises(InputError, match=r"out of range.*'rows'"):
        model(torch.tensor([1, 4]))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"rows": 1}, r"'notes' is f32\[4, 3\] in 'a' and f32\[1, 3\] in 'b'"),
        ({"first": 0.0}, "other values"),
    ],
)
def test_state_of_one_name_must_agree(other, message):
    with pytest.raises(InputError, match=message):
        doccc.compile({"a": (Memory(False), normal(1, 3)), "b": (Memory(False, **other), normal(1, 3))})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": RANGES | {"batch": 1}}, "no function has the dimension 'batch'"),
        ({"dims": RANGES | {"encode:past": 1}}, "'encode' has no dimension 'past'"),
        ({"dims": {"source": 2, "past": (0, 3)}}, "in function 'project': the model leaves 'rows' open"),
        ({"input_names": ["x"]}, "input_names must be a dict"),
        ({"schedule": {"region": [{"match": "*", "function": "decoder"}]}}, "did you mean 'decode'"),
        ({"precision": "int8", "calibrate": [(normal(1, 32),)]}, "fit one function"),
    ],
)
def test_options_that_fit_no_function_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        translating(**options)


def test_the_commands_take_functions(cli):
    onnx.save(graph("project"), "p.onnx")
    words = "compile", "one=p.onnx", "many=p.onnx", "--dim", "one:rows=1", "--dim", "rows=2..6"
    assert "give its path with -o" in cli(*words).err
    assert "as in NAME=q.onnx" in cli(*words, "q.onnx", "-o", "m.so").err
    assert cli(*words, "-o", "m.so").status == 0

    assert "--function one or many" in cli("run", "m.so").err
    assert "no function 'few'" in cli("bench", "m.so", "--function", "few").err
    assert "[2, 32]" in cli("run", "m.so", "--function", "many").out
    assert cli("check", "m.so", "p.onnx", "--function", "one").status == 0
    reports = json.loads(cli("explain", "m.so", "--json", "--schedule", "s.toml").out)["functions"]
    assert [report["regions"][0]["flops"] for report in reports.values()] == [2048, 12288]

    Path("s.toml").write_text(Path("s.toml").read_text() + '[[region]]\nmatch = "absent"\n')
    again = cli(*words, "-o", "m.so", "--schedule", "s.toml", "--remark-pass", "schedule")
    assert again.err.count("matches nothing") == 1
    assert "function many" in again.err
    assert "its default schedule" not in again.err


def test_the_time_to_tune_goes_by_work():
    sizes = {"tiny": 2, "small": 100, "large": 300}
    programs = {name: imported(graph("project"), dims={"rows": (n, n)}) for name, n in sizes.items()}
    assert shares_of(60, programs) == pytest.approx({"small": 15, "large": 45}, rel=1e-3)


class Head(nn.Module):
    """It looks its tokens up in the table, or multiplies its rows by it."""

    def __init__(self, table):
        super().__init__()
        self.table = nn.Parameter(table, requires_grad=False)

    def forward(self, x):
        return x @ self.table.T if x.is_floating_point() else self.table[x]


@pytest.mark.parametrize("weights", [None, "int4"])
def test_weights_are_stored_once_for_any_number_of_rows(weights):
    table = normal(4096, 256)
    examples = {"embed": torch.tensor([5, 4095]), "one": normal(1, 256), "many": normal(200, 256)}
    model = doccc.compile({name: (Head(table), x) for name, x in examples.items()}, weights=weights)

    assert model.path.stat().st_size < 1.4 * table.numel() * (0.5625 if weights else 4)
    for name, x in examples.items():
        error = error_between(model.functions[name](x), Head(table)(x))
        assert error < (0.2 if weights else 1e-5)
