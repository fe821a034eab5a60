"""Fourier transforms of every kind of length, against float64."""

import pytest
import torch
from torch import fft

import doccc
from doccc.ir.interpreter import run
from doccc.options import Options
from doccc.tuner.request import request_for
from doccc.tuner.workload import workload_of
from tests.frontend.support import imported, parse
from tests.frontend.torch_support import Function, normal
from tests.support.planning import canonical, plan_for


def each_kind(x):
    z = torch.complex(x, x.flip(0) * 2)
    spectra = fft.rfft(x), fft.ifft(z), fft.fft(x.T, dim=0)
    return *map(torch.view_as_real, spectra), fft.irfft(z, x.shape[-1])


def assert_as_accurate_as_eager(results, function, *inputs):
    exact, eager = function(*(x.double() for x in inputs)), function(*inputs)
    for result, wanted, peer in zip(results, exact, eager, strict=True):
        assert result.shape == wanted.shape
        least = torch.finfo(peer.dtype).eps * wanted.norm()
        assert (torch.as_tensor(result) - wanted).norm() <= 10 * max((peer - wanted).norm(), least)


@pytest.mark.parametrize(
    ("target", "shape"),
    [("cpu", (3, 2)), ("cpu", (17, 12)), ("cpu", (2, 37)), ("cuda", (9, 21)), ("cuda", (1, 256))],
)
def test_a_scheduled_transform_keeps_its_meaning(target, shape):
    x = normal(*shape) + 100
    options = Options(target, archs=("sm_80",) if target == "cuda" else ())
    plan = plan_for(imported(Function(each_kind), [x]), options)
    assert_as_accurate_as_eager(run(plan.program, [x.numpy()]), each_kind, x)


@pytest.mark.parametrize("length", [1, 2048, 2205, 4099])
def test_any_length_becomes_transforms_that_fit_a_kernel(length):
    x = normal(2, length)
    assert_as_accurate_as_eager(run(imported(Function(each_kind), [x]), [x.numpy()]), each_kind, x)


def test_interleaved_complex_numbers_take_one_kernel_for_each_axis(target):
    def transforms(x):
        z = torch.view_as_complex(x)
        return tuple(map(torch.view_as_real, (fft.fft(z), fft.fft(z, dim=0), fft.ifft(z, norm="ortho"))))

    x = normal(11, 75, 2)  # Neither axis fills its last tile.
    library = doccc.compile(Function(transforms), [x], target=target)
    assert [region["kind"] for region in library.report["regions"]] == ["fourier"] * 3
    assert_as_accurate_as_eager(library(x), transforms, x)


def test_whole_vectors_of_columns_are_stored_as_complex_numbers():
    def transforms(*given):
        return tuple(torch.view_as_real(fft.ifft(torch.view_as_complex(x), dim=0)) for x in given)

    given = normal(70, 16, 2), normal(6, 32, 2).double()
    assert_as_accurate_as_eager(doccc.compile(Function(transforms), given)(*given), transforms, *given)


def test_a_length_may_be_open():
    model = parse("(float[2, n, 1] x) => (y) { y = DFT<axis=1, onesided=1>(x) }", opset=17)
    program = imported(model, dims={"n": (1, 30)})
    for length in (1, 13, 30):
        x = normal(2, length, 1)
        results = run(program, [x.numpy()])
        assert_as_accurate_as_eager(results, lambda x: [torch.view_as_real(fft.rfft(x[..., 0]))], x)


def test_the_tuner_is_told_the_length():
    model = parse("(float[3, 12, 1] x) => (y) { y = DFT<axis=1>(x) }", opset=17)
    request = request_for(canonical(imported(model), Options()), "cpu", [])
    assert workload_of(request.regions[0]).region.fourier.length == 12


def test_compiled_transforms(target):
    def forward(sound, window, image, precise):
        magnitudes = torch.stft(sound, 64, 16, window=window, return_complex=True).abs()
        return magnitudes, fft.irfft2(fft.rfft2(image) * 0.5), fft.fft(precise).real

    def inputs(hops, images):
        return normal(2, 16 * hops), normal(64), normal(images, 5, 24), normal(3, 14).double()

    hops, images = torch.export.Dim("hops", min=4, max=40), torch.export.Dim("images", min=1, max=9)
    sizes = ({1: 16 * hops}, None, {0: images}, None)
    library = doccc.compile(
        torch.export.export(Function(forward), inputs(8, 3), dynamic_shapes=(sizes,)), target=target
    )
    # The padding, the window and the magnitudes are in the transform's kernel.
    assert [region["kind"] for region in library.report["regions"]][:6] == ["fourier"] * 6
    for given in (inputs(4, 1), inputs(37, 9)):
        assert_as_accurate_as_eager(library(*given), forward, *given)

    given[2][3, 0, 0] = torch.nan
    assert library(*given)[1].isnan().flatten(1).any(1).nonzero().tolist() == [[3]]
