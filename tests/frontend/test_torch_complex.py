"""Complex tensors inside a PyTorch model."""

import pytest
import torch
from torch import fft

import doccc
from tests.frontend.support import imported
from tests.frontend.torch_support import Function, assert_gives, assert_matches_eager, normal


def as_real(*results):
    return [torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in results]


def test_arithmetic():
    def forward(a, b, x):
        z, w, counts = torch.view_as_complex(a), torch.complex(b, x), torch.arange(4)
        return as_real(
            *(z + w, z - x, x - z, z + counts, z + (1 - 2j), torch.add(z, w, alpha=3), -z, z.conj()),
            *(
                z * w,
                x * z,
                z * 2,
                z * 1j,
                x * (2 + 3j),
                z / w,
                z / x,
                x / z,
                z / 2j,
                (z * 1e30) / (w * 1e30),
            ),
            *(z @ w.T, torch.einsum("ab,cb,cd->ad", z, w, z), z.sum(0), z.mean(), z.cumsum(1)),
            *(z.abs(), z.angle(), z.exp(), torch.polar(x, b), z.real, z.conj().imag, z.to(torch.complex128)),
            *(x.to(torch.complex64), (x.relu() * 1j).bool()),
        )

    assert_matches_eager(forward, normal(3, 4, 2), normal(3, 4), normal(4))


def test_views_and_writes():
    def forward(a, x):
        z = torch.view_as_complex(a)
        written = torch.zeros(5, 6, dtype=torch.complex64)
        written[1:4, :4], written[0], written[4, :4] = z, 2 - 1j, x
        return as_real(
            *(written, z.T.reshape(2, 6), z[1:, ::2], z[[2, 0]], z.flip(0), *z.chunk(2, 1), z.roll(1, 1)),
            *(torch.cat([z, x[None]]), torch.where(x > 0, z, x), torch.nn.functional.pad(z, (1, 2), value=3)),
        )

    assert_matches_eager(forward, normal(3, 4, 2), normal(4))


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_fourier_transforms(norm):
    def forward(x):
        z = torch.complex(x, x.flip(0))
        return as_real(
            *(f(x, norm=norm) for f in (fft.fft, fft.ifft, fft.rfft, fft.ihfft, fft.rfft2, fft.fftn)),
            *(f(z, norm=norm) for f in (fft.fft, fft.ifft, fft.irfft, fft.hfft, fft.irfft2, fft.ifftn)),
            *(fft.rfft(x, 9, 1, norm), fft.irfft(z, 5, 0, norm), fft.fftshift(fft.fft(x, 4, norm=norm))),
        )

    assert_matches_eager(forward, normal(3, 6, 7))


def test_a_compiled_spectrogram_takes_a_range_of_lengths():
    def forward(x):
        return torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True).abs() ** 2

    sizes = ({1: 4 * torch.export.Dim("hops", min=8, max=50)},)
    program = torch.export.export(Function(forward), (normal(2, 40),), dynamic_shapes=(sizes,))
    with doccc.compile(program) as model:
        for x in (normal(2, 32), normal(2, 124)):
            torch.testing.assert_close(model(x), forward(x))


def test_a_spectrogram_is_filtered_and_turned_back():
    def forward(x, gains):
        window = torch.hann_window(16)
        return torch.istft(
            torch.stft(x, 16, 4, window=window, return_complex=True) * gains, 16, 4, window=window
        )

    assert_matches_eager(forward, normal(2, 64), normal(9, 1))


def test_a_rotary_embedding_with_a_complex_buffer():
    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", torch.polar(torch.ones(9, 4), normal(9, 4)).conj())

        def forward(self, x):
            pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * self.turns[: x.shape[1]]).flatten(2)

    x = normal(2, 5, 8)
    assert_gives(imported(Rotary(), (x,)), (x,), Rotary()(x))


@pytest.mark.parametrize(
    ("forward", "x", "message"),
    [
        (fft.fft, normal(4), "an output is complex; pass it in the form"),
        (torch.abs, fft.fft(normal(4)), "input 'inputs_0' is complex"),
        (lambda x: fft.fft(x).tanh().real, normal(4), "tanh of complex numbers: 'tanh'"),
    ],
)
def test_what_is_not_supported_is_named(forward, x, message):
    with pytest.raises(doccc.InputError, match=message):
        imported(Function(forward), (x,))
