"""Fourier transforms and the complex arithmetic around them, with ExecuTorch's default checks on."""

import pytest
import torch
from torch import fft, nn
from torch.export import Dim
from torch.nn import functional as F

from tests.lowering import Model, check, each, export, lower


def parts(z):
    return z.real, z.imag


@pytest.mark.parametrize("norm", ["backward", "ortho"])
def test_short_transforms(norm):
    model = each(
        lambda x: parts(fft.rfft(x, norm=norm)),
        lambda x: torch.view_as_real(fft.ifft(x, 9, 1, norm).resolve_conj()),
        lambda x: fft.irfft(fft.rfft(x, dim=0) * 1j, 5, 0, norm),
        lambda x: fft.irfft2(fft.rfft2(x).conj(), norm=norm),
        lambda x: fft.fftshift(fft.fftn(x, norm=norm)).abs(),
    )
    check(model, torch.randn(5, 6, 14))


@pytest.mark.parametrize("length", [131, 255, 400])
def test_long_transforms_that_the_runtime_has_no_kernel_for(length):
    model = each(lambda x, y: parts(fft.fft(torch.complex(x, y))), lambda x, y: fft.irfft(torch.polar(x, y), length))
    check(model, torch.randn(3, length), torch.randn(3, length))


def test_complex_arithmetic():
    def model(m, x, y):
        z = torch.complex(x, y)
        mixed = torch.einsum("bi,io->bo", z, m.weight) + (2 - z) @ m.weight / (z + 5j)
        picked = torch.where(x > 0, torch.exp(1j * y) * z**2, z.flip(0) / 3 - y)
        return *parts(torch.cat([mixed, picked, x]).sum(0)), torch.stack(z.chunk(2, 1)).abs(), (x + 1j).imag * x

    check(Model(model, weight=torch.randn(6, 6, dtype=torch.complex64)), torch.randn(4, 6), torch.randn(4, 6))


def test_rotary_positions_with_a_dynamic_length():
    def model(m, x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(2, (-1, 2))) * m.turn).flatten(2)

    turn, dynamic = torch.polar(torch.ones(4), torch.randn(4)), [{1: Dim("length", max=30)}]
    check(Model(model, turn=turn), torch.randn(2, 5, 8), dynamic=dynamic, others=[(torch.randn(2, 17, 8),)])


def test_a_spectral_layer_that_writes_into_zeros():
    def model(m, x):
        spectrum = torch.zeros(2, 3, 9, dtype=torch.complex64)
        spectrum[..., :4] = torch.einsum("bix,iox->box", fft.rfft(x)[..., :4], m.weight)
        return fft.irfft(spectrum)

    check(Model(model, weight=torch.randn(3, 3, 4, dtype=torch.complex64)), torch.randn(2, 3, 16))


@pytest.mark.parametrize("options", [{}, {"win_length": 20, "normalized": True}, {"hop_length": 5}])
def test_a_mask_between_stft_and_istft(options):
    def model(m, x):
        spectrum = torch.stft(x, 32, window=m.window, return_complex=True, **options)
        masked = spectrum * m.mask(spectrum.abs()).sigmoid()
        return [torch.istft(masked, 32, window=m.window, length=length, **options) for length in (None, 90, 103)]

    window = torch.hamming_window(options.get("win_length", 32))
    check(Model(model, window=window, mask=nn.Conv1d(17, 17, 1)), torch.randn(2, 100))


def test_a_long_real_transform_runs_on_the_runtimes_faster_kernel():
    def model(m, x):
        return torch.stft(x, 400, 160, window=m.window, return_complex=True)[..., :-1].abs() ** 2

    model, outside = Model(model, window=torch.hann_window(400)), ["_fft_r2c", "view_as_real_copy"]
    check(model, torch.randn(1, 1600), outside=outside, delegates=2)


def test_stft_of_any_length():
    model = Model(
        lambda m, x: torch.stft(x, 16, 4, window=m.hann, return_complex=True).abs(), hann=torch.hann_window(16)
    )
    dynamic, others = [{1: Dim.DYNAMIC(min=32, max=500)}], [(torch.randn(1, 33),), (torch.randn(1, 499),)]
    check(model, torch.randn(1, 64), dynamic=dynamic, others=others, outside=["unfold_copy"], delegates=2)


def test_the_phase_of_bins_that_are_real():
    model = each(*(lambda x, n=n: fft.rfft(x, n).angle()[:, :: n // 2] for n in (16, 64, 100)))
    check(model, torch.randn(20, 100), outside=["atan2"], delegates=2)


def test_a_complex_result_is_left_as_it_is_and_the_program_is_not_changed():
    program = export(lambda x: (fft.rfft(x.tanh()), fft.rfft(x).abs()), [torch.randn(2, 8)])
    before = str(program)
    assert lower(program, config={"_check_ir_validity": False}).outside == ["aten._fft_r2c.default"]
    assert str(program) == before


def test_editing_a_spectrum():
    def assigned(index, value):
        def edit(z):
            z = z.clone()
            z[..., index] = value
            return z

        return edit

    edits = [
        assigned(slice(20, None), 0),
        assigned(3, 1 - 2j),
        assigned(slice(0, None, 2), torch.tensor(0.5)),
        lambda z: assigned(slice(4), z[..., 4:8].abs())(z),
        lambda z: torch.where(z.abs() > 5, z, 0),
        lambda z: torch.where(z.real > 0, 2j, z),
        lambda z: z.masked_fill(z.abs() > 5, 0),
        lambda z: z.masked_fill(torch.arange(33) > 9, 1 + 1j),
        lambda z: F.pad(z[..., :20], (0, 13)),
        lambda z: F.pad(z[..., :20], (3, 10), value=2.0),
        lambda z: F.pad(z[..., :20], (3, 10), mode="reflect"),
        lambda z: (z * (torch.arange(33) < 9)).sgn(),
        lambda z: z + torch.ones_like(z) + z.clone().zero_(),
    ]
    check(lambda x: [fft.irfft(edit(fft.rfft(x)), 64) for edit in edits], torch.randn(4, 64))
