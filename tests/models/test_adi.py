import numpy as np

from models.zoo import adi


def test_it_solves_the_systems_that_define_the_method():
    u = np.random.default_rng(0).random((9, 9))
    down, across = (k * 81 / adi.TIME_STEPS for k in adi.DIFFUSIVITIES)
    second_difference = (np.eye(9, k=1) + np.eye(9, k=-1) - 2 * np.eye(9))[1:-1]

    def half_step(rows, implicit, explicit):
        system, known = np.eye(9), np.full((9, 7), adi.BOUNDARY)
        system[1:-1] -= implicit / 2 * second_difference
        known[1:-1] = rows[:, 1:-1] + explicit / 2 * rows @ second_difference.T
        return np.linalg.solve(system, known).T

    expected = u.copy()
    for _ in range(adi.TIME_STEPS):
        expected[1:-1] = half_step(half_step(expected[1:-1], down, across), across, down)

    np.testing.assert_allclose(adi.adi(np, u)[0], expected, rtol=1e-12)
