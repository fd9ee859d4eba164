"""What callers give as a prompt, checked and made into rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from ferrule.errors import FeedError


def token_rows(prompt: Any, vocabulary_size: int | None) -> tuple[list[list[int]], bool]:
    """The rows, and whether they came as a batch."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(prompt, list | tuple | range):
        raise FeedError(
            f"a prompt must be a list of token numbers, not {type(prompt).__name__}; for text use generate()"
        )
    is_batch = bool(prompt) and (isinstance(prompt[0], list | tuple | range) or np.ndim(prompt[0]) > 0)
    return [_checked(row, vocabulary_size) for row in (prompt if is_batch else [prompt])], is_batch


def _checked(row: Any, vocabulary_size: int | None) -> list[int]:
    try:
        tokens = np.asarray(row)
    except ValueError:
        tokens = np.asarray(None)
    if tokens.ndim != 1 or not tokens.size or tokens.dtype.kind not in "iu":
        raise FeedError(f"a prompt must hold one or more whole token numbers, but is {row!r:.80}")
    if (lowest := tokens.min()) < 0:
        raise FeedError(f"the prompt has the token {lowest}, and none is negative")
    if vocabulary_size is not None and (highest := tokens.max()) >= vocabulary_size:
        raise FeedError(f"the prompt has the token {highest}, but the model has {vocabulary_size}; check the tokenizer")
    return tokens.tolist()


def feature_rows(prompt: Any, rank: int, dtype: Any) -> tuple[Any, bool]:
    """The same for an encoder that takes real numbers of this rank, such as a spectrogram."""
    try:
        features = np.asarray(prompt, dtype)
    except (TypeError, ValueError):
        features = np.zeros(())
    if features.ndim not in (rank - 1, rank) or not features.size:
        raise FeedError(f"this model's encoder takes an array of features with {rank - 1} axes, or a batch of them")
    return (features, True) if features.ndim == rank else (features[None], False)


def padded(rows: list[list[int]], left: bool) -> tuple[Any, Any]:
    """The rows in one array, and its mask."""
    lengths = np.array([len(row) for row in rows])[:, None]
    mask = np.arange(lengths.max())[:: -1 if left else 1] < lengths
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask


def shared_length(first: list[int], second: list[int]) -> int:
    """Of their common prefix."""
    return next(
        (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )
