"""From one row of logits to a token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ferrule.errors import RunError
from ferrule.generation.settings import Settings

Scores = NDArray[np.float32]
# A vocabulary is searched block by block, since NumPy's sums and maxima are vectorised and its scans and sorts hardly.
_BLOCK = 256


def constrain(scores: Scores, sequence: Sequence[int], written: int, most: int, settings: Settings) -> None:
    """Apply penalties and bans in place. The last `written` tokens of `sequence` are new, and `most` may be."""
    if (penalty := settings.repetition_penalty) != 1:
        seen = np.array(sequence)
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    if 0 < (size := settings.no_repeat_ngram_size) <= len(sequence):
        grams = np.lib.stride_tricks.sliding_window_view(np.array(sequence), size)
        scores[grams[(grams[:, :-1] == grams[-1, 1:]).all(1), -1]] = -np.inf
    if written < settings.min_new_tokens or len(sequence) < settings.min_length:
        _set(scores, settings.eos_token_id, -np.inf)
    forced = settings.forced_eos_token_id if written == most - 1 else ()
    if forced := forced or (settings.forced_bos_token_id if len(sequence) == 1 else ()):
        scores[:] = -np.inf
        _set(scores, forced, 0)
    _set(scores, settings.suppress_tokens + (() if written else settings.begin_suppress_tokens), -np.inf)


def _set(scores: Scores, tokens: Sequence[int], value: float) -> None:
    if tokens:
        scores[[token for token in tokens if token < len(scores)]] = value


def likeliest(scores: Scores) -> int:
    token = int(scores.argmax())  # It stops at a NaN.
    if not -np.inf < scores[token] < np.inf:
        raise RunError(
            f"the best score for the next token is {scores[token]}: the model overflowed, or every token is banned; "
            "try a float32 file, or fewer bans"
        )
    return token


def largest(scores: Scores, count: int) -> NDArray[np.intp]:
    """The places of the `count` largest scores and of any that tie with the last, in no order."""
    blocks = len(scores) // _BLOCK
    if count >= len(scores):
        return np.arange(len(scores))
    bounds = scores[: blocks * _BLOCK].reshape(_BLOCK, blocks).max(0) if count <= blocks else scores
    places = np.flatnonzero(scores >= np.partition(bounds, -count)[-count])
    return places[scores[places] >= np.partition(scores[places], -count)[-count]]


def sample(scores: Scores, settings: Settings, random: Any) -> int:
    """Temperature, then top-k, then top-p, as in Transformers."""
    best = likeliest(scores)
    if not settings.temperature:
        return best
    top, tokens = scores[best], None
    if settings.top_k:
        scores = scores[tokens := largest(scores, settings.top_k)]
    weights = scores - top
    with np.errstate(over="ignore", under="ignore"):
        weights *= np.float32(min(max(1 / settings.temperature, 1e-30), 1e30))
        np.exp(weights, out=weights)
    if settings.top_p < 1:
        total = float(weights.sum())
        # All that are lighter than this weigh less together than what is cut off.
        order = np.flatnonzero(weights >= min((1 - settings.top_p) * total / len(weights), 1))
        order = order[np.argsort(-weights[order])]
        order = order[: np.searchsorted(np.cumsum(weights[order], dtype=np.float64), settings.top_p * total) + 1]
        weights, tokens = weights[order], order if tokens is None else tokens[order]
    start = 0
    if len(weights) > _BLOCK:
        start = _BLOCK * _draw(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), random)
    place = start + _draw(weights[start : start + _BLOCK], random)
    return place if tokens is None else int(tokens[place])


def _draw(weights: Scores, random: Any) -> int:
    sums = weights.cumsum(dtype=np.float64)
    return int(sums.searchsorted((1 - random.random()) * sums[-1]))
