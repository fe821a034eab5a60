"""Winograd's minimal filtering algorithms F(m, 3), which give m outputs of three taps for m + 2 products."""

from collections.abc import Sequence

from doccc.ir.expr import Expr

# Each row weighs the three taps. The rows are the filter's values at 0, 1, -1, 2, -2 and infinity.
FILTER_TRANSFORMS = {
    2: ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
    4: (
        (1 / 4, 0, 0),
        (-1 / 6, -1 / 6, -1 / 6),
        (-1 / 6, 1 / 6, -1 / 6),
        (1 / 24, 1 / 12, 1 / 6),
        (1 / 24, -1 / 12, 1 / 6),
        (0, 0, 1),
    ),
}


def transform_input(d: Sequence[Expr]) -> list[Expr]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]
    even, odd = d[4] - 4 * d[2], d[3] - 4 * d[1]
    near, far = d[4] - d[2], d[3] - d[1]
    first, last = 4 * d[0] + (d[4] - 5 * d[2]), 4 * d[1] + (d[5] - 5 * d[3])
    return [first, even + odd, even - odd, near + 2 * far, near - 2 * far, last]


def transform_output(m: Sequence[Expr]) -> list[Expr]:
    even, odd = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even, odd - m[3]]
    far_even, far_odd = m[3] + m[4], m[3] - m[4]
    return [m[0] + even + far_even, odd + 2 * far_odd, even + 4 * far_even, odd + 8 * far_odd + m[5]]
