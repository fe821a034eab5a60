"""The small steps of an unrolled loop share one kernel, whose lanes never meet."""

import pytest
import torch

import doccc
from doccc.directives.matching import Directives
from doccc.directives.reading import read_directives
from doccc.frontend import import_model
from doccc.ir.addressing import extents
from doccc.ir.verifier import verify
from doccc.options import ImportOptions, Options
from doccc.passes.pipeline import optimize
from tests.directives.support import directed
from tests.frontend.torch_support import Function, assert_gives, normal
from tests.passes.models import Limits
from tests.support.accuracy import error_between
from tests.support.planning import plan_for


def forward_substitution(a):
    a = a.tril(-1) / 4
    for i in range(1, a.shape[-1]):
        row, above = a[..., i, :i].clone(), a[..., :i, :i].clone()
        a[..., i, :i] = row + (row[..., None] * above).sum(-2)
    return a


def repeated(step):
    def function(x):
        for _ in range(17):
            x = step(x)
        return x

    return function


def lanes_of(function, x, launch_cost=1 << 23, entries=()):
    """The extents of the lane axes, for each region that joins steps."""
    imported = import_model(Function(function).eval(), (x,), ImportOptions())
    directives = Directives(read_directives(directed(*entries)))
    program = optimize(imported, Limits(launch_cost=launch_cost), None, directives=directives)
    assert_gives(program, [x], function(x))
    joined = (region for region in program.regions if region.loops)
    return [sorted(extents(loop.axis for loop in region.loops)) for region in joined]


@pytest.mark.parametrize(
    ("step", "lanes"),
    [
        (lambda x: (x + x.mT).tanh(), [[2, 3]]),
        (lambda x: (x + x.mT.flip(1)).tanh(), [[2]]),
        (lambda x: (x + x.mT.flip(0, 1)).tanh(), []),
    ],
    ids=["apart", "across one axis", "across both"],
)
def test_only_axes_that_no_step_looks_across_are_lanes(step, lanes):
    assert lanes_of(repeated(step), normal(2, 3, 4, 4)) == lanes


def test_regions_that_do_not_wait_for_each_other_stay_apart():
    assert lanes_of(lambda x: [x * n for n in range(2, 20)], normal(2, 4)) == []


def test_steps_that_outweigh_their_launches_stay_apart():
    assert lanes_of(repeated(lambda x: (x + x.mT).tanh()), normal(2, 3, 4, 4), launch_cost=64) == []


@pytest.mark.parametrize(("recipe", "lanes"), [("elements", []), ("loops", [[2]])])
def test_a_directive_for_a_step_keeps_its_region(recipe, lanes):
    entries = [{"match": "tanh_3", "recipe": recipe}]
    assert lanes_of(repeated(lambda x: (x + x.mT).tanh()), normal(2, 4, 4), entries=entries) == lanes


def test_steps_that_stay_apart_leave_a_remark():
    module = Function(lambda x: torch.stack([row.amax(0) for row in x])).eval()
    imported = import_model(module, (normal(40, 200, 8),), ImportOptions())
    (missed,) = (each for each in optimize(imported, Limits(), None).remarks if each.kind == "missed")
    assert "as the steps of an unrolled loop" in missed.message


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_the_last_share_of_the_lanes_may_be_short(target):
    module = Function(repeated(lambda x: x + x.mT)).eval()
    archs = ({"cpu": "x86-64-v3", "cuda": "sm_90a"}[target],)
    imported = import_model(module, (normal(103, 3, 3),), ImportOptions())
    plan = plan_for(imported, Options(target, archs=archs))

    assert [variant.schedule.recipe for (variant,) in plan.variants] == ["loops"]
    verify(plan.program)


def test_rows_that_are_updated_in_place_take_one_kernel(cuda_device):
    example, batch = normal(3, 2, 10, 10), torch.export.Dim("batch", max=64)
    module = Function(forward_substitution).eval()
    exported = torch.export.export(module, (example,), dynamic_shapes={"inputs": ({0: batch},)})
    library = doccc.compile(exported, target="cuda", arch="sm_90a")

    assert [region["kind"] for region in library.report["regions"]] == ["loops"]
    x = normal(5, 2, 10, 10)
    assert error_between(library(x), forward_substitution(x)) < 1e-6
