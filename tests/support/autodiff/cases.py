"""Functions to differentiate, each with PyTorch's spelling of it for `against_pytorch.py`."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import ferrule
from ferrule import ops
from ferrule.autodiff import gradients
from ferrule.ops.recurrence import recur
from ferrule.ops.sparse import propagate


@dataclass
class Case:
    function: Callable
    shapes: list
    # Takes the torch module first.
    pytorch: Callable | None = None
    low: float = -1.5
    high: float = 1.5

    def feeds(self, dtype):
        random = np.random.default_rng(zlib.crc32(repr(self.shapes).encode()))
        arrays = [random.uniform(self.low, self.high, shape).astype(np.float32) for shape in self.shapes]
        return {f"x{n}": array.astype(dtype) for n, array in enumerate(arrays)}

    def graph(self, dtype, order=0, is_open=False):
        """Order 0 gives a weighted sum of the function. Each further order, one of the gradients before it."""
        shapes = [[None if is_open else size for size in shape] for shape in self.shapes]
        inputs = [ferrule.parameter(f"x{n}", dtype, shape) for n, shape in enumerate(shapes)]
        loss = weighted_sum([self.function(*inputs)])
        for _ in range(order):
            loss = weighted_sum(gradients(loss, inputs))
        return ferrule.Graph(inputs, {"loss": loss})


def weighted_sum(values):
    """Not linear, so that every gradient rule is itself differentiated at the next order."""
    total = 0
    for value in values:
        flat = ops.reshape(value, [-1])
        total = total + ops.reduce_sum(ops.sin(flat * 0.25 + ops.cast(ops.iota(flat.shape[0]) % 7, flat.dtype)))
    return total


CASES = {}

for name in [
    "negative",
    "absolute",
    "exp",
    "expm1",
    "sigmoid",
    "erf",
    "sin",
    "cos",
    "sinh",
    "cosh",
    "tanh",
    "atan",
    "asinh",
    "floor",
    "ceil",
    "round",
    "sign",
    "relu",
]:
    CASES[name] = Case(getattr(ops, name), [(3, 5)], lambda t, x, name=name: getattr(t, name)(x))
for name in ["sqrt", "log", "log1p", "tan", "asin", "acos", "atanh"]:
    CASES[name] = Case(getattr(ops, name), [(3, 5)], lambda t, x, name=name: getattr(t, name)(x), 0.2, 0.8)
CASES["acosh"] = Case(ops.acosh, [(3, 5)], lambda t, x: t.acosh(x), 1.2, 3)
for name in ["add", "subtract", "multiply", "divide", "maximum", "minimum", "power", "remainder", "modulo"]:
    theirs = {"power": "pow", "remainder": "fmod", "modulo": "remainder"}.get(name, name)
    CASES[name] = Case(getattr(ops, name), [(2, 1, 4), (3, 1)], lambda t, *xs, n=theirs: getattr(t, n)(*xs), 0.4, 2)
for name, theirs in {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}.items():
    CASES[f"reduce {name}"] = Case(
        lambda x, n=name: getattr(ops, f"reduce_{n}")(x, (0, 2)),
        [(2, 3, 4)],
        lambda t, x, n=theirs: getattr(t, n)(x, (0, 2)),
    )
for name, theirs in {"add": "cumsum", "multiply": "cumprod", "maximum": "cummax", "minimum": "cummin"}.items():
    CASES[f"cumulative {name}"] = Case(
        lambda x, n=name: ops.cumulative(n, x, 1),
        [(2, 5, 3)],
        lambda t, x, n=theirs: getattr(t, n)(x, 1)[0] if "cumm" in n else getattr(t, n)(x, 1),
    )

PLACES, SOURCES, TARGETS = np.array([2, 0, 2, 3, 2]), np.array([0, 3, 1, 1, -1, 2]), np.array([2, 0, 2, 4, 0, 2])
for name, theirs in {"add": "sum", "multiply": "prod", "maximum": "amax", "minimum": "amin"}.items():
    for width in (2, 70):
        CASES[f"scatter {name} {width}"] = Case(
            lambda x, u, n=name: ops.scatter(x, [ops.constant(PLACES)], u, n),
            [(4, width), (5, width)],
            lambda t, x, u, n=theirs: x.scatter_reduce(0, t.tensor(PLACES)[:, None].expand(u.shape), u, n),
        )


def _convolution(name, x, weights, transposed=False, strides=1, dilations=1, padding=0, groups=1):
    ours = ops.conv_transpose if transposed else ops.conv
    theirs = f"conv{'_transpose' * transposed}{len(x) - 2}d"
    CASES[name] = Case(
        lambda x, w: ours(x, w, strides=strides, dilations=dilations, before=padding, after=padding, groups=groups),
        [x, weights],
        lambda t, x, w: getattr(t.nn.functional, theirs)(
            x, w, stride=strides, dilation=dilations, padding=padding, groups=groups
        ),
        -0.5,
        0.5,
    )


_convolution("conv 1-D", (2, 3, 11), (4, 3, 3), strides=3, dilations=2, padding=2)
_convolution("conv 2-D", (3, 2, 15, 14), (19, 2, 3, 3), padding=1)
_convolution("conv wide", (2, 32, 5, 4), (70, 32, 3, 3), strides=2, padding=1)
_convolution("conv pointwise", (2, 17, 4, 5), (5, 17, 1, 1), strides=2, padding=1)
_convolution("conv grouped", (2, 4, 6, 7), (6, 2, 2, 3), strides=(2, 1), dilations=(1, 2), groups=2)
_convolution("conv depthwise", (2, 18, 6, 5), (18, 1, 3, 3), padding=1, groups=18)
_convolution("conv depthwise strided", (2, 3, 6, 5), (3, 1, 3, 3), strides=2, padding=1, groups=3)
_convolution("conv 3-D", (1, 2, 4, 5, 4), (3, 2, 2, 3, 2), strides=(1, 2, 1), padding=(1, 0, 2))
_convolution("conv transpose 1-D", (2, 4, 5), (4, 3, 3), True, dilations=2, padding=1, groups=2)
_convolution("conv transpose 2-D", (2, 3, 4, 3), (3, 2, 3, 2), True, strides=2, padding=(1, 0))
_convolution("conv transpose 3-D", (1, 2, 2, 3, 2), (2, 2, 2, 2, 2), True, strides=(2, 1, 3))


def _pooling(name, x, window, strides, padding=0):
    rank = len(x) - 2
    for combine, theirs, factor in (("maximum", "max", 1), ("add", "avg", window**rank)):
        CASES[f"pool {combine} {name}"] = Case(
            lambda x, c=combine: ops.pool(c, x, window, strides=strides, before=padding, after=padding),
            [x],
            lambda t, x, n=theirs, f=factor: (
                getattr(t.nn.functional, f"{n}_pool{rank}d")(x, window, strides, padding) * f
            ),
        )


_pooling("1-D", (2, 3, 9), 2, 3)
_pooling("2-D", (2, 17, 5, 6), 2, 2)
_pooling("overlapping", (1, 3, 7, 6), 4, 1, 1)
_pooling("3-D", (1, 2, 4, 5, 4), 3, 2, 1)


def gated_cell(hidden, memory, entry, weights, bias):
    gate, new = ops.split(entry + hidden @ ops.transpose(weights) + bias, 1, [hidden.shape[1]] * 2)
    memory = memory * ops.sigmoid(gate) + ops.tanh(new)
    return [ops.tanh(memory), memory]


def running_product_cell(state, entry):
    return [ops.cumulative("multiply", ops.tanh(state + entry) + 0.5, -1)]


def nested_cell(state, entries):
    """Its own recurrence has two states, and a trip for each row of the entry."""
    first, second = recur(lambda a, b, x: [ops.tanh(a * x + b), a], [state, state * 0.5], [entries])
    return [ops.reduce_sum(first * second, 0) * 0.25]


def _gated_in_pytorch(t, hidden, memory, entries, weights, bias):
    history = [hidden]
    for entry in entries:
        gate, new = (entry + history[-1] @ weights.T + bias).chunk(2, 1)
        memory = memory * gate.sigmoid() + new.tanh()
        history.append(memory.tanh())
    return t.stack(history)


def _same(function, *shapes):
    return Case(function, list(shapes), lambda t, *xs: function(*xs))


CASES |= {
    "square": _same(lambda x: x**2 + x**3 + x**0, (4,)),
    "one value twice": _same(lambda x: x * x / (x * x + 1), (4,)),
    "slices": _same(lambda x: x[1:, ::2] * x[:-1, 1::2] + x[0, :3], (3, 6)),
    "matmul": _same(lambda a, b: a @ b, (3, 4), (4, 5)),
    "matmul by vector": _same(lambda a, b: a @ b, (2, 3, 4), (4,)),
    "matmul of batches": _same(lambda a, b: a @ b, (2, 1, 3, 4), (3, 4, 2)),
    "matmul of rows": _same(lambda a, b: a @ b, (2, 3, 64), (64, 64)),
    "backward slices": Case(lambda x: x[::-1, -2::-3], [(3, 8)], lambda t, x: x.flip(0, 1)[:, 1::3]),
    "where": Case(
        lambda a, b: ops.where(ops.less(a, b), a * a, b), [(3, 4), (4,)], lambda t, a, b: t.where(a < b, a * a, b)
    ),
    "clip": Case(lambda x: ops.clip(x, -0.5, 1), [(20,)], lambda t, x: x.clamp(-0.5, 1)),
    "transpose": Case(lambda x: ops.transpose(x, (2, 0, 1)), [(2, 19, 35)], lambda t, x: x.permute(2, 0, 1)),
    "broadcast": Case(lambda x: ops.broadcast_to(x, (2, 3, 4)), [(3, 1)], lambda t, x: x.expand(2, 3, 4)),
    "concat": Case(lambda a, b: ops.concat([a, b, a], 1), [(2, 3), (2, 1)], lambda t, a, b: t.cat([a, b, a], 1)),
    "pad": Case(
        lambda x: ops.pad(x, (1, -1), (0, 2), 3), [(2, 4)], lambda t, x: t.nn.functional.pad(x, (-1, 2, 1, 0), value=3)
    ),
    "take": Case(
        lambda x: ops.take(x, ops.constant([[0, -1], [2, 0]]), 1),
        [(2, 3, 9)],
        lambda t, x: x[:, t.tensor([[0, -1], [2, 0]])],
    ),
    "gather": Case(
        lambda x: ops.gather(x, [ops.constant(PLACES), ops.constant(1)], 1),
        [(2, 4, 2, 3)],
        lambda t, x: x[:, PLACES, 1],
    ),
    "sort": Case(
        lambda x: ops.take_along_axis(x, ops.arg_sort(x, 1, 3, True), 1), [(3, 6)], lambda t, x: x.topk(3, 1)[0]
    ),
    "scatter replace": Case(lambda x, u: ops.scatter(x, [ops.constant(PLACES)], u), [(4, 2), (5, 1)]),
    "product": Case(lambda x: ops.reduce_product(x, (0, 2)), [(2, 3, 4)], lambda t, x: x.prod(2).prod(0)),
    "pool with gaps": Case(
        lambda x: ops.pool("maximum", x, 2, dilations=2, before=(1, 0), after=(0, 1)), [(1, 2, 5, 5)]
    ),
    "sum pool with gaps": Case(lambda x: ops.pool("add", x, 2, strides=2, dilations=3, before=(4, 0)), [(1, 2, 5, 5)]),
    "extended conv transpose": Case(
        lambda x, w: ops.conv_transpose(x, w, strides=2, before=-1, after=-3), [(1, 2, 3), (2, 2, 2)]
    ),
    "relu then pool": Case(
        lambda x, b: ops.pool("maximum", ops.relu(x + b), 2, strides=2),
        [(2, 3, 4, 5), (3, 1, 1)],
        lambda t, x, b: t.max_pool2d((x + b).relu(), 2),
    ),
    "softmax": Case(lambda x: ops.softmax(x, 1), [(2, 5, 3)], lambda t, x: x.softmax(1)),
    "log softmax": Case(ops.log_softmax, [(3, 5)], lambda t, x: x.log_softmax(-1)),
    "layer norm": Case(lambda x: ops.normalize(x, (1, 2)), [(2, 3, 4)], lambda t, x: t.layer_norm(x, (3, 4))),
    "RMS norm": Case(lambda x: ops.normalize(x, centered=False), [(2, 5)], lambda t, x: t.rms_norm(x, (5,), eps=1e-5)),
    "gelu": Case(ops.gelu, [(9,)], lambda t, x: t.nn.functional.gelu(x)),
    "tanh gelu": Case(lambda x: ops.gelu(x, True), [(9,)], lambda t, x: t.nn.functional.gelu(x, approximate="tanh")),
    "attention": Case(
        lambda q, k, v, mask: ops.attention(q, k, v, 0.5, mask),
        [(2, 3, 4), (1, 5, 4), (1, 5, 2), (3, 5)],
        lambda t, q, k, v, mask: (q @ k.mT * 0.5 + mask).softmax(-1) @ v,
    ),
    "self-attention": Case(lambda x: ops.attention(x, x, x, 1), [(3, 4)], lambda t, x: (x @ x.T).softmax(-1) @ x),
    "propagate": Case(
        lambda x, w: propagate(x, ops.constant(SOURCES), ops.constant(TARGETS), w, 5),
        [(4, 20), (6,)],
        lambda t, x, w: x.new_zeros(5, 20).index_add(0, t.tensor(TARGETS), x[SOURCES] * w[:, None]),
    ),
    "recurrence": Case(
        lambda h, c, xs, w, b: recur(gated_cell, [h, c], [xs], [w, b])[0],
        [(2, 3), (2, 3), (4, 2, 6), (6, 3), (6,)],
        _gated_in_pytorch,
    ),
    "running product in a recurrence": Case(
        lambda h, xs: recur(running_product_cell, [h], [xs])[0], [(2, 3), (4, 2, 3)]
    ),
    "recurrence in a recurrence": Case(lambda h, xs: recur(nested_cell, [h], [xs])[0], [(3,), (4, 2, 3)]),
    "nonzero": Case(
        lambda x: ops.take(x, ops.true_positions(ops.greater(x, 0))) ** 2, [(9,)], lambda t, x: x[x > 0] ** 2
    ),
}
