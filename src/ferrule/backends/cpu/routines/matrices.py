"""Small iterations on matrices, one matrix to a unit of work: determinants, and the class probabilities of an SVM."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.codegen.script import Script, parallel
from ferrule.ir import Output, TensorType
from ferrule.ir.conditions import equal_sizes
from ferrule.ir.sizes import product
from ferrule.ir.types import FLOAT32, FLOAT64
from ferrule.lower.routines import routine
from ferrule.ops.builders.arguments import shaped
from ferrule.ops.checks import require

LANES = 8
MOST_SWEEPS = 100


@Script
def determinants(x: Any, results: Any) -> None:
    """Gaussian elimination with partial pivoting. The exponent is kept apart, so that only the result can overflow."""
    side = x.shape[1]
    pitch = (side + LANES - 1) // LANES * LANES
    a = np.empty((side + 1, pitch + LANES), np.float64)
    for (item,) in parallel(len(x), cost=side * side * (side // 16 + 4) + 20):
        for row in range(side):
            a[row, pitch - LANES : pitch - LANES + LANES] = 0
            for column in range(side):
                a[row, column] = x[item, row, column]
        total, exponent = 1.0, 0
        for step in range(side):
            best, start = step, step // LANES * LANES
            for row in range(step + 1, side):
                best = row if abs(a[row, step]) > abs(a[best, step]) else best
            for j in range(start, pitch, LANES):
                a[step, j : j + LANES], a[best, j : j + LANES] = a[best, j : j + LANES], a[step, j : j + LANES]
            pivot = a[step, step]
            total *= pivot if best == step else -pivot
            while 2.0**256 < abs(total) < np.inf:
                total, exponent = total * 2.0**-256, exponent + 1
            while 0 < abs(total) < 2.0**-256:
                total, exponent = total * 2.0**256, exponent - 1
            for row in range(step + 1, side):
                factor = a[row, step] / (pivot if pivot != 0 else 1)
                for j in range(start, pitch, LANES):
                    a[row, j : j + LANES] -= factor * a[step, j : j + LANES]
        for _ in range(abs(exponent)):
            total *= 2.0**256 if exponent > 0 else 2.0**-256
        results[item] = total


def _one_each(x: TensorType) -> tuple[TensorType]:
    return (TensorType(FLOAT64, x.shape[:1]),)


def expand_determinants(x: Output) -> list[Output]:
    x = shaped(x, (*x.shape[:-1], x.shape[-2]), "to be square, the input")
    (results,) = routine(determinants, _one_each, [ops.reshape(x, (product(x.shape[:-2]), *x.shape[-2:]))])
    return [ops.reshape(ops.cast(results, x.dtype), x.shape[:-2])]


@Script
def couple_classes(pairwise: Any, results: Any) -> None:
    """Method 2 of Wu, Lin and Weng (2004). `pull` is `q @ p`, and is kept so as `p` changes."""
    classes = results.shape[1]
    q, p, pull = np.empty((classes, classes), np.float64), np.empty(classes, np.float64), np.empty(classes, np.float64)
    for (row,) in parallel(len(results), cost=40 * classes * classes):
        pair = 0
        for i in range(classes):
            q[i, i], p[i] = 0, 1 / classes
        for i in range(classes):
            for j in range(i + 1, classes):
                wins = np.float64(min(max(pairwise[row, pair], 1e-7), 1 - 1e-7))
                q[i, j], q[j, i] = wins * (wins - 1), wins * (wins - 1)
                q[i, i], q[j, j], pair = q[i, i] + (1 - wins) * (1 - wins), q[j, j] + wins * wins, pair + 1
        for _ in range(MOST_SWEEPS):
            energy, steepest = 0.0, 0.0
            for i in range(classes):
                pull[i] = 0
                for j in range(classes):
                    pull[i] += q[i, j] * p[j]
                energy += p[i] * pull[i]
            for i in range(classes):
                steepest = max(steepest, abs(energy - pull[i]))
            if not steepest >= 0.005 / classes:
                break
            for i in range(classes):
                change = (energy - pull[i]) / q[i, i]
                shrink = 1 / (1 + change)
                p[i] += change
                energy = (energy + change * (change * q[i, i] + 2 * pull[i])) * shrink * shrink
                for j in range(classes):
                    pull[j], p[j] = (pull[j] + change * q[i, j]) * shrink, p[j] * shrink
        for i in range(classes):
            results[row, i] = p[i]


def _one_for_each_class(classes: int, pairwise: TensorType) -> tuple[TensorType]:
    return (TensorType(FLOAT32, (pairwise.shape[0], classes)),)


def expand_coupling(pairwise: Output, *, classes: int) -> list[Output]:
    require(equal_sizes(pairwise.shape[1], classes * (classes - 1) // 2), "it needs a score for each pair of classes")
    return routine(couple_classes, partial(_one_for_each_class, classes), [pairwise])
