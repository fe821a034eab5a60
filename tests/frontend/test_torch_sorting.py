"""The operators that sort, search or scan, against eager PyTorch."""

import torch

from tests.frontend.torch_support import assert_matches_eager, normal


def with_nans():
    x = (2 * normal(4, 9)).round()
    x[1, 3] = x[1, 6] = x[2] = torch.nan
    return x


def test_running_extremes_take_the_last_position_and_keep_a_nan():
    assert_matches_eager(lambda x: (*x.cummax(1), *x.cummin(0), *(x > 0).cummax(1)), with_nans())


def test_medians_of_numbers_and_modes():
    def forward(x, whole):
        return x.nanmedian(1).values, x.nanmedian(), whole.mode(0, keepdim=True).values, *whole[:, :3].mode(1)

    assert_matches_eager(forward, with_nans(), normal(6, 5).round().long())


def test_searches_in_sorted_rows():
    def forward(table, x):
        rows, order = table.sort(1)
        return (
            torch.searchsorted(rows, x),
            torch.searchsorted(table, x, side="right", sorter=order),
            torch.searchsorted(rows[0], 0.5),
            torch.bucketize(x, rows[1].long(), right=True, out_int32=True),
        )

    assert_matches_eager(forward, (2 * normal(4, 7)).round(), with_nans())


def test_distinct_runs_and_slices():
    def forward(x):
        wants = {"return_inverse": True, "return_counts": True}
        rows = x.unique(dim=0, **wants), x.unique_consecutive(dim=0, **wants), x.unique(dim=1)
        return *rows, x.unique_consecutive(**wants), x.unique_consecutive()

    assert_matches_eager(forward, (normal(12, 2) > 0).long())
