import numpy as np
import pytest
from support.onnx_ops.layers import dft
from support.onnx_ops.samples import DEVICES, Sample, Stored, check, seeds

from ferrule.errors import ShapeError


def numpy_dft(sample):
    options = {attribute.name: attribute.i for attribute in sample.node.attribute}
    x, length = sample.feeds["x0"], sample.inputs.get("x1")
    signal = x[..., 0].astype(np.float64) + (1j * x[..., 1] if x.shape[-1] == 2 else 0)
    name = "i" * options["inverse"] + "r" * options["onesided"] + "fft"
    y = getattr(np.fft, name)(signal, length and length.array.item(), options["axis"])
    return [np.stack([y] if name == "irfft" else [y.real, y.imag], -1).astype(x.dtype)]


@seeds(12)
def test_dft(device, seed):
    check(dft, device, seed, numpy_dft, tolerance=2e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("seed", "length"), [(0, 1024), (1, 1009), (2, 2 * 521), (3, 16000)])
def test_long_transforms_stay_accurate(device, seed, length):
    check(lambda draw: dft(draw, resize=False), device, seed, numpy_dft, sizes=[(2, length)], tolerance=2e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_float64_keeps_its_precision(device):
    check(lambda draw: dft(draw, np.float64, False), device, 0, numpy_dft, sizes=[(2, 1009)], tolerance=1e-13)


def test_open_lengths_share_code():
    sizes = [(2, length) for length in range(20, 200, 17)]
    assert check(lambda draw: dft(draw, resize=False), "cpu", 1, numpy_dft, sizes=sizes).compilations == 1


@seeds(8)
def test_stft(device, seed):
    def make(draw):
        length, onesided = draw.pick(8, 15), draw.pick(0, 1)
        window, size = draw.weights(length), Stored(np.array(length))
        x = draw.normal(draw.batch, draw.length * 9, 1)
        frames = draw.pick((window, None), (None, size), (window, size))
        return Sample("STFT", x, Stored(np.array(draw.pick(1, 4))), *frames, onesided=onesided)

    check(make, device, seed)


def test_frames_longer_than_the_signal_are_refused():
    with pytest.raises(ShapeError, match="frames of 9 samples do not fit a signal of 8"):
        Sample("STFT", np.ones((1, 8, 1), np.float32), np.array(1), None, np.array(9)).run("reference")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(op, device, periodic):
    check(lambda draw: Sample(op, np.array(draw.length * 3), periodic=periodic), device, 0)


@seeds(8)
def test_mel_filters(device, seed):
    def make(draw):
        sizes = map(np.array, (draw.length * 4, draw.pick(64, 400, 511), 16000))
        return Sample("MelWeightMatrix", *sizes, np.float32(draw.pick(0, 20, 300)), np.float32(draw.pick(4000, 7600)))

    check(make, device, seed)
