"""The cases, and the check of one against the reference.

ONNX's node tests come with the onnx package and reach every op. They are tiny, so our own add every element type,
sizes that fill several tiles unevenly, constant weights and open sizes.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from ferrule import api, ops
from ferrule.errors import FerruleError
from ferrule.ir import Array, DType, Graph, Output, Parameter, TensorType
from ferrule.ir.sizes import fresh_symbol
from ferrule.ir.types import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, is_float
from ferrule.ops.elementwise import FUNCTIONS
from ferrule.ops.reduction import reduce
from ferrule.tooling.check import compare
from ferrule.tooling.selftest.report import Outcome

FLOATS = [FLOAT32, FLOAT16, BFLOAT16, FLOAT64]
DTYPES = [*FLOATS, *(np.dtype(f"{kind}{width}") for width in (1, 2, 4, 8) for kind in "iu"), BOOL]
# As shares of the largest value. The first is too tight for TF32, and `compare` allows short floats their own rounding.
TOLERANCE, FLOAT64_TOLERANCE, HALF_TOLERANCE = 1e-4, 1e-11, 1e-2
# CUDA launches the first run kernel by kernel, and the second as a graph.
RUNS = 2
# So many runs of the reference must agree before a difference is laid at the device's door.
REFERENCE_RUNS = 12

Feeds = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """`make` gives a new graph and the feeds of each run. It must pickle."""

    name: str
    make: Callable[[], tuple[Graph, list[Feeds]]]
    tolerance: float = TOLERANCE
    precision: str = "full"


def check(case: Case, device: str) -> Outcome:
    def expected() -> list[Feeds]:
        graph, runs = case.make()
        reference = api.compile(graph, "reference")
        return [reference.run(feeds) for feeds in runs]

    def difference(found: list[Feeds]) -> str | None:
        for number, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
            for name, value in theirs.items():
                if not (each := compare(ours[name], value, case.tolerance)).agrees:
                    return f"run {number + 1}, output {name!r}: {each.detail}"
        return None

    try:
        wanted = expected()
    except FerruleError as error:
        return Outcome(case.name, "skipped", f"the reference refuses it: {error}")
    graph, runs = case.make()
    program = api.compile(graph, device, precision=case.precision)
    if (detail := difference([program.run(feeds) for feeds in runs])) is None:
        return Outcome(case.name, "passed", uses_host=bool(program.host_ops))
    if any(difference(expected()) for _ in range(REFERENCE_RUNS)):
        return Outcome(case.name, "skipped", "its results are random")
    return Outcome(case.name, "wrong", detail)


# ONNX's cases


def onnx_cases() -> Iterator[Case]:
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    for test in sorted(tests, key=lambda test: test.name):
        # An expanded test spells out a function in ops that have their own.
        if test.model is not None and test.data_sets and "_expanded" not in test.name:
            names = [value.name for value in test.model.graph.input]
            runs = [dict(zip(names, map(_plain, inputs), strict=False)) for inputs, _ in test.data_sets]
            # A seed's later draws depend on when a device expands the node, so only the first can be compared.
            is_seeded = any(each.name == "seed" for node in test.model.graph.node for each in node.attribute)
            make = partial(_loaded, test.model.SerializeToString(), runs[:1] if is_seeded else runs * RUNS)
            yield Case(f"onnx {test.name.removeprefix('test_')}", make)


def _plain(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if value is None or isinstance(value, dict) else np.asarray(value)


def _loaded(model: bytes, runs: list[Feeds]) -> tuple[Graph, list[Feeds]]:
    return api.load(model), runs


# Our own

# A size that is None is left open, and takes these values in turn.
OPEN_SIZES = (5, 131, 1, 0, 67)
Shape = Sequence[int | None]


def _draw(rng: np.random.Generator, shape: Sequence[int], dtype: DType) -> Array:
    if is_float(dtype):
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    return np.asarray(rng.integers(-9 * (dtype.kind == "i"), 2 if dtype == BOOL else 10, shape)).astype(dtype)


def _graph(function: Callable[..., Any], dtype: DType, shapes: Sequence[Shape], weights: int) -> Any:
    """The last `weights` operands are constants. `function` gives one result, or a dict of them."""
    rng, size, fed = np.random.default_rng(0), fresh_symbol("n"), shapes[: len(shapes) - weights]

    def drawn(shape: Shape, open_size: int = 0) -> Array:
        return _draw(rng, [open_size if n is None else n for n in shape], dtype)

    types = [TensorType(dtype, tuple(size if n is None else n for n in shape)) for shape in fed]
    inputs = [Parameter(f"x{number}", type)() for number, type in enumerate(types)]
    result = function(*inputs, *(ops.constant(drawn(shape)) for shape in shapes[len(fed) :]))
    sizes = OPEN_SIZES if any(None in shape for shape in fed) else [0] * RUNS
    runs = [{f"x{number}": drawn(shape, n) for number, shape in enumerate(fed)} for n in sizes]
    return Graph(inputs, result if isinstance(result, dict) else {"y": result}), runs


def _elementwise(name: str, x: Output, y: Output) -> Output:
    if name == "where":
        return ops.where(ops.cast(y, BOOL), x, y[::-1])
    if name in ("divide", "remainder", "modulo") and not is_float(y.dtype):
        y = ops.where(ops.equal(y, 0), ops.constant(3, y.dtype), y)
    return ops.Elementwise(name)(*[x, y, x][: FUNCTIONS[name].arity])


def _casts(x: Output) -> dict[str, Output]:
    return {dtype.name: ops.cast(x, dtype) for dtype in DTYPES if dtype != x.dtype}


def _reductions(x: Output, axis: int) -> dict[str, Output]:
    results = {combine: reduce(combine, x, axis) for combine in ("add", "maximum", "minimum")}
    return results | {"arg max": ops.arg_max(x, axis), "cumulative": ops.cumulative("maximum", x, axis)}


def _norms(x: Output) -> dict[str, Output]:
    return {"softmax": ops.softmax(x), "norm": ops.normalize(x)}


def _attention(queries: Output, keys: Output, values: Output, *mask: Output) -> Output:
    return ops.attention(queries, keys, values, 0.125, *mask)


def _scatter(x: Output, updates: Output) -> Output:
    return ops.scatter(x, [ops.iota(updates.shape[0]) * 7 % x.shape[0]], updates, "add")


_PADDED: dict[str, Any] = {"before": 1, "after": 1}
# Each has a name, a function, the operands' shapes, and how many of them are weights.
_PRODUCTS: list[tuple[str, Callable[..., Any], list[Shape], int]] = [
    ("matmul one row", ops.matmul, [(1, 130), (130, 257)], 1),
    ("matmul ragged", ops.matmul, [(67, 131), (131, 65)], 0),
    ("matmul deep", ops.matmul, [(33, 1100), (1100, 72)], 1),
    ("matmul large", ops.matmul, [(1031, 256), (256, 1544)], 1),
    ("matmul batched", ops.matmul, [(2, 1, 35, 40), (3, 40, 17)], 0),
    ("matmul open", ops.matmul, [(None, 72), (72, 40)], 1),
    ("conv 1x1", ops.conv, [(2, 64, 14, 14), (136, 64, 1, 1)], 1),
    ("conv 3x3", partial(ops.conv, **_PADDED), [(2, 40, 13, 14), (72, 40, 3, 3)], 1),
    ("conv 7x7", partial(ops.conv, strides=2, before=3, after=3), [(2, 3, 37, 41), (17, 3, 7, 7)], 0),
    ("conv grouped", partial(ops.conv, groups=2, dilations=2), [(1, 32, 11, 9), (24, 16, 3, 3)], 1),
    ("conv depthwise", partial(ops.conv, groups=37, **_PADDED), [(2, 37, 9, 10), (37, 1, 3, 3)], 1),
    ("conv open", partial(ops.conv, **_PADDED), [(None, 8, 5, 6), (16, 8, 3, 3)], 1),
    ("conv transposed", partial(ops.conv_transpose, strides=2), [(1, 16, 7, 5), (16, 9, 3, 3)], 1),
    ("attention one query", _attention, [(3, 1, 64), (3, 300, 64), (3, 300, 64)], 0),
    ("attention masked", _attention, [(2, 3, 65, 32), (2, 3, 131, 32), (2, 3, 131, 32), (2, 1, 1, 131)], 0),
    ("attention wide", _attention, [(2, 70, 128), (2, 70, 128), (2, 70, 128)], 0),
    ("attention open", _attention, [(2, None, 16), (2, None, 16), (2, None, 16)], 0),
]


def own_cases() -> Iterator[Case]:
    def case(name: str, function: Callable[..., Any], dtype: DType, shapes: list[Shape], weights: int = 0) -> Case:
        tolerance = FLOAT64_TOLERANCE if dtype == FLOAT64 else TOLERANCE
        return Case(f"{name} {dtype.name}", partial(_graph, function, dtype, shapes, weights), tolerance)

    for name, function, shapes, weights in _PRODUCTS:
        for dtype in [*FLOATS, INT32] if name.startswith("matmul") else FLOATS:
            yield case(name, function, dtype, shapes, weights)
        yield Case(f"{name} half", partial(_graph, function, FLOAT32, shapes, weights), HALF_TOLERANCE, "half")
    for dtype, (label, shape) in itertools.product(FLOATS, {"short": (300, 17), "long": (3, 4099)}.items()):
        yield case(f"norms {label}", _norms, dtype, [shape])
    for dtype in [*FLOATS, INT32, INT64]:
        yield case("pool", partial(ops.pool, "maximum", window=3, strides=2, **_PADDED), dtype, [(2, 17, 15, 12)])
        yield case("sort", partial(ops.arg_sort, axis=1, count=9), dtype, [(70, 131)])
        yield case("scatter", _scatter, dtype, [(40, 33), (130, 33)])
        for axis in (0, 1):
            yield case(f"reductions axis {axis}", partial(_reductions, axis=axis), dtype, [(67, 1031)])
    for dtype in DTYPES:
        yield case("casts", _casts, dtype, [(1031,)])
        yield case("transpose", ops.transpose, dtype, [(None, 3, 70)])
        for name, row in FUNCTIONS.items():
            if ("b" if dtype == BOOL else "f" if is_float(dtype) else "i") in row.kinds:
                yield case(name, partial(_elementwise, name), dtype, [(9, 67), (67,)])
