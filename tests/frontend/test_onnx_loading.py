"""Files, functions, names and bad models."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from doccc.errors import InputError
from doccc.frontend import fingerprint
from doccc.ir.interpreter import run
from doccc.ir.nests import Source
from tests.frontend.support import assert_matches_onnx_runtime, imported, parse

WEIGHTS = np.arange(4, dtype=np.float32)


@pytest.fixture
def saved(tmp_path):
    """A model whose weights are in a file beside it."""
    model = parse("(float[4] x) => (float[4] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    path = tmp_path / "model" / "add.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="add.data", size_threshold=0)
    return path


def test_external_data_are_read_and_fingerprinted(saved):
    assert run(imported(saved), [WEIGHTS])[0].tolist() == [0, 2, 4, 6]
    before = fingerprint(saved)
    assert fingerprint(str(saved)) == before
    (WEIGHTS + 1).tofile(saved.with_suffix(".data"))
    assert fingerprint(saved) != before
    assert fingerprint(onnx.load(saved)) is None
    assert fingerprint("models.py:build") is None


def test_a_model_linked_from_a_download_cache_finds_its_data(saved, tmp_path):
    for file in saved.parent.iterdir():
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    assert run(imported(tmp_path / "snapshot" / "add.onnx"), [WEIGHTS])[0].tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("location", ["../other.data", "{folder}/other.data", "link.data"])
def test_external_data_must_lie_in_the_models_folder(saved, tmp_path, location):
    WEIGHTS.tofile(tmp_path / "other.data")
    saved.with_name("link.data").symlink_to(tmp_path / "other.data")
    model = onnx.load(saved, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    saved.write_bytes(model.SerializeToString())
    for use in (imported, fingerprint):
        with pytest.raises(InputError, match="outside the model's folder"):
            use(saved)


def test_missing_and_short_external_data_are_named(saved):
    with pytest.raises(InputError, match="give the model's path"):
        imported(onnx.load(saved, load_external_data=False))
    WEIGHTS[:3].tofile(saved.with_suffix(".data"))
    with pytest.raises(InputError, match=r"add\.data is cut off"):
        imported(saved)
    saved.with_suffix(".data").unlink()
    with pytest.raises(InputError, match=r"add\.data, which is missing"):
        imported(saved)


def test_a_file_cut_anywhere_is_an_input_error(saved):
    whole = parse("(float[4] x) => (float[4] y) { y = Relu(x) }")
    del whole.opset_import[1]
    for length in range(whole.ByteSize()):
        saved.write_bytes(whole.SerializeToString()[:length])
        with pytest.raises(InputError, match=r"add\.onnx"):
            imported(saved)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.onnx", b"<html>Not found</html>", "not an ONNX model"),
        ("a.pt2", b"", "is empty"),
        ("a.safetensors", b"weights", "no graph"),
        ("a.py", b"pass", r"a\.py:function"),
        ("a.onnx", None, "cannot read"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        imported(tmp_path / name)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y)  y = Relu(a)", "cycle: .*'a'"),
        ("y = Relu(ghost)", "nothing defines 'ghost'"),
        ("y = Relu(x)  y = Neg(x)", "already defined"),
        (
            "a = Cast<to=7>(x)  y = Add(x, a)",
            r"node 'y' \(Add\): it mixes tensor\(float\) and tensor\(int64\)",
        ),
        ("y = Not(x)", "cannot be a tensor"),
        ("y = Cast<to=7>(x)", "declared f32, but is i64"),
        ("y = Cast<to=8>(x)", "string is not supported"),
        ("y = MatMul(x, x)", r"cannot multiply \[2, 3\] by \[2, 3\]"),
        ("y = Add(x)", "cannot take 1 inputs"),
        ("y = Concat(x, x)", "needs the attribute 'axis'"),
        ("y = Softmax<axis=2>(x)", "no axis 2"),
        ("y = Relu<slope=2>(x)", "no attribute 'slope'"),
        ("y = MaxPool<kernel_shape=[2]>(x)", r"node 'y' \(MaxPool\)"),
    ],
)
def test_an_ill_formed_graph_is_an_input_error(body, message):
    with pytest.raises(InputError, match=message):
        imported(parse(f"(float[2,3] x) => (float[2,3] y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("inputs", "node", "message"),
    [
        ("float[2,1,3,2] a, float[1,2,4,2] b", "GridSample(a, b)", r"outside one of .*\[1, 2, 4, 2\]"),
        ("float[n,1,3,2] a, float[1,2,4,2] b", "GridSample(a, b)", "outside one of"),
        ("float[3,4] a, int64[2] b", "ReverseSequence<batch_axis=0, time_axis=1>(a, b)", "outside one of"),
        ("float[1,4] a, int64[1,6] b, float[1,7] c", "ScatterElements<axis=1>(a, b, c)", "outside one of"),
        ("float[3,4,5] a, float[3,2] b, int64[3] c", "TensorScatter(a, b, c)", "rank 3"),
        (
            "float[1,2,3,3] a, float[1,2,2,2] b, float[1,16,2,2] c",
            "DeformConv<offset_group=5>(a, b, c)",
            "5 groups",
        ),
    ],
)
def test_operands_that_disagree_are_refused_and_never_read_out_of_bounds(inputs, node, message):
    model = parse(f"({inputs}) => (y) {{ y = {node} }}", opset=24)
    with pytest.raises(InputError, match=f"node 'y'.*{message}"):
        imported(model, dims={"n": (1, 4)} if "[n," in inputs else {})


@pytest.mark.parametrize("text", [b"Add", b"add.data", b"label"])
def test_a_name_that_is_not_utf8_is_refused(saved, text):
    model = onnx.load(saved, load_external_data=False)
    model.graph.node[0].name, model.graph.doc_string = "label", "notes"
    data = model.SerializeToString().replace(b"notes", b"n\xf6tes")
    saved.write_bytes(data)
    assert imported(saved).nests
    saved.write_bytes(data.replace(text, b"\xff" + text[1:]))
    with pytest.raises(InputError, match="not in UTF-8"):
        imported(fingerprint(saved) and saved)


def test_all_unsupported_operators_are_listed_at_once():
    model = parse("(float[3] x) => (y) { a = local.Magic(x) b = local.Magic(x) y = SequenceMap(b) }")
    with pytest.raises(InputError) as caught:
        imported(model)
    assert str(caught.value).splitlines()[1:] == [
        "  SequenceMap (it loops over a sequence): 'y'",
        "  local.Magic: 'a', 'b'",
        "Define one as a NumPy function with @doccc.operator, and give its file with --operators",
    ]


FUNCTION = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'


def test_functions_are_inlined_with_their_attributes():
    functions = f"""{FUNCTION} Leak <slope: float = 0.5> (a) => (b) {{
        b = LeakyRelu<alpha: float = @slope>(a) }}
        {FUNCTION} Twice <s> (a) => (c) {{ b = local.Leak<slope: float = @s>(a)  c = local.Leak(b) }}"""
    model = parse("(float[9] x) => (float[9] y) { y = local.Twice<s=0.1>(x) }", functions=functions)
    assert_matches_onnx_runtime(model)
    assert imported(model).nests[0].sources == (Source("y/b/b"),)


def test_a_recursive_function_is_refused():
    functions = f"{FUNCTION} Again (a) => (b) {{ b = local.Again(a) }}"
    with pytest.raises(InputError, match="calls itself"):
        imported(parse("(float[2] x) => (y) { y = local.Again(x) }", functions=functions))


def test_nodes_may_come_in_any_order_and_in_any_depth():
    chain = " ".join(f"v{n} = Neg(v{n + 1})" for n in range(1501))
    assert run(imported(parse(f"(float[4] v1501) => (v0) {{ {chain} }}")), [WEIGHTS])[0].tolist() == [
        0,
        -1,
        -2,
        -3,
    ]


def test_the_users_names_reach_only_ports_and_sources():
    model = parse('(float[2] "x:0", float[2] "x/0") => ("int", "x:0") { ["a b"] "int" = Sub("x:0", "x/0") }')
    trace = (
        'File "/home/me/net.py", line 7, in forward\nFile "/lib/site-packages/torch/nn/a.py", line 1, in f'
    )
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=trace)
    program = imported(model)
    assert [port.name for port in program.signature.inputs + program.signature.outputs] == [
        "x:0",
        "x/0",
        "int",
        "x:0",
    ]
    assert len(program.signature.storages) == 4
    assert all(buffer.name.isalnum() for region in program.regions for buffer in region.buffers)
    assert program.nests[0].sources == (Source("a b", "net.py", 7),)


def test_the_onnx_route_does_not_load_torch(saved):
    script = (
        "import sys, doccc.frontend as f, doccc.options as o; assert 'onnx' not in sys.modules;"
        "f.import_model(sys.argv[1], None, o.ImportOptions()); assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script, saved], check=False).returncode == 0
