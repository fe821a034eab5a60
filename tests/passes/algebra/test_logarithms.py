import numpy as np

from doccc.ir.interpreter import run


def log_of_sum(term):
    return f"""
        x = input("x", f32[4, 3])
        y = output("y", f32[4])
        total = memory(f32[4])
        for i, j in grid(4, 3):
            total[i] = sum({term}, over=[j])
        for i in grid(4):
            y[i] = log(total[i])
    """


def test_small_terms_count_with_and_without_a_term_of_one(rewritten):
    x = np.float32([[0, -30, -30], [0, 0, -30], [-50, -51, -52], [-np.inf] * 3])
    (y,) = run(rewritten(log_of_sum("exp(x[i, j])")).after, [x])
    np.testing.assert_allclose(y, np.logaddexp.reduce(x.astype(float), axis=1), rtol=1e-6)


def test_other_sums_are_left_alone(rewritten):
    assert rewritten(log_of_sum("abs(x[i, j])")).is_unchanged
