"""The Hopper tile model, against the tiles that were timed."""

from dataclasses import replace

from doccc.backend_cuda.recipes.warpgroup_cost import FITTED
from models.tiles import samples
from models.tiles.fitting import fitted


def test_the_model_picks_nearly_the_fastest_tile_of_shapes_that_it_was_not_fitted_to():
    held_out = samples.read(held_out=True)

    assert len(held_out) >= 15
    assert samples.regret(held_out, FITTED) < 0.04 < samples.regret_of_chance(held_out) / 2


def test_the_fitter_mends_a_wrong_constant():
    timed, wrong = samples.read(held_out=False), replace(FITTED, cluster_block=30 * FITTED.cluster_block)

    assert samples.regret(timed, fitted(timed, wrong, pull=0.5)) < samples.regret(timed, wrong) - 0.005
