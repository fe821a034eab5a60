import re

import numpy as np
import pytest

from doccc import InputError
from tests.numpy_frontend.support import assert_same, interpreted, traced, uniform


def _helper(x):
    return np.linalg.eigvals(x)


def has_many_faults(x):
    values = _helper(x)
    for value in values:
        if value > 0:
            print(value)
    y = np.random.rand(3) + x.tolist()
    try:
        y += {1, 2}
    except ValueError:
        y = 0
    return np.sum(x, wrong=1) + x[0, :2] @ x


def test_one_error_lists_each_place_with_its_file_line_and_text():
    with pytest.raises(InputError) as caught:
        traced(has_many_faults, uniform(3, 3))
    first = has_many_faults.__code__.co_firstlineno
    found = re.findall(rf"{re.escape(__file__)}:(\d+): (.*)\n +(.*)", str(caught.value))
    assert [(int(line) - first, cause, text) for line, cause, text in found] == [
        (-3, "numpy.linalg.eigvals is not supported", "return np.linalg.eigvals(x)"),
        (4, "print is not supported", "print(value)"),
        (5, "numpy.random.rand is not supported", "y = np.random.rand(3) + x.tolist()"),
        (
            5,
            "the attribute 'tolist' of an array of float64[3, 3] is not supported",
            "y = np.random.rand(3) + x.tolist()",
        ),
        (6, "try is not supported", "try:"),
        (7, "a set is not supported", "y += {1, 2}"),
        (
            10,
            "numpy.sum is not supported with these arguments: got an unexpected keyword argument 'wrong'",
            found[-1][2],
        ),
        (10, "cannot multiply [2] by [3, 3]", "return np.sum(x, wrong=1) + x[0, :2] @ x"),
    ]


def grows(x):
    while x.sum() < 99:
        x = np.append(x, 1)
    return x


def collects(x):
    kept = []
    for value in x:
        if value > 0.5:
            kept.append(value)
    return kept


def extends_its_own_range(x):
    waiting = [0]
    for place in waiting:
        waiting += [1] * (place == 0)


def recurses(x):
    return x if x[0] > 1 else recurses(x * 2)


def casts_down(x):
    counts = np.zeros(3, int)
    counts += x


def writes_to_one_of_two(x):
    y = x.copy()
    np.negative(y, out=x if x[0] > 0 else y)


def sets_a_global(x):
    global seen
    seen = x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (grows, "'x' grows in each iteration"),
        (collects, "the data decide whether this list changes"),
        (extends_its_own_range, "a list changes its length while this loop runs over it"),
        (recurses, "recurses calls itself"),
        (casts_down, "float64 cannot be stored in int64"),
        (writes_to_one_of_two, "may or may not be the same"),
        (sets_a_global, "cannot assign to a global"),
        (lambda x: 1 if x > 0 else 2, "ambiguous"),
        (lambda x: x[0.5], "cannot be indexed by a number of type float"),
        (lambda x: x[0, 0], "2 indices"),
        (lambda x: x + x[1:], r"\[3\] and \[2\] do not broadcast"),
        (lambda x: x.sum(axis=int(x[0])), "an axis must be known"),
        (lambda x: x.astype(np.uint8) + 300, "300 out of bounds"),
        (lambda x: np.broadcast_to(x, (2, 3)).fill(0), "read-only"),
        (lambda x: x.astype(object), "object is not supported"),
        (lambda x: [x[i % 3] for i in range(999)], "the limit is 256"),
        (eval("lambda x: x"), "has not kept the source"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_cause(function, cause):
    with pytest.raises(InputError, match=cause):
        traced(function, uniform(3))


def test_an_array_with_other_rules_is_refused():
    with pytest.raises(InputError, match="'x' is a MaskedArray"):
        traced(lambda x: x, np.ma.array([1.0]))


def test_a_long_list_is_refused():
    with pytest.raises(InputError, match="limit of 1024"):
        traced(lambda x: x, [1.0] * 10**5)


def validates(x):
    if x[0] < 0:
        raise ValueError("it is negative")
    assert x[0] != 1
    return x * 2


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (validates, 2, -1),
        (validates, 2, 1),
        (lambda x: x[x[0]], -3, 3),
        (lambda x: x[x[0] :][0], 2, 3),
        (lambda x: x[x], 2, -4),
        (lambda x: x[::-1][x], -3, 3),
        (lambda x: x[5] if x[0] else 0, 0, 1),
        (lambda x: x[: x[0]] + x[:2], 2, 3),
        (lambda x: x[x > 0].max(), 1, 0),
        (lambda x: np.ones((x[0], x[0] // 500)), 1024, 1025),
        (lambda x: np.ones(x[0]), 0, -1),
        (lambda x: 7 // int(x[0]), 2, 0),
        (lambda x: 2 ** int(x[0]), 2, -1),
    ],
)
def test_what_python_or_a_bound_refuses_is_an_error_at_run_time(function, good, bad):
    assert_same(interpreted(function, np.array([good, 0, 0])), function(np.array([good, 0, 0])))
    with pytest.raises(InputError, match=r"out of range|outside its table|check"):
        interpreted(function, np.array([bad, 0, 0]))


def test_a_size_from_the_data_keeps_to_its_bound():
    def ones(n):
        return np.ones(n[0])

    assert_same(interpreted(ones, np.array([4]), bounds={"*": 4}), np.ones(4))
    with pytest.raises(InputError, match="check"):
        interpreted(ones, np.array([5]), bounds={"*": 4})


def assigned_in_a_branch(x):
    if x[0] > 0:
        y = x * 2
    if x[1] > 0:
        return y
    return x


def assigned_in_a_loop(x):
    for value in x:
        if value > 0:
            last = value
    return last


def read_by_an_inner_function(x):
    if x[0] > 0:
        factor = x[1]
    return (lambda: x * factor)()


@pytest.mark.parametrize(
    ("function", "assigning", "skipping"),
    [
        (assigned_in_a_branch, [[1, 1], [0, 0]], [0, 1]),
        (assigned_in_a_loop, [[0, 3, 0], [2, 3, 4]], [0, 0, 0]),
        (read_by_an_inner_function, [[1, 5]], [0, 5]),
    ],
)
def test_reading_a_variable_that_the_path_has_not_assigned_is_a_fault(function, assigning, skipping):
    for values in assigning:
        assert_same(interpreted(function, np.array(values)), function(np.array(values)))
    with pytest.raises(InputError, match="check"):
        interpreted(function, np.array(skipping))
