"""Small ONNX models from text, and seeded arrays."""

import numpy as np
from onnx import numpy_helper, parser


def model(text, header="", **weights):
    proto = parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 3]{header}> {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return proto


def model_bytes(text, header="", **weights):
    return model(text, header, **weights).SerializeToString()


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


# A Loop that ends only when it is stopped, given enough trips.
COUNTER = """counter (int64 trips, float[2] x) => (float[2] y) <bool go = {1}> {
    y = Loop <body = body (int64 trip, bool more, float[2] a) => (bool again, float[2] b) {
        again = Identity(more)
        b = Neg(a)
    }> (trips, go, x)
}"""
