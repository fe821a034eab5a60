"""`--precision int8` and `fp8`: which layers are quantized, how well, and what is refused."""

import numpy as np
import onnx
import pytest

import doccc
from doccc.codegen.header import describe
from doccc.directives.matching import Directives
from doccc.directives.reading import read_directives
from doccc.errors import InputError
from doccc.ir.interpreter import run
from doccc.ir.types import DType
from doccc.ir.verifier import verify
from doccc.passes.pipeline import optimize
from doccc.passes.precision import precision_of
from doccc.passes.quantizer import Quantizer
from doccc.samples import fitted, read_samples
from tests.frontend.support import imported, onnx_runtime
from tests.passes.models import Limits
from tests.quantization.support import (
    convolutional,
    error_of,
    model_of,
    quantized_statically,
    samples_for,
    transformer,
    types_between_regions,
)


def quantized(model, precision="int8", samples=(), entries=(), prefers_unsigned=True, **options):
    """The interpreter stands in for the library that calibration builds."""
    quantizer = Quantizer(
        precision, (lambda tapped: (run(tapped, [x]) for x in samples)) if samples else None
    )
    directives = Directives(read_directives({"region": list(entries)}), "cuda")
    limits = Limits(prefers_unsigned=prefers_unsigned)
    program = optimize(
        imported(model, **options), limits, DType.F32, directives=directives, quantizer=quantizer
    )
    verify(program)
    return program


def precisions(program):
    """Of each layer with weights, by its node."""
    layers = [(r.nests[0], precision_of(r)) for r in program.regions if r.nests[0].sums_products]
    return {nest.source.name: own for nest, own in layers if any(map(is_weight, nest.reads))}


def is_weight(read):
    return read.buffer.space.value == "constant"


def error_on(inputs, program, model):
    return np.mean([error_of(run(program, [x])[0], onnx_runtime(model, [x])[0]) for x in inputs])


def reasons(program):
    return {r.source.name: r.message for r in program.remarks if "stays in floating point" in r.message}


def two_layers(width=64):
    """The residual keeps the second from being a head."""
    graph = f"""(float[n,{width}] x) => (float[n,{width}] y) {{
        up = MatMul(x, w0)  h = Relu(up)  down = MatMul(h, w1)  y = Add(down, up) }}"""
    return model_of(graph, w0=(width, width), w1=(width, width))


@pytest.mark.parametrize("prefers_unsigned", [True, False])
def test_a_convolutional_network_errs_less_than_in_onnx_runtime(tmp_path, prefers_unsigned):
    model = convolutional()
    samples, others = samples_for(model, count=8), samples_for(model, count=6, seed=5)
    program = quantized(model, samples=samples, prefers_unsigned=prefers_unsigned)
    theirs = quantized_statically(model, tmp_path, samples, per_channel=True)

    assert list(precisions(program).values()) == ["int8"] * 6 + ["fp32"]
    assert "head" in reasons(program)["y"]
    assert DType.F32 not in types_between_regions(program, fewest_elements=510)
    wanted = np.mean([error_of(onnx_runtime(theirs, [x])[0], onnx_runtime(model, [x])[0]) for x in others])
    assert error_on(others, program, model) < wanted


def test_with_no_samples_only_layers_with_rows_are_quantized():
    assert "--calibrate" in reasons(quantized(convolutional()))["a"]
    model = transformer("n")
    program = quantized(model, dims={"n": (1, 40)})
    assert list(precisions(program).values()) == ["int8", "int8", "fp32"]
    assert error_on(samples_for(model, n=5), program, model) < 0.03


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_row_keeps_its_own_scale_and_its_nan(precision):
    model = two_layers()
    (x,) = samples_for(model, count=1, n=6)
    x *= np.float32([[1e-12], [1], [1e12], [0], [1], [1]])
    x[4, 3] = np.nan
    program = quantized(model, precision, dims={"n": (1, 8)})
    (y,), (wanted,) = run(program, [x]), onnx_runtime(model, [x])

    assert set(precisions(program).values()) == {precision}
    assert all(
        error_of(y[row], wanted[row]) < (0.03 if precision == "int8" else 0.08) for row in (0, 1, 2, 5)
    )
    assert not y[3].any()
    assert np.isnan(y[4]).all()


def test_static_fp8_leaves_room_beyond_the_samples():
    model = two_layers()
    program = quantized(model, "fp8", samples_for(model, n=20), dims={"n": (1, 20)})
    assert DType.E4M3 in {buffer.dtype for region in program.regions for buffer in region.outputs}
    assert error_on([1.8 * x for x in samples_for(model, seed=5, n=20)], program, model) < 0.06


def test_outlying_channels_do_not_cost_the_others_their_precision():
    model, gains = two_layers(), np.where(np.arange(64) % 20, 1, 40).astype(np.float32)
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0]) / gains[:, None]
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w0"))
    samples, others = ([x * gains for x in samples_for(model, seed=seed, n=50)] for seed in (1, 5))
    program = quantized(model, samples=samples, dims={"n": (1, 50)})
    assert all("static" in r.message for r in program.remarks if "runs in int8" in r.message)
    assert error_on(others, program, model) < 0.03


def test_a_long_tail_is_clipped():
    model, random = two_layers(), np.random.default_rng(0)
    samples = [random.laplace(size=(4000, 64)).astype(np.float32) for _ in range(3)]
    quantizer = Quantizer("int8", lambda tapped: (run(tapped, [x]) for x in samples))
    optimize(imported(model, dims={"n": (1, 4000)}), Limits(), DType.F32, quantizer=quantizer)
    scheme = next(iter(quantizer.schemes.values()))
    codes = np.concatenate(samples) / np.frombuffer(scheme.step_bytes, np.float32) + scheme.zero
    assert 0 < np.mean((codes < -10) | (codes > 265)) < 1e-3


def test_a_layer_falls_back_to_rows_and_then_to_floats():
    model = two_layers()
    samples = samples_for(model, n=400)
    for x in samples:
        x[0, 0] = 3000  # which the weights ignore
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0]).copy()
    weights[0] = 0
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weights, "w0"))
    assert error_on(samples, quantized(model, samples=samples, dims={"n": (1, 400)}), model) < 0.03

    for x in samples:
        x[:, 0] = 1e6 * x[:, 1]
    assert "would add an error" in reasons(quantized(model, samples=samples, dims={"n": (1, 400)}))["up"]


def test_measurements_around_a_large_offset_stay_in_floating_point():
    model = two_layers()
    samples = [1000 + x for x in samples_for(model, n=20)]
    assert "would add an error" in reasons(quantized(model, samples=samples, dims={"n": (1, 20)}))["up"]


def test_a_directive_sets_the_precision_of_a_region():
    model, sizes = two_layers(), {"dims": {"n": (1, 8)}}
    widened = quantized(model, entries=[{"match": "h", "precision": "fp32"}], **sizes)
    assert precisions(widened) == {"up": "fp32", "down": "int8"}
    alone = quantized(model, None, entries=[{"match": "down", "precision": "fp8"}], **sizes)
    assert precisions(alone) == {"up": "fp32", "down": "fp8"}
    head = quantized(transformer(), entries=[{"match": "y", "precision": "int8"}])
    assert precisions(head)["y"] == "int8"


def test_layers_in_a_loop_scale_their_rows():
    model = model_of(
        """(float[3,32] x) => (float[3,32] y) { first = MatMul(x, w0)
        y = Loop(count, "", first) <body = step (int64 i, bool go, float[3,32] h) => (on, z) {
            on = Identity(go)  inner = MatMul(h, w1)  t = Tanh(inner)  z = Add(t, h) }> }""",
        w0=(32, 32),
        w1=(32, 32),
        count=np.int64(3),
    )
    program = quantized(model, samples=samples_for(model, count=30))
    said = {r.source.name: r.message for r in program.remarks if "runs in int8" in r.message}
    assert "static" in said["first"]
    assert "each row" in said["inner"]
    assert error_on(samples_for(model, seed=5), program, model) < 0.04


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_from_samples_in_files_to_a_checked_library(cli, tmp_path, target, precision):
    model = convolutional() if precision == "int8" else two_layers()
    onnx.save(model, "net.onnx")
    (tmp_path / "samples").mkdir()
    samples = samples_for(model, count=6, n=9)
    np.savez("samples/a.npz", x=samples[0].astype(np.float64))
    np.savez("samples/stacked.npz", x=np.stack(samples[1:]))
    command = f"compile net.onnx --target {target} --precision {precision} --calibrate samples"
    result = cli(*command.split(), *(["--dim", "n=9"] if precision == "fp8" else []))
    if (target, precision) == ("cpu", "fp8"):
        assert result.status == 2
        assert "CPUs have no fp8" in result.err
        return

    library = doccc.load("net.so")
    assert precision in {region["precision"] for region in library.report["regions"]}
    (x,) = samples_for(model, count=1, seed=5, n=9)
    assert error_of(library(x), onnx_runtime(model, [x])[0]) < 0.06
    np.save("x.npy", 10 * x)  # Much of it is clipped.
    checked = cli("check", "net.so", "net.onnx", "--input", "x=x.npy")
    assert checked.status == 0
    assert "quantized" in checked.out
    worst = checked.out.partition("region  error")[2].split()
    assert float(worst[2]) > 0.1
    assert worst[3] in library.report["regions"][int(worst[1])]["nodes"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": np.ones((2, 64))}, "input 'x' is missing: it has 'image'"),
        ({"x": np.ones((2, 63))}, r"input 'x' has shape \(2, 63\), but must have \(n, 64\)"),
        ({"x": np.ones((0, 64))}, r"input 'x' has shape \(0, 64\), but .* n in 1..8"),
        ({"x": np.ones((64, 9))}, r"input 'x' has shape \(64, 9\), but must have \(n, 64\)"),
        ({"x": np.full((2, 64), np.nan)}, "input 'x' holds no finite values"),
        ({"x": np.full((2, 64), "a")}, "input 'x' is <U1, but must be float32"),
    ],
)
def test_a_sample_that_does_not_fit_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "good.npz", x=np.ones((2, 64)))
    np.savez(tmp_path / "worse.npz", **arrays)
    with pytest.raises(InputError, match=f"worse.npz: {message}"):
        doccc.compile(two_layers(), dims={"n": (1, 8)}, precision="int8", calibrate=tmp_path)


def test_samples_are_cut_into_calls_that_share_what_is_not_stacked(tmp_path):
    model = model_of("(float[n,2] x, float gain) => (y) { y = Mul(x, gain) }")
    signature = describe(imported(model, dims={"n": (1, 4)}).signature, "model", "cpu", "", ())
    x = np.arange(20, dtype=np.float32).reshape(10, 2)
    np.savez(tmp_path / "all.npz", x=x, gain=3)
    (tmp_path / "._all.npz").write_text("what macOS leaves in an archive")
    for given in (tmp_path, [tmp_path / "all.npz"]):
        parts, gains = zip(*(call.arrays for call in fitted(read_samples(given), signature)), strict=True)
        assert (list(map(len, parts)), gains) == ([4, 3, 3], (3, 3, 3))
        np.testing.assert_array_equal(np.concatenate(parts), x)
    assert [sample.arrays[0].shape for sample in read_samples(x)] == [x.shape]


@pytest.mark.parametrize(("rows", "gain"), [(16, 1), (50, 0)])
def test_channels_that_the_samples_leave_narrow_by_chance_are_not_clipped(rows, gain):
    model = two_layers()
    samples = [x * gain for x in samples_for(model, count=1, n=rows)]
    program = quantized(model, samples=samples, dims={"n": (1, 50)})
    assert set(precisions(program).values()) == {"int8"}
    assert error_on(samples_for(model, seed=5, n=50), program, model) < 0.03


def test_a_build_that_quantizes_nothing_warns():
    with pytest.warns(UserWarning, match="no layer runs in int8"):
        doccc.compile(model_of("(float[4] x) => (y) { y = Relu(x) }"), precision="int8")


def test_other_bad_samples(tmp_path):
    (tmp_path / "text.npz").write_text("no archive")
    (tmp_path / "empty").mkdir()
    x = np.ones((2, 64), np.float32)
    for given, precision, message in [
        (tmp_path / "text.npz", "int8", "text.npz is not an .npz file"),
        (tmp_path / "lost.npz", "int8", "cannot read .*lost.npz"),
        (tmp_path / "empty", "int8", "has no .npz files"),
        (iter([]), "int8", "has no samples"),
        ({"x": x}, "int8", "an iterable of inputs"),
        ([x, (x, x)], "int8", "sample 1: it has 2 arrays, but the model's inputs are 'x'"),
        ([x], "bf16", "need the precision int8 or fp8"),
    ]:
        with pytest.raises(InputError, match=message):
            doccc.compile(two_layers(), dims={"n": (1, 8)}, precision=precision, calibrate=given)
