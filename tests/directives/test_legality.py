"""The recipes accept their own records, and every record that they accept builds and is right."""

import pytest

from tests.backend_cpu.cases import ATTENTION, SAMPLE
from tests.backend_cpu.support import require_chip
from tests.directives.fuzzing import TOLERANCES, problems_of, randomly_scheduled, regions_of
from tests.support.cases import combined, errors_over

FEW = {name: SAMPLE[name] for name in ("ragged rows normalized in the epilogue", "ragged patches")}
FEW["attention"] = ATTENTION["a ragged head"]


@pytest.mark.parametrize(
    ("target", "arch", "precision"),
    [("cpu", "x86-64-v3", "fp32"), ("cuda", "sm_90a", "fp16"), ("cuda", "sm_80", "fp32")],
)
def test_every_default_is_legal(target, arch, precision):
    for region in regions_of(combined(SAMPLE)[0], target, arch, precision):
        problems = problems_of(region, target, arch)
        default = next(filter(None, (recipe.default(problem) for recipe, problem in problems.items())))
        assert default.why_illegal(problems[type(default)]) is None, default


def test_random_cpu_schedules_give_the_right_answer():
    require_chip("x86-64-v3")
    library, inputs, answers = randomly_scheduled(FEW, "cpu", "x86-64-v3", "fp32", seed=1)

    assert not errors_over(TOLERANCES["fp32"], library(*inputs), answers)


def test_random_cuda_schedules_give_the_right_answer(cuda_device):
    library, inputs, answers = randomly_scheduled(FEW, "cuda", "sm_90a", "fp16", seed=1)

    assert not errors_over(TOLERANCES["fp16"], library(*inputs), answers)
