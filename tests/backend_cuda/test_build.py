"""Real builds with nvcc, which need no GPU."""

import subprocess
from types import SimpleNamespace

import pytest

import doccc
from doccc.backend_cuda import backend
from doccc.options import Options
from tests.support.cases import ATTENTION, CONTRACTIONS, OTHERS, combined

CASES = {
    "convolution": CONTRACTIONS["padded, strided convolution with a residual"],
    "cluster": CONTRACTIONS["deep convolution on few pixels"],
    "attention": ATTENTION["a ragged head"],
    "rows": OTHERS["softmax of a prime width"],
    "gather": OTHERS["gather"],
}


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("precision", "archs"), [("fp16", ["sm_90a", "sm_80"]), ("tf32", ["sm_90a"]), ("fp32", ["sm_80"])]
)
def test_nvcc_builds_a_library_that_links_nothing_of_cuda(tmp_path, precision, archs):
    model, _, _ = combined(CASES)
    library = doccc.compile(model, target="cuda", arch=archs, precision=precision, output=tmp_path / "m.so")

    for region in library.report["regions"]:
        assert [variant["arch"] for variant in region["variants"]] == archs
        assert all(0 < variant["registers"] <= 255 for variant in region["variants"])
    linked = subprocess.run(["ldd", library.path], capture_output=True, text=True, check=True).stdout
    assert not [name for name in ("cud", "blas", "stdc++") if name in linked]


@pytest.mark.parametrize("arch", ["sm_75", "hopper", "x86-64-v3"])
def test_an_architecture_that_cannot_be_served_is_refused(arch):
    model, _, _ = combined({"one": OTHERS["one element"]})

    with pytest.raises(doccc.InputError, match="sm_80 or later"):
        doccc.compile(model, target="cuda", arch=arch)


@pytest.mark.nvcc
@pytest.mark.parametrize(("capability", "arch"), [((8, 9), "sm_89"), ((9, 0), "sm_90a"), ((42, 0), "sm_80")])
def test_the_default_is_the_gpus_own_architecture_unless_it_is_newer_than_nvcc(monkeypatch, capability, arch):
    monkeypatch.setattr(backend, "list_gpus", lambda: [SimpleNamespace(name="GPU", capability=capability)])
    target = backend.CudaBackend(Options(target="cuda"))
    assert (target.archs, target.device(arch)) == ((arch,), "GPU")


@pytest.mark.nvcc
def test_an_architecture_that_is_newer_than_nvcc_is_refused():
    model, _, _ = combined({"one": OTHERS["one element"]})

    with pytest.raises(doccc.CompileError, match=r"nvcc does not know sm_420: .* build for sm_80"):
        doccc.compile(model, target="cuda", arch="sm_420")
