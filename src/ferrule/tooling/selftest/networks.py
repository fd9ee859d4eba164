"""ResNet and BERT with seeded weights, each written once for ferrule and for PyTorch.

The defaults are ResNet-50, with its batch norms folded, and MiniLM-L6.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ferrule import ops
from ferrule.ir import Array, Graph, Output, Parameter, TensorType


class Layers:
    """Builds ferrule's ops, and keeps the weights in the order in which they were asked for."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype, self.rng, self.weights = dtype, np.random.default_rng(0), list[Array]()

    def weight(self, *shape: int, scale: float, mean: float = 0) -> Output:
        self.weights.append((self.rng.standard_normal(shape, "f") * scale + mean).astype(self.dtype))
        return ops.constant(self.weights[-1])

    def conv(self, x: Output, taps: Output, bias: Output, stride: int, padding: int) -> Output:
        return ops.conv(x, taps, strides=stride, before=padding, after=padding) + bias[:, None, None]

    def max_pool(self, x: Output) -> Output:
        return ops.pool("maximum", x, 3, strides=2, before=1, after=1)

    def mean_pixel(self, x: Output) -> Output:
        return ops.reduce_mean(x, (2, 3))

    def dense(self, x: Output, matrix: Output, bias: Output) -> Output:
        return x @ matrix + bias

    def norm(self, x: Output, scale: Output, bias: Output) -> Output:
        return ops.normalize(x, -1, 1e-12) * scale + bias

    def attention(self, queries: Output, keys: Output, values: Output, scale: float, *mask: Output) -> Output:
        return ops.attention(queries, keys, values, scale, *mask)

    relu, gelu, take = staticmethod(ops.relu), staticmethod(ops.gelu), staticmethod(ops.take)
    reshape, transpose = staticmethod(ops.reshape), staticmethod(ops.transpose)


class TorchLayers:
    """The same in PyTorch, on the weights that `Layers` made."""

    def __init__(self, torch: Any, weights: Sequence[Any]) -> None:
        self.functional, self.weights = torch.nn.functional, list(weights)
        self.relu, self.gelu, self.reshape = self.functional.relu, self.functional.gelu, torch.reshape
        self.transpose = torch.permute

    def weight(self, *shape: int, scale: float, mean: float = 0) -> Any:
        return self.weights.pop(0)

    def conv(self, x: Any, taps: Any, bias: Any, stride: int, padding: int) -> Any:
        return self.functional.conv2d(x, taps, bias, stride, padding)

    def max_pool(self, x: Any) -> Any:
        return self.functional.max_pool2d(x, 3, 2, 1)

    def mean_pixel(self, x: Any) -> Any:
        return x.mean((2, 3))

    def dense(self, x: Any, matrix: Any, bias: Any) -> Any:
        return self.functional.linear(x, matrix.t(), bias)

    def norm(self, x: Any, scale: Any, bias: Any) -> Any:
        return self.functional.layer_norm(x, scale.shape, scale, bias, 1e-12)

    def attention(self, queries: Any, keys: Any, values: Any, scale: float, *mask: Any) -> Any:
        return self.functional.scaled_dot_product_attention(queries, keys, values, *mask, scale=scale)

    def take(self, table: Any, places: Any) -> Any:
        return self.functional.embedding(places, table)


@dataclass(frozen=True)
class Network:
    """`forward` takes either kind of layers, and then the inputs. Its result is "y"."""

    forward: Callable[..., Any]
    feeds: dict[str, Array]
    dtype: DTypeLike

    def build(self) -> tuple[Graph, list[Array]]:
        layers = Layers(self.dtype)
        inputs = [Parameter(name, TensorType(x.dtype, x.shape))() for name, x in self.feeds.items()]
        return Graph(inputs, {"y": self.forward(layers, *inputs)}), layers.weights


def _dense(f: Any, x: Any, count: int) -> Any:
    return f.dense(x, f.weight(x.shape[-1], count, scale=x.shape[-1] ** -0.5), f.weight(count, scale=0.1))


def resnet(
    dtype: DTypeLike,
    batch: int = 1,
    side: int = 224,
    width: int = 64,
    blocks: Sequence[int] = (3, 4, 6, 3),
    classes: int = 1000,
) -> Network:
    def conv(f: Any, x: Any, count: int, window: int = 1, stride: int = 1) -> Any:
        taps = f.weight(count, x.shape[1], window, window, scale=(x.shape[1] * window**2) ** -0.5)
        return f.conv(x, taps, f.weight(count, scale=0.1), stride, window // 2)

    def forward(f: Any, image: Any) -> Any:
        x = f.max_pool(f.relu(conv(f, image, width, 7, 2)))
        for stage, count in enumerate(blocks):
            for block in range(count):
                inner, stride = width << stage, 2 if stage and not block else 1
                y = conv(f, f.relu(conv(f, f.relu(conv(f, x, inner)), inner, 3, stride)), 4 * inner)
                x = f.relu(y + (x if block else conv(f, x, 4 * inner, 1, stride)))
        return _dense(f, f.mean_pixel(x), classes)

    image = np.random.default_rng(1).standard_normal((batch, 3, side, side), "f")
    return Network(forward, {"image": image.astype(dtype)}, dtype)


def bert(
    dtype: DTypeLike,
    batch: int = 1,
    length: int = 128,
    width: int = 384,
    heads: int = 12,
    layers: int = 6,
    words: int = 30522,
    is_masked: bool = False,
) -> Network:
    scale = math.sqrt(heads / width)

    def norm(f: Any, x: Any) -> Any:
        return f.norm(x, f.weight(width, scale=0.1, mean=1), f.weight(width, scale=0.1))

    def split(f: Any, x: Any) -> Any:
        return f.transpose(f.reshape(_dense(f, x, width), (batch, length, heads, width // heads)), (0, 2, 1, 3))

    def forward(f: Any, tokens: Any, *mask: Any) -> Any:
        x = norm(f, f.take(f.weight(words, width, scale=1), tokens) + f.weight(length, width, scale=1))
        for _ in range(layers):
            mixed = f.attention(split(f, x), split(f, x), split(f, x), scale, *mask)
            x = norm(f, x + _dense(f, f.reshape(f.transpose(mixed, (0, 2, 1, 3)), x.shape), width))
            x = norm(f, x + _dense(f, f.gelu(_dense(f, x, 4 * width)), width))
        return x

    rng = np.random.default_rng(1)
    feeds: dict[str, Array] = {"tokens": rng.integers(0, words, (batch, length))}
    if is_masked:
        feeds["mask"] = np.where(rng.random((batch, 1, 1, length)) < 0.2, -60000, 0).astype(dtype)
    return Network(forward, feeds, dtype)
