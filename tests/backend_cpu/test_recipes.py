"""Every recipe, through the interpreter and as emitted kernels."""

import numpy as np
import onnx
import onnxruntime
import pytest

import doccc
from doccc.directives.reading import read_directives
from doccc.frontend import import_model
from doccc.ir.addressing import evaluate
from doccc.ir.index import axes_of
from doccc.ir.interpreter import run
from doccc.ir.parser import parse
from doccc.ir.printer import program_text
from doccc.ir.verifier import verify
from doccc.options import ImportOptions, Options
from tests.backend_cpu.cases import EVERYTHING, FAMILIES, FILTERS, SAMPLE, TOLERANCES, WINDOWS
from tests.backend_cpu.support import require, require_chip
from tests.directives.support import directed
from tests.support.cases import Case, attention, combined, convolution, errors_over
from tests.support.planning import plan_for
from tests.support.random_graphs import assert_matches, random_graph


def scheduled(model, arch, precision, *entries, **chip):
    options = Options("cpu", precision, (arch,), directives=read_directives(directed(*entries)))
    return plan_for(import_model(model, None, ImportOptions()), options, **chip)


def recipes_of(library):
    return {region["variants"][0]["recipe"] for region in library.report["regions"]}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("arch", "precision"), [("x86-64-v4", "fp32"), ("x86-64-v4+bf16", "bf16")])
def test_scheduled_regions_mean_what_the_model_means(family, arch, precision):
    model, inputs, answers = combined(FAMILIES[family])
    program = scheduled(model, arch, precision).program

    verify(program)
    assert parse(program_text(program)) == program
    assert not errors_over(TOLERANCES[precision], run(program, inputs), answers)


@pytest.mark.parametrize(
    ("arch", "precision"),
    [("x86-64-v4", "fp32"), ("x86-64-v4+bf16", "bf16"), ("x86-64-v3", "fp16")],
)
def test_kernels_give_the_right_answer(arch, precision):
    require_chip(arch)
    model, inputs, answers = combined(EVERYTHING)
    library = doccc.compile(model, arch=arch, precision=precision)

    assert not errors_over(TOLERANCES[precision], library(*inputs), answers)
    assert recipes_of(library) >= {"blocks", "panels", "streamed"}


def test_clang_builds_the_kernels_too(monkeypatch):
    require("clang++")
    monkeypatch.setenv("CXX", "clang++")
    model, inputs, answers = combined(SAMPLE)
    assert not errors_over(TOLERANCES["fp32"], doccc.compile(model)(*inputs), answers)


@pytest.mark.parametrize(("size", "precision"), [(4, "fp32"), (2, "fp32"), (2, "bf16")])
def test_each_form_of_winograd_equals_the_convolution(size, precision):
    parameters = {"size": size, "patches": 5, "panels": 1, "block_rows": 3, "block_vectors": 2}
    entry = {"match": "*_y", "recipe": "winograd", "parameters": parameters}
    model, inputs, answers = combined(FILTERS)
    library = doccc.compile(model, precision=precision, schedule=directed(entry))
    plan = scheduled(model, "x86-64-v4+bf16", precision, entry)

    assert [variant.schedule.recipe for (variant,) in plan.variants].count("winograd") == len(FILTERS)
    assert "winograd" in recipes_of(library)
    assert not errors_over(TOLERANCES[precision], run(plan.program, inputs), answers)
    for threads in (1, 3):  # they decide which steps find their inputs already transformed
        outputs = doccc.load(library.path, threads=threads)(*inputs)
        assert not errors_over(TOLERANCES[precision], outputs, answers)


@pytest.mark.parametrize(
    "cuts",  # a patch's size and taps, for each of the cases
    [
        pytest.param([(5, 4), (4, 3), (4, 5), (5, 4), (6, 3), (5, 4), (4, 3)], id="the fewest products"),
        pytest.param([(3, 2), (6, 3), (6, 3), (4, 3), (4, 3), (6, 3), (6, 3)], id="a few more"),
        pytest.param([(7, 2), (7, 2), (7, 2), (2, 3), (5, 2), (2, 3), (7, 2)], id="the most"),
    ],
)
def test_each_way_to_cut_one_window_equals_the_convolution(cuts):
    entries = [
        {"match": f"case{number}_y", "recipe": "winograd_1d", "parameters": {"size": size, "taps": taps}}
        for number, (size, taps) in enumerate(cuts)
    ]
    model, inputs, answers = combined(WINDOWS)
    library = doccc.compile(model, schedule=directed(*entries))
    plan = scheduled(model, "x86-64-v3", "fp32", *entries)

    verify(plan.program)
    assert [variant.schedule.recipe for (variant,) in plan.variants].count("winograd_1d") == len(WINDOWS)
    assert not errors_over(TOLERANCES["fp32"], run(plan.program, inputs), answers)
    assert not errors_over(TOLERANCES["fp32"], library(*inputs), answers)


@pytest.mark.parametrize(
    ("channels", "side", "taps", "recipe"),
    [(64, 40, 3, "winograd"), (64, 40, 5, "winograd_1d"), (512, 2, 3, "panels"), (256, 3, 5, "panels")],
)
def test_winograd_is_chosen_only_where_its_larger_filters_pay(channels, side, taps, recipe):
    model, _, _ = combined(
        {"": convolution((1, channels, side, side), channels, (taps, taps), "pads=[1, 1, 1, 1]")}
    )

    assert scheduled(model, "x86-64-v4", "fp32").variants[1][0].schedule.recipe == recipe


def test_filters_that_no_cache_holds_are_read_once_for_a_small_image():
    model, _, _ = combined({"": convolution((1, 256, 14, 14), 256, (3, 3), "pads=[1, 1, 1, 1]")})
    chosen = scheduled(model, "x86-64-v3", "fp32", cores=2).variants[1][0].schedule

    assert chosen.patches >= (-(-14 // chosen.size)) ** 2


def test_tiles_beyond_a_mask_are_not_multiplied():
    model, _, _ = combined({"": EVERYTHING["a triangle of a product"]})
    leaf = next(nest for nest in scheduled(model, "x86-64-v3", "fp32").program.nests if nest.sums_products)
    outer = sorted(axes_of(*leaf.guard) - set(leaf.all_axes), key=str)
    places = dict(zip(outer, np.indices([axis.extent for axis in outer]), strict=True))
    conditions = [c for c in leaf.guard if axes_of(c) <= set(outer)]
    runs = np.logical_and.reduce(np.broadcast_arrays(*(evaluate(c, places) >= 0 for c in conditions)))

    assert 0.3 < runs.mean() < 0.6


def test_silent_frames_of_a_signal_stay_zero_beside_loud_ones():
    model, (signal,), _ = combined(
        {"": Case("y = Conv<strides=[16]>(x, w)", {"x": (1, 1, 1024)}, {"w": (66, 1, 64)})}
    )
    signal[..., 16 * 9 :] = 0
    frames = doccc.compile(model)(signal)

    assert frames[..., :9].all()
    assert not frames[..., 9:].any()
    with pytest.raises(doccc.InputError, match="whose windows overlap"):
        scheduled(model, "x86-64-v3", "fp32", {"match": "*_y", "recipe": "winograd_1d"})


@pytest.mark.parametrize("keys", [40, 1100])
def test_a_row_whose_keys_are_all_masked_is_nan_and_leaves_the_others_right(keys):
    mask = np.zeros((5, keys), np.float32)
    mask[3] = -np.inf
    model, inputs, answers = combined({"": attention(1, 5, keys, 16, mask)})
    library = doccc.compile(model)
    y = library(*inputs)

    assert "streamed" in recipes_of(library)
    assert np.isnan(y[0, 3]).all()
    np.testing.assert_allclose(np.delete(y, 3, 1), np.delete(answers[""], 3, 1), atol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_library_serves_the_whole_range_of_its_dimensions(precision):
    cases = {
        "attention": attention(2, 11, 11, 16),
        "convolution": convolution((2, 32, 11, 11), 32, (3, 3), "pads=[1, 1, 1, 1]"),
        "window": convolution((2, 32, 11, 11), 64, (7, 7), "strides=[2, 1], pads=[3, 3, 3, 3]"),
        "stencil": convolution((2, 16, 11, 11), 16, (3, 3), "group=16, pads=[1, 1, 1, 1]"),
        "product": Case(
            "m = Gemm<transB=1>(a, b) p = Gemm(m, b) y = Softmax<axis=0>(p)", {"a": (2, 5), "b": (11, 5)}
        ),
        "scores": Case("m = Gemm<transB=1>(a, a) y = Softmax(m)", {"a": (11, 5)}),
    }
    model, _, _ = combined(cases)
    for port in model.graph.input:
        for position, dim in enumerate(port.type.tensor_type.shape.dim):
            if dim.dim_value in (2, 11):
                dim.dim_param = "batch" if dim.dim_value == 2 else "width" if position == 3 else "length"
    library = doccc.compile(
        model, precision=precision, dims={"batch": (1, 9), "length": (1, 600), "width": (1, 30)}
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())

    assert recipes_of(library) - {"winograd_1d"} == {"blocks", "panels", "streamed", "winograd"}
    assert ("winograd_1d" in recipes_of(library)) == (precision == "fp32")
    for batch, length, width in [(1, 1, 1), (9, 37, 30), (2, 600, 3), (3, 321, 7)]:
        sizes, random = {"batch": batch, "length": length, "width": width}, np.random.default_rng(length)
        feeds = {
            port.name: random.standard_normal([sizes.get(size, size) for size in port.shape], np.float32) / 2
            for port in library.inputs
        }
        answers = dict(zip(cases, session.run(None, feeds), strict=True))
        assert not errors_over(TOLERANCES[precision], library(*feeds.values()), answers)


def test_random_graphs_agree_with_onnx_runtime():
    graphs = [random_graph(seed) for seed in range(200, 225)]
    model = onnx.ModelProto()
    model.CopyFrom(graphs[0].model)
    model.ClearField("graph")
    for number, graph in enumerate(graphs):
        model.graph.MergeFrom(onnx.compose.add_prefix_graph(graph.model.graph, f"graph{number}_"))
    outputs = iter(doccc.compile(model)(*(x for graph in graphs for x in graph.inputs)))

    for graph in graphs:
        assert_matches(graph, [next(outputs) for _ in graph.outputs])
