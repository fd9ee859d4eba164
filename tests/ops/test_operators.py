"""Python's operators on graph values give what NumPy gives, or raise."""

import operator

import numpy as np
import pytest

import ferrule
from ferrule import ops
from ferrule.errors import ShapeError

BYTES = np.array([0, 3, 51, 128, 255], np.uint8)
TOKENS = np.array([-7, -1, 0, 2, 3, 2**24 + 1, 2**40])
SIGNED = np.array([-128, -7, -1, 0, 3, 127], np.int8)
REALS = np.array([-np.inf, -7.5, -1, -0.0, 0, 0.1, 1, 3, 1e30, np.inf, np.nan], np.float32)
MASK = np.array([True, False, True, False, False])
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def value(array, name="x"):
    return ferrule.parameter(name, array.dtype, array.shape)


def computed(function, *arrays, device="reference"):
    inputs = {f"x{index}": array for index, array in enumerate(arrays)}
    values = [value(array, name) for name, array in inputs.items()]
    return ferrule.compile(ferrule.Graph(values, {"y": function(*values)}), device=device).run(inputs)["y"]


def assert_as_numpy(function, *arrays, device="reference"):
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    expected = expected.astype(np.float32) if expected.dtype == np.float64 else expected
    result = computed(function, *arrays, device=device)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, 1e-6)
        np.testing.assert_array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))
    else:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("array", [BYTES, SIGNED, MASK], ids=lambda array: array.dtype.name)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / 255.0,
        lambda x: x * 2.0,
        lambda x: 1.0 - x,
        lambda x: x + 0.5,
        lambda x: x // 2.0,
        lambda x: x % 2.5,
        lambda x: x**2.0,
        lambda x: x / np.full(x.shape, 2.0),
        lambda x: x[None] @ np.ones((x.shape[0], 2), np.float32),
    ],
)
def test_a_float_makes_integers_compute_in_float32(function, array):
    assert_as_numpy(function, array)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
def test_the_functions_treat_a_whole_float_as_the_operators_do(name):
    result = computed(lambda x: getattr(ops, name)(x, 2.0), BYTES)
    np.testing.assert_array_equal(result, getattr(np, name)(BYTES, 2.0).astype(np.float32), strict=True)


def test_the_shift_functions_keep_the_type():
    result = computed(lambda x: ops.shift_right(x, np.arange(5)), BYTES)
    np.testing.assert_array_equal(result, BYTES >> np.arange(5, dtype=np.uint8), strict=True)


def test_functions_that_choose_keep_the_type():
    result = computed(lambda x: ops.where(x > 3, ops.maximum(x, 0.0), 1.0), TOKENS)
    np.testing.assert_array_equal(result, np.where(TOKENS > 3, TOKENS, 1), strict=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - np.array([123, 117, 104, 300, -1]),
        lambda x: x * [2, 2, 2, 2, 2],
        lambda x: x + np.int16(200),
        lambda x: x << np.arange(5),
        lambda x: x + np.ones(5, np.uint8),
        lambda x: x + 1,
        lambda x: x << 1,
        lambda x: x >> 2,
        lambda x: 1 << (x & 7),
        lambda x: x // 7,
        lambda x: +x,
        lambda x: x * (x != 3),
        lambda x: (x == 3) * x,
        lambda x: 1 - (x > 3),
        lambda x: (x > 3) * 300,
        lambda x: ((x > 3) & (x < 200)) | ~(x != 0),
    ],
)
def test_bytes_compute_as_in_numpy(function):
    assert_as_numpy(function, BYTES)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("array", [SIGNED, TOKENS, REALS, REALS[:8].astype(np.float16)], ids=lambda a: a.dtype.name)
def test_floor_division_rounds_down(array, device):
    divisors = array if array.dtype.kind == "f" else array[array != 0]
    assert_as_numpy(operator.floordiv, array[:, None], divisors, device=device)


@pytest.mark.parametrize("array", [BYTES, TOKENS, REALS, MASK], ids=lambda array: array.dtype.name)
@pytest.mark.parametrize("number", [3, 3.0, 2.5, 2.0000000001, -1, 300, 1, 2.0**24, 1e30, np.inf, np.nan, [[3], [0]]])
def test_comparisons_with_numbers_give_tensors(array, number):
    for compare in COMPARISONS:
        assert_as_numpy(lambda x: compare(x, number), array)  # noqa: B023
        assert_as_numpy(lambda x: compare(np.array(number, array.dtype if array is REALS else None), x), array)  # noqa: B023


def test_a_size_does_not_wrap_around_beside_bytes():
    x = ferrule.parameter("x", np.uint8, ["n"])
    program = ferrule.compile(ferrule.Graph([x], {"less": x < x.shape[0], "sum": x + x.shape[0]}), device="reference")
    results = program.run({"x": np.full(257, 9, np.uint8)})
    assert results["less"].all()
    assert (results["sum"] == 266).all()


def test_strings_compare_with_strings():
    assert computed(lambda x: x == "a", np.array(["a", "b"], object)).tolist() == [True, False]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x / 2, "`//`.*ops.divide.*float"),
        (lambda x: 2 / x, "`//`"),
        (lambda x: x / x, "`//`"),
        (lambda x: (x > 0) / 2, "`//`"),
        (lambda x: x + 300, "does not fit"),
        (lambda x: x * -1, "does not fit"),
        (lambda x: x & np.array([256]), "does not fit"),
        (lambda x: ops.cast(x, np.int32) + np.array([2**40]), "does not fit"),
        (lambda x: ops.maximum(x, 2.5), "not whole"),
        (lambda x: ops.maximum(x, np.array([2.5], object)), "not whole"),
        (lambda x: ops.minimum(x, 256.0), "does not fit"),
        (lambda x: ops.maximum(x > 0, 2), "does not fit"),
        (lambda x: ops.full([2], np.int64(-1), np.uint8), "does not fit"),
        (lambda x: ops.cast(x, np.int32) ** -1, "negative powers"),
        (lambda x: ops.cast(x, np.float32) + None, "real numbers"),
        (lambda x: ops.cast(x, np.float32) + "3", "real numbers"),
        (lambda x: ops.cast(x, np.float32) * np.array([1j]), "real numbers"),
        (lambda x: x[True], "ops.where"),
        (lambda x: x[x > 0], "ops.where"),
        (lambda x: x[[0, 1]], "ops.take"),
        (lambda x: x[1.5:], "integers"),
        (lambda x: x[..., None, ...], "one ellipsis"),
    ],
)
def test_what_would_differ_from_numpy_is_refused(function, words):
    with pytest.raises(ShapeError, match=words):
        function(value(BYTES))


@pytest.mark.parametrize(
    "function", [bool, int, float, np.argmax, lambda x: 3 in x, lambda x: 0 < x < 1, lambda x: x or 1]
)
def test_elements_are_not_known_while_building(function):
    with pytest.raises(TypeError, match=r"until the graph runs.*ops\.where"):
        function(value(REALS))


def test_two_values_compare_as_handles():
    a, b = value(REALS), value(REALS)
    assert [repr(compare(a, b)) for compare in COMPARISONS] == ["False", "True", "True", "True", "False", "False"]
    assert [compare(a, a.node.output()) for compare in COMPARISONS] == [True, False, False, True, False, True]
    assert all((a == other) is False and (a != other) is True for other in (None, "x", (), [a], object(), a.node))
    assert dict.fromkeys([*range(a.node.serial * 31 + 9), b]).get(a, "missing") == "missing"


@pytest.mark.parametrize("compare", COMPARISONS)
@pytest.mark.parametrize(
    "use",
    [
        lambda x, mask: x * mask,
        lambda x, mask: mask * x,
        lambda x, mask: x * (1 - mask),
        lambda x, mask: x * (1.0 - mask),
        lambda x, mask: x + np.float64(-1e9) * mask,
        lambda x, mask: x + REALS * mask,
        lambda x, mask: ~mask,
        lambda x, mask: mask & (x > 0),
        lambda x, mask: (x > 0) | mask,
        lambda x, mask: x == mask,
        lambda x, mask: x[mask],
        lambda x, mask: mask[None],
        lambda x, mask: ops.where(mask, x, 0),
        lambda x, mask: ops.where(x > 0, mask, False),
        lambda x, mask: ops.cast(mask, np.float32),
        lambda x, mask: ops.reduce_sum(mask),
        lambda x, mask: ops.full([2], mask, np.float32),
        lambda x, mask: ops.constant(mask),
        lambda x, mask: ferrule.Graph([x], {"y": mask}),
    ],
)
def test_a_comparison_of_handles_never_serves_as_a_tensor(use, compare):
    a, b = value(REALS), value(REALS)
    with pytest.raises(ShapeError, match=r"ops\.equal, ops\.less"):
        use(a, compare(a, b))
