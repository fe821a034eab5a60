"""Data that would make compiled code trap or stray, on both targets."""

import numpy as np
import pytest

import doccc
from tests.frontend.support import assert_same, draw, onnx_runtime, parse
from tests.runtime.faults import (
    DIVISORS,
    INDICES,
    WIDTH,
    check_faults,
    compile_faults,
    good_inputs,
    message_for,
    spoiled,
)


@pytest.fixture(scope="module")
def model(target, tmp_path_factory):
    with doccc.load(compile_faults(tmp_path_factory.mktemp("faults") / "faults.so", target=target)) as model:
        yield model


def assert_faults_and_recovers(model, inputs, message):
    with pytest.raises(doccc.InputError, match=message):
        model.run(inputs)
    good = good_inputs()
    check_faults(model.run(good).values(), good)


@pytest.mark.parametrize("name", INDICES)
def test_an_index_out_of_range_is_an_error(model, name):
    size = {"narrow": 9, "point": WIDTH}.get(name, 7)
    limits = np.iinfo(good_inputs()[name].dtype)
    for value in (size, -size - 1, limits.max, limits.min, min(1 << 32, limits.max)):
        assert_faults_and_recovers(model, spoiled(name, value), message_for(name))


def test_no_index_is_in_the_range_of_an_empty_table(model):
    inputs = good_inputs() | {"open_table": np.zeros((0, WIDTH), np.float32)}
    assert_faults_and_recovers(model, inputs, "index is out of range")


@pytest.mark.parametrize("name", DIVISORS)
def test_integer_division_by_zero_is_an_error(model, name):
    assert_faults_and_recovers(model, spoiled(name, 0), message_for(name))


def test_a_fault_fills_every_float_output_with_nans(model):
    out = model.run(good_inputs())
    with pytest.raises(doccc.InputError, match="division by zero"):
        model.run(spoiled("by8", 0), out=out)
    floats = [array for array in out.values() if array.dtype.kind == "f"]
    assert len(floats) == 8
    assert all(np.isnan(array).all() for array in floats)


def test_the_error_names_the_node_among_those_that_share_a_kernel_or_a_region(target):
    graph = parse("""(float[9, 8] a, float[9, 8] b, float[3, 8] c, int64[4] i, int64[4] j, int64[4] words,
                      int64[4] kinds, int64[4] both, float[5, 3] scores) => (first, second, sum, pair, best) {
        first = Gather(a, i)
        second = Gather(b, j)
        word = Gather(a, words)  kind = Gather(c, kinds)  embedded = Add(word, kind)  sum = Relu(embedded)
        long = Gather(b, both)  short = Gather(c, both)  pair = Mul(long, short)
        winner = ArgMax <keepdims = 0> (scores)  best = Gather(c, winner)
    }""")
    good = {name: np.ones((rows, 8), np.float32) for name, rows in {"a": 9, "b": 9, "c": 3}.items()}
    good |= {name: np.zeros(4, np.int64) for name in ("i", "j", "words", "kinds", "both")}
    good["scores"] = np.eye(5, 3, dtype=np.float32)
    cases = [("i", 9, "first"), ("j", 9, "second"), ("words", 9, "word"), ("kinds", 3, "kind")]
    cases += [("both", 3, "short"), ("scores", np.eye(5, 3, -2, np.float32), "best")]
    with doccc.compile(graph, target=target) as model:
        for name, change, node in cases:
            with pytest.raises(doccc.InputError, match=f"at node '{node}', on values from input '{name}'$"):
                model.run(good | {name: good[name] + 2 * change if name == "scores" else good[name] + change})


@pytest.mark.parametrize("lowest", [-(1 << 31), -(1 << 63)])
def test_the_lowest_integer_over_minus_one_wraps(model, lowest):
    inputs = spoiled("dividend", lowest)
    inputs["by32"][-1] = inputs["by64"][-1] = -1
    inputs["dividend"][:-1] = 0
    outputs = model.run(inputs)
    assert (outputs["r32"][-1], outputs["total"].item()) == (0, lowest if lowest == -(1 << 63) else 0)


NEED_AN_ELEMENT = {
    "wide": "Gather(wide, first)",
    "edge": 'Pad <mode = "edge"> (edge, pads)',
    "wrap": 'Pad <mode = "wrap"> (wrap, pads)',
    "reflect": 'Pad <mode = "reflect"> (reflect, pads)',
    "nearest": "Resize(nearest, , , sizes)",
    "linear": 'Resize <mode = "linear"> (linear, , , sizes)',
    "largest": "ArgMax(largest)",
}


def test_an_operator_that_needs_an_element_refuses_an_axis_that_is_empty_at_run_time(target):
    widths = dict.fromkeys(NEED_AN_ELEMENT, 4) | {"wide": 100_000}  # beyond the end of any workspace
    ports = ", ".join(f"float[{name}_rows, {width}] {name}" for name, width in widths.items())
    graph = parse(f"""({ports}) => ({", ".join(f"{name}_y" for name in widths)}) {{
        first = Constant <value_ints = [0]> ()
        pads = Constant <value_ints = [2, 0, 1, 0]> ()
        sizes = Constant <value_ints = [6, 4]> ()
        {" ".join(f"{name}_y = {node}" for name, node in NEED_AN_ELEMENT.items())}
    }}""")
    dims = {f"{name}_rows": (0, 5) for name in widths}
    inputs = dict(zip(widths, draw(graph, **dict.fromkeys(dims, 3)), strict=True))
    with doccc.compile(graph, target=target, dims=dims) as model:
        for name, array in inputs.items():
            with pytest.raises(doccc.InputError, match="index is out of range"):
                model.run(inputs | {name: array[:0]})
        assert_same(model(*inputs.values()), onnx_runtime(graph, inputs.values()))


def test_an_input_too_small_for_a_result_gives_an_empty_one(target):
    graph = parse("""(float[1, 1, n, n] image, float[1, n, 1] signal) => (spread, total, cropped, frames) {
        w = Constant <value = float[1, 1, 1, 1] {2}> ()
        spread = ConvTranspose <strides = [2, 2], pads = [3, 3, 3, 3]> (image, w)
        total = ReduceSum(spread)
        pads = Constant <value_ints = [0, 0, -3, -3, 0, 0, 0, 0]> ()
        cropped = Pad <mode = "edge"> (image, pads)
        hop = Constant <value_int = 2> ()
        length = Constant <value_int = 8> ()
        frames = STFT(signal, hop, , length)
    }""")
    with doccc.compile(graph, target=target, precision="fp32", dims={"n": (1, 12)}) as model:
        spread, total, cropped, frames = model(*draw(graph, n=1))
        assert (spread.size, total.item(), cropped.size, frames.size) == (0, 0, 0, 0)
        inputs = draw(graph, n=12)
        assert_same(model(*inputs), onnx_runtime(graph, inputs))


def test_any_byte_but_zero_is_true(target):
    graph = parse("""(bool[48] x, float[2] table) => (inverse, number, chosen, found) {
        inverse = Not(x) number = Cast <to = 7> (x) chosen = Gather(table, number) found = NonZero(x)
    }""")
    x, table = np.uint8([0, 1, 2, 255] * 12), np.float32([3, 4])
    with doccc.compile(graph, target=target) as model:
        outputs, expected = model(x.view(bool), table), onnx_runtime(graph, [x != 0, table])
    assert [y.tobytes() for y in outputs] == [y.tobytes() for y in expected]
