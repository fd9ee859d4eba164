"""How far a quantised model's answers are from the float ones, and how long each takes."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ferrule.compiler.program import Program
from ferrule.errors import FerruleError
from ferrule.ir.types import is_float

Feeds = Mapping[str, Any]

_SECONDS, _LEAST_ROUNDS = 0.5, 5


def results_of(program: Program, samples: Iterable[Feeds]) -> Iterator[dict[str, Any]]:
    for number, feeds in enumerate(samples):
        try:
            yield program.run(feeds)
        except FerruleError as error:
            error.add_note(f"This was sample {number}, counting from 0.")
            raise


def error_of(results: Iterable[Feeds], expected: Sequence[Feeds]) -> float:
    """The worst output's error over all samples.

    That is the root of the summed squared errors over that of the summed squares. For an output that is not of floats,
    such as a class, it is the share of elements that differ. A result of another shape counts as wholly wrong.
    """
    totals = {name: np.zeros(2) for name in expected[0]}
    are_floats: dict[str, bool] = {}
    for found, wanted in zip(results, expected, strict=True):
        for name in totals:
            ours, theirs = _arrays(found[name]), _arrays(wanted[name])
            for position, exact in enumerate(theirs):
                are_floats[name] = is_float(exact.dtype)
                fits = len(ours) == len(theirs) and ours[position].shape == exact.shape
                totals[name] += _sums(ours[position] if fits else None, exact)
    shares = {name: wrong and (wrong / size if size else math.inf) for name, (wrong, size) in totals.items()}
    return float(
        max((math.sqrt(share) if are_floats.get(name) else share for name, share in shares.items()), default=0)
    )


def _arrays(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list):
        return [array for item in (value.values() if isinstance(value, Mapping) else value) for array in _arrays(item)]
    return [] if value is None else [np.asarray(value)]


def _sums(result: Any, exact: Any) -> tuple[float, float]:
    """How much is wrong, and how much there is."""
    if not is_float(exact.dtype):
        return (max(exact.size, 1),) * 2 if result is None else (int((result != exact).sum()), exact.size)
    exact = exact.astype(np.float64)
    finite = np.isfinite(exact)
    size = float(np.square(exact[finite]).sum())
    if result is None:
        return (size or 1,) * 2
    result = result.astype(np.float64)
    wrong = float(np.square(result[finite] - exact[finite]).sum())
    is_sound = math.isfinite(wrong) and np.array_equal(result[~finite], exact[~finite], equal_nan=True)
    return wrong if is_sound else math.inf, size


def median_seconds(programs: Sequence[Program], feeds: Feeds) -> list[float]:
    """The programs take turns, so that a busy machine slows them alike."""
    times: list[list[float]] = [[] for _ in programs]
    end = time.perf_counter() + _SECONDS
    while len(times[0]) < _LEAST_ROUNDS or time.perf_counter() < end:
        for program, own in zip(programs, times, strict=True):
            program.run(feeds)  # The other one's weights are in the cache.
            start = time.perf_counter()
            program.run(feeds)
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]
