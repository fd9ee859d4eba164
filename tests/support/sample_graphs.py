"""Graphs that hold one of everything that a file must keep."""

import ml_dtypes
import numpy as np
from support.models import floats, model, model_bytes

import ferrule
from ferrule import ops
from ferrule.formats.variables import trainable
from ferrule.ops.recurrence import recur

METADATA = {
    "author": "Zoë",
    "numbers": [0, -1, 2**64 + 1, -(2**80), 0.1, float("inf"), True, None],
    "nested": {1: (b"\x00\xff", frozenset({"a"})), (2, 3): np.dtype(ml_dtypes.bfloat16)},
}
# Regions, a node that waits for a rank, a size that depends on data, and host ops.
CONTROL = """control (float[n, 4] x, bool flag, int64 trips, int64[k] shape, string[2] words)
    => (float[n, 4] chosen, float[?, n, 4] collected, float[?] flat, int64[2, ?] found, string[2] doubled) {
    chosen = If <
        then_branch = yes () => (float[n, 4] a) { a = Mul(x, scale) },
        else_branch = no () => (float[n, 4] b) { b = Neg(x) }
    > (flag)
    last, collected = Loop <body = body (int64 trip, bool more, float[n, 4] c)
            => (bool again, float[n, 4] d, float[n, 4] e) {
        again = Identity(more)
        d = Add(c, chosen)
        e = Tanh(d)
    }> (trips, "", x)
    reshaped = Reshape(last, shape)
    flat = Softmax(reshaped)
    positive = Relu(x)
    found = NonZero(positive)
    doubled = StringConcat(words, words)
}"""
CONTROL_FEEDS = {
    "x": np.array([[1, -2, 3, -4], [-0.5, 0.25, 0, 2]], np.float32),
    "flag": np.array(True),
    "trips": np.array(2),
    "shape": np.array([8]),
    "words": np.array(["é", "b"], object),
}


def control_bytes():
    proto = model(CONTROL, scale=np.array([1, 2, 3, 4], np.float32))
    proto.opset_import[0].version = 20
    return proto.SerializeToString()


def annotated():
    """Each kind of variable, symbolic sizes, quantisation, a recurrence, and notes everywhere."""
    x = ferrule.parameter("x", np.float32, ["batch", 3, "width"])
    weights = trainable("weights", np.linspace(-1, 1, 18, dtype=np.float32).reshape(2, 3, 3))
    codes = ops.constant([[-8], [7]], ml_dtypes.int4).named("codes")
    bias = ops.dequantize(codes, ops.constant(0.125), ops.constant(1, ml_dtypes.int4))
    hidden = ops.relu(ops.conv(x, weights, strides=2, before=1, after=1) + bias).named("hidden")
    hidden.rt_info["layout"], hidden.node.rt_info["stage"] = "NCW", [1, 2]
    hidden.node.input(0).rt_info["hint"] = {"fuse": False}
    steps = ops.move_axis(hidden, 2, 0)
    (history,) = recur(lambda state, entry: [ops.tanh(state * 0.5 + entry)], [steps[0]], [steps])
    outputs = {"last": history[-1], "flat": ops.reshape(hidden[..., 1:], [-1])}
    return ferrule.Graph([x, weights], outputs, "annotated", METADATA)


ANNOTATED_FEEDS = {"x": np.linspace(-2, 2, 30, dtype=np.float32).reshape(2, 3, 5)}


def dense_bytes(width, seed=0):
    text = f"dense (float[n, {width}] x) => (float[n, {width}] y) {{ y = MatMul(x, w) }}"
    return model_bytes(text, w=floats(width, width, seed=seed))


def run(graph, feeds, device="reference", **options):
    return ferrule.compile(graph, device, **options).run(feeds)


def assert_identical(found, wanted):
    assert list(found) == list(wanted)
    for name, array in wanted.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert (
            found[name].tolist() == array.tolist()
            if array.dtype == object
            else found[name].tobytes() == array.tobytes()
        )
