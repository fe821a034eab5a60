import pytest

from doccc.ir.index import upper


def projections(q="qa[i, j] + qb[j]", k="ka[i, j]", k_operand="x[i, r]"):
    """Two projections of x, of different widths, and the product of their first columns."""
    return f"""
        dim("n", 1, 5)
        x = input("x", f32[dim("n"), 7])
        y = output("y", f32[dim("n"), dim("n")])
        qw = constant(f32[7, 6])
        kw = constant(f32[4, 7])
        qb = constant(f32[6])
        qa = memory(f32[dim("n"), 6])
        ka = memory(f32[dim("n"), 4])
        q = memory(f32[dim("n"), 6])
        k = memory(f32[dim("n"), 4])
        for i, j, r in grid(dim("n"), 6, 7):
            qa[i, j] = sum(x[i, r] * qw[r, j], over=[r])
        for i, j in grid(dim("n"), 6):
            q[i, j] = {q}
        for i, j, r in grid(dim("n"), 4, 7):
            ka[i, j] = sum(kw[j, r] * {k_operand}, over=[r])
        for i, j in grid(dim("n"), 4):
            k[i, j] = {k}
        for i, j, r in grid(dim("n"), dim("n"), 4):
            y[i, j] = sum(q[i, r + 1] * k[j, r], over=[r])
    """


@pytest.mark.parametrize("k", ["ka[i, j]", "ka[i, j] + f32(3)", "(ka[i, 3 - j] - qb[3 - j]) * f32(0.5)"])
def test_siblings_become_one_contraction_with_one_shift(rewritten, k):
    result = rewritten(projections(k=k))
    assert result.values == ["sum(x * C)", "t + C", "sum(t * t)"]
    assert upper(result.after.nests[0].buffer.shape[1]) == 10
    assert result.said("passed", "merged 2 contractions")


def test_siblings_with_no_shift_need_no_map(rewritten):
    assert rewritten(projections(q="qa[i, j]")).values == ["sum(x * C)", "sum(t * t)"]


def test_an_epilogue_is_not_given_up(rewritten):
    assert rewritten(projections(q="tanh(qa[i, j] + qb[j])")).is_unchanged


def test_another_view_of_the_operand_is_no_sibling(rewritten):
    assert rewritten(projections(k_operand="x[i, 6 - r]")).is_unchanged


def test_an_output_is_not_copied_from_a_slice(rewritten):
    assert rewritten(projections().replace("q = memory(", 'q = output("q", ')).is_unchanged


def test_heads_are_concatenated_along_the_outer_column(rewritten):
    result = rewritten("""
        x = input("x", f32[5, 7])
        y = output("y", f32[2, 5, 5])
        qw = constant(f32[2, 3, 7])
        kw = constant(f32[2, 3, 7])
        q = memory(f32[2, 5, 3])
        k = memory(f32[2, 5, 3])
        for h, i, d, r in grid(2, 5, 3, 7):
            q[h, i, d] = sum(x[i, r] * qw[h, d, r], over=[r])
        for h, i, d, r in grid(2, 5, 3, 7):
            k[h, i, d] = sum(x[i, r] * kw[h, d, r], over=[r])
        for h, i, j, d in grid(2, 5, 5, 3):
            y[h, i, j] = sum(q[h, i, d] * k[h, j, d], over=[d])
    """)
    assert [nest.buffer.shape for nest in result.after.nests] == [(4, 5, 3), (2, 5, 5)]


def test_several_shifts_of_an_exact_sum_stay_apart(rewritten):
    text = projections(q="(qa[i, j] - f32(30000)) + qb[j]")
    assert rewritten(text, qw=1).refused("not merged with any sibling")


def test_a_convolution_and_a_float32_product_are_no_siblings(rewritten):
    assert rewritten(projections().replace("over=[r]", "over=[r], allows_tf32=True", 1)).is_unchanged
