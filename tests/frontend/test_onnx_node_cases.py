"""ONNX's own operator tests, through the interpreter."""

import re
import warnings

import numpy as np
import onnx
import pytest

from doccc.errors import InputError
from doccc.frontend.onnx.node import NeedsValuesError
from doccc.ir.interpreter import run
from doccc.ir.types import DType
from tests.frontend.support import assert_matches_onnx_runtime, imported

# Their tolerances are finer than the rounding of the graph as it is written, so they cannot count as
# passed. Their errors must still be no more than that rounding.
BELOW_ROUNDING = re.compile(
    r"test_(attention_4d_causal_fp16.*|dft_inverse.*|(logsoftmax_small|sce_small).*_expanded(_ver18)?)"
)
# Its expected values count what overhangs the padding, unlike ONNX's other cases and ONNX Runtime.
CONTRADICTORY = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def plain_array(value):
    array = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    is_plain = isinstance(array, np.ndarray | np.generic | int | float) and DType.of(np.asarray(array).dtype)
    return np.asarray(array) if is_plain else None


@pytest.fixture(scope="module")
def cases():
    """The cases whose inputs and outputs are all tensors of the types that doccc has."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases(None)
    found = {}
    for case in collected:
        graph = case.model.graph
        inputs, outputs = ([plain_array(value) for value in values] for values in case.data_sets[0])
        are_tensors = all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output))
        if (
            are_tensors
            and all(x is not None for x in inputs + outputs)
            and not any(n.domain for n in graph.node)
        ):
            found[case.name] = (case, inputs, outputs)
    return found


def answer(model, inputs):
    """The outputs, with the inputs that decide a shape made constant; None if the model is refused."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    feed = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
    while True:
        try:
            program = imported(model, shapes={name: array.shape for name, array in feed.items()})
        except NeedsValuesError as error:
            model.graph.initializer.extend(onnx.numpy_helper.from_array(feed.pop(n), n) for n in error.inputs)
        except InputError:
            return None
        else:
            return run(program, list(feed.values()))


def agrees(result, wanted, rtol, atol):
    if (result.dtype, result.shape) != (wanted.dtype, wanted.shape):
        return False
    if not DType.of(wanted.dtype).is_float:
        return np.array_equal(result, wanted)
    # ONNX's own runner allows bfloat16 two units in the last place.
    rtol = max(rtol, 2**-6) if wanted.dtype.name == "bfloat16" else rtol
    return np.allclose(result.astype(np.float64), wanted.astype(np.float64), rtol, atol, equal_nan=True)


def test_nine_in_ten_pass_and_the_others_are_refused(cases):
    passed, wrong = 0, []
    for name, (case, inputs, outputs) in cases.items():
        results = answer(case.model, inputs) if name != CONTRADICTORY else None
        pairs = list(zip(results, outputs, strict=True)) if results else []
        if pairs and all(agrees(*pair, case.rtol, case.atol) for pair in pairs):
            passed += 1
        elif BELOW_ROUNDING.fullmatch(name):
            assert all(agrees(y, wanted, case.rtol, 2 * np.finfo(y.dtype).eps) for y, wanted in pairs), name
        elif pairs:
            wrong.append(name)
    assert wrong == []
    assert passed >= 0.9 * len(cases)


def test_the_contradictory_case_gets_onnx_runtimes_answer(cases):
    case, inputs, _ = cases[CONTRADICTORY]
    assert_matches_onnx_runtime(case.model, inputs)
