"""ND4J's ops against NumPy on the way in, and ferrule's ops against their oracles on the way out and back."""

import math
import warnings

import numpy as np
import pytest
from support.comparing import difference
from support.models import model_bytes
from support.op_rows.rows import FAMILIES
from support.samediff.sketches import Sketch, floats

import ferrule
from ferrule import ops
from ferrule.autodiff import stop_gradient
from ferrule.errors import UnsupportedError
from ferrule.formats.samediff.naming import LOGIC, numbered_ops
from ferrule.formats.samediff.operations import ENTRIES

X, Y, CUBE, IMAGE = floats(3, 4), floats(4, seed=1), floats(2, 3, 4), floats(2, 4, 6, 3)
UNIT = np.abs(np.tanh(X))
N, M = np.array([7, -7, 6, -1], np.int32), np.array([2, 2, -4, 3], np.int32)
HALVES = np.array([-2.5, -0.5, 0.49999997, 0.5, 1.5], np.float32)
ODD = np.array([0, np.inf, np.nan], np.float32)
erf = np.vectorize(math.erf)


def ints(*values):
    return np.array(values, np.int32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def windows(x, size, stride=1):
    """Of an NHWC image: [n, h, w, c, size, size]."""
    return np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]


def padded(x, before, after, value=0):
    return np.pad(x, [(0, 0), (before, after), (before, after), (0, 0)], constant_values=value)


def standardized(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def scattered(function, x, index, updates):
    function.at(result := x.copy(), index, updates)
    return result


# The op, its inputs, its arguments, and what it gives.
W, VOLUME = floats(2, 2, 3, 5), floats(1, 2, 3, 3, 3)
CONVOLVED = np.einsum("nhwcij,ijco->nhwo", windows(padded(IMAGE, 0, 1), 2), W)
BLOCKS = IMAGE.reshape(2, 2, 2, 3, 2, 3)
BATCHED, DEEP = BLOCKS.transpose(2, 4, 0, 1, 3, 5).reshape(8, 2, 3, 3), BLOCKS.swapaxes(2, 3).reshape(2, 2, 3, 12)
NUMPY = "sqrt exp expm1 log log1p sin cos tan sinh cosh tanh abs sign square reciprocal floor ceil"
ROWS = [
    *[(name, [UNIT], {}, getattr(np, name)(UNIT)) for name in NUMPY.split()],
    *[(f"a{name}", [UNIT], {}, getattr(np, f"arc{name}")(UNIT)) for name in ("sin", "cos", "tan", "sinh", "tanh")],
    *[(name, [ODD], {}, getattr(np, name)(ODD)) for name in ("isnan", "isinf", "isfinite")],
    *[(name, [X, Y], {}, getattr(np, name)(X, Y)) for name in ("add", "subtract", "multiply", "divide", "fmod")],
    *[(name, [N, M], {}, getattr(np, name)(N, M)) for name in ("maximum", "minimum", "less", "less_equal")],
    *[(name, [N, M], {}, getattr(np, name)(N, M)) for name in ("greater", "greater_equal")],
    *[(f"bitwise_{n}", [N, M], {}, getattr(np, f"bitwise_{n}")(N, M)) for n in ("and", "or", "xor")],
    *[(f"boolean_{n}", [N > 0, M > 0], {}, getattr(np, f"logical_{n}")(N > 0, M > 0)) for n in ("and", "or", "xor")],
    *[(f"reduce_{n}", [CUBE], {"i": (0, -1)}, getattr(CUBE, n)((0, 2))) for n in ("sum", "prod", "max", "min", "mean")],
    ("acosh", [1 + UNIT], {}, np.arccosh(1 + UNIT)),
    ("rsqrt", [UNIT], {}, UNIT**-0.5),
    ("sigmoid", [X], {}, sigmoid(X)),
    ("logsigmoid", [X], {}, np.log(sigmoid(X))),
    ("erf", [X], {}, erf(X)),
    ("erfc", [X], {}, 1 - erf(X)),
    ("softplus", [X], {}, np.logaddexp(X, 0)),
    ("softsign", [X], {}, X / (1 + abs(X))),
    ("selu", [X], {}, 1.050701 * np.where(X > 0, X, 1.6732632 * np.expm1(X))),
    ("mish", [X], {}, X * np.tanh(np.logaddexp(X, 0))),
    ("hardsigmoid", [4 * X], {}, np.clip(0.8 * X + 0.5, 0, 1)),
    ("hardtanh", [X], {}, np.clip(X, -1, 1)),
    ("rectifiedtanh", [X], {}, np.maximum(np.tanh(X), 0)),
    ("swish", [X], {}, X * sigmoid(X)),
    ("gelu", [X], {}, X * sigmoid(1.702 * X)),
    ("precise_gelu", [X], {}, X / 2 * (1 + np.tanh(0.7978846 * (X + (0.044715 * X) ** 3)))),
    ((10, 39), [X], {"scalar": np.array(0.5)}, np.maximum(X, 0.5)),
    ((10, 5), [X], {"scalar": np.array(2.0)}, 2 - X),
    ("relu6", [9 * X], {}, np.clip(9 * X, 0, 6)),
    ("lrelu", [X], {"t": (0.3,)}, np.maximum(X, 0.3 * X)),
    ("elu", [X], {}, np.where(X > 0, X, np.expm1(X))),
    ("round", [HALVES], {}, [-3, -1, 0, 1, 2]),
    ("rint", [HALVES], {}, [-2, 0, 0, 0, 2]),
    ("cube", [N], {}, N**3),
    ("oneminus", [X], {}, 1 - X),
    ("zeros_as", [X], {}, 0 * X),
    ("ones_as", [X], {}, X**0),
    ("reversedivide", [X, Y], {}, Y / X),
    ("squaredsubtract", [X, Y], {}, (X - Y) ** 2),
    ("floordiv", [N, M], {}, N // M),
    ("floordiv", [X, Y], {}, X // Y),
    ("truncatediv", [X, Y], {}, np.trunc(X / Y)),
    ("add", [N, np.float64(0.5)], {"types": (10,)}, [7, -6, 6, 0]),
    ("not_equals", [N, np.float32(6)], {}, N != 6),
    ("clipbyvalue", [X], {"t": (-0.5, 0.25)}, np.clip(X, -0.5, 0.25)),
    ("mergeadd", [X, X, UNIT], {}, 2 * X + UNIT),
    ("mergeavg", [X, UNIT], {}, (X + UNIT) / 2),
    ("mergemax", [X, UNIT], {}, np.maximum(X, UNIT)),
    ("select", [N[:3] > 0, X, UNIT], {}, [X[0], UNIT[1], X[2]]),
    ("Where", [X > 0], {}, np.argwhere(X > 0)),
    ((6, 0), [CUBE, ints(1)], {"b": (True, True)}, CUBE.sum(1, keepdims=True)),
    ((5, 2), [X], {"dimensions": (1,)}, abs(X).sum(1)),
    ((5, 3), [X], {"dimensions": (2**31 - 1,)}, np.linalg.norm(X)),
    ((5, 4), [X], {"dimensions": (0,)}, abs(X).max(0)),
    ((5, 7), [X], {"dimensions": (0,)}, (X * X).sum(0)),
    ((7, 0), [X > 0], {"dimensions": (0,)}, (X > 0).sum(0)),
    ((9, 0), [CUBE], {"dimensions": (1, 2)}, CUBE.reshape(2, -1).argmax(1)),
    ("argmin", [CUBE, ints(1)], {}, CUBE.argmin(1)),
    ("cumsum", [X], {"i": (1, 1, 1)}, X[:, ::-1].cumsum(1)[:, ::-1] - X),
    ("top_k", [X], {"i": (2,), "b": (True,)}, -np.sort(-X)[:, :2]),
    ("top_k", [N, np.int32(3)], {"i": (0,)}, [7, 6, -1]),
    ("size", [CUBE], {}, 24),
    ("rank", [CUBE], {}, 3),
    ("shape_of", [CUBE], {}, [2, 3, 4]),
    ("assign", [X, Y], {}, [Y] * 3),
    ("fill", [ints(2, 1), np.float32(3)], {}, [[3], [3]]),
    ("range", [], {"i": (5, 0, -2)}, [5, 3, 1]),
    ("lin_space", [np.float32(1), np.float32(2), np.int32(3)], {}, [1, 1.5, 2]),
    ("reshape", [CUBE], {"i": (-102, 6, -1)}, CUBE.reshape(6, 4, order="F")),
    ("transpose", [CUBE], {}, CUBE.T),
    ("expand_dims", [X], {"i": (-1,)}, X[..., None]),
    ("squeeze", [X[:1, None]], {"i": (1,)}, X[:1]),
    ("tile", [X, ints(2, 3)], {}, np.tile(X, (2, 3))),
    ("unstack", [CUBE], {"i": (1,)}, CUBE[:, 0]),
    ("concat", [X, UNIT, np.int32(1)], {"b": (True,)}, np.hstack([X, UNIT])),
    ("split_v", [X, ints(-1, 1), np.int32(1)], {}, X[:, :3]),
    ("slice", [X, ints(1, 1), ints(-1, 2)], {}, X[1:, 1:3]),
    (
        "strided_slice",
        [CUBE, ints(-1, 0, 0, 2), ints(0, 0, 0, 0), ints(1, 1, 1, -1)],
        {"i": (0, 2, 8, 4, 1)},
        CUBE[-1, ..., None, 2::-1],
    ),
    *[
        ("pad", [X, ints((1, 2), (0, 2))], {"i": (number,)}, np.pad(X, ((1, 2), (0, 2)), mode))
        for number, mode in enumerate(["constant", "reflect", "symmetric"])
    ],
    ("space_to_depth", [IMAGE], {"i": (2, 1)}, DEEP),
    ("depth_to_space", [DEEP], {"i": (2, 1)}, IMAGE),
    ("space_to_batch", [IMAGE, ints((0, 0), (0, 0))], {"i": (2,)}, BATCHED),
    ("batch_to_space_nd", [BATCHED, ints(2, 2), ints((1, 0), (0, 2))], {}, IMAGE[:, 1:, :4]),
    ("gather", [X], {"i": (1, 3, 0)}, X[:, [3, 0]]),
    ("scatter_nd_add", [X, ints((1,), (1,)), X[:2]], {}, scattered(np.add, X, [1, 1], X[:2])),
    ("onehot", [ints(2, -1, 0)], {"i": (-1, 3), "t": (5, 1)}, [[1, 1, 5], [1, 1, 1], [5, 1, 1]]),
    ("matrix_diag_part", [CUBE], {}, CUBE.diagonal(0, 1, 2)),
    ("listdiff", [N, ints(6, 7)], {}, [-7, -1]),
    ("dynamic_partition", [X, ints(0, 1, 0)], {"i": (2,)}, X[::2]),
    ("dynamic_stitch", [ints(2, 0), ints(1), X[:2], X[2:]], {}, X[[1, 2, 0]]),
    ("matmul", [X, UNIT], {"i": (1, 0, 1), "t": (2.0, 0.0)}, 2 * (X.T @ UNIT).T),
    ("tensordot", [CUBE, X], {"i": (2, 2, 1, 2, 1, 0)}, np.tensordot(CUBE, X, ([2, 1], [1, 0]))),
    ("biasadd", [CUBE, Y[:3]], {"b": (True,)}, CUBE + Y[:3, None]),
    ("relu_layer", [X, X.T, Y[:3]], {}, np.maximum(X @ X.T + Y[:3], 0)),
    ("log_softmax", [X], {"i": (0,)}, X - np.log(np.exp(X).sum(0))),
    ("batchnorm", [X, Y, UNIT[0], X[0]], {"i": (0, 1, 1), "t": (0.1,)}, (X - Y) / np.sqrt(UNIT[0] + 0.1) + X[0]),
    ("layer_norm", [X, Y, UNIT[0]], {"i": (1,)}, standardized(X) * Y + UNIT[0]),
    ("conv2d", [IMAGE, W, Y[:1].repeat(5)], {"i": (2, 2, 1, 1, 0, 0, 1, 1, 1, 1)}, CONVOLVED + Y[0]),
    ("conv2d", [IMAGE, W.transpose(3, 0, 1, 2)], {"i": (2, 2, 1, 1, 0, 0, 1, 1, 1, 1, 2)}, CONVOLVED),
    (
        "depthwise_conv2d",
        [IMAGE, W],
        {"i": (2, 2, 2, 2, 0, 0, 1, 1, 0, 1)},
        np.einsum("nhwcij,ijcm->nhwcm", windows(IMAGE, 2, 2), W).reshape(2, 2, 3, 15),
    ),
    ("maxpool2d", [IMAGE], {"i": (3, 3, 1, 1, 1, 1, 1, 1, 0, 0, 1)}, windows(padded(IMAGE, 1, 1, -99), 3).max((4, 5))),
    (
        "avgpool2d",
        [IMAGE],
        {"i": (2, 2, 1, 1, 0, 0, 1, 1, 1, 0, 1)},
        np.nanmean(windows(padded(IMAGE, 0, 1, np.nan), 2), (4, 5)),
    ),
    (
        "maxpool3dnew",
        [VOLUME],
        {"i": (3, 3, 3, 1, 1, 1, 0, 0, 0, 1, 1, 1, 0, 0, 0)},
        VOLUME.max((2, 3, 4), keepdims=True),
    ),
]


@pytest.mark.parametrize(("op", "inputs", "arguments", "wanted"), ROWS, ids=[str(row[0]) for row in ROWS])
def test_reading(op, inputs, arguments, wanted, tmp_path):
    """With inputs of unknown rank the op is put off, and is then written as it was read."""
    for device, is_ranked in (("reference", True), ("cpu", False)):
        s = Sketch()
        fed = [s.placeholder(f"x{n}", x.dtype, x.shape if is_ranked else None) for n, x in enumerate(inputs)]
        s.op(op, *fed, name="y", **arguments)
        graph = ferrule.load(s.bytes())
        if not is_ranked:
            ferrule.save(graph, tmp_path / "model.fb")
            graph = ferrule.load(tmp_path / "model.fb")
        found = ferrule.compile(graph, device).run({f"x{n}": x for n, x in enumerate(inputs)})["y"]
        assert found.shape == np.shape(wanted)
        np.testing.assert_allclose(found, wanted, 1e-4, 1e-5)


@pytest.mark.parametrize("is_legacy", [False, True])
def test_every_numbered_op_has_an_entry(is_legacy):
    assert {name for (family, _), name in numbered_ops(is_legacy).items() if family != LOGIC} <= ENTRIES.keys()


REFUSED = ("ArgSort of floats", "a running m", "Pool that sums", "no element type", "with the window")


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_writing(family, tmp_path):
    rows = [row for row in family() if all(array.size < 5000 for array in row.arrays)]
    for row in rows[:: 1 + len(rows) // 100]:
        inputs = [ferrule.parameter(f"x{n}", x.dtype, x.shape) for n, x in enumerate(row.arrays)]
        operands = [ops.constant(row.arrays[n]) if n in row.constants else x for n, x in enumerate(inputs)]
        try:
            ferrule.save(ferrule.Graph(inputs, {"y": row.build(*operands)}), tmp_path / "model.fb")
        except UnsupportedError as error:
            assert any(words in str(error) for words in REFUSED), row.label
            continue
        program = ferrule.compile(ferrule.load(tmp_path / "model.fb"), "reference")
        found = program.run({f"x{n}": x for n, x in enumerate(row.arrays)})["y"]
        with warnings.catch_warnings(action="ignore"):
            wanted = np.asarray(row.oracle(*row.arrays)).astype(found.dtype)
        assert difference(found, wanted, "sum", slack=4) is None, row.label


def test_open_sizes_are_written_as_arithmetic(tmp_path):
    x, y = ferrule.parameter("x", np.float32, ["n", "m"]), ferrule.parameter("y", np.float32, [None])
    halves = ops.reshape(x + y, [-1])[1::2]
    ferrule.save(ferrule.Graph([x, y], {"z": halves[::-1][:5]}), tmp_path / "model.fb")
    program = ferrule.compile(ferrule.load(tmp_path / "model.fb"))
    for a, b in [(X, Y), (X[:1, :3], Y[:1]), (X[:, :1], Y[:3])]:
        np.testing.assert_equal(program.run({"x": a, "y": b})["z"], (a + b).ravel()[1::2][::-1][:5])


def test_ops_that_samediff_lacks_are_refused_together(tmp_path):
    data = model_bytes("g (float[2,2] x, string[1] s) => (float d, string[1] t) { d = Det(x) t = StringNormalizer(s) }")
    (tmp_path / "model.fb").write_bytes(b"old")
    with pytest.raises(UnsupportedError, match=r"(?s)no form for.*Det.*StringNormalizer"):
        ferrule.save(ferrule.load(data), tmp_path / "model.fb")
    assert (tmp_path / "model.fb").read_bytes() == b"old"


def test_a_stopped_gradient_stays_stopped(tmp_path):
    x = ferrule.parameter("x", np.float32, X.shape)
    ferrule.save(ferrule.Graph([x], {"y": x * stop_gradient(x)}), tmp_path / "model.fb")
    backward = ferrule.grad(ferrule.load(tmp_path / "model.fb"))
    np.testing.assert_equal(ferrule.compile(backward, "reference").run({"x": X})["d_x"], X)


def test_weights_in_an_early_release_s_order_are_refused():
    sketch = Sketch()
    sketch.op("conv2d", floats(1, 3, 8, 8), floats(5, 3, 3, 3), i=(3, 3, 1, 1, 0, 0, 1, 1, 0, 0))
    with pytest.raises(ferrule.FerruleError, match=r"the window is \[3, 3\].*\[5, 3\]"):
        sketch.run()
