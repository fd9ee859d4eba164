"""Running small models on ferrule and on ONNX Runtime."""

import onnxruntime
import pytest
from support.onnx_ops.node_cases import assert_same

import ferrule

on_each_device = pytest.mark.parametrize("device", ["reference", "cpu"])


def run(source, device="reference", /, **feeds):
    return list(ferrule.compile(ferrule.load(source), device).run(feeds).values())


def assert_agrees(model, device, *feed_sets, tolerance=1e-5):
    """One program gives ONNX Runtime's results for each set of feeds in turn."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    oracle = onnxruntime.InferenceSession(model.SerializeToString(), options)
    program = ferrule.compile(ferrule.load(model), device)
    for feeds in feed_sets:
        assert_same(list(program.run(feeds).values()), oracle.run(None, feeds), tolerance, tolerance)
    return program
