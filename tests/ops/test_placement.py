"""Reorg and concatenation, with the shapes that the Arm Compute Library accepts and rejects, on every device."""

import ml_dtypes
import numpy as np
import pytest
from support.arm.emulator import on_arm
from support.comparing import compile_for, difference
from support.kernels import kernels_of
from support.models import floats
from support.op_rows import oracles

import ferrule
from ferrule import ops
from ferrule.errors import ShapeError, UnsupportedError
from ferrule.passes.reorg import fold_reorg_into_conv
from ferrule.rewrite import rewrite

OPENCL = pytest.param("opencl", marks=pytest.mark.opencl)
everywhere = pytest.mark.parametrize("target", ["reference", "host", *on_arm("neoverse-n1"), OPENCL])
SMALL_REORGS = [
    ((1, 64, 26, 26), 2),
    ((1, 13, 28, 28), 4),
    ((1, 4, 14, 12), 2),
    ((4, 2, 12, 9), 3),
    ((2, 4, 15, 25), 5),
]
LARGE_REORGS = [
    ((1, 64, 28, 49), 7),
    ((1, 13, 21, 63), 3),
    ((1, 4, 54, 48), 2),
    ((4, 2, 117, 114), 3),
    ((2, 4, 95, 100), 5),
]
SMALL_JOINS = [(1, 7, 7, 1), (1, 4, 5, 2), (1, 5, 7, 7), (1, 37, 13, 27), (3, 5, 7, 7), (2, 7, 13, 17)]
LARGE_JOINS = [(1, 3, 65, 232), (1, 3, 65, 432), (1, 3, 65, 124), (4, 3, 65, 124), (1, 3, 240, 320), (1, 2, 653, 383)]
LARGE_JOINS += [(1, 13, 123, 721), (3, 1, 7, 2), (2, 37, 13, 27), (3, 21, 64, 128)]


def program_for(build, arrays, target, monkeypatch):
    inputs = [ferrule.parameter(str(number), array.dtype, array.shape) for number, array in enumerate(arrays)]
    graph = ferrule.Graph(inputs, {f"y{number}": value for number, value in enumerate(build(*inputs))})
    feeds = dict(zip(graph.inputs, arrays, strict=True))
    if target != "opencl":
        return compile_for(graph, target, monkeypatch, threads=3), feeds
    try:
        return ferrule.compile(graph, "opencl"), feeds
    except UnsupportedError as error:
        pytest.skip(str(error))


def run(build, arrays, target, monkeypatch):
    program, feeds = program_for(build, arrays, target, monkeypatch)
    results = list(program.run(feeds).values())
    assert program.host_ops == []
    return results


def any_bits(rng, shape, dtype):
    return rng.integers(0, 256, (*shape[:-1], shape[-1] * np.dtype(dtype).itemsize), np.uint8).view(dtype)


def value(shape, dtype=np.float32):
    return ferrule.parameter("x", dtype, shape)


@everywhere
def test_the_order_of_reorg(target, monkeypatch):
    x = np.arange(32, dtype=np.int32).reshape(1, 4, 2, 4)
    (found,) = run(lambda x: [ops.reorg(x, 2)], [x], target, monkeypatch)
    first = [0, 2, 8, 10, 16, 18, 24, 26, 1, 3, 9, 11, 17, 19, 25, 27]
    assert found.shape == (1, 16, 1, 2)
    assert found.ravel().tolist() == first + [number + 4 for number in first]


@everywhere
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", [np.int32, np.int16, np.int8])
def test_reorg_shapes(dtype, layout, target, monkeypatch):
    rng, cases = np.random.default_rng(0), SMALL_REORGS + LARGE_REORGS
    arrays = [any_bits(rng, [shape["NCHW".index(axis)] for axis in layout], dtype) for shape, _ in cases]
    strides = [stride for _, stride in cases]
    results = run(
        lambda *xs: [ops.reorg(x, s, layout) for x, s in zip(xs, strides, strict=True)], arrays, target, monkeypatch
    )
    for found, x, stride in zip(results, arrays, strides, strict=True):
        np.testing.assert_array_equal(found, oracles.reorg(x, stride, layout), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(("shape", "stride"), [((2, 3, 40, 70), 2), ((9, 9, 19, 38), 19)])
def test_reorg_keeps_the_bits_of_every_nan(shape, stride, dtype, monkeypatch):
    x = any_bits(np.random.default_rng(0), shape, dtype)
    (found,) = run(lambda x: [ops.reorg(x, stride)], [x], "host", monkeypatch)
    assert found.tobytes() == oracles.reorg(x, stride, "NCHW").tobytes()


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_open_sizes(layout, monkeypatch):
    x = ferrule.parameter("x", np.uint8, [{"N": "n", "C": 3, "H": "h", "W": "w"}[axis] for axis in layout])
    squares = ops.reorg(x, 2, layout)
    graph = ferrule.Graph([x], {"y": squares, "z": ops.concat_at(squares, squares[:1], x.shape[0] - 1)})
    program = compile_for(graph, "host", monkeypatch)
    for sizes in [(2, 3, 4, 6), (3, 3, 6, 300), (4, 3, 10, 134), (2, 3, 2, 2)]:
        array = any_bits(np.random.default_rng(0), [sizes["NCHW".index(axis)] for axis in layout], np.uint8)
        wanted, found = oracles.reorg(array, 2, layout), program.run({"x": array})
        np.testing.assert_array_equal(found["y"], wanted)
        np.testing.assert_array_equal(found["z"], [*wanted[:-1], wanted[0]])
    with pytest.raises(ShapeError, match="does not divide the height 5"):
        program.run({"x": np.zeros([(2, 3, 5, 6)["NCHW".index(axis)] for axis in layout], np.uint8)})


@pytest.mark.parametrize(
    ("shape", "stride", "result"), [((2, 1, 12, 10), 2, (2, 4, 6, 5)), ((2, 4, 12, 3), 3, (2, 36, 4, 1))]
)
def test_accepted_reorgs(shape, stride, result):
    assert ops.concat_at(value(result), ops.reorg(value(shape), stride), 0).shape == result


REJECTED = {
    "axis 1 differs": lambda: ops.concat_at(value((2, 10, 4, 3)), ops.reorg(value((2, 1, 12, 10)), 2), 0),
    "does not divide the width 10": lambda: ops.reorg(value((2, 1, 12, 10)), 4),
    "does not divide the height 12": lambda: ops.reorg(value((2, 12, 10, 1)), 5, "NHWC"),
    "float16 and float32 differ": lambda: ops.concat_at(
        value((2, 36, 4, 1), "e"), ops.reorg(value((2, 4, 12, 3)), 3), 0
    ),
    "must be 1 or more, not 0": lambda: ops.reorg(value((1, 1, 2, 2)), 0),
    "must be 1 or more, not -2": lambda: ops.reorg(value((1, 1, 2, 2)), -2),
    "whole number": lambda: ops.reorg(value((1, 1, 2, 2)), 1.5),
    "no layout": lambda: ops.reorg(value((1, 1, 2, 2)), 2, "CHWN"),
    "four axes": lambda: ops.reorg(value((1, 2, 2)), 2),
    "types float16 and float32": lambda: ops.concat_at(value((12, 3, 27, 16), "e"), value((6, 3, 27, 16)), 6),
    "axis 3 differs: 20 against 23": lambda: ops.concat_at(value((8, 4, 27, 20)), value((4, 4, 27, 23)), 4),
    "axis 2 differs: 26 against 27": lambda: ops.concat_at(value((7, 4, 26, 23)), value((4, 4, 27, 23)), 3),
    "axis 1 differs: 4 against 3": lambda: ops.concat([value((3, 4, 27, 23)), value((3, 3, 27, 23))]),
    "axis 0 differs": lambda: ops.concat_at(value((2, 6, 3, 4, 5)), value((3, 2, 3, 4, 5)), 0, axis=1),
    "at the offset 7 leave an axis of 12": lambda: ops.concat_at(value((12, 3)), value((6, 3)), 7),
    "at the offset -1": lambda: ops.concat_at(value((12, 3)), value((6, 3)), -1),
    "ranks 2 and 1": lambda: ops.concat_at(value((12, 3)), value((3,)), 0),
    "needs integers": lambda: ops.requantize(value((3,)), 1, 0, 2, 0),
    "8 or 16 bits": lambda: ops.requantize(value((3,), np.int32), 1, 0, 2, 0),
    "300 is not a uint8": lambda: ops.requantize(value((3,), np.uint8), 1, 0, 2, 300),
}


@pytest.mark.parametrize("message", REJECTED)
def test_rejected(message):
    with pytest.raises(ShapeError, match=message):
        REJECTED[message]()


@everywhere
def test_the_offset_is_added_before_rounding_and_other_batches_stay(target, monkeypatch):
    part, whole = np.uint8([[0, 4, 9, 10, 11, 12, 13, 15, 255]]), np.full((3, 9), 77, np.uint8)

    def build(whole, part):
        onnx = ops.dequantize(part, ops.constant(0.25), ops.constant(10, np.uint8))
        return [
            *(ops.concat_at(whole, ops.requantize(part, 0.25, 10, scale, 3), 1) for scale in (0.5, 0.125)),
            ops.quantize(onnx, ops.constant(0.5), ops.constant(3, np.uint8)),
        ]

    joined, saturated, onnx = run(build, [whole, part], target, monkeypatch)
    assert joined.tolist() == [[77] * 9, [0, 0, 2, 3, 4, 4, 4, 6, 126], [77] * 9]
    assert saturated[1, -1] == 255
    assert onnx.tolist() == [[0, 0, 3, 3, 3, 4, 5, 5, 125]]


@everywhere
def test_requantizing_is_exact_near_ties(target, monkeypatch):
    x = np.tile(np.arange(-128, 128, dtype=np.int8), (400, 1))
    scale = np.random.default_rng(0).uniform(0.001, 1, (400, 1)).astype(np.float32)
    new_scale = scale * np.float32([[2], [6], [0.4], [10]] * 100)
    (found,) = run(lambda x: [ops.requantize(x, scale, -3, new_scale, 5)], [x], target, monkeypatch)
    np.testing.assert_array_equal(found, oracles.requantize(x, scale, -3, new_scale, 5))


@everywhere
@pytest.mark.parametrize(
    ("dtype", "shapes"),
    [*((dtype, SMALL_JOINS) for dtype in ("f", "e", "B", "b")), ("e", LARGE_JOINS[4:]), ("B", LARGE_JOINS[:4])],
)
def test_concatenation_shapes(dtype, shapes, target, monkeypatch):
    rng, is_quantized = np.random.default_rng(1), dtype in "Bb"
    cases = [((6, 3, 27, 16), 0, [6, 6])]
    for number, shape in enumerate(shapes):
        size = shape[axis := number % 2 * (number // 2 + 1) % 4]
        cases.append(
            (shape, axis, [size - rng.integers(size // 2 + 1) * rng.integers(2) for _ in range(rng.integers(2, 9))])
        )
    groups = [
        [rng.integers(0, 128, (*shape[:axis], size, *shape[axis + 1 :])).astype(dtype) for size in sizes]
        for shape, axis, sizes in cases
    ]
    zeros = rng.integers(0, 21, 9).tolist()

    def build(*inputs):
        inputs = iter(inputs)
        for shape, axis, sizes in cases:
            whole, offset = ops.full((*shape[:axis], sum(sizes), *shape[axis + 1 :]), 0, dtype), 0
            for size, zero in zip(sizes, zeros, strict=False):
                part = ops.requantize(next(inputs), 1 / 255, zero, 1 / 255, zeros[-1]) if is_quantized else next(inputs)
                whole, offset = ops.concat_at(whole, part, offset, axis), offset + size
            yield whole

    results = run(build, [array for group in groups for array in group], target, monkeypatch)
    for found, group, (_, axis, _) in zip(results, groups, cases, strict=True):
        if is_quantized:
            group = [oracles.requantize(x, 1 / 255, z, 1 / 255, zeros[-1]) for x, z in zip(group, zeros, strict=False)]
        np.testing.assert_array_equal(found, np.concatenate(group, axis), strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_overlapping_parts(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    wanted = whole = floats(9, 8)
    places = [(int(rng.integers(4)), int(rng.integers(4) == 0)) for _ in range(5)]
    parts = [floats(9, 8, seed=n + 1).take(range(rng.integers(6)), axis) for n, (_, axis) in enumerate(places)]
    for part, place in zip(parts, places, strict=True):
        wanted = oracles.concat_at(wanted, part, *place)

    def build(whole, *parts):
        for part, place in zip(parts, places, strict=True):
            whole = ops.concat_at(whole, part, *place)
        return [whole]

    np.testing.assert_array_equal(run(build, [whole, *parts], "host", monkeypatch)[0], wanted)


def filled_in_turns(*parts):
    whole = ops.full((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), 0, np.float32)
    for number in np.random.default_rng(0).permutation(len(parts)):
        whole = ops.concat_at(whole, parts[number], number * parts[0].shape[0])
    return whole


@pytest.mark.parametrize(
    ("build", "kernels"),
    [
        (lambda x: ops.reorg(x, 2), ["Pointwise"]),
        (lambda x: ops.reorg(x, 2, "NHWC"), ["Pointwise"]),
        (lambda x: ops.reorg(ops.exp(x), 2), ["Pointwise"]),
        (lambda x: ops.exp(ops.reorg(x, 2)), ["Pointwise"]),
        (lambda x: ops.exp(ops.reorg(x[..., :4], 2)), ["Pointwise"] * 2),  # One pass would have two-lane vectors.
        (lambda x: ops.concat([ops.reorg(y, 2, "NHWC") for y in (x, x[::-1])], 3), ["Pointwise"] * 2),
        (lambda x: filled_in_turns(*(ops.relu(x @ floats(32, 8, seed=seed)) for seed in range(4))), ["Gemm"] * 4),
    ],
)
def test_neighbours_absorb_the_copy(build, kernels, monkeypatch):
    x = floats(2, 4, 6, 32)
    program, feeds = program_for(lambda x: [build(x)], [x], "host", monkeypatch)
    assert kernels_of(program, feeds) == kernels
    assert difference(program.run(feeds)["y0"], run(lambda x: [build(x)], [x], "reference", monkeypatch)[0]) is None


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("window", "options"), [((1, 1), {}), ((2, 3), {"strides": (1, 2), "before": 1, "after": (0, 2)})]
)
def test_a_convolution_absorbs_a_reorg(window, options, layout):
    array, weights = floats(2, 6, 12, 18), floats(7, 54, *window, seed=1)
    wanted = oracles.conv(oracles.reorg(array, 3, "NCHW"), weights, **options).astype(np.float32)
    array = array.transpose(["NCHW".index(axis) for axis in layout])
    squares = ops.transpose(ops.reorg(x := value(array.shape), 3, layout), [layout.index(axis) for axis in "NCHW"])
    graph = ferrule.Graph([x], {"y": ops.conv(squares, ops.constant(weights), **options)})
    del squares
    rewrite(graph, [fold_reorg_into_conv])
    assert not any(isinstance(node.op, ops.Reorg) for node in graph.nodes())
    assert difference(ferrule.compile(graph).run({"x": array})["y"], wanted) is None
