"""Going through a data set batch by batch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ferrule.errors import FeedError
from ferrule.nn.samples import Choice, cutter, map_tree, normalized
from ferrule.train.ranks import Ranks, ranks


def whole_number(value: Any, name: str, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise FeedError(f"{name}={value!r} is not possible; give a whole number from {least} up")
    return int(value)


def _cut(cutters: Any, choice: Choice) -> Any:
    if callable(cutters):
        return cutters(choice)
    if type(cutters) is tuple:  # The usual case, without the paths that a general walk makes.
        return tuple([_cut(part, choice) for part in cutters])
    return map_tree(lambda _, cut: cut(choice), cutters)


class Samples:
    """A data set made ready to be cut many times."""

    def __init__(self, data: Any) -> None:
        tree, self.count = normalized(data, "data")
        if not self.count:
            raise FeedError("the data has no samples")
        self.cutters = map_tree(cutter, tree, "data")

    def __getitem__(self, choice: Choice) -> Any:
        return _cut(self.cutters, choice)

    def choices(self, batch_size: int, shuffle: bool | str, seed: int, epoch: int, team: Ranks) -> Iterator[Choice]:
        """This rank's share of each batch of `batch_size` samples a rank. Only the last can be short, or empty."""
        size = whole_number(batch_size, "batch_size", 1) * team.size
        if shuffle not in (True, False, "batches"):
            raise FeedError(f"shuffle={shuffle!r} is not possible; choose True, False or 'batches'")
        if self.count < team.size:
            raise FeedError(f"{self.count} samples are too few for {team.size} ranks; start fewer")
        generator = np.random.default_rng([whole_number(seed, "seed", 0), whole_number(epoch, "epoch", 0)])
        starts = np.arange(0, self.count, size)
        if shuffle == "batches":
            generator.shuffle(starts[: self.count // size])
        order = generator.permutation(self.count) if shuffle and shuffle != "batches" else None
        for start in starts.tolist():
            share = team.share(min(size, self.count - start))
            span = slice(start + share.start, start + share.stop)
            yield span if order is None else order[span]


def batches(
    data: Any, batch_size: int, *, shuffle: bool | str = False, seed: int = 0, epoch: int = 0, shard: bool = False
) -> Iterator[Any]:
    """One pass over data of any kind that `take` takes. The short last batch is kept.

    `shuffle` is True for a new order of samples, or "batches" for one of batches; it depends on `seed` and `epoch`.
    With `shard`, each MPI rank gets its own share.
    """
    samples = Samples(data)
    return map(samples.__getitem__, list(samples.choices(batch_size, shuffle, seed, epoch, ranks(shard))))
