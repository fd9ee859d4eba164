"""Fourier transforms, windows and mel filters."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.entries.common.operands import resized, single_size
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Output
from ferrule.ir.conditions import all_of, at_least
from ferrule.ir.sizes import fixed, product
from ferrule.ir.types import FLOAT64
from ferrule.ops.builders.arguments import require_rank, shaped
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.elementwise import at_least_float32, relaxed_cast
from ferrule.ops.fourier import fourier_transform


def _is_complex(x: Output) -> bool:
    require(x.rank >= 2 and fixed(x.shape[-1]) in (1, 2), f"a signal needs a last axis of 1 or 2, but is {x.type}")
    return fixed(x.shape[-1]) == 2


@onnx_op("DFT", since=17)
def dft(x: Output, dft_length: Output | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Output:
    is_complex, axis = _is_complex(x), normalize_axis(axis, x.rank)
    require(axis < x.rank - 1, "the last axis holds the parts of a number, so it cannot be transformed")
    require(not onesided or is_complex == bool(inverse), "a one-sided transform takes real input, its inverse complex")
    signal, to_real = ops.move_axis(at_least_float32(x), axis, -2), bool(inverse and onesided)
    length = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    if dft_length is not None:
        length = single_size(dft_length, "dft_length")
    require(at_least(length - 1), f"the length of a transform must be positive, not {length}")
    half = length // 2 + 1
    if to_real:  # The other half of the spectrum is the mirror image of the conjugate.
        bins = ops.iota(length)
        signal = ops.take(resized(signal, -2, half), ops.minimum(bins, ops.subtract(length, bins)), -2)
        signal = ops.where(ops.less(bins, half)[:, None], signal, signal * np.array([1, -1]))
    result = fourier_transform(resized(signal, -2, length), 1 if inverse else -1, half if onesided > inverse else None)
    if inverse:
        result = (result[..., :1] if to_real else result) / length
    return relaxed_cast(ops.move_axis(result, -2, axis), x.dtype)


@onnx_op("DFT", since=20)
def dft_with_axis_input(
    x: Output, dft_length: Output | None = None, axis: Output | None = None, *, inverse: int = 0, onesided: int = 0
) -> Output:
    chosen = -2 if axis is None else fixed(single_size(axis, "the axis"))
    return dft(x, dft_length, axis=chosen, inverse=inverse, onesided=onesided)


@onnx_op("STFT", since=17)
def stft(
    signal: Output,
    frame_step: Output,
    window: Output | None = None,
    frame_length: Output | None = None,
    *,
    onesided: int = 1,
) -> Output:
    require_rank(signal, "the signal", 2, 3)
    wide = at_least_float32(signal if signal.rank == 3 else signal[..., None])  # PyTorch leaves the last axis off.
    _is_complex(wide)
    step, total = single_size(frame_step, "frame_step"), signal.shape[1]
    length = total if window is None else product(window.shape)
    if frame_length is not None:
        length = fixed(single_size(frame_length, "frame_length"))  # So that the roots of unity are constants.
    require(at_least(step - 1), f"frame_step must be positive, not {step}")
    require(
        all_of(at_least(length, 1), at_least(total, length)),
        "frames of ",
        length,
        " samples do not fit a signal of ",
        total,
    )
    frames = ops.take(wide, ops.iota((total - length) // step + 1)[:, None] * step + ops.iota(length), 1)
    if window is not None:
        shaped(window, (length,), "the window")
        frames = frames * ops.cast(window, wide.dtype)[:, None]
    return relaxed_cast(fourier_transform(frames, count=length // 2 + 1 if onesided else None), signal.dtype)


def _cosine_window(size: Output, weights: Sequence[float], periodic: int, dtype: int) -> Output:
    count = single_size(size, "the size")
    angles = ops.cast(ops.iota(count), FLOAT64) * (2 * math.pi) / (count if periodic else count - 1)
    total = ops.constant(weights[0], FLOAT64)
    for multiple, weight in enumerate(weights[1:], 1):
        total = total + ops.cos(angles * multiple) * weight
    return ops.cast(total, dtype_of(dtype))


@onnx_op("HannWindow", since=17)
def hann_window(size: Output, *, periodic: int = 1, output_datatype: int = 1) -> Output:
    return _cosine_window(size, [0.5, -0.5], periodic, output_datatype)


@onnx_op("BlackmanWindow", since=17)
def blackman_window(size: Output, *, periodic: int = 1, output_datatype: int = 1) -> Output:
    return _cosine_window(size, [0.42, -0.5, 0.08], periodic, output_datatype)


@onnx_op("HammingWindow", since=17)
def original_hamming_window(size: Output, *, periodic: int = 1, output_datatype: int = 1) -> Output:
    return _cosine_window(size, [25 / 46, -21 / 46], periodic, output_datatype)


@onnx_op("HammingWindow", since=29)
def hamming_window(
    size: Output, *, alpha: float = 0.54, beta: float = 0.46, periodic: int = 1, output_datatype: int = 1
) -> Output:
    return _cosine_window(size, [alpha, -beta], periodic, output_datatype)


@onnx_op("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Output,
    dft_length: Output,
    sample_rate: Output,
    low: Output,
    high: Output,
    *,
    output_datatype: int = 1,
) -> Output:
    bands, length = single_size(num_mel_bins, "num_mel_bins"), single_size(dft_length, "dft_length")
    rate, low, high = (ops.cast(ops.reshape(value, ()), FLOAT64) for value in (sample_rate, low, high))
    # Even steps on the mel scale are even steps of this logarithm.
    first, last = ops.log1p(low / 700), ops.log1p(high / 700)
    hertz = ops.expm1(first + ops.cast(ops.iota(bands + 2), FLOAT64) * ((last - first) / (bands + 2))) * 700
    edges = ops.floor(hertz * (length + 1) / rate)
    left, peak, right = (ops.narrow(edges, 0, start, bands) for start in range(3))
    bins = ops.cast(ops.iota(length // 2 + 1), FLOAT64)[:, None]
    slopes = ops.where(ops.less(bins, peak), (bins - left) / (peak - left), (right - bins) / (right - peak))
    inside = ops.less(left, bins) & ops.less(bins, right)
    return ops.cast(ops.where(ops.equal(bins, peak), 1, ops.where(inside, slopes, 0)), dtype_of(output_datatype))
