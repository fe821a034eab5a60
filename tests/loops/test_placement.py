"""What becomes of the loops that are not raised, and what the remarks say of them."""

import inspect
from unittest import mock

import numpy as np
import pytest

from doccc.analysis.needs import needed_where
from doccc.ir.addressing import volume
from doccc.ir.control import Repeat, blocks_in, scalar_of, walk
from doccc.ir.expr import Load
from doccc.ir.index import upper
from doccc.ir.transform import may_fault
from doccc.passes.loops import partial_results
from doccc.report import work
from doccc.runtime.formulas import value_of
from models.zoo.kernels import KERNELS
from tests.loops.support import as_if_large, optimized, regions_of
from tests.numpy_frontend.support import assert_like_numpy, uniform


def program_of(name, size):
    kernel = KERNELS[name]
    return regions_of(kernel.function, *kernel.arguments(size))


def kinds_of(program):
    return [region.kind.value for region in program.regions]


@pytest.mark.parametrize("name", ["gauss_seidel", "cholesky", "durbin", "crc16", "forward_substitution"])
def test_what_is_serial_is_one_kernel(name):
    program = program_of(name, 100)

    assert (kinds_of(program), program.control) == (["loops"], ())
    assert [loop.axis.extent for loop in program.regions[0].loops] == [1]


@pytest.mark.parametrize(
    ("name", "extents"),
    [
        ("mandelbrot", [64, 64]),
        ("sparse_product", [64]),
        ("tridiagonal", [256]),
        ("vertical_advection", [64, 64]),
    ],
)
def test_parallel_loops_go_around_serial_ones(name, extents):
    program = program_of(name, 64)

    assert not program.control
    assert [loop.axis.extent for loop in program.regions[-1].loops] == extents


@pytest.mark.parametrize(("name", "count"), [("syrk", 1), ("syr2k", 2), ("covariance", 1)])
def test_a_product_over_a_triangle_gets_the_microkernel(name, count):
    products = [region for region in program_of(name, 64).regions if region.contraction]

    assert len(products) == count
    assert needed_where(products[-1])


def gram(a):
    return a.T @ a / 3


def test_only_one_triangle_of_a_symmetric_product_is_needed():
    product, _ = regions_of(gram, uniform(130, 129)).regions

    assert needed_where(product)
    assert_like_numpy(gram, uniform(130, 129), through=optimized)


def test_a_histogram_by_hand_is_a_scatter():
    assert kinds_of(program_of("histogram", 1000)) == ["map", "scatter"]


def test_the_host_reads_one_scalar_in_each_step_of_a_while_loop():
    program = program_of("heat_until_steady", 200)

    assert [type(step) for step in walk(program.control) if scalar_of(step)] == [Repeat]


def thinning(steps, x):
    for _ in range(steps):
        x = np.sqrt(x)
        x = x[x > 0.5]
    return x.sum()


def test_what_a_mask_leaves_in_a_loop_of_the_hosts_is_shared_out():
    assert "loops" not in kinds_of(regions_of(thinning, 9, uniform(100_000)))


def solve(a, b):
    return np.linalg.solve(a, b)


def test_small_systems_are_solved_side_by_side():
    program = regions_of(solve, uniform(40, 50, 50), uniform(40, 50, 9))

    assert not program.control
    assert [40] in [[loop.axis.extent for loop in region.loops] for region in program.regions]


def in_blocks(a):
    for first in range(0, 100, 32):
        stop = first + min(32, 100 - first)
        for k in range(first, stop):
            a[k + 1 : stop] -= a[k] * a[k, ::-1]


def test_work_that_shrinks_with_two_counters_is_never_negative():
    """The inner loop's counter does not reach its bound in the outer loop's last step."""
    regions = regions_of(in_blocks, uniform(100, 20_000)).regions

    assert min(value_of(work.operations(region, ()), {}) for region in regions) == 0
    assert min(value_of(work.traffic(region, region.kind, ()), {}) for region in regions) >= 0


def rebinding(steps, u):
    for _ in range(steps):
        u = 0.5 * (np.roll(u, 1, axis=0) + np.roll(u, -1, axis=1))
    return u


def onto_itself(steps, u):
    for _ in range(steps):
        u[1:-1, 2:] = 0.5 * (u[:-2, 2:] + u[2:, :-2])


def from_a_copy_with_moving_borders(steps, u):
    for _ in range(steps):
        old = u.copy()
        u[1:-1, 1:-1] = 0.5 * (old[:-2, 1:-1] + old[1:-1, 2:])
        u[:, 0] = u[:, 1]
        u[-1] += 1


def swapping(steps, u):
    other = np.zeros_like(u)
    for _ in range(steps):
        other[1:-1] = 0.5 * (u[:-2] + u[2:])
        u, other = other, u
    return u.sum()


def until_steady(_, u):
    change = 1.0
    while change > 0.05:
        new = 0.5 * (u + np.roll(u, 1, axis=0))
        change = np.abs(new - u).max()
        u[:] = new


@pytest.mark.parametrize(
    "function", [rebinding, onto_itself, from_a_copy_with_moving_borders, swapping, until_steady]
)
def test_a_time_loop_makes_no_copies(function):
    u = uniform(70, 71)
    with as_if_large(1000):
        program = regions_of(function, 5, u)
        for steps in (0, 3, 4):
            assert_like_numpy(function, steps, u, through=optimized)

    loop = next(step for step in program.control if isinstance(step, Repeat))
    inside = [program.regions[position] for block in blocks_in(loop.body) for position in block.regions]
    large = [nest for region in inside for nest in region.nests if upper(volume(nest.axes)) > u.size // 2]
    assert large
    assert not any(isinstance(nest.value, Load) and not nest.value.buffer.is_private for nest in large)


def smoothing(grid, total):
    for i in range(1, len(grid)):
        for j in range(grid.shape[1]):
            grid[i, j] = np.sin(grid[i - 1, j])
    for i in range(len(grid)):
        total[0] = grid[i, 0]


def test_a_remark_at_each_loop_names_the_dependence_that_keeps_it_serial():
    _, first = inspect.getsourcelines(smoothing)

    program = regions_of(smoothing, uniform(6, 6), uniform(1))

    remarks = {r.source.line - first: (r.kind, r.message) for r in program.remarks if r.origin == "loops"}
    flow = f"line {first + 3} reads an element of 'grid' that line {first + 3} wrote in an earlier iteration"
    assert remarks[1] == ("missed", f"the loop stays serial: {flow} (a flow dependence)")
    assert remarks[2][0] == "passed"
    assert "'total'" in remarks[4][1]
    assert "an output dependence" in remarks[4][1]


def rows_by_elements(starts, values):
    totals = np.zeros(len(starts) - 1)
    for row in range(len(totals)):
        for place in range(starts[row], starts[row + 1]):
            totals[row] += values[place]
    return totals


@pytest.mark.parametrize("starts", [[0, 2, 2, 7], [-5, -1, 3, 4]])
def test_a_loop_with_bounds_from_data_has_a_version_without_checks(starts):
    arguments = np.array(starts), uniform(7)

    program = regions_of(rows_by_elements, *arguments)

    assert any(nest.combiner and not nest.is_check for nest in program.nests)
    assert_like_numpy(rows_by_elements, *arguments, through=optimized)


def sum_of_roots(count, x):
    total = 0.0
    for i in range(count):
        root = np.sqrt(i + x[0])
        total += root * np.exp(-root)
        x[1] += root
    return total


def test_no_temporary_grows_with_a_count_that_the_caller_gives():
    program = regions_of(sum_of_roots, 10, uniform(2))

    assert max(buffer.most_bytes for region in program.regions for buffer in region.buffers) <= 16


def pair_energy(x):
    energy, forces = 0.0, np.zeros_like(x)
    for i in range(len(x)):
        for j in range(i):
            gap = x[i] - x[j]
            energy += 1 / (1 + gap * gap)
            forces[i] += gap
            forces[j] -= gap
    return energy, forces


def collatz_steps(count):
    most, total = 0, 0
    for start in range(1, count):
        value, steps = start, 0
        while value > 1:
            value, steps = value // 2 if value % 2 == 0 else 3 * value + 1, steps + 1
        most, total = max(most, steps), total + steps
    return most, total


@pytest.mark.parametrize(("function", "argument"), [(pair_energy, uniform(23)), (collatz_steps, 9)])
def test_sums_alone_keep_no_loop_serial(function, argument):
    with as_if_large(500), mock.patch.object(partial_results, "_UNBOUNDED_ELEMENTS", 6):
        program = regions_of(function, argument)
        assert_like_numpy(function, argument, through=optimized)

    assert any(region.loops and upper(region.loops[0].axis.extent) > 1 for region in program.regions)


def test_counting_needs_no_check():
    assert not any(map(may_fault, program_of("mandelbrot", 64).nests))


def both_ways(a, x, y):
    x += 2 * (a @ y)
    y += np.tanh(x) @ a


def columns_first(a, x, y):
    largest = a.max(axis=0)
    y += largest
    return a.sum(axis=1) * x


def through_the_columns(a, x, y):
    return a @ (x @ a)


@pytest.mark.parametrize(
    ("function", "passes"), [(both_ways, 1), (columns_first, 1), (through_the_columns, 2)]
)
def test_a_matrix_is_read_once_for_its_rows_and_its_columns(function, passes):
    arguments = uniform(22, 13), uniform(22), uniform(13)
    with as_if_large(100):
        program = regions_of(function, *arguments)
        assert_like_numpy(function, *arguments, through=optimized)

    matrix = program.signature.inputs[0].storage
    assert sum(any(buffer.name == matrix for buffer in region.inputs) for region in program.regions) == passes


def test_a_matrix_of_few_long_rows_is_swept_by_the_host():
    with as_if_large(1):
        assert_like_numpy(both_ways, uniform(9, 13), uniform(9), uniform(13), through=optimized)


def up_to_a_count_from_data(x, counts):
    for i in range(1, counts[0]):
        x[:i] += x[i] * x[:i][::-1]


def under_a_test_of_its_counter(x, counts):
    for i in range(1, counts[0]):
        if i < 3:
            x[i] = np.sort(x[:i])[0]


@pytest.mark.parametrize("function", [up_to_a_count_from_data, under_a_test_of_its_counter])
def test_a_temporary_is_no_larger_than_its_slice_can_be(function):
    arguments = uniform(9), np.array([5])
    assert max(upper(nest.buffer.size) for nest in regions_of(function, *arguments).nests) <= 9
    assert_like_numpy(function, *arguments, through=optimized)


def through_a_table_for_each_row(a, places):
    for row in a:
        table = np.zeros(len(row))
        np.add.at(table, places, row)
        row[:] = table[places] + table[places[0]]


def test_a_temporary_that_index_arrays_reach_gets_a_row_for_each_iteration():
    arguments = uniform(5, 4), np.array([3, -1, 0, 1])
    assert_like_numpy(through_a_table_for_each_row, *arguments, through=optimized)
