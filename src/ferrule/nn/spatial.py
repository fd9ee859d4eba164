"""Layers on [batch, channels, *space]. The input's rank decides whether they work in 1, 2 or 3 dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.ir import Array, Output
from ferrule.ir.sizes import ceil_divide, fixed, larger, product
from ferrule.nn.activations import Activation, activated, plain
from ferrule.nn.initializers import InitializerLike, Normal
from ferrule.nn.layers import Weighted, checked_rate, positive
from ferrule.nn.module import Module
from ferrule.nn.variables import current_trace, is_training
from ferrule.ops.checks import require
from ferrule.ops.elementwise import at_least_float32
from ferrule.ops.random import uniform

PerAxis = int | Sequence[int]
_NUMPY_MODES: dict[str, Any] = {"circular": "wrap", "reflect": "reflect", "replicate": "edge"}


def _spatial(x: Any, layer: Module) -> Output:
    x = plain(x, name := type(layer).__name__)
    require(x.rank > 2, f"{name} takes [batch, channels, *space], not {x.type}; add a channel axis with x[:, None]")
    return at_least_float32(x)


def _per_axis(setting: Any, x: Output) -> tuple[Any, ...]:
    values = tuple(setting) if isinstance(setting, Sequence) else (setting,) * (x.rank - 2)
    require(len(values) == x.rank - 2, f"{setting} does not give one entry for each spatial axis of {x.type}")
    return values


def _borders(padding: Any, x: Output, reach: Sequence[int], strides: Sequence[int]) -> list[list[int]]:
    """The padding before each axis, and that after."""
    if not isinstance(padding, str):
        pairs = [amount if isinstance(amount, Sequence) else (amount, amount) for amount in _per_axis(padding, x)]
        require(all(len(pair) == 2 and min(pair) >= 0 for pair in pairs), f"the padding {padding} is not from 0 up")
    elif padding == "same":
        steps = zip(x.shape[2:], reach, strides, strict=True)
        totals = [larger((ceil_divide(n, stride) - 1) * stride + size - n, 0) for n, size, stride in steps]
        pairs = [(total // 2, total - total // 2) for total in totals]
    else:
        require(padding in ("valid", "full"), f"there is no padding {padding!r}; choose valid, same, full or numbers")
        pairs = [((size - 1) * (padding == "full"),) * 2 for size in reach]
    return [list(side) for side in zip(*pairs, strict=True)]


def _padded(x: Output, before: Sequence[int], after: Sequence[int], mode: str) -> Output:
    if mode == "zeros":
        return ops.pad(x, (0, 0, *before), (0, 0, *after))
    require(mode in _NUMPY_MODES, f"there is no padding mode {mode!r}; choose zeros, {', '.join(_NUMPY_MODES)}")
    for axis, amounts in enumerate(zip(before, after, strict=True), 2):
        x = ops.take(x, ops.constant(np.pad(np.arange(fixed(x.shape[axis])), amounts, _NUMPY_MODES[mode])), axis)
    return x


class Pad(Module):
    """`amount` is a number, or for each axis a number or a pair. `mode` is zeros, circular, reflect or replicate."""

    def __init__(self, amount: int | Sequence[PerAxis], mode: str = "zeros") -> None:
        require(not isinstance(amount, str), f"Pad takes numbers; give padding={amount!r} to the layer that follows")
        self.amount, self.mode = amount, mode

    def __call__(self, x: Output) -> Output:
        x = _spatial(x, self)
        before, after = _borders(self.amount, x, (), ())
        return _padded(x, before, after, self.mode)


class Conv(Weighted):
    """Cross-correlation with a weight [width, channels / groups, *window]. `padding` may be valid, same or full."""

    def __init__(
        self,
        width: int,
        window: PerAxis = 3,
        activation: Activation = None,
        *,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        padding: str | int | Sequence[PerAxis] = "valid",
        padding_mode: str = "zeros",
        groups: int = 1,
        bias: bool = True,
        initializer: InitializerLike | None = None,
        bias_initializer: InitializerLike = "zeros",
    ) -> None:
        super().__init__(width, activation, bias=bias, initializer=initializer, bias_initializer=bias_initializer)
        self.window, self.stride, self.dilation = window, stride, dilation
        self.padding, self.padding_mode, self.groups = padding, padding_mode, positive(groups, "groups")

    def __call__(self, x: Output) -> Output:
        x = _spatial(x, self)
        window, strides, gaps = (_counts(setting, x) for setting in (self.window, self.stride, self.dilation))
        reach = [(size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True)]
        before, after = _borders(self.padding, x, reach, strides)
        if self.padding_mode != "zeros":
            x, before, after = _padded(x, before, after, self.padding_mode), [0] * len(window), [0] * len(window)
        channels, taps = x.shape[1] // self.groups, math.prod(window)
        fans = (channels * taps, self.width // self.groups * taps)
        weight = self.variable("weight", (self.width, channels, *window), self.initializer, fans=fans)
        y = ops.conv(x, weight, strides=strides, dilations=gaps, before=before, after=after, groups=self.groups)
        return activated(self.activation, self._biased(y, 1))


def _counts(setting: PerAxis, x: Output) -> tuple[int, ...]:
    return tuple(positive(value, "a window, stride, dilation or count of modes") for value in _per_axis(setting, x))


class _Pool(Module):
    def __init__(
        self, window: PerAxis = 2, *, stride: PerAxis | None = None, padding: str | int | Sequence[PerAxis] = "valid"
    ) -> None:
        self.window, self.stride, self.padding = window, window if stride is None else stride, padding

    def _pool(self, combine: str, x: Output) -> Output:
        window, strides = _counts(self.window, x), _counts(self.stride, x)
        before, after = _borders(self.padding, x, window, strides)
        return ops.pool(combine, x, window, strides=strides, before=before, after=after)


class MaxPool(_Pool):
    """The largest element of each window. The stride is the window unless given."""

    def __call__(self, x: Output) -> Output:
        return self._pool("maximum", _spatial(x, self))


class AveragePool(_Pool):
    """The mean of each window, in which padding takes no part. The stride is the window unless given."""

    def __call__(self, x: Output) -> Output:
        x = _spatial(x, self)
        return self._pool("add", x) / self._pool("add", ops.full((1, 1, *x.shape[2:]), 1, x.dtype))


class DropBlock(Module):
    """In training, zeroes whole blocks of each channel, about `rate` of it, and scales up what is left."""

    def __init__(self, rate: float = 0.1, block: PerAxis = 5) -> None:
        self.rate, self.block = checked_rate(rate), block

    def __call__(self, x: Output) -> Output:
        x = _spatial(x, self)
        if not (is_training() and self.rate):
            return x
        space = [fixed(size) for size in x.shape[2:]]
        block = [min(pair) for pair in zip(_counts(self.block, x), space, strict=True)]
        corners = [size - side + 1 for size, side in zip(space, block, strict=True)]
        chance = self.rate * math.prod(space) / (math.prod(block) * math.prod(corners))
        drawn = uniform((*x.shape[:2], *corners), "float32", current_trace().new_key())
        reach = [side - 1 for side in block]
        kept = 1 - ops.pool("maximum", ops.cast(ops.less(drawn, chance), x.dtype), block, before=reach, after=reach)
        return x * kept * (product(x.shape) / ops.maximum(ops.reduce_sum(kept), 1))


def _transform(real: Output, imaginary: Output | None, matrix: Array, axis: int) -> tuple[Output, Output]:
    """Multiply one axis by a fixed complex matrix. With few modes that is less work than a fast transform."""

    def times(x: Output, part: Array) -> Output:
        return ops.move_axis(ops.move_axis(x, axis, -1) @ part, -1, axis)

    if imaginary is None:
        return times(real, matrix.real), times(real, matrix.imag)
    return (
        times(real, matrix.real) - times(imaginary, matrix.imag),
        times(real, matrix.imag) + times(imaginary, matrix.real),
    )


class Spectral(Weighted):
    """A Fourier neural-operator layer: `activation(K x + weight x + bias)`, which serves grids of any resolution.

    K mixes channels with a complex matrix for each frequency below `modes`, and drops all higher ones.
    """

    def __init__(self, width: int, modes: PerAxis, activation: Activation = None, *, bias: bool = True) -> None:
        super().__init__(width, activation, bias=bias)
        self.modes = modes

    def __call__(self, x: Output) -> Output:
        x = _spatial(x, self)
        channels, modes = fixed(current_trace().settle(x.shape[1])), _counts(self.modes, x)
        spectrum: tuple[Output, Any] = (x, None)
        inverses = []
        for axis in reversed(range(2, x.rank)):
            size, count = fixed(x.shape[axis]), modes[axis - 2]
            require(2 * count - 1 <= size, f"{count} modes need {2 * count - 1} points, but axis {axis} has {size}")
            # The input is real, so along one axis each positive frequency stands for its negative too.
            halved = axis == x.rank - 1
            frequencies = np.arange(0 if halved else 1 - count, count)
            roots = np.exp(-2j * np.pi * np.outer(np.arange(size), frequencies) / size)
            spectrum = _transform(*spectrum, roots, axis)
            inverses.append((roots.conj().T * (1 + halved * (frequencies[:, None] > 0)) / size, axis))
        kept = spectrum[0].shape[2:]
        mixing = self.variable("spectrum", (2, *kept, channels, self.width), Normal(0, 1 / channels))
        # [*frequencies, batch, channels], so that each frequency is one product.
        real, imaginary = (ops.transpose(part, (*range(2, x.rank), 0, 1)) for part in spectrum)
        mixed = (real @ mixing[0] - imaginary @ mixing[1], real @ mixing[1] + imaginary @ mixing[0])
        real, imaginary = (ops.transpose(part, (-2, -1, *range(x.rank - 2))) for part in mixed)
        for matrix, axis in reversed(inverses):
            real, imaginary = _transform(real, imaginary, matrix, axis)
        weight = self.variable("weight", (channels, self.width), self.initializer)
        return activated(
            self.activation, self._biased(real + ops.move_axis(ops.move_axis(x, 1, -1) @ weight, -1, 1), 1)
        )
