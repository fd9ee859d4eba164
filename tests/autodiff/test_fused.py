"""Gradients that have rules or kernels of their own, against those of the same function spelt out in float64."""

import numpy as np
import pytest
from support.autodiff.differences import assert_close
from support.kernels import kernels_of

import ferrule
from ferrule import autodiff, ops
from ferrule.ops.layers import MaskedAttention
from ferrule.ops.training import BatchNormalize, CrossEntropy, Swish, Variance


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setenv("FERRULE_GUARD", "1")


def draw(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(np.float32) for shape in shapes]


def differentiated(function, shapes, dtype, device):
    """The last input is the seed."""
    *inputs, seed = values = [ferrule.parameter(str(n), dtype, shape) for n, shape in enumerate(shapes)]
    results = [y := function(*inputs), *autodiff.gradients(y, inputs, seed)]
    return ferrule.compile(ferrule.Graph(values, {f"y{n}": each for n, each in enumerate(results)}), device)


def compare(whole, spelt_out, shapes, sizes=({},), device="cpu"):
    """Returns the kernels. Each of `sizes` gives values to the names in `shapes`."""
    program, oracle = (
        differentiated(whole, shapes, "float32", device),
        differentiated(spelt_out, shapes, "f8", "reference"),
    )
    for values in sizes:
        arrays = draw(*([values.get(size, size) for size in shape] for shape in shapes))
        feeds = {str(n): array for n, array in enumerate(arrays)}
        expected = oracle.run({name: array.astype(np.float64) for name, array in feeds.items()})
        assert_close(list(program.run(feeds).values()), list(expected.values()), 2e-5)
    return kernels_of(program, feeds) if device == "cpu" else []


def attention_pair(mask):
    def parts(q, k):
        keys, queries = ops.iota(k.shape[-2]), ops.iota(q.shape[-2])[:, None]
        # With "hidden", the first query sees no key at all.
        visible = {"causal": ops.less_equal(keys, queries), "hidden": ops.less(keys, queries)}.get(
            mask, ops.less(keys, 5)
        )
        return visible, ops.where(visible, ops.constant(0, q.dtype), -1e38 if mask == "hidden" else -1e9)

    def whole(q, k, v):
        op = (MaskedAttention if mask == "hidden" else ops.Attention)(0.3)
        return op(q, k, v, *([parts(q, k)[1]] if mask else []))

    def spelt_out(q, k, v):
        scores, (visible, bias) = q @ ops.move_axis(k, -1, -2) * 0.3, parts(q, k)
        scores = ops.where(visible, scores, bias) if mask == "hidden" else scores + bias if mask else scores
        return ops.softmax(scores) @ v

    return whole, spelt_out


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "mask", "device"),
    [
        (64, 64, 32, 32, "causal", "cpu"),
        (70, 13, 5, 80, "padding", "cpu"),
        (17, 101, 16, 3, "hidden", "cpu"),
        (1, 1, 8, 8, None, "cpu"),
        (7, 9, 4, 3, "hidden", "reference"),
    ],
)
def test_attention(queries, keys, depth, width, mask, device):
    shapes = [(2, 3, queries, depth), (2, 1, keys, depth), (2, 1, keys, width), (2, 3, queries, width)]
    kernels = compare(*attention_pair(mask), shapes, device=device)
    assert device != "cpu" or kernels.count("AttentionBackward") == 1


def test_attention_of_any_length():
    sizes = [{"q": q, "k": k} for q, k in [(33, 7), (1, 50), (0, 4), (97, 1), (5, 2)]]
    shapes = [(2, "q", 16), (2, "k", 16), (2, "k", 16), (2, "q", 16)]
    assert "AttentionBackward" in compare(*attention_pair("causal"), shapes, sizes)


def test_the_memory_of_attention_grows_with_the_length_and_not_its_square():
    program, held = differentiated(attention_pair(None)[0], [(1, "n", 16)] * 4, "float32", "cpu"), []
    for length in (512, 2048):
        program.run(dict(zip("0123", draw(*[(1, length, 16)] * 4), strict=True)))
        held.append(program.statistics["working_bytes"])
    assert held[1] <= 4 * held[0] + (1 << 21) and held[1] < 2048 * 2048


def test_a_learnt_mask():
    def spelt_out(q, k, v, bias):
        return ops.softmax(q @ ops.transpose(k) * 0.5 + bias) @ v

    shapes = [(3, 4), (5, 4), (5, 2), (3, 5), (3, 2)]
    compare(lambda q, k, v, bias: ops.attention(q, k, v, 0.5, bias), spelt_out, shapes, device="reference")


@pytest.mark.parametrize(("centered", "axes"), [(True, (2,)), (False, (2,)), (True, (1, 2)), (True, (1,))])
def test_norms(centered, axes):
    def spelt_out(x):
        x = x - ops.reduce_mean(x, axes, keep=True) if centered else x
        return x / ops.sqrt(ops.reduce_mean(x * x, axes, keep=True) + 1e-3)

    sizes = [{"n": 67}, {"n": 5}]
    kernels = compare(lambda x: ops.normalize(x, axes, 1e-3, centered), spelt_out, [(3, 4, "n")] * 2, sizes)
    assert ("NormBackward" in kernels) == (2 in axes)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(approximate):
    compare(lambda x: ops.gelu(x * 3, approximate), lambda x: ops.Gelu(approximate).decompose(x * 3), [(50,)] * 2)


@pytest.mark.parametrize("inputs", [1, 2])
def test_swish(inputs):
    compare(Swish(), lambda x, factor=1: x / (1 + ops.exp(-x)) * factor, [(50,)] * (inputs + 1))


def test_cross_entropy():
    labels = np.array([[0], [36], [7]])

    def spelt_out(x):
        return -ops.take_along_axis(ops.log(ops.softmax(x * 5)), ops.constant(labels), -1)

    compare(lambda x: CrossEntropy()(x * 5, ops.constant(labels)), spelt_out, [(3, 37), (3, 1)])


def test_batch_norm():
    def whole(x, scale, bias):
        mean = ops.reduce_mean(x, (0, 2), keep=True)
        return BatchNormalize()(x, mean, scale / ops.sqrt(Variance((0, 2))(x, mean) + 1e-5), bias)

    def spelt_out(x, scale, bias):
        x = x - ops.reduce_mean(x, (0, 2), keep=True)
        return x / ops.sqrt(ops.reduce_mean(x * x, (0, 2), keep=True) + 1e-5) * scale + bias

    compare(whole, spelt_out, [(4, 19, 3), (1, 19, 1), (1, 19, 1), (4, 19, 3)])


@pytest.mark.parametrize(
    ("shape", "before", "after", "sizes"),
    [
        ((2, 64, 8, 12), (1, 1), (1, 1), [{}]),
        ((3, 96, 9, 7), (0, 2), (1, 0), [{}]),
        (("n", 64, "h", "w"), (1, 1), (1, 1), [{"n": 1, "h": 7, "w": 9}, {"n": 2, "h": 1, "w": 4}]),
    ],
)
def test_winograd_with_weights_that_change(shape, before, after, sizes):
    def convolution(x, w):
        return ops.conv(x, w * 0.05, before=before, after=after)

    x, w = (ferrule.parameter("", "float32", each) for each in (shape, (64, shape[1], 3, 3)))
    result = [size if isinstance(size, int) else str(size) for size in convolution(x, w).shape]
    kernels = compare(convolution, convolution, [shape, w.shape, result], sizes)
    assert "Winograd" in kernels and "PatchTransform" in kernels and "ConvBackwardWeights" not in kernels


@pytest.mark.parametrize("seed", range(6))
def test_a_transposed_convolution_by_phases(seed):
    random = np.random.default_rng(seed)
    strides, window = (2, int(random.integers(1, 4))), random.integers(1, 5, 2).tolist()
    before, after = (tuple(random.integers(-2, 3, 2).tolist()) for _ in range(2))
    arrays = dict(zip("xw", draw((2, 3, 4, 5), (3, 17, *window)), strict=True))
    x, w = (ferrule.parameter(name, "float32", array.shape) for name, array in arrays.items())
    graph = ferrule.Graph([x, w], {"y": ops.ConvTranspose(strides, (1, 1), before, after)(x, w)})
    assert_close(*(ferrule.compile(graph, device).run(arrays).values() for device in ("cpu", "reference")), 1e-5)
