"""A run's launches as one CUDA graph. Other sizes and other addresses only update it."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from ctypes import byref, c_void_p
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ferrule.backends.gpu.cuda.bindings import KernelNode
from ferrule.backends.gpu.cuda.card import Context
from ferrule.backends.gpu.cuda.memory import Block
from ferrule.backends.gpu.driver import Command
from ferrule.ir import Array

# State takes turns between two places, and results that a caller still holds make a few more.
MAX_INSTANCES = 4
# The driver needs some kilobytes for each node, so a long recurrence is launched kernel by kernel.
MAX_NODES = 1 << 14


@dataclass(frozen=True)
class Function:
    handle: int
    group: int


class Launches:
    """A run's kernels at one set of sizes."""

    def __init__(self, commands: Sequence[Command], graph: Graph) -> None:
        self.graph, self.identity, self.has_run = graph, object(), False
        # A plain number is an offset from one more base, which is zero.
        places = [each if isinstance(each, tuple) else (-1, each) for c in commands for each in c.arguments]
        self.bases, self.offsets = np.array(places, np.int64).reshape(-1, 2).T
        counts = [len(command.arguments) for command in commands]
        self.owners = np.repeat(np.arange(len(commands)), counts)
        self.groups = np.array([command.groups for command in commands], np.int64)
        # The driver takes the address of a list of the arguments' addresses, and copies the values before it returns.
        self.values = np.zeros(len(places), np.int64)
        self.pointers = self.values.ctypes.data + 8 * np.arange(len(places), dtype=np.int64)
        lists = (self.pointers.ctypes.data + 8 * np.cumsum([0, *counts])).tolist()
        # A grid cannot be empty, so a kernel with no work gets one block, and its node is disabled.
        self.kernels = [
            KernelNode(command.function.handle, command.groups or 1, 1, 1, command.function.group, 1, 1, 0, arguments)
            for command, arguments in zip(commands, lists, strict=False)
        ]

    def __call__(self, bases: Sequence[Block | None]) -> None:
        addresses, graph = tuple([0 if base is None else base.address for base in bases]), self.graph
        with graph.context as cuda:
            stream = graph.context.stream
            # A graph pays only for kernels that come again.
            if graph.has_run and 1 < len(self.kernels) <= MAX_NODES:
                cuda.cuGraphLaunch(graph.instance_for(self, addresses), stream)
            else:
                self.point_at(addresses)
                for k in compress(self.kernels, self.groups.tolist()):
                    cuda.cuLaunchKernel(k.func, k.gridDimX, 1, 1, k.blockDimX, 1, 1, 0, stream, k.kernelParams, None)
            graph.has_run = self.has_run = True

    def point_at(self, addresses: tuple[int, ...]) -> None:
        np.add(np.array([*addresses, 0], np.int64)[self.bases], self.offsets, out=self.values)


@dataclass(frozen=True)
class _Settings:
    """A graph or an instance of it, with the arguments and grids that its nodes have."""

    handle: int
    values: Array
    groups: Array


class Graph:
    """One chain of kernels, shared by the `Launches` of all sizes. Callers are inside the context."""

    def __init__(self, context: Context, garbage: deque[tuple[str, int]]) -> None:
        # What is to be destroyed, by name and handle. The collector cannot enter the context itself.
        self.garbage, self.made = garbage, list[tuple[str, int]]()
        self.context, self.cuda, self.has_run = context, context.cuda, False
        self.original: _Settings | None = None
        self.nodes: list[int] = []
        # By the launches and the addresses that each is set up for. The one used longest ago comes first.
        self.instances: dict[tuple[object, tuple[int, ...]], _Settings] = {}

    def __del__(self) -> None:
        self.garbage.extend(reversed(self.made))

    def instance_for(self, launches: Launches, addresses: tuple[int, ...]) -> int:
        """New sizes update an instance. Only those that come again may get one of their own."""
        key, instances = (launches.identity, addresses), self.instances
        if (instance := instances.pop(key, None)) is None:
            launches.point_at(addresses)
            adds_one = len(instances) < (MAX_INSTANCES if launches.has_run else 1)
            old = self._instantiate(launches) if adds_one else instances.pop(next(iter(instances)))
            instance = self._update(old, launches)
        instances[key] = instance
        return instance.handle

    def _update(self, old: _Settings, new: Launches) -> _Settings:
        """This does not reach launches that are already enqueued."""
        changed = np.maximum(new.groups, 1) != np.maximum(old.groups, 1)
        changed[new.owners[new.values != old.values]] = True
        for number in np.flatnonzero(changed).tolist():
            self.cuda.cuGraphExecKernelNodeSetParams_v2(old.handle, self.nodes[number], new.kernels[number])
        for number in np.flatnonzero((new.groups > 0) != (old.groups > 0)).tolist():
            self.cuda.cuGraphNodeSetEnabled(old.handle, self.nodes[number], int(new.groups[number] > 0))
        return _Settings(old.handle, new.values.copy(), new.groups)

    def _instantiate(self, launches: Launches) -> _Settings:
        self.original = original = self.original or self._build(launches)
        handle = self.cuda.made("cuGraphInstantiateWithFlags", original.handle, 0)
        self.made.append(("cuGraphExecDestroy", handle))
        return replace(original, handle=handle)

    def _build(self, launches: Launches) -> _Settings:
        graph, nodes = self.cuda.made("cuGraphCreate", 0), list[int]()
        self.made.append(("cuGraphDestroy", graph))
        for kernel in launches.kernels:
            before = (byref(c_void_p(nodes[-1])), 1) if nodes else (None, 0)
            nodes.append(self.cuda.made("cuGraphAddKernelNode_v2", graph, *before, kernel))
        self.nodes = nodes
        return _Settings(graph, launches.values.copy(), np.maximum(launches.groups, 1))
