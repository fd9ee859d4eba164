"""Layers, losses and optimizers whose results in PyTorch are recorded in pytorch.npz by record_pytorch.py."""

from functools import partial

import numpy as np

from ferrule import nn, ops, train


def pattern(shape, salt=0):
    """Irregular numbers from -1 to 1 that no generator's version can change."""
    counts = np.arange(1, np.prod(shape, dtype=int) + 1)
    return np.sin(counts * counts * 0.37 + salt).reshape(shape).astype(np.float32)


EDGES = [[(0, 1), (1, 2), (2, 0), (2, 3)], [], [(0, 1), (0, 2), (0, 3), (0, 4), (1, 1)]]
SIZES, LENGTHS = (5, 1, 5), (4, 1, 3)


def graphs():
    return [
        nn.GraphData(pattern((size, 3), index), edges, pattern((len(edges), 2), 9 + index))
        for index, (size, edges) in enumerate(zip(SIZES, EDGES, strict=True))
    ]


def sequences():
    return [pattern((length, 3), index) for index, length in enumerate(LENGTHS)]


class Messages(nn.MessagePassing):
    def __init__(self, aggregation):
        self.aggregation, self.dense = aggregation, nn.Dense(3)

    def message(self, source, target, edge):
        return self.dense(nn.concat([source, target, edge]))

    def update(self, vertices, received):
        return vertices + received


ACTIVATIONS = (nn.relu, nn.leaky_relu, nn.selu, nn.swish, nn.gaussian, nn.piecewise, nn.sigmoid, nn.tanh, nn.gelu)


def line(*layers):
    return nn.Sequential(*layers)


# A function that makes the layer, and its input: a shape, or a function that makes the samples.
LAYERS = {
    "dense": (lambda: nn.Dense(5, nn.softmax), (3, 2, 4)),
    "activations": (lambda: lambda x: nn.concat([function(x * 3) for function in ACTIVATIONS]), (3, 5)),
    "conv 1d": (lambda: line(nn.Conv(4, 3, stride=2, dilation=2, padding="full"), nn.MaxPool(3, stride=2)), (2, 3, 11)),
    "conv 2d": (lambda: line(nn.Conv(4, (2, 3), padding="same", groups=2), nn.AveragePool(3, padding=1)), (2, 4, 6, 5)),
    "conv 3d": (lambda: line(nn.Conv(2, 2, padding=1, padding_mode="circular"), nn.MaxPool(2)), (2, 2, 3, 4, 3)),
    "pad": (lambda: line(nn.Pad([(1, 2), 1], "reflect"), nn.Pad(1, "replicate"), nn.Pad([0, (2, 0)])), (2, 1, 3, 3)),
    "batch norm": (nn.BatchNorm, (3, 2, 2, 3, 2)),
    "layer norm": (nn.LayerNorm, (3, 2, 5)),
    "embedding": (lambda: nn.Embedding(4, 3), lambda: np.array([[0, 3, 3], [1, 0, 3]])),
    "rnn": (lambda: nn.RNN(4), (2, 5, 3)),
    "lstm": (lambda: nn.LSTM(4, last=True), sequences),
    "gru": (lambda: nn.GRU(4, last=True), (2, 5, 3)),
    "attention": (lambda: line(nn.Attention(4, 2), nn.RNN(2, last=True)), sequences),
    "causal attention": (lambda: nn.Attention(4, 2, causal=True), (2, 5, 3)),
    "spectral 1d": (lambda: nn.Spectral(3, 4), (2, 2, 7)),
    "spectral 2d": (lambda: nn.Spectral(3, (2, 3)), (2, 2, 5, 8)),
    "kipf": (lambda: line(nn.Kipf(4, nn.tanh, bias=True), nn.Kipf(2), nn.mean_vertices), graphs),
    "duvenaud": (lambda: nn.Duvenaud([4, 2], 3, degrees=(1, 3)), graphs),
    "mean messages": (lambda: line(Messages("mean"), nn.max_vertices), graphs),
    "max messages": (lambda: line(Messages("max"), nn.sum_vertices), graphs),
}


class Probe(nn.Module):
    """Gives an array input a gradient too, and weighs each output differently."""

    def __init__(self, name):
        make, source = LAYERS[name]
        self.data = source() if callable(source) else pattern(source)
        self.offset, self.layer = None if callable(source) else nn.Variable(np.zeros(source)), make()
        self.graph(self.data)
        for salt, (path, variable) in enumerate(self.variables().items(), 1):
            if path != "offset":
                variable.value = pattern(variable.value.shape, salt) * 0.7

    def __call__(self, x):
        y = nn.flatten(self.layer(x if self.offset is None else x + self.offset()))
        return ops.reduce_sum(y * pattern(y.shape[1:], 5) * (1 + ops.cast(ops.iota(y.shape[0]), y.dtype))[:, None])


LABELS, SHARES = np.array([2, 0, 1, 2]), np.abs(pattern((4, 3), 1))
# The loss of raw outputs, and its targets.
LOSSES = {
    "mse": (train.mse, SHARES),
    "mae": (train.mae, SHARES),
    "huber": (partial(train.huber, limit=0.8), SHARES),
    "labels": (train.cross_entropy, LABELS),
    "shares": (train.cross_entropy, SHARES),
    "categorical": (lambda x, y: train.categorical_cross_entropy(nn.softmax(x), y), LABELS),
    "binary": (lambda x, y: train.binary_cross_entropy(nn.sigmoid(x), y), SHARES),
    "likelihood": (train.negative_log_likelihood, LABELS),
}

OPTIMIZERS = {
    "plain": train.SGD(0.1, l1=0.02, l2=0.03),
    "momentum": train.SGD(0.1, momentum=0.9, clip_range=(-0.2, 0.3), clip_norm=0.4),
    "nesterov": train.SGD(0.1, momentum=0.8, nesterov=True),
    "rmsprop": train.RMSprop(0.05),
    "adagrad": train.Adagrad(0.1),
    "adam": train.Adam(train.InverseDecay(0.1, 0.5)),
    "adamw": train.AdamW(0.1, weight_decay=0.2),
}


def random_graphs(count, seed=0, largest=12):
    generator = np.random.default_rng(seed)
    graphs = []
    for size in generator.integers(1, largest, count):
        edges = generator.integers(0, size, (generator.integers(0, 2 * size), 2))
        graphs.append(nn.GraphData(generator.normal(size=(size, 3)), edges, generator.normal(size=(len(edges), 2))))
    return graphs
