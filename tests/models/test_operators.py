import pytest
import torch

from models.benchmarks.operators import EAGER, OperatorCase, OperatorOnCpu
from models.harness import cases
from models.harness.trial import DOCCC, Settings


def test_layers_are_halves_on_the_gpu_alone_and_take_no_option():
    on_cpu, on_gpu = (OperatorCase.named(target, "small_batched") for target in ("cpu", "cuda"))
    assert [case.example()[1][0].dtype for case in (on_cpu, on_gpu)] == [torch.float32, torch.float16]
    assert on_gpu.precision_option is None


def test_an_unknown_case_is_named():
    with pytest.raises(ValueError, match="vit_b16: the cases for cpu are attention, "):
        OperatorCase.named("cpu", "vit_b16")


def test_doccc_and_its_peer_are_both_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "BUILD", tmp_path)
    settings = Settings("torch", archs=(), peers=(EAGER,), rounds=1, threads=None, build_threads=1)
    trial = OperatorOnCpu(OperatorCase.named("cpu", "vocabulary_softmax"), settings)
    trial.prepare_doccc()
    trial.prepare_peers()
    ((_, peer),) = trial.candidates[EAGER]
    assert 0 < trial.timings[DOCCC].error < 1e-5
    assert 0 < peer.error < 1e-4
