"""Small float models to quantise, and ONNX Runtime as the judge of the files that result."""

import numpy as np
import onnx
import onnxruntime
from support.models import floats, model

import ferrule


def weights(*shape, seed=0):
    return floats(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:]) if len(shape) > 2 else shape[0]))


def dense(opset=18):
    """A MatMul with a bias, one without, and a Gemm with every attribute."""
    proto = model(
        """g (float[n, 40] x) => (float[n, 24] y) {
            [first] a = MatMul(x, w1) b = Add(b1, a) c = Relu(b)
            [second] d = MatMul(c, w2) e = Tanh(d)
            [third] y = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (e, w3, b3)
        }""",
        w1=weights(40, 136),
        b1=floats(136, seed=1) / 4,
        w2=weights(136, 72, seed=2),
        w3=weights(24, 72, seed=3),
        b3=floats(1, 24, seed=4) / 8,
    )
    proto.opset_import[0].version = opset
    return proto


def residual():
    """A stem with a batch norm and a pool, two residual blocks, and a depthwise and a grouped convolution."""
    return model(
        """g (float[n, 4, 12, 12] x) => (float[n, 16, 6, 6] y) {
            [stem] a = Conv <pads = [1, 1, 1, 1]> (x, w0) b = BatchNormalization(a, gain, b0, b0, gain) c = Relu(b)
            d = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (c)
            [main] e = Conv <pads = [2, 0, 0, 2]> (d, w1, b0) [shortcut] f = Conv(d, w2) g = Add(e, f) h = Relu(g)
            [inner] i = Conv <auto_pad = "SAME_UPPER"> (h, w1) j = Add(i, h) k = Relu(j)
            [depthwise] l = Conv <group = 32, pads = [1, 1, 1, 1]> (k, w3) m = Mul(l, half)
            [grouped] y = Conv <group = 2, pads = [1, 1, 1, 1]> (m, w4)
        }""",
        w0=weights(32, 4, 3, 3),
        gain=np.abs(floats(32, seed=1)) + 0.5,
        b0=floats(32, seed=2) / 4,
        w1=weights(32, 32, 3, 3, seed=3),
        w2=weights(32, 32, 1, 1, seed=4),
        w3=weights(32, 1, 3, 3, seed=5),
        half=np.float32([0.5]),
        w4=weights(16, 16, 3, 3, seed=6),
    )


def samples(*shape, count=8, first=100):
    return [{"x": floats(*shape, seed=seed)} for seed in range(first, first + count)]


def on_peer(source, feeds):
    """With no fusion, so that the file is computed as the standard defines it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)[0]


def on_ferrule(path, feeds):
    return next(iter(ferrule.compile(ferrule.load(path), threads=1).run(feeds).values()))


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]
