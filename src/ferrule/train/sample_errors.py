"""Finding the sample and the value that made a run fail."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ferrule.errors import IndexRangeError
from ferrule.ir import Array
from ferrule.nn.layers import FROM_ZERO
from ferrule.nn.ports import Feeds, Port
from ferrule.nn.samples import Choice, SampleError
from ferrule.train.losses import CLASS_NUMBERS


class SampleIndexError(SampleError, IndexRangeError):
    """A sample holds a class or row number that the model does not have."""


def _arrays(ports: Sequence[Port], feeds: Feeds) -> Iterator[tuple[str, Array, Array | None]]:
    """Each port's data, and if its rows are not samples, the sample of each."""
    for port in ports:
        yield port.name, feeds[next(iter(port.declared))], feeds.get(f"{port.name}.owners")


def _first(hits: Array, owners: Array | None) -> tuple[int, tuple[int, ...]]:
    place = tuple(np.argwhere(hits)[0])
    return int(place[0] if owners is None else owners[place[0]]), place


def explained(error: IndexRangeError, inputs: Sequence[Port], targets: Sequence[Port], feeds: Feeds) -> Exception:
    """The error in terms of the data, if that holds the index."""
    if not (found := re.search(r"got index (-?\d+), but axis \d+ has (\d+) entries", text := str(error))):
        return error
    index, count = map(int, found.groups())
    if index < 0 and FROM_ZERO in text:
        index += count
        text = text.replace(found[0], f"got index {index}, but there are {count} entries")
    is_class = CLASS_NUMBERS in text
    for name, array, owners in _arrays(targets if is_class else inputs, feeds):
        if array.dtype.kind in "iu" and (hits := array == index).any():
            fault = f"holds {index}, but " + (
                f"the model gives {count} classes; class numbers count from 0"
                if is_class
                else f"selects from {count} entries, in {text[: found.start()].rstrip(': ')}"
            )
            return SampleIndexError(_first(hits, owners)[0], f"of {name} {fault}")
    return IndexRangeError(text)


def first_not_finite(ports: Sequence[Port], feeds: Feeds) -> tuple[int, str] | None:
    """The number of a sample that holds NaN or an infinity, and a description of that."""
    for name, array, owners in _arrays(ports, feeds):
        if array.dtype.kind == "f" and (hits := ~np.isfinite(array)).any():
            number, place = _first(hits, owners)
            return number, f"of {name} holds {array[place]}"
    return None


@contextmanager
def numbered(place: Choice | int) -> Iterator[None]:
    """Errors name a sample by its place in the data set, given the batch's choice of samples, or else its number."""
    try:
        yield
    except SampleError as error:
        if isinstance(place, int):
            error.fault = f"in batch {place} {error.fault}"
        else:
            error.number = place.start + error.number if isinstance(place, slice) else int(place[error.number])
        error.args = error.number, error.fault
        raise
