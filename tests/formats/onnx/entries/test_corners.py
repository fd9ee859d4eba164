"""Corners where ONNX Runtime is no guide, with values worked out from the specification."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from support.onnx_ops.one_node import DEVICES, Call, Stored, assert_same, floats, ints

import ferrule
from ferrule.errors import DivisionError, IndexRangeError, ModelError, RunError, ShapeError, UnsupportedError

INF, NAN = math.inf, math.nan
LINE = np.arange(8, dtype=np.float32).reshape(1, 1, 8)
IMAGE = np.ones((1, 2, 4, 4), np.float32)
PAIR = floats(1, 2)


def line(*values):
    return floats(*values).reshape(1, 1, -1)


def empty(*shape):
    return np.zeros(shape, np.float32)


def halves(count, value):
    return np.full((1, 1, count), value, np.float16)


VALUES = {
    "same padding counts dilation": (
        Call("MaxPool", 12, LINE, kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER"),
        line(2, 3, 4, 5, 6, 7, 6, 7),
    ),
    "same padding is never negative": (
        Call("Conv", 11, LINE, line(1), strides=[4], auto_pad="SAME_UPPER"),
        line(0, 4),
    ),
    "ceil_mode's cells are not padding": (
        Call("AveragePool", 19, LINE, kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1),
        line(1 / 3, 2, 4, 6, 3.5),
    ),
    "ceil_mode adds no window beyond the input": (
        Call("MaxPool", 12, LINE, kernel_shape=[1], strides=[2], ceil_mode=1),
        line(0, 2, 4, 6),
    ),
    "a window that nearly fits": (Call("AveragePool", 11, line(1, 2), kernel_shape=[3], strides=[2]), line(1.5)),
    "padding never wins a maximum": (
        Call("MaxPool", 12, line(-INF, -INF, NAN), kernel_shape=[2], pads=[1, 0], outputs=2),
        line(-INF, -INF, NAN),
        ints(0, 0, 2).reshape(1, 1, 3),
    ),
    "output_shape beyond the full result": (
        Call("ConvTranspose", 11, line(1, 2), line(1, 1), Stored(floats(10)), strides=[2], output_shape=[5]),
        line(11, 11, 12, 12, 10),
    ),
    "reflection goes on reflecting": (
        Call("Pad", 19, floats(1, 2, 3), ints(4, 3), mode="reflect"),
        floats(1, 2, 3, 2, 1, 2, 3, 2, 1, 2),
    ),
    "reflection of one element": (Call("Pad", 19, floats(5), ints(1, 2), mode="reflect"), floats(5, 5, 5, 5)),
    "a crop of an axis that keeps its size": (
        Call(
            "Resize",
            19,
            floats(0, 2, 4),
            floats(0.5, 1),
            floats(1),
            mode="linear",
            coordinate_transformation_mode="tf_crop_and_resize",
        ),
        floats(2, 3, 4),
    ),
    "integers are resized with rounding and saturation": (
        Call("Resize", 19, np.array([0, 255], np.uint8), None, None, ints(4), mode="cubic"),
        np.array([0, 58, 197, 255], np.uint8),
    ),
    "an axis that is not resized spreads no NaN": (
        Call("Resize", 19, floats(1, NAN).reshape(2, 1), None, floats(1, 2), mode="linear"),
        floats(1, 1, NAN, NAN).reshape(2, 2),
    ),
    "a grid at infinity": (
        Call("GridSample", 20, line(1, 2), floats(INF, -INF, 1e30).reshape(1, 3, 1), padding_mode="border"),
        line(2, 1, 2),
    ),
    "an odd exponent too large for the base's type": (Call("Pow", 15, floats(-1), ints(2**24 + 1)), floats(-1)),
    "integer powers are exact": (Call("Pow", 15, ints(3), np.int32(39)), ints(3**39)),
    "softplus does not overflow": (Call("Softplus", 22, floats(200, INF, -INF)), floats(200, INF, 0)),
    "log-sum-exp of infinities": (
        Call("ReduceLogSumExp", 13, floats(-INF, -INF, INF, 0, 1000, 1000).reshape(3, 2), axes=[1], keepdims=0),
        floats(-INF, INF, 1000 + math.log(2)),
    ),
    "an integer mean does not overflow": (
        Call("ReduceMean", 13, np.full(3, 2**30 + 1, np.int32)),
        np.array([2**30 + 1], np.int32),
    ),
    "a scattered integer mean does not overflow": (
        Call("ScatterElements", 29, ints(2**62, -3), ints(0, 0, 1), ints(2**62, 2**62 + 3, 0), reduction="mean"),
        ints(2**62 + 1, -2),
    ),
    "half sums are wide": (Call("AveragePool", 19, halves(4, 6e4), kernel_shape=[4]), halves(1, 6e4)),
    "half squares are wide": (Call("ReduceL2", 13, halves(4, 1000)), halves(1, 2000)),
    "beta of zero hides a NaN": (Call("Gemm", 13, empty(1, 1), empty(1, 1), floats(NAN), beta=0.0), empty(1, 1)),
    "a -1 beside an empty axis": (Call("Reshape", 14, empty(0, 3, 4), ints(0, -1, 2)), empty(0, 6, 2)),
    "strings to integers exactly": (
        Call("Cast", 13, np.array(["-9007199254740993", "100.5"], object), to=TensorProto.INT64),
        ints(-9007199254740993, 100),
    ),
    "floats to strings": (
        Call("Cast", 13, floats(0.1, NAN, -INF), to=TensorProto.STRING),
        np.array(["0.1", "NaN", "-INF"], object),
    ),
    "float8 saturates": (
        Call("Cast", 19, floats(1e6, -INF), to=TensorProto.FLOAT8E4M3FN),
        np.array([448, -448], ml_dtypes.float8_e4m3fn),
    ),
    "old broadcasting along an axis": (
        Call("Add", 6, empty(1, 2, 2), PAIR, broadcast=1, axis=1),
        floats(1, 1, 2, 2).reshape(1, 2, 2),
    ),
    "no boxes": (Call("RoiAlign", 16, IMAGE, empty(0, 4), ints()), empty(0, 2, 1, 1)),
    "no boxes to pool": (Call("MaxRoiPool", 7, IMAGE, empty(0, 5), pooled_shape=[2, 2]), empty(0, 2, 2, 2)),
    "no boxes to suppress": (
        Call("NonMaxSuppression", 11, empty(1, 0, 4), empty(1, 2, 0), ints(5)),
        ints().reshape(0, 3),
    ),
    "nothing is unique": (Call("Unique", 11, floats(), outputs=4), floats(), ints(), ints(), ints()),
    "nothing is not zero": (Call("NonZero", 13, empty(2, 0)), ints().reshape(2, 0)),
    "an empty resize": (Call("Resize", 19, empty(1, 0), None, floats(1, 2), mode="linear"), empty(1, 0)),
    "an empty exclusive sum": (Call("CumSum", 14, floats(), np.int64(0), exclusive=1, reverse=1), floats()),
    "an empty hardmax": (Call("Hardmax", 13, empty(2, 0)), empty(2, 0)),
    "an empty reduction by a negative axis": (Call("ReduceMax", 13, empty(1, 0), axes=[-1]), floats(-INF)[None]),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", VALUES)
def test_value(name, device):
    call, *expected = VALUES[name]
    for open_sizes in (False, True) if device == "reference" else (True,):
        assert_same(call.program(device, open_sizes).run(call.feeds).values(), expected, name, 1e-6)


@pytest.mark.parametrize(
    ("mode", "exponents"), [("up", [0, 1, 1, 2]), ("nearest", [0, 0, 1, 2]), ("down", [0, 0, 0, 1])]
)
def test_rounding_to_a_power_of_two(mode, exponents):
    (result,) = Call("Cast", 24, floats(1, 1.1, 1.5, 3.9), to=TensorProto.FLOAT8E8M0, round_mode=mode).run("reference")
    assert np.log2(result.astype(np.float32)).tolist() == exponents


def _image_calls(x):
    weights, window = Stored(np.ones((2, 2, 3, 3), np.float32)), {"kernel_shape": [2, 2], "pads": [1, 1, 0, 0]}
    return [
        Call("Conv", 11, x, weights, Stored(PAIR), auto_pad="SAME_LOWER", strides=[2, 2]),
        Call("ConvTranspose", 11, x, weights, strides=[2, 2]),
        Call("MaxPool", 12, x, outputs=2, ceil_mode=1, **window),
        Call("AveragePool", 19, x, ceil_mode=1, strides=[2, 2], **window),
        Call("BatchNormalization", 15, x, *[Stored(PAIR)] * 4),
        Call("GroupNormalization", 21, x, *[Stored(PAIR)] * 2, num_groups=2),
        Call("LRN", 13, x, size=2),
        Call("Resize", 19, x, None, Stored(floats(1, 1, 1.5, 0.5)), mode="cubic", antialias=1),
        Call("Pad", 19, x, Stored(ints(0, 0, 1, -1, 0, 0, 2, 1)), mode="reflect"),
        Call("Slice", 13, x, *map(Stored, [ints(-2, 1), ints(-99, -1), ints(2, 3), ints(-1, 2)])),
        Call("Reshape", 14, x, Stored(ints(0, -1, 2))),
        Call("SpaceToDepth", 13, x, blocksize=2),
        Call("Softmax", 11, x),
        Call("ArgMax", 13, x, axis=-1),
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("index", range(len(_image_calls(IMAGE))))
def test_an_empty_batch_passes_through(index, device):
    full, hollow = (_image_calls(x)[index] for x in (IMAGE, IMAGE[:0]))
    assert_same(hollow.run(device), [result[:0] for result in full.run("reference")], full)


@pytest.mark.parametrize("index", range(len(_image_calls(IMAGE))))
def test_open_sizes_keep_their_algebra_at_load(index):
    call = _image_calls(IMAGE)[index]
    assert not any(node.op.opaque for node in call.graph(open_sizes=True).nodes() if node.outputs), call


FAULTS = [
    (Call("Reshape", 14, PAIR, ints(3)), ShapeError, "2 elements cannot take"),
    (Call("Reshape", 14, PAIR, ints(-1, -1)), ShapeError, "-1"),
    (Call("Reshape", 14, PAIR, ints(-2, -1)), ShapeError, "negative"),
    (Call("Reshape", 14, PAIR, ints(2, 0)), ShapeError, "copies an axis"),
    (Call("Expand", 13, PAIR, ints(3)), ShapeError, "broadcast"),
    (Call("Tile", 13, PAIR, ints(-1)), ShapeError, "negative"),
    (Call("Slice", 13, PAIR, ints(0), ints(1), ints(0), ints(0)), ShapeError, "step"),
    (Call("Slice", 13, PAIR, ints(0, 0), ints(1, 1), ints(0, -1)), ShapeError, "twice"),
    (Call("Split", 13, floats(1, 2, 3), outputs=2), ShapeError, "Split"),
    (Call("Pad", 19, PAIR, ints(1)), ShapeError, "2 entries"),
    (Call("Pad", 19, PAIR, ints(1, 1), mode="mirror"), ModelError, "'reflect'"),
    (Call("Range", 11, np.int64(0), np.int64(5), np.int64(0)), (ShapeError, DivisionError), "zero"),
    (Call("Range", 11, np.float32(0), np.float32(5), np.float32(0)), (ShapeError, DivisionError), "zero"),
    (Call("Resize", 19, PAIR, None, floats(-1)), ShapeError, "positive|negative"),
    (Call("Resize", 19, PAIR, None, floats(NAN)), ShapeError, "positive|negative"),
    (Call("Resize", 19, PAIR, None, floats(2), ints(4)), ShapeError, "exactly one"),
    (Call("Conv", 11, LINE, line(1, 1), kernel_shape=[3]), ShapeError, "kernel_shape"),
    (Call("Conv", 11, LINE, line(1, 1), PAIR), ShapeError, "bias"),
    (Call("MaxPool", 12, LINE, kernel_shape=[2], strides=[0]), ShapeError, "positive"),
    (Call("Gemm", 13, empty(1, 2), empty(2, 1), empty(3, 3)), ShapeError, "broadcast"),
    (Call("TopK", 11, PAIR, ints(3), outputs=2), ShapeError, "3 elements"),
    (Call("ScatterND", 18, PAIR, ints(0, 1).reshape(2, 1), floats(1)), ShapeError, "updates"),
    (Call("GatherND", 13, PAIR, ints(2)), IndexRangeError, "index 2"),
    (Call("MaxUnpool", 11, line(1), ints(-1).reshape(1, 1, 1), kernel_shape=[2]), IndexRangeError, "index"),
    (Call("NegativeLogLikelihoodLoss", 13, empty(1, 2), ints(-1)), IndexRangeError, "index"),
    (Call("ReverseSequence", 10, empty(2, 1), ints(3)), IndexRangeError, "index"),
    (Call("ReverseSequence", 10, empty(2, 1), ints(-1)), IndexRangeError, "index"),
    (Call("TensorScatter", 24, empty(1, 2, 1), empty(1, 2, 1), ints(1)), IndexRangeError, "index 2"),
    (Call("RoiAlign", 16, IMAGE, empty(1, 4), ints(-1), sampling_ratio=1), IndexRangeError, "index"),
    (Call("Cast", 13, np.array(["one"], object), to=TensorProto.FLOAT), RunError, "'one'"),
    (Call("BatchNormalization", 9, IMAGE, *[PAIR] * 4, outputs=5), UnsupportedError, "saved statistics"),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("call", "error", "words"), FAULTS, ids=[fault[0].op for fault in FAULTS])
def test_a_fault_is_named(call, error, words, device):
    with pytest.raises(error, match=words):
        call.run(device)


MISFITS = [
    Call("Split", 11, floats(1, 2, 3), split=[1, 1], outputs=2),
    Call("Split", 13, floats(1, 2, 3), outputs=2),
    Call("Squeeze", 11, PAIR, axes=[0]),
    Call("Det", 11, empty(2, 3)),
    Call("GatherND", 13, empty(3, 2), ints(0, 1)[:, None], batch_dims=1),
    Call("ScatterElements", 18, empty(3, 3), np.zeros((2, 3), np.int64), empty(3, 2)),
    Call("BatchNormalization", 15, IMAGE, *[floats(1)] * 4),
    Call("DepthToSpace", 13, IMAGE, blocksize=2),
    Call("BitCast", 26, np.zeros(2, np.uint8), to=TensorProto.INT4),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("call", MISFITS, ids=lambda call: call.op)
def test_sizes_that_were_open_at_load_are_checked_when_fed(call, device):
    with pytest.raises(ShapeError, match=call.op):
        call.program(device, open_sizes=True).run(call.feeds)


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_in_training_keeps_the_expected_share(device):
    x = np.full(20_000, 3, np.float32)
    y, kept = Call("Dropout", 13, x, np.float32(0.25), np.bool_(True), seed=1, outputs=2).run(device)
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    np.testing.assert_array_equal(y, np.where(kept, 4, 0))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("suffix", ["onnx", "ferrule"])
def test_seeded_dropout_draws_anew_when_its_mode_is_fed(suffix, device, tmp_path):
    call = Call("Dropout", 13, np.ones(200, np.float32), np.float32(0.5), np.bool_(True), seed=1)
    ferrule.save(call.graph(), tmp_path / f"model.{suffix}")
    program = ferrule.compile(ferrule.load(tmp_path / f"model.{suffix}"), device)
    assert (program.run(call.feeds)["y0"] != program.run(call.feeds)["y0"]).any()
    assert program.run(call.feeds | {"x2": np.array(False)})["y0"].all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_nearest_is_exact_for_every_pair_of_sizes(mode, device):
    def call(old, new):
        return Call("Resize", 19, np.arange(old, dtype=np.float32), None, None, ints(new), nearest_mode=mode)

    program = call(1, 1).program(device, open_sizes=True)
    for old, new in ((old, new) for old in (1, 6, 14, 28, 49) for new in range(1, 30)):
        twice_the_center = (2 * np.arange(new) + 1) * old  # In units of 1 / new.
        bias = {"round_prefer_floor": -1, "round_prefer_ceil": 0, "floor": -new, "ceil": new - 1}[mode]
        (result,) = program.run(call(old, new).feeds).values()
        np.testing.assert_array_equal(result, np.clip((twice_the_center + bias) // (2 * new), 0, old - 1))


SETTINGS = {
    "scales": lambda n: Call("Resize", 19, IMAGE, None, floats(1, 1, 1.1 + n / 7, 1.3 + n / 3), mode="linear"),
    "sizes": lambda n: Call("Resize", 19, IMAGE, None, None, ints(1, 2, n + 5, 2 * n + 5), mode="linear"),
    "images": lambda n: Call("Resize", 19, empty(1, 1, 2, n + 4) + n, None, Stored(floats(1, 1, 2, 0.7))),
    "shapes": lambda n: Call("Reshape", 19, IMAGE, ints(*np.roll([-1, 1, 2], n))),
    "slices": lambda n: Call("Slice", 13, IMAGE, ints(n - 9), ints(20 - 2 * n), Stored(ints(3))),
    "repeats": lambda n: Call("Tile", 13, PAIR, ints(n)),
    "counts": lambda n: Call("TopK", 11, IMAGE, ints(n % 3), outputs=2),
    "pads": lambda n: Call("Pad", 19, PAIR, ints(n + 1, n + 2), mode="edge"),
    "ranges": lambda n: Call("Range", 11, np.float32(0), np.float32(n + 2), np.float32(0.5)),
    "depths": lambda n: Call("OneHot", 11, ints(0, -1), np.int64(n + 2), PAIR),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_that_change_with_each_request_do_not_recompile(name):
    program = SETTINGS[name](0).program("cpu", open_sizes=True)
    for call in map(SETTINGS[name], range(24)):
        assert_same(program.run(call.feeds).values(), call.run("reference"), call)
    assert program.compilations == 1
    assert program.host_ops == []
