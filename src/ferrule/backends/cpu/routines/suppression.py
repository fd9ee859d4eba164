"""Non-maximum suppression.

for each image and class (parallel):
    collect the boxes whose scores pass, and sort them
    for each in turn: keep it unless it overlaps a kept one, a vector of kept ones at a time
list what was kept, in order
"""

from __future__ import annotations

from functools import partial
from typing import Any, no_type_check

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.routines.sorting import bit_mask, key_type, lowest_bit, order_key, sort
from ferrule.codegen.script import Script, parallel
from ferrule.ir import Output, TensorType
from ferrule.ir.sizes import product, smaller
from ferrule.ir.types import INT64, register_type
from ferrule.lower.routines import routine
from ferrule.ops.builders.arguments import require_rank, shaped
from ferrule.ops.dynamic import first_rows
from ferrule.ops.known import known

LANES = 16


@Script
@no_type_check
def _candidates(scores: Any, image: Any, kind: Any, least: Any, keys: Any, places: Any) -> Any:
    """A NaN passes only if there is no threshold, and then comes last."""
    boxes, count = scores.shape[2], 0
    whole = 0 if least is None else boxes // LANES * LANES
    if least is not None:
        for start in range(0, whole, LANES):
            hits = bit_mask(scores[image, kind, start : start + LANES] > least[()])
            while hits != 0:
                places[0, count] = start + lowest_bit(hits)
                count, hits = count + 1, hits & (hits - 1)
    for box in range(whole, boxes):
        places[0, count] = box
        count += 1 if least is None else scores[image, kind, box] > least[()]
    for i in range(count):
        keys[0, i] = order_key(-scores[image, kind, places[0, i]])
    sort(keys, places, count)
    return count


@Script
def suppress(
    low: Any, high: Any, scores: Any, limit: Any, overlap: Any, least: Any, kept: Any, counts: Any, *, filters: bool
) -> None:
    images, kinds, boxes = scores.shape
    keys, places = np.empty((2, boxes), key_type(scores.dtype)), np.empty((2, boxes), np.int64)
    # The corners and the area of each kept box. Spare lanes have the area NaN, so they overlap nothing.
    seen = np.empty((5, kept.shape[2] + 2 * LANES), low.dtype)
    for image, kind in parallel(images, kinds, cost=boxes + 100):
        count = 0
        seen[4, 0 : 0 + LANES] = np.nan
        for rank in range(_candidates(scores, image, kind, least if filters else None, keys, places)):
            if count >= limit[()]:
                break
            box = places[0, rank]
            top, left, bottom, right = low[image, box, 0], low[image, box, 1], high[image, box, 0], high[image, box, 1]
            area, is_hidden = (bottom - top) * (right - left), False
            for i in range(0, count, LANES):
                tall = min(seen[2, i : i + LANES], bottom) - max(seen[0, i : i + LANES], top)
                wide = min(seen[3, i : i + LANES], right) - max(seen[1, i : i + LANES], left)
                shared = max(tall, 0) * max(wide, 0)
                is_hidden = any(shared / (area + seen[4, i : i + LANES] - shared) > overlap[()])
                if is_hidden:
                    break
            if not is_hidden:
                seen[0, count], seen[1, count], seen[2, count], seen[3, count] = top, left, bottom, right
                seen[4, count], kept[image, kind, count] = area, box
                count += 1
                if count % LANES == 0:
                    seen[4, count : count + LANES] = np.nan
        counts[image, kind] = count


@Script
def list_kept(kept: Any, counts: Any, overlap: Any, rows: Any, total: Any) -> None:
    for _ in parallel(1, cost=1):
        assert 0 <= overlap[()] <= 1
        row = 0
        for image in range(len(kept)):
            for kind in range(kept.shape[1]):
                for i in range(counts[image, kind]):
                    rows[row, 0], rows[row, 1], rows[row, 2] = image, kind, kept[image, kind, i]
                    row += 1
        total[0] = row


def _kept_types(most: int | None, *inputs: TensorType) -> tuple[TensorType, ...]:
    images, kinds, boxes = inputs[2].shape
    room = boxes if most is None else smaller(boxes, most)
    return TensorType(INT64, (images, kinds, room)), TensorType(INT64, (images, kinds))


def _row_types(kept: TensorType, *_: TensorType) -> tuple[TensorType, ...]:
    return TensorType(INT64, (product(kept.shape), 3)), TensorType(INT64, (1,))


def expand_suppress(
    low: Output, high: Output, scores: Output, limit: Output, overlap: Output, *least: Output
) -> list[Output]:
    require_rank(scores, "scores", 3)
    low, high = (shaped(x, (scores.shape[0], scores.shape[2], 2), "a corner of the boxes") for x in (low, high))
    given = known(limit)
    most = min(max(number, 0), 1 << 40) if given is not None and isinstance(number := given.item(), int) else None
    low, high, scores = (ops.cast(x, register_type(x.dtype)) for x in (low, high, scores))
    inputs = [low, high, scores, limit, overlap, *(least or [overlap])]
    kept, counts = routine(suppress, partial(_kept_types, most), inputs, filters=bool(least))
    rows, total = routine(list_kept, _row_types, [kept, counts, overlap], "iou_threshold must lie between 0 and 1")
    return [first_rows(rows, total)]
