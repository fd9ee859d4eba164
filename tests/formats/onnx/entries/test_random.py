import math
import pickle

import numpy as np
import pytest
from support.models import model_bytes
from support.onnx_ops.samples import DEVICES, Sample

import ferrule
from ferrule.ir import Graph
from ferrule.ops.random import uniform

pytestmark = pytest.mark.parametrize("device", DEVICES)
COUNT = 40_000
TYPES = [(1, np.float32), (10, np.float16), (11, np.float64)]


def assert_uniform(fractions):
    """Each limit is passed by chance less than once in a million."""
    fractions = fractions.ravel().astype(np.float64)
    assert np.abs(np.sort(fractions) - np.linspace(0, 1, COUNT)).max() < 2.8 / math.sqrt(COUNT)
    for lag in (1, 2, 200):
        assert abs(np.corrcoef(fractions[lag:], fractions[:-lag])[0, 1]) < 5 / math.sqrt(COUNT)


def drawn(op, like, **attributes):
    if like:
        return Sample(f"{op}Like", np.zeros((200, 200), np.int32), seed=1.5, **attributes)
    return Sample(op, shape=[200, 200], seed=2.5, **attributes)


@pytest.mark.parametrize("like", [False, True])
@pytest.mark.parametrize(("number", "dtype"), TYPES)
def test_uniform(device, like, number, dtype):
    (x,) = drawn("RandomUniform", like, low=-1.0, high=3.0, dtype=number).run(device)
    assert (x.dtype, x.shape) == (dtype, (200, 200)) and x.min() >= -1 and x.max() < 3
    assert_uniform((x + 1) / 4)


@pytest.mark.parametrize("like", [False, True])
@pytest.mark.parametrize(("number", "dtype"), TYPES)
def test_normal(device, like, number, dtype):
    (x,) = drawn("RandomNormal", like, mean=2.0, scale=3.0, dtype=number).run(device)
    assert (x.dtype, x.shape) == (dtype, (200, 200)) and 3.5 < np.abs(x - 2).max() / 3 < 6
    assert_uniform(np.vectorize(math.erf)((x.astype(np.float64) - 2) / 3 / math.sqrt(2)) / 2 + 0.5)


def test_bernoulli(device):
    chances = np.array([0, 0.1, 0.7, 1], np.float32)
    (x,) = Sample("Bernoulli", np.tile(chances, (COUNT, 1)), dtype=9, seed=1.0).run(device)
    assert x.dtype == bool and not x[:, 0].any() and x[:, 3].all()
    np.testing.assert_allclose(x.mean(0), chances, atol=0.01)


def test_multinomial(device):
    chances = np.array([[0.1, 0, 0.6, 0.3, 0], [0, 0.5, 0.25, 0, 0.25]], np.float32)
    with np.errstate(divide="ignore"):
        (x,) = Sample("Multinomial", np.log(chances) + 900, sample_size=COUNT, seed=1.0).run(device)
    shares = np.stack([np.bincount(row, minlength=5) / COUNT for row in x])
    assert x.dtype == np.int32 and not shares[chances == 0].any()
    np.testing.assert_allclose(shares, chances, atol=0.01)


@pytest.mark.parametrize("seed", [None, 0.0])
def test_runs_differ_and_only_a_seed_repeats_them(device, seed):
    sample = Sample("RandomUniform", shape=[16], seed=seed)
    program = sample.program(device)
    first, second = (program.run({})["y0"] for _ in range(2))
    assert not np.isin(first, second).any()
    for other in (sample.program(device), pickle.loads(pickle.dumps(program))):
        assert np.array_equal([other.run({})["y0"] for _ in range(2)], [first, second]) == (seed is not None)


def test_a_seeded_sequence_goes_on_when_the_rank_is_learnt_late(device, tmp_path):
    model = Sample("RandomNormalLike", np.zeros(4, np.float32), seed=3.0).model()
    model.graph.input[0].type.tensor_type.ClearField("shape")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    for _ in range(2):  # The second program reads the code for each rank from the cache.
        program = ferrule.compile(ferrule.load(path), device)
        numbers = [program.run({"x0": np.zeros(shape, np.float32)})["y0"].ravel() for shape in (4, 4, (2, 2))]
        assert len(np.unique(numbers)) == 12


def test_two_nodes_draw_different_numbers(device):
    graph = Graph([], {name: uniform([16], np.float32) for name in "ab"})
    assert not np.isin(*ferrule.compile(graph, device).run({}).values()).any()


def test_a_seeded_sequence_goes_on_inside_a_loop_that_python_drives(device, tmp_path):
    model = model_bytes("""
        g (float[] x, int64 trips) => (float[] y) {
            flat = Flatten<axis = 0>(x)
            y = Loop(trips, , flat) <body = b (int64 i, bool c, float[] old) => (bool go, float[] new) {
                go = Identity(c)
                drawn = RandomUniform<shape = [1, 2], seed = 3.0>()
                new = Concat<axis = 1>(old, drawn)
            }>
        }""")
    (path := tmp_path / "model.onnx").write_bytes(model)
    for _ in range(2):
        program = ferrule.compile(ferrule.load(path), device)
        feeds = [{"x": np.zeros(shape, np.float32), "trips": np.array(3)} for shape in (1, (1, 1), 1)]
        assert len(np.unique([program.run(each)["y"][0, 1:] for each in feeds])) == 18
