"""C programs against Python, and against NumPy or the reference device."""

import numpy as np
import pytest
from support.c_library.driving import ARM, Driver, Forged, get_state, reset, run, run_on_output, set_state
from support.decoder import LINKS, decoder
from support.models import floats, model_bytes

import ferrule
from ferrule import ops
from ferrule.c_library.layout import Result

ON_ARM = [pytest.param(name, marks=pytest.mark.aarch64) for name in ARM]

NETWORK = """network (float[n, 8, h, w] x, uint8[n, 32] q, double[3] d) => (float[n, 8] y, int32[n, 16] z, double[3] e)
    <int64[2] axes = {2, 3}> {
    features = Conv(x, filters)
    active = Relu(features)
    y = ReduceMean <keepdims = 0> (active, axes)
    z = MatMulInteger(q, bytes)
    s = Sin(d)
    p = Pow(d, d)
    r = Mod <fmod = 1> (p, d)
    e = Add(s, r)
}"""

# A size that is read from data, and a stack that grows while its loop runs.
DYNAMIC = """dynamic (int64 count, float[2] x) => (int64[?] range, float[?, 2] stack)
    <int64 zero = {0}, int64 one = {1}, int64 most = {100000}, bool go = {1}> {
    range = Range(zero, count, one)
    last, stack = Loop <body = body (int64 trip, bool more, float[2] a) => (bool again, float[2] b, float[2] c) {
        again = Less(trip, count)
        b = Add(a, x)
        c = Identity(a)
    }> (most, go, x)
}"""


def assert_close(found, wanted, tolerance=1e-5):
    assert list(found) == list(wanted)
    for name, array in wanted.items():
        np.testing.assert_allclose(found[name], array, tolerance, tolerance, strict=True)


def assert_same(found, wanted):
    assert_close(found, wanted, 0)


@pytest.mark.parametrize("target", ["host", "x86-64-avx2", *ON_ARM])
def test_open_sizes_threads_integers_and_libm(target, tmp_path):
    rng = np.random.default_rng(0)
    weights = {"filters": floats(8, 8, 1, 2), "bytes": rng.integers(-128, 128, (32, 16), np.int8)}
    graph = ferrule.load(model_bytes(NETWORK, **weights))
    runs = [
        {"x": floats(n, 8, h, w), "q": rng.integers(0, 256, (n, 32), np.uint8), "d": rng.random(3) + 1}
        for n, h, w in [(1, 3, 4), (3, 70, 65), (0, 2, 2), (2, 9, 31)]
    ]
    answers = Driver(graph, tmp_path, target)(*(run(*feeds.values()) for feeds in runs * 2))
    reference, program = ferrule.compile(graph, "reference"), ferrule.compile(graph)
    for feeds, answer in zip(runs * 2, answers, strict=True):
        assert_close(answer.tensors, reference.run(feeds), 1e-4)
        if target == "host":
            assert_same(answer.tensors, program.run(feeds))
    assert answers[1].allocations > 0
    assert [answer.allocations for answer in answers[4:]] == [0] * 4


@pytest.mark.parametrize(
    ("target", "compiler"), [("host", "g++"), pytest.param("aarch64", "gcc", marks=ON_ARM[0].marks)]
)
def test_state_grows_survives_failures_and_can_be_saved(target, compiler, tmp_path):
    rng, reference = np.random.default_rng(1), ferrule.compile(decoder(), "reference", state=LINKS)
    # The buffer moves during the third run, which needs more room, and after the fourth, which fills it.
    tokens = [rng.integers(0, 50, count) for count in (3, 1, 260, 264, 2)]
    wanted = [(reference.run({"tokens": each}), reference.state) for each in tokens]
    sequence = [call for each in tokens for call in (run(each), run(np.array([1, 50])), get_state(0), get_state(1))]
    saved = wanted[2][1]
    restoring = set_state(0, saved["past"]), set_state(1, saved["total"]), run(tokens[3])
    answers = Driver(decoder(), tmp_path, target, compiler, state=LINKS)(*sequence, reset(), *sequence, *restoring)
    first, again = answers[: len(sequence)], answers[len(sequence) + 1 : -3]
    for number, (results, state) in enumerate(wanted):
        for result, failure, past, total in (part[4 * number :][:4] for part in (first, again)):
            assert_close(result.tensors, results, 1e-4)
            assert failure.status == Result.RUN_FAILED
            assert failure.message.endswith("got index 50, but axis 1 has 50 entries")
            assert_close(past.tensors | total.tensors, state)
    assert sum(answer.allocations for answer in again) == 0
    assert_close(answers[-1].tensors, wanted[3][0], 1e-4)


def test_state_starts_as_stored_or_at_the_fixed_sizes_and_takes_other_sizes(tmp_path):
    text = """sums (float[n, 2] x, float[n, 2] total, float[2] scale, float[2] shift)
        => (float[n, 2] y, float[n, 2] sum, float[2] twice) {
        sum = Add(total, x)
        scaled = Mul(sum, scale)
        y = Add(scaled, shift)
        twice = Add(scale, scale)
    }"""
    scale, shift, x = floats(2), floats(2, seed=1), floats(3, 2)
    graph, state = ferrule.load(model_bytes(text, scale=scale, shift=shift)), {"total": "sum", "scale": "twice"}
    answers = Driver(graph, tmp_path / "fixed", state=state, shapes={"x": (3, 2)})(run(x), run(x), reset(), run(x))
    for answer, factor in zip([*answers[:2], answers[3]], (1, 4, 1), strict=True):
        assert_close(answer.tensors, {"y": x * scale * factor + shift})

    zeros, huge = Forged(np.float32, (3, 2)), Forged(np.float32, (1 << 62, 2))
    calls = run(x[:1]), set_state(0, zeros), set_state(0, huge), set_state(0, floats(3, 5)), get_state(2), run(x)
    *others, last = Driver(graph, tmp_path / "open", state=state)(*calls)
    assert [each.status.name for each in others] == ["OK", "OK", "NO_MEMORY", "BAD_INPUT", "BAD_ARGUMENT"]
    assert_close(last.tensors, {"y": x * scale * 2 + shift})


def test_sizes_that_depend_on_data(tmp_path):
    x, counts = np.float32([1, -2]), [3, 0, 700, 3, 700]
    answers = Driver(ferrule.load(model_bytes(DYNAMIC)), tmp_path)(*(run(np.array(n), x) for n in [1 << 60, *counts]))
    assert answers[0].status == Result.NO_MEMORY
    for n, answer in zip(counts, answers[1:], strict=True):
        assert_same(
            answer.tensors, {"range": np.arange(n), "stack": np.arange(1, n + 2, dtype=np.float32)[:, None] * x}
        )
    assert answers[-1].allocations == answers[-2].allocations == 0


def test_an_output_may_be_the_next_input(tmp_path):
    x, start = ferrule.parameter("x", np.float32, [40, 40]), floats(40, 40)
    driver = Driver(ferrule.Graph([x], {"y": ops.transpose(x, (1, 0)) * 2}), tmp_path)
    answers = driver(run(start), *[run_on_output()] * 3)
    for answer, wanted in zip(answers, (2 * start.T, 4 * start, 8 * start.T, 16 * start), strict=True):
        assert_same(answer.tensors, {"y": wanted})
    assert sum(answer.allocations for answer in answers[1:]) == 0


def test_outputs_that_are_inputs_constants_or_equal(tmp_path):
    x, value = ferrule.parameter("x", np.float16, ["n"]), floats(5).astype(np.float16)
    outputs = {"same": x, "a": (twice := x + x), "b": twice, "known": ops.constant(np.array([True, False]))}
    (answer,) = Driver(ferrule.Graph([x], outputs), tmp_path)(run(value))
    assert_same(answer.tensors, {"same": value, "a": 2 * value, "b": 2 * value, "known": np.array([True, False])})


def test_bad_inputs_are_refused_and_the_next_run_is_right(tmp_path):
    a, b = (ferrule.parameter(name, np.int32, ["n", 2]) for name in ("a%s%n", "b"))
    good = np.int32([[6, 8]])
    cases = [
        (good.astype(np.float32), good, Result.BAD_INPUT, "'a%s%n' has the element type 1, and must have 6"),
        (good, good[0], Result.BAD_INPUT, "'b' has the rank 1, and must have 2"),
        (good, good.T, Result.BAD_INPUT, "axis 1 of 'b' has the size 1, and must have 2"),
        (good, Forged(np.int32, (-1, 2)), Result.BAD_INPUT, "axis 0 of 'b' has the size -1"),
        (good, Forged(np.int32, (1, 2)), Result.BAD_INPUT, "the data of 'b' is NULL"),
        (good, np.tile(good, (2, 1)), Result.BAD_INPUT, "axis 0 of 'b' has the size 2 where the code expects 1"),
        (*[Forged(np.int32, (1 << 62, 2), bytes(8))] * 2, Result.NO_MEMORY, "bytes cannot be allocated"),
        (good, 0 * good, Result.RUN_FAILED, "an integer was divided by zero"),
    ]
    calls = [call for case in cases for call in (run(*case[:2]), run(good, good // 2))]
    answers = Driver(ferrule.Graph([a, b], {"y": ops.divide(a, b)}), tmp_path)(*calls)
    for (*_, status, message), failure, following in zip(cases, answers[::2], answers[1::2], strict=True):
        assert failure.status == status and message in failure.message, failure
        assert_same(following.tensors, {"y": np.int32([[2, 2]])})


def test_sizes_that_break_an_assumption_need_a_general_build(tmp_path):
    text = """broadcast (float[2, m, 4] a, float[2, n, 4] b) => (float[2, ?, 4] y) {
        product = MatMul(a, w)
        y = Add(product, b)
    }"""
    a, b, w = floats(2, 3, 4), floats(2, 1, 4), floats(4, 4)
    graph = ferrule.load(model_bytes(text, w=w))
    (answer,) = Driver(graph, tmp_path / "usual")(run(a, b))
    assert answer.status == Result.UNSUPPORTED
    assert "sizes 3 and 1" in answer.message and answer.message.endswith("--general")
    (answer,) = Driver(graph, tmp_path / "general", general=True)(run(a, b))
    assert_close(answer.tensors, {"y": a @ w + b})


def test_a_long_message_is_cut(tmp_path):
    a, b = (ferrule.parameter(name, np.float32, ["n"]) for name in ("a", "b" * 2000))
    (answer,) = Driver(ferrule.Graph([a, b], {"y": a + b}), tmp_path)(run(floats(2), floats(3)))
    assert (answer.status, answer.message) == (Result.BAD_INPUT, f"axis 0 of '{'b' * 500}")
