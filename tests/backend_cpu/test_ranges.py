"""With named dimensions, small sizes keep the cores busy, and the variants share their weights."""

import doccc
from tests.directives.support import drawn, error_of, planned
from tests.support.ranges import RANGES, running, wide


def test_a_small_size_has_several_steps_and_the_weights_are_stored_once():
    plan = planned(wide(), dims=RANGES)
    small, large = (running(plan, batch=n, length=length)[0][0] for n, length in ((1, 16), (32, 512)))

    assert small.schedule != large.schedule
    assert 2048 // (small.schedule.panels * small.schedule.block_vectors * 16) >= 8
    assert sum(array.size for array in plan.program.constants.values()) < 1.1 * 2048 * (64 + 512)


def test_each_variant_is_right():
    library = doccc.compile(wide(), dims={"batch": (0, 4), "length": (1, 80)})

    assert len(library.report["regions"][0]["variants"]) > 1
    assert library(drawn((0, 5, 64))).shape == (0, 5, 512)
    for batch, length in [(1, 1), (1, 7), (3, 5), (2, 31), (3, 43), (4, 80)]:
        x = drawn((batch, length, 64))
        assert error_of(library(x), wide(), x) < 1e-5
