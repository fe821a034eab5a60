"""The graphs of PT2E, of torchao and of fake quantization give PyTorch's answers, and run in bytes."""

import numpy as np
import pytest
import torch
from torch import nn

from doccc.errors import InputError
from doccc.ir.interpreter import run
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_matches_eager, normal
from tests.quantization.support import error_of, optimized, products_in

torchao = pytest.importorskip("torchao")
pytestmark = pytest.mark.filterwarnings("ignore")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        h = self.first(x).relu()
        return self.head((self.second(h) + h).relu().mean((2, 3)))


def perceptron():
    return nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 16)).eval()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_runs_in_bytes(module, shape, layers, exported=None):
    """A rounding error may flip a code. That is rare, so most samples have none."""
    samples = [torch.randn(shape) for _ in range(5)]
    program = optimized(exported or torch.export.export(module, (samples[0],)))
    errors = [error_of(run(program, [x.numpy()])[0], module(x).detach().numpy()) for x in samples]
    assert np.median(errors) < 1e-5
    assert max(errors) < 0.02
    assert products_in(program) == layers


def through_pt2e(module, shape, **options):
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    quantizer = x86.X86InductorQuantizer()
    quantizer.set_global(x86.get_default_x86_inductor_quantization_config(**options))
    graph = torch.export.export(module.eval(), (normal(*shape),)).module()
    prepare = quantize_pt2e.prepare_qat_pt2e if options.get("is_qat") else quantize_pt2e.prepare_pt2e
    prepared = prepare(graph, quantizer)
    prepared(normal(*shape))
    return prepared, quantize_pt2e.convert_pt2e


def test_pt2e_with_static_scales():
    prepared, convert = through_pt2e(Residual(), (2, 3, 6, 5))
    assert_runs_in_bytes(convert(prepared), (2, 3, 6, 5), (3, 0))


def test_pt2e_with_scales_found_at_run_time():
    prepared, convert = through_pt2e(perceptron(), (5, 64), is_dynamic=True)
    assert_runs_in_bytes(convert(prepared), (5, 64), (2, 0))


def test_quantization_aware_training_once_its_observers_are_off():
    from torchao.quantization.pt2e import disable_observer

    prepared, _ = through_pt2e(perceptron(), (5, 64), is_qat=True)
    with pytest.raises(InputError, match="apply disable_observer"):
        imported(torch.export.export(prepared, (normal(5, 64),)))
    assert_runs_in_bytes(prepared.apply(disable_observer), (5, 64), (2, 0))


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_torchao_with_a_scale_for_each_row(has_zero_points):
    from torchao import quantization

    module = perceptron()
    if has_zero_points:
        by_column = {"weight_dtype": torch.int4, "weight_granularity": quantization.PerAxis(0)}
        quantization.quantize_(module, quantization.Int8DynamicActivationIntxWeightConfig(**by_column))
    else:
        quantization.quantize_(module, quantization.Int8DynamicActivationInt8WeightConfig())
    assert_runs_in_bytes(module, (2, 5, 64), (2, 0))


def test_torchao_with_weights_in_blocks():
    from torchao import quantization

    module = perceptron()
    quantization.quantize_(module, quantization.Int8DynamicActivationIntxWeightConfig(torch.int4))
    x = normal(5, 64)
    assert error_of(run(optimized(module, (x,)), [x.numpy()])[0], module(x).detach().numpy()) < 1e-5


def test_fake_quantization_and_the_operators_for_rows():
    import torch.ao.quantization.fx._decomposed  # which defines these operators

    pt2e, scales, zeros = torch.ops.quantized_decomposed, torch.rand(6) / 20 + 0.01, torch.arange(6).int()
    codes = torch.randint(-8, 8, (6, 8), dtype=torch.int8)

    def spellings(x):
        by_row = (*pt2e.choose_qparams_per_token_asymmetric(x, torch.int8), -128, 127, torch.int8)
        whole = (*pt2e.choose_qparams_symmetric.tensor(x, 0, 255, 1e-6, torch.uint8), 0, 255, torch.uint8)
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.03, 3, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[0], zeros[2], 0, 65535),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 0, 0, 255),
            torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], scales[:1] + 2, -128, 127, 1.0),
            torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros + 0.2, 0, -128, 127, 1.0),
            pt2e.dequantize_per_token(pt2e.quantize_per_token(x, *by_row), *by_row, torch.float32),
            pt2e.quantize_per_tensor.tensor(x, *whole),
            pt2e.quantize_per_channel(x, scales, zeros, 0, -100, 100, torch.int8),
            x + pt2e.dequantize_per_channel_group(codes, x[:, :2], None, -8, 7, torch.int8, 4, torch.float32),
        )

    assert_matches_eager(spellings, normal(6, 8))


def test_scaled_products_of_8_bit_floats():
    weights, scale = (40 * normal(16, 32)).to(torch.float8_e4m3fn), torch.tensor(0.01)

    def layer(x):
        own = x.abs().amax() / 448
        codes = (x / own).clamp(-448, 448).to(torch.float8_e4m3fn)
        return torch._scaled_mm(codes, weights.t(), own, scale, out_dtype=torch.float32)

    x = normal(5, 32)
    program = optimized(Function(layer), (x,))
    assert error_of(run(program, [x.numpy()])[0], layer(x).numpy()) < 1e-5
    (product,) = (region.nests[0] for region in program.regions if region.contraction)
    assert all(read.buffer.dtype.is_float8 for read in product.reads)
