"""A share of ONNX's own operator tests, through compiled libraries. `make test-onnx` runs them all."""

from contextlib import suppress

from doccc.errors import InputError
from tests.tools.node_cases import ONNX_RELEASE, PASSED, WRONG, cases, judge

# Their tolerances leave no room for a sum or a difference that loses its small part.
DELICATE = (
    "test_geglu_tanh",
    "test_logsoftmax_small_log_probability_float16_axis_0_expanded",
    "test_logsoftmax_small_log_probability_float32_axis_-1_expanded",
)


def test_nine_in_ten_are_imported_and_the_others_are_refused():
    imported = []
    for case in cases().values():
        with suppress(InputError):
            imported.append(case.specialized()[2])
    assert len(imported) >= 0.9 * len(cases())


def test_one_case_of_each_operator_is_right_on_the_cpu():
    each = {case.operator: name for name, case in cases().items() if "_expanded" not in name}
    is_older = ONNX_RELEASE < (1, 24)  # and so may lack some of them
    delicate = [name for name in DELICATE if name in cases() or not is_older]
    verdicts = judge([*each.values(), *delicate], "cpu")
    assert {name: reason for name, (verdict, reason) in verdicts.items() if verdict == WRONG} == {}
    assert all(verdicts[name][0] == PASSED for name in delicate)
