"""The CUDA back end's remarks, against its generated code and ptxas."""

import re

import pytest

import doccc
from doccc.backend_cuda.remarks import Usage, parse_ptxas
from doccc.report.appendix import read_appendix
from doccc.runtime.metadata import read_metadata
from tests.passes.models import model_of

MODEL = model_of(
    """(float[256, 256] x, float[4096] z, float[512, 512, 8] wide) =>
    (float[256, 64] y, float[4096] t, float[512, 512] picked)
    { [product] y = MatMul(x, w) [map] t = Tanh(z) first = Constant<value_int = 0>()
      [pick] picked = Gather<axis = 2>(wide, first) }""",
    w=(256, 64),
)


@pytest.fixture(scope="module")
def model():
    return doccc.compile(MODEL, target="cuda", arch=["sm_90a", "sm_80"], precision="tf32")


def told(model, node, arch, origin):
    wanted = {"node": node, "arch": arch, "pass": origin}.items()
    return " | ".join(f"{r['kind']}: {r['message']}" for r in model.report["remarks"] if wanted <= r.items())


def code_of(model, node, arch):
    appendix = read_appendix(read_metadata(model.path))
    (region,) = (region["id"] for region in model.report["regions"] if node in region["nodes"])
    kernels = (appendix.kernels[position] for position in appendix.regions[region].kernels)
    return "".join(kernel.code for kernel in kernels if kernel.arch == arch)


@pytest.mark.nvcc
@pytest.mark.parametrize(("arch", "instruction"), [("sm_90a", "wgmma"), ("sm_80", "mma")])
def test_a_contraction_tells_its_instruction_pipeline_and_registers(model, arch, instruction):
    (region,) = (region for region in model.report["regions"] if region["kind"] == "contraction")
    (variant,) = (variant for variant in region["variants"] if variant["arch"] == arch)
    assert told(model, "product", arch, "matrix").endswith(f"with {instruction}")
    assert f"multiply_{instruction}<" in code_of(model, "product", arch)
    assert f"{variant['parameters']['stages']} stages deep" in told(model, "product", arch, "pipeline")
    assert f" {variant['registers']} registers" in told(model, "product", arch, "resources")
    assert 16 <= variant["registers"] <= 255


@pytest.mark.nvcc
def test_vector_widths_are_those_of_the_code(model):
    size = 4 * int(re.search(r"doccc::load<(\d+)>", code_of(model, "map", "sm_80"))[1])
    expected = [f"passed: {verb} {size} bytes a thread, coalesced" for verb in ("loads", "stores")]
    assert told(model, "map", "sm_80", "vectorize") == " | ".join(expected)


@pytest.mark.nvcc
def test_only_the_scattered_input_is_missed(model):
    assert "as little as 12%" in told(model, "pick", "sm_80", "vectorize")  # one float in every 32 bytes
    missed = [remark for remark in model.report["remarks"] if remark["kind"] == "missed"]
    assert [("'wide'" in remark["message"], remark["node"]) for remark in missed] == [(True, "pick")] * 2


def test_ptxas_figures_go_to_their_own_kernels():
    log = """ptxas info    : 0 bytes gmem
ptxas info    : Compiling entry function 'first' for 'sm_80'
ptxas info    : Function properties for first
    96 bytes stack frame, 112 bytes spill stores, 140 bytes spill loads
ptxas info    : Used 255 registers, used 1 barriers, 96 bytes cumulative stack size, 392 bytes cmem[0]
ptxas info    : Compiling entry function 'second' for 'sm_80'
ptxas info    : Function properties for second
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 18 registers, used 0 barriers, 1024 bytes smem, 376 bytes cmem[0]
"""
    assert parse_ptxas(log) == {"first": Usage(255, 112, 140, 0), "second": Usage(18, 0, 0, 1024)}
