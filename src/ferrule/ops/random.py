"""Random tensors: a key drawn in Python once a run, then a hash of each element's position in compiled code."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ferrule.ir import Array, Output, Size, TensorType
from ferrule.ir.sizes import product
from ferrule.ir.types import FLOAT32, FLOAT64, INT32, INT64
from ferrule.ops.checks import require_float
from ferrule.ops.elementwise import cast, cos, log, shift_right, sqrt
from ferrule.ops.movement import reshape
from ferrule.ops.opaque import Host, ImpureHost
from ferrule.ops.sources import iota

# None, a number, or a key that was made earlier.
Seed = float | Output | None

UINT64 = np.dtype(np.uint64)
# The constants of SplitMix64 (Steele, Lea and Flood): a step between counters, and the rounds that scramble one.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


class Keys:
    """A key for each run: from the system, or the next of a sequence that depends on `seed` alone."""

    def __init__(self, seed: float | None) -> None:
        self.seed = seed
        self.runs = itertools.count()

    def __call__(self) -> tuple[Array]:
        if self.seed is None and _unseeded is not None:
            return _unseeded()
        if self.seed is None:
            return (np.array(int.from_bytes(os.urandom(8)), UINT64),)
        entropy = [int(np.float64(self.seed).view(UINT64)), next(self.runs)]
        return (np.random.SeedSequence(entropy).generate_state(1, np.uint64).reshape(()),)

    def __reduce__(self) -> tuple[Any, ...]:
        return Keys, (self.seed,)


_unseeded: Keys | None = None


def set_seed(seed: int) -> None:
    """Start a repeatable sequence, from which all ops with no seed of their own take their keys in turn."""
    global _unseeded
    _unseeded = Keys(seed)


def random_key(seed: Seed) -> Output:
    if isinstance(seed, Output):
        return seed
    return ImpureHost((TensorType(UINT64, ()),), "RandomKey", Keys(seed))()


def keys_of(value: Output) -> Keys | None:
    """What draws this value, if `random_key` made it."""
    return op.function if isinstance(op := value.op, Host) and isinstance(op.function, Keys) else None


def _bits(key: Output, counters: Output) -> Output:
    state = cast(counters, UINT64) * _STEP + key
    for shift, factor in _ROUNDS:
        state = (state ^ shift_right(state, shift)) * factor
    return state ^ shift_right(state, 31)


def _fraction(bits: Output, dtype: DTypeLike) -> Output:
    """The top bits as a number from 0 up to 1. It takes no more than the type holds, so none rounds up to 1."""
    count = int(ml_dtypes.finfo(dtype).nmant) + 1
    whole, real = (INT64, FLOAT64) if count > 24 else (INT32, FLOAT32)
    return cast(cast(cast(shift_right(bits, 64 - count), whole), real) * 2.0**-count, dtype)


def _counters(shape: Iterable[Size], dtype: DTypeLike) -> Output:
    sizes = tuple(shape)
    require_float(TensorType(np.dtype(dtype), sizes))
    return reshape(iota(product(sizes)), sizes)


def uniform(shape: Iterable[Size], dtype: DTypeLike, seed: Seed = None) -> Output:
    """Numbers from 0 up to but not including 1, new on each run. A `seed` makes the sequence of runs repeatable."""
    return _fraction(_bits(random_key(seed), _counters(shape, dtype)), dtype)


def normal(shape: Iterable[Size], dtype: DTypeLike, seed: Seed = None) -> Output:
    """Numbers with mean 0 and variance 1, by the Box-Muller transform."""
    key, even = random_key(seed), _counters(shape, dtype) * 2
    wide = FLOAT64 if np.dtype(dtype) == FLOAT64 else FLOAT32
    radius, turn = (_fraction(_bits(key, counters), wide) for counters in (even, even + 1))
    return cast(sqrt(log(1 - radius) * -2) * cos(turn * (2 * math.pi)), dtype)
