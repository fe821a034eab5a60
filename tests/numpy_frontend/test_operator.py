import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import doccc
from doccc.frontend import custom, import_model
from doccc.frontend.scripts import run_file
from doccc.ir.interpreter import run
from doccc.options import ImportOptions
from tests.numpy_frontend.support import assert_same, uniform


@pytest.fixture(autouse=True)
def _no_operators_outlive_a_test():
    yield
    custom.OPERATORS.clear()


def model_of(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]> g {graph}')


def swish(x, *, beta=1.0):
    return x / (1 + np.exp(-beta * x))


def row_sums_and_counts(x, weights=None, *, limits, kind):
    sums = np.zeros(len(x), x.dtype)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            sums[i] += x[i, j] * (1 if weights is None else weights[j])
    x -= limits[0]
    return sums, (x > 0 if kind == "above" else x < 0).sum(axis=1)


def smoothed(x, *, decay):
    for t in range(1, len(x)):
        x[t] = np.tanh(decay * x[t - 1] + x[t])
    return x


BETWEEN_NEIGHBOURS = """(float[8, 16] x, float[16, 32] w) => (float[8, 32] y) {
    a = MatMul(x, w)
    b = com.example.Swish<beta = 1.5>(a)
    y = Neg(b)
}"""


def test_an_onnx_operator_fuses_with_its_neighbours(target):
    doccc.operator("com.example::Swish")(swish)
    x, w = uniform(8, 16, dtype=np.float32) - 0.5, uniform(16, 32, dtype=np.float32)
    model = doccc.compile(model_of(BETWEEN_NEIGHBOURS), target=target)
    assert_same(model(x, w), -swish(x @ w, beta=1.5))
    assert len(model.report["regions"]) == 1


def test_loops_are_raised_at_open_sizes_and_the_input_stays_as_it_was():
    doccc.operator("com.example::Rows")(row_sums_and_counts)
    model = model_of("""(float[n, 3] x) => (float[n] s, int64[n] c, float[n, 3] y, float[n] t) {
        w = Constant<value = float[3] {1, 2, 3}>()
        s, c = com.example.Rows<limits = [0.5, 1.0], kind = "above">(x, w)
        t, d = com.example.Rows<limits = [0.5, 1.0], kind = "below">(x)
        y = Identity(x)
    }""")
    program, x = import_model(model, None, ImportOptions(dims={"n": (1, 9)})), uniform(5, 3, dtype=np.float32)
    assert not program.is_imperative
    assert_same(run(program, [x.copy()]), [x @ np.float32([1, 2, 3]), (x > 0.5).sum(1), x, x.sum(1)])


def test_an_operator_may_have_a_serial_loop(target):
    doccc.operator("com.example::Smooth")(smoothed)
    model = model_of("""(float[n, 4] x) => (float[n, 4] y) {
        a = Exp(x)
        b = com.example.Smooth<decay = -0.5>(a)
        y = Add(a, b)
    }""")
    x = uniform(6, 4, dtype=np.float32)
    compiled = doccc.compile(model, target=target, dims={"n": (1, 9)})
    assert_same(compiled(x), np.exp(x) + smoothed(np.exp(x), decay=-0.5))


@torch.library.custom_op("doccc_tests::swish", mutates_args=())
def torch_swish(x: torch.Tensor, beta: float = 2.0) -> torch.Tensor:
    return x * torch.sigmoid(beta * x)


torch_swish.register_fake(lambda x, beta=2.0: torch.empty_like(x))


class Swishes(torch.nn.Module):
    def forward(self, x):
        return torch_swish(x) + torch_swish(x, 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pytorch_operator_takes_its_schemas_defaults(dtype):
    doccc.operator("doccc_tests::swish")(swish)
    x = torch.linspace(-2, 2, 7).to(dtype)
    program = import_model(Swishes(), (x,), ImportOptions())
    (y,) = run(program, [x.float().numpy().astype(program.signature.inputs[0].dtype.numpy)])
    torch.testing.assert_close(torch.from_numpy(y.astype(np.float32)).to(dtype), Swishes()(x))


def test_an_unknown_operator_is_refused_with_the_remedy():
    for model, examples in (model_of(BETWEEN_NEIGHBOURS), None), (Swishes(), (torch.ones(2),)):
        with pytest.raises(doccc.InputError, match=r"(?si)swish.*@doccc\.operator"):
            doccc.compile(model, examples)


def test_an_error_names_the_node_and_the_line():
    doccc.operator("com.example::Swish")(lambda x, beta: np.linalg.eigvals(x))
    with pytest.raises(doccc.InputError, match=r"(?s)node 'b' \(Swish\).*test_operator.py:\d+: .*eigvals"):
        doccc.compile(model_of(BETWEEN_NEIGHBOURS))


def test_the_command_takes_a_file_and_never_answers_from_an_earlier_one(cli, tmp_path):
    onnx.save(model_of("(float[3] x) => (float[3] y) { y = com.example.Scale(x) }"), "m.onnx")
    for factor in ("2", "30"):
        lines = ["import doccc", "@doccc.operator('com.example::Scale')", f"def f(x): return x * {factor}"]
        (tmp_path / "operators.py").write_text("\n".join(lines))
        cli("compile", "m.onnx", "--operators", "operators.py")
        assert_same(doccc.load("m.so")(np.ones(3, np.float32)), np.full(3, factor, np.float32))


def test_the_manuals_examples_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/numpy.md").read_text()
    Path("examples.py").write_text(
        "".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    )
    examples = run_file(tmp_path / "examples.py")
    line = np.linspace(0, 1, 1000) ** 2
    assert_same(examples.smooth, examples.diffuse.python_function(50, line, line.copy()))
    assert examples.total == 5.5
    assert custom.custom_operator("com.example", "Swish") is examples.swish
