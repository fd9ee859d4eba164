"""Seeded random graphs, and their check against the reference. FERRULE_SEEDS=1000 tries more of them."""

import os

import numpy as np
from support.comparing import difference

import ferrule
from ferrule import ops
from ferrule.ir.sizes import substitute, symbol
from ferrule.ops.reduction import reduce

SEEDS = int(os.environ.get("FERRULE_SEEDS", "40"))
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 32]


class Grower:
    """Each `add_` method makes a value from `x`, or returns None. All are continuous, so that errors stay small."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        shape = [self.pick([1, 2, "n"]), self.pick(SIZES), self.pick([5, 8, "m"]), self.pick(SIZES)]
        self.inputs = [ferrule.parameter(name, np.float32, shape[: 4 - seed % 3]) for name in "ab"]
        self.values = list(self.inputs)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def weights(self, *shape, scale=1.0):
        return ops.constant(self.rng.standard_normal(shape) * scale, np.float32)

    def partner(self, x):
        if self.rng.random() < 0.6:
            return self.pick([value for value in self.values if value.shape == x.shape] or [x])
        return self.weights(*(size if isinstance(size, int) and self.rng.random() < 0.4 else 1 for size in x.shape))

    def axis(self, x):
        return int(self.rng.integers(x.rank))

    def add_unary(self, x):
        return self.pick([ops.tanh, ops.relu, ops.sigmoid, ops.erf, ops.gelu, abs, ops.negative, ops.sin])(x)

    def add_binary(self, x):
        return self.pick([ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum])(x, self.partner(x))

    def add_affine(self, x):
        return (x * self.pick([1, 0.5, -0.7]) + self.pick([0, 0.3])) / self.pick([1, 2, 3])

    def add_choice(self, x):
        return ops.where(ops.less(x, 0), x * 0.1, ops.cast(ops.cast(x, np.float64) * 0.9, np.float32))

    def add_transpose(self, x):
        return ops.transpose(x, self.rng.permutation(x.rank).tolist())

    def add_reshape(self, x):
        axis = self.axis(x)
        if x.rank > 2 and axis:
            return ops.reshape(x, (*x.shape[: axis - 1], x.shape[axis - 1] * x.shape[axis], *x.shape[axis + 1 :]))
        if x.rank < 4:
            half = 2 if isinstance(x.shape[axis], int) and x.shape[axis] % 2 == 0 else 1
            return ops.reshape(x, (*x.shape[:axis], half, x.shape[axis] // half, *x.shape[axis + 1 :]))

    def add_slice(self, x):
        return x[(slice(None),) * self.axis(x) + (slice(None, None, self.pick([2, -1, -3])),)]

    def add_concat(self, x):
        other = self.pick([value for value in self.values if value.shape == x.shape])
        return ops.concat([x, ops.broadcast_to(self.partner(x), x.shape), other][: self.pick([2, 3])], self.axis(x))

    def add_pad(self, x):
        return ops.pad(x, *self.rng.integers(0, 2, (2, x.rank)).tolist(), self.pick([0, 0, 0.5]))

    def add_gather(self, x):
        axis = self.axis(x)
        return ops.take(x, (ops.iota(self.pick(SIZES[:7])) * self.pick([1, 3]) + 1) % x.shape[axis], axis)

    def add_scatter(self, x):
        places = ops.iota(x.shape[0]) // 2
        return ops.scatter(x, [places], ops.tanh(x), self.pick(["add", "replace", "maximum"]))

    def add_reduction(self, x):
        axes = {self.axis(x), self.axis(x)}
        result = reduce(self.pick(["mean", "maximum", "minimum"]), x, axes, keep=True)
        return self.pick([result, x - result, ops.cumulative("add", x, self.axis(x)) * 0.2])

    def add_sort(self, x):
        axis = self.axis(x)
        return ops.take_along_axis(x, ops.arg_sort(x, axis), axis)

    def add_norm(self, x):
        axis = self.axis(x)
        return self.pick([ops.softmax(x, axis), ops.normalize(x, axis, 0.1, self.pick([True, False]))])

    def add_product(self, x):
        if isinstance(depth := x.shape[-1], int):
            width = self.pick(SIZES)
            return (x @ self.weights(depth, width, scale=depth**-0.5) + self.weights(width)) * self.weights(width)

    def add_attention(self, x):
        if isinstance(x.shape[-2], int) and x.shape[-2] > 64:
            return None
        keys = ops.tanh(self.pick([value for value in self.values if value.shape == x.shape]))
        scores = ops.tanh(x) @ ops.move_axis(keys, -1, -2) * 0.1
        return ops.softmax(scores) @ x if self.rng.random() < 0.7 else scores

    def add_conv(self, x):
        if x.rank > 2 and isinstance(channels := x.shape[1], int):
            groups, window = self.pick([1, 1, channels]), self.pick([1, 3])
            count = groups * self.pick(SIZES if groups == 1 else [1, 1, 2])
            scale = (channels // groups * window ** (x.rank - 2)) ** -0.5
            weights = self.weights(count, channels // groups, *[window] * (x.rank - 2), scale=scale)
            y = ops.conv(x, weights, strides=self.pick([1, 1, 2]), before=window // 2, after=window // 2, groups=groups)
            return y * self.weights(count, *[1] * (x.rank - 2)) + self.partner(y)

    def add_conv_transpose(self, x):
        if x.rank > 2 and isinstance(channels := x.shape[1], int):
            weights = self.weights(channels, self.pick(SIZES[:5]), *[self.pick([2, 3])] * (x.rank - 2))
            return ops.conv_transpose(x, weights, strides=self.pick([1, 2])) / channels

    def add_pool(self, x):
        if x.rank > 2:
            return ops.pool(self.pick(["maximum", "add"]), x, 2, strides=self.pick([1, 2]), after=1)

    def graph(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        steps += [self.add_binary, self.add_conv, self.add_unary]
        largest = {size.atom: 9 for size in map(symbol, "nm")}
        while len(self.values) < 14:
            value = self.pick(steps)(self.pick(self.values[-3:]))
            if value is not None and substitute(value.type.size, largest) < 40_000:
                self.values.append(value)
        chosen = [*self.values[-2:], self.pick(self.values)]
        return ferrule.Graph(self.inputs, {f"y{number}": value for number, value in enumerate(chosen)})

    def feeds(self, n, m):
        shape = [size if isinstance(size, int) else {"n": n, "m": m}[str(size)] for size in self.inputs[0].shape]
        return {name: self.rng.standard_normal(shape, np.float32) for name in "ab"}


def check(grower, graph, program):
    reference = ferrule.compile(graph, device="reference")
    for sizes in [(2, 6), (3, 9), (1, 1), (2, 4)]:
        feeds = grower.feeds(*sizes)
        found = program.run(feeds)
        for name, wanted in reference.run(feeds).items():
            # One more element of size 1 gives the tolerance a floor, for results that cancel to nearly nothing.
            fault = difference(np.append(found[name], np.float32(1)), np.append(wanted, np.float32(1)), slack=10)
            assert found[name].shape == wanted.shape and fault is None, f"{name} at {sizes}: {fault}\n{graph}"
