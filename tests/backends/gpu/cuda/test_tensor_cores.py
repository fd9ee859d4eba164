"""Whole numbers make sums exact, so these products must be equal to NumPy's and not merely near."""

import re

import numpy as np
import pytest
from support.comparing import difference
from support.cuda.running import AMPERE, REAL, TURING, graph_of, is_real, on, relative_error, sample
from support.kernels import kernels_of, steps_of, uses

import ferrule
from ferrule import ops
from ferrule.backends.gpu.cuda import device
from ferrule.backends.gpu.cuda.tensor_cores import gemm
from ferrule.errors import IndexRangeError, RunError, UnsupportedError
from ferrule.ir.types import BFLOAT16, FLOAT16, FLOAT32
from ferrule.ops.elementwise import FUNCTIONS
from ferrule.ops.recurrence import recur


@pytest.fixture
def trusted(card, monkeypatch):
    """A stand-in need not be checked for every test."""
    if not is_real(card):
        monkeypatch.setattr(device, "verify", lambda *_: None)


def whole(*shape, dtype=FLOAT16):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def assert_exact(graph, feeds, **options):
    program = ferrule.compile(graph, "cuda", **options)
    np.testing.assert_array_equal(
        program.run(feeds)["y"], ferrule.compile(graph, "reference").run(feeds)["y"], strict=True
    )
    assert any(name.startswith("Tensor") for name in kernels_of(program, feeds))


@on(TURING, AMPERE, REAL)
@pytest.mark.parametrize("tile", gemm.TILES, ids=lambda tile: "-".join(map(str, tile)))
def test_every_tile(tile, card, trusted, monkeypatch):
    monkeypatch.setattr(gemm, "TILES", [tile])
    rows, terms, columns = tile.height + 3, tile.depth * (tile.stages + 1) + 8, tile.width + 8
    assert_exact(*graph_of(lambda a, b, c: a @ b + c, whole(rows, terms), whole(terms, columns), whole(columns)))
    assert is_real(card) or card.bank_conflicts == 0


PRODUCTS = {
    "odd sizes": (ops.matmul, (5, 3), (3, 7)),
    "one term": (ops.matmul, (4, 1), (1, 1)),
    "broadcast batches": (ops.matmul, (2, 1, 5, 16), (3, 16, 8)),
    "rows in several axes": (lambda a: a @ ops.constant(whole(24, 9)), (2, 3, 5, 24)),
    "transposed": (lambda a, b: ops.transpose(ops.transpose(a) @ ops.transpose(b)), (16, 24), (8, 16)),
    "misaligned operands": (lambda a, b: a[:, 1:17] @ ops.transpose(b[::-1, 8:24]), (5, 24), (8, 24)),
    "misaligned epilogue": (lambda a, b, c: a @ b + c[1:17], (5, 8), (8, 16), (17,)),
    "concatenated": (lambda a, b: ops.concat([a[:, :3], a @ b, a[:, :5]], 1), (5, 8), (8, 16)),
    "stem": (lambda x: ops.conv(x, ops.constant(whole(8, 3, 7, 7)), strides=2, before=3, after=3), (2, 3, 9, 8)),
    "dilated": (
        lambda x, w: ops.conv(x, w, dilations=(2, 1), before=(0, 2), after=(3, 0)),
        (1, 16, 6, 5),
        (5, 16, 2, 3),
    ),
    "grouped": (lambda x, w: ops.conv(x, w, groups=3, after=1), (2, 24, 7), (6, 8, 2)),
    "three axes": (lambda x, w: ops.conv(x, w, before=1), (1, 4, 3, 4, 3), (8, 4, 2, 2, 2)),
    "in a loop": (lambda h, xs: recur(lambda s, x: [x[1:] @ s * 0.25], [h], [xs])[0], (8, 8), (2, 9, 8)),
}


@on(AMPERE, REAL)
@pytest.mark.parametrize("name", PRODUCTS)
def test_layouts(name, trusted):
    function, *shapes = PRODUCTS[name]
    # In full precision a loop's state stays float32.
    precision = "half" if name == "in a loop" else "full"
    assert_exact(*graph_of(function, *(whole(*shape) for shape in shapes)), precision=precision)


@on(AMPERE, REAL)
@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32])
def test_every_function_as_an_epilogue(dtype, card, trusted):
    """There they are computed on vectors, which no other GPU kernel does."""
    names = [name for name, function in FUNCTIONS.items() if "f" in function.kinds and function.arity < 3]
    for name in sample(names, 4, card):
        arrays = whole(5, 8, dtype=dtype), whole(8, 16, dtype=dtype) / 8, whole(5, 16, dtype=dtype)
        function, arity = ops.Elementwise(name), FUNCTIONS[name].arity
        graph, feeds = graph_of(lambda a, b, c, f=function, n=arity: f(*(a @ b, c)[:n]), *arrays)
        found, wanted = (ferrule.compile(graph, each, precision="half").run(feeds)["y"] for each in ("cuda", "cpu"))
        assert difference(found, wanted) is None, name


def test_an_aligned_epilogue_moves_16_bytes_at_once(stand_in, monkeypatch):
    monkeypatch.setattr(device, "verify", lambda *_: None)
    assert_exact(*graph_of(lambda a, c: a @ ops.constant(whole(8, 16)) + c, whole(5, 8), whole(5, 16)))
    assert "ld.global.v4.b32" in stand_in.kernels[-1] and "st.global.v4.b32" in stand_in.kernels[-1]


@on(AMPERE, REAL)
def test_sizes_may_be_open_on_every_axis(trusted):
    a, b = ferrule.parameter("a", FLOAT16, ["m", "k"]), ferrule.parameter("b", FLOAT16, ["k", "n"])
    program = ferrule.compile(ferrule.Graph([a, b], {"y": a @ b}), "cuda", shapes={"a": ("m", "k"), "b": ("k", "n")})
    for m, k, n in [(3, 5, 7), (70, 136, 64), (2, 0, 3), (0, 4, 2), (9, 2, 65)]:
        np.testing.assert_array_equal(program.run({"a": whole(m, k), "b": whole(k, n)})["y"], whole(m, k) @ whole(k, n))


@on(TURING, AMPERE, REAL)
def test_bfloat16_uses_tensor_cores_from_sm_80_on(card):
    graph, feeds = graph_of(ops.matmul, whole(5, 24, dtype=BFLOAT16), whole(24, 8, dtype=BFLOAT16))
    program = ferrule.compile(graph, "cuda")
    np.testing.assert_array_equal(program.run(feeds)["y"].astype(FLOAT32), whole(5, 24) @ whole(24, 8))
    assert uses("TensorCoreGemm", steps_of(program, feeds)) == (card.capability >= (8, 0))


@on(AMPERE, REAL)
def test_float32_is_rounded_only_on_request_and_only_if_the_weights_fit(trusted):
    x = np.full((4, 8), 1 + 2.0**-20, FLOAT32)
    for scale, precision, wanted in [(1, "full", x), (1, "half", np.ones_like(x)), (2**17, "half", x * 2**17)]:
        graph, feeds = graph_of(lambda a, s=scale: a @ ops.constant(np.eye(8, dtype="f")[::-1] * s), x)
        np.testing.assert_array_equal(ferrule.compile(graph, "cuda", precision=precision).run(feeds)["y"], wanted)


@on(AMPERE, REAL)
def test_a_bad_index_in_an_epilogue_is_an_error(trusted):
    arrays = whole(40, 8), whole(8, 16), whole(6, 16), np.arange(40) % 6
    graph, feeds = graph_of(lambda a, b, table, rows: a @ b + ops.take(table, rows), *arrays)
    with pytest.raises(IndexRangeError, match="got index 6"):
        ferrule.compile(graph, "cuda").run(feeds | {"x3": np.arange(40) % 7})
    assert_exact(graph, feeds)


@on(TURING, AMPERE, REAL)
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "mask"),
    [(1, 1, 1, 1, None), (70, 128, 32, 32, (1, 128)), (17, 100, 128, 128, (17, 100)), (5, 67, 44, 75, (5, 1))],
)
def test_attention(queries, keys, depth, width, mask, card, trusted):
    rng = np.random.default_rng(0)
    shapes = [(2, 2, queries, depth), (2, 1, keys, depth), (2, 1, keys, width), *[mask] * bool(mask)]
    arrays = [rng.standard_normal(shape).astype(FLOAT16) for shape in shapes]
    if mask and mask[1] > 70:
        arrays[3][:, :70] = -np.inf  # Whole blocks of keys.
    graph, feeds = graph_of(lambda q, k, v, *m: ops.attention(q, k, v, depth**-0.5, *m), *arrays)
    program = ferrule.compile(graph, "cuda")
    assert relative_error(program.run(feeds)["y"], ferrule.compile(graph, "reference").run(feeds)["y"]) < 2e-3
    assert "TensorAttention" in kernels_of(program, feeds)
    assert is_real(card) or card.bank_conflicts == 0


@on(AMPERE, REAL)
def test_attention_over_any_number_of_keys(trusted):
    q, k = ferrule.parameter("q", FLOAT16, ["m", 16]), ferrule.parameter("k", FLOAT16, ["n", 16])
    graph = ferrule.Graph([q, k], {"y": ops.attention(q, k, k, 0.25)})
    program = ferrule.compile(graph, "cuda", shapes={"q": ("m", 16), "k": ("n", 16)})
    for m, n in [(3, 64), (65, 130), (2, 0), (2, 2)]:
        feeds = {"q": whole(m, 16), "k": whole(n, 16)}
        assert difference(program.run(feeds)["y"], ferrule.compile(graph, "reference").run(feeds)["y"]) is None


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [(r"(ldmatrix\S+\s+\{)(%\w+), (%\w+)", r"\1\3, \2", "matrix product"), (r"\.trans\.", ".", "attention")],
)
def test_a_card_that_gets_known_results_wrong_is_refused(old, new, culprit, stand_in):
    stand_in.edit = lambda ptx: re.sub(old, new, ptx)
    graph, feeds = graph_of(ops.matmul, whole(5, 8), whole(8, 8))
    for _ in range(2):
        with pytest.raises(UnsupportedError, match=f"known float16 {culprit} came out wrong"):
            ferrule.compile(graph, "cuda").run(feeds)
    graph, feeds = graph_of(ops.matmul, whole(5, 8, dtype=FLOAT32), whole(8, 8, dtype=FLOAT32))
    np.testing.assert_array_equal(ferrule.compile(graph, "cuda").run(feeds)["y"], feeds["x0"] @ feeds["x1"])


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (r"bar\.sync\s+0;", "", "a race|yet to fill"),
        (r"bar\.warp\.sync\s+-1;", "", "a race"),
        (r"wait_group [1-9]", "wait_group 9", "yet to fill"),
        (r"(cp\.async\.cg\S+ \S+ \[%\w+)", r"\1+8", "misaligned"),
        (r"(cp\.async\.cg\S+ \S+ \[%\w+)", r"\1+1048576", "outside every allocation"),
    ],
)
def test_the_stand_in_notices_a_broken_kernel(old, new, fault, stand_in):
    stand_in.edit = lambda ptx: re.sub(old, new, ptx)
    graph, feeds = graph_of(ops.matmul, whole(5, 8), whole(8, 8))
    with pytest.raises(RunError, match="cuStreamSynchronize"):
        ferrule.compile(graph, "cuda").run(feeds)
    assert re.search(fault, stand_in.faults[0].splitlines()[-1])
    stand_in.faults.clear()
