"""The ops of object detectors: pooling over boxes, and choosing among boxes that overlap."""

from __future__ import annotations

import functools
import math

import numpy as np

from ferrule import ops
from ferrule.errors import RunError
from ferrule.formats.onnx.entries.common.operands import unwrapped
from ferrule.formats.onnx.entries.sampling import weighted_neighbors
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Array, Output, TensorType
from ferrule.ir.sizes import fresh_symbol
from ferrule.ir.types import FLOAT32, INT64
from ferrule.ops.builders.arguments import Ints, counted, one_of, require_rank, scalar, shaped, widen
from ferrule.ops.builders.coordinates import clamped
from ferrule.ops.checks import require
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.movement import along_axis
from ferrule.ops.opaque import Host

# Both pools work on [box, channel, bin row, bin column, sample row, sample column], and reduce the last two axes.
_RANK, _BINS, _SAMPLES = 6, (2, 3), (4, 5)


def _by_box(vector: Output) -> Output:
    return along_axis(vector, 0, _RANK)


def _planes(x: Output, images: Output) -> list[Output]:
    """The indices of each box's image, and of the channels."""
    require_rank(x, "the input", 4)
    return [_by_box(unwrapped(ops.cast(images, INT64), x.shape[0])), along_axis(ops.iota(x.shape[1]), 1, _RANK)]


def _up_to_most(counts: Output, axis: int) -> Output:
    """Every box gets as many samples as the one that needs most, and ignores the rest."""
    return along_axis(ops.count_up(ops.reduce_max(ops.cast(counts, INT64))), axis, _RANK)


@onnx_op("RoiAlign", since=16)
def roi_align(
    x: Output,
    boxes: Output,
    images: Output,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Output:
    transforms = ("half_pixel", "output_half_pixel")
    centered = one_of("coordinate_transformation_mode", coordinate_transformation_mode, transforms) == "half_pixel"
    require(min(output_height, output_width) > 0, "output_height and output_width must be positive")
    require(sampling_ratio >= 0, f"sampling_ratio cannot be negative, but is {sampling_ratio}")
    require_rank(images, "batch_indices", 1)
    leading = _planes(x, images)
    corners = widen(shaped(boxes, (images.shape[0], 4), "rois")) * spatial_scale - (0.5 if centered else 0.0)
    at, counts, used, near = [], [], [], []
    for axis, bins in enumerate((output_height, output_width)):
        start, end = _by_box(corners[:, 1 - axis]), _by_box(corners[:, 3 - axis])
        width = (end - start if centered else ops.maximum(end - start, 1)) / bins
        if sampling_ratio:
            count = ops.constant(sampling_ratio, width.dtype)
            samples = along_axis(ops.iota(sampling_ratio), _SAMPLES[axis], _RANK)
        else:
            count = ops.relu(ops.ceil(width))
            samples = _up_to_most(count, _SAMPLES[axis])
        samples, steps = (ops.cast(n, width.dtype) for n in (samples, along_axis(ops.iota(bins), _BINS[axis], _RANK)))
        at.append(start + steps * width + (samples + 0.5) * width / ops.maximum(count, 1))
        counts.append(count)
        used.append(ops.less(samples, count))
        near.append(ops.greater_equal(at[-1], -1) & ops.less_equal(at[-1], x.shape[2 + axis]))
    terms = weighted_neighbors(widen(x), leading, clamped(at, x.shape[2:]), "linear", "border")
    total = counts[0] * counts[1]
    if one_of("mode", mode, ("avg", "max")) == "avg":
        values = ops.where(used[0] & used[1] & near[0] & near[1], functools.reduce(ops.add, terms), 0)
        pooled = ops.reduce_sum(values, _SAMPLES, keep=True) / ops.maximum(total, 1)
    else:
        # ONNX takes the largest weighted neighbour, and not the largest interpolated value.
        values = ops.where(near[0] & near[1], functools.reduce(ops.maximum, terms), 0)
        largest = ops.reduce_max(ops.where(used[0] & used[1], values, -math.inf), _SAMPLES, keep=True)
        pooled = ops.where(ops.greater(total, 0), largest, 0)
    return relaxed_cast(ops.squeeze(pooled, _SAMPLES), x.dtype)


onnx_op("RoiAlign", since=10)(functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


@onnx_op("MaxRoiPool")
def max_roi_pool(x: Output, boxes: Output, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Output:
    require(min(counted("pooled_shape", pooled_shape, 2)) > 0, "pooled_shape must be positive")
    require_rank(boxes, "rois", 2)
    boxes = widen(shaped(boxes, (boxes.shape[0], 5), "rois"))
    leading, scaled = _planes(x, boxes[:, 0]), boxes[:, 1:] * spatial_scale
    corners = ops.sign(scaled) * ops.floor(abs(scaled) + 0.5)
    at, used, filled = [], [], []
    for axis, bins in enumerate(pooled_shape):
        start, end = _by_box(corners[:, 1 - axis]), _by_box(corners[:, 3 - axis])
        width = ops.maximum(end - start + 1, 1) / bins
        steps = ops.cast(along_axis(ops.iota(bins), _BINS[axis], _RANK), width.dtype)
        edges = ops.floor(steps * width), ops.ceil((steps + 1) * width)
        first, stop = (ops.clip(ops.cast(edge + start, INT64), 0, x.shape[2 + axis]) for edge in edges)
        at.append(first + _up_to_most(stop - first, _SAMPLES[axis]))
        used.append(ops.less(at[-1], stop))
        filled.append(ops.less(first, stop))
    values = ops.where(used[0] & used[1], ops.gather(x, [*leading, *clamped(at, x.shape[2:])]), -math.inf)
    return ops.squeeze(ops.where(filled[0] & filled[1], ops.reduce_max(values, _SAMPLES, keep=True), 0), _SAMPLES)


def _survivors(low: Array, high: Array, order: Array, limit: int, threshold: Array) -> list[int]:
    """Going down `order`, the boxes that overlap no earlier survivor by more than `threshold`."""
    areas = (high - low).prod(1)
    kept: list[int] = []
    while order.size and len(kept) < limit:
        best, order = order[0], order[1:]
        kept.append(best)
        shared = np.maximum(np.minimum(high[order], high[best]) - np.maximum(low[order], low[best]), 0).prod(1)
        order = order[~(shared / (areas[order] + areas[best] - shared) > threshold)]
    return kept


def _suppress(low: Array, high: Array, scores: Array, limit: Array, overlap: Array, *least: Array) -> tuple[Array]:
    if not 0 <= overlap <= 1:
        raise RunError(f"iou_threshold must lie between 0 and 1, but is {overlap}")
    rows = []
    for image, kind in np.ndindex(*scores.shape[:2]):
        row = scores[image, kind]
        candidates = np.flatnonzero(row > least[0]) if least else np.arange(row.size)
        order = candidates[np.argsort(-row[candidates], kind="stable")]
        with np.errstate(all="ignore"):
            rows += [(image, kind, box) for box in _survivors(low[image], high[image], order, int(limit), overlap)]
    return (np.array(rows, np.int64).reshape(-1, 3),)


@onnx_op("NonMaxSuppression")
def non_max_suppression(
    boxes: Output,
    scores: Output,
    limit: Output | None = None,
    overlap: Output | None = None,
    least_score: Output | None = None,
    *,
    center_point_box: int = 0,
) -> Output:
    require_rank(scores, "scores", 3)
    boxes = shaped(boxes, (scores.shape[0], scores.shape[2], 4), "boxes")
    first, second = boxes[..., :2], boxes[..., 2:]
    if one_of("center_point_box", center_point_box, (0, 1)):
        low, high = first - second / 2, first + second / 2
    else:
        low, high = ops.minimum(first, second), ops.maximum(first, second)
    settings = [
        ops.constant(0, INT64) if limit is None else scalar(limit, "max_output_boxes_per_class"),
        ops.constant(0, FLOAT32) if overlap is None else scalar(overlap, "iou_threshold"),
        *([] if least_score is None else [scalar(least_score, "score_threshold")]),
    ]
    return Host((TensorType(INT64, (fresh_symbol(), 3)),), "NonMaxSuppression", _suppress)(low, high, scores, *settings)
