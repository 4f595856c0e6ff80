"""Frames, Fourier transforms and complex numbers."""

import paddle

from tools.paddle_cases.draw import Draw, Value, case


@case(draws=4)
def frames(g: Draw) -> Value:
    x = g.floats([g.number(9, 12), *g.numbers(g.turn(0, 2), 9, 12)], fixed=[0, -1])
    return [paddle.signal.frame(x, g.number(1, 8), g.number(1, 4), axis) for axis in (0, -1)]


@case(draws=6)
def transforms(g: Draw) -> Value:
    x, norm = g.floats(g.numbers(3, 3, 9), fixed=True), g.turn("backward", "forward", "ortho")
    z, axes = paddle.complex(x, x.flip(0)), g.axes(3)
    spectra = [
        paddle.fft.rfftn(x, axes=axes, norm=norm),
        paddle.fft.fft(x, axis=g.axis(3), norm=norm),
        paddle.fft.ihfft(x, norm=norm),
        paddle.fft.fftn(z, axes=axes, norm=norm),
        paddle.fft.ifft(z, norm=norm),
    ]
    return [
        [paddle.as_real(spectrum) for spectrum in spectra],
        paddle.fft.irfftn(spectra[0], axes=axes, norm=norm),
        paddle.fft.irfft(z, 2 * x.shape[1] - 1, axis=1, norm=norm),
        paddle.fft.hfft(z, norm=norm),
    ]


@case(draws=2)
def complex_numbers(g: Draw) -> Value:
    z, w = (paddle.as_complex(g.floats([3, 4, 2], fixed=[2])) for _ in range(2))
    moved = paddle.slice(z.reshape([2, 6]).unsqueeze(0), [2], [1], [4]).squeeze(0)
    copy = paddle.assign(z) if g.writer == "pir" else z
    results = [z * w, z + w, z - w, paddle.conj(copy), moved.transpose([1, 0])]
    return [[paddle.real(y), paddle.imag(y), paddle.abs(y)] for y in results]


@case(draws=2)
def spectrogram(g: Draw) -> Value:
    return paddle.abs(paddle.signal.stft(g.floats([2, 70], fixed=[1]), 16, g.number(3, 8)))
