"""Records what PyTorch gives for the cases, since it is too large to install for the tests.

PYTHONPATH=tests python tests/train/record_pytorch.py
"""

import math
from pathlib import Path

import numpy as np
import torch
from support.training import EDGES, LAYERS, LOSSES, OPTIMIZERS, SIZES, Probe, pattern
from torch.nn import functional as f


def activations(x):
    x = x * 3
    bell = torch.distributions.Normal(0, 1.5).log_prob(x).exp()
    pieces = torch.where(x.abs() < 1, x, x.sign() * (1 + 0.1 * (x.abs() - 1)))
    return torch.cat(
        [x.relu(), f.leaky_relu(x), f.selu(x), f.silu(x), bell, pieces, x.sigmoid(), x.tanh(), f.gelu(x)], 1
    )


def recurrent(kind, x, weight, recurrent_weight, bias, recurrent_bias=None):
    weights = {
        "weight_ih_l0": weight.T,
        "weight_hh_l0": recurrent_weight.T,
        "bias_ih_l0": bias,
        "bias_hh_l0": torch.zeros_like(bias) if recurrent_bias is None else recurrent_bias,
    }
    return torch.func.functional_call(kind(len(weight), len(recurrent_weight), batch_first=True), weights, x)[0]


def attention(x, w, causal):
    q, k, v = ((x @ w[i] + w[i + 1]).unflatten(-1, (2, 2)).transpose(-2, -3) for i in (0, 2, 4))
    return f.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(-2, -3).flatten(-2) @ w[6] + w[7]


def spectral(x, mixing, weight, bias):
    axes, kept = list(range(2, x.ndim)), mixing.shape[1:-2]
    ranges = [torch.arange(size) - (size // 2 if axis < len(kept) - 1 else 0) for axis, size in enumerate(kept)]
    spectrum, key = torch.fft.rfftn(x, dim=axes), (..., *torch.meshgrid(*ranges, indexing="ij"))
    mixed = spectrum.new_zeros(len(x), len(bias), *spectrum.shape[2:])
    mixed[key] = torch.einsum("bi...,...io->bo...", spectrum[key], torch.complex(*mixing))
    return torch.fft.irfftn(mixed, x.shape[2:], axes) + (x.movedim(1, -1) @ weight + bias).movedim(-1, 1)


def each_graph(function):
    """`function` gets a graph's vertex features and, for each vertex, its neighbors with the edges' features."""

    def run(_, *weights):
        results = []
        for index, (size, edges) in enumerate(zip(SIZES, EDGES, strict=True)):
            near = [[] for _ in range(size)]
            for (a, b), features in zip(edges, torch.tensor(pattern((len(edges), 2), 9 + index)), strict=True):
                for one, other in {(a, b), (b, a)}:
                    near[one].append((other, features))
            results.append(function(torch.tensor(pattern((size, 3), index)), near, *weights))
        return torch.stack(results)

    return run


def kipf(x, near, first, bias, second):
    matrix = torch.zeros(len(x), len(x))
    for v, row in enumerate(near):
        for u, _ in row:
            matrix[v, u] = 1 / math.sqrt(len(row) * len(near[u]))
    return (matrix @ (matrix @ x @ first + bias).tanh() @ second).mean(0)


def duvenaud(x, near, *weights):
    total = 0
    for weight, readout in zip(weights[::2], weights[1::2], strict=True):
        heard = [sum((torch.cat([x[u], e]) / len(row) for u, e in row), torch.zeros(weight.shape[1])) for row in near]
        x = torch.stack(
            [m @ weight[min(max(len(row), 1), 3) - 1] for m, row in zip(heard, near, strict=True)]
        ).sigmoid()
        total = total + (x @ readout).softmax(1).sum(0)
    return total


def messages(aggregate, readout):
    def run(x, near, weight, bias):
        sent = [[torch.cat([x[u], x[v], e]) @ weight + bias for u, e in row] for v, row in enumerate(near)]
        return readout(x + torch.stack([aggregate(torch.stack(row), 0) if row else torch.zeros(3) for row in sent]), 0)

    return each_graph(run)


IN_PYTORCH = {
    "dense": lambda x, w, b: (x @ w + b).softmax(-1),
    "activations": activations,
    "conv 1d": lambda x, w, b: f.max_pool1d(f.conv1d(x, w, b, 2, 4, 2), 3, 2),
    "conv 2d": lambda x, w, b: f.avg_pool2d(f.conv2d(x, w, b, 1, "same", 1, 2), 3, None, 1, count_include_pad=False),
    "conv 3d": lambda x, w, b: f.max_pool3d(f.conv3d(f.pad(x, [1] * 6, "circular"), w, b), 2),
    "pad": lambda x: f.pad(f.pad(f.pad(x, (1, 1, 1, 2), "reflect"), [1] * 4, "replicate"), (2, 0)),
    "batch norm": lambda x, scale, bias: f.batch_norm(x, None, None, scale, bias, training=True),
    "layer norm": lambda x, scale, bias: f.layer_norm(x, [5], scale, bias),
    "embedding": f.embedding,
    "rnn": lambda x, *w: recurrent(torch.nn.RNN, x, *w),
    "lstm": lambda xs, *w: torch.stack([recurrent(torch.nn.LSTM, x, *w)[-1] for x in xs]),
    "gru": lambda x, last_bias, *w: recurrent(torch.nn.GRU, x, *w, last_bias)[:, -1],
    "attention": lambda xs, *w: torch.stack([recurrent(torch.nn.RNN, attention(x, w, False), *w[8:])[-1] for x in xs]),
    "causal attention": lambda x, *w: attention(x, w, True),
    "spectral 1d": spectral,
    "spectral 2d": spectral,
    "kipf": each_graph(kipf),
    "duvenaud": each_graph(duvenaud),
    "mean messages": messages(torch.mean, torch.amax),
    "max messages": messages(torch.amax, torch.sum),
    "mse": f.mse_loss,
    "mae": f.l1_loss,
    "huber": lambda x, y: f.huber_loss(x, y, delta=0.8),
    "labels": f.cross_entropy,
    "shares": f.cross_entropy,
    "categorical": f.cross_entropy,
    "binary": f.binary_cross_entropy_with_logits,
    "likelihood": f.nll_loss,
    "plain": lambda w: torch.optim.SGD(w, 0.1),
    "momentum": lambda w: torch.optim.SGD(w, 0.1, 0.9),
    "nesterov": lambda w: torch.optim.SGD(w, 0.1, 0.8, nesterov=True),
    "rmsprop": lambda w: torch.optim.RMSprop(w, 0.05, 0.9),
    "adagrad": lambda w: torch.optim.Adagrad(w, 0.1),
    "adam": torch.optim.Adam,
    "adamw": lambda w: torch.optim.AdamW(w, 0.1, weight_decay=0.2),
}


def loss_and_gradients(loss, weights):
    return torch.cat([part.flatten() for part in (loss, *torch.autograd.grad(loss, weights))]).detach().numpy()


def layer(name):
    probe = Probe(name)
    weights = [torch.tensor(v.value, requires_grad=True) for v in probe.variables().values() if v.trainable]
    if probe.offset is not None:
        y = IN_PYTORCH[name](torch.tensor(probe.data) + weights[0], *weights[1:])
    elif isinstance(probe.data, list):
        y = IN_PYTORCH[name]([torch.tensor(x) for x in probe.data if isinstance(x, np.ndarray)], *weights)
    else:
        y = IN_PYTORCH[name](torch.tensor(probe.data), *weights)
    y = y.flatten(1)
    return loss_and_gradients(
        (y * torch.tensor(pattern(y.shape[1:], 5)) * (1 + torch.arange(len(y)))[:, None]).sum(), weights
    )


def loss(name):
    outputs = torch.tensor(pattern((4, 3)) * 2, requires_grad=True)
    return loss_and_gradients(IN_PYTORCH[name](outputs, torch.tensor(LOSSES[name][1])), [outputs])


def optimized(name):
    weights = [torch.tensor(pattern(shape, 2), requires_grad=True) for shape in [(3, 2), (2,)]]
    optimizer = IN_PYTORCH[name](weights)
    for step in range(1, 9):
        optimizer.zero_grad()
        value = f.mse_loss(torch.tensor(pattern((4, 3), step)) @ weights[0] + weights[1], torch.tensor(pattern((4, 2))))
        if name == "plain":
            value = value + sum(0.02 * w.abs().sum() + 0.03 * w.square().sum() for w in weights)
        value.backward()
        if name == "momentum":
            for weight in weights:
                weight.grad.clamp_(-0.2, 0.3)
            torch.nn.utils.clip_grad_norm_(weights, 0.4)
        if name == "adam":
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + 0.5 * step)
        optimizer.step()
    return torch.cat([weight.flatten() for weight in weights]).detach().numpy()


if __name__ == "__main__":
    groups = [(layer, LAYERS), (loss, LOSSES), (optimized, OPTIMIZERS)]
    np.savez(Path(__file__).with_name("pytorch.npz"), **{name: run(name) for run, names in groups for name in names})
