"""Models of a single ONNX node, run on ferrule and on ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

import ferrule

DEVICES = ["reference", "cpu"]


@dataclass
class Stored:
    """An input that is an initializer."""

    value: np.ndarray


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


class Call:
    """Inputs are arrays to feed, `Stored` arrays or None. Attributes that are None are left out."""

    def __init__(self, op, opset, *inputs, outputs=1, **attributes):
        self.op, self.opset, self.outputs = op, opset, [f"y{index}" for index in range(outputs)]
        self.attributes = {name: value for name, value in attributes.items() if value is not None}
        self.inputs = {f"x{index}": value for index, value in enumerate(inputs)}
        self.feeds = {k: np.asarray(v) for k, v in self.inputs.items() if isinstance(v, np.ndarray | np.generic)}

    def model(self, open_sizes=False):
        names = ["" if value is None else name for name, value in self.inputs.items()]
        declared = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim if open_sizes else value.shape
            )
            for name, value in self.feeds.items()
        ]
        stored = [
            numpy_helper.from_array(np.asarray(v.value), k) for k, v in self.inputs.items() if isinstance(v, Stored)
        ]
        node = helper.make_node(self.op, names, self.outputs, **self.attributes)
        graph = helper.make_graph([node], "g", declared, map(helper.make_empty_tensor_value_info, self.outputs), stored)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def graph(self, open_sizes=False):
        return ferrule.load(self.model(open_sizes))

    def program(self, device, open_sizes=False):
        return ferrule.compile(self.graph(open_sizes), device=device)

    def run(self, device):
        return list(self.program(device).run(self.feeds).values())

    def expected(self):
        return self.session().run(None, self.feeds)

    def session(self):
        import onnxruntime

        onnxruntime.set_default_logger_severity(4)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        model = self.model().SerializeToString()
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def __str__(self):
        arrays = [value.value if isinstance(value, Stored) else value for value in self.inputs.values()]
        shown = [a if a is None else a.tolist() if a.size <= 8 and a.ndim < 2 else a.shape for a in arrays]
        return f"{self.op}-{self.opset} {getattr(arrays[0], 'dtype', '')} {shown} {self.attributes}"


def assert_same(got, wanted, label="", tolerance=1e-4):
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{ours.shape}, not {theirs.shape}: {label}"
        if theirs.dtype.kind == "f":
            limit = max(tolerance, 4 * np.finfo(theirs.dtype).eps)
            np.testing.assert_allclose(ours, theirs, limit, limit, err_msg=str(label))
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=str(label))
