"""Data that comes as ready batches, such as a PyTorch DataLoader's."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ferrule.errors import FeedError
from ferrule.nn.samples import normalized
from ferrule.train.batching import Batch, Flatten, Samples, check_columns
from ferrule.train.ranks import Ranks


def is_stream(data: Any, model: Any, targets: Any = None) -> bool:
    if _is_batch_list(model, data, targets):
        return True
    is_samples = isinstance(data, list | tuple | Mapping | str | bytes | range) or hasattr(data, "shape")
    return not is_samples and not hasattr(data, "__array__") and (isinstance(data, Iterable) or callable(data))


def _is_batch_list(model: Any, data: Any, targets: Any) -> bool:
    """A list holds samples, unless its rows have the targets' key, or more arrays than the model takes."""
    if not isinstance(data, list) or not data or not callable(model):
        return False
    if isinstance(first := data[0], Mapping):
        return isinstance(targets, str)
    if targets is not None or not isinstance(first, list | tuple) or not all(getattr(x, "shape", ()) for x in first):
        return False
    try:
        inspect.signature(model).bind(*first)
    except TypeError:
        return len(first) > 1
    return False


def _as_parts(data: Any) -> Any:
    """A DataLoader gives a list of tensors where its samples are tuples."""
    is_parts = (
        isinstance(data, list) and data and not isinstance(data[0], np.ndarray) and hasattr(data[0], "__dlpack__")
    )
    return tuple(data) if is_parts else data


class Stream:
    """An iterable of batches, or a function that gives one. `key` names the targets in batches that are dicts."""

    count = None

    def __init__(self, source: Any, key: Any, model: Any, trains: bool) -> None:
        if key is not None and not isinstance(key, str):
            raise FeedError("batches bring their own targets; leave those out, or give their key in each batch's dict")
        self.source, self.key, self.model, self.trains = source, key, model, trains
        self._begun: Iterator[Any] | None = None

    def require_passes(self, count: int) -> None:
        if count > 1 and isinstance(self.source, Iterator):
            raise FeedError(
                f"a {type(self.source).__name__} gives its batches once, but {count} epochs need them; "
                "pass a function that makes it anew"
            )

    def _split(self, number: int, batch: Any) -> tuple[Any, Any]:
        targets = None
        if self.key is not None:
            if not isinstance(batch, Mapping) or self.key not in batch:
                raise FeedError(f"batch {number} is not a dict with the targets' key {self.key!r}")
            batch, targets = {key: part for key, part in batch.items() if key != self.key}, batch[self.key]
        elif isinstance(batch, list | tuple) and batch:
            *inputs, targets = map(_as_parts, batch) if len(batch) > 1 else (batch[0], None)
            batch = inputs[0] if len(inputs) == 1 else tuple(inputs)
        check_columns(self.model, batch, targets, self.trains)
        return normalized((batch, targets), f"batch {number}")[0]

    def _pass(self) -> Iterator[Any]:
        batches, self._begun = self._begun, None
        if batches is not None:
            return batches
        batches = itertools.starmap(
            self._split, enumerate(self.source if isinstance(self.source, Iterable) else self.source())
        )
        if (first := next(batches, None)) is None:
            raise FeedError("the data gives no batches; an iterator that has been used up must be made anew")
        return itertools.chain([first], batches)

    def example(self) -> Any:
        """The first batch, which the next pass still begins with."""
        batches = self._pass()
        self._begun = itertools.chain([first := next(batches)], batches)
        return first

    def batches(self, flatten: Flatten, team: Ranks, *_: Any) -> Iterator[Batch]:
        """Each rank has batches of its own. One that runs out gets empty ones until all have."""
        batches = self._pass()
        current = next(batches)
        for number in itertools.count():
            parts, current = [()] if current is None else flatten(*current), next(batches, None)
            is_last = not team.total(np.array([current is not None], np.int64))[0]
            yield Batch(parts, number, is_last)
            if is_last:
                return

    def length(self, *_: Any) -> int | None:
        try:
            return len(self.source)
        except TypeError:
            return None


def data_set(model: Any, inputs: Any, targets: Any, trains: bool = False) -> Samples | Stream:
    if is_stream(inputs, model, targets):
        return Stream(inputs, targets, model, trains)
    if any(kind.__module__.startswith("torch.utils.data") for kind in type(inputs).__mro__):
        raise FeedError(f"{type(inputs).__name__} gives single samples; pass a DataLoader of it")
    check_columns(model, inputs, targets, trains)
    return Samples((inputs, targets))
