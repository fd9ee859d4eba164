"""The CPU's kernels for training steps against NumPy, at sizes that take each of their paths."""

import numpy as np
import pytest
from support.autodiff.differences import assert_close
from support.kernels import kernels_of

import ferrule
from ferrule import ops
from ferrule.errors import IndexRangeError
from ferrule.ops.sparse import propagate


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setenv("FERRULE_GUARD", "1")


def compiled(function, *arrays, threads=2):
    inputs = [ferrule.parameter(str(n), array.dtype, [None] * array.ndim) for n, array in enumerate(arrays)]
    results = function(*inputs)
    program = ferrule.compile(ferrule.Graph(inputs, {f"y{n}": y for n, y in enumerate(results)}), threads=threads)
    return lambda *arrays: list(program.run({str(n): array for n, array in enumerate(arrays)}).values())


def draw(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(32, 784, 64), (9, 1201, 100), (20, 1600, 37), (1, 3000, 16), (13, 20, 96), (70, 2100, 5)],
)
def test_products_of_a_dense_layer(rows, depth, columns):
    def products(x, w, g):
        return [x @ w, g @ ops.transpose(w), ops.transpose(x) @ g]

    run = compiled(products, *draw((1, 1), (1, 1), (1, 1)))
    for count in (rows, rows + 3, 5 * rows + 1):  # The second call compiles for any number of rows.
        x, w, g = draw((count, depth), (depth, columns), (count, columns))
        assert_close(run(x, w, g), [x @ w, g @ w.T, x.T @ g], 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_transposes(dtype):
    run = compiled(lambda x, y: [ops.transpose(x, (2, 1, 0)) + y], *[np.zeros((1, 1, 1), dtype)] * 2)
    for shape in [(147, 2, 35), (32, 3, 48), (3, 2, 17), (20, 2, 2)]:
        x, y = ((100 * array).astype(dtype) for array in draw(shape, shape[::-1]))
        np.testing.assert_array_equal(run(x, y)[0], x.T + y)


def test_long_reductions_do_not_depend_on_the_threads():
    def reductions(x):
        return [ops.reduce_sum(x * x), ops.reduce_mean(x, (0, 1)), ops.reduce_max(x, (0, 2))]

    one, two = (compiled(reductions, *draw((1, 1, 1)), threads=threads) for threads in (1, 2))
    for shape in [(96, 200, 3), (37, 400, 3)]:
        (x,) = draw(shape)
        wide = x.astype(np.float64)
        assert_close(two(x), [(wide * wide).sum(), wide.mean((0, 1)), wide.max((0, 2))], 1e-5)
        assert all(map(np.array_equal, one(x), two(x)))


def test_messages_on_graphs_of_any_size():
    def layers(x, sources, targets, weights):
        return [propagate(ops.relu(propagate(x, sources, targets, weights)), targets, sources)]

    random, run = np.random.default_rng(0), None
    for vertices, edges, width in [(50, 200, 70), (700, 3000, 70), (9, 0, 70), (0, 0, 70), (1, 4, 70), (5, 9, 19)]:
        (x, weights), (sources, targets) = draw((vertices, width), edges), random.integers(0, vertices, (2, edges))
        run = run or compiled(layers, x, sources, targets, weights)
        first, second = np.zeros_like(x), np.zeros_like(x)
        np.add.at(first, targets, x[sources] * weights[:, None])
        np.add.at(second, sources, np.maximum(first, 0)[targets])
        assert_close(run(x, sources, targets, weights), [second], 1e-5)
    for ends in ((sources + 5, targets), (sources, targets - 10)):
        with pytest.raises(IndexRangeError, match="has 5 entries"):
            run(x, *ends, weights)


def test_an_update_is_one_pass():
    w, v, g = (ferrule.parameter(name, np.float32, (70, 61)) for name in "wvg")
    velocity = v * 0.5 - g * 0.25
    finite = ops.less(abs(ops.reduce_sum(g)), np.inf)
    outputs = {"new w": ops.where(finite, w + velocity, w), "new v": ops.where(finite, velocity, v)}
    program, feeds = (
        ferrule.compile(ferrule.Graph([w, v, g], outputs)),
        dict(zip("wvg", draw(*[(70, 61)] * 3), strict=True)),
    )
    expected = feeds["v"] * 0.5 - feeds["g"] * 0.25
    assert_close(program.run(feeds).values(), [feeds["w"] + expected, expected], 1e-6)
    assert kernels_of(program, feeds) == ["Reduction", "MultiOutputPointwise"]


@pytest.mark.parametrize("seed", range(12))
def test_results_that_read_one_another(seed):
    """Maps are joined only where no element is read before it is written."""
    random = np.random.default_rng(seed)
    choices = [(random.integers(5), *random.integers(0, 2 + n, 2)) for n in range(8)]
    shown = random.choice(np.arange(2, 10), 4, replace=False)

    def values(a, b):
        made = [a, b]
        for kind, i, j in choices:
            x, y = made[i], made[j]
            made.append([x + y, x * 0.5 - y, x + y[::-1], x - y[-1], abs(x) + y][kind])
        return [made[index] for index in shown]

    arrays = draw(5000, 5000)
    assert_close(compiled(values, *arrays)(*arrays), values(*arrays), 1e-6)
