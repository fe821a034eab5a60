"""The limits of docs/limits.md: a model at each one is served, and a model past it is refused."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import doccc
from doccc.frontend import limits
from doccc.ir import folding, interpreter
from doccc.passes.simplify import simplify
from tests.frontend.support import assert_same, draw, imported, onnx_runtime, parse
from tests.passes.models import optimized

FUNCTION = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'


@pytest.fixture
def no_large_folds(monkeypatch):
    """A refusal is quick if it comes before the work."""
    fold = interpreter.fold

    def small_fold(nest, constants):
        assert np.prod([axis.extent for axis in nest.all_axes], dtype=float) < 1000
        return fold(nest, constants)

    monkeypatch.setattr(interpreter, "fold", small_fold)
    monkeypatch.setattr("doccc.passes.simplify.fold", small_fold)


def assert_compiles(model, inputs=None):
    inputs = draw(model) if inputs is None else inputs
    library = doccc.compile(model)
    assert_same([library(*inputs)], onnx_runtime(model, inputs))
    return library


def chain(steps, length):
    nodes = (f"v{n + 1} = {step.format(f'v{n}')}" for n, step in zip(range(length), itertools.cycle(steps)))
    return f"(float[4, 4] v0) => (float[4, 4] v{length}) <int64[2] s = {{4, 4}}> {{ {' '.join(nodes)} }}"


def nested_functions(depth, calls):
    """The outermost is F0, and each calls the next one `calls` times."""
    bodies = [" ".join(f"v{k + 1} = local.F{n}(v{k})" for k in range(calls)) for n in range(1, depth)]
    bodies.append(f"v{calls} = Neg(v0)")
    functions = " ".join(f"{FUNCTION} F{n} (v0) => (v{calls}) {{ {body} }}" for n, body in enumerate(bodies))
    return parse("(float[2] x) => (float[2] y) { y = local.F0(x) }", functions=functions)


def nested_branches(depth):
    model = parse("(float[2] x, bool c) => (float[2] y0) { y0 = Abs(x) }")
    graph = model.graph
    for n in range(1, depth + 1):
        arms = f"then_branch = a () => (y{n}) {{ y{n} = Abs(x) }}, else_branch = b () => (z) {{ z = Neg(x) }}"
        graph.node[0].CopyFrom(onnx.parser.parse_node(f"y{n - 1} = If <{arms}> (c)"))
        graph = graph.node[0].attribute[0].g
    return model


def test_the_manual_states_the_limits():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    powers = (limits.MOST_TENSOR_BYTES, folding.MOST_FOLDED_ELEMENTS)
    figures = [f"{n:,}" for n in (limits.MOST_NODES, limits.MOST_NESTING, limits.MOST_RANK)]
    for figure in (*figures, *(f"2^{n.bit_length() - 1}" for n in powers)):
        assert f"| {figure} " in page


def test_a_chain_of_10000_nodes_compiles():
    views = ("Transpose({})", "Flatten({})", "Reshape({}, s)", "Identity({})")
    model = parse(chain(("MatMul({}, w)", "Tanh({})", "Add({}, v0)", "Neg({})", *views * 3), 10_000))
    weights = np.random.default_rng(0).uniform(-0.3, 0.3, (4, 4)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    assert_compiles(model)


@pytest.mark.parametrize(
    ("step", "length"), [("Softmax({})", 20), ("Mish({})", 250)], ids=["nests", "operations"]
)
def test_a_chain_that_could_be_one_kernel_is_cut_into_several(step, length):
    program = optimized(parse(chain([step], length)))
    assert 2 <= len(program.regions) <= 4
    assert any("as large as one kernel" in remark.message for remark in program.remarks)


def test_nodes_are_counted_with_every_call_written_out():
    with pytest.raises(doccc.InputError, match="limit of 200,000 nodes"):
        imported(nested_functions(depth=12, calls=10))


def test_each_part_of_a_sequence_counts_as_a_node():
    body = "parts = SplitToSequence(x)  y = ConcatFromSequence<axis=0>(parts)"
    with pytest.raises(doccc.InputError, match="limit of 200,000 nodes"):
        imported(parse(f"(float[{10**10}] x) => (y) {{ {body} }}"))


def test_a_torch_program_has_the_same_limits(monkeypatch):
    layers = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
    with pytest.raises(doccc.InputError, match="rank 33"):
        imported(layers, torch.ones([1] * 33))
    monkeypatch.setattr(limits, "MOST_NODES", 1)
    with pytest.raises(doccc.InputError, match="limit of 1 nodes"):
        imported(layers, torch.ones(2))


def test_the_deepest_nesting_is_served():
    assert_compiles(nested_branches(limits.MOST_NESTING), [np.float32([-1, 2]), np.array(True)])
    program = imported(nested_functions(limits.MOST_NESTING, calls=1))
    assert interpreter.run(program, [np.float32([1, 2])])[0].tolist() == [-1, -2]


@pytest.mark.parametrize("depth", [limits.MOST_NESTING + 1, 200])
def test_deeper_nesting_is_refused(tmp_path, depth):
    for model in (nested_functions(depth, calls=1), nested_branches(depth)):
        (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(doccc.InputError, match="nested deeper than the limit of 24"):
            imported(tmp_path / "m.onnx")


def test_the_highest_rank_is_served():
    shape = [2, 1, 1, 1] * (limits.MOST_RANK // 4)
    assert_compiles(parse(f"(float{shape} x) => (y) {{ t = Transpose(x)  y = Softmax<axis=3>(t) }}"))


def filled(shape, name="a"):
    return f"{name}s = Constant<value_ints={shape}>()  {name} = ConstantOfShape({name}s)"


DOUBLING = "c0 = Constant<value_floats=[1.0, 2.0]>() " + " ".join(
    f"n{n} = Sin(c{n})  c{n + 1} = Concat<axis=0>(c{n}, n{n})" for n in range(40)
)


@pytest.mark.parametrize(
    ("shape", "body", "message"),
    [
        ([1] * 33, "y = Relu(x)", "rank 33, and the limit is 32"),
        ([1], f"s = Constant<value_ints={[1] * 5000}>()  y = Reshape(x, s)", "rank 5000"),
        ([1 << 40, 1 << 40], "y = Relu(x)", r"limit of 2\^52 bytes"),
        ([1], f"s = Constant<value_ints={[1 << 62, 4]}>()  y = Expand(x, s)", r"'y' \(Expand\).*2\^52 bytes"),
        (
            [1],
            f"{filled([1 << 20, 1 << 20])}  r = ReduceSum(a)  k = Cast<to=7>(r)  y = Tile(x, k)",
            r"limit of 2\^28 elements",
        ),
        ([1], f"{DOUBLING}  y = Add(x, c40)", r"'c28' \(Concat\).*limit of 2\^28 elements"),
    ],
    ids=["input's rank", "result's rank", "input's size", "result's size", "needed constant", "doubling"],
)
@pytest.mark.usefixtures("no_large_folds")
def test_a_tensor_past_a_limit_is_refused(shape, body, message):
    with pytest.raises(doccc.InputError, match=message):
        imported(parse(f"(float{shape} x) => (y) {{ {body} }}"))


def test_an_open_size_is_judged_at_its_largest():
    with pytest.raises(doccc.InputError, match=r"shape \[n\] can take more"):
        imported(parse("(float[n] x) => (y) { y = Relu(x) }"), dims={"n": (1, 10**30)})


def test_a_sparse_weight_is_judged_by_its_dense_size():
    model = parse("(float[1] x) => (y) { y = Add(x, w) }")
    values, indices = (onnx.numpy_helper.from_array(a, "w") for a in (np.float32([1]), np.int64([0])))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [1 << 40]))
    with pytest.raises(doccc.InputError, match=r"limit of 2\^28 elements"):
        imported(model)


@pytest.mark.usefixtures("no_large_folds")
def test_a_costly_constant_that_no_shape_needs_is_left_to_run_time():
    model = parse(f"(float[1] x) => (y) {{ {filled([1 << 40])}  r = ReduceMax(a)  y = Add(x, r) }}")
    assert any(nest.combiner for nest in simplify(simplify(imported(model))).nests)
