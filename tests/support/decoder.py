"""A small decoder whose cache and running total are state."""

import numpy as np
from support.models import floats

import ferrule
from ferrule import ops

TABLE = floats(2, 50, 16)
LINKS = {"past": "present", "total": "new_total"}


def decoder():
    tokens, past = ferrule.parameter("tokens", np.int64, ["n"]), ferrule.parameter("past", np.float32, [2, "seen", 16])
    total = ferrule.parameter("total", np.float32, [16])
    new = ops.take(ops.constant(TABLE), tokens, 1)
    present = ops.concat([past, ops.tanh(new)], 1)
    outputs = {"y": ops.attention(new, present, present, 0.25) + total + ops.reduce_sum(past) / 99, "present": present}
    return ferrule.Graph([tokens, past, total], outputs | {"new_total": total + ops.reduce_mean(new, (0, 1))})
