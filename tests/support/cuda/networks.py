"""ResNet and BERT with seeded weights. The defaults are ResNet-50 and MiniLM-L6."""

import math

import numpy as np

import ferrule
from ferrule import ops


def _weights(dtype):
    rng = np.random.default_rng(0)
    return rng, lambda *shape, scale: ops.constant((rng.standard_normal(shape, "f") * scale).astype(dtype))


def resnet(dtype, batch=1, side=224, width=64, blocks=(3, 4, 6, 3), classes=1000):
    rng, weights = _weights(dtype)

    def conv(x, count, window=1, stride=1):
        taps = weights(count, x.shape[1], window, window, scale=(x.shape[1] * window**2) ** -0.5)
        y = ops.conv(x, taps, strides=stride, before=window // 2, after=window // 2)
        return y + weights(count, 1, 1, scale=0.1)

    image = ferrule.parameter("image", dtype, [batch, 3, side, side])
    x = ops.pool("maximum", ops.relu(conv(image, width, 7, 2)), 3, strides=2, before=1, after=1)
    for stage, count in enumerate(blocks):
        for block in range(count):
            inner, stride = width << stage, 2 if stage and not block else 1
            y = conv(ops.relu(conv(ops.relu(conv(x, inner)), inner, 3, stride)), 4 * inner)
            x = ops.relu(y + (x if block else conv(x, 4 * inner, 1, stride)))
    scores = ops.reduce_mean(x, (2, 3)) @ weights(x.shape[1], classes, scale=x.shape[1] ** -0.5)
    return ferrule.Graph([image], {"y": scores}), {"image": rng.standard_normal(image.shape).astype(dtype)}


def bert(dtype, batch=1, length=128, width=384, heads=12, layers=6, words=30522):
    rng, weights = _weights(dtype)

    def dense(x, count):
        return x @ weights(x.shape[-1], count, scale=x.shape[-1] ** -0.5) + weights(count, scale=0.1)

    def norm(x):
        return ops.normalize(x, -1, 1e-12) * (weights(width, scale=0.1) + 1) + weights(width, scale=0.1)

    def split(x):
        return ops.transpose(ops.reshape(x, (batch, length, heads, width // heads)), (0, 2, 1, 3))

    tokens = ferrule.parameter("tokens", np.int64, [batch, length])
    mask = ferrule.parameter("mask", dtype, [batch, 1, 1, length])
    x = norm(ops.take(weights(words, width, scale=1), tokens) + weights(length, width, scale=1))
    for _ in range(layers):
        mixed = ops.attention(*(split(dense(x, width)) for _ in "qkv"), math.sqrt(heads / width), mask)
        x = norm(x + dense(ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), x.shape), width))
        x = norm(x + dense(ops.gelu(dense(x, 4 * width)), width))
    padding = np.where(rng.random(mask.shape) < 0.2, -60000, 0).astype(dtype)
    return ferrule.Graph([tokens, mask], {"y": x}), {"tokens": rng.integers(0, words, tokens.shape), "mask": padding}


SMALL = {
    "resnet": lambda dtype: resnet(dtype, batch=3, side=22, width=8, blocks=(2, 1), classes=10),
    "bert": lambda dtype: bert(dtype, batch=2, length=21, width=32, heads=2, layers=2, words=50),
}
WHOLE = {"resnet50": resnet, "minilm": bert}
