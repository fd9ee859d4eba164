"""Chains of reshapes, transposes, rolls and sums give NumPy's results, in few copies."""

import numpy as np
import pytest
from support.comparing import compile_for
from support.kernels import kernels_of
from support.models import floats

import ferrule
from ferrule import ops


def random_shape(rng):
    """Of 720 elements."""
    sizes = np.ones(rng.integers(2, 5), int)
    for prime in (2, 2, 2, 2, 3, 3, 5):
        sizes[rng.integers(len(sizes))] *= prime
    return tuple(sizes.tolist())


@pytest.mark.parametrize("seed", range(24))
def test_random_chains(seed, monkeypatch):
    rng, wanted = np.random.default_rng(seed), floats(3, 12, 60)
    y = x = ferrule.parameter("x", np.float32, ["batch" if seed % 2 else 3, 12, 60])
    feeds, earlier = {"x": wanted}, []
    for kind in rng.integers(6, size=10):
        if kind < 2:
            shape = random_shape(rng)
            y, wanted = ops.reshape(y, (x.shape[0], *shape)), wanted.reshape(3, *shape)
        elif kind < 4:
            order = [0, *(1 + rng.permutation(y.rank - 1)).tolist()]
            y, wanted = ops.transpose(y, order), wanted.transpose(order)
        elif kind == 4:
            other, same = earlier[rng.integers(len(earlier))] if earlier else (x, feeds["x"])
            y, wanted = y + ops.reshape(other, y.shape), wanted + same.reshape(wanted.shape)
        else:
            axis = int(rng.integers(1, y.rank))
            first, rest = ops.split(y, axis, [half := y.shape[axis] // 2, y.shape[axis] - half])
            parts = np.split(wanted, [half], axis)
            y = ops.concat([-rest if seed % 3 else rest, first], axis)
            wanted = np.concatenate([-parts[1] if seed % 3 else parts[1], parts[0]], axis)
        earlier.append((y, wanted))
    program = compile_for(ferrule.Graph([x], {"y": y}), "host", monkeypatch)
    np.testing.assert_array_equal(program.run(feeds)["y"], wanted)


def test_windows_are_merged_and_added_in_one_pass():
    x, other = (ferrule.parameter(name, np.float32, shape) for name, shape in (("x", (4, 9, 16)), ("other", (36, 16))))
    image = ops.reshape(ops.transpose(ops.reshape(x, (2, 2, 3, 3, 16)), (0, 2, 1, 3, 4)), (36, 16))
    program = ferrule.compile(ferrule.Graph([x, other], {"y": ops.relu(image + other)}))
    assert kernels_of(program, {"x": floats(4, 9, 16), "other": floats(36, 16)}) == ["Pointwise"]
