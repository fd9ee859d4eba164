"""AArch64 code, executed: networks on several threads, and each of NEON's kinds of product."""

import re

import ml_dtypes
import numpy as np
import pytest
from support.arm import emulator
from support.arm.emulator import arm_target, on_arm
from support.comparing import compile_for, difference
from support.gemm import assert_rounds_only_the_rows, convolved, extremes
from support.models import floats

import ferrule
from ferrule import ops
from ferrule.codegen import runner, scheduler
from ferrule.errors import IndexRangeError
from ferrule.llvm import jit

on_each_processor = pytest.mark.parametrize("target", on_arm())
on_one_processor = pytest.mark.parametrize("target", on_arm("neoverse-n1"))


def weights(*shape):
    return ops.constant(floats(*shape, seed=sum(shape)) / np.float32(np.prod(shape[1:]) ** 0.5))


def convolutional_network():
    x = ferrule.parameter("x", np.float32, (2, 3, 40, 40))
    stem = ops.relu(ops.conv(x, weights(24, 3, 3, 3), strides=2, before=1, after=1))
    block = ops.relu(ops.conv(stem, weights(24, 24, 3, 3), before=1, after=1) + stem)
    block = ops.conv(ops.conv(block, weights(24, 1, 3, 3), groups=24), weights(50, 24, 1, 1))
    features = ops.reduce_mean(ops.pool("maximum", block, 2, strides=2), (2, 3))
    return ferrule.Graph([x], {"y": ops.softmax(ops.reshape(features, (2, 50)) @ weights(50, 10))}), [floats(*x.shape)]


def transformer():
    tokens = ferrule.parameter("x", np.int64, ("count",))
    x, count = ops.take(weights(100, 64), tokens), tokens.shape[0]
    for _ in range(2):
        heads = ops.transpose(ops.reshape(ops.normalize(x) @ weights(64, 192), (count, 3, 4, 16)), (1, 2, 0, 3))
        mixed = ops.attention(heads[0], heads[1], heads[2], 0.25)
        x = x + ops.reshape(ops.transpose(mixed, (1, 0, 2)), (count, 64)) @ weights(64, 64)
        x = x + ops.gelu(ops.normalize(x) @ weights(64, 256)) @ weights(256, 64)
    return ferrule.Graph([tokens], {"y": x}), [np.arange(count) * 7 % 100 for count in (37, 90)]


@on_each_processor
@pytest.mark.parametrize("network", [convolutional_network, transformer])
def test_networks_on_threads(network, target, monkeypatch):
    graph, arrays = network()
    emulator.members.clear()
    program, reference = compile_for(graph, target, monkeypatch, threads=4), ferrule.compile(graph, "reference")
    for x in arrays:
        assert difference(program.run({"x": x})["y"], reference.run({"x": x})["y"]) is None
    assert len(emulator.members) >= len(arrays) and max(emulator.members) > 1


@on_one_processor
def test_a_failed_check_on_a_worker_is_reported(target, monkeypatch):
    x = ferrule.parameter("x", np.int64, (4000,))
    program = compile_for(ferrule.Graph([x], {"y": ops.take(weights(9, 64), x)}), target, monkeypatch, threads=4)
    with pytest.raises(IndexRangeError, match="77"):
        program.run({"x": np.int64([0] * 3990 + [77] * 10)})


@on_each_processor
@pytest.mark.parametrize("depth", [200, 203])
@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 131), (np.int8, -7)])
def test_integer_products_are_exact(dtype, zero, depth, target, monkeypatch):
    matrix, taps = extremes(np.int8, depth, 45), extremes(np.int8, 35, depth // 25 + depth % 2, 3, 3)
    arrays = {"tall": (23, depth), "row": (1, depth), "image": (2, taps.shape[1], 9, 8)}
    arrays = {name: extremes(dtype, *shape) for name, shape in arrays.items()}
    inputs = [ferrule.parameter(name, dtype, array.shape) for name, array in arrays.items()]
    tall, row, image = (ops.cast(x, np.int32) - zero for x in inputs)
    windows = ops.conv(image, ops.constant(np.int32(taps)), strides=2, before=1, after=1)
    graph = ferrule.Graph(inputs, {"a": tall @ np.int32(matrix), "b": row @ np.int32(matrix), "c": windows})
    found = compile_for(graph, target, monkeypatch).run(arrays)
    tall, row, image = (np.int64(array) - zero for array in arrays.values())
    np.testing.assert_array_equal(found["a"], tall @ matrix)
    np.testing.assert_array_equal(found["b"], row @ matrix)
    np.testing.assert_array_equal(found["c"], convolved(image, taps, 2, 1))


@pytest.mark.parametrize("target", on_arm("neoverse-v1"))
@pytest.mark.parametrize("depth", [76, 77])
def test_half_precision_rounds_the_operands_and_nothing_else(depth, target, monkeypatch):
    matrix, array, x = floats(depth, 50), floats(41, depth, seed=1), ferrule.parameter("x", np.float32, (41, depth))
    found = compile_for(ferrule.Graph([x], {"y": x @ matrix}), target, monkeypatch, precision="half").run({"x": array})
    rounded = [each.astype(ml_dtypes.bfloat16).astype(np.float64) for each in (array, matrix)]
    assert difference(found["y"], (rounded[0] @ rounded[1]).astype("f")) is None
    assert difference(found["y"], array @ matrix) is not None


@on_one_processor
@pytest.mark.parametrize("exact_in", [np.float16, ml_dtypes.bfloat16])
def test_narrow_weights(exact_in, target, monkeypatch):
    matrix, x = floats(2203, 70).astype(exact_in).astype(np.float32), ferrule.parameter("x", np.float32, ("rows", 2203))
    program = compile_for(ferrule.Graph([x], {"y": x @ matrix}), target, monkeypatch)
    for rows in (7, 33):
        array = floats(rows, 2203)
        assert difference(program.run({"x": array})["y"], (array @ np.float64(matrix)).astype("f")) is None


@pytest.mark.parametrize(
    ("processor", "update"), [("cortex-a53", "ldaxr stlxr"), ("neoverse-n1", "casal swpal ldaddal")]
)
def test_the_pool_orders_its_memory(processor, update):
    """An emulator on x86 keeps a stronger order than Arm does, so here the instructions themselves are checked."""
    target = arm_target(processor)
    for text in (scheduler.worker(target), runner.runner(target)):
        atomics = r"\t(ld\w*xr|st\w*xr|ldar|ldapr|cas\w*|swp\w*|ldadd\w*|stadd\w*)\t"
        assert set(re.findall(atomics, jit.assembly(text, target))) == {"ldar", *update.split()}


@on_each_processor
@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (8, True)])
def test_block_quantized_weights_on_integers(bits, has_zeros, target, monkeypatch):
    assert_rounds_only_the_rows(bits, 32, 100, has_zeros, target, monkeypatch)


@on_one_processor
def test_a_table_of_bytes(target, monkeypatch):
    x, scale, zero = (
        ferrule.parameter("x", np.uint8, (300,)),
        ops.constant(0.02, np.float32),
        ops.constant(np.uint8(99)),
    )
    graph = ferrule.Graph([x], {"y": ops.quantize(ops.tanh(ops.dequantize(x, scale, zero)), scale, zero)})
    feeds = {"x": np.arange(300).astype(np.uint8)}
    wanted = ferrule.compile(graph, "reference").run(feeds)["y"]
    np.testing.assert_array_equal(compile_for(graph, target, monkeypatch).run(feeds)["y"], wanted)
