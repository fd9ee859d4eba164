"""Going through a data set batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ferrule.errors import FeedError
from ferrule.nn.frames import column_names, is_frame
from ferrule.nn.module import Module
from ferrule.nn.samples import Choice, cutter, leaves, map_tree, normalized
from ferrule.train.ranks import Ranks, ranks

# From inputs and targets to their leaves, in the order of a graph's ports.
Flatten = Callable[[Any, Any], list[Any]]
# Enough samples to show whether a list's arrays differ in length.
EXAMPLE_SAMPLES = 64


class Batch(NamedTuple):
    parts: list[Any]
    # The samples that it holds, or else its own number.
    place: Choice | int
    is_last: bool


def check_columns(model: Any, inputs: Any, targets: Any, trains: bool) -> None:
    if isinstance(model, Module):
        parts = [*leaves(inputs, "inputs"), *leaves(targets, "targets")]
        tables = {path: names for path, part in parts if is_frame(part) and (names := column_names(part))}
        model.check_columns(tables, trains)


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
        tree, self.count = normalized(data, "data", lazy=True)
        if not self.count:
            raise FeedError("the data has no samples")
        self.cutters = map_tree(cutter, tree, "data")

    def __getitem__(self, choice: Choice) -> Any:
        return _cut(self.cutters, choice)

    def example(self) -> Any:
        return self[0:EXAMPLE_SAMPLES]

    def length(self, batch_size: int, team: Ranks) -> int:
        return -(-self.count // (batch_size * team.size))

    def batches(
        self, flatten: Flatten, team: Ranks, batch_size: int, shuffle: bool | str = False, seed: int = 0, epoch: int = 0
    ) -> Iterator[Batch]:
        cutters = flatten(*self.cutters)
        for number, choice in enumerate(self.choices(batch_size, shuffle, seed, epoch, team), 1):
            yield Batch([cut(choice) for cut in cutters], choice, number == self.length(batch_size, team))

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
