"""What one long-lived program meets from request to request."""

import pickle

import numpy as np
import onnxruntime
import pytest
from support.dense_service import DENSE, WIDTH, assert_right
from support.models import floats, model_bytes

import ferrule
from ferrule import errors


@pytest.fixture(scope="module", params=["cpu", "reference"])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def dense(device):
    return ferrule.compile(ferrule.load(DENSE), device)


class Foreign:
    """Another library's tensor, which offers DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        pytest.param(np.asfortranarray, id="column-major"),
        pytest.param(lambda x: np.repeat(x, 2, axis=1)[:, ::2], id="strided"),
        pytest.param(lambda x: x[::-1].copy()[::-1], id="reversed"),
        pytest.param(lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape), id="read-only"),
        pytest.param(lambda x: x.astype(x.dtype.newbyteorder()), id="byte-swapped"),
        pytest.param(unaligned, id="unaligned"),
        pytest.param(lambda x: np.append(np.float32(0), x)[1:].reshape(x.shape), id="off the vector boundary"),
        pytest.param(lambda x: x.view(np.recarray), id="subclass"),
        pytest.param(memoryview, id="buffer"),
        pytest.param(Foreign, id="DLPack"),
        pytest.param(lambda x: Foreign(np.asfortranarray(x)), id="strided DLPack"),
    ],
)
def test_any_array_is_a_feed(dense, disguise):
    x = floats(5, WIDTH)
    assert_right(dense.run({"x": disguise(x)})["y"], x)
    assert np.array_equal(x, floats(5, WIDTH))


def test_a_program_pickles(dense):
    x = floats(5, WIDTH)
    assert np.array_equal(dense.run({"x": x})["y"], pickle.loads(pickle.dumps(dense)).run({"x": x})["y"])


def test_results_belong_to_the_caller(device):
    text = """g (float[4] x) => (float[4] same, float[2,2] view, float[4] stored, float[4] a, float[4] b, float[2,2] c,
                                 int64[1] size, float[4] folded) <int64[2] square = {2, 2}>
    { same = Identity(x) view = Reshape(x, square) stored = Identity(w) a = Add(x, w) b = Add(x, w)
      c = Reshape(a, square) size = Shape(x) folded = Neg(w) }"""
    program, x = ferrule.compile(ferrule.load(model_bytes(text, w=floats(4, seed=1))), device), floats(4)
    first = list(program.run({"x": x}).values())
    kept = [result.copy() for result in first]
    later = list(program.run({"x": x + 1}).values())
    arrays = [x, *first, *later]
    assert not any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index])
    np.testing.assert_equal(first, kept)
    for result in first + later:
        result[...] = 7
    np.testing.assert_equal(list(program.run({"x": x}).values()), kept)


FRAGILE = model_bytes(
    """g (float[n,3] x, int64[k] rows, int64[2] shape, int32[k] divisors) => (float[?,?] y, int32[k] quotients)
    <int32 twelve = {12}> { picked = Gather(x, rows) y = Reshape(picked, shape) quotients = Div(twelve, divisors) }"""
)
GOOD = {"x": floats(4, 3), "rows": np.array([3, -4]), "shape": np.array([3, 2]), "divisors": np.int32([4, -5])}


@pytest.fixture(scope="module")
def fragile(device):
    return ferrule.compile(ferrule.load(FRAGILE), device)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"row": GOOD["rows"]}, errors.FeedError, "did you mean 'rows'"),
        ({"x": np.float64(GOOD["x"])}, errors.FeedError, "'x' must be float32"),
        ({"x": None}, errors.FeedError, "'x'"),
        ({"x": "text"}, errors.FeedError, "'x'"),
        ({"x": [[1, 2, 3], [4]]}, errors.FeedError, "'x'"),
        ({"rows": [0.5, 1]}, errors.FeedError, "'rows' must be int64"),
        ({"x": floats(12)}, errors.FeedError, "'x'.*rank 1"),
        ({"x": floats(4, 5)}, errors.FeedError, "'x'.*axis 1 has size 5"),
        ({"rows": np.array([0, 4])}, errors.IndexRangeError, "Gather.*index 4.*4 entries"),
        ({"rows": np.array([-5, 0])}, errors.IndexRangeError, "index -5"),
        ({"rows": np.array([0, 1 << 62])}, errors.IndexRangeError, f"index {1 << 62}"),
        ({"x": floats(0, 3)}, errors.FerruleError, "Gather"),
        ({"shape": np.array([4, 2])}, errors.ShapeError, "Reshape"),
        ({"shape": np.array([-1, 4])}, errors.ShapeError, "Reshape"),
        ({"shape": np.array([-2, -3])}, errors.ShapeError, "Reshape"),
        ({"divisors": np.int32([1, 0])}, errors.DivisionError, "Div.*zero"),
    ],
)
def test_a_bad_request_is_explained_and_does_no_harm(fragile, change, error, words):
    with pytest.raises(error, match=words):
        fragile.run(GOOD | change)
    results = fragile.run(GOOD)
    assert np.array_equal(results["y"], GOOD["x"][[3, 0]].reshape(3, 2)) and results["quotients"].tolist() == [3, -2]


TEXT = model_bytes(
    """g (int64[batch,tokens] x) => (float[batch,tokens,16] y) <int64 zero = {0}, int64 one = {1}> {
        shape = Shape(x) length = Gather(shape, one) positions = Range(zero, length, one)
        words = Gather(table, x) places = Gather(table, positions) sum = Add(words, places)
        normed = LayerNormalization(sum, gain) keys = Transpose <perm = [0, 2, 1]> (normed)
        scores = MatMul(normed, keys) weights = Softmax(scores) y = MatMul(weights, normed)
    }""",
    table=floats(256, 16),
    gain=floats(16) / 2,
)
IMAGE = model_bytes(
    """g (float[1,3,height,width] x) => (float[1,8,?,?] y) <float[4] twice = {1, 1, 2, 2}> {
        a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, dense) b = Relu(a)
        c = Conv <pads = [1, 1, 1, 1], group = 8> (b, depthwise)
        d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        e = Resize(d, , twice) mean = GlobalAveragePool(e) y = Sub(e, mean)
    }""",
    dense=floats(8, 3, 3, 3) / 4,
    depthwise=floats(8, 1, 3, 3) / 4,
)


@pytest.mark.parametrize(
    ("source", "request_number"),
    [
        pytest.param(TEXT, lambda n: np.random.default_rng(n).integers(0, 256, (1 + n % 3, 1 + n)), id="texts"),
        pytest.param(IMAGE, lambda n: floats(1, 3, 8 + n // 10, 8 + n % 10 * 3), id="images"),
    ],
)
def test_two_hundred_sizes_compile_once(source, request_number):
    program, oracle = ferrule.compile(ferrule.load(source)), onnxruntime.InferenceSession(source)
    for number in np.random.default_rng(0).permutation(200):
        feeds = {"x": request_number(number)}
        np.testing.assert_allclose(program.run(feeds)["y"], oracle.run(None, feeds)[0], atol=1e-4)
    assert program.compilations == 1 and not program.host_ops


def test_open_sizes_that_meet_are_checked_before_any_kernel_runs(device):
    text = "g (float[a, b] x, float[c, d] w, float[e, f] bias) => (float[?, ?] y) { h = MatMul(x, w) y = Add(h, bias) }"
    program = ferrule.compile(ferrule.load(model_bytes(text)), device)

    def run(*shapes):
        x, w, bias = (floats(*shape, seed=seed) for seed, shape in enumerate(shapes))
        np.testing.assert_allclose(program.run({"x": x, "w": w, "bias": bias})["y"], x @ w + bias, atol=1e-5)

    run((3, 4), (4, 5), (3, 5))
    run((3, 4), (4, 5), (1, 5))  # One row for the whole batch is usual.
    with pytest.raises(errors.ShapeError, match=r"MatMul.*4.*9000"):
        run((3, 4), (9000, 5), (3, 5))
    with pytest.raises(errors.ShapeError, match=r"Add.*3 and 2"):
        run((3, 4), (4, 5), (2, 5))
    assert program.compilations == (device == "cpu")
    for shapes in [((3, 4), (4, 5), (3, 1)), ((1, 4), (4, 1), (6, 20)), ((2, 0), (0, 2), (1, 1))]:
        run(*shapes)
    assert program.compilations == 2 * (device == "cpu")
