"""One-node models drawn from a seed, run at several sizes on one program and compared with an oracle."""

import os
from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import ferrule

DEVICES = ["reference", "cpu"]
# Batch and length. The first is compiled as it is, and the others with open sizes.
SIZES = [(2, 5), (3, 7), (4, 3)]


def seeds(count):
    """Many draws on the reference device and every fourth compiled. FERRULE_TEST_ROUNDS multiplies them."""
    count *= int(os.environ.get("FERRULE_TEST_ROUNDS", "1"))
    pairs = [("reference", seed) for seed in range(count)] + [("cpu", seed) for seed in range(0, count, 4)]
    return pytest.mark.parametrize(("device", "seed"), pairs)


@dataclass
class Stored:
    """An input that the model holds."""

    array: np.ndarray


class Draw:
    """Options and weights depend on the seed alone, and fed data on the sizes too."""

    def __init__(self, seed, batch, length):
        self.options, self.data = np.random.default_rng(seed), np.random.default_rng([seed, batch, length])
        self.batch, self.length = batch, length

    def pick(self, *choices):
        return choices[self.options.integers(len(choices))]

    def maybe(self, value):
        return self.pick(value, None)

    def normal(self, *shape, dtype=np.float32):
        return self.data.standard_normal(shape).astype(dtype)

    def integers(self, low, high, *shape, dtype=np.int32):
        return np.asarray(self.data.integers(low, high, shape, endpoint=True)).astype(dtype)

    def codes(self, dtype, *shape):
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)

    def weights(self, *shape, dtype=np.float32):
        return Stored(np.asarray(self.options.standard_normal(shape) / 2).astype(dtype))

    def scales(self, *shape, about=0.02):
        return Stored(np.asarray(self.options.uniform(about / 2, about * 2, shape), np.float32))

    def stored_codes(self, dtype, *shape, spread=64):
        """Near enough to the middle that ONNX Runtime's 16-bit sums of two products cannot saturate."""
        middle = 128 if dtype == np.uint8 else 0
        return Stored(np.asarray(self.options.integers(middle - spread, middle + spread, shape)).astype(dtype))


class Sample:
    """A node and its inputs. A name that starts with "ms." is in the com.microsoft domain. None is left out."""

    def __init__(self, op, *inputs, outputs=1, opset=22, **attributes):
        self.inputs = {f"x{index}": value for index, value in enumerate(inputs) if value is not None}
        self.feeds = {name: np.asarray(x) for name, x in self.inputs.items() if not isinstance(x, Stored)}
        names = [f"x{index}" * (value is not None) for index, value in enumerate(inputs)]
        while names and not names[-1]:
            names.pop()
        wanted = range(outputs) if isinstance(outputs, int) else outputs
        results = [f"y{index}" * (index in wanted) for index in range(max(wanted) + 1)]
        domain = "com.microsoft" if op.startswith("ms.") else ""
        self.node, self.opset = (
            helper.make_node(op.removeprefix("ms."), names, results, None, None, domain, **attributes),
            opset,
        )

    def model(self, *others):
        """Sizes in which `others` differ are left open."""
        inputs = []
        for name, value in self.feeds.items():
            columns = zip(value.shape, *(other.feeds[name].shape for other in others), strict=True)
            shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in columns]
            inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape))
        stored = [numpy_helper.from_array(x.array, name) for name, x in self.inputs.items() if isinstance(x, Stored)]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.node.output if name]
        if self.node.op_type.endswith("MultiHeadAttention"):  # ONNX Runtime cannot infer the type of its last output.
            outputs = [helper.make_tensor_value_info(output.name, 1, None) for output in outputs]
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph([self.node], "sample", inputs, outputs, stored)
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def program(self, device, *others):
        return ferrule.compile(ferrule.load(self.model(*others).SerializeToString()), device)

    def run(self, device):
        return list(self.program(device).run(self.feeds).values())


def onnx_runtime(sample):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(sample.model().SerializeToString(), options).run(None, sample.feeds)


def onnx_reference(sample):
    return ReferenceEvaluator(sample.model()).run(None, sample.feeds)


def assert_close(got, wanted, tolerance=2e-5, steps=0):
    """Floats agree to `tolerance` of the largest. Integers may be `steps` apart, at a tenth of the places at most."""
    assert len(got) == len(wanted)
    for a, b in zip(got, map(np.asarray, wanted), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        is_integer, a, b = a.dtype.kind in "iu", a.astype(np.float64), b.astype(np.float64)
        if is_integer:
            np.testing.assert_allclose(a, b, rtol=0, atol=steps)
            assert (a != b).sum() <= 1 + a.size // 10
        else:
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b[np.isfinite(b)]).max(initial=1e-30))


def check(make, device, seed, oracle=onnx_runtime, sizes=SIZES, compiled=True, **limits):
    first, *others = samples = [make(Draw(seed, batch, length)) for batch, length in sizes]
    program = first.program(device, *others)
    for sample in samples:
        assert_close(list(program.run(sample.feeds).values()), oracle(sample), **limits)
    assert not (compiled and program.host_ops)
    return program
