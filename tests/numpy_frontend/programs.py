"""Functions that exercise the language, each with the calls that it is tried on."""

import cmath
import enum
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from tests.numpy_frontend.support import integers, uniform

CALLS = []
TABLE = (3, 1, 4, 1, 5)
WEIGHTS = uniform(3)


def tried_on(*calls):
    def register(function):
        CALLS.extend((function, arguments) for arguments in calls)
        return function

    return register


# Loops and branches


@tried_on((2, uniform(5, 6)), (0, uniform(5, 6)), (-1, uniform(3, 3)))
def sweeps_in_place(sweeps, grid):
    for _ in range(sweeps):
        for i in range(1, grid.shape[0] - 1):
            for j in range(1, grid.shape[1] - 1):
                grid[i, j] = 0.25 * (grid[i - 1, j] + grid[i, j - 1] + grid[i + 1, j] + grid[i, j + 1])


@tried_on((uniform(9),), (uniform(9, dtype=np.float32),), (integers(200, 9, dtype=np.uint8),))
def sum_that_starts_as_an_int(x):
    total = 0
    for value in x:
        total += value
    return total


@tried_on((uniform(12), 0.8), (uniform(12), 2.0))
def first_above(x, limit):
    for i, value in enumerate(x):
        if value > limit:
            return i
    return -1


@tried_on((integers(9, 14),), (np.zeros(4, int),))
def breaks_continues_and_else(x):
    total, count = 0, 0
    for i in reversed(range(len(x))):
        if x[i] % 2:
            continue
        if x[i] > 6:
            break
        total += x[i]
        count += 1
    else:
        total = -total - 1
    return total, count, i


@tried_on((27,), (1,))
def collatz(n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@tried_on((integers(50, 11),))
def insertion_sort(x):
    for i in range(1, len(x)):
        j = i
        while j > 0 and x[j - 1] > x[j]:
            x[j - 1], x[j] = x[j], x[j - 1]
            j -= 1


@tried_on((np.sort(uniform(13)), 0.5), (np.arange(5.0), 3.0))
def bisects(x, wanted):
    low, high = 0, len(x) - 1
    while True:
        if low > high:
            return None
        middle = (low + high) // 2
        if x[middle] == wanted:
            return middle
        low, high = (middle + 1, high) if x[middle] < wanted else (low, middle - 1)


@tried_on((uniform(4, 5),))
def leaves_two_loops(x):
    for i in range(4):
        for j in range(5):
            if x[i, j] > 0.9:
                break
            x[i, j] = -1
        else:
            continue
        break
    return i, j


@tried_on((uniform(10), uniform(7), 3), (uniform(10), uniform(7), -2))
def runs_over_several(x, y, step):
    total = 0.0
    for n, (a, b) in enumerate(zip(x[::step], reversed(y), strict=False), start=1):
        total += n * a * b
    for i, j in itertools.product(range(2), range(1, 4)):
        total += x[i * j]
    for dx, dy in ((0, 1), (2, 3)):
        total *= x[dx] - y[dy]
    return total + sum(x[k] ** 2 for k in range(10) if k % 3) + any(v > 0.99 for v in y)


@tried_on((uniform(6, 6),))
def tests_its_counters(x):
    for i in range(6):
        for j in range(6):
            if 0 < i < 5 and j != 0 and not j > 4:
                x[i, j] += x[i - 1, j + 1]
            elif j > 2 and x[i, j - 3] > 0.5:
                x[i, j - 3] = 0
            elif i in (0, 2) or x[i, j] > 0.5:
                x[i, j] = x[i - 1, j - 1]


@tried_on((uniform(7),))
def reads_what_an_earlier_iteration_set(x):
    for i in range(len(x)):
        if i:
            x[i] += previous  # noqa: F821
        previous = x[i] * 2  # noqa: F841


@tried_on((integers(256, 6, dtype=np.uint8),))
def checksum(data, polynomial=0x8408):
    crc = 0xFFFF
    for byte in data:
        left = 0xFF & byte
        for _ in range(8):
            crc = (crc >> 1) ^ polynomial if (crc & 1) ^ (left & 1) else crc >> 1
            left >>= 1
    return ((~crc & 0xFFFF) << 8 | crc >> 8) & 0xFFFF


@tried_on((uniform(16, dtype=complex),))
def transforms_in_stages(x):
    size = 2
    while size <= len(x):
        pairs = x.reshape(-1, 2, size // 2)
        turned = pairs[:, 1] * np.exp(-2j * np.pi * np.arange(size // 2) / size)
        pairs[:, 0], pairs[:, 1] = pairs[:, 0] + turned, pairs[:, 0] - turned
        size *= 2


@tried_on((50, 3), (50, 7))
def steps_by_a_counter_or_an_argument(n, width):
    is_prime, total = np.ones(n, bool), 0
    for p in range(2, int(n**0.5) + 1):
        if is_prime[p]:
            for multiple in range(p * p, n, p):
                is_prime[multiple] = False
        total += is_prime[p::p].sum() + n % p
    for first in range(n - 1, 0, -width):
        total += first * is_prime[first] + is_prime[first : first + width].sum()
    return total, np.flatnonzero(is_prime)


# Arrays that change their names


@tried_on(*((steps, uniform(6), uniform(6, seed=1)) for steps in (0, 1, 4, 5)))
def swaps_buffers(steps, old, new):
    for _ in range(steps):
        new[1:-1] = old[:-2] + old[2:]
        old, new = new, old
    old[0] = 7
    return old


@tried_on((uniform(8), 1e-2), (uniform(8), 3e-3))
def swaps_until_it_settles(u, tolerance):
    v, w, change = u.copy(), u.copy(), 1.0
    while change > tolerance:
        w[1:-1] = (v[:-2] + v[2:]) / 2
        change = np.abs(w - v).max()
        u, v, w = v, w, u
    return v * 2


@tried_on((3, 3, uniform(6), uniform(6, seed=1)), (2, 4, uniform(6), uniform(6, seed=1)))
def swaps_in_an_inner_loop_or_not_at_all(frames, steps, old, new):
    totals = np.zeros(4)
    for frame in range(frames):
        for _ in range(steps):
            new[1:-1] = (old[:-2] + old[2:]) / 2
            old, new = new, old
        if old[1] > old[2]:
            old, new = new, old + 1
        totals[frame] = old.sum()
    return totals


@tried_on((0, uniform(5)), (3, uniform(5)))
def rebinds_and_then_writes(steps, u):
    for _ in range(steps):
        u[0] = 1
        u = u + np.roll(u, 1)
    u[1] = 2
    return u


@tried_on((4, uniform(5)))
def keeps_two_generations(steps, u):
    before = u
    for _ in range(steps):
        before, u = u, 2 * u - before + 0.1 * np.sin(u)
    return before, u


@tried_on((uniform(4, 3),))
def accumulates_from_nothing(rows):
    total, last = 0, None
    for row in rows:
        total = total + (row if last is None else row - last)
        last = row
    return total


@tried_on((uniform(4), uniform(4, seed=1)), (uniform(4, seed=1), uniform(4)))
def writes_to_the_one_it_picked(a, b):
    larger = a if a.sum() > b.sum() else b
    larger[0] = -1
    if a[1] > b[1]:
        a = a * 2
    a += 1
    return larger, a


@tried_on((uniform(30, dtype=complex),))
def drops_finished_points(c):
    z, places, times = np.zeros_like(c), np.arange(len(c)), np.zeros(len(c), int)
    for n in range(6):
        if not len(z):
            break
        np.add(z * z, c, z)
        gone = abs(z) > 2
        times[places[gone]] = n + 1
        np.logical_not(gone, gone)
        z, c, places = z[gone], c[gone], places[gone]
    return times, z


# Views and indices


@tried_on((uniform(11),))
def overlaps_itself(x):
    x[1:] += x[:-1]
    x[:-2] = x[2:]
    x[::-1] = x
    view = x[::2]
    view[view > 1] = math.pi
    return x[::-1].copy(), x[1::3]


@tried_on((uniform(4, 6),))
def writes_through_views(x):
    x.T[1] = 0
    x.reshape(2, 12)[1, ::5] = 1
    x.T.reshape(-1)[0] = 99  # a copy, as in NumPy
    x[:, ::2].ravel()[0] = 99
    x.ravel()[-1] = 2
    x[None, ..., -2:0:-2] *= 3
    row = x[2]
    row -= row[1]
    np.fill_diagonal(x, 5)
    x.T.flat[::7] += 1


@tried_on((uniform(5, 5) + 5 * np.eye(5),))
def slices_by_its_counter(a):
    for k in range(len(a)):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        a[k, k] -= np.dot(np.flip(a[k, :k]), a[:k, k]) + a[k - 2 : k + 1, 0].sum() + a[0, :-k].sum()


@tried_on((np.array([0, 2, 2, 7]), integers(4, 7, dtype=np.uint32), uniform(7), uniform(4)))
def slices_by_the_data(starts, columns, values, x):
    y = np.empty(starts.size - 1)
    for i in range(len(y)):
        y[i] = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
        for k in range(starts[i], starts[i + 1]):
            y[i] += x[columns[k]]
    return y, values[: starts[1]]


@tried_on((uniform(4, 5, 3), integers(4, 6) - 2, integers(3, 6)))
def takes_index_arrays(x, rows, depths):
    picked = (
        x[rows],
        x[:, rows],
        x[rows, :, depths],
        x[1, :, depths],
        x[::-1, 2][rows],
        x[rows[:, None], [0, 2]],
    )
    x[rows, 1] += 1
    x[rows, :, depths] = x[0, :, 0]
    np.add.at(x, (rows, 0), 2.0)
    return picked


@tried_on((uniform(4, 5), uniform(4, 5, seed=1)))
def takes_masks(x, y):
    low = x < 0.5
    x[low] = x[low] ** 2 + y[low]
    y[y > 0.7] = 1 / y[y > 0.7]
    y[low] += 1
    x[x[:, 0] > 0.5] = 0
    kept = y[low]
    x[low] = np.cumsum(kept)
    return kept, y[~low].mean(), len(y[low]), y[low].max(), y[low].std(), x[:, y[0] > 1]


@tried_on((5, uniform(8)), (8, uniform(8)), (0, uniform(8)))
def is_bounded_by_an_argument(n, x):
    for i in range(n):
        x[i] += x[i - 1] / n
    return x[:n] * 2, np.ones(n)


@tried_on((uniform(9),))
def counts_and_then_fills(x):
    count = 0
    for value in x:
        count += value > 0.5
    pairs, filled = np.empty((count, 2)), 0
    for i, value in enumerate(x):
        if value > 0.5:
            pairs[filled] = i, value
            filled += 1
    return pairs, np.arange(np.count_nonzero(x > 0.5)) * x[x > 0.5]


# Numbers


@tried_on((7, -2, 2.5), (-7, 3, -0.5))
def has_pythons_arithmetic(a, b, x):
    integers = a // b, a % b, a**2, -a, abs(b), a << 3, a >> 1, a & b, divmod(a, b), True + (a > b), 2**b
    floats = a / b, x // 2, x % 2, round(x), int(x), math.floor(x), max(a, x, 0.5) + 0.0, min(a, b), x**3
    return integers, floats, (a and b), (0 or x), not x, math.hypot(a, x), math.log(8, 2 + x * x), math.erf(x)


@tried_on((uniform(3, dtype=np.float32), integers(100, 3, dtype=np.int8), 3, np.float64(0.1), np.int16(5)))
def promotes_as_numpy_does(x, n, count, wide, short):
    weak = x * 0.1, x + count, n * count, n / 2, n + 0.5, x * 1j, n < 1000, n == -200, x[0] * 2.0, n[0] + 100
    return weak, x * wide, n + short, x + n, n.sum(), (n > 9).sum(), np.sqrt(n), n // 0, (n > 9) + (n > 50)


@tried_on((uniform(5, dtype=complex) - 0.5, 0.5 - 2j), (uniform(5, dtype=np.complex64), 1j))
def has_complex_numbers(z, w):
    z[1:] *= z[:-1]
    z.imag[0] = 3
    z.real += 1
    total = 0
    for value in z:
        total += value.conjugate() / w
    return total, z**2, z**-3, z**w, np.sqrt(-z), np.exp(z), abs(z), z @ z, cmath.sqrt(w), complex(1, w.real)


@tried_on((uniform(3, 3),), (uniform(3, 3).T,))
def has_numpys_views_and_copies(a):
    diagonal = a.flat[::4]
    np.einsum("ii->i", a)[:] = 1
    a.conj()[0, 1] = 2
    made = [np.zeros((3, 3), order="F"), np.ones_like(a), a.T * 2, a.astype(np.float32), np.copy(a), a.copy()]
    for each in made:
        each.ravel()[1] = 3
        each.reshape(-1, order="F")[2] = 4
    return diagonal, made


@tried_on((uniform(4),))
def evaluates_each_key_anew(x):
    places, limit = [1, 2], 0.5
    gap = x[places.pop()] - x[places.pop()]
    limit, x[x > limit] = 0.9, x[x > limit].sum()
    return gap


@tried_on((uniform(3),))
def changes_a_list_under_its_loop(x):
    values = same = [1.0, 2.0, 3.0]
    for i, value in enumerate(values):
        values[i - 2] = value + x[i]
    values *= 2
    return same


@tried_on((uniform(5),))
def carries_tuples_and_reversed_views(x):
    best, pair, a, b = (x[0], 0), (x * 1, x * 2), x * 3, x * 4
    for i in range(1, 4):
        if x[i] > best[0]:
            best = x[i], i
        pair = pair[1], pair[0] + pair[1]
        a, b = b[::-1], a[::-1]
    return best, pair, a, b


@tried_on((uniform(6, dtype=complex),))
def has_rarer_statements(z):
    from math import pi

    y = z * pi
    y.shape = (2, 3)
    y.real = 1
    for i, j in np.ndindex(y.shape):
        y[i, j] += (step := i * j) * step
    del pi
    with np.errstate(all="ignore"):
        return [np.log(value) for value in {"y": y}.values()]


# Functions


def _scaled(x, factor=2.0, *, shift=0):
    x *= factor
    return x + shift


def _clamped(value, low, high):
    if value < low:
        return low
    if value > high:
        return high
    return value


def _power(x, n):
    return x if n == 1 else x * _power(x, n - 1)


class Settings(NamedTuple):
    rate: float
    sizes: tuple


class Span(NamedTuple):
    low: float
    high: float

    def width(self):
        return self.high - self.low


class Edge(enum.IntEnum):
    OPEN = 1
    CLOSED = 2


class Gain:
    def __call__(self, x):
        return 3 * x


_gain = Gain()


@tried_on((uniform(3), Span(0.5, 2.0), Edge.CLOSED))
def takes_objects_and_fills_a_dict(x, span, edge):
    found = {"count": edge.value + (edge is Edge.CLOSED)}
    for k in range(2):
        found[k] = _gain(x) * span.width() + edge
        found["count"] += 1
    return found


_tripled = functools.partial(_scaled, factor=3)


@tried_on((uniform(3), Settings(0.5, (1, 3)), "square"), (uniform(3), Settings(2.0, (3, 1)), None))
def calls_helpers(x, settings, mode):
    def weighted(y):
        return y * WEIGHTS * settings.rate

    first, *others = (_clamped(value, 0.3, 0.6) for value in x)
    parts = [weighted(_scaled(x, shift=1)), x + _tripled(x), (lambda y, n=3: _power(y, n))(x)]
    for k in range(2):
        parts.append(x * TABLE[k])
    if mode == "square":
        x = x**2
    return {"parts": np.stack(parts), "x": x.reshape(settings.sizes), "rest": [first, *others], "mode": mode}
