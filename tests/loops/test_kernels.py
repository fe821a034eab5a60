"""Every form of loop that a kernel holds, in one library for each target."""

import numpy as np
import pytest

import doccc
from tests.loops.support import as_if_large
from tests.numpy_frontend.support import integers, uniform


def all_forms(a, x, links, counts, narrow):
    n = len(a)
    for i in range(1, n):  # parallel columns around a recurrence, with an array for each column
        a[i] = 0.5 * a[i - 1] + a[i] / (1 + a[i - 1, :] ** 2)

    for i in range(n):  # rows of different lengths, with a temporary
        row = np.cos(a[i, : i + 1])
        narrow[i] = np.sum(row * row[::-1]) + np.max(row) + np.sum(narrow[i] * x.astype(np.float32))

    for k in range(1, 9):  # one block, with barriers between its nests
        x[:k] += 0.1 * x[:k][::-1]
        x[k:] -= 0.01 * np.dot(a[k], x) * x[: n - k]
        for j in range(n):
            if counts[j] > k:
                a[0, j] += x[counts[j] - 1]
        np.add.at(x, links[:5], 1.0)

    for k in range(2, 7):  # a counter as a divisor
        x[k * k :: k] += np.roll(x[:k], 1)[0]

    for i in range(n):  # each follows its own chain, as far as it goes
        place, length = i, 0
        while links[place] > 0:
            place, length = links[place], length + 1
            if length > 6 and place % 2:
                break
        counts[i] = length

    for i in range(n):  # an array of its own for each thread, which an index array reads
        sums = a[i] * 2
        for j in range(1, n):
            sums[j] += 0.5 * sums[j - 1]
        a[i, :3] = sums[links[-3:]]

    place = n - 1
    while links[place] != 0:  # With no zero, it runs off the array.
        place -= 1
    return place


@pytest.fixture(scope="module")
def compiled(target):
    function = doccc.jit(all_forms, target=target, **{"arch": "sm_90a"} if target == "cuda" else {})
    with as_if_large(1 << 11):
        function(*arguments())
    return function


def arguments(n=70):
    links = np.arange(n) - integers(9, n) - 1
    return uniform(n, n), uniform(n), links.clip(0), integers(12, n), uniform(n)


def test_each_form_equals_numpy(compiled):
    *ours, narrow = arguments()
    *theirs, expected = arguments()

    assert compiled(*ours, narrow) == all_forms(*theirs, expected)
    for got, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-11)
    np.testing.assert_allclose(narrow, expected, rtol=1e-6)


@pytest.mark.parametrize(("place", "value"), [(20, 70), (slice(None), -1)])
def test_an_index_out_of_range_is_an_error_even_where_it_would_never_end_a_loop(compiled, place, value):
    own = arguments()
    own[2][place] = value

    with pytest.raises(doccc.InputError, match=r"out of range.*test_kernels.py"):
        compiled(*own)


def test_a_loop_with_no_steps_makes_none_of_its_checks():
    def scaled_sum(x, count, place):
        total = 0.0
        for i in range(count):
            total += x[place] * x[i]
        return total

    assert doccc.jit(scaled_sum)(uniform(300), 0, 400) == 0
