"""Building a kernel takes a driver a tenth of a second or more, so suites are sampled unless FERRULE_OPENCL_ALL=1."""

import os
import warnings

import numpy as np
import pytest
from support.comparing import difference
from support.op_rows.building import build

import ferrule
from ferrule import ops

NEEDS_OPENCL = [pytest.mark.opencl]
EVERYTHING = os.environ.get("FERRULE_OPENCL_ALL") == "1"


def sample(items, count, start=0):
    """About `count` of them, evenly spread. The step is odd, since rows often come in pairs and fours."""
    step = 1 if EVERYTHING else max(len(items) // count, 1) | 1
    return items[start % step :: step]


def row_faults(rows):
    inputs, feeds = [], {}
    built = [build(row, str(number), inputs, feeds) for number, row in enumerate(rows)]
    graph = ferrule.Graph(inputs, {str(number): value for number, (value, _) in enumerate(built)})
    program, faults = ferrule.compile(graph, "opencl"), []
    for row, (value, arrays), found in zip(rows, built, program.run(feeds).values(), strict=True):
        with warnings.catch_warnings(action="ignore"):
            wanted = np.asarray(row.oracle(*arrays)).astype(value.dtype)
        if fault := difference(found, wanted, row.judged):
            faults.append(f"{row.label}: {fault}")
    return faults + program.host_ops


def assert_agrees(graph, feeds, program=None, slack=1):
    found = (program or ferrule.compile(graph, "opencl")).run(feeds)
    for name, wanted in ferrule.compile(graph, "reference").run(feeds).items():
        assert difference(found[name], wanted, slack=slack) is None, name


def every_template():
    """A small graph, and its feeds, that uses each kernel at sizes which fill no tile evenly."""
    rng = np.random.default_rng(0)

    def weights(*shape):
        return ops.constant(rng.standard_normal(shape) / 4, np.float32)

    feeds = {
        "image": rng.standard_normal((1, 3, 6, 5), np.float32),
        "rows": rng.standard_normal((2, 19, 37), np.float32),
        "codes": rng.integers(0, 256, (5, 21), np.uint8),
        "places": np.array([1, -1, 1]),
    }
    image, rows, codes, places = inputs = [ferrule.parameter(name, x.dtype, x.shape) for name, x in feeds.items()]
    features = ops.relu(ops.conv(image, weights(18, 3, 3, 3), before=1, after=1))
    features = ops.conv(features, weights(18, 1, 3, 3), before=1, after=1, groups=18)
    heads = rows[..., :6]
    outputs = {
        "pooled": ops.pool("maximum", features, 2, strides=2, after=1),
        "attended": ops.attention(heads, heads, rows[..., 6:11], 0.3, weights(19, 19)),
        "product": rows[0] @ ops.transpose(rows[1, :9]),
        "one_row": rows[0, :1] @ weights(37, 5),
        "integers": (ops.cast(codes, np.int32) - 7) @ ops.constant(rng.integers(-128, 128, (21, 6)), np.int32),
        "softmax": ops.softmax(rows[0, :3]),
        "norm": ops.normalize(rows[1, :3]),
        "sums": ops.reduce_sum(rows[..., :3], (0, 1)),
        "running": ops.cumulative("add", heads, 2),
        "best": ops.arg_sort(heads, 2, 2),
        "merged": ops.scatter(rows[0], [places], ops.take(rows[1], places), "add"),
    }
    return ferrule.Graph(inputs, outputs), feeds
