"""Every recipe, through the interpreter and as emitted kernels."""

import pytest

import doccc
from doccc.backend_cuda.recipes.operands import operands_of
from doccc.frontend import import_model
from doccc.ir.interpreter import run
from doccc.ir.parser import parse
from doccc.ir.printer import program_text
from doccc.ir.verifier import verify
from doccc.options import ImportOptions, Options
from tests.directives.support import planned
from tests.support.cases import ATTENTION, CONTRACTIONS, OTHERS, STAGED, combined, errors_over
from tests.support.planning import plan_for

# Two or three layers, so well inside what whole models are allowed.
TOLERANCES = {"fp32": 1e-5, "tf32": 2e-3, "fp16": 2e-3, "bf16": 1.5e-2}
FAMILIES = {"contractions": CONTRACTIONS, "attention": ATTENTION, "others": OTHERS}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("arch", "precision"), [("sm_90a", "fp16"), ("sm_80", "tf32")])
def test_scheduled_regions_mean_what_the_model_means(family, arch, precision):
    model, inputs, answers = combined(FAMILIES[family])
    imported = import_model(model, None, ImportOptions())
    scheduled = plan_for(imported, Options("cuda", precision, (arch,))).program

    verify(scheduled)
    assert parse(program_text(scheduled)) == scheduled
    assert not errors_over(TOLERANCES[precision], run(scheduled, inputs), answers)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("arch", "precision"),
    [("sm_90a", "fp16"), ("sm_90a", "tf32"), ("sm_90a", "fp32"), ("sm_80", "bf16"), ("sm_80", "tf32")],
)
def test_kernels_give_the_right_answer(cuda_device, family, arch, precision):
    model, inputs, answers = combined(FAMILIES[family])
    library = doccc.compile(model, target="cuda", arch=arch, precision=precision)

    assert not errors_over(TOLERANCES[precision], library(*inputs), answers)


def test_narrow_groups_reach_tma_in_full_rows():
    model, _, _ = combined({"narrow": CONTRACTIONS["narrow groups"]})
    program = planned(model, target="cuda", precision="fp16", scheduled=False)
    operands = operands_of(program.regions[-1])

    assert (operands.depth.width, operands.contraction.batch[0].extent) == (32, 2)


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_staged_operands_reach_tma(cuda_device, precision):
    model, inputs, answers = combined(STAGED)
    library = doccc.compile(model, target="cuda", arch="sm_90a", precision=precision)

    assert [region["variants"][0]["recipe"] for region in library.report["regions"]] == ["warpgroup"] * len(
        STAGED
    )
    assert not errors_over(TOLERANCES[precision], library(*inputs), answers)
