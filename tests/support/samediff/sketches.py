"""SameDiff files made node by node, as ND4J would lay them out, and graphs of ferrule's own to write."""

import numpy as np

import ferrule
from ferrule import ops
from ferrule.formats.samediff import Variable
from ferrule.formats.samediff.naming import name_hash
from ferrule.formats.samediff.records import Arguments, Encoding, FlatGraph, FlatNode
from ferrule.formats.samediff.writer import to_bytes
from ferrule.formats.variables import trainable

LOGIC = {"switch": 30, "merge": 60, "loop_cond": 70, "next_iteration": 80, "exit": 90, "enter": 100}


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


class Sketch:
    """Tensors are (id, index). An op is a name, or a pair of OpType and number."""

    def __init__(self):
        self.variables, self.nodes, self.last = [], [], 0

    def reserve(self):
        self.last += 1
        return self.last

    def value(self, array, name=None, **fields):
        id = self.reserve()
        self.variables.append(Variable(name or f"value{id}", array, (id, 0), **fields))
        return id, 0

    def placeholder(self, name, dtype, shape):
        return self.value(None, name, kind="placeholder", dtype=dtype, shape=shape)

    def op(self, op, *inputs, name=None, id=None, i=(), t=(), b=(), dimensions=(), types=(0,), scalar=None):
        id = id or self.reserve()
        key = op if isinstance(op, tuple) else (119, LOGIC[op]) if op in LOGIC else (21, name_hash(op))
        sources = tuple(each if isinstance(each, tuple) else self.value(np.asarray(each)) for each in inputs)
        arguments = Arguments(i, t, b, dimensions, types)
        self.nodes.append(FlatNode(id, name or f"node{id}", *key, str(op), sources, arguments, scalar=scalar))
        return id, 0

    def switch(self, value, predicate):
        id, _ = self.op("switch", value, predicate)
        return (id, 0), (id, 1)

    def loop(self, firsts, test, body):
        frame, ends = self.reserve(), [self.reserve() for _ in firsts]
        enters = [self.op("enter", first, i=(frame,)) for first in firsts]
        merges = [self.op("merge", enter, (end, 0)) for enter, end in zip(enters, ends, strict=True)]
        predicate = test(*merges)
        leaving, staying = zip(*(self.switch(merge, predicate) for merge in merges), strict=True)
        for value, end in zip(body(*staying), ends, strict=True):
            self.op("next_iteration", value, id=end)
        return [self.op("exit", value) for value in leaving]

    def bytes(self):
        # Nodes need not be in the order in which they run.
        return to_bytes(FlatGraph(self.variables, self.nodes[::-1]), Encoding())

    def run(self, device="reference", **feeds):
        return ferrule.compile(ferrule.load(self.bytes()), device).run(feeds)


def network():
    """Convolution, pooling and a dense layer, for any batch."""
    x, weights = ferrule.parameter("x", np.float32, ["batch", 2, 6, 6]), trainable("weights", floats(12, 3))
    hidden = ops.relu(ops.conv(x, ops.constant(floats(3, 2, 3, 3)).named("filters"), before=1, after=1)).named("hidden")
    rows = ops.reshape(ops.pool("maximum", hidden, (3, 3), strides=3), [x.shape[0], 12])
    return ferrule.Graph([x, weights], {"y": ops.softmax(rows @ weights)})


def collatz():
    """A branch inside a loop, which also fills a tensor array: the steps from `n` down to 1."""
    s = Sketch()
    handle = s.op("create_list", np.int32(0), types=(1, 5))

    def body(n, count, flow):
        odd, even = s.switch(n, s.op("equals", s.op("floormod", n, np.float32(2)), np.float32(0)))
        tripled = s.op("add", s.op("multiply", odd, np.float32(3)), np.float32(1))
        following = s.op("merge", s.op("realdiv", even, np.float32(2)), tripled)
        return following, s.op("add", count, np.int32(1)), s.op("write_list", handle, count, following, flow)

    firsts = [s.placeholder("n", np.float32, ()), s.value(np.int32(0)), (handle[0], 1)]
    _, count, flow = s.loop(firsts, lambda n, *_: s.op("loop_cond", s.op("greater", n, np.float32(1))), body)
    s.op("cast", count, i=(5,), name="count")
    indices = s.op("range", np.int32(0), s.op("size_list", handle, flow), np.int32(1))
    s.op("gather_list", handle, indices, flow, name="path", types=(5,))
    return s
