import numpy as np
import onnx
import pytest

import doccc
from tests.compiled.edge_cases import KINDS, f32
from tests.frontend.support import parse
from tests.support.merged import run_merged


@pytest.fixture(scope="module")
def outcomes(target):
    cases = [(kind, *case) for kind in KINDS for case in kind()]
    results = run_merged([(model, inputs) for _, model, inputs, _ in cases], target=target, precision="fp32")
    return list(zip(cases, results, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_the_values_are_right(outcomes, kind):
    for (_, model, _, wanted), results in (outcome for outcome in outcomes if outcome[0][0] is kind):
        text = onnx.printer.to_text(model.graph)
        assert not isinstance(results, Exception), text
        for result, expected in zip(results, wanted, strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(result, expected, 1e-4, 2e-5, strict=True, err_msg=text)
            else:
                np.testing.assert_array_equal(result, expected, strict=True, err_msg=text)


def test_names_that_collide_as_identifiers_stay_apart_and_an_input_may_be_an_output(target):
    model = parse('(float[2] "a:0", float[2] "a/0") => ("int", float[2] "a/0") { "int" = Sub("a:0", "a/0") }')
    outputs = doccc.compile(model, target=target).run({"a:0": f32(5, 7), "a/0": f32(1, 2)})
    assert {name: y.tolist() for name, y in outputs.items()} == {"int": [4, 5], "a/0": [1, 2]}
