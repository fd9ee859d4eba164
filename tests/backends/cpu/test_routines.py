"""Sorting, selection, suppression and trees in generated code, against their NumPy definitions."""

import numpy as np
import pytest
from support.comparing import compile_for, difference
from support.models import model_bytes
from support.onnx_ops.machine_learning import one_node

import ferrule
from ferrule import ops
from ferrule.errors import RunError
from ferrule.formats.onnx.forest import AGGREGATES, MEMBER, Forest
from ferrule.ir import TensorType
from ferrule.ops.host_ops import on_host

on_each_target = pytest.mark.parametrize("target", ["host", "avx2", "generic", "neon-shaped"])
EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45, 3e38, 0.1, 1, 2, 3, -1, -2.5]


def assert_compiled_and_right(graph, target, monkeypatch, feed_sets, judged="exact"):
    program, reference = compile_for(graph, target, monkeypatch, threads=2), ferrule.compile(graph, "reference")
    for feeds in feed_sets:
        wanted = reference.run(feeds)
        for name, found in program.run(feeds).items():
            assert not (problem := difference(found, wanted[name], judged)), f"{name}: {problem}"
    assert program.host_ops == []


def with_edges(rng, shape, dtype):
    if np.dtype(dtype).kind != "f":
        limits = np.iinfo(dtype)
        wide = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        return np.where(
            rng.random(shape) < 0.5, wide, rng.choice(np.array([limits.min, limits.max, 0, 1], dtype), shape)
        )
    with np.errstate(over="ignore"):
        return np.where(rng.random(shape) < 0.7, rng.standard_normal(shape), rng.choice(EDGES, shape)).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        *(("float32", target) for target in ("host", "avx2", "generic", "neon-shaped")),
        *((dtype, "host") for dtype in ("float16", "float64", "int8", "uint16", "int32", "int64", "uint64")),
    ],
)
def test_top_k(dtype, target, monkeypatch):
    x, like = ferrule.parameter("x", dtype, ["rows", "width"]), ferrule.parameter("like", np.uint8, ["k"])
    results = {f"{down}": ops.arg_sort(x, 1, like.shape[0], down) for down in (False, True)}
    rng, feeds = np.random.default_rng(0), []
    for width in (0, 1, 7, 47, 48, 65, 600, 3000):
        for k in {0, min(1, width), min(5, width), min(17, width), width // 3, width}:
            rows = with_edges(rng, (3, width), dtype)
            rows[1].sort()
            feeds.append({"x": rows, "like": np.zeros(k, np.uint8)})
    assert_compiled_and_right(ferrule.Graph([x, like], results), target, monkeypatch, feeds)


@pytest.mark.parametrize("kind", ["float", "int64", "uint8", "bool"])
@pytest.mark.parametrize("settings", ["sorted = 1", "sorted = 0", "axis = 0", "axis = 1, sorted = 0"])
def test_unique(kind, settings, monkeypatch):
    graph = ferrule.load(model_bytes(f"g ({kind}[a, b] x) => (y, i, j, n) {{ y, i, j, n = Unique<{settings}>(x) }}"))
    rng, values = np.random.default_rng(1), EDGES[:6] if kind == "float" else [0, 1, 100, 200]
    dtype = graph.inputs["x"].dtype
    feeds = [{"x": rng.choice(values, shape).astype(dtype)} for shape in ((0, 2), (1, 1), (300, 2), (3, 70))]
    assert_compiled_and_right(graph, "host", monkeypatch, feeds)


@on_each_target
def test_non_zero(target, monkeypatch):
    graph, rng = ferrule.load(model_bytes("g (float[a, b] x) => (y) { y = NonZero(x) }")), np.random.default_rng(2)
    shapes = [(0, 3), (1, 1), (8, 8), (5, 77)]
    feeds = [{"x": np.float32(rng.random(shape) < share)} for shape in shapes for share in (0, 0.1, 1)]
    assert_compiled_and_right(graph, target, monkeypatch, feeds)


@on_each_target
@pytest.mark.parametrize("rest", ["limit, overlap", "limit, overlap, least", "forty, overlap, least"])
def test_suppression(rest, target, monkeypatch):
    inputs = "float[i, n, 4] boxes, float[i, c, n] scores, int64 limit, float overlap, float least"
    text = f"g ({inputs}) => (y) <int64 forty = {{40}}> {{ y = NonMaxSuppression(boxes, scores, {rest}) }}"
    graph, rng, feeds = ferrule.load(model_bytes(text)), np.random.default_rng(3), []
    for count, limit, overlap in [(0, 5, 0.5), (1, 0, 0.5), (30, -1, 0.5), (30, 3, 0), (333, 2**62, 0.3), (99, 60, 1)]:
        boxes = rng.integers(0, 30, (2, count, 4)).astype(np.float32)
        boxes[:, ::17] = with_edges(rng, boxes[:, ::17].shape, np.float32)
        settings = {"limit": np.array(limit), "overlap": np.float32(overlap), "least": np.float32(-0.5)}
        feeds.append({"boxes": boxes, "scores": with_edges(rng, (2, 3, count), np.float32), **settings})
    assert_compiled_and_right(graph, target, monkeypatch, feeds)
    with pytest.raises(RunError, match="between 0 and 1"):
        ferrule.compile(graph).run(feeds[-1] | {"overlap": np.float32(1.5)})


def test_determinants(monkeypatch):
    graph, rng = ferrule.load(model_bytes("g (double[b, n, n] x) => (y) { y = Det(x) }")), np.random.default_rng(4)
    matrices = [rng.standard_normal((3, n, n)) for n in (0, 1, 2, 8, 9, 40)]
    matrices += [np.zeros((1, 3, 3)), np.diag([1e200, 1e200, 1e-200, -1e-200])[None], np.eye(5)[None, ::-1]]
    assert_compiled_and_right(graph, "host", monkeypatch, [{"x": x.copy()} for x in matrices], "sum")


def random_forest(rng, targets, aggregate):
    """Branches of every mode that share subtrees, with thresholds that inputs meet exactly."""
    branches, leaves = 120, 30
    children = np.stack([rng.integers(np.arange(branches) + 1, branches + 1) for _ in range(2)], 1)
    children = np.where(
        (children >= branches) | (rng.random(children.shape) < 0.2),
        ~rng.integers(leaves, size=children.shape),
        children,
    )
    features, modes = rng.integers(3, size=branches), rng.integers(MEMBER + 1, size=branches).astype(np.uint8)
    for link in range(0, branches - 3, 10):  # A set as exporters spell it.
        modes[link : link + 3], features[link : link + 3] = [4, rng.choice([4, MEMBER]), 4], features[link]
        children[link : link + 3, 1], children[link : link + 2, 0] = children[link + 2, 1], [link + 1, link + 2]
    owners = np.flatnonzero(modes == MEMBER).repeat(4)
    members = owners + 1j * rng.choice([0, 1, 2, 3, -1, 0.1, -2.5], owners.size)
    voters = np.arange(leaves) if targets == 1 else rng.integers(leaves, size=2 * leaves)
    votes = voters, rng.integers(targets, size=voters.size), rng.integers(-9, 9, voters.size) / 4
    tests = features, modes, rng.choice([*EDGES, 1e300, float(np.float32(0.1))], branches), rng.random(branches) < 0.5
    return Forest(np.array([0, 10, 20, -3, *range(1, 8)]), *tests, children, *votes, targets, aggregate, members)


@pytest.mark.parametrize("seed", range(16))
def test_random_forests(seed, monkeypatch):
    rng, dtype = np.random.default_rng(seed), ["float32", "float64", "int32", "float32"][seed // 4]
    forest = random_forest(rng, targets := 1 + 2 * (seed % 3 > 0), AGGREGATES[seed % 4])
    x = ferrule.parameter("x", dtype, ["rows", 3])
    types = [TensorType(np.dtype(kind), (x.shape[0], targets)) for kind in (np.float64, bool)]
    scores, voted = on_host("Trees", forest.predict, [x], *types)
    values = EDGES if "float" in dtype else [-(2**31), 2**31 - 1, -3, -2, -1, 0, 1, 2, 3]
    feeds = [{"x": rng.choice(values, (rows, 3)).astype(dtype)} for rows in (0, 1, 700)]
    graph = ferrule.Graph([x], {"scores": scores, "voted": voted})
    assert_compiled_and_right(graph, ["host", "avx2", "neon-shaped"][seed % 3], monkeypatch, feeds)


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize(("trees", "mixed"), [(450, False), (901, False), (901, True)])
def test_large_forests_with_a_target_to_a_tree(trees, mixed, aggregate, monkeypatch):
    rng, leaves = np.random.default_rng(trees), np.arange(2 * trees)
    tests = rng.integers(3, size=trees), np.zeros(trees, np.uint8), rng.random(trees), rng.random(trees) < 0.5
    targets = leaves // 2 % 3
    targets[-1] = 3 if mixed else targets[-1]  # Only some rows then vote for the last target.
    votes = leaves, targets, rng.integers(-9, 9, leaves.size) / 4
    forest = Forest(np.arange(trees), *tests, ~leaves.reshape(-1, 2), *votes, 3 + mixed, aggregate)
    x = ferrule.parameter("x", np.float32, ["rows", 3])
    types = [TensorType(np.dtype(kind), (x.shape[0], 3 + mixed)) for kind in (np.float64, bool)]
    graph = ferrule.Graph([x], dict(zip("sv", on_host("Trees", forest.predict, [x], *types), strict=True)))
    assert_compiled_and_right(graph, "host", monkeypatch, [{"x": rng.random((n, 3), np.float32)} for n in (0, 1, 150)])


@pytest.mark.parametrize(
    "keys",
    [
        {"keys_int64s": [5, -3, 0, 9]},
        {"keys_int64s": [-(2**63), 2**63 - 1, 0, 9]},
        {"keys_floats": [np.nan, -0.0, 5.0, np.inf]},
    ],
)
def test_look_up(keys, monkeypatch):
    numbers = [*next(iter(keys.values())), 0, 1, -4, 10, 4096]
    x = np.array(numbers * 200, np.int64 if "keys_int64s" in keys else np.float32)
    graph = ferrule.load(one_node("LabelEncoder", x, values_int64s=[7, 8, 9, 10], **keys))
    assert_compiled_and_right(graph, "host", monkeypatch, [{"x": x}])
