"""Activations and other layers without weights. They take plain values, graphs and sequences alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce, wraps
from typing import Any, Concatenate, ParamSpec

from ferrule import autodiff, ops
from ferrule.errors import ShapeError
from ferrule.ir import Output
from ferrule.ir.sizes import product
from ferrule.nn.graphs import Graphs, Sequences, map_rows, rows_of, with_rows
from ferrule.ops.elementwise import at_least_float32

Settings = ParamSpec("Settings")
Activation = Callable[[Any], Any] | None


def _on_rows(function: Callable[Concatenate[Output, Settings], Output]) -> Callable[Concatenate[Any, Settings], Any]:
    @wraps(function)
    def apply(x: Any, /, *settings: Settings.args, **named: Settings.kwargs) -> Any:
        return map_rows(lambda rows: function(at_least_float32(rows), *settings, **named), x)

    apply.takes_batches = True  # type: ignore[attr-defined]
    return apply


def activated(activation: Activation, x: Any) -> Any:
    """Somebody else's function gets a plain value, and since it may mix rows, one without padding."""
    if activation is None:
        return x
    if not callable(activation):
        raise ShapeError(f"an activation is a function such as nn.relu, not {activation!r}")
    if getattr(getattr(activation, "func", activation), "takes_batches", False):
        return activation(x)
    return with_rows(x, activation(x.vertices if isinstance(x, Graphs) else rows_of(x)))


def default_initializer(activation: Activation) -> str:
    function = getattr(activation, "func", activation)
    return "lecun_normal" if function is selu else "he_uniform" if function in (relu, leaky_relu) else "glorot_uniform"


@_on_rows
def relu(x: Output, threshold: float = 0.0) -> Output:
    return ops.maximum(x, threshold)


@_on_rows
def leaky_relu(x: Output, slope: float = 0.01) -> Output:
    return ops.where(ops.greater(x, 0), x, x * slope)


@_on_rows
def selu(x: Output, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Output:
    return ops.where(ops.greater(x, 0), x, ops.expm1(ops.where(ops.greater(x, 0), 0, x)) * alpha) * scale


@_on_rows
def swish(x: Output, beta: float = 1.0) -> Output:
    return x * ops.sigmoid(x * beta)


@_on_rows
def gaussian(x: Output, mean: float = 0.0, deviation: float = 1.5) -> Output:
    distance = (x - mean) / deviation
    return ops.exp(distance * distance * -0.5) / (deviation * math.sqrt(2 * math.pi))


@_on_rows
def piecewise(x: Output, limit: float = 1.0, slope: float = 0.1) -> Output:
    """`x` between the limits, going on with `slope` outside them."""
    inside = ops.clip(x, -limit, limit)
    return inside + (x - inside) * slope


@_on_rows
def sigmoid(x: Output) -> Output:
    return ops.sigmoid(x)


@_on_rows
def tanh(x: Output) -> Output:
    return ops.tanh(x)


@_on_rows
def gelu(x: Output) -> Output:
    return ops.gelu(x)


@_on_rows
def softmax(x: Output) -> Output:
    """Over the last axis."""
    return ops.softmax(x)


def plain(x: Any, layer: str) -> Output:
    if isinstance(x, Graphs | Sequences):
        raise ShapeError(f"{layer} takes one array, not {type(x).__name__}; stack the samples, or use a readout first")
    return rows_of(x)


def flatten(x: Output) -> Output:
    """One row for each sample."""
    return ops.reshape(plain(x, "flatten"), (x.shape[0], product(x.shape[1:])))


def _alike(parts: Sequence[Any], layer: str) -> list[Output]:
    if not parts:
        raise ShapeError(f"{layer} needs a list of at least one value")
    batches = [part for part in parts if isinstance(part, Graphs)]
    if batches and (len(batches) < len(parts) or any(part._owners != batches[0]._owners for part in batches)):
        return [part.vertices if isinstance(part, Graphs) else rows_of(part) for part in parts]
    return [rows_of(part) for part in parts]


def add(parts: Sequence[Any]) -> Any:
    rows = _alike(parts, "add")
    return with_rows(parts[0], reduce(operator.add, rows))


def concat(parts: Sequence[Any], axis: int = -1) -> Any:
    """Parts of differing element types are joined as float32."""
    rows = _alike(parts, "concat")
    if len({row.dtype for row in rows}) > 1:
        rows = [at_least_float32(row) for row in rows]
    if isinstance(parts[0], Graphs | Sequences) and axis % rows[0].rank != rows[0].rank - 1:
        raise ShapeError(f"{type(parts[0]).__name__} are joined by features, which is axis -1, not axis {axis}")
    return with_rows(parts[0], ops.concat(rows, axis))


def derivative(y: Output, x: Output) -> Output:
    """The gradient of the sum of `y`. Where samples do not mix, that is each sample's own derivative."""
    return autodiff.gradients(y, [x])[0]
