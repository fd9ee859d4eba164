"""Which keys a panel of queries must attend to, found from the mask's values and not from how a model spells it.

Causal masks, windows and padding all hide keys at the ends. Those may be skipped if their weights are exactly zero,
which holds when the mask puts them far below each query's best key, scores are moderate, and values are finite.
"""

from __future__ import annotations

from typing import Any, no_type_check

import numpy as np

from ferrule.codegen.reduce import across_lanes
from ferrule.codegen.script import Script, parallel

# A key counts as hidden if the mask puts it this far down. The usual fill is -10,000 or less.
LEAST_GAP = 5000.0
# The exponential of a score this far below the best is zero.
UNDERFLOW = 110.0


@Script
@no_type_check
def _gap(mask: Any, item: Any, key: Any, first: Any, tops: Any, lanes: int) -> Any:
    """How far a key is below the best, for the query to which it is nearest. NaN if that cannot be said."""
    gap = np.float32(np.inf)
    for i in tuple(range(0, len(tops), lanes)):
        nearest = across_lanes("minimum", tops[i : i + lanes] - mask[item, key, first + i : first + i + lanes])
        gap = nearest if not nearest >= gap and gap == gap else gap
    return gap


@Script
def key_ranges(mask: Any, ranges: Any, gaps: Any, *, span: int, lanes: int) -> None:
    """For each panel of a mask (items, keys, queries): the first key, the end, and the least gap of those outside.

    The last panel is moved back until it is whole. With fewer queries than that, no key is left out.
    """
    keys, queries = mask.shape[1], mask.shape[2]
    tops = np.empty(span, np.float32)
    for item, panel in parallel(len(mask), ranges.shape[1], cost=keys * (12 + span // 4)):
        first, low, high, least = min(panel * span, queries - span), 0, keys, np.float32(np.inf)
        if first >= 0:
            for i in tuple(range(0, span, lanes)):
                tops[i : i + lanes] = -np.inf
            for key in range(keys):
                for i in tuple(range(0, span, lanes)):
                    tops[i : i + lanes] = max(tops[i : i + lanes], mask[item, key, first + i : first + i + lanes])
            while low < high - 1:
                gap = _gap(mask, item, low, first, tops, lanes)
                if not gap > LEAST_GAP:
                    break
                low, least = low + 1, min(least, gap)
            while low < high - 1:
                gap = _gap(mask, item, high - 1, first, tops, lanes)
                if not gap > LEAST_GAP:
                    break
                high, least = high - 1, min(least, gap)
        ranges[item, panel, 0], ranges[item, panel, 1], gaps[item, panel] = low, high, least
