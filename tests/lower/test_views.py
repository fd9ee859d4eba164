"""A view reaches the elements that NumPy's view of the same array does."""

import itertools
import math

import numpy as np
import pytest
from support.lowered import Memory, offsets

from ferrule.ir.sizes import substitute, symbol
from ferrule.lower.views import (
    coalesced,
    dense_strides,
    inverse,
    memory_order,
    merged_axes,
    permuted,
    reshaped_strides,
)

ORDERS = list(itertools.permutations(range(3)))


def numbered(*shape):
    return np.arange(math.prod(shape)).reshape(shape)


def shapes_of(count, rank):
    return [shape for shape in itertools.product(range(1, count + 1), repeat=rank) if math.prod(shape) == count]


@pytest.mark.parametrize("seed", range(30))
def test_chains_of_movements(seed):
    rng, memory = np.random.default_rng(seed), Memory()
    view = memory.holding(array := numbered(*rng.choice([1, 2, 4, 6], 3).tolist()))
    for move in rng.choice(["transpose", "narrow", "split", "broadcast"], 6):
        axis = int(rng.integers(array.ndim))
        size = array.shape[axis]
        if move == "transpose":
            order = rng.permutation(array.ndim).tolist()
            view, array = view.transposed(order), array.transpose(order)
        elif move == "narrow":
            start, stop = sorted(rng.choice(size + 1, 2, replace=False).tolist())
            view, array = view.narrowed(axis, start, stop - start), array.take(range(start, stop), axis)
        elif move == "split":
            parts = (size // 2, 2) if size % 2 == 0 else (1, size)
            view, array = view.split(axis, *parts), array.reshape(*array.shape[:axis], *parts, *array.shape[axis + 1 :])
        else:
            shape = (2, *(3 if each == 1 else each for each in array.shape))
            view, array = view.broadcast(shape), np.broadcast_to(array, shape)
        np.testing.assert_array_equal(memory.read(view), array, strict=True)
        assert all(stride == 0 for each, stride in zip(view.shape, view.strides, strict=True) if each == 1)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("width", [4, 6])
def test_a_reshape_is_a_view_exactly_where_numpy_needs_no_copy(order, width):
    memory, whole = Memory(), numbered(2, 3, width)
    view, array = memory.holding(whole).narrowed(2, 0, 4).transposed(order), whole[..., :4].transpose(order)
    for shape in (shape for rank in (1, 2, 3) for shape in shapes_of(24, rank)):
        found, wanted = view.reshaped(shape), array.reshape(shape)
        assert (found is not None) == np.shares_memory(wanted, whole), shape
        if found is not None:
            np.testing.assert_array_equal(memory.read(found), wanted, strict=True)


def test_a_broadcast_axis_merges_only_with_another():
    assert reshaped_strides((2, 3, 4), (0, 0, 1), (6, 4)) == (0, 1)
    assert reshaped_strides((2, 3, 4), (0, 0, 1), (2, 12)) is None


def test_strides_of_open_sizes_hold_for_every_size():
    n, m = symbol("n"), symbol("m")
    # Attention's heads: (n, m, 12) is read as (m, n, 3, 4).
    strides = reshaped_strides((m, n, 12), permuted(dense_strides((n, m, 12)), (1, 0, 2)), (m, n, 3, 4))
    for rows, columns in [(1, 1), (2, 5), (7, 1)]:
        numbers = [substitute(stride, {n.atom: rows, m.atom: columns}) for stride in strides]
        wanted = numbered(rows, columns, 12).transpose(1, 0, 2).reshape(columns, rows, 3, 4)
        np.testing.assert_array_equal(offsets(wanted.shape, numbers), wanted)


@pytest.mark.parametrize("order", ORDERS)
def test_dense_strides_lay_the_axes_out_in_the_order_given(order):
    shape = (2, 3, 5)
    strides = dense_strides(shape, order)
    np.testing.assert_array_equal(offsets(shape, strides).transpose(order).ravel(), np.arange(30))
    assert memory_order(shape, strides) == order
    assert permuted(permuted(shape, order), inverse(order)) == shape


def test_memory_order_ignores_direction_and_leaves_broadcast_axes_in_place():
    assert memory_order((2, 3, 4), (1, 0, -2)) == (2, 1, 0)


@pytest.mark.parametrize(
    ("shape", "all_strides", "wanted"),
    [
        ((2, 3, 4), [(12, 4, 1)], (24,)),
        ((2, 1, 4), [(4, 0, 1), (-4, 0, -1)], (8,)),
        ((2, 3, 4), [(12, 4, 1), (0, 0, 1)], (6, 4)),
        ((2, 3, 4), [(12, 4, 1), (1, 8, 2)], (2, 12)),
        ((2, 3, 4), [(12, 4, 1), (0, 1, 0)], (2, 3, 4)),
        ((), [()], (1,)),
    ],
)
def test_coalescing_merges_the_axes_that_every_operand_walks_as_one(shape, all_strides, wanted):
    merged, merged_strides = coalesced(shape, all_strides)
    assert merged == wanted
    for before, after in zip(all_strides, merged_strides, strict=True):
        np.testing.assert_array_equal(offsets(merged, after).ravel(), offsets(shape, before).ravel())


def test_the_axes_that_a_reshape_merges():
    assert merged_axes((2, 3, 4, 5), (2, 12, 5)) == [[0], [1, 2], [3]]
    assert merged_axes((2, 3), (3, 2)) == [[0, 1]]
