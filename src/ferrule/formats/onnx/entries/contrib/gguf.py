"""DequantizePacked: the block formats of GGUF files. Weights are constants, so all of this folds as a model loads."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.entries.packing import unpack_bytes
from ferrule.formats.onnx.entries.quantized import UINT8
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Array, DType, Output
from ferrule.ir.types import FLOAT16, FLOAT32, INT32
from ferrule.ops.builders.arguments import shaped
from ferrule.ops.checks import require

_NONLINEAR_LEVELS = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
_DOUBLED_FLOAT4 = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]


@dataclass(frozen=True)
class Blocks:
    """Reads the fields of blocks, [count, bytes], by their offsets. Every result has a row for each block."""

    data: Output

    def bytes(self, start: int, stop: int) -> Output:
        return self.data[:, start:stop]

    def real(self, start: int, dtype: DType = FLOAT16) -> Output:
        word = np.dtype(f"uint{8 * dtype.itemsize}")
        parts = [
            ops.shift_left(ops.cast(self.bytes(start + n, start + n + 1), word), 8 * n) for n in range(word.itemsize)
        ]
        return ops.cast(ops.bitcast(functools.reduce(ops.bitwise_or, parts), dtype), FLOAT32)

    def signed(self, start: int, stop: int) -> Output:
        return ops.bitcast(self.bytes(start, stop), np.int8)

    def codes(self, start: int, stop: int, bits: int, run: int = 1) -> Output:
        """Each `run` of bytes holds a run of codes in its lowest bits, the next run in the bits above, and so on."""
        count, runs = self.data.shape[0], (stop - start) // run
        fields = ops.reshape(unpack_bytes(self.bytes(start, stop), bits), (count, runs, run, 8 // bits))
        return ops.cast(ops.reshape(ops.move_axis(fields, 3, 2), (count, runs * run * 8 // bits)), INT32)


def _scaled(codes: Output, scale: Output, steps: Output | None = None) -> Output:
    """`codes * (scale * steps)`, where each of a block's `steps` serves an equal share of its codes."""
    scale = scale if steps is None else scale * ops.cast(steps, FLOAT32)
    shares = ops.reshape(ops.cast(codes, FLOAT32), (*scale.shape, codes.shape[1] // scale.shape[1]))
    return ops.reshape(shares * scale[..., None], codes.shape)


def _levels(table: list[int], codes: Output) -> Output:
    return ops.take(ops.constant(table, FLOAT32), codes)


def _five_bits(b: Blocks, start: int) -> Output:
    return b.codes(start + 4, start + 20, 4, 16) + b.codes(start, start + 4, 1) * 16


def _with_floors(codes: Output, b: Blocks, start: int, steps: Output, floors: Output) -> Output:
    return _scaled(codes, b.real(start), steps) - _scaled(ops.full(codes.shape, 1, FLOAT32), b.real(start + 2), floors)


def _with_six_bit_scales(codes: Output, b: Blocks) -> Output:
    """Eight steps and eight floors. The last four of each keep their top bits above the first four."""
    steps, floors, rest = (ops.cast(b.bytes(start, start + 4), INT32) for start in (4, 8, 12))
    steps = ops.concat([steps % 64, rest % 16 + ops.divide(steps, 64) * 16], 1)
    floors = ops.concat([floors % 64, ops.divide(rest, 16) + ops.divide(floors, 64) * 16], 1)
    return _with_floors(codes, b, 0, steps, floors)


def _q2_k(b: Blocks) -> Output:
    steps, floors = ops.split(b.codes(0, 16, 4, 16), 1, [16, 16])
    return _with_floors(b.codes(16, 80, 2, 32), b, 80, steps, floors)


def _q3_k(b: Blocks) -> Output:
    steps = b.codes(96, 104, 4, 8) + b.codes(104, 108, 2, 4) * 16 - 32
    return _scaled(b.codes(32, 96, 2, 32) + b.codes(0, 32, 1, 32) * 4 - 4, b.real(108), steps)


def _q6_k(b: Blocks) -> Output:
    return _scaled(b.codes(0, 128, 4, 64) + b.codes(128, 192, 2, 32) * 16 - 32, b.real(208), b.signed(192, 208))


def _iq4_xs(b: Blocks) -> Output:
    steps = b.codes(4, 8, 4) + b.codes(2, 4, 2) * 16 - 32
    return _scaled(_levels(_NONLINEAR_LEVELS, b.codes(8, 136, 4, 16)), b.real(0), steps)


def _tq1_0(b: Blocks) -> Output:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    digits = [
        ops.divide(ops.cast(b.bytes(start, stop), INT32) * 3**place % 256 * 3, 256) - 1
        for start, stop, places in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
        for place in range(places)
    ]
    return _scaled(ops.concat(digits, 1), b.real(52))


def _float4(b: Blocks, scales: int, halved_scales: Array, run: int) -> Output:
    scale = ops.take(ops.constant(halved_scales, FLOAT32), ops.cast(b.bytes(0, scales), INT32))
    return _scaled(_levels(_DOUBLED_FLOAT4, b.codes(scales, scales * (1 + run), 4, run)), scale)


def _nvfp4(b: Blocks) -> Output:
    """The scales are float8_e4m3fn with the sign bit ignored. The code 127, a NaN there, is zero."""
    exponents, fractions = np.divmod(np.arange(256) % 128, 8)
    halved = np.ldexp(fractions + 8 * (exponents > 0), np.maximum(exponents, 1) - 11)
    return _float4(b, 4, np.where(np.arange(256) == 127, 0, halved), 8)


# For each format: the elements of a block, its bytes, and how to read it.
_FORMATS: dict[str, tuple[int, int, Callable[[Blocks], Output]]] = {
    "q1_0": (128, 18, lambda b: _scaled(b.codes(2, 18, 1) * 2 - 1, b.real(0))),
    "q2_0": (64, 18, lambda b: _scaled(b.codes(2, 18, 2) - 1, b.real(0))),
    "q4_0": (32, 18, lambda b: _scaled(b.codes(2, 18, 4, 16) - 8, b.real(0))),
    "q4_1": (32, 20, lambda b: _scaled(b.codes(4, 20, 4, 16), b.real(0)) + b.real(2)),
    "q5_0": (32, 22, lambda b: _scaled(_five_bits(b, 2) - 16, b.real(0))),
    "q5_1": (32, 24, lambda b: _scaled(_five_bits(b, 4), b.real(0)) + b.real(2)),
    "q8_0": (32, 34, lambda b: _scaled(b.signed(2, 34), b.real(0))),
    "q8_1": (32, 36, lambda b: _scaled(b.signed(4, 36), b.real(0))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b.codes(16, 144, 4, 32), b)),
    "q5_k": (256, 176, lambda b: _with_six_bit_scales(b.codes(48, 176, 4, 32) + b.codes(16, 48, 1, 32) * 16, b)),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b: _scaled(b.signed(4, 260), b.real(0, FLOAT32))),
    "iq4_nl": (32, 18, lambda b: _scaled(_levels(_NONLINEAR_LEVELS, b.codes(2, 18, 4, 16)), b.real(0))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _scaled(b.codes(0, 64, 2, 32) - 1, b.real(64))),
    "mxfp4": (32, 17, lambda b: _float4(b, 1, np.ldexp(1.0, np.arange(256) - 128), 16)),
    "nvfp4": (64, 36, _nvfp4),
}
FORMATS = {f"gguf:{name}": row for name, row in _FORMATS.items()}


@onnx_op("DequantizePacked", since=29)
def dequantize_packed(x: Output, *, format: str, shape: tuple[int, ...], output_dtype: int = 1) -> Output:
    if format not in FORMATS:
        raise UnsupportedError(f"the format {format!r} is not supported; quantise to one of {', '.join(FORMATS)}")
    elements, width, read = FORMATS[format]
    fits = len(shape) > 0 and min(shape) >= 0 and shape[-1] % elements == 0
    require(fits, f"the shape {list(shape)} must end in a multiple of {elements}, and hold no negative size")
    count = math.prod(shape) // elements
    require(x.dtype == UINT8, f"the packed data must be bytes, but is {x.type}")
    shaped(x, (count * width,), "the packed data")
    return ops.cast(ops.reshape(read(Blocks(ops.reshape(x, (count, width)))), shape), dtype_of(output_dtype))
