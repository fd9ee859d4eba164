"""Beam search, with the scores and the rules for stopping that Transformers has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ferrule.generation.cache import Cache
from ferrule.generation.sampling import constrain, largest, likeliest
from ferrule.generation.settings import Settings


def beam_search(
    advance: Callable[[Cache, Any], Any], cache: Cache, logits: Any, prompt: list[int], most: int, settings: Settings
) -> list[int]:
    """The best continuation of a prompt that is the cache's one row, and after which came `logits`."""
    width, stops, penalty = settings.num_beams, settings.eos_token_id, settings.length_penalty
    beams, totals = np.array([prompt]), np.zeros(1, np.float32)
    finished: list[tuple[float, list[int]]] = []
    for written in range(1, most + 1):
        scores = logits - np.array([row[likeliest(row)] for row in logits])[:, None]
        scores -= np.log(np.exp(scores).sum(1, keepdims=True))
        for row, beam in zip(scores, beams, strict=True):
            constrain(row, beam, written - 1, most, settings)
        scores = (scores + totals[:, None]).ravel()
        likeliest(scores)
        # So many that enough go on even if every beam may stop.
        best = largest(scores, count := max(2, 1 + len(stops)) * width)
        best = best[np.argsort(-scores[best], kind="stable")][:count]
        parents, tokens = np.divmod(best, logits.shape[1])
        ends = np.isin(tokens, stops) | (written == most)
        for rank in np.flatnonzero(ends[:width]):
            answer = [*beams[parents[rank], len(prompt) :].tolist(), int(tokens[rank])]
            finished.append((float(scores[best[rank]]) / written**penalty, answer))
        finished = sorted(finished, key=lambda pair: -pair[0])[:width]
        if ends.all():
            break
        going = np.resize(np.flatnonzero(~ends), width)
        parents, tokens, totals = parents[going], tokens[going], scores[best[going]]
        totals[np.count_nonzero(~ends) :] = -np.inf  # Copies that only fill the batch.
        if len(finished) == width:
            horizon = most if settings.early_stopping == "never" and penalty > 0 else written
            if settings.early_stopping is True or totals[0] / horizon**penalty <= finished[-1][0]:
                break
        if written == 1:
            cache.repeat(width)
        else:
            cache.reorder(parents, int((beams != beams[parents]).any(0).argmax()))
        beams = np.column_stack([beams[parents], tokens])
        logits = advance(cache, tokens[:, None].astype(np.int64))
    return finished[0][1]
