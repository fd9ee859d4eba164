"""Which pointwise steps join the kernel before them. Every plan here is also run, and compared with the reference."""

import numpy as np
import pytest
from support.lowered import MatMul, Memory, lowered
from support.models import floats

from ferrule import ops
from ferrule.lower.formula import Formula, apply
from ferrule.lower.steps import InPlaceKernel, Pointwise, Step, Store, fuse_epilogues
from ferrule.lower.views import temporary

X, W, OTHER = (np.float64(floats(6, 6, seed=seed)) for seed in range(3))


def kinds(build):
    return [type(step.action) for step in lowered(build, X, W, OTHER)]


FUSED = {
    "bias and activation": lambda x, w, other: ops.tanh(x @ w + other[0]),
    "residual": lambda x, w, other: x @ w + other,
    "read twice alike": lambda x, w, other: (y := x @ w) * ops.tanh(y),
    "cast": lambda x, w, other: ops.cast(x @ w, np.int32),
    "transpose": lambda x, w, other: ops.transpose(x @ w) - other,
    "split of an axis": lambda x, w, other: ops.tanh(ops.reshape(x @ w, (6, 2, 3))),
    "flatten": lambda x, w, other: ops.reshape(x @ w, (36,)) - ops.reshape(other, (36,)),
}
# Each reads some element of the product never, or more than once.
APART = {
    "slice": lambda x, w, other: ops.tanh((x @ w)[:3]),
    "every other column": lambda x, w, other: ops.tanh((x @ w)[:, ::2]),
    "broadcast": lambda x, w, other: x[:1] @ w + other,
    "one row as often as there are rows": lambda x, w, other: (x @ w)[:1] + other,
    "gather": lambda x, w, other: ops.take(x @ w, ops.constant([5, 5, 0, 1, 2, 3])),
    "with its own transpose": lambda x, w, other: (y := x @ w) + ops.transpose(y),
    "also an output": lambda x, w, other: ((y := x @ w), ops.tanh(y)),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_step_that_reads_each_element_once_becomes_the_epilogue(name):
    assert kinds(FUSED[name]) == [MatMul]


@pytest.mark.parametrize("name", APART)
def test_other_steps_stay_apart(name):
    assert kinds(APART[name]) == [MatMul, Pointwise]


def test_a_result_that_another_kernel_reads_is_still_written():
    assert kinds(lambda x, w, other: ((y := x @ w) @ other, ops.tanh(y))) == [MatMul, MatMul, Pointwise]


def test_kernels_write_straight_into_a_concatenation():
    assert kinds(lambda x, w, other: ops.concat([x @ w, ops.tanh(x @ other)], 1)) == [MatMul, MatMul]


def test_of_two_kernels_the_later_takes_the_epilogue():
    first, second = lowered(lambda x, w, other: x @ w - x[:, :3] @ other[:3], X, W, OTHER)
    assert (first.action.left.shape, second.action.left.shape) == ((6, 6), (6, 3))
    assert not first.action.store.epilogue.computes
    assert [load.source for load in second.action.store.epilogue.loads] == [first.action.store.view.address]


def test_a_fused_kernel_waits_for_what_its_epilogue_reads():
    assert kinds(lambda x, w, other: x @ w + ops.exp(other[0])) == [Pointwise, MatMul]


def negating(view):
    return Pointwise(Store(apply("negative", view.dtype, [Formula.of(view)]), temporary(view.dtype, view.shape)))


def test_a_fused_step_stands_for_the_nodes_of_both():
    memory, product = Memory(), temporary(X.dtype, X.shape)
    kernel = MatMul(Store.plain(product), memory.holding(X), memory.holding(W))
    (step,) = fuse_epilogues([Step(kernel, ("dense", "both")), Step(last := negating(product), ("both", "minus"))])
    assert step.origins == ("dense", "both", "minus") and product.address.buffer not in step.buffers
    memory.run([step])
    np.testing.assert_array_equal(memory.read(last.store.view), -(X @ W))


def test_a_kernel_that_works_in_place_takes_no_epilogue():
    view = temporary(X.dtype, X.shape)
    steps = [Step(InPlaceKernel(Store.plain(view))), Step(negating(view))]
    assert fuse_epilogues(steps) == steps


@pytest.mark.parametrize(("width", "steps"), [(32, 2), (2, 3)])
def test_long_rows_of_a_constant_are_looked_up_where_they_are_read(width, steps):
    def build(x, positions):
        rows = ops.take(ops.constant(np.float64(floats(9, width))), positions)
        return x * rows, x - rows

    assert len(lowered(build, np.float64(floats(3, 4, width)), np.array([8, 0, -1, 3]))) == steps
