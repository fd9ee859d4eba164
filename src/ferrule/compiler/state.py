"""Outputs that stay inside a program and are its next run's inputs.

Most state is just handed back. A state that only grows, such as a key/value cache, lives in a buffer with room to
spare: the graph reads the part that is filled and gives out only what is new.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.backends.device import DeviceArray, Trace, on_host
from ferrule.compiler.feeds import check_shapes, unknown_name
from ferrule.compiler.program import Options, Program, Shapes
from ferrule.compiler.source import Source
from ferrule.compiler.stage import StopTest, copied
from ferrule.errors import FeedError, GraphError
from ferrule.ir import Array, Graph, Parameter, TensorType, parameter
from ferrule.ir.sizes import Size, Symbol, as_symbol, fresh_symbol, symbols_in
from ferrule.ops.movement import with_size
from ferrule.ops.state import Append

LEAST_CAPACITY = 256


@dataclass(frozen=True, eq=False)
class _Link:
    """An input and the output that feeds it. If it grows along `axis`, an empty input's first size gives its length."""

    input: str
    output: str
    type: Any
    axis: int | None = None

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


def with_state(source: Source, state: Mapping[str, str]) -> Source:
    return source.derived(f"state {dict(state)}", partial(_link_all, state=dict(state)))


def _link_all(graph: Graph, state: Mapping[str, str]) -> Graph:
    values = graph.values()
    for name, output in state.items():
        if name not in graph.inputs:
            raise unknown_name("input", name, graph.inputs)
        if output not in values:
            raise unknown_name("value", output, values)
        old, new = graph.inputs[name], values[output]
        if None not in (old.type.dtype, new.type.dtype) and (
            old.dtype != new.dtype or not old.partial_shape.compatible(new.partial_shape)
        ):
            raise GraphError(f"{output!r} is {new.type}, so it cannot feed {name!r}, which is {old.type}")
    shown = {name: value for name, value in graph.outputs.items() if name not in state.values()}
    kept = {f"next {name}": values[output] for name, output in state.items()}
    graph = Graph(graph.inputs.values(), shown | kept, graph.name, graph.metadata)
    capacity = fresh_symbol("capacity")
    graph.metadata["state"] = [_link(graph, name, index, capacity) for index, name in enumerate(state, len(shown))]
    return graph


def _link(graph: Graph, name: str, index: int, capacity: Size) -> _Link:
    old, result = graph.inputs[name], graph.results[index]
    new, link = result.sources[0], partial(_Link, name, f"next {name}", old.type)
    if not isinstance(new.op, ops.Concat) or new.node.sources[0] != old or len(new.node.sources) < 2:
        return link()
    axis, length = new.op.axis, old.shape[new.op.axis]
    if as_symbol(length) is None or getattr(old.op, "default", None) is not None:
        return link()
    buffer = parameter(name, old.dtype, with_size(old.shape, axis, capacity))
    added = ops.concat(new.node.sources[1:], axis)
    new.replace(Append(axis, length)(buffer, added))
    old.replace(ops.narrow(buffer, axis, 0, length))
    result.input(0).replace_source_output(added)
    graph.inputs[name], graph.inputs[link().marker] = buffer, parameter(link().marker, np.uint8, (length, 0))
    return link(axis)


_programs: weakref.WeakSet[StatefulProgram] = weakref.WeakSet()


def _free_turns() -> None:
    """A thread that had its turn is not in a forked child. Its run changed nothing that counts until it ended."""
    for program in _programs:
        program._turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_turns)


class StatefulProgram(Program):
    """One sequence at a time: runs take turns, and one that fails leaves the state as it was."""

    def __init__(self, source: Source, options: Options) -> None:
        super().__init__(source, options)
        self._links: list[_Link] = source.metadata["state"]
        self._growing = [link for link in self._links if link.axis is not None]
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
            default = getattr(self._source.inputs[link.input].op, "default", None)
            if isinstance(link.type, TensorType) and default is None:
                shape = [n if isinstance(n, int) else int(axis != link.axis) for axis, n in enumerate(link.type.shape)]
                first[link.input] = np.zeros(shape, link.type.dtype)
        with self._turn:
            self._held = self._holding(first, {})

    @property
    def state(self) -> dict[str, Any]:
        with self._turn:
            return {link.input: copied(link.content(self._held)) for link in self._links if link.input in self._held}

    def _launch(self, feeds: Mapping[str, Any], should_stop: StopTest) -> dict[str, Any]:
        with self._turn:
            held = self._holding(feeds)
            results = super()._launch({**feeds, **held}, should_stop)
            if self._memory is not None:
                for value in results.values():
                    if isinstance(value, DeviceArray):
                        value.check()
            new = {link: results.pop(link.output) for link in self._links}
            ends = [len(held[link.marker]) + new[link].shape[link.axis] for link in self._growing]
            if ends and max(ends) >= self._growing[0].capacity(held):
                self._make_room(held, max(ends))
            markers = {end: np.empty((end, 0), np.uint8) for end in set(ends)}
            for link, end in zip(self._growing, ends, strict=True):
                if self._memory is None:
                    link.part(held[link.input], len(held[link.marker]), end)[...] = new.pop(link)
                else:
                    held[link.input].write_part(link.axis, len(held[link.marker]), new.pop(link))
                held[link.marker] = markers[end]
            self._held = held | {link.input: value for link, value in new.items()}
            return results

    def _trace(self, feeds: Mapping[str, Any]) -> Trace:
        with self._turn:
            return super()._trace({**feeds, **self._holding(feeds)})

    def _prepare(self, shapes: Shapes) -> None:
        kept = {name: np.shape(value) for name, value in self._held.items()}
        super()._prepare(kept | dict(shapes) | {link.input: kept[link.input] for link in self._growing})

    def _varying_symbols(self, source: Source) -> Iterable[Symbol]:
        return symbols_in(source.inputs[link.input].shape[link.axis or 0] for link in self._growing)

    def _holding(self, feeds: Mapping[str, Any], kept: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The state, with whatever of it is fed in place of what was kept."""
        if not isinstance(feeds, Mapping):
            raise FeedError(f"feeds must be a dict of arrays by input name, not {type(feeds).__name__}")
        held, fed = dict(self._held if kept is None else kept), [link for link in self._links if link.input in feeds]
        for link in fed:
            held[link.input] = value = self._argument(link.input, link.type, feeds[link.input])
            check_shapes({link.input: Parameter(link.input, link.type)()}, [value])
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
            if self._memory is not None:
                held[link.input] = self._memory.upload(held[link.input])
