"""Unique."""

from __future__ import annotations

import functools

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Array, Node, Output
from ferrule.ir.sizes import product
from ferrule.ir.types import INT64, open_type
from ferrule.ops.checks import normalize_axis
from ferrule.ops.elementwise import widened
from ferrule.ops.opaque import Host


def _distinct_rows(ascending: bool, rows: Array) -> tuple[Array, ...]:
    """Where each distinct row first occurs, which of them every row is, and how often each occurs."""
    # Ranks stand in for the elements, so that strings, signed zeros and NaN need no care of their own.
    ranks = np.unique(widened(rows).ravel(), return_inverse=True)[1].reshape(rows.shape)
    if rows.shape[1] > 1:
        _, first, inverse, counts = np.unique(ranks, True, True, True, axis=0)
    else:
        _, first, inverse, counts = np.unique(ranks.sum(1), True, True, True)
    order = np.arange(first.size) if ascending else first.argsort()
    return tuple(part.astype(np.int64) for part in (first[order], order.argsort()[inverse.ravel()], counts[order]))


@onnx_op("Unique")
def unique(x: Output, *, axis: int | None = None, sorted: int = 1) -> list[Output]:
    if axis is None:
        x, axis = ops.reshape(x, [product(x.shape)]), 0
    moved = ops.move_axis(x, normalize_axis(axis, x.rank), 0)
    rows = ops.reshape(moved, (moved.shape[0], product(moved.shape[1:])))
    host = Host((open_type(INT64, 1),) * 3, "Unique", functools.partial(_distinct_rows, bool(sorted)))
    first, inverse, counts = Node(host, [rows]).outputs
    return [ops.take(x, first, axis), first, ops.reshape(inverse, rows.shape[:1]), ops.reshape(counts, first.shape)]
