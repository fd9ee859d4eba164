"""Outputs that stay inside a program and are its next run's inputs.

Most state is just handed back. A state that only grows, such as a key/value cache, lives in a buffer with room to
spare: the graph reads the part that is filled and gives out only what is new.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ferrule.compiler.feeds import check_arguments
from ferrule.compiler.interface import InputType
from ferrule.compiler.options import Options
from ferrule.compiler.program import Program
from ferrule.compiler.request import Shapes
from ferrule.compiler.source import Source
from ferrule.errors import FeedError
from ferrule.runtime.executable import NeedsRoom, StopTest, Trace
from ferrule.runtime.values import DeviceArray, copied, on_host

if TYPE_CHECKING:
    from ferrule.ir import Array

LEAST_CAPACITY = 256


class Link(NamedTuple):
    """An input and the output that feeds it. If it grows along `axis`, an empty input's first size gives its length.

    With `skips_empty`, an empty output means that the state stays as it is.
    """

    input: str
    output: str
    type: Any
    axis: int | None = None
    skips_empty: bool = False

    @property
    def marker(self) -> str:
        return f"length of {self.input}"

    def content(self, held: Mapping[str, Any]) -> Any:
        whole = on_host(held[self.input])
        return whole if self.axis is None else self.part(whole, 0, len(held[self.marker]))

    def capacity(self, held: Mapping[str, Any]) -> int:
        return held[self.input].shape[self.axis]

    def part(self, buffer: Array, start: int, end: int) -> Array:
        return buffer[(slice(None),) * (self.axis or 0) + (slice(start, end),)]


_programs: weakref.WeakSet[StatefulProgram] = weakref.WeakSet()


def _free_turns() -> None:
    """A thread that had its turn is not in a forked child. Its run changed nothing that counts until it ended."""
    for program in _programs:
        program._turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_turns)


def links_of(source: Source) -> list[Link]:
    """Of a source that has been given state."""
    rows = source.interface.metadata["state"]
    return [Link(input, output, InputType(*type), *rest) for input, output, type, *rest in rows]


class StatefulProgram(Program):
    """One sequence at a time: runs take turns, and one that fails leaves the state as it was."""

    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(source, options)
        self._links = links_of(source)
        self._growing = [link for link in self._links if link.axis is not None]
        self._skipping = [link.input for link in self._links if link.skips_empty]
        self._turn = threading.RLock()
        _programs.add(self)
        self._held: dict[str, Any] = {}
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), self.state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._held = self._holding(state)

    def reset(self) -> None:
        first = {}
        for link in self._links:
            if link.type.shape is not None and not link.type.is_stored:
                shape = [n if isinstance(n, int) else int(axis != link.axis) for axis, n in enumerate(link.type.shape)]
                first[link.input] = np.zeros(shape, link.type.dtype)
        with self._turn:
            self._held = self._holding(first, {})

    @property
    def state(self) -> dict[str, Any]:
        with self._turn:
            return {link.input: copied(link.content(self._held)) for link in self._links if link.input in self._held}

    def launch(
        self, feeds: Mapping[str, Any], should_stop: StopTest = None, trace: Trace | None = None
    ) -> dict[str, Any]:
        """A run that is traced leaves the state as it was."""
        with self._turn:
            held = self._holding(feeds)
            while True:
                try:
                    results = super().launch({**feeds, **held}, should_stop, trace)
                    break
                except NeedsRoom as need:
                    self._make_room(held, need.length)
            if trace is not None:
                return results
            if self.accelerator is not None:
                for value in results.values():
                    if isinstance(value, DeviceArray):
                        value.check()
            new = {link.input: results.pop(link.output) for link in self._links}
            for name in self._skipping:
                if 0 in new[name].shape and name in held:
                    del new[name]
            ends = [len(held[link.marker]) + new[link.input].shape[link.axis] for link in self._growing]
            if ends and max(ends) >= self._growing[0].capacity(held):
                self._make_room(held, max(ends))
            markers = {end: np.empty((end, 0), np.uint8) for end in set(ends)}
            for link, end in zip(self._growing, ends, strict=True):
                if self.accelerator is None:
                    link.part(held[link.input], len(held[link.marker]), end)[...] = new.pop(link.input)
                else:
                    held[link.input].write_part(link.axis, len(held[link.marker]), new.pop(link.input))
                held[link.marker] = markers[end]
            self._held = held | new
            return results

    def prepare(self, shapes: Shapes | None = None) -> Program:
        """What grows stays open."""
        growing = {link.input for link in self._growing}
        return super().prepare(shapes and {name: shape for name, shape in shapes.items() if name not in growing})

    def _holding(self, feeds: Mapping[str, Any], kept: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The state, with whatever of it is fed in place of what was kept."""
        if not isinstance(feeds, Mapping):
            raise FeedError(f"feeds must be a dict of arrays by input name, not {type(feeds).__name__}")
        held, fed = dict(self._held if kept is None else kept), [link for link in self._links if link.input in feeds]
        for link in fed:
            held[link.input] = value = self._argument(link.input, link.type, feeds[link.input])
            check_arguments({link.input: link.type}, [value])
            if link.axis is not None:
                held[link.marker] = np.empty((value.shape[link.axis], 0), np.uint8)
        if any(link.axis is not None for link in fed):
            self._make_room(held, max(len(held[link.marker]) for link in self._growing))
        return held

    def _make_room(self, held: dict[str, Any], length: int) -> None:
        """Move what grows into new buffers, all of one capacity."""
        for link in self._growing:
            content, axis = link.content(held), link.axis or 0
            shape = [*content.shape[:axis], max(2 * length, LEAST_CAPACITY), *content.shape[axis + 1 :]]
            held[link.input] = np.zeros(shape, content.dtype)
            link.part(held[link.input], 0, content.shape[axis])[...] = content
            if self.accelerator is not None:
                held[link.input] = self.accelerator.upload(held[link.input])
