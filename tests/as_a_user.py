"""Small ONNX models from text, and Python in a process of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx import numpy_helper, parser

TESTS = Path(__file__).parent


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


def start_python(*arguments, **environment):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | {key: str(value) for key, value in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, start_new_session=True, **pipes)


def finish(process, status=0):
    """What the process wrote to stdout and stderr, once it has ended with `status`."""
    try:
        output, errors = process.communicate(timeout=300)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)  # Its forked children too, which hold the pipes open.
        raise AssertionError(f"the process hung: {process.communicate()}") from None
    assert process.returncode == status, f"exit status {process.returncode}\n{output}\n{errors}"
    return output, errors


def python(*arguments, status=0, **environment):
    return finish(start_python(*arguments, **environment), status)
