"""What each op should give, worked out one element at a time with Python's own numbers."""

import itertools
import math
import operator

import numpy as np

from ferrule.ir.types import is_float

INF, NAN = math.inf, math.nan


def total(function, odd=False, poles=()):
    """A function from `math` with IEEE 754's answers where Python raises."""

    def apply(x):
        try:
            return function(x)
        except OverflowError:
            return math.copysign(INF, x) if odd else INF
        except ValueError:
            return dict(poles).get(x, NAN)

    return apply


def whole(function):
    return lambda x: float(function(x)) if math.isfinite(x) else x


def divide(a, b):
    if isinstance(a, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return a / b if b else a * math.copysign(INF, b)


def remainder(a, b):
    if isinstance(a, int):
        return a - divide(a, b) * b
    return math.fmod(a, b) if b and math.isfinite(a) else NAN


def power(a, b):
    if isinstance(a, int):
        return pow(a, b, 2**64) if b >= 0 else a**-b if abs(a) == 1 else 0
    sign = math.copysign(1, a) if b % 2 == 1 else 1
    try:
        return math.pow(a, b)
    except (OverflowError, ValueError) as error:
        return sign * INF if a == 0 or isinstance(error, OverflowError) else NAN


def extreme(choose):
    return lambda a, b: NAN if a != a or b != b else choose(a, b)


SCALAR = {
    **{
        name: total(getattr(math, name))
        for name in ["sqrt", "exp", "expm1", "erf", "sin", "cos", "tan", "cosh", "tanh"]
    },
    **{name: total(getattr(math, name)) for name in ["asin", "acos", "atan", "asinh", "acosh"]},
    "sinh": total(math.sinh, odd=True),
    "log": total(math.log, poles=[(0, -INF)]),
    "log1p": total(math.log1p, poles=[(-1, -INF)]),
    "atanh": total(math.atanh, poles=[(1, INF), (-1, -INF)]),
    "sigmoid": lambda x: 1 / (1 + total(math.exp)(-x)),
    "floor": whole(math.floor),
    "ceil": whole(math.ceil),
    "round": whole(round),
    "negative": operator.neg,
    "absolute": abs,
    "sign": lambda x: x if x != x else (x > 0) - (x < 0),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": divide,
    "remainder": remainder,
    "modulo": lambda a, b: a % b if b else NAN,
    "power": power,
    "maximum": extreme(max),
    "minimum": extreme(min),
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "bitwise_not": lambda x: not x if isinstance(x, bool) else ~x,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "shift_left": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shift_right": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "where": lambda condition, a, b: a if condition else b,
}


def stored_as(numbers, dtype):
    """Python numbers in an array: floats are rounded, and integers keep their low bits."""
    if dtype.kind in "iu":
        return np.array([int(number) % 2**64 for number in numbers], np.uint64).astype(dtype)
    return np.array(numbers, np.float64).astype(dtype)


def mapped(function, dtype, *arrays):
    arrays = np.broadcast_arrays(*(x.astype(np.float64) if is_float(x.dtype) else x for x in arrays))
    results = list(map(function, *(x.ravel().tolist() for x in arrays)))
    return stored_as(results, np.dtype(dtype)).reshape(arrays[0].shape)


def converted(x, dtype):
    limits = np.iinfo(dtype if dtype.kind in "iu" and dtype.itemsize >= 4 else np.int32)

    def convert(number):
        if dtype.kind in "iu" and isinstance(number, float):
            return 0 if number != number else int(min(max(number, int(limits.min)), int(limits.max)))
        return number

    return mapped(convert, dtype, x)


def reads(place, space, window, strides, dilations, before):
    """The taps of the window at `place` that lie inside `space`, each with the position that it reads."""
    for tap in itertools.product(*map(range, window)):
        at = [p * s + t * d - low for p, s, t, d, low in zip(place, strides, tap, dilations, before, strict=True)]
        if all(0 <= index < size for index, size in zip(at, space, strict=True)):
            yield tap, at


def geometry(x, *settings):
    return [setting if isinstance(setting, tuple) else (setting,) * (x.ndim - 2) for setting in settings]


def places(x, window, strides, dilations, before, after):
    axes = zip(x.shape[2:], window, strides, dilations, before, after, strict=True)
    return [len(range(0, n + low + high - (k - 1) * gap, step)) for n, k, step, gap, low, high in axes]


def conv(x, weights, strides=1, dilations=1, before=0, after=0, groups=1):
    strides, dilations, before, after = geometry(x, strides, dilations, before, after)
    space = places(x, weights.shape[2:], strides, dilations, before, after)
    x = x.astype(np.float64).reshape(len(x), groups, weights.shape[1], *x.shape[2:])
    grouped = weights.astype(np.float64).reshape(groups, -1, *weights.shape[1:])
    y = np.zeros((len(x), *grouped.shape[:2], *space))
    for place in np.ndindex(*space):
        for tap, at in reads(place, x.shape[3:], weights.shape[2:], strides, dilations, before):
            y[..., *place] += np.einsum("ngi,goi->ngo", x[..., *at], grouped[..., *tap])
    return y.reshape(len(x), len(weights), *space)


def conv_transpose(x, weights, strides=1, dilations=1, before=0, after=0, groups=1):
    strides, dilations, before, after = geometry(x, strides, dilations, before, after)
    axes = zip(x.shape[2:], weights.shape[2:], strides, dilations, before, after, strict=True)
    space = [(n - 1) * step + (k - 1) * gap + 1 - low - high for n, k, step, gap, low, high in axes]
    x = x.astype(np.float64).reshape(len(x), groups, len(weights) // groups, *x.shape[2:])
    grouped = weights.astype(np.float64).reshape(groups, -1, *weights.shape[1:])
    y = np.zeros((len(x), groups, weights.shape[1], *space))
    for place in np.ndindex(*x.shape[3:]):
        for tap, at in reads(place, space, weights.shape[2:], strides, dilations, before):
            y[..., *at] += np.einsum("ngi,gio->ngo", x[..., *place], grouped[..., *tap])
    return y.reshape(len(x), groups * weights.shape[1], *space)


def pool(combine, x, window, strides=1, dilations=1, before=0, after=0):
    window, strides, dilations, before, after = geometry(x, window, strides, dilations, before, after)
    y = np.zeros((*x.shape[:2], *places(x, window, strides, dilations, before, after)))
    for place in np.ndindex(*y.shape[2:]):
        seen = [
            x[..., *at].astype(np.float64) for _, at in reads(place, x.shape[2:], window, strides, dilations, before)
        ]
        y[..., *place] = np.sum(seen, 0) if combine == "add" else np.max(seen, 0)
    return y


def softmax(x, axis=-1):
    x = x.astype(np.float64)
    return np.where(
        np.isposinf(x).any(axis, keepdims=True), NAN, np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True))
    )


def normalize(x, axes, epsilon, centered):
    x = x.astype(np.float64)
    if centered:
        return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon)


def attention(queries, keys, values, scale, mask=0.0):
    queries, keys, values = (x.astype(np.float64) for x in (queries, keys, values))
    weights = softmax(np.einsum("...qd,...kd->...qk", queries, keys) * scale + mask)
    return np.einsum("...qk,...ke->...qe", weights, values)


def scatter(combine, x, updates, *indices):
    result, indices = x.copy(), np.broadcast_arrays(*indices)
    merge = {"replace": lambda old, new: new, "maximum": np.maximum, "minimum": np.minimum}.get(combine)
    for place in np.ndindex(indices[0].shape):
        at = tuple(index[place] for index in indices)
        result[at] = (merge or SCALAR[combine])(result[at], updates[place])
    return result


def arg_sort(x, axis, count, descending):
    def order(row):
        keys = [(True, 0) if number != number else (False, number) for number in row.tolist()]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__, reverse=descending)[:count], np.int64)

    return np.apply_along_axis(order, axis, x)


def reorg(x, stride, layout):
    channels = layout.index("C")
    x = np.moveaxis(x, channels, 1)
    squares = [x[:, :, row::stride, column::stride] for row in range(stride) for column in range(stride)]
    return np.moveaxis(np.concatenate(squares, 1), 1, channels)


def concat_at(whole, part, offset, axis):
    result = whole.copy()
    result[(slice(None),) * axis + (slice(offset, offset + part.shape[axis]),)] = part
    return result


def requantize(x, scale, zero, new_scale, new_zero):
    real = (np.float32(x) - np.float32(zero)) * np.float32(scale)
    limits = np.iinfo(x.dtype)
    return np.clip(np.rint(real / np.float32(new_scale) + np.float32(new_zero)), limits.min, limits.max).astype(x.dtype)
