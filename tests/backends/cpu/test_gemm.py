"""Gemms at sizes that reach every way of blocking, in every arithmetic, against NumPy in float64 or int64."""

import ml_dtypes
import numpy as np
import pytest
from support.comparing import compile_for, difference
from support.gemm import convolved, extremes
from support.kernels import kernels_of
from support.models import floats

import ferrule
from ferrule import ops
from ferrule.backends.cpu.kernels.gemm.amx import gives_right_answers
from ferrule.llvm.target import current_target
from ferrule.ops.quantization import BlockProduct

on_each_target = pytest.mark.parametrize("target", ["host", "avx2", "avx512-shaped", "neon-shaped", "amx-shaped"])


def program_for(build, dtype, shape, target, monkeypatch):
    x = ferrule.parameter("x", dtype, shape)
    return compile_for(ferrule.Graph([x], {"y": build(x)}), target, monkeypatch)


def kernels(program, x):
    return set(kernels_of(program, {"x": x}))


@on_each_target
@pytest.mark.parametrize(("depth", "columns"), [(2203, 70), (390, 333)])
@pytest.mark.parametrize("exact_in", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_deep_and_wide_matrices(depth, columns, exact_in, target, monkeypatch):
    weights = floats(depth, columns).astype(exact_in).astype(np.float32)
    program = program_for(lambda x: ops.relu(x @ weights + 1), np.float32, ["rows", depth], target, monkeypatch)
    for rows in (50, 1, 301, 7, 13):
        x = floats(rows, depth, seed=rows)
        assert difference(program.run({"x": x})["y"], np.maximum(x @ np.float64(weights) + 1, 0).astype("f")) is None
    narrowed = "" if exact_in is np.float32 else f" {np.dtype(exact_in).name}"
    assert f"Gemm{narrowed}" in kernels(program, x)


def test_narrowing_changes_no_bit(monkeypatch):
    weights = floats(300, 640).astype(ml_dtypes.bfloat16).astype(np.float32)
    spoilt, x = weights.copy(), floats(1, 300)
    spoilt[-1, -1] = np.nextafter(spoilt[-1, -1], np.float32(9))
    narrow, wide = (
        program_for(lambda x, w=w: x @ w, np.float32, x.shape, "host", monkeypatch) for w in (weights, spoilt)
    )
    assert (kernels(narrow, x), kernels(wide, x)) == ({"Gemm bfloat16"}, {"Gemm"})
    np.testing.assert_array_equal(narrow.run({"x": x})["y"][:, :-1], wide.run({"x": x})["y"][:, :-1])


@on_each_target
@pytest.mark.parametrize(("channels", "stride", "side"), [(130, 2, 9), (2100, 1, 3), (20, 1, 13)])
def test_deep_convolutions(channels, stride, side, target, monkeypatch):
    x, weights = floats(2, channels, side, side), floats(70, channels, 3, 3, seed=1)
    conv = lambda x: ops.conv(x, ops.constant(weights), strides=stride, before=1, after=1)  # noqa: E731
    found = program_for(conv, np.float32, x.shape, target, monkeypatch).run({"x": x})["y"]
    assert difference(found, convolved(np.float64(x), weights, stride, 1).astype("f")) is None


@on_each_target
@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 0), (np.uint8, 131), (np.int8, -7)])
def test_integer_products_are_exact(dtype, zero, target, monkeypatch):
    def centered(x):
        return ops.cast(x, np.int32) - zero

    matrix = extremes(np.int8, 203, 45).astype(np.int32)
    program = program_for(lambda x: centered(x) @ matrix, dtype, ["rows", 203], target, monkeypatch)
    for rows in (1, 40, 100, 3):
        x = extremes(dtype, rows, 203)
        np.testing.assert_array_equal(program.run({"x": x})["y"], (np.int64(x) - zero) @ matrix)
    expected = "AmxGemm int8" if target == "amx-shaped" else ("Gemm int", "AmxGemm int")
    assert any(name.startswith(expected) for name in kernels(program, x))

    for channels in (3, 22):
        x, weights = extremes(dtype, 2, channels, 9, 8), extremes(np.int8, 35, channels, 3, 3).astype(np.int32)
        conv = ops.Conv((2, 2), (1, 1), (1, 1), (1, 1))
        program = program_for(
            lambda x, c=conv, w=weights: c(centered(x), ops.constant(w)), dtype, x.shape, target, monkeypatch
        )
        np.testing.assert_array_equal(program.run({"x": x})["y"], convolved(np.int64(x) - zero, weights, 2, 1))


@on_each_target
@pytest.mark.parametrize(("bits", "block", "depth"), [(4, 32, 1400), (4, 128, 128), (8, 16, 50), (2, 16, 64)])
def test_block_quantized_weights_stay_packed(bits, block, depth, target, monkeypatch):
    rng, shape = np.random.default_rng(0), (75, -(-depth // block))
    codes, zeros = (rng.integers(0, 1 << bits, size, np.uint8) for size in ((*shape, block), shape))
    packed = np.packbits(np.unpackbits(codes[..., None], -1, bits, "little").reshape(*shape, -1), -1, "little")
    scales = floats(*shape)
    weights = ((np.float64(codes) - zeros[..., None]) * scales[..., None]).reshape(75, -1)[:, :depth]
    operands = [ops.constant(array) for array in (packed, scales, zeros)]
    program = program_for(lambda x: BlockProduct(bits)(x, *operands), np.float32, ["n", depth], target, monkeypatch)
    for rows in (1, 20, 5, 33):
        x = floats(rows, depth)
        assert difference(program.run({"x": x})["y"], (x @ weights.T).astype("f")) is None
    assert f"Gemm {bits}-bit" in kernels(program, x)


@pytest.mark.parametrize("target", ["avx512-shaped", "amx-shaped", "host"])
def test_half_precision_rounds_the_operands_and_nothing_else(target, monkeypatch):
    if target != "host":
        monkeypatch.setenv("FERRULE_TARGET", target)
    elif not current_target().has("avx512bf16"):
        pytest.skip("this processor has no bfloat16 instructions")
    monkeypatch.setenv("FERRULE_GUARD", "1")  # This also fills scratch memory with what is not zero.
    weights, array, x = floats(77, 50), floats(41, 77, seed=1), ferrule.parameter("x", np.float32, (41, 77))
    graph = ferrule.Graph([x], {"y": x @ weights})
    half, full = (ferrule.compile(graph, precision=name).run({"x": array})["y"] for name in ("half", "full"))
    rounded = [each.astype(ml_dtypes.bfloat16).astype(np.float64) for each in (array, weights)]
    assert difference(half, (rounded[0] @ rounded[1]).astype("f")) is None
    assert difference(full, array @ weights) is None
    assert difference(half, full) is not None


def test_the_check_of_the_matrix_unit(monkeypatch):
    monkeypatch.setenv("FERRULE_TARGET", "amx-shaped")
    assert gives_right_answers.__wrapped__(current_target())
    monkeypatch.setattr("ferrule.backends.cpu.kernels.gemm.amx._COLUMNS", 4)
    assert not gives_right_answers.__wrapped__(current_target())


@on_each_target
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_quantizing_rounds_ties_to_even_and_saturates(dtype, target, monkeypatch):
    x = np.float32([*np.arange(-700, 700) * 0.25, np.inf, -np.inf, 1e30, -1e30, 1e5, np.nan])
    scale, zero, limits = ops.constant(0.5), ops.constant(3, dtype), np.iinfo(dtype)
    found = program_for(lambda x: ops.quantize(x, scale, zero), np.float32, x.shape, target, monkeypatch).run({"x": x})
    wanted = np.clip(np.rint(x[:-1] * 2) + 3, limits.min, limits.max)
    np.testing.assert_array_equal(found["y"], np.array([*wanted, limits.min], dtype))


def test_requantizing_a_sum_differs_only_at_ties(monkeypatch):
    def add(x):
        real = [ops.dequantize(x[i], ops.constant(s), ops.constant(z, np.uint8)) for i, s, z in terms]
        return ops.quantize(real[0] + real[1] + 0.3, ops.constant(0.047), ops.constant(9, np.uint8))

    terms, x = [(0, 0.031, 120), (1, 0.017, 3)], np.indices((256, 256)).astype(np.uint8)
    exact = np.clip((sum((np.float64(x[i]) - z) * s for i, s, z in terms) + 0.3) / 0.047 + 9, 0, 255)
    found = program_for(add, np.uint8, x.shape, "host", monkeypatch).run({"x": x})["y"]
    assert np.abs(found - exact).max() <= 0.5001
