"""An op of a float16 model hands float32 to the next, unless it is a cast."""

import numpy as np
import pytest
from support.onnx_ops.one_node import DEVICES, Call, Stored, ints

import ferrule
from ferrule import ops

IMAGE = (1, 2, 4, 4)
UNARY = "Elu Celu Selu LeakyRelu HardSigmoid HardSwish Softplus Softsign Mish GlobalLpPool LpNormalization ReduceL2"
# An op, its inputs (a tuple is the shape of a float input), and its attributes.
CASES = [
    *((op, [IMAGE], {}) for op in UNARY.split()),
    ("AveragePool", [IMAGE], {"kernel_shape": [3, 3]}),
    ("LRN", [IMAGE], {"size": 3}),
    ("Gemm", [(3, 4), (4, 5), (5,)], {"alpha": 0.3}),
    ("Einsum", [(3, 4), (4, 5)], {"equation": "ij,jk->ik"}),
    ("Mean", [(9,), (9,), (9,)], {}),
    ("InstanceNormalization", [IMAGE, (2,), (2,)], {}),
    ("Resize", [IMAGE, None, None, Stored(ints(1, 2, 7, 7))], {"mode": "linear"}),
    ("GridSample", [IMAGE, (1, 3, 3, 2)], {}),
    ("GRU", [(3, 1, 2), (1, 6, 2), (1, 6, 2)], {"hidden_size": 2}),
    ("SoftmaxCrossEntropyLoss", [(3, 4), ints(0, 3, 1)], {"reduction": "none"}),
]


def call_in(dtype, op, inputs, attributes):
    random = np.random.default_rng(0)
    arrays = [random.normal(size=x).astype(np.float16).astype(dtype) if isinstance(x, tuple) else x for x in inputs]
    return Call(op, 20, *arrays, **attributes)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_the_next_op_reads_an_unrounded_result(case, device):
    call = call_in(np.float16, *case)
    graph = call.graph()
    longer = ferrule.Graph(graph.inputs.values(), {"y": ops.cast(graph.outputs["y0"], np.float32)})
    result = ferrule.compile(longer, device).run(call.feeds)["y"]
    np.testing.assert_allclose(result, call_in(np.float32, *case).expected()[0], 1e-5, 2e-6)
