"""Recognising layer norm, RMS norm and softmax in the primitive ops that exporters write them as."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ferrule.ir import Output
from ferrule.ir.sizes import product
from ferrule.ir.types import is_float
from ferrule.ops.known import constant_scalar
from ferrule.ops.layers import Normalize, Softmax
from ferrule.ops.movement import Reshape
from ferrule.ops.reduction import Reduce
from ferrule.passes.queries import function_of, is_close, scalar_factor, source_of
from ferrule.rewrite import Declined, Pattern, anything, constant, either, of, rule


@dataclass(frozen=True)
class _Statistic:
    """Something worked out from `x` along `axes`."""

    x: Output
    axes: tuple[int, ...]

    def lines_up(self, value: Output) -> bool:
        """Whether `value` has the shape of the reduction with its axes kept.

        Exporters drop those axes and put them back. Reshaping keeps the order of elements and broadcasting adds to
        their number, so with this shape at the end each element still belongs to its own row.
        """
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.x.shape))
        return (1,) * (len(kept) - value.rank) + value.shape == kept


def _bare(value: Output) -> Output:
    return source_of(value) if isinstance(value.op, Reshape) else value


def _reshaped(pattern: Pattern) -> Pattern:
    return either(pattern, of(Reshape, pattern))


def _reduced(value: Output, combine: str) -> _Statistic | None:
    value = _bare(value)
    op = value.op
    return _Statistic(source_of(value), op.axes) if isinstance(op, Reduce) and op.combine == combine else None


def _mean(value: Output) -> _Statistic | None:
    if (scaled := scalar_factor(_bare(value))) and (total := _reduced(scaled[0], "add")):
        count = product(total.x.shape[axis] for axis in total.axes)
        return total if isinstance(count, int) and is_close(scaled[1] * count, 1, value.dtype, 1e-6) else None
    return _reduced(value, "mean")


def _squared(value: Output) -> Output | None:
    if (function := function_of(value)) in ("multiply", "power"):
        x, other = value.node.sources
        if (x == other if function == "multiply" else constant_scalar(other) == 2) and x.shape == value.shape:
            return x
    return None


def _mean_square(value: Output) -> _Statistic | None:
    mean = _mean(value)
    return _Statistic(x, mean.axes) if mean and (x := _squared(mean.x)) is not None else None


def _centred(value: Output) -> _Statistic | None:
    """What `value` is the deviation of from its own mean."""
    if function_of(value) != "subtract":
        return None
    x, centre = value.node.sources
    mean = _mean(centre)
    return mean if mean and mean.x == x and mean.lines_up(centre) else None


def _variance(value: Output) -> _Statistic | None:
    """Either the mean squared deviation, or the mean square less the squared mean, perhaps held above zero."""
    if square := _mean_square(value):
        mean = _centred(square.x)
        return mean if mean and mean.axes == square.axes else None
    value = _bare(value)
    if function_of(value) == "maximum":
        others = [source for source in value.node.sources if constant_scalar(source) != 0]
        value = _bare(others[0]) if len(others) == 1 else value
    if function_of(value) != "subtract":
        return None
    square, mean_value = _mean_square(value.node.sources[0]), _squared(_bare(value.node.sources[1]))
    return square if mean_value is not None and square == _mean(mean_value) else None


_SPREAD = _reshaped(either(anything("spread") + constant("epsilon"), anything("spread")))
_DEVIATION = _reshaped(either(of("sqrt", _SPREAD), _SPREAD**0.5))
_INVERSE = _reshaped(either(1 / _DEVIATION, _DEVIATION**-1, _SPREAD**-0.5)).named("factor")
_GAINED = either(_INVERSE, _INVERSE * anything("gain"))


def _normalized(
    statistic: _Statistic, centered: bool, factor: Output, epsilon: Output | None, gain: Output | None
) -> Output | Declined:
    number = 0.0 if epsilon is None else constant_scalar(epsilon)
    if number is None or not 0 <= number < math.inf or not is_float(factor.dtype):
        return Declined("epsilon is not one small number")
    if not statistic.lines_up(factor):
        return Declined("the statistics do not line up with the rows that they came from")
    result = Normalize(statistic.axes, float(number), centered)(statistic.x)
    return result if gain is None else result * gain


@rule(either(anything("x") / _DEVIATION.named("factor"), anything("x") * _GAINED))
def recognize_norm(
    x: Output, spread: Output, factor: Output, epsilon: Output | None = None, gain: Output | None = None
) -> Output | Declined:
    if (variance := _variance(spread)) and variance == _centred(x):
        return _normalized(variance, True, factor, epsilon, gain)
    if (square := _mean_square(spread)) and square.x == x:
        return _normalized(square, False, factor, epsilon, gain)
    return Declined("the divisor is not the spread of the dividend")


@rule(anything("x") * _GAINED.named("scale") + (anything("bias") - anything("centre") * anything("scale")))
def recognize_distributed_norm(
    x: Output,
    spread: Output,
    factor: Output,
    centre: Output,
    bias: Output,
    epsilon: Output | None = None,
    gain: Output | None = None,
) -> Output | Declined:
    """`x * scale + (bias - mean * scale)`, as TensorFlow writes it."""
    variance = _variance(spread)
    if not variance or variance.x != x or variance != _mean(centre) or not variance.lines_up(centre):
        return Declined("the statistics are not those of the input")
    result = _normalized(variance, True, factor, epsilon, gain)
    return result if isinstance(result, Declined) else result + bias


_WEIGHTS = of("exp", anything("x") - anything("peak")).named("weights")


@rule(either(_WEIGHTS / anything("total"), _WEIGHTS * (1 / anything("total"))))
def recognize_softmax(root: Output, x: Output, peak: Output, weights: Output, total: Output) -> Output | Declined:
    largest, summed = _reduced(peak, "maximum"), _reduced(total, "add")
    if not largest or largest.x != x or summed != _Statistic(weights, largest.axes) or len(largest.axes) != 1:
        return Declined("it does not take the maximum and the sum along one axis")
    if not (largest.lines_up(peak) and largest.lines_up(total) and root.rank == x.rank):
        return Declined("the statistics do not line up with the rows that they came from")
    return Softmax(largest.axes[0])(x)


RULES = (recognize_norm, recognize_distributed_norm, recognize_softmax)
