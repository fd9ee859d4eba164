"""pandas tables as numbers. They are known by their members, so pandas is never imported."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.errors import FeedError
from ferrule.ir import Array


def is_frame(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "dtypes")


def _categories(column: Any) -> list[Any] | None:
    return column.cat.categories.tolist() if column.dtype.name == "category" else None


def _numbers(column: Any, what: str) -> Array:
    """A categorical column gives the numbers of its categories."""
    if len(missing := np.flatnonzero(column.isna().to_numpy())):
        raise FeedError(
            f"sample {missing[0]} has {column.iloc[missing[0]]} in {what}; use fillna, or dropna to leave it out"
        )
    if _categories(column) is not None:
        return column.cat.codes.to_numpy(np.int64)
    column = column.infer_objects()
    if len(column) and column.dtype.kind not in "biuf":
        raise FeedError(
            f"sample 0 has {column.iloc[0]!r} in {what}, which does not hold numbers; "
            "convert it, with astype('category') if it names classes, or leave it out"
        )
    return column.to_numpy(getattr(column.dtype, "numpy_dtype", None))


def frame_values(frame: Any, path: str) -> Any:
    """A series as a vector, or as a list if it holds arrays or graphs. A table's categorical columns are one-hot."""
    if frame.ndim == 1:
        holds_samples = frame.dtype == object and len(frame) and not np.isscalar(frame.iloc[0])
        return frame.tolist() if holds_samples else _numbers(frame, path)
    blocks = []
    for name, column in frame.items():
        numbers, categories = _numbers(column, f"the column {name!r} of {path}")[:, None], _categories(column)
        blocks.append(numbers if categories is None else np.float32(numbers == np.arange(len(categories))))
    if not blocks:
        raise FeedError(f"{path} has no columns")
    are_integers = all(block.dtype.kind in "iu" for block in blocks)
    return np.concatenate(blocks, 1, dtype=np.int64 if are_integers else np.float32, casting="unsafe")


def column_names(frame: Any) -> list[str]:
    """What each number that `frame_values` makes of a sample stands for."""
    if frame.ndim == 1:
        return [str(category) for category in _categories(frame) or ()]
    return [
        f"{name}{suffix}"
        for name, column in frame.items()
        for suffix in [f"={category}" for category in _categories(column) or ()] or [""]
    ]
