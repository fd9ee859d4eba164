"""Moving a formula moves its elements, and a chain of cheap ops lowers to one formula."""

import numpy as np
import pytest
from support.lowered import Memory, lowered
from support.models import floats

from ferrule import ops
from ferrule.lower.formula import Formula, apply
from ferrule.lower.lowering import MAX_TERMS

X, BIAS = np.float64(floats(4, 6, 2)), np.float64(floats(6, 1, seed=1))


@pytest.fixture
def memory():
    return Memory()


def of(memory, array):
    return Formula.of(memory.holding(np.asarray(array)))


def biased(memory):
    """`X + BIAS`, whose two loads have different strides."""
    return apply("add", X.dtype, [of(memory, X), of(memory, BIAS).broadcast(X.shape)])


MOVES = {
    "transpose": (lambda f: f.transposed((2, 0, 1)), lambda x: x.transpose(2, 0, 1)),
    "slice": (lambda f: f.sliced(1, 1, 3, 2), lambda x: x[:, 1::2]),
    "reverse": (lambda f: f.sliced(1, 5, 6, -1), lambda x: x[:, ::-1]),
    "split": (lambda f: f.split(1, 2, 3), lambda x: x.reshape(4, 2, 3, 2)),
    "split a part": (lambda f: f.split(1, 2, 2), lambda x: x[:, :4].reshape(4, 2, 2, 2)),
    "reshape": (lambda f: f.reshaped((2, 2, 6, 1, 2)), lambda x: x.reshape(2, 2, 6, 1, 2)),
    "broadcast one row": (
        lambda f: f.sliced(0, 3, 1).broadcast((2, 5, 6, 2)),
        lambda x: np.broadcast_to(x[3:], (2, 5, 6, 2)),
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_movement_adds_no_term(name, memory):
    (move, in_numpy), formula = MOVES[name], biased(memory)
    np.testing.assert_array_equal(memory.evaluate(move(formula)), in_numpy(X + BIAS), strict=True)
    assert len(move(formula).terms) == len(formula.terms)


def test_a_reshape_needs_strides_for_every_load(memory):
    assert of(memory, X).reshaped((4, 12)) is not None
    assert biased(memory).reshaped((4, 12)) is None


def test_what_operands_share_is_computed_once(memory):
    shared = biased(memory)
    square = apply("multiply", X.dtype, [shared, shared])
    assert len(square.terms) == len(shared.terms) + 1
    np.testing.assert_array_equal(memory.evaluate(square), (X + BIAS) ** 2)


def test_gathers_compose_and_count_negative_indices_from_the_end(memory):
    columns, rows = np.int64([[5, -1, 0], [2, 2, -6]]), np.int64([3, 0, 1, 1, -2])
    once = biased(memory).gathered(1, [of(memory, columns)], (4, 2, 3, 2), "first")
    twice = once.gathered(0, [of(memory, rows)], (5, 2, 3, 2), "second")
    np.testing.assert_array_equal(memory.evaluate(twice), (X + BIAS)[:, columns][rows])


def test_a_gather_over_two_axes(memory):
    rows, columns = np.int64([3, 0, -1]), np.int64([1, 5, 2])
    formula = biased(memory).gathered(0, [of(memory, rows), of(memory, columns)], (3, 2), "pairs")
    np.testing.assert_array_equal(memory.evaluate(formula), (X + BIAS)[rows, columns])


def test_an_index_is_checked_even_where_no_load_needs_it(memory):
    formula = Formula.filled((4,), 2, X.dtype).gathered(0, [of(memory, np.int64([1, 4]))], (2,), "fill")
    with pytest.raises(IndexError):
        memory.evaluate(formula)


def test_replacing_a_load_composes_two_formulas(memory):
    outer = apply("negative", X.dtype, [of(memory, np.zeros_like(X))])
    np.testing.assert_array_equal(memory.evaluate(outer.replacing(outer.loads[0], biased(memory))), -(X + BIAS))


def test_the_natural_order_is_that_of_the_largest_operand(memory):
    small, large = of(memory, X[0, :, :1].T).broadcast((8, 6)), of(memory, X.reshape(6, 8)).transposed((1, 0))
    assert small.natural_order() == (0, 1)
    assert {apply("add", X.dtype, pair).natural_order() for pair in ([small, large], [large, small])} == {(1, 0)}


def test_only_a_plain_load_is_a_view(memory):
    view = memory.holding(X).transposed((2, 1, 0))
    assert Formula.of(view).as_view() == view
    assert biased(memory).as_view() is None
    assert Formula.of(view).gathered(0, [of(memory, np.int64([1]))], (1, 6, 4), "row").as_view() is None


def test_widening_and_narrowing_again_is_nothing_but_the_other_way_round_rounds(memory):
    half, single = np.dtype(np.float16), np.dtype(np.float32)
    short, wide = of(memory, X.astype(half)), of(memory, X.astype(single))
    assert short.cast(single).cast(half) == short
    np.testing.assert_array_equal(memory.evaluate(wide.cast(half).cast(single)), X.astype(single).astype(half))


def test_a_chain_of_elementwise_ops_movements_and_gathers_is_one_step():
    def build(x, bias, rows):
        return ops.tanh(ops.transpose(ops.take(x, rows) + bias, (2, 0, 1))[:, ::-2]) * 3

    assert len(lowered(build, X, BIAS, np.int64([3, -1, 0]))) == 1


def test_an_operand_is_stored_before_a_broadcast_would_compute_it_many_times():
    first, second = lowered(lambda x, bias: x + ops.exp(bias), X, BIAS)
    assert (first.action.store.view.shape, second.action.store.view.shape) == (BIAS.shape, X.shape)


def test_a_value_that_two_steps_read_is_computed_once():
    steps = lowered(lambda x: ((shared := ops.exp(x)) + 1, shared * 2), X)
    assert sum(getattr(term, "function", "") == "exp" for s in steps for term in s.action.store.epilogue.terms) == 1


def test_a_long_chain_is_cut():
    def build(x):
        for _ in range(2 * MAX_TERMS):
            x = ops.sin(x)
        return x

    steps = lowered(build, X)
    assert 1 < len(steps) <= 3 and max(len(step.action.store.epilogue.terms) for step in steps) <= MAX_TERMS + 1
