"""The table: for every op, how to build it, what it should give, and the inputs to try. Rows come in families."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from support.op_rows import oracles

from ferrule import ops
from ferrule.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, is_float
from ferrule.ops.elementwise import FUNCTIONS
from ferrule.ops.recurrence import recur
from ferrule.ops.reduction import reduce

FLOATS = [FLOAT32, FLOAT64, FLOAT16, BFLOAT16]
INTEGERS = [np.dtype(f"{kind}{width}") for width in (1, 2, 4, 8) for kind in "iu"]
DTYPES = [*FLOATS, *INTEGERS, BOOL]
WIDTHS = [1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 2.0, -3.0]

rng = np.random.default_rng(0)


@dataclass
class Row:
    label: str
    build: Callable
    oracle: Callable
    arrays: tuple
    # Errors are judged against each element if "each", against the largest if "sum", and not allowed if "exact".
    judged: str = "sum"
    constants: tuple[int, ...] = ()
    # How inputs reach the op: as they are, or "transposed", "sliced" or "broadcast" from other arrays.
    view: str = "plain"


def draw(shape, dtype=FLOAT32):
    if is_float(dtype):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    return np.asarray(rng.integers(-4 * (dtype.kind == "i"), 2 if dtype == BOOL else 5, shape)).astype(dtype)


def spoilt(shape, value=math.nan):
    array = draw(shape)
    array.flat[array.size // 2] = value
    return array


def corners(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if is_float(dtype):
        return np.array([*SPECIAL, 0.3, -7.7, 20.25, 300.0], dtype)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return oracles.stored_as([0, 1, 2, 3, -1, -2, -7, 7, 8, 31, 33, 64, 100, low, low + 1, high], dtype)


def elementwise():
    for dtype, (name, function) in itertools.product(DTYPES, FUNCTIONS.items()):
        if ("b" if dtype == BOOL else "f" if is_float(dtype) else "i") in function.kinds:
            values = corners(dtype)
            arrays = [values, values[:, None], values][: function.arity]
            if name in ("divide", "remainder", "modulo") and not is_float(dtype):
                arrays[1] = values[1:, None] if dtype.kind == "i" else values[values != 0][:, None]
            if name == "where":
                arrays[0] = draw(len(values), BOOL)
            oracle = partial(oracles.mapped, oracles.SCALAR[name], BOOL if function.compares else dtype)
            yield Row(f"{name} {dtype.name}", ops.Elementwise(name), oracle, tuple(arrays), "each")
    for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2):
        oracle, arrays = partial(oracles.mapped, oracles.power, FLOAT32), (corners(FLOAT32), np.float32([exponent]))
        yield Row(f"power by {exponent}", ops.power, oracle, arrays, "each", (1,))
    for width, dtype in itertools.product([0, *WIDTHS], [FLOAT32, INTEGERS[0]]):
        arrays = draw((3, width), dtype), draw(width, dtype), draw((3, 1), dtype)
        yield Row(f"chain {dtype.name} {width}", lambda a, b, c: abs(a * b - c), lambda a, b, c: abs(a * b - c), arrays)


def whole_range():
    spread = rng.integers(0, 2**32, 6000, np.uint32).view(np.float32)
    spread = spread[np.abs(spread) > 1e-37]
    x = np.concatenate([spread, np.linspace(-87, 89, 4001, dtype=FLOAT32), np.linspace(-6, 6, 4001, dtype=FLOAT32)])
    for name in ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "sqrt"]:
        oracle = partial(oracles.mapped, oracles.SCALAR[name], FLOAT32)
        yield Row(f"{name} over its range", ops.Elementwise(name), oracle, (x,), "each")


def casts():
    for source, target in itertools.permutations(DTYPES, 2):
        x = corners(source)
        if is_float(source):
            with np.errstate(over="ignore"):
                x = np.concatenate([x, np.array([3e9, -3e9, 1e19, -1e19, 65520, 1.00390625, 1.01171875, 6e-8], source)])
        judged = "each" if is_float(target) and not is_float(source) else "exact"
        oracle = partial(oracles.converted, dtype=target)
        yield Row(f"cast {source.name} {target.name}", partial(ops.cast, dtype=target), oracle, (x,), judged)
        if source.itemsize == target.itemsize and target != BOOL:
            oracle, x = partial(np.frombuffer, dtype=target), abs(draw(9, source))
            yield Row(f"bitcast {source.name} {target.name}", partial(ops.bitcast, dtype=target), oracle, (x,), "exact")


MOVES = {
    "reshape": (lambda x: ops.reshape(ops.transpose(x), (-1, 2)), lambda x: x.T.reshape(-1, 2)),
    "transpose": (lambda x: ops.transpose(x, (0, 2, 1)), lambda x: np.swapaxes(x, 1, 2)),
    "broadcast": (lambda x: ops.broadcast_to(x[:, :1], (3, *x.shape)), lambda x: np.tile(x[:, :1], (3, 1, 5, 1))),
    "slice": (lambda x: x[::-1, 1:4, ::-2],) * 2,
    "concat": (lambda x: ops.concat([x, x[..., :0], x[..., 1:]], 2), lambda x: np.dstack([x, x[..., 1:]])),
    "stack": (lambda x: ops.stack([x, x[::-1]], 1), lambda x: np.stack([x, x[::-1]], 1)),
    "pad": (
        lambda x: ops.pad(x, (0, -1, 2), (1, 2, 1), 1),
        lambda x: np.pad(x[:, 1:], [(0, 1), (0, 2), (2, 1)], constant_values=1),
    ),
}


def movement():
    cases = [(FLOAT32, width) for width in (0, *WIDTHS)] + [(dtype, 17) for dtype in DTYPES[1:]]
    for (dtype, width), (name, (build, oracle)) in itertools.product(cases, MOVES.items()):
        yield Row(f"{name} {dtype.name} {width}", build, oracle, (draw((2, 5, width), dtype),), "exact")
    counted = lambda x: ops.iota(x.shape[1]) + ops.reduce_sum(ops.shape_of(x))  # noqa: E731
    yield Row("iota and shape", counted, lambda x: np.arange(9) + 11, (draw((2, 9)),), "exact")
    yield Row("true positions", ops.true_positions, np.flatnonzero, (draw((3, 17), BOOL),), "exact")


def placement():
    cases = [(FLOAT32, width, 2) for width in (0, *WIDTHS)] + [(dtype, 35, 3) for dtype in DTYPES]
    for (dtype, width, stride), layout in itertools.product(cases, ["NCHW", "NHWC"]):
        x = draw((2, 3, 2 * stride, width * stride), dtype)
        x = x if layout == "NCHW" else np.moveaxis(x, 1, 3).copy()
        build, oracle = (partial(f, stride=stride, layout=layout) for f in (ops.reorg, oracles.reorg))
        yield Row(f"reorg {layout} {dtype.name} {width} {stride}", build, oracle, (x,), "exact")
    for dtype, axis in zip(DTYPES, itertools.cycle(range(3))):
        whole = draw((5, 6, 37), dtype)
        build, oracle = (partial(f, offset=axis, axis=axis) for f in (ops.concat_at, oracles.concat_at))
        yield Row(
            f"concat at {dtype.name} {axis}",
            build,
            oracle,
            (whole, draw(whole.shape, dtype).take([0, 1], axis)),
            "exact",
        )
    for dtype, constants in itertools.product(INTEGERS[:4], [(), (1, 2, 3, 4)]):
        x = np.arange(-300, 300).astype(dtype).reshape(3, 200)
        arrays = x, np.float32([[0.25], [0.3], [7]]), np.array(10, dtype), np.array(0.6, FLOAT32), np.array(3, dtype)
        yield Row(f"requantize {dtype.name}", ops.requantize, oracles.requantize, arrays, "exact", constants)


def indexing():
    for width, dtype in [(width, FLOAT32) for width in (0, *WIDTHS)] + [(9, dtype) for dtype in DTYPES[1:]]:
        x, places = draw((5, 6, width), dtype), draw((2, 3), INT64)
        yield Row(f"take rows {dtype.name} {width}", ops.take, lambda x, i: np.take(x, i, 0), (x, places), "exact")
        arrays = draw((3, 7), dtype), draw(width, INT32)
        yield Row(
            f"take last {dtype.name} {width}", partial(ops.take, axis=1), partial(np.take, axis=1), arrays, "exact"
        )
    for places in ([2], [1, 3, 5], [-1, -2], [4, 0, 4], [-1, 0, 1]):
        arrays = draw((3, 6)), np.array(places)
        yield Row(f"take {places}", partial(ops.take, axis=1), partial(np.take, axis=1), arrays, "exact", (1,))
    for axis in (0, 1):
        build, oracle = partial(ops.take_along_axis, axis=axis), partial(np.take_along_axis, axis=axis)
        yield Row(f"take along {axis}", build, oracle, (draw((5, 17)), draw((5, 17), INT64)), "exact")
    for combine, dtype in itertools.product(["replace", "add", "multiply", "maximum", "minimum"], [FLOAT32, INT32]):
        build = lambda x, updates, *places, combine=combine: ops.scatter(x, places, updates, combine)  # noqa: E731
        for count, tail in ((0, (3,)), (11, (17,)), (40, ())):
            arrays = draw((5, 5, *tail), dtype), draw((count, *tail), dtype), draw(count, INT64), draw(count, INT32)
            yield Row(f"scatter {combine} {dtype.name} {count}", build, partial(oracles.scatter, combine), arrays)


def reductions():
    plain = {"add": np.sum, "multiply": np.prod, "maximum": np.max, "minimum": np.min, "mean": np.mean}
    cases = [(draw((2, 3, width)), axes) for width in WIDTHS for axes in [(2,), (1,)]]
    cases += [
        (x, axes) for x in (spoilt((3, 4, 17)), spoilt((3, 4, 17), math.inf)) for axes in [(2,), (0, 2), (0, 1, 2)]
    ]
    cases += [(draw((2, 3, 9), dtype), (2,)) for dtype in DTYPES[1:]] + [(draw((0, 3, 4)), (1,))]
    for (x, axes), (combine, function) in itertools.product(cases, plain.items()):
        if is_float(x.dtype) or (combine != "mean" and (x.dtype != BOOL or combine in ("maximum", "minimum"))):
            oracle = lambda x, f=function, axes=axes: f(x.astype(FLOAT64) if is_float(x.dtype) else x, axes)  # noqa: E731
            yield Row(
                f"reduce {combine} {x.dtype.name}{x.shape} {axes}", partial(reduce, combine, axes=axes), oracle, (x,)
            )
    for combine, result in {
        "add": 0,
        "multiply": 1,
        "maximum": -math.inf,
        "minimum": math.inf,
        "mean": math.nan,
    }.items():
        oracle = lambda x, result=result: np.full(3, result)  # noqa: E731
        yield Row(f"reduce {combine} of nothing", partial(reduce, combine, axes=1), oracle, (draw((3, 0)),))
    yield Row("long sum", ops.reduce_sum, lambda x: np.array(math.fsum(x)), (draw(300_001) + 1,))
    for x, axis in itertools.product([draw((3, 17)), spoilt((9, 5)), draw((4, 33), INT32), draw((1, 1))], (0, 1)):
        label = f"{x.dtype.name}{x.shape} {axis}"
        yield Row(f"arg max {label}", partial(ops.arg_max, axis=axis), partial(np.argmax, axis=axis), (x,), "exact")
        yield Row(f"arg min {label}", partial(ops.arg_min, axis=axis), partial(np.argmin, axis=axis), (x,), "exact")
        for combine, function in [("add", np.cumsum), ("multiply", np.cumprod)]:
            build = partial(ops.cumulative, combine, axis=axis)
            yield Row(f"cumulative {combine} {label}", build, partial(function, axis=axis), (x,))
        for count, descending in [(x.shape[axis], False), (x.shape[axis], True), (1, True), (0, False)]:
            options = {"axis": axis, "count": count, "descending": descending}
            yield Row(
                f"sort {label} {options}",
                partial(ops.arg_sort, **options),
                partial(oracles.arg_sort, **options),
                (x,),
                "exact",
            )


def multiply_matrices(a, b):
    wide = FLOAT64 if is_float(a.dtype) else INT64
    return (a.astype(wide)[..., None] * b.astype(wide)[..., None, :, :]).sum(-2)


def products():
    shapes = [((m, k), (k, n)) for m, k, n in zip(WIDTHS, WIDTHS[3:] + WIDTHS[:3], WIDTHS[::-1], strict=True)]
    shapes += [((0, 3), (3, 4)), ((2, 0), (0, 4)), ((2, 3), (3, 0)), ((1, 130), (130, 257)), ((67, 1100), (1100, 65))]
    shapes += [((2, 3, 5, 9), (9, 17)), ((2, 1, 5, 9), (3, 9, 17)), ((5, 9), (2, 9, 7))]
    for (left, right), constants in itertools.product(shapes, [(), (1,)]):
        yield Row(
            f"matmul {left} {right} {constants}",
            ops.matmul,
            multiply_matrices,
            (draw(left), draw(right)),
            "sum",
            constants,
        )
    for dtype, constants in itertools.product(DTYPES[1:-1], [(0,), (1,)]):
        arrays = draw((7, 19), dtype), draw((19, 17), dtype)
        yield Row(f"matmul {dtype.name} {constants}", ops.matmul, multiply_matrices, arrays, "sum", constants)
    for value in (math.nan, math.inf):
        yield Row(f"matmul {value}", ops.matmul, multiply_matrices, (spoilt((7, 9), value), draw((9, 17))), "sum", (1,))


PADDED = {"before": 1, "after": 1}
CONVOLUTIONS = [
    ((1, 3, 19), (5, 3, 3), {}),
    ((2, 64, 23), (65, 64, 5), {"dilations": 3, "before": 6, "after": 6}),
    ((1, 1, 40), (9, 1, 8), {"strides": 4}),
    ((1, 1, 1, 1), (1, 1, 1, 1), {}),
    ((0, 3, 5, 5), (4, 3, 3, 3), {}),
    ((2, 3, 13, 11), (17, 3, 7, 7), {"strides": 2, "before": 3, "after": (2, 3)}),
    ((1, 64, 13, 14), (80, 64, 3, 3), PADDED),
    ((2, 67, 6, 9), (65, 67, 3, 3), {"before": (0, 2)}),
    ((1, 64, 7, 7), (96, 64, 1, 1), {"strides": 2}),
    ((1, 15, 5, 9), (33, 15, 1, 1), {}),
    ((1, 4, 3, 4), (7, 4, 1, 1), {"before": 2, "after": 1}),
    ((1, 6, 9, 8), (9, 2, 3, 2), {"groups": 3, "dilations": (2, 1), "strides": (1, 2), **PADDED}),
    ((1, 128, 5, 5), (64, 64, 3, 3), {"groups": 2, **PADDED}),
    ((2, 17, 9, 10), (17, 1, 3, 3), {"groups": 17, **PADDED}),
    ((1, 72, 11, 9), (72, 1, 5, 5), {"groups": 72, "strides": 2, "before": 2, "after": 2}),
    ((1, 7, 20), (14, 1, 3), {"groups": 7, "dilations": 2}),
    ((1, 3, 4, 5, 6), (8, 3, 2, 3, 3), {"strides": (1, 2, 1), **PADDED}),
]
TRANSPOSED = [
    ((1, 64, 9), (64, 33, 8), {"strides": 4, "before": 2, "after": 2}),
    ((2, 5, 4, 5), (5, 3, 2, 2), {"strides": 2}),
    ((1, 4, 3, 4), (4, 3, 3, 3), {"strides": (2, 3), "groups": 2, "dilations": 2, "before": 1, "after": -1}),
    ((1, 9, 4, 4), (9, 1, 3, 3), {"groups": 9, **PADDED}),
    ((1, 2, 2, 3, 3), (2, 3, 1, 2, 3), {"strides": 2}),
]


def windows():
    for name, table in [("conv", CONVOLUTIONS), ("conv_transpose", TRANSPOSED)]:
        for (shape, weights, options), constants in itertools.product(table, [(1,), ()]):
            build, oracle = partial(getattr(ops, name), **options), partial(getattr(oracles, name), **options)
            arrays = draw(shape), draw(weights)
            yield Row(f"{name} {shape} {weights} {options} {constants}", build, oracle, arrays, "sum", constants)
    for dtype in [*FLOATS[1:], INT32]:
        arrays = draw((1, 5, 6, 7), dtype), draw((9, 5, 3, 3), dtype)
        yield Row(
            f"conv {dtype.name}", partial(ops.conv, **PADDED), partial(oracles.conv, **PADDED), arrays, "sum", (1,)
        )
    yield Row("conv nan", ops.conv, oracles.conv, (spoilt((1, 3, 9, 9)), draw((5, 3, 2, 2))), "sum", (1,))
    inputs = [
        draw((1, 3, 17)),
        draw((2, 17, 7, 9)) - 9,
        spoilt((1, 64, 6, 6)),
        draw((1, 2, 5, 5, 5)),
        draw((0, 2, 5, 5)),
    ]
    settings = [{"window": 2, "strides": 2}, {"window": 3, "strides": 2, **PADDED}, {"window": 2, "dilations": 2}]
    for x, options, combine in itertools.product(
        [*inputs, draw((1, 5, 6, 6), INTEGERS[0])], settings, ["maximum", "add"]
    ):
        build, oracle = partial(ops.pool, combine, **options), partial(oracles.pool, combine, **options)
        yield Row(f"pool {combine} {x.shape} {options}", build, oracle, (x,))


def leaky_sum(state, entry, weights):
    return [ops.tanh(state @ weights + entry)]


def unrolled(state, entries, weights):
    return np.stack(list(itertools.accumulate(entries, lambda s, entry: np.tanh(s @ weights + entry), initial=state)))


def gelu(x, approximate):
    curve = math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate else math.erf(x / math.sqrt(2))
    return 0.5 * x * (1 + curve)


def layers():
    inputs = [draw((2, 3, width)) * 5 for width in WIDTHS] + [draw((2, 3, 17), dtype) for dtype in FLOATS[1:]]
    inputs += [spoilt((2, 3, 9), value) for value in SPECIAL[:3]] + [draw((0, 3, 4)), draw((1, 2, 771)) + 30]
    for x, axis in itertools.product(inputs, (2, 1)):
        label = f"{x.dtype.name}{x.shape} {axis}"
        yield Row(f"softmax {label}", partial(ops.softmax, axis=axis), partial(oracles.softmax, axis=axis), (x,))
        options = {"axes": tuple(range(axis, 3)), "epsilon": 1e-3, "centered": x.shape[2] % 3 != 1}
        yield Row(f"normalize {label}", partial(ops.normalize, **options), partial(oracles.normalize, **options), (x,))
    yield Row("log softmax", ops.log_softmax, lambda x: np.log(oracles.softmax(x)), (draw((3, 17)) * 9,))
    for dtype, approximate in itertools.product(FLOATS, (False, True)):
        oracle = partial(oracles.mapped, partial(gelu, approximate=approximate), dtype)
        x = np.array([*np.linspace(-9, 9, 99), math.nan, math.inf], dtype)
        yield Row(f"gelu {dtype.name} {approximate}", partial(ops.gelu, approximate=approximate), oracle, (x,))
    build = lambda q, k, v, *mask: ops.attention(q, k, v, 0.3, *mask)  # noqa: E731
    oracle = lambda q, k, v, *mask: oracles.attention(q, k, v, 0.3, *mask)  # noqa: E731
    for queries, keys, width in [(1, 1, 1), (1, 33, 64), (17, 15, 9), (7, 300, 16), (65, 65, 32), (0, 3, 4)]:
        arrays = draw((2, 3, queries, width)), draw((2, 1, keys, width)), draw((2, 1, keys, width + 1))
        hidden = np.triu(np.full((queries, keys), -np.inf, FLOAT32), 1)
        for kind, mask in {
            "none": (),
            "causal": (hidden,),
            "late": (hidden[:, ::-1],),
            "keys": (draw((2, 1, 1, keys)),),
        }.items():
            yield Row(f"attention {queries} {keys} {width} {kind}", build, oracle, (*arrays, *mask))
    yield Row("attention float16", build, oracle, tuple(draw((2, 9, 8), FLOAT16) for _ in range(3)))
    for dtype, shape in itertools.product(INTEGERS[:4], [(), (3, 1)]):
        scale, zero, limits = np.full(shape, 0.5, FLOAT32), draw(shape, dtype), np.iinfo(dtype)
        x = np.float32([[0.25, 0.75, -0.25, -1.25, 1e6, -1e6, 3.3, math.inf, 63.75]] * 3)
        oracle = lambda x, s, z, limits=limits: np.clip(np.rint(x / s) + z, limits.min, limits.max)  # noqa: E731
        yield Row(f"quantize {dtype.name} {shape}", ops.quantize, oracle, (x, scale, zero), "exact", (1, 2))
        arrays = np.tile(corners(dtype), (3, 1)), scale, zero
        yield Row(
            f"dequantize {dtype.name} {shape}",
            ops.dequantize,
            lambda x, s, z: (1.0 * x - z) * s,
            arrays,
            "exact",
            (1, 2),
        )
    for trips, constants in itertools.product((0, 1, 6), [(), (2,)]):
        arrays = draw((2, 17)), draw((trips, 2, 17)), draw((17, 17)) / 8
        build = lambda state, entries, weights: recur(leaky_sum, [state], [entries], [weights])[0]  # noqa: E731
        yield Row(f"recurrence {trips} {constants}", build, unrolled, arrays, "sum", constants)


FAMILIES = [elementwise, whole_range, casts, movement, indexing, reductions, products, windows, layers, placement]
