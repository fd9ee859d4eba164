"""A run's launches as one CUDA graph. Its inputs and outputs may lie somewhere else each time."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from ctypes import byref, c_void_p
from dataclasses import dataclass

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


@dataclass
class _Instance:
    handle: int
    values: Array


class Launches:
    """The first call launches kernel by kernel, since a graph pays only for sizes that come again.

    Later calls launch the instance of the graph that has their addresses, or else edit the one used longest ago.
    """

    def __init__(self, context: Context, commands: Sequence[Command], garbage: deque[tuple[str, int]]) -> None:
        # What is to be destroyed, by name and handle. The collector cannot enter the context itself.
        self.garbage, self.made = garbage, list[tuple[str, int]]()
        self.context, self.cuda = context, context.cuda
        # A plain number is an offset from one more base, which is zero.
        places = [each if isinstance(each, tuple) else (-1, each) for c in commands for each in c.arguments]
        self.bases, self.offsets = np.array(places, np.int64).reshape(-1, 2).T
        counts = [len(command.arguments) for command in commands]
        self.owners = np.repeat(np.arange(len(commands)), counts)
        # The driver takes the address of a list of the arguments' addresses, and copies the values before it returns.
        self.values = np.zeros(len(places), np.int64)
        self.pointers = self.values.ctypes.data + 8 * np.arange(len(places), dtype=np.int64)
        lists = (self.pointers.ctypes.data + 8 * np.cumsum([0, *counts])).tolist()
        self.kernels = [
            KernelNode(command.function.handle, command.groups, 1, 1, command.function.group, 1, 1, 0, arguments)
            for command, arguments in zip(commands, lists, strict=False)
        ]
        self.has_run, self.graph, self.nodes = False, 0, list[int]()
        self.instances: dict[tuple[int, ...], _Instance] = {}

    def __del__(self) -> None:
        self.garbage.extend(reversed(self.made))

    def __call__(self, bases: Sequence[Block | None]) -> None:
        addresses = tuple([0 if base is None else base.address for base in bases])
        with self.context as cuda:
            if self.has_run and 1 < len(self.kernels) <= MAX_NODES:
                self.instances[addresses] = instance = self.instances.pop(addresses, None) or self._instance(addresses)
                cuda.cuGraphLaunch(instance.handle, self.context.stream)
                return
            self.has_run, stream = True, self.context.stream
            self._point_at(addresses)
            for k in self.kernels:
                cuda.cuLaunchKernel(k.func, k.gridDimX, 1, 1, k.blockDimX, 1, 1, 0, stream, k.kernelParams, None)

    def _point_at(self, addresses: tuple[int, ...]) -> None:
        np.add(np.array([*addresses, 0], np.int64)[self.bases], self.offsets, out=self.values)

    def _instance(self, addresses: tuple[int, ...]) -> _Instance:
        self._point_at(addresses)
        if not self.graph:
            self._build_graph()
        if len(self.instances) < MAX_INSTANCES:
            instance = _Instance(self.cuda.made("cuGraphInstantiateWithFlags", self.graph, 0), self.first_values)
            self.made.append(("cuGraphExecDestroy", instance.handle))
        else:
            instance = self.instances.pop(next(iter(self.instances)))
        # An edit does not reach launches that are already enqueued.
        for number in set(self.owners[self.values != instance.values].tolist()):
            self.cuda.cuGraphExecKernelNodeSetParams_v2(instance.handle, self.nodes[number], self.kernels[number])
        instance.values = self.values.copy()
        return instance

    def _build_graph(self) -> None:
        graph, nodes = self.cuda.made("cuGraphCreate", 0), list[int]()
        self.made.append(("cuGraphDestroy", graph))
        for kernel in self.kernels:
            before = (byref(c_void_p(nodes[-1])), 1) if nodes else (None, 0)
            nodes.append(self.cuda.made("cuGraphAddKernelNode_v2", graph, *before, kernel))
        self.graph, self.nodes, self.first_values = graph, nodes, self.values.copy()
