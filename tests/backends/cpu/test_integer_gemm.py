"""Integer GEMMs are exact on every target, whichever instructions the weights allow."""

import numpy as np
import pytest
from support.comparing import compile_for
from support.gemm import assert_rounds_only_the_rows
from support.kernels import kernels_of
from support.models import model_bytes

import ferrule

TARGETS = ["host", "avx2", "avx512", "generic", "neon-shaped"]


def extreme_bytes(rng, *shape):
    return rng.choice(np.uint8([255, 255, 255, 0, 17]), shape)


def assert_exact(graph, target, monkeypatch, **feeds):
    program = compile_for(graph, target, monkeypatch, threads=2)
    np.testing.assert_array_equal(program.run(feeds)["y"], ferrule.compile(graph, "reference").run(feeds)["y"])
    return kernels_of(program, feeds)


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize(
    ("node", "x", "w"),
    [
        ("MatMulInteger(x, w, zero)", (23, 301), (301, 70)),
        ("MatMulInteger(x, w, zero)", (40, 9000), (9000, 33)),
        ("ConvInteger<pads = [1, 1, 1, 1]>(x, w, zero)", (2, 34, 7, 9), (40, 34, 3, 3)),
        ("ConvInteger<pads = [2, 2, 2, 2]>(x, w, zero)", (1, 6, 12, 9), (70, 6, 5, 5)),
    ],
)
def test_pairs_of_weights_that_would_saturate(node, x, w, target, monkeypatch):
    rng = np.random.default_rng(0)
    weights = np.where(rng.random(w) < 0.001, rng.choice([127, -128], w), rng.integers(-64, 65, w)).astype(np.int8)
    inputs = ", ".join(["n", *map(str, x[1:])])
    graph = ferrule.load(model_bytes(f"g (uint8[{inputs}] x) => (y) {{ y = {node} }}", w=weights, zero=np.uint8(3)))
    assert "Gemm int8" in assert_exact(graph, target, monkeypatch, x=extreme_bytes(rng, *x))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("node", ["MatMulInteger", "ConvInteger<pads = [1, 0, 1, 2], strides = [2, 1]>"])
def test_unsigned_weights_with_a_zero_point(node, target, monkeypatch):
    rng = np.random.default_rng(1)
    weights = rng.integers(256, size=(9, 20) if node == "MatMulInteger" else (20, 5, 3, 3), dtype=np.uint8)
    text = f"g (uint8[n, 5, 6, 9] x, uint8 zero) => (y) {{ y = {node}(x, w, zero, other) }}"
    graph = ferrule.load(model_bytes(text, w=weights, other=np.uint8(40)))
    assert_exact(graph, target, monkeypatch, x=extreme_bytes(rng, 2, 5, 6, 9), zero=np.uint8(201))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("kind", "sizes"), [("uint8", "k, n"), ("int8", "k, n"), ("uint8", "37, 70")])
def test_a_product_of_two_inputs(kind, sizes, target, monkeypatch):
    rng = np.random.default_rng(2)
    text = f"g (uint8[2, m, k] a, {kind}[2, {sizes}] b, uint8 p, {kind} q) => (y) {{ y = MatMulInteger(a, b, p, q) }}"
    feeds = {"a": extreme_bytes(rng, 2, 13, 37), "b": rng.integers(256, size=(2, 37, 70)).astype(kind)}
    kernels = assert_exact(
        ferrule.load(model_bytes(text)), target, monkeypatch, **feeds, p=np.uint8(9), q=np.array(99, kind)
    )
    assert {"Gemm int8", "Gemm int16"} & set(kernels)


@pytest.mark.parametrize("target", ["host", "avx2", "avx512", "avx512-shaped"])
@pytest.mark.parametrize(
    ("bits", "block", "depth", "has_zeros"),
    [(4, 32, 1400, False), (4, 128, 128, True), (8, 16, 50, True), (8, 64, 192, False), (2, 16, 64, True)],
)
def test_block_quantized_weights_on_integers(bits, block, depth, has_zeros, target, monkeypatch):
    program = assert_rounds_only_the_rows(bits, block, depth, has_zeros, target, monkeypatch)
    assert f"Gemm {bits}-bit by int8" in kernels_of(program, {"x": np.ones((1, depth), np.float32)})
