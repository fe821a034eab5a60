import itertools
import random

import numpy as np
import pytest

from doccc.analysis.facts import Facts
from doccc.ir.addressing import evaluate
from doccc.ir.index import Axis, Dim, maximum, minimum

I, J, K = DIMS = Dim("i", 0, 9), Dim("j", 0, 9), Dim("k", -4, 5)
POINTS = dict(
    zip(DIMS, np.array(list(itertools.product(*(range(d.low, d.high + 1) for d in DIMS)))).T, strict=True)
)


def random_index(draw, depth=2):
    if not depth:
        return draw.choice(DIMS) * draw.randint(-3, 3) + draw.randint(-6, 6)
    a, b, n = random_index(draw, depth - 1), random_index(draw, depth - 1), draw.randint(2, 5)
    return draw.choice([a + b, a - b, minimum(a, b), maximum(a, b), a // n, a % n, a + I * J])


def test_what_is_proved_or_simplified_holds_at_every_point():
    draw, proofs = random.Random(0), 0
    for _ in range(150):
        known, claim = [random_index(draw, 1) for _ in range(2)], random_index(draw)
        facts = Facts().given(*known)
        inside = np.ones(1000, bool) & (evaluate(known[0], POINTS) >= 0) & (evaluate(known[1], POINTS) >= 0)
        values, simpler = (
            np.broadcast_to(evaluate(x, POINTS), 1000)[inside] for x in (claim, facts.simplified(claim))
        )

        np.testing.assert_array_equal(simpler, values)
        if inside.any():
            assert facts.allows(claim - int(values.max()))
            proofs += facts.proves(claim - int(values.min()))
    assert proofs > 60


@pytest.mark.parametrize(
    ("known", "claim"),
    [
        ([I - 1 - J], I - J - 1),
        ([I - 1 - J, J - 1 - K], I - K - 2),
        ([], 9 - I - Axis("rest", 10 - I)),
        ([2 * I - 2 * J - 1], I - J - 1),
        ([I - J], maximum(I, J) - minimum(I, J) - (I - J)),
        ([I - 4], I // 2 - 2),
    ],
)
def test_a_claim_follows_from_the_loops_around_it(known, claim):
    assert Facts().given(*known).proves(claim)
    assert not Facts().given(*known).proves(claim - 1)


def test_even_and_odd_elements_never_meet():
    gap = 2 * I - (2 * J + 1)
    assert not Facts().allows(gap, -gap)
